#include "barriers.h"

#include "operands.h"

namespace ws {

struct Barrier {
  u32 expected = 0;  // threads; 0 for the whole block
  Mask arrived = 0, waiting = 0;
  u32 arrivals = 0;
  u32 votes = 0, voters = 0;
  bool partial = false;  // some arriving warp had lost lanes
  Gate gate = 0;
  Site first;
  Knowledge knowledge;
};

struct BlockBarriers {
  static constexpr u32 kCount = 16;
  std::array<Barrier, kCount> all;
  bool mismatched = false;  // warps have met at different instructions
};

struct ClusterBarrier {
  using Arrived = std::array<Mask, 2>;  // a warp's lanes, by the parity of the phase
  u32 arrived = 0, phase = 0;
  Gate gate = 0, opened = 0;
  Knowledge gathering, gathered;
  std::vector<Arrived> warps;

  Arrived& of(const Warp& warp) {
    const Block& block = *warp.block;
    warps.resize(block.cluster->blocks.size() * block.warps.size());
    return warps[block.cluster_rank * block.warps.size() + warp.index];
  }
};

void Barriers::arrive(const Execution& exec) {
  for (int i = 0; i < 3; ++i) require_written(findings_, exec, exec.in.s[i], Action::BarrierOperand);
  exec.warp.park({exec.pc, exec.lanes, Group::AtBarrier});
  settle(exec.warp);
}

// A warp arrives once all its live lanes are at the barrier.
void Barriers::settle(Warp& warp) {
  if (!std::ranges::all_of(warp.groups, [](const Group& group) { return group.state == Group::AtBarrier; })) return;
  Block& block = *warp.block;
  auto operand = [](const Execution& exec, int i) { return exec.source(i)[first_lane(exec.lanes)]; };
  const Execution exec = Execution::of(warp, warp.groups[0]);
  const Site here = exec.site(Action::Arrives);
  const u32 id = operand(exec, 0), expected = operand(exec, 1);
  if (id >= BlockBarriers::kCount || expected % kLanes) findings_.halt(Problem::BarrierOperands, {here});
  BlockBarriers& barriers = block.barriers.get();
  Barrier& barrier = barriers.all[id];
  const bool waits = BarrierMode(exec.in.form) != BarrierMode::Arrive;

  for (const Group& group : warp.groups) {
    const Execution other = Execution::of(warp, group);
    if (group.pc != exec.pc && (exec.in.has(Flag::Aligned) || other.in.has(Flag::Aligned) || operand(other, 0) != id))
      findings_.halt(Problem::WarpDivergence, {here, other.site(Action::Arrives)});
    barrier.votes += std::popcount(group.lanes & lanes_where([&](int lane) { return other.source(2)[lane] & 1; }));
  }
  if (!barrier.arrived) {
    barrier.first = here;
    barrier.expected = expected;
  } else if (barrier.expected != expected && std::max(barrier.expected, expected) != block.warps.size() * kLanes) {
    findings_.halt(Problem::BarrierCounts, {barrier.first, here});
  } else if (barrier.arrived & bit(warp.index)) {
    if (!waits || !expected) findings_.halt(Problem::BarrierTwice, {barrier.first, here});
    findings_.report(Problem::BarrierPrimed, {barrier.first, here});
  } else if (!expected && exec.in.has(Flag::Aligned) && barrier.first.pc != exec.pc) {
    barriers.mismatched = true;
    findings_.report(Problem::BarrierMismatch, {barrier.first, here});
  }

  barrier.arrived |= bit(warp.index);
  ++barrier.arrivals;
  barrier.voters += std::popcount(warp.alive);
  barrier.partial |= warp.alive != warp.launched;
  ++warp.arrivals;
  order_.gather(barrier.knowledge, warp, warp.alive);
  tracer_.signal(exec, barrier.gate, block, TraceEntry::Barrier);
  if (waits) barrier.waiting |= bit(warp.index), tracer_.await(exec, barrier.gate);
  for (Group& group : warp.groups)
    group = waits ? Group{group.pc, group.lanes, Group::InBarrier} : Group{group.pc + 1, group.lanes};
  try_release(block, id);
}

void Barriers::try_release(Block& block, u32 id) {
  BlockBarriers& barriers = block.barriers.get();
  Barrier& barrier = barriers.all[id];
  const u32 arrived = std::popcount(barrier.arrived);
  if (!arrived ||
      (barrier.expected ? barrier.arrivals * kLanes < barrier.expected : block.live_warps & ~barrier.arrived))
    return;
  const bool everyone = arrived == block.warps.size() && !barrier.partial;
  // The hardware stops waiting for threads that exit. They are ordered with nobody, so data that
  // they share shows up as a race. After mismatched barriers, the block has lost count of them.
  if (!everyone && !barrier.expected)
    findings_.report(barriers.mismatched ? Problem::BarrierSkipped : Problem::BarrierExit, {barrier.first});
  const bool all_wait = everyone && barrier.waiting == barrier.arrived;
  const u32 time = block.now++;
  if (all_wait)
    barrier.knowledge.known = clocks_.with(std::move(barrier.knowledge.known), actor::all_threads(block.id), time);

  each_lane(barrier.waiting, [&](int index) {
    Warp& warp = block.warps[index];
    warp.knowledge.assign(warp.alive, warp.alive, barrier.knowledge);
    if (all_wait) warp.known_block_time = time;
    for (Group& group : warp.groups) {
      const Instr& in = warp.code[group.pc];
      const BarrierMode mode = BarrierMode(in.form);
      Lanes result;
      std::ranges::fill(result.v, mode == BarrierMode::Popc  ? barrier.votes
                                  : mode == BarrierMode::And ? barrier.votes == barrier.voters
                                                             : barrier.votes > 0);
      warp.write(in.d[0], group.lanes, result);
      group = {group.pc + 1, group.lanes};
    }
  });
  barrier = {};
}

void Barriers::warp_exited(Block& block) {
  const BlockBarriers* barriers = block.barriers.find();
  for (u32 id = 0; barriers && id < BlockBarriers::kCount; ++id)
    if (barriers->all[id].arrived) try_release(block, id);
}

void Barriers::cluster_arrive(const Execution& exec) {
  Warp& warp = exec.warp;
  Cluster& cluster = *exec.block().cluster;
  ClusterBarrier& barrier = cluster.barrier.get();
  ClusterBarrier::Arrived& mine = barrier.of(warp);
  if (const Mask again = exec.lanes & (mine[0] | mine[1]))
    findings_.halt(Problem::BarrierTwice, {exec.site(again, Action::Arrives)});
  if (exec.in.has(Flag::Release)) {
    order_.gather(barrier.gathering, warp, exec.lanes);
  } else {
    warp.knowledge.each(exec.lanes, [&](const Knowledge& knowledge) {
      clocks_.add(barrier.gathering.known, knowledge.released[level(Scope::Cluster)]);
      for (const Clock* past : {&knowledge.loose, &knowledge.known}) clocks_.add(barrier.gathering.loose, *past);
    });
    barrier.gathering.loose = order_.with_lanes(std::move(barrier.gathering.loose), warp, exec.lanes);
  }
  mine[barrier.phase % 2] |= exec.lanes;
  barrier.arrived += std::popcount(exec.lanes);
  ++warp.arrivals;
  if (mine[barrier.phase % 2] == warp.alive) tracer_.signal(exec, barrier.gate, exec.block(), TraceEntry::Barrier);
  try_release(cluster);
  warp.park({exec.pc + 1, exec.lanes});
}

void Barriers::try_release(Cluster& cluster) {
  ClusterBarrier& barrier = cluster.barrier.get();
  if (!barrier.arrived || barrier.arrived < cluster.live_threads) return;
  barrier.gathered = std::exchange(barrier.gathering, {});
  barrier.gathered.known = clocks_.with(barrier.gathered.known, actor::cluster_started(cluster.blocks[0].id), 1);
  barrier.arrived = 0;
  barrier.opened = std::exchange(barrier.gate, 0);
  ++barrier.phase;
}

void Barriers::cluster_wait(const Execution& exec) {
  exec.warp.park(pass_cluster_wait(exec) ? Group{exec.pc + 1, exec.lanes}
                                         : Group{exec.pc, exec.lanes, Group::AtCluster});
}

bool Barriers::pass_cluster_wait(const Execution& exec) {
  ClusterBarrier& barrier = exec.block().cluster->barrier.get();
  Mask& complete = barrier.of(exec.warp)[(barrier.phase + 1) % 2];
  if (exec.lanes & ~complete) return false;
  complete &= ~exec.lanes;
  order_.learn(exec, barrier.gathered);
  if (!(complete & exec.warp.alive)) tracer_.await(exec, barrier.opened);
  return true;
}

void Barriers::lanes_exited(const Execution& exec) {
  Cluster& cluster = *exec.block().cluster;
  ClusterBarrier* barrier = cluster.barrier.find();
  if (!barrier) return;
  barrier->arrived -= std::popcount(exec.lanes & barrier->of(exec.warp)[barrier->phase % 2]);
  try_release(cluster);
}

}  // namespace ws
