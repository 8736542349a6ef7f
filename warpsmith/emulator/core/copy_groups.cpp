#include "copy_groups.h"

namespace ws {

// For each lane, the times at which it committed the groups that are pending.
struct WarpCopyGroups {
  using Times = std::array<std::vector<u32>, kLanes>;
  Times plain, bulk;
};

namespace {

void commit_to(WarpCopyGroups::Times& groups, const Execution& exec) {
  const u32 time = exec.block().now++;
  each_lane(exec.lanes, [&](int lane) { groups[lane].push_back(time); });
}

// Calls `learn` with each lane that has groups to wait for, and the time of the last of them.
template <class F>
void wait_for(WarpCopyGroups::Times& groups, const Execution& exec, bool retires, F&& learn) {
  each_lane(exec.lanes, [&](int lane) {
    std::vector<u32>& times = groups[lane];
    if (i64(times.size()) <= exec.in.offset) return;
    const auto pending = times.end() - exec.in.offset;
    learn(lane, pending[-1]);
    if (retires) times.erase(times.begin(), pending);
  });
}

}  // namespace

void CopyGroups::commit(const Execution& exec) { commit_to(exec.warp.copy_groups.get().plain, exec); }

void CopyGroups::commit_bulk(const Execution& exec) { commit_to(exec.warp.copy_groups.get().bulk, exec); }

void CopyGroups::wait(const Execution& exec) {
  wait_for(exec.warp.copy_groups.get().plain, exec, true,
           [&](int lane, u32 time) { learn_own(exec.warp, lane, Agent::Copy, time); });
}

void CopyGroups::wait_bulk(const Execution& exec) {
  const bool for_writes = !exec.in.form;
  wait_for(exec.warp.copy_groups.get().bulk, exec, for_writes, [&](int lane, u32 time) {
    learn_own(exec.warp, lane, Agent::BulkRead, time);
    if (for_writes) learn_own(exec.warp, lane, Agent::BulkWrite, time);
  });
}

// A lane learns of its own copies alone.
void CopyGroups::learn_own(Warp& warp, int lane, Agent agent, u32 time) {
  Clock& known = warp.knowledge.own(lane).known;
  known = order_.with_lanes(known, warp, bit(lane), agent, time);
}

}  // namespace ws
