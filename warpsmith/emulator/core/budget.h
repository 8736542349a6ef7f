// What a run may spend, in warp instructions and in the process's memory.
#pragma once

#include <functional>

#include "state.h"

namespace ws {

class Budget {
 public:
  // `bytes` is how far the process may grow.
  Budget(Findings& findings, u64 instructions, u64 bytes);

  u64 instructions() const { return spent_; }
  void spend(u64 instructions) { spent_ += instructions; }
  void check_instructions(const Execution& exec, Action action) {
    if (spent_ > instruction_limit_) findings_.halt(Problem::InstructionBudget, {exec.site(action)});
  }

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
  const u64 instruction_limit_, byte_limit_, resident_at_start_;
  u64 spent_ = 0, next_poll_ = 0, unchecked_bytes_ = 0;
  std::function<void()> poll_;
};

}  // namespace ws
