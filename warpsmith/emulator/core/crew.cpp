#include "crew.h"

namespace ws {

// The trace has one order of all writes, so a traced run has one thread.
Crew::Crew(const Shared& shared, ClockStore& store)
    : shared_(shared),
      store_(store),
      size_(shared.options.trace ? 1 : std::clamp(shared.options.threads, 1u, Clocks::kMaxThreads)) {
  workers_.emplace_back(shared, store.parts[0].pool, *store.parts[0].clocks);
}

u64 Crew::instructions() const {
  u64 total = 0;
  for (const Worker& worker : workers_) total += worker.budget.instructions();
  return total;
}

void Crew::share(size_t begin, size_t end, const std::function<void(Worker&, size_t)>& work) {
  const size_t count = std::min<size_t>(size_, end - begin);
  while (workers_.size() < count) {
    ClockStore::Part& part = store_.grow();
    workers_.emplace_back(shared_, part.pool, *part.clocks);
  }
  std::atomic<size_t> next = begin;
  std::vector<std::exception_ptr> failures(count);
  auto take_turns = [&](size_t number) {
    Worker& worker = workers_[number];
    NodePool::of_this_thread = &worker.pool;
    try {
      worker.budget.settle();
      for (size_t index; !shared_.limits.halted && (index = next++) < end;) work(worker, index);
    } catch (const Halt&) {
      shared_.limits.halted = true;
    } catch (...) {
      shared_.limits.halted = true;
      failures[number] = std::current_exception();
    }
    worker.budget.settle();
    NodePool::of_this_thread = nullptr;
  };
  {
    const Concurrency concurrency;
    std::vector<std::jthread> threads;
    try {
      for (size_t number = 1; number < count; ++number) threads.emplace_back(take_turns, number);
    } catch (const std::system_error&) {  // those that did start do all the work
    }
    take_turns(0);
  }
  for (const std::exception_ptr& failure : failures)
    if (failure) std::rethrow_exception(failure);
  if (shared_.limits.halted) throw Halt{};
}

}  // namespace ws
