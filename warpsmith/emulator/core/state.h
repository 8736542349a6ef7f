// The resumable state of launches, clusters, blocks and warps, and the instruction that a warp is executing.
#pragma once

#include <cstring>
#include <memory>
#include <optional>

#include "findings.h"
#include "knowledge.h"
#include "region.h"
#include "watch.h"

namespace ws {

// What one part keeps for each warp, block or cluster. Only that part's source defines T, so no other can look inside.
template <class T>
class Private {
 public:
  // Null until the first `get`.
  T* find() const { return value_.get(); }
  T& get() { return value_ ? *value_ : make(); }

 private:
  [[gnu::noinline]] T& make() {
    value_ = {new T(), [](T* value) { delete value; }};
    return *value_;
  }

  std::unique_ptr<T, void (*)(T*)> value_{nullptr, nullptr};
};

constexpr u32 kNoOrigin = ~0u;

// The lanes of a register whose bytes come from memory that nothing wrote.
struct Taint {
  std::array<Mask, 4> bytes{};
  u32 origin = 0;  // the instruction that loaded them
  Mask lanes() const { return bytes[0] | bytes[1] | bytes[2] | bytes[3]; }
};

// Lanes of a warp that are at the same instruction.
struct Group {
  enum State : u8 {
    Ready,
    Yielded,
    Spinning,
    AtCollective,
    AtBarrier,
    InBarrier,
    AtCluster,
    AtGrid,
    AtPhase,
    Converging,
    Retrying  // a warp-wide instruction that could not complete
  };
  u32 pc;
  Mask lanes;
  State state = Ready;
  u64 version = 0;  // Spinning, Retrying, AtPhase: the version of memory, or of the block's mbarriers, that it last saw
  u32 poll = 0;     // Spinning: the load that it repeats
};

// In a traced run, why a warp gives way at the end of its loop's round. The trace should show what a GPU would do.
enum class Pause : u8 {
  None,
  ForPolls,  // it has raised a flag, which others should see before it raises the next
  ForClaim,  // it has claimed work, and the next piece goes to whoever has done least
};

// Of a warp that Stragglers has stopped before an arrival.
enum class Lateness : u8 { None, Held, Over };

struct Block;
struct Cluster;

struct Warp {
  Block* block;
  const Instr* code;  // its kernel's
  const Lanes* constants;
  u32 index;
  Mask launched, alive;
  std::vector<Group> groups;  // all but the one being executed
  std::vector<Lanes> registers;
  std::vector<Taint> taints;
  u32 tainted_slots = 0;
  std::vector<u8> local_data;
  Region local;

  // Its place in happens-before.
  WarpKnowledge knowledge;
  u32 known_block_time = 0;  // the last barrier that the whole block took part in
  u32 last_proxy_fence = 0;
  u32 converged_time = 0;     // of the last shuffle, vote, election or proxy fence that all its lanes made together
  Clock behind_tensor_fence;  // what it knew loosely at its last tcgen05.fence::after_thread_sync
  // For Copy, BulkRead and BulkWrite, the time up to which each lane has waited for its own. Null until one has.
  std::unique_ptr<std::array<Lanes, 3>> awaited;

  // How the interpreter tells a loop that waits from one that works.
  u32 poll = kNoOrigin, back_edges = 0;
  u64 loop_state = 0, loop_version = 0, arrivals = 0;  // its state and memory's version as the round began
  Watch watch;
  Pause pause = Pause::None;
  u8 holds = 0;  // turns in a row in which lanes have waited behind others that gave way

  Lateness lateness = Lateness::None;
  u8 delays = 0;
  bool has_fenced = false;  // with a release

  Private<struct WarpCopyGroups> copy_groups;
  Private<struct WarpTensorLoads> tensor_loads;
  Private<struct WarpGroupMmas> group_mmas;
  Private<struct WarpTrace> trace;

  u32 thread(int lane) const { return index * kLanes + lane; }
  const Lanes& read(Slot slot) const { return slot < 0 ? constants[~slot] : registers[slot]; }
  Taint taint(Slot slot) const { return slot < 0 ? Taint{} : taints[slot]; }

  void write(Slot slot, Mask lanes, const Lanes& value, const Taint& taint = {}) {
    set_value(slot, lanes, value);
    set_taint(slot, lanes, taint);
  }

  void set_value(Slot slot, Mask lanes, const Lanes& value) {
    Lanes& to = registers[slot];
    if (lanes == kAllLanes) return copy(value, to);
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane)
      to[lane] ^= (to[lane] ^ value[lane]) & -u32((lanes & kLaneBits[lane]) != 0);
  }

  void set_taint(Slot slot, Mask lanes, const Taint& taint) {
    if (!tainted_slots && !(taint.lanes() & lanes)) return;
    Taint& to = taints[slot];
    tainted_slots -= bool(to.lanes());
    for (int i = 0; i < 4; ++i) to.bytes[i] = (to.bytes[i] & ~lanes) | (taint.bytes[i] & lanes);
    if (taint.lanes() & lanes) to.origin = taint.origin;
    tainted_slots += bool(to.lanes());
  }

  // Sets lanes aside until the interpreter picks them again.
  void park(Group group) {
    if (!group.lanes) return;
    for (Group& other : groups)
      if (other.pc == group.pc && other.state == group.state && other.version == group.version) {
        other.lanes |= group.lanes;
        return;
      }
    groups.push_back(group);
  }

  // Lanes that wait for the whole warp go on, if they are all that is left of it.
  void converge() {
    if (groups.size() == 1 && groups[0].state == Group::Converging) groups[0].state = Group::Ready;
  }
};

using Dims = std::array<u32, 3>;
constexpr u64 volume(const Dims& v) { return u64(v[0]) * v[1] * v[2]; }

// What one block takes of an SM.
struct Footprint {
  u32 registers, shared_bytes;
  u32 carveout;  // the shared memory that an idle SM sets aside when it gets such a block
};

struct LaunchConfig {
  u32 rank = 0;
  u64 stream = 0;                        // only tells a race between streams from one under PDL
  std::shared_ptr<const Kernel> kernel;  // null for work outside the emulator, which only has a place in the order
  Dims grid{1, 1, 1}, block{1, 1, 1}, cluster{1, 1, 1};
  Dims preferred_cluster{1, 1, 1};  // a multiple of `cluster`; the GPU may form clusters of either size
  u32 dynamic_shared = 0;
  Footprint footprint{};
  std::vector<u8> parameters;
  bool traced = false;
  u32 twin = 0;  // equal for the launches that do the same on different ranks

  std::vector<u32> after;  // the launches that must be complete before it starts
  bool pdl = false;
  std::optional<u32> previous;  // with `pdl`, the launch that must have triggered, and that it can wait for
  bool alone = false;           // with `pdl`: nobody has said what the work before it reads and writes

  u32 thread_registers = 0;
};

struct Launch : LaunchConfig {
  u32 id;
  Region param_region, const_region;
  std::vector<std::vector<Lanes>> constants;  // by cluster rank, from rank 1 on
  Clock start;                                // known to every thread from its first instruction
  std::vector<OutsideAccess> outside;         // those that `start` does not cover
  std::vector<u8> reached;                    // for each instruction, whether any lane executed it
  std::atomic_flag reported_no_wait;
};

struct Block {
  Launch* launch;
  Cluster* cluster;
  u32 id, linear, cluster_rank;  // `id` counts across all launches and ranks, and `linear` in its grid
  Dims index;
  u32 sm;
  u32 now = 1;  // advances whenever one of its actors publishes its past
  Mask live_warps;
  std::vector<Warp> warps;
  std::vector<u8> shared_data;
  Region shared;
  u64 signals = 1;  // advances whenever one of its mbarriers completes a phase
  u64 instructions = 0, traced_sectors = 0;

  Private<struct BlockBarriers> barriers;
  Private<struct BlockMbarriers> mbarriers;
  Private<struct BlockTensorMemory> tensor_memory;
  Private<struct BlockVisits> visits;
  Private<struct BlockTensorMaps> tensor_maps;
  Private<struct BlockRegisters> registers;
  Private<struct BlockStores> stores;
  Private<struct BlockExits> exits;
};

struct ClusterShape {
  Dims origin, size;  // in blocks
};

// The unit of scheduling. A launch without clusters has one block in each.
struct Cluster : ClusterShape {
  Launch* launch;
  std::vector<u16> sms;  // each block's, in each of the GPU's plausible layouts in turn
  bool finished = false;
  Pause pause = Pause::None;
  bool holds_lanes = false, lanes_may_pass = false;  // see Interpreter::holds_back
  std::vector<Block> blocks;                         // made when it first runs
  u32 live_threads = 0;
  Private<struct ClusterBarrier> barrier;
};

// The instruction being executed, and its active lanes.
struct Execution {
  Warp& warp;
  const Instr& in;
  u32 pc;
  Mask lanes;

  static Execution of(Warp& warp, const Group& group) { return {warp, warp.code[group.pc], group.pc, group.lanes}; }
  Execution only(Mask some) const { return {warp, in, pc, some}; }
  Block& block() const { return *warp.block; }
  Launch& launch() const { return *warp.block->launch; }
  const Lanes& source(int operand) const { return warp.read(in.s[operand]); }

  void note_convergence() const {
    if (lanes == warp.alive) warp.converged_time = block().now++;
  }

  Site site(Action action) const { return site(lanes, action); }
  Site site(Mask some, Action action) const {
    return {launch().id, block().linear, warp.thread(first_lane(some)), pc, &in, action};
  }

  // The active lanes whose knowledge fails a test.
  template <class F>
  Mask lanes_lacking(F&& has) const {
    Mask lacking = 0;
    warp.knowledge.each(lanes, [&](const Knowledge& knowledge, Mask some) { lacking |= has(knowledge) ? 0 : some; });
    return lacking;
  }
};

}  // namespace ws
