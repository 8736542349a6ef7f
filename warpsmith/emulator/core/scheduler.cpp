#include "scheduler.h"

namespace ws {
namespace {

constexpr int kPasses = 64;      // before a rank or a cluster that could go on gives way
constexpr u64 kSlice = 1 << 14;  // instructions before a warp gives way

double sms_per_cluster(const Launch& launch) { return double(volume(launch.cluster)) / launch.blocks_per_sm; }

Site stuck_site(Warp& warp, const Group& group) {
  const Execution exec = Execution::of(warp, group);
  switch (group.state) {
    case Group::Spinning: return Execution::of(warp, {group.poll, group.lanes}).site(Action::Spins);
    case Group::AtPhase: return Mbarriers::stuck_at(exec);
    case Group::InBarrier: return exec.site(Action::WaitsAtBarrier);
    case Group::AtCluster: return exec.site(Action::WaitsForCluster);
    case Group::AtGrid: return exec.site(Action::WaitsForLaunch);
    default: return exec.site(Action::WaitsForWarp);
  }
}

}  // namespace

template <class T>
void Scheduler::shuffle(std::vector<T>& items) {
  for (size_t i = items.size(); seed_ && i > 1; --i) std::swap(items[i - 1], items[random(i)]);
}

void Scheduler::run() {
  residents_.resize(streams_.launches());
  std::vector<u32> ranks(free_sms_.size());
  for (u32 rank = 0; rank < ranks.size(); ++rank) ranks[rank] = rank;
  for (bool progress = true; progress;) {
    progress = false;
    shuffle(ranks);
    // Each rank runs as far ahead as it can, which is when mailbox protocols break.
    for (u32 rank : ranks)
      for (int pass = 0; pass < kPasses && run_rank(rank); ++pass) progress = true;
  }
  if (!streams_.all_finished()) report_deadlock();
}

bool Scheduler::run_rank(u32 rank) {
  std::vector<Launch*> launches = streams_.running(rank);
  if (seed_ % 2) std::ranges::reverse(launches);
  bool progress = false;
  for (Launch* launch : launches) progress |= run_launch(*launch);
  return progress;
}

bool Scheduler::run_launch(Launch& launch) {
  double& free_sms = free_sms_[launch.rank];
  auto& [admitted, clusters] = residents_[launch.id];
  while (admitted < launch.clusters() && free_sms + 1e-6 >= sms_per_cluster(launch)) {
    free_sms -= sms_per_cluster(launch);
    clusters.emplace_back(std::make_unique<Cluster>())->index = admitted++;
  }
  shuffle(clusters);

  bool progress = false;
  for (auto& cluster : clusters) {
    progress |= run_cluster(launch, *cluster);
    if (cluster->live_threads) continue;
    cluster.reset();
    free_sms += sms_per_cluster(launch);
  }
  std::erase(clusters, nullptr);
  if (clusters.empty() && admitted == launch.clusters()) streams_.finish(launch);
  return progress;
}

bool Scheduler::run_cluster(Launch& launch, Cluster& cluster) {
  if (cluster.blocks.empty()) blocks_.start(launch, cluster);
  const size_t blocks = cluster.blocks.size(), warps = cluster.blocks[0].warps.size();
  bool progress = false;
  for (int pass = 0; pass < kPasses; ++pass) {
    const size_t first = seed_ ? random(blocks * warps) : 0;
    bool moved = false;
    for (size_t i = 0; i < blocks * warps; ++i) {
      const size_t at = (first + i) % (blocks * warps);
      moved |= interpreter_.run(cluster.blocks[at / warps].warps[at % warps], seed_ ? 16 + random(kSlice) : kSlice);
    }
    if (!moved) break;
    progress = true;
  }
  return progress;
}

void Scheduler::report_deadlock() {
  std::vector<Site> sites;
  i64 excluded = 0;
  for (u32 id = 0; id < residents_.size(); ++id) {
    const Launch& launch = streams_.launch(id);
    const auto& [admitted, clusters] = residents_[id];
    if (!clusters.empty()) excluded += i64(launch.clusters() - admitted) * volume(launch.cluster);
    for (const auto& cluster : clusters)
      for (Block& block : cluster->blocks)
        for (Warp& warp : block.warps)
          for (const Group& group : warp.groups) {
            const Site site = stuck_site(warp, group);
            if (sites.size() < 12 && std::ranges::find(sites, site.instr, &Site::instr) == sites.end())
              sites.push_back(site);
          }
  }
  // Those that poll or count are the likelier cause; the rest mostly wait for them.
  std::vector<Site> shown;
  for (const bool likely : {true, false})
    for (const Site& site : sites)
      if (shown.size() < 6 && likely == (site.action == Action::Spins || site.action == Action::WaitsForPhase))
        shown.push_back(site);
  findings_.report(excluded ? Problem::DeadlockResidency : Problem::Deadlock, shown, {.offset = excluded});
}

}  // namespace ws
