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

  void allocate(const Step& step);
  void deallocate(const Step& step);
  static void relinquish_permit(const Step& step);
  void load(const Step& step) { move(step, Action::Read); }
  void store(const Step& step) { move(step, Action::Write); }
  void wait(const Step& step);

  // Row 0 of the first of these columns, which must all be allocated.
  Place locate(const Step& step, u32 column, u32 columns, Action action);
  // As the block's last lanes exit.
  void check_all_freed(const Step& step);

 private:
  void move(const Step& step, Action role);

  Findings& findings_;
  HappensBefore& order_;
  Memory& memory_;
};

}  // namespace ws
