// The resumable state of warps, blocks, clusters and launches.
#pragma once

#include <bitset>
#include <deque>
#include <map>

#include "report.h"
#include "shadow.h"

namespace ws {

// The lanes of a register whose bytes come from memory that nothing wrote.
struct Taint {
  std::array<Mask, 4> bytes{};
  u32 origin = 0;  // the instruction that loaded them
  Mask lanes() const { return bytes[0] | bytes[1] | bytes[2] | bytes[3]; }
};
constexpr u32 kNoOrigin = ~0u;

// Lanes of a warp that are at the same instruction.
struct Group {
  enum State : u8 { Ready, Yielded, Spinning, AtCollective, AtBarrier, InBarrier, AtCluster, AtGrid, AtPhase, Converging };
  u32 pc;
  Mask lanes;
  State state = Ready;
  u64 version = 0;  // Spinning, AtPhase: the version of memory, or of the block's mbarriers, that it last saw
  u32 poll = 0;     // Spinning: the load that it repeats
};

struct Block;

struct Warp {
  Block* block;
  u32 index;
  Mask launched, alive;
  std::vector<Group> groups;  // all but the one being executed
  std::vector<Lanes> registers;
  std::vector<Taint> taints;
  WarpKnowledge knowledge;
  u32 known_block_time = 0;  // the last barrier that the whole block took part in
  std::vector<u8> local_data;
  Region local;

  std::array<Mask, 2> cluster_arrived{};  // by the parity of the barrier's phase
  std::array<std::vector<std::vector<u32>>, 2> commits;  // each lane's commit times, for cp.async and for bulk copies
  u32 last_proxy_fence = 0;

  u32 poll = kNoOrigin, back_edges = 0;
  u64 loop_state = 0, collectives = 0;
  std::vector<TraceEntry> trace;
  struct Poll {
    u32 pc;
    size_t run;  // where in the trace its run of instructions starts
    std::array<u64, kLanes> offsets;
  };
  std::vector<Poll> polls;  // the strong loads since it last wrote or synchronized
  size_t run = 0;

  u32 thread(int lane) const { return index * kLanes + lane; }
};

struct Barrier {
  u32 expected = 0;  // threads; 0 for the whole block
  Mask arrived = 0, waiting = 0;
  u32 votes = 0, voters = 0;
  bool partial = false;  // some arriving warp had lost lanes
  Site first;
  Knowledge knowledge;
};

struct Cluster;
struct Launch;

// An access to this block's shared memory, by a peer or by a copy, that must come before the block's exit.
struct Visit {
  u32 record, signal;  // the second, if any, stands for the same access
  i64 offset;
};

struct Mbarrier {
  struct Arrivals {
    Knowledge near;  // released by threads of its own block
    Clock far;       // released by peers, which only a wait at cluster scope acquires
    Clock completions;  // of asynchronous operations, and of the phase itself
  };
  u32 id, phase = 0;
  i64 expected, pending, bytes = 0;
  Site init;
  Arrivals gathering, gathered;

  u32 time_before() const { return phase + 1; }  // as an actor: when the phase before this one completed
};

struct TensorMemory {
  static constexpr u32 kRows = 128, kColumns = 512;
  // Column after column, so that a warp's 32 rows are adjacent.
  static constexpr u64 offset(u32 row, u32 column) { return (u64(column) * kRows + row) * 4; }
  std::vector<u8> data;
  Region region;
  std::bitset<kColumns> allocated;
  Site last_allocation;
  bool sealed = false;
};

struct Block {
  Launch* launch;
  Cluster* cluster;
  u32 id, linear, cluster_rank;
  std::array<u32, 3> index;
  u32 now = 1;  // advances whenever one of its actors publishes its past
  Mask live_warps;
  std::vector<Warp> warps;
  std::vector<u8> shared_data;
  Region shared;
  std::array<Barrier, 16> barriers;
  bool triggered = false, mismatched_barrier = false;
  Clock exit_clock, exit_loose;
  std::vector<Visit> visits;
  std::map<u32, Mbarrier> mbarriers;  // by offset
  u64 signals = 1;                    // advances whenever one of them completes a phase
  std::unique_ptr<TensorMemory> tensor;
  u64 instructions = 0;

  void visit(const Visit& visit) {
    if (visits.empty() || visits.back().record != visit.record) visits.push_back(visit);
  }
};

// The unit of scheduling. A launch without clusters has one block in each.
struct Cluster {
  u32 index;
  std::vector<Block> blocks;  // made when it first runs
  u32 live_threads = 0, arrived = 0, phase = 0;
  Knowledge gathering, gathered;
};

struct LaunchConfig {
  u32 rank;
  std::shared_ptr<const Kernel> kernel;
  std::array<u32, 3> grid, block, cluster;
  u32 dynamic_shared;
  bool pdl, traced;
  u32 blocks_per_sm;
  std::vector<u8> parameters;
};

constexpr u64 volume(const std::array<u32, 3>& v) { return u64(v[0]) * v[1] * v[2]; }

struct Launch : LaunchConfig {
  u32 id, place;     // `place` counts on its own rank
  Launch* previous;  // on the same rank
  Region param_region, const_region;
  bool started = false, finished = false;
  bool waited_first = false;  // some block passed its dependency wait before it triggered
  u32 clusters_admitted = 0, blocks_triggered = 0;
  std::vector<std::unique_ptr<Cluster>> resident;
  Clock start;    // known to every thread from its first instruction
  Clock handoff;  // known to a dependent launch that starts early
  Clock end;      // known after it completes
  LaunchTrace trace;
  std::vector<u8> reached;

  u32 clusters() const { return u32(volume(grid) / volume(cluster)); }
};

// All that must be remembered of a block after it has exited.
struct BlockInfo {
  u32 launch, rank, linear, cluster;  // `cluster` is the id of the cluster's first block
};

}  // namespace ws
