#include "blocks.h"

namespace ws {

// What the block's threads knew as they exited.
struct BlockExits {
  Clock known, loose, observed;
};

namespace {

Dims coordinates(u32 linear, const Dims& size) {
  return {linear % size[0], linear / size[0] % size[1], linear / size[0] / size[1]};
}

void start_warp(Warp& warp, const Kernel& kernel, const Knowledge& knowledge) {
  warp.code = kernel.code.data();
  const u32 rank = warp.block->cluster_rank;
  warp.constants = (rank ? warp.block->launch->constants[rank - 1] : kernel.constants).data();
  warp.groups = {{0, warp.alive}};
  warp.registers.resize(kernel.slots);
  warp.taints.resize(kernel.slots);
  for (Slot slot : kernel.undefined) {
    std::ranges::fill(warp.registers[slot].v, ~0u);
    warp.set_taint(slot, kAllLanes, {{kAllLanes, kAllLanes, kAllLanes, kAllLanes}, kNoOrigin});
  }
  warp.knowledge.assign(warp.alive, warp.alive, knowledge);
  warp.local_data.assign(size_t(kernel.local_bytes) * kLanes, 0xFF);
  warp.local.kind = RegionKind::Local;
  warp.local.flags = kScratch;
  warp.local.data = warp.local_data.data();
  warp.local.size = kernel.local_bytes;
  warp.local.unwritten.assign(warp.local_data.size(), 1);
}

}  // namespace

u64 Blocks::bytes_of(const LaunchConfig& launch) {
  const Kernel& kernel = *launch.kernel;
  const u64 warp = kernel.slots * (sizeof(Lanes) + sizeof(Taint)) + 2 * u64(kernel.local_bytes) * kLanes;
  return (volume(launch.block) + kLanes - 1) / kLanes * warp + kernel.static_shared + launch.dynamic_shared;
}

void Blocks::start(Cluster& cluster) {
  Launch& launch = *cluster.launch;
  cluster.blocks = std::vector<Block>(volume(cluster.size));
  cluster.live_threads = u32(cluster.blocks.size() * volume(launch.block));
  for (u32 rank = 0; rank < cluster.blocks.size(); ++rank) {
    Block& block = cluster.blocks[rank];
    const Dims within = coordinates(rank, cluster.size);
    for (int i = 0; i < 3; ++i) block.index[i] = cluster.origin[i] + within[i];
    block.launch = &launch;
    block.cluster = &cluster;
    block.cluster_rank = rank;
    block.sm = cluster.sms[rank];
    block.linear = block.index[0] + launch.grid[0] * (block.index[1] + launch.grid[1] * block.index[2]);
  }
  parts_.order.add_blocks(cluster);
  for (Block& block : cluster.blocks) start(block);
}

void Blocks::start(Block& block) {
  const Launch& launch = *block.launch;
  const u32 threads = u32(volume(launch.block));
  parts_.budget.will_allocate(bytes_of(launch));
  // Unwritten memory holds NaNs, so that a use which escapes the checks still spoils the numbers.
  block.shared_data.assign(launch.kernel->static_shared + launch.dynamic_shared, 0xFF);
  block.shared = Region(RegionKind::Shared, block.shared_data.data(), block.shared_data.size(), kUnwritten | kScratch);
  block.warps = std::vector<Warp>((threads + kLanes - 1) / kLanes);
  block.live_warps = kAllLanes >> (kLanes - block.warps.size());
  const Knowledge knowledge = Knowledge::after_launch(launch.start);
  for (u32 index = 0; index < block.warps.size(); ++index) {
    Warp& warp = block.warps[index];
    warp.block = &block;
    warp.index = index;
    warp.launched = warp.alive = kAllLanes >> (kLanes - std::min<u32>(kLanes, threads - index * kLanes));
    start_warp(warp, *launch.kernel, knowledge);
  }
}

void Blocks::exit(const Execution& exec) {
  Warp& warp = exec.warp;
  Block& block = exec.block();
  BlockExits& exits = block.exits.get();
  warp.knowledge.each(exec.lanes, [&](const Knowledge& knowledge) {
    parts_.clocks.add(exits.known, knowledge.known);
    parts_.clocks.add(exits.loose, knowledge.loose);
    for (const Clock& seen : knowledge.observed) parts_.clocks.add(exits.observed, seen);
  });
  exits.known = parts_.order.with_awaited(exits.known, warp, exec.lanes);
  warp.alive &= ~exec.lanes;
  block.cluster->live_threads -= std::popcount(exec.lanes);
  parts_.barriers.lanes_exited(exec);
  if (warp.alive) {
    parts_.collectives.settle(warp);
    parts_.barriers.settle(warp);
    return warp.converge();
  }
  block.live_warps &= ~bit(warp.index);
  warp.knowledge = {};
  if (block.registers.find()) parts_.memory.note_change();  // a warp may be waiting for its registers
  parts_.barriers.warp_exited(block);
  if (!block.live_warps) finish(exec);
}

// The block's last lanes have exited in this execution.
void Blocks::finish(const Execution& exec) {
  Block& block = exec.block();
  const BlockExits& exits = block.exits.get();
  parts_.races.check_exit(exec, parts_.clocks.join(exits.known, exits.loose));
  parts_.tensor_memory.block_exited(exec);
  parts_.launches.trigger(parts_.clocks, block, exits.known);
  // Its mbarriers and proxy fences mean nothing to later launches, which would otherwise carry them all.
  for (const Clock* clock : {&exits.known, &exits.observed})
    for (const auto family : {actor::kThreads, actor::kLaunches})
      parts_.launches.add_to_end(parts_.clocks, exec.launch(), clock->only(family));
  parts_.tracer.keep(block);
}

}  // namespace ws
