// The trace that the timing model reads.
#pragma once

#include <unordered_set>
#include <vector>

#include "lanes.h"

namespace ws {

// One warp's path: the leaders that it passed, its barriers, and its memory accesses.
struct TraceEntry {
  enum Kind : u8 { Leader, Sync, Global, Shared, Peer, Local, Remote, Signal, Await, Tensor };
  // What a Signal has to wait for before it reaches its mbarrier.
  enum After : u8 { Nothing, PeerTrip, GlobalLoad, GlobalStore, Copies, Mmas };
  u32 pc;
  Kind kind;
  u8 wavefronts = 0;  // passes through the L1 or the shared banks; of a barrier, its id
  u8 sectors = 0;     // 32-byte sectors to or from the L2 or a peer; of a barrier, its warps or 0 for all
  u8 hit = 0;         // the data had reached the L1 before the load was issued; of a Signal, an After
  // Of a Signal or an Await, the mbarrier and its phase. Of a Tensor, the shared bytes read.
  // Of a strong load, the write that it saw: 1 + its launch's place on its rank, shifted by kLaunchShift, and its pc.
  u32 phase = 0;
  u32 amount = 0;  // a Signal's bytes, a Tensor's multiply-adds at the 16-bit rate, or the ranks that a Remote reaches
  static constexpr int kLaunchShift = 22;
};
static_assert(sizeof(TraceEntry) == 16);

// Summed over a launch, for one instruction.
struct Counters {
  u64 executed = 0;  // counted at leaders only
  u64 accesses = 0, bytes = 0, wavefronts = 0, requested_sectors = 0, l2_sectors = 0, dram_sectors = 0;
  u64 remote_sectors = 0;  // counted once for each rank that gets them
};

struct BlockTrace {
  u64 path, instructions;  // blocks with the same hash of their path are traced once
  std::vector<std::vector<TraceEntry>> warps;
  bool pioneer = false;  // the first to make some access to global memory
};

struct LaunchTrace {
  static constexpr size_t kKeptBlocks = 3, kKeptPioneers = 8, kMaxEntries = 1 << 17;  // entries a warp
  std::vector<Counters> counters;
  std::vector<BlockTrace> blocks;  // the pioneers, and those that ran the most instructions
  std::unordered_set<u64> visited;
  u64 instructions = 0;
  bool truncated = false;
};

}  // namespace ws
