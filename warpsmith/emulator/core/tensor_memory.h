// A block's tensor memory: its allocation, and moves between it and registers.
#pragma once

#include "memory.h"

namespace ws {

class TensorMemory {
 public:
  static constexpr u32 kRows = 128, kColumns = 512;
  // Column after column, so that a warp's 32 rows are adjacent.
  static constexpr u64 offset(u32 row, u32 column) { return (u64(column) * kRows + row) * 4; }

  TensorMemory(Findings& findings, HappensBefore& order, Memory& memory)
      : findings_(findings), order_(order), memory_(memory) {}

  void allocate(const Execution& exec);
  void deallocate(const Execution& exec);
  static void relinquish_permit(const Execution& exec);
  void load(const Execution& exec) { move(exec, Action::Read); }
  void store(const Execution& exec) { move(exec, Action::Write); }
  void wait(const Execution& exec);

  // Row 0 of the first of these columns, which must all be allocated.
  Place locate(const Execution& exec, u32 column, u32 columns, Action action);
  // As the block's last lanes exit.
  void check_all_freed(const Execution& exec);

 private:
  void move(const Execution& exec, Action role);

  Findings& findings_;
  HappensBefore& order_;
  Memory& memory_;
};

}  // namespace ws
