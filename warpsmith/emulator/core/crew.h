// The host threads of a run. The first is the caller's; the others exist only while there is much to do.
#pragma once

#include "worker.h"

namespace ws {

// It must outlive every clock of the run.
struct ClockStore {
  struct Part {
    NodePool pool;
    std::optional<Clocks> clocks;
  };

  ClockStore() { grow(); }
  // One thread's joins may hold nodes from another's pool.
  ~ClockStore() {
    for (Part& part : parts) part.clocks.reset();
  }
  Part& grow() {
    Part& part = parts.emplace_back();
    part.clocks.emplace(part.pool, u32(parts.size() - 1));
    return part;
  }

  std::deque<Part> parts;
};

class Crew {
 public:
  Crew(const Shared& shared, ClockStore& store);

  Worker& first() { return workers_.front(); }
  const Worker& first() const { return workers_.front(); }
  u32 size() const { return size_; }
  // Of all threads.
  u64 instructions() const;

  // Calls `work` with each index from `begin` up to `end`, on all threads. Rethrows what any of the calls throws.
  void share(size_t begin, size_t end, const std::function<void(Worker&, size_t)>& work);

 private:
  const Shared shared_;
  ClockStore& store_;
  const u32 size_;
  std::deque<Worker> workers_;
};

}  // namespace ws
