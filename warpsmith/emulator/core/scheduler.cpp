#include "scheduler.h"

namespace ws {
namespace {

constexpr int kPasses = 64;      // before a rank or a cluster that could go on gives way
constexpr u64 kSlice = 1 << 14;  // instructions before a warp gives way

// A run uses more threads only after its first instructions, so that a small one is the same every time.
constexpr u64 kSerialStart = 1 << 20, kWorthThreads = 1 << 15;

Site stuck_site(Warp& warp, const Group& group) {
  const Execution exec = Execution::of(warp, group);
  switch (group.state) {
    case Group::Spinning: return Execution::of(warp, {group.poll, group.lanes}).site(Action::Spins);
    case Group::AtPhase: return Mbarriers::stuck_at(exec);
    case Group::InBarrier: return exec.site(Action::WaitsAtBarrier);
    case Group::AtCluster: return exec.site(Action::WaitsForCluster);
    case Group::AtGrid: return exec.site(Action::WaitsForLaunch);
    case Group::Retrying:
      return exec.site(exec.in.op == Op::GroupWait      ? Action::WaitsForWarpgroup
                       : exec.in.op == Op::SetRegisters ? Action::WaitsForRegisters
                                                        : Action::WaitsForColumns);
    default: return exec.site(Action::WaitsForWarp);
  }
}

// Roughly in cycles.
float work_done(const Cluster& cluster) {
  constexpr float kSpread = 0.05f;
  float most = 0;
  for (const Block& block : cluster.blocks)
    most = std::max(most, (1 + kSpread * pace_of(block)) * float(block.instructions / 2 + block.traced_sectors));
  return most;
}

// Of the clusters that have claimed work, those that have done least go on. Returns whether there were any.
bool resume_claims(const std::vector<Cluster*>& clusters) {
  std::vector<std::pair<float, size_t>> held;
  for (size_t i = 0; i < clusters.size(); ++i)
    if (clusters[i]->pause == Pause::ForClaim) held.emplace_back(work_done(*clusters[i]), i);
  std::ranges::sort(held);
  for (size_t i = 0; 16 * i < held.size(); ++i) clusters[held[i].second]->pause = Pause::None;
  return !held.empty();
}

}  // namespace

template <class T>
void Scheduler::shuffle(std::vector<T>& items) {
  for (size_t i = items.size(); seed_ && i > 1; --i) std::swap(items[i - 1], items[random_.below(i)]);
}

void Scheduler::run() {
  std::vector<u32> ranks(gpus_.size());
  for (u32 rank = 0; rank < ranks.size(); ++rank) ranks[rank] = rank;
  for (bool progress = true; progress || let_more_start() || let_lanes_pass();) {
    progress = false;
    shuffle(ranks);
    // Each rank runs as far ahead as it can, which is when mailbox protocols break.
    for (size_t first = 0, count; first < ranks.size(); first += count) {
      const bool in_groups = few_clusters_ && crew_.instructions() > kSerialStart;
      count = std::min<size_t>(in_groups ? crew_.size() : 1, ranks.size() - first);
      progress |= run_ahead({&ranks[first], count});
    }
    progress |= stragglers_.any();
  }
}

bool Scheduler::run_ahead(std::span<const u32> ranks) {
  const Memory& memory = crew_.first().memory;
  for (int pass = 0; pass < kPasses; ++pass) {
    const u64 version = memory.version();
    const bool moved = run_ranks(ranks);
    // A poll that counts its tries always moves, and one that stores its count always changes memory.
    const bool quiet = !moved || memory.version() == version || pass == kPasses - 1;
    if (!(quiet && stragglers_.let_go(ranks, !moved)) && !moved) return pass > 0;
  }
  return true;
}

bool Scheduler::run_ranks(std::span<const u32> ranks) {
  std::vector<Launch*> launches;
  std::vector<Cluster*> clusters;
  for (const u32 rank : ranks) std::ranges::copy(launches_.running(rank), std::back_inserter(launches));
  if (seed_ % 2) std::ranges::reverse(launches);
  for (Launch* launch : launches) {
    admit(*launch);
    auto& resident = residents_[launch->id].clusters;
    shuffle(resident);
    for (const auto& cluster : resident) clusters.push_back(cluster.get());
  }
  if (!clusters.empty()) few_clusters_ = clusters.size() < crew_.size() * ranks.size();
  bool progress = take_turns(clusters);
  progress |= resume_claims(clusters);
  for (Launch* launch : launches) progress |= retire(*launch);
  return progress;
}

void Scheduler::admit(Launch& launch) {
  Residents& residents = residents_[launch.id];
  Placement& gpu = gpus_[launch.rank];
  const Needs needs = Needs::of(launch);
  const u32 plain = u32(volume(launch.cluster)), large = u32(volume(launch.preferred_cluster));
  while (const u64 left = launches_.blocks_left(launch)) {
    // A GPU may start a grid as slowly as it likes. One that cancels its own clusters should find some to cancel.
    if (launch.kernel->has(Op::TryCancel) && residents.held_back && !residents.clusters.empty() &&
        3 * left <= 2 * volume(launch.grid))
      return;
    // Clusters of both sizes take turns, so that both paths of the kernel run.
    bool preferred = plain == large || (left % large == 0 && residents.admitted++ % 2 == 0);
    std::vector<u16> sms = gpu.find_room(needs, preferred ? large : plain);
    if (sms.empty() && preferred && plain != large) preferred = false, sms = gpu.find_room(needs, plain);
    if (sms.empty()) return;
    Cluster& cluster = *residents.clusters.emplace_back(std::make_unique<Cluster>());
    static_cast<ClusterShape&>(cluster) = launches_.take_cluster(launch, preferred).value();
    cluster.launch = &launch;
    cluster.sms = std::move(sms);
    gpu.enter(needs, cluster.sms);
  }
}

bool Scheduler::let_more_start() {
  bool any = false;
  for (auto& [id, residents] : residents_)
    any |= std::exchange(residents.held_back, false) && launches_.blocks_left(launches_.at(id));
  return any;
}

bool Scheduler::let_lanes_pass() {
  bool any = false;
  for (auto& [id, residents] : residents_)
    for (const auto& cluster : residents.clusters)
      if (std::exchange(cluster->holds_lanes, false)) any = cluster->lanes_may_pass = true;
  return any;
}

bool Scheduler::take_turns(const std::vector<Cluster*>& clusters) {
  std::atomic<bool> progress = false;
  const u64 start = seed_ ? random_.below(~u64{0}) : 0;
  auto turn = [&](Worker& worker, size_t index) {
    if (take_turn(worker, *clusters[index], {mix(start + index)})) progress.store(true, std::memory_order_relaxed);
  };
  for (size_t index = 0; index < clusters.size(); ++index) {
    const u64 before = crew_.instructions(), left = clusters.size() - index;
    if (crew_.size() > 1 && left > 1 && before > kSerialStart && left * last_turn_ > kWorthThreads) {
      crew_.share(index, clusters.size(), turn);
      last_turn_ = (crew_.instructions() - before) / left;
      break;
    }
    turn(crew_.first(), index);
    last_turn_ = crew_.instructions() - before;
  }
  return progress;
}

bool Scheduler::take_turn(Worker& worker, Cluster& cluster, Random random) {
  if (cluster.pause == Pause::ForClaim) return false;
  if (&worker == &crew_.first()) current_ = cluster.launch->id;
  if (cluster.blocks.empty()) worker.blocks.start(cluster);
  const size_t blocks = cluster.blocks.size(), warps = cluster.blocks[0].warps.size();
  bool progress = false;
  for (int pass = 0; pass < kPasses; ++pass) {
    const size_t first = seed_ ? random.below(blocks * warps) : 0;
    bool moved = false;
    for (size_t i = 0; i < blocks * warps; ++i) {
      const size_t at = (first + i) % (blocks * warps);
      Warp& warp = cluster.blocks[at / warps].warps[at % warps];
      moved |= worker.interpreter.run(warp, seed_ ? 16 + random.below(kSlice) : kSlice);
    }
    progress |= moved;
    if (!moved || cluster.pause != Pause::None) break;
  }
  if (cluster.pause == Pause::ForPolls) cluster.pause = Pause::None;
  worker.memory.end_turn();
  if (!cluster.live_threads) {
    residents_.at(cluster.launch->id).blocks_done += blocks;
    cluster.blocks.clear();  // at once, so that the next cluster gets memory that is still in the cache
    cluster.finished = true;
  }
  return progress;
}

bool Scheduler::retire(Launch& launch) {
  auto& clusters = residents_[launch.id].clusters;
  std::erase_if(clusters, [&](const auto& cluster) {
    if (cluster->finished) gpus_[launch.rank].leave(Needs::of(launch), cluster->sms);
    return cluster->finished;
  });
  if (!clusters.empty() || launches_.blocks_left(launch)) return false;
  residents_.erase(launch.id);
  launches_.finish(launch);
  return true;
}

Scheduler::Progress Scheduler::progress() const {
  const auto found = residents_.find(current_);
  return {current_, found == residents_.end() ? 0 : found->second.blocks_done.load()};
}

void Scheduler::report_deadlock() {
  std::vector<Site> sites;
  i64 excluded = 0;
  for (const auto& [id, residents] : residents_) {
    const auto& clusters = residents.clusters;
    if (!clusters.empty()) excluded += i64(launches_.blocks_left(launches_.at(id)));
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
      if (shown.size() < 6 && likely == (site.action == Action::Spins || site.action == Action::WaitsForPhase ||
                                         site.action == Action::WaitsForRegisters))
        shown.push_back(site);
  findings_.report(excluded ? Problem::DeadlockResidency : Problem::Deadlock, shown, {.offset = excluded});
}

}  // namespace ws
