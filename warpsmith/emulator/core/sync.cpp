// Fences, block and cluster barriers, waits for copies and for the launch before.
#include "machine.h"

namespace ws {

// `clock`, and all that this agent of these lanes has done so far, or up to `time`.
Clock Machine::with_lanes(const Clock& clock, Warp& warp, Mask lanes, Agent agent, u32 time) {
  Block& block = *warp.block;
  if (!time) time = block.now++;
  if (lanes == warp.launched) return clocks_.with(clock, actor::warp(block.id, warp.index, agent), time);
  Clock own;
  each_lane(lanes, [&](int lane) { own = clocks_.with(own, actor::thread(block.id, warp.thread(lane), agent), time); });
  return clocks_.join(clock, own);
}

// The lanes wait for their own asynchronous operations. Each learns of its own alone.
void Machine::learn_own(const Step& step, Agent agent, u32 time) {
  Warp& warp = step.warp;
  if (!time) time = step.block().now++;
  each_lane(step.lanes, [&](int lane) {
    Clock& known = warp.knowledge.own(lane).known;
    known = with_lanes(known, warp, bit(lane), agent, time);
  });
}

// A barrier also passes on its threads' fences and relaxed reads. The manual asks for fence and
// flag in one thread, but "all fence, barrier, one sets the flag" is sound on the hardware.
void Machine::gather(Knowledge& into, Warp& warp, Mask lanes) {
  warp.knowledge.each(lanes, [&](const Knowledge& knowledge) { into.join(clocks_, knowledge); });
  into.known = with_lanes(into.known, warp, lanes);
}

void Machine::fence(const Step& step) {
  Warp& warp = step.warp;
  each_lane(step.lanes, [&](int lane) {
    Knowledge& mine = warp.knowledge.own(lane);
    for (int i = 0; i <= level(step.in.scope) && step.in.has(kAcquire); ++i)
      mine.known = clocks_.join(mine.known, std::exchange(mine.observed[i], {}));
    if (step.in.has(kRelease))
      std::fill_n(mine.released.begin(), level(step.in.scope) + 1, with_lanes(mine.known, warp, bit(lane)));
  });
}

void Machine::commit_copies(const Step& step) {
  auto& commits = step.warp.commits[step.in.op == Op::CommitBulk];
  commits.resize(kLanes);
  each_lane(step.lanes, [&](int lane) { commits[lane].push_back(step.block().now); });
  ++step.block().now;
  if (options_.trace && step.in.op == Op::CommitAsync) trace(step.warp, {step.pc, TraceEntry::Sync});
}

void Machine::wait_copies(const Step& step) {
  const bool bulk = step.in.op == Op::WaitBulk;
  auto& commits = step.warp.commits[bulk];
  commits.resize(kLanes);
  each_lane(step.lanes, [&](int lane) {
    std::vector<u32>& times = commits[lane];
    if (i64(times.size()) <= step.in.offset) return;
    const auto last = times.end() - step.in.offset - 1;
    const Step one{step.warp, step.in, step.pc, bit(lane)};
    learn_own(one, bulk ? Agent::BulkRead : Agent::Copy, *last);
    if (bulk && step.in.form) return;
    if (bulk) learn_own(one, Agent::BulkWrite, *last);
    times.erase(times.begin(), last + 1);
  });
  if (options_.trace) trace(step.warp, {step.pc, TraceEntry::Sync});
}

void Machine::barrier(const Step& step) {
  for (int i = 0; i < 3; ++i) require_defined(step, step.in.s[i], "barrier operand");
  park(step.warp, {step.pc, step.lanes, Group::AtBarrier});
  settle_barrier(step.warp);
}

// A warp arrives once all its live lanes are at the barrier.
void Machine::settle_barrier(Warp& warp) {
  if (!std::ranges::all_of(warp.groups, [](const Group& group) { return group.state == Group::AtBarrier; })) return;
  Block& block = *warp.block;
  auto step_of = [&](const Group& group) { return Step{warp, instr_at(warp, group.pc), group.pc, group.lanes}; };
  auto operand = [&](const Step& step, int i) { return read(warp, step.in.s[i])[first_lane(step.lanes)]; };
  const Step step = step_of(warp.groups[0]);
  const Site here = site(step, step.lanes, "arrives");
  const u32 id = operand(step, 0), expected = operand(step, 1);
  if (id >= block.barriers.size() || expected % kLanes) halt("barrier_operands", {here});
  Barrier& barrier = block.barriers[id];

  for (const Group& group : warp.groups) {
    const Step other = step_of(group);
    if (group.pc != step.pc && (step.in.has(kAligned) || other.in.has(kAligned) || operand(other, 0) != id))
      halt("warp_divergence", {here, site(other, other.lanes, "arrives")});
    barrier.votes += std::popcount(group.lanes & lanes_where([&](int lane) { return read(warp, other.in.s[2])[lane] & 1; }));
  }
  if (!barrier.arrived) {
    barrier.first = here;
    barrier.expected = expected;
  } else if (barrier.expected != expected && std::max(barrier.expected, expected) != block.warps.size() * kLanes) {
    halt("barrier_counts", {barrier.first, here});
  } else if (barrier.arrived & bit(warp.index)) {
    halt("barrier_twice", {barrier.first, here});
  } else if (!expected && step.in.has(kAligned) && barrier.first.pc != step.pc) {
    block.mismatched_barrier = true;
    report("barrier_mismatch", {barrier.first, here});
  }

  barrier.arrived |= bit(warp.index);
  barrier.voters += std::popcount(warp.alive);
  barrier.partial |= warp.alive != warp.launched;
  ++warp.collectives;
  gather(barrier.knowledge, warp, warp.alive);
  if (options_.trace) trace(warp, {step.pc, TraceEntry::Sync, u8(id), u8(expected / kLanes)});
  const bool waits = BarrierMode(step.in.form) != BarrierMode::Arrive;
  if (waits) barrier.waiting |= bit(warp.index);
  for (Group& group : warp.groups) group = waits ? Group{group.pc, group.lanes, Group::InBarrier} : Group{group.pc + 1, group.lanes};
  try_release(block, barrier);
}

void Machine::try_release(Block& block, Barrier& barrier) {
  const u32 arrived = std::popcount(barrier.arrived);
  if (!arrived || (barrier.expected ? arrived * kLanes < barrier.expected : block.live_warps & ~barrier.arrived)) return;
  const bool everyone = arrived == block.warps.size() && !barrier.partial;
  // The hardware stops waiting for threads that exit. They are ordered with nobody, so data that
  // they share shows up as a race. After mismatched barriers, the block has lost count of them.
  if (!everyone && !barrier.expected) report(block.mismatched_barrier ? "barrier_skipped" : "barrier_exit", {barrier.first});
  const bool all_wait = everyone && barrier.waiting == barrier.arrived;
  const u32 time = block.now++;
  if (all_wait) barrier.knowledge.known = clocks_.with(barrier.knowledge.known, actor::all_threads(block.id), time);

  each_lane(barrier.waiting, [&](int index) {
    Warp& warp = block.warps[index];
    warp.knowledge.assign(warp.alive, warp.alive, barrier.knowledge);
    if (all_wait) warp.known_block_time = time;
    for (Group& group : warp.groups) {
      const Instr& in = instr_at(warp, group.pc);
      const BarrierMode mode = BarrierMode(in.form);
      Lanes result;
      std::ranges::fill(result.v, mode == BarrierMode::Popc ? barrier.votes : mode == BarrierMode::And ? barrier.votes == barrier.voters : barrier.votes > 0);
      write(warp, in.d[0], group.lanes, result);
      set_taint(warp, in.d[0], group.lanes, {});
      group = {group.pc + 1, group.lanes};
    }
  });
  barrier = {};
}

void Machine::cluster_arrive(const Step& step) {
  Warp& warp = step.warp;
  Cluster& cluster = *step.block().cluster;
  if (const Mask again = step.lanes & (warp.cluster_arrived[0] | warp.cluster_arrived[1]))
    halt("barrier_twice", {site(step, again, "arrives")});
  if (step.in.has(kRelease)) gather(cluster.gathering, warp, step.lanes);
  else {
    warp.knowledge.each(step.lanes, [&](const Knowledge& knowledge) {
      clocks_.add(cluster.gathering.known, knowledge.released[level(Scope::Cluster)]);
      clocks_.add(cluster.gathering.loose, clocks_.join(knowledge.loose, knowledge.known));
    });
    cluster.gathering.loose = with_lanes(cluster.gathering.loose, warp, step.lanes);
  }
  warp.cluster_arrived[cluster.phase % 2] |= step.lanes;
  cluster.arrived += std::popcount(step.lanes);
  ++warp.collectives;
  if (options_.trace && warp.cluster_arrived[cluster.phase % 2] == warp.alive) trace(warp, {step.pc, TraceEntry::Sync});
  try_release(cluster);
}

void Machine::try_release(Cluster& cluster) {
  if (!cluster.arrived || cluster.arrived < cluster.live_threads) return;
  cluster.gathered = std::exchange(cluster.gathering, {});
  cluster.gathered.known = clocks_.with(cluster.gathered.known, actor::cluster_started(cluster.blocks[0].id), 1);
  cluster.arrived = 0;
  ++cluster.phase;
}

// A cluster wait or a dependency wait. Returns false, having changed nothing, if it must go on waiting.
bool Machine::pass_wait(const Step& step) {
  Warp& warp = step.warp;
  bool last = true;
  if (step.in.op == Op::ClusterWait) {
    const Cluster& cluster = *step.block().cluster;
    Mask& complete = warp.cluster_arrived[(cluster.phase + 1) % 2];
    if (step.lanes & ~complete) return false;
    complete &= ~step.lanes;
    last = !(complete & warp.alive);
    warp.knowledge.update(step.lanes, warp.alive, [&](Knowledge& mine) { mine.join(clocks_, cluster.gathered); });
  } else if (const Launch& launch = step.launch(); launch.pdl) {
    if (launch.previous && !launch.previous->finished) return false;
    Knowledge before{prerequisite(launch), {}, {}, {}};
    before.released[level(Scope::Gpu)] = before.released[level(Scope::Sys)] = before.known;
    warp.knowledge.update(step.lanes, warp.alive, [&](Knowledge& mine) { mine.join(clocks_, before); });
  }
  if (options_.trace && last) trace(warp, {step.pc, TraceEntry::Sync});
  return true;
}

}  // namespace ws
