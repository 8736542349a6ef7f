// Which launch, cluster and warp runs next; how blocks begin and end.
#include <numeric>

#include "machine.h"

namespace ws {
namespace {

constexpr int kPasses = 64;  // before a rank or a cluster that could go on gives way

std::array<u32, 3> coordinates(u32 linear, const std::array<u32, 3>& size) {
  return {linear % size[0], linear / size[0] % size[1], linear / size[0] / size[1]};
}

double sms_per_cluster(const Launch& launch) { return double(volume(launch.cluster)) / launch.blocks_per_sm; }

}  // namespace

void Machine::run(const std::function<void()>& poll) {
  poll_ = &poll;
  std::vector<u32> order(options_.ranks);
  std::iota(order.begin(), order.end(), 0);
  try {
    for (bool progress = true; progress;) {
      progress = false;
      for (size_t i = order.size(); options_.schedule_seed && i > 1; --i) std::swap(order[i - 1], order[random(i)]);
      // Each rank runs as far ahead as it can, which is when mailbox protocols break.
      for (u32 rank : order)
        for (int pass = 0; pass < kPasses && run_rank(rank); ++pass) progress = true;
    }
    if (std::ranges::any_of(queues_, [](const auto& queue) { return !queue.empty(); })) report_deadlock();
    for (const Region& buffer : buffers_)
      if (!buffer.runs.empty()) check_gaps(buffer);
  } catch (const Halt&) {
  }
}

bool Machine::run_rank(u32 rank) {
  auto& queue = queues_[rank];
  size_t active = 0;
  while (active < queue.size() && try_start(*queue[active])) ++active;
  bool progress = false;
  for (size_t i = 0; i < active; ++i) progress |= run_launch(*queue[options_.schedule_seed % 2 ? active - 1 - i : i]);
  std::erase_if(queue, [](const Launch* launch) { return launch->finished; });
  return progress;
}

bool Machine::try_start(Launch& launch) {
  if (launch.started) return true;
  const Launch* previous = launch.previous;
  if (!launch.pdl) {
    if (queues_[launch.rank].front() != &launch) return false;
    launch.start = clocks_.join(completed_[launch.rank], earlier_work_);
  } else if (previous) {
    if (previous->blocks_triggered < volume(previous->grid)) return false;
    launch.start = previous->handoff;
  }
  launch.handoff = launch.start;
  return launch.started = true;
}

bool Machine::run_launch(Launch& launch) {
  double& free_sms = free_sms_[launch.rank];
  while (launch.clusters_admitted < launch.clusters() && free_sms + 1e-6 >= sms_per_cluster(launch)) {
    free_sms -= sms_per_cluster(launch);
    launch.resident.push_back(std::make_unique<Cluster>());
    launch.resident.back()->index = launch.clusters_admitted++;
  }
  auto& resident = launch.resident;
  for (size_t i = resident.size(); options_.schedule_seed && i > 1; --i) std::swap(resident[i - 1], resident[random(i)]);

  bool progress = false;
  for (auto& cluster : resident) {
    progress |= run_cluster(launch, *cluster);
    if (cluster->live_threads) continue;
    cluster.reset();
    free_sms += sms_per_cluster(launch);
  }
  std::erase(resident, nullptr);
  if (resident.empty() && launch.clusters_admitted == launch.clusters()) finish(launch);
  return progress;
}

void Machine::finish(Launch& launch) {
  launch.finished = true;
  const Clock end = clocks_.with(launch.end, actor::launch(launch.id), 1);
  // A launch's entry covers all its threads. Were theirs kept too, clocks would grow with every launch.
  launch.end = clocks_.without(end, [&](u64 who) {
    return who >> actor::kFamilyShift == actor::kThreads && end.time_of(actor::launch(blocks_[actor::block_of(who)].launch));
  });
  completed_[launch.rank] = clocks_.join(completed_[launch.rank], launch.end);
}

bool Machine::run_cluster(Launch& launch, Cluster& cluster) {
  if (cluster.blocks.empty()) instantiate(launch, cluster);
  const size_t blocks = cluster.blocks.size(), warps = cluster.blocks[0].warps.size();
  bool progress = false;
  for (int pass = 0; pass < kPasses; ++pass) {
    const size_t first = options_.schedule_seed ? random(blocks * warps) : 0;
    bool moved = false;
    for (size_t i = 0; i < blocks * warps; ++i) {
      const size_t at = (first + i) % (blocks * warps);
      moved |= run_warp(cluster.blocks[at / warps].warps[at % warps]);
    }
    if (!moved) break;
    progress = true;
  }
  return progress;
}

void Machine::instantiate(Launch& launch, Cluster& cluster) {
  std::array<u32, 3> clusters;
  for (int i = 0; i < 3; ++i) clusters[i] = launch.grid[i] / launch.cluster[i];
  const auto origin = coordinates(cluster.index, clusters);
  const u32 first_id = u32(blocks_.size());
  cluster.blocks.resize(volume(launch.cluster));
  cluster.live_threads = u32(cluster.blocks.size() * volume(launch.block));
  for (u32 rank = 0; rank < cluster.blocks.size(); ++rank) {
    Block& block = cluster.blocks[rank];
    const auto within = coordinates(rank, launch.cluster);
    for (int i = 0; i < 3; ++i) block.index[i] = origin[i] * launch.cluster[i] + within[i];
    block.launch = &launch;
    block.cluster = &cluster;
    block.id = first_id + rank;
    block.cluster_rank = rank;
    block.linear = block.index[0] + launch.grid[0] * (block.index[1] + launch.grid[1] * block.index[2]);
    blocks_.push_back({launch.id, launch.rank, block.linear, first_id});
    instantiate(block);
  }
}

void Machine::instantiate(Block& block) {
  const Launch& launch = *block.launch;
  const Kernel& kernel = *launch.kernel;
  const u32 threads = u32(volume(launch.block));
  if ((unchecked_bytes_ += block_bytes(launch)) > options_.memory_budget / 64) check_memory();
  // Unwritten memory holds NaNs, so that a use which escapes the checks still spoils the numbers.
  block.shared_data.assign(kernel.static_shared + launch.dynamic_shared, 0xFF);
  block.shared = Region(Region::kShared, block.shared_data.data(), block.shared_data.size(), kUnwritten | kScratch);
  block.warps.resize((threads + kLanes - 1) / kLanes);
  block.live_warps = kAllLanes >> (kLanes - block.warps.size());
  Knowledge start{launch.start, {}, {}, {}};
  // The end of the launch before acts as a fence: any relaxed write passes on what came before it.
  start.released[level(Scope::Gpu)] = start.released[level(Scope::Sys)] = launch.start;
  for (u32 index = 0; index < block.warps.size(); ++index) {
    Warp& warp = block.warps[index];
    warp.block = &block;
    warp.index = index;
    warp.launched = warp.alive = kAllLanes >> (kLanes - std::min<u32>(kLanes, threads - index * kLanes));
    warp.groups = {{0, warp.alive}};
    warp.registers.resize(kernel.slots);
    warp.taints.resize(kernel.slots);
    for (Slot slot : kernel.undefined) {
      std::ranges::fill(warp.registers[slot].v, ~0u);
      warp.taints[slot] = {{kAllLanes, kAllLanes, kAllLanes, kAllLanes}, kNoOrigin};
    }
    warp.knowledge.assign(warp.alive, warp.alive, start);
    warp.local_data.assign(size_t(kernel.local_bytes) * kLanes, 0xFF);
    warp.local.id = Region::kLocal;
    warp.local.flags = kScratch;
    warp.local.data = warp.local_data.data();
    warp.local.size = kernel.local_bytes;
    warp.local.unwritten.assign(warp.local_data.size(), 1);
  }
}

// What a thread of `launch` knows after its dependency wait.
Clock Machine::prerequisite(const Launch& launch) const { return launch.previous ? launch.previous->end : earlier_work_; }

void Machine::trigger(Block& block, const Clock& known) {
  if (std::exchange(block.triggered, true)) return;
  Launch& launch = *block.launch;
  ++launch.blocks_triggered;
  // A block that waits before it triggers proves to the next launch that the last one is complete.
  const Launch* previous = launch.previous;
  if (!known.time_of(previous ? actor::launch(previous->id) : actor::earlier_work)) return;
  launch.waited_first = true;
  launch.handoff = clocks_.join(launch.handoff, prerequisite(launch));
}

void Machine::exit_lanes(const Step& step) {
  Warp& warp = step.warp;
  Block& block = step.block();
  Cluster& cluster = *block.cluster;
  warp.knowledge.each(step.lanes, [&](const Knowledge& knowledge) {
    block.exit_clock = clocks_.join(block.exit_clock, knowledge.known);
    clocks_.add(block.exit_loose, knowledge.loose);
    for (const Clock& seen : knowledge.observed) step.launch().end = clocks_.join(step.launch().end, seen);
  });
  warp.alive &= ~step.lanes;
  cluster.live_threads -= std::popcount(step.lanes);
  cluster.arrived -= std::popcount(step.lanes & warp.cluster_arrived[cluster.phase % 2]);
  try_release(cluster);
  if (warp.alive) {
    settle_collectives(warp);
    settle_barrier(warp);
    converge(warp);
    return;
  }
  block.live_warps &= ~bit(warp.index);
  warp.knowledge = {};
  for (Barrier& barrier : block.barriers) try_release(block, barrier);
  if (block.live_warps) return;
  const Clock before = clocks_.join(block.exit_clock, block.exit_loose);
  for (const Visit& visit : block.visits) {
    const Record& record = records_[visit.record];
    const Mask late = unknown_to(before, record, record.lanes);
    if (!late || (visit.signal && !unknown_to(before, records_[visit.signal], record.lanes))) continue;
    const char* code = record.block == block.id ? "exit_before_copy" : "peer_exited";
    report(code, {site(record, late, "access"), site(step, step.lanes, "exit")}, Region::kShared, visit.offset);
  }
  if (block.tensor && block.tensor->allocated.any()) report("tensor_leak", {block.tensor->last_allocation, site(step, step.lanes, "exit")});
  exit_block(block);
}

void Machine::exit_block(Block& block) {
  trigger(block, block.exit_clock);
  // Its mbarriers and proxy fences mean nothing to later launches, which would otherwise carry them all.
  for (const auto family : {actor::kThreads, actor::kLaunches}) clocks_.add(block.launch->end, block.exit_clock.only(family));
  if (options_.trace) keep_trace(block);
}

void Machine::report_deadlock() {
  static const char* const actions[] = {"", "", "spins", "waits for its warp", "waits for its warp",
                                        "waits at a barrier", "waits for its cluster", "waits for the launch before",
                                        "", "waits for its warp"};
  std::vector<Site> sites;
  i64 excluded = 0;
  for (const auto& launch : launches_) {
    if (!launch->resident.empty()) excluded += i64(launch->clusters() - launch->clusters_admitted) * volume(launch->cluster);
    for (const auto& cluster : launch->resident)
      for (const Block& block : cluster->blocks)
        for (const Warp& warp : block.warps)
          for (const Group& group : warp.groups) {
            const u32 pc = group.state == Group::Spinning ? group.poll : group.pc;
            auto same = [&](const Site& at) { return at.pc == pc && launches_[at.launch]->kernel == launch->kernel; };
            if (sites.size() < 12 && std::ranges::none_of(sites, same))
              sites.push_back({launch->id, block.linear, warp.thread(first_lane(group.lanes)), pc, 
                               group.state == Group::AtPhase ? phase_state(warp, group) : actions[group.state]});
          }
  }
  // Those that poll or count are the likelier cause; the rest mostly wait for them.
  std::ranges::stable_partition(sites, [](const Site& at) { return at.action == "spins" || at.action.starts_with("lacks"); });
  sites.resize(std::min<size_t>(sites.size(), 6));
  report(excluded ? "deadlock_residency" : "deadlock", std::move(sites), Region::kNone, excluded);
}

}  // namespace ws
