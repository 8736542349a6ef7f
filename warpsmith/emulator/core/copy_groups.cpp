#include "copy_groups.h"

namespace ws {

// For each lane, the times at which it committed the groups that are pending.
struct WarpCopyGroups {
  using Times = std::array<std::vector<u32>, kLanes>;
  Times plain, bulk;
};

namespace {

void commit_to(WarpCopyGroups::Times& groups, const Step& step) {
  const u32 time = step.block().now++;
  each_lane(step.lanes, [&](int lane) { groups[lane].push_back(time); });
}

// Calls `learn` with each lane that has groups to wait for, and the time of the last of them.
template <class F>
void wait_for(WarpCopyGroups::Times& groups, const Step& step, bool retires, F&& learn) {
  each_lane(step.lanes, [&](int lane) {
    std::vector<u32>& times = groups[lane];
    if (i64(times.size()) <= step.in.offset) return;
    const auto pending = times.end() - step.in.offset;
    learn(lane, pending[-1]);
    if (retires) times.erase(times.begin(), pending);
  });
}

}  // namespace

void CopyGroups::commit(const Step& step) { commit_to(step.warp.copy_groups.get().plain, step); }

void CopyGroups::commit_bulk(const Step& step) { commit_to(step.warp.copy_groups.get().bulk, step); }

void CopyGroups::wait(const Step& step) {
  wait_for(step.warp.copy_groups.get().plain, step, true,
           [&](int lane, u32 time) { learn_own(step.warp, lane, Agent::Copy, time); });
}

void CopyGroups::wait_bulk(const Step& step) {
  const bool for_writes = !step.in.form;
  wait_for(step.warp.copy_groups.get().bulk, step, for_writes, [&](int lane, u32 time) {
    learn_own(step.warp, lane, Agent::BulkRead, time);
    if (for_writes) learn_own(step.warp, lane, Agent::BulkWrite, time);
  });
}

// A lane learns of its own copies alone.
void CopyGroups::learn_own(Warp& warp, int lane, Agent agent, u32 time) {
  Clock& known = warp.knowledge.own(lane).known;
  known = order_.with_lanes(known, warp, bit(lane), agent, time);
}

}  // namespace ws
