#include "happens_before.h"

namespace ws {

void HappensBefore::add_blocks(Cluster& cluster) {
  actors_.blocks.append(u32(cluster.blocks.size()), [&](u32 first, u32 rank) {
    Block& block = cluster.blocks[rank];
    block.id = first + rank;
    return BlockInfo{block.launch, block.linear, first};
  });
}

// Names the threads that share the scope of this level with `block`.
u64 HappensBefore::domain(int level, u32 block) const {
  const u32 ids[kScopes] = {block, blocks_[block].cluster, blocks_[block].launch->rank, 0};
  return u64(level) << 32 | ids[level];
}

// An entry for each run of adjacent lanes.
Clock HappensBefore::with_runs(Clock clock, const Warp& warp, Mask lanes, Agent agent, u32 time) {
  if (lanes == warp.launched) lanes = kAllLanes;
  while (lanes) {
    const u32 first = first_lane(lanes), count = std::countr_one(lanes >> first);
    const u64 run = actor::lanes(warp.block->id, warp.index, agent, first, first + count - 1);
    clock = clocks_.with(std::move(clock), run, time);
    lanes &= ~actor::lanes_of(run);
  }
  return clock;
}

Clock HappensBefore::with_lanes(Clock clock, Warp& warp, Mask lanes, Agent agent, u32 time) {
  if (!time) time = warp.block->now++;
  if (agent == Agent::Thread && warp.awaited) clock = with_awaited(std::move(clock), warp, lanes);
  return with_runs(std::move(clock), warp, lanes, agent, time);
}

Clock HappensBefore::with_awaited(Clock clock, const Warp& warp, Mask lanes) {
  for (int i = 0; i < 3 && warp.awaited; ++i)
    each_value((*warp.awaited)[i], lanes, [&](u32 time, Mask some) {
      if (time) clock = with_runs(std::move(clock), warp, some, Agent(int(Agent::Copy) + i), time);
    });
  return clock;
}

// A barrier also passes on its threads' fences and relaxed reads. The manual asks for fence and
// flag in one thread, but "all fence, barrier, one sets the flag" is sound on the hardware.
void HappensBefore::gather(Knowledge& into, Warp& warp, Mask lanes) {
  warp.knowledge.each(lanes, [&](const Knowledge& knowledge) { into.join(clocks_, knowledge); });
  into.known = with_lanes(std::move(into.known), warp, lanes);
}

void HappensBefore::learn(const Execution& exec, const Clock& clock) {
  exec.warp.knowledge.update(exec.lanes, exec.warp.alive, [&](Knowledge& mine) { clocks_.add(mine.known, clock); });
}

void HappensBefore::learn(const Execution& exec, const Knowledge& knowledge) {
  exec.warp.knowledge.update(exec.lanes, exec.warp.alive, [&](Knowledge& mine) { mine.join(clocks_, knowledge); });
}

void HappensBefore::publish(const Access& access, int lane, StrongCell& cell, bool continues) {
  const Knowledge& mine = access.warp.knowledge.of(lane);
  const Clock past = access.in.has(Flag::Release) ? with_lanes(mine.known, access.warp, bit(lane)) : Clock();
  if (!continues) cell.releases = {};
  const bool fresh = !cell.releases,
             like_last = fresh && !past && access.block().id == last_block_ && mine.released == last_released_;
  if (like_last) return void(cell.releases = last_published_);
  for (int i = 0; i < kScopes; ++i) {
    const Clock& clock = past && i <= level(access.in.scope) ? past : mine.released[i];
    if (!clock) continue;
    if (!cell.releases.unique()) cell.releases = Counted(cell.releases ? *cell.releases : Releases());
    const u64 key = domain(i, access.block().id);
    auto at = std::ranges::lower_bound(*cell.releases, key, {}, &Release::domain);
    if (at == cell.releases->end() || at->domain != key) cell.releases->insert(at, {key, clock});
    else at->clock = clocks_.join(at->clock, clock);
  }
  // The words of a mailbox all carry the same releases: keep one copy.
  if (!fresh) return;
  if (last_published_ && cell.releases && *last_published_ == *cell.releases) cell.releases = last_published_;
  last_published_ = cell.releases;
  last_block_ = past ? 0 : access.block().id;
  last_released_ = mine.released;
}

void HappensBefore::observe(const Access& access, Mask lanes, const Releases& releases) {
  WarpKnowledge& knowledge = access.warp.knowledge;
  for (int i = 0; i < kScopes; ++i) {
    const u64 key = domain(i, access.block().id);
    const auto at = std::ranges::lower_bound(releases, key, {}, &Release::domain);
    if (at == releases.end() || at->domain != key) continue;
    const bool acquires = access.in.has(Flag::Acquire) && i <= level(access.in.scope);
    auto holds = [&](const Clock& clock) { return clocks_.covers(clock, at->clock); };
    const Mask lacking = access.only(lanes).lanes_lacking(
        [&](const Knowledge& mine) { return (!acquires && holds(mine.observed[i])) || holds(mine.known); });
    if (!lacking) continue;
    knowledge.update(lacking, access.warp.alive, [&](Knowledge& mine) {
      Clock& into = acquires ? mine.known : mine.observed[i];
      into = clocks_.join(into, at->clock);
    });
  }
}

void HappensBefore::fence(const Execution& exec) {
  Warp& warp = exec.warp;
  warp.has_fenced |= exec.in.has(Flag::Release);
  each_lane(exec.lanes, [&](int lane) {
    Knowledge& mine = warp.knowledge.own(lane);
    for (int i = 0; i <= level(exec.in.scope) && exec.in.has(Flag::Acquire); ++i)
      clocks_.add(mine.known, std::exchange(mine.observed[i], {}));
    if (exec.in.has(Flag::Release))
      std::fill_n(mine.released.begin(), level(exec.in.scope) + 1, with_lanes(mine.known, warp, bit(lane)));
  });
}

void HappensBefore::fence_proxies(const Execution& exec) {
  exec.note_convergence();
  const bool global = exec.in.space == Space::Global, both = exec.in.space == Space::Generic;
  cross(exec, !global << int(Crossing::AsyncShared) | (global || both) << int(Crossing::AsyncGlobal));
}

// A fence is an event that others learn of as they learn of anything. What it covers is kept in a table.
void HappensBefore::cross(const Execution& exec, u32 crossings) {
  Warp& warp = exec.warp;
  Clock covered;
  warp.knowledge.each(exec.lanes,
                      [&](const Knowledge& mine) { clocks_.add(covered, clocks_.join(mine.known, mine.loose)); });
  covered = with_lanes(std::move(covered), warp, exec.lanes);
  Actors::Fence fence = actors_.proxy_fences[warp.last_proxy_fence];
  each_lane(crossings, [&](int crossing) { clocks_.add(fence[crossing], covered); });
  warp.last_proxy_fence = actors_.proxy_fences.append(std::move(fence));
  learn(exec, clocks_.with({}, actor::proxy_fences(exec.block().id, warp.index), warp.last_proxy_fence));
}

Clock HappensBefore::behind_proxy_fences(const Clock& clock, Crossing crossing) {
  return clocks_.expand(clock.only(actor::kProxyFences), u32(crossing),
                        [&](u32 fence) { return actors_.proxy_fences[fence][int(crossing)]; });
}

// Releases the mbarriers that the thread knows of.
void HappensBefore::fence_mbarrier_inits(const Execution& exec) {
  exec.warp.knowledge.update(exec.lanes, exec.warp.alive, [&](Knowledge& mine) {
    for (Scope scope : {Scope::Cta, Scope::Cluster})
      clocks_.add(mine.released[level(scope)], mine.known.only(actor::kMbarriers));
  });
}

}  // namespace ws
