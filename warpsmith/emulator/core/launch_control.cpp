#include "launch_control.h"

namespace ws {

void LaunchControl::trigger(const Execution& exec) {
  launches_.trigger(clocks_, exec.block(), exec.warp.knowledge.of(first_lane(exec.lanes)).known);
}

void LaunchControl::wait(const Execution& exec) {
  exec.warp.park(pass_wait(exec) ? Group{exec.pc + 1, exec.lanes} : Group{exec.pc, exec.lanes, Group::AtGrid});
}

bool LaunchControl::pass_wait(const Execution& exec) {
  if (const Launch& launch = exec.launch(); launch.pdl) {
    const Clock* before = launches_.prerequisite(launch);
    if (!before) return false;
    order_.learn(exec, Knowledge::after_launch(*before));
    if (launch.alone) order_.learn(exec, clocks_.with({}, actor::waited(launch.id), 1));
  }
  tracer_.record_other(exec);
  return true;
}

// The response is opaque. Ours is the first block of the cancelled cluster, and then whether there is one.
void LaunchControl::try_cancel(const Execution& exec) {
  constexpr u32 kBytes = 16;
  const Cluster& cluster = *exec.block().cluster;
  const u32 address = scalar(findings_, exec, 0), barrier = scalar(findings_, exec, 1);
  const auto cancelled = launches_.cancel_cluster(exec.launch(), cluster.size == exec.launch().preferred_cluster);
  std::array<u32, 4> response{};
  if (cancelled) response = {cancelled->origin[0], cancelled->origin[1], cancelled->origin[2], 1};
  const Mask ranks =
      exec.in.has(Flag::ManyBlocks) ? bit(int(cluster.blocks.size())) - 1 : bit(exec.block().cluster_rank);
  each_lane(ranks, [&](int rank) {
    const Signal signal = mbarriers_.find_to_signal(exec, in_peer(barrier, rank));
    const Place place =
        memory_.locate(exec, Space::SharedCluster, in_peer(address, rank), kBytes, kBytes, Action::Write);
    Sweep(memory_, exec, place, Action::Write, signal.stamp(true)).touch(place.offset, kBytes);
    std::memcpy(place.data(), response.data(), kBytes);
    clear_flags(&place.region->unwritten[place.offset], kBytes);
    mbarriers_.complete_bytes(exec, signal, kBytes, TraceEntry::Nothing);
  });
  memory_.note_change();
}

}  // namespace ws
