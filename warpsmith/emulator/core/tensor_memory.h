// A block's tensor memory: its allocation, and moves between it and registers.
#pragma once

#include <deque>

#include "memory.h"
#include "placement.h"

namespace ws {

class TensorMemory {
 public:
  static constexpr u32 kRows = 128, kColumns = 512;
  // Column after column, so that a warp's 32 rows are adjacent.
  static constexpr u64 offset(u32 row, u32 column) { return (u64(column) * kRows + row) * 4; }

  TensorMemory(Findings& findings, HappensBefore& order, Memory& memory, std::deque<Placement>& gpus)
      : findings_(findings), order_(order), memory_(memory), gpus_(gpus) {}

  // These two return false while the warp must wait: for its peer, or for another block on its SM to free columns.
  bool allocate(const Execution& exec);
  bool deallocate(const Execution& exec);
  void relinquish_permit(const Execution& exec);
  void load(const Execution& exec) { move(exec, Action::Read); }
  void store(const Execution& exec) { move(exec, Action::Write); }
  void wait(const Execution& exec);
  void note_loads_used(const Execution& exec);

  // The executing block, or with .cta_group::2 the two of its pair.
  std::span<Block> blocks_of(const Execution& exec);
  // Row 0 of the first of these columns, which must all be allocated.
  Place locate(const Execution& exec, Block& block, u32 column, u32 columns, Action action);
  // As the block's last lanes exit.
  void block_exited(const Execution& exec);

 private:
  bool meet_peer(const Execution& exec);
  void move(const Execution& exec, Action role);

  Findings& findings_;
  HappensBefore& order_;
  Memory& memory_;
  std::deque<Placement>& gpus_;
};

}  // namespace ws
