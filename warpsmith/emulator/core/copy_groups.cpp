#include "copy_groups.h"

namespace ws {

struct WarpCopyGroups {
  struct Commit {
    Mask lanes;
    u32 time;
  };
  using Pending = std::vector<Commit>;  // the oldest first
  Pending plain, bulk;
};

namespace {

// A lane learns of its own copies alone. The others do when it next synchronizes with them.
void learn_own(Warp& warp, Mask lanes, Agent agent, u32 time) {
  if (!warp.awaited) warp.awaited = std::make_unique<std::array<Lanes, 3>>();
  Lanes& times = (*warp.awaited)[int(agent) - int(Agent::Copy)];
  for (int lane = 0; lane < kLanes; ++lane) times[lane] = std::max(times[lane], lanes & kLaneBits[lane] ? time : 0);
}

// Calls `learn` with each set of lanes that has groups to wait for, and the time of the last of them.
template <class F>
void wait_for(WarpCopyGroups::Pending& groups, const Execution& exec, F&& learn) {
  for (Mask rest = exec.lanes; rest;) {
    const Mask first = bit(first_lane(rest));
    Mask alike = rest;
    i64 newer = 0;
    for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
      alike &= group->lanes & first ? group->lanes : ~group->lanes;
      if (!(group->lanes & first) || newer++ < exec.in.offset) continue;
      learn(alike, group->time);
      break;
    }
    rest &= ~alike;
  }
}

// Forgets the groups that all their lanes have waited for.
void retire(WarpCopyGroups::Pending& groups, const Warp& warp, Agent agent) {
  if (!warp.awaited) return;
  const Lanes& times = (*warp.awaited)[int(agent) - int(Agent::Copy)];
  std::erase_if(groups, [&](const WarpCopyGroups::Commit& group) {
    return !(group.lanes & lanes_where([&](int lane) { return times[lane] < group.time; }));
  });
}

}  // namespace

void CopyGroups::commit(const Execution& exec) {
  exec.warp.copy_groups.get().plain.push_back({exec.lanes, exec.block().now++});
}

void CopyGroups::commit_bulk(const Execution& exec) {
  exec.warp.copy_groups.get().bulk.push_back({exec.lanes, exec.block().now++});
}

void CopyGroups::wait(const Execution& exec) {
  auto& groups = exec.warp.copy_groups.get().plain;
  wait_for(groups, exec, [&](Mask lanes, u32 time) { learn_own(exec.warp, lanes, Agent::Copy, time); });
  retire(groups, exec.warp, Agent::Copy);
}

void CopyGroups::wait_bulk(const Execution& exec) {
  auto& groups = exec.warp.copy_groups.get().bulk;
  const bool for_writes = !exec.in.form;
  wait_for(groups, exec, [&](Mask lanes, u32 time) {
    learn_own(exec.warp, lanes, Agent::BulkRead, time);
    if (for_writes) learn_own(exec.warp, lanes, Agent::BulkWrite, time);
  });
  if (for_writes) retire(groups, exec.warp, Agent::BulkWrite);
}

}  // namespace ws
