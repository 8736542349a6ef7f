// An access to memory, as the race check and the tracer see it.
#pragma once

#include "pattern.h"
#include "state.h"

namespace ws {

// Whose access it is.
struct Stamp {
  Agent agent = Agent::Thread;
  bool through_async_proxy = false;
  u32 channel = 0, time = 0;  // the mbarrier that completes it, if any, and the time of that phase
  bool of_tensor_map = false;
  bool repeats = false;  // it writes just what its block last wrote with this instruction
};

// Those lanes of an execution that fall in one region.
struct Access : Execution {
  Region& region;
  Block* owner;  // of shared memory
  const u64* offsets;
  u32 bytes;
  Action role;  // Read or Write
  Stamp stamp;
  const Pattern* pattern = nullptr;  // null in an access to whole ranges
  // Its last record, which the next lane mostly shares.
  mutable u32 pushed = 0, pushed_onto = 0;
  mutable Mask pushed_lanes = 0;
  mutable bool covers = false;                  // for its next record
  mutable std::pair<u32, u32> read_by_block{};  // the last strong reads that Races::block_has_read was true of

  bool writes() const { return role == Action::Write; }
};

}  // namespace ws
