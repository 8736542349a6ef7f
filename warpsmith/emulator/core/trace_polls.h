// Takes the failed tries of a polling loop out of a warp's trace. How often a poll fails here says nothing of a GPU, so
// the timing model works that out itself.
#pragma once

#include "trace_flow.h"
#include "trace_format.h"

namespace ws {

// A load, or a test of an mbarrier, that a warp made since it last wrote or signalled.
struct Try {
  u32 pc;
  size_t run;        // where in the trace its run of instructions begins
  u64 asked, found;  // hashes of the addresses, and of who had written them
  // Of a load: its place in the trace, and a hash of each lane's address.
  size_t entry = 0;
  Mask lanes = 0;
  std::array<u32, kLanes> places{};
};

// A round of a loop goes if every load of it is made again, one of them then finds a new write, and it carries no
// computation on. Where a loop asks only for what is still missing, each failed load goes by itself, if nothing is
// computed between it and the next. Returns how many entries went.
size_t drop_failed_polls(std::vector<TraceEntry>& entries, std::span<const Try> tries, std::span<const Instr> code,
                         std::span<Counters> counters, Flow& flow);

}  // namespace ws
