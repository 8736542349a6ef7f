#include "launches.h"

#include <stdexcept>

#include "addresses.h"

namespace ws {
namespace {

// The first block of cluster number `index`, among clusters of `size` blocks in a grid of `whole`.
Dims origin_of(u64 index, const Dims& whole, const Dims& size) {
  Dims origin;
  for (int i = 0; i < 3; ++i) {
    origin[i] = u32(index % (whole[i] / size[i])) * size[i];
    index /= whole[i] / size[i];
  }
  return origin;
}

void prepare(Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  launch.param_region = {RegionKind::Param, launch.parameters.data(), launch.parameters.size(), kReadOnly};
  launch.const_region = {RegionKind::Const, const_cast<u8*>(kernel.module_data.data()), kernel.module_data.size(),
                         kReadOnly};
  launch.reached.resize(kernel.code.size());
}

void make_constants(Launch& launch) {
  for (u32 rank = 1; rank < volume(launch.preferred_cluster); ++rank) {
    std::vector<Lanes>& constants = launch.constants.emplace_back(launch.kernel->constants);
    for (const u32 index : launch.kernel->shared_constants)
      for (u32& address : constants[index].v) address = in_peer(address, rank);
  }
}

}  // namespace

Launches::Launches(Clocks& clocks, const Actors& actors, u32 ranks)
    : clocks_(clocks), actors_(actors), earlier_work_(clocks.with({}, actor::earlier_work, 1)), running_(ranks) {}

const Launch& Launches::add(LaunchConfig config) {
  const u32 id = u32(entries_.size());
  if (std::ranges::any_of(config.after, [&](u32 other) { return other >= id; }) ||
      (config.previous && *config.previous >= id))
    throw std::invalid_argument("a launch can only follow earlier ones");
  Entry& entry = *entries_.emplace_back(std::make_unique<Entry>());
  Launch& launch = entry.launch;
  static_cast<LaunchConfig&>(launch) = std::move(config);
  launch.id = id;
  if (launch.kernel) {
    prepare(launch);
    entry.triggered = std::vector<bool>(entry.blocks_left = volume(launch.grid));
  }
  for (const u32 other : launch.after)
    if (!entries_[other]->finished) entries_[other]->dependents.push_back(&entry), ++entry.obstacles;
  if (launch.previous && !entries_[*launch.previous]->handed_off)
    entries_[*launch.previous]->early_dependents.push_back(&entry), ++entry.obstacles;
  if (!entry.obstacles) ready_.push_back(&entry);
  ++unfinished_;
  return launch;
}

void Launches::clear_obstacle(Entry& entry) {
  if (!--entry.obstacles) ready_.push_back(&entry);
}

void Launches::hand_off(Entry& entry) {
  entry.handed_off = true;
  for (Entry* next : std::exchange(entry.early_dependents, {})) clear_obstacle(*next);
}

std::vector<Launch*> Launches::running(u32 rank) {
  for (Entry* entry : running_[rank])
    if (entry->blocks_triggered == entry->triggered.size()) hand_off(*entry);
  while (!ready_.empty())
    for (Entry* entry : std::exchange(ready_, {})) start(*entry);
  std::vector<Launch*> launches;
  for (Entry* entry : running_[rank]) launches.push_back(&entry->launch);
  return launches;
}

void Launches::start(Entry& entry) {
  Launch& launch = entry.launch;
  launch.start = !launch.pdl ? earlier_work_ : launch.previous ? entries_[*launch.previous]->handoff : Clock();
  for (const u32 other : launch.after) clocks_.add(launch.start, entries_[other]->end);
  entry.handoff = entry.end = launch.start;
  if (!launch.kernel) return finish(launch);
  make_constants(launch);
  for (const OutsideAccess& access : outside_)
    if (!launch.start.time_of(actor::launch(access.launch))) launch.outside.push_back(access);
  running_[launch.rank].push_back(&entry);
  kernels_started_.push_back(launch.id);
}

void Launches::finish(const Launch& launch) {
  Entry& entry = *entries_[launch.id];
  entry.finished = true;
  --unfinished_;
  entry.launch.constants = {};
  // A launch's entry covers all its threads. Were theirs kept too, clocks would grow with every launch.
  const Clock launches = clocks_.with(entry.end.only(actor::kLaunches), actor::launch(launch.id), 1);
  const Clock threads = clocks_.without(entry.end.only(actor::kThreads), [&](u64 who) {
    return launches.time_of(actor::launch(actors_.blocks[actor::block_of(who)].launch->id));
  });
  entry.end = clocks_.join(threads, launches);
  std::erase(running_[launch.rank], &entry);
  hand_off(entry);
  for (Entry* next : std::exchange(entry.dependents, {})) clear_obstacle(*next);
}

std::vector<OutsideAccess> Launches::add_outside(const OutsideAccess& access) {
  const Clock& start = at(access.launch).start;
  std::vector<OutsideAccess> races;
  std::erase_if(outside_, [&](const OutsideAccess& old) {
    if (old.region != access.region || old.launch == access.launch) return false;
    if (start.time_of(actor::launch(old.launch))) {
      // A launch that races with the old one then races with the new one too.
      const bool covers = access.rows == 1 ? access.start <= old.start && old.end() <= access.end()
                                           : std::tie(access.start, access.bytes, access.pitch, access.rows) ==
                                                 std::tie(old.start, old.bytes, old.pitch, old.rows);
      return covers && (access.writes || !old.writes);
    }
    for (u64 row = 0; row < access.rows && (old.writes || access.writes); ++row)
      if (old.overlaps(access.start + row * access.pitch, access.bytes)) return races.push_back(old), false;
    return false;
  });
  outside_.push_back(access);
  return races;
}

bool Launches::follows_all(const Launch& launch) const {
  return std::ranges::all_of(kernels_started_, [&](u32 id) { return launch.start.time_of(actor::launch(id)); });
}

std::optional<ClusterShape> Launches::take_cluster(const Launch& launch, bool preferred) {
  Entry& entry = *entries_[launch.id];
  const std::lock_guard held(entry.lock);
  const Dims& tile = launch.preferred_cluster;
  if (preferred || entry.split.empty()) {
    if (entry.tiles_taken == volume(launch.grid) / volume(tile)) return std::nullopt;
    const Dims origin = origin_of(entry.tiles_taken++, launch.grid, tile);
    if (preferred) return entry.blocks_left -= volume(tile), ClusterShape{origin, tile};
    for (u64 i = 0; i < volume(tile) / volume(launch.cluster); ++i) {
      Dims within = origin_of(i, tile, launch.cluster);
      for (int axis = 0; axis < 3; ++axis) within[axis] += origin[axis];
      entry.split.push_back({within, launch.cluster});
    }
  }
  const ClusterShape shape = entry.split.front();
  entry.split.pop_front();
  entry.blocks_left -= volume(shape.size);
  return shape;
}

std::optional<ClusterShape> Launches::cancel_cluster(const Launch& launch, bool preferred) {
  const std::optional<ClusterShape> shape = take_cluster(launch, preferred);
  Entry& entry = *entries_[launch.id];
  const std::lock_guard held(entry.lock);
  if (shape) entry.blocks_triggered += volume(shape->size);
  return shape;
}

void Launches::add_to_end(Clocks& clocks, const Launch& launch, const Clock& clock) {
  if (!clock) return;
  Entry& entry = *entries_[launch.id];
  const std::lock_guard held(entry.lock);
  clocks.add(entry.end, clock);
}

void Launches::trigger(Clocks& clocks, const Block& block, const Clock& known) {
  const Launch& launch = *block.launch;
  Entry& entry = *entries_[launch.id];
  const std::lock_guard held(entry.lock);
  if (entry.triggered[block.linear]) return;
  entry.triggered[block.linear] = true;
  ++entry.blocks_triggered;
  // A block that waits before it triggers proves to the next launch that the last one is complete.
  if (!known.time_of(launch.previous ? actor::launch(*launch.previous) : actor::earlier_work)) return;
  entry.waited_first = true;
  if (const Clock* before = prerequisite(launch)) clocks.add(entry.handoff, *before);
}

const Clock* Launches::prerequisite(const Launch& launch) const {
  if (!launch.previous) return &earlier_work_;
  const Entry& previous = *entries_[*launch.previous];
  return previous.finished ? &previous.end : nullptr;
}

}  // namespace ws
