// What a run may spend, in warp instructions and in the process's memory.
#pragma once

#include <functional>

#include "state.h"

namespace ws {

// All threads of a run share it.
struct Limits {
  explicit Limits(u64 bytes);

  u64 instructions = 0;                // the run stops when `spent` passes it
  const u64 bytes, resident_at_start;  // how far the process may grow, and from what
  std::atomic<u64> spent = 0;
  std::atomic<bool> halted = false;  // one thread has ended the run
};

// One thread's account.
class Budget {
 public:
  Budget(Findings& findings, Limits& limits) : findings_(findings), limits_(limits) {}

  // Of this thread.
  u64 instructions() const { return spent_; }
  void spend(u64 instructions) { spent_ += instructions; }
  void check_instructions(const Execution& exec, Action action) {
    if (spent_ + spent_elsewhere_ > limits_.instructions)
      findings_.halt(Problem::InstructionBudget, {exec.site(action)});
  }
  // Adds what it has spent to the run's account.
  void settle();

  // Throws std::invalid_argument if a launch's resident threads take too large a share of the memory.
  void require_room(u64 bytes) const;
  // Looks at the process's memory whenever enough has been announced here.
  void will_allocate(u64 bytes);

  // `poll` may throw to abandon the run.
  void set_poll(std::function<void()> poll) { poll_ = std::move(poll); }
  // Now and then, calls the poll and looks at the process's memory.
  void tick() {
    if (spent_ >= next_poll_) poll();
  }

 private:
  void poll();
  void check_memory();

  Findings& findings_;
  Limits& limits_;
  u64 spent_ = 0, settled_ = 0, spent_elsewhere_ = 0, next_poll_ = 0, unchecked_bytes_ = 0;
  std::function<void()> poll_;
};

}  // namespace ws
