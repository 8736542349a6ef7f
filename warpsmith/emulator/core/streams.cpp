#include "streams.h"

namespace ws {

Streams::Streams(Clocks& clocks, HappensBefore& order, Tracer& tracer, u32 ranks)
    : clocks_(clocks),
      order_(order),
      tracer_(tracer),
      earlier_work_(clocks.with({}, actor::earlier_work, 1)),
      streams_(ranks) {}

const Launch& Streams::add(LaunchConfig config) {
  std::vector<Entry*>& queue = streams_[config.rank].queue;
  Entry& entry = *entries_.emplace_back(std::make_unique<Entry>());
  Launch& launch = entry.launch;
  static_cast<LaunchConfig&>(launch) = std::move(config);
  const std::vector<u8>& module_data = launch.kernel->module_data;
  launch.id = u32(entries_.size() - 1);
  launch.place = u32(queue.size());
  launch.param_region = Region(RegionKind::Param, launch.parameters.data(), launch.parameters.size(), kReadOnly);
  launch.const_region = Region(RegionKind::Const, const_cast<u8*>(module_data.data()), module_data.size(), kReadOnly);
  launch.reached.resize(launch.kernel->code.size());
  entry.previous = queue.empty() ? nullptr : queue.back();
  entry.triggered = std::vector<bool>(volume(launch.grid));
  queue.push_back(&entry);
  return launch;
}

std::vector<Launch*> Streams::running(u32 rank) {
  std::vector<Launch*> launches;
  for (Entry* entry : streams_[rank].queue) {
    if (!try_start(*entry)) break;
    launches.push_back(&entry->launch);
  }
  return launches;
}

bool Streams::try_start(Entry& entry) {
  if (entry.started) return true;
  Launch& launch = entry.launch;
  if (!launch.pdl) {
    const Stream& stream = streams_[launch.rank];
    if (stream.queue.front() != &entry) return false;
    launch.start = clocks_.join(stream.completed, earlier_work_);
  } else if (const Entry* previous = entry.previous) {
    if (previous->blocks_triggered < volume(previous->launch.grid)) return false;
    launch.start = previous->handoff;
  }
  entry.handoff = launch.start;
  return entry.started = true;
}

void Streams::block_exited(const Block& block, const Clock& known) {
  trigger(block, known);
  // Its mbarriers and proxy fences mean nothing to later launches, which would otherwise carry them all.
  for (const auto family : {actor::kThreads, actor::kLaunches}) add_to_end(*block.launch, known.only(family));
}

void Streams::finish(const Launch& launch) {
  Entry& entry = *entries_[launch.id];
  entry.finished = true;
  const Clock end = clocks_.with(entry.end, actor::launch(launch.id), 1);
  // A launch's entry covers all its threads. Were theirs kept too, clocks would grow with every launch.
  entry.end = clocks_.without(end, [&](u64 who) {
    return who >> actor::kFamilyShift == actor::kThreads &&
           end.time_of(actor::launch(order_.block(actor::block_of(who)).launch->id));
  });
  Stream& stream = streams_[launch.rank];
  clocks_.add(stream.completed, entry.end);
  std::erase(stream.queue, &entry);
}

bool Streams::all_finished() const {
  return std::ranges::all_of(streams_, [](const Stream& stream) { return stream.queue.empty(); });
}

void Streams::trigger(const Execution& exec) {
  trigger(exec.block(), exec.warp.knowledge.of(first_lane(exec.lanes)).known);
}

void Streams::trigger(const Block& block, const Clock& known) {
  Entry& entry = *entries_[block.launch->id];
  if (entry.triggered[block.linear]) return;
  entry.triggered[block.linear] = true;
  ++entry.blocks_triggered;
  // A block that waits before it triggers proves to the next launch that the last one is complete.
  if (!known.time_of(entry.previous ? actor::launch(entry.previous->launch.id) : actor::earlier_work)) return;
  entry.waited_first = true;
  clocks_.add(entry.handoff, prerequisite(entry));
}

void Streams::wait(const Execution& exec) {
  exec.warp.park(pass_wait(exec) ? Group{exec.pc + 1, exec.lanes} : Group{exec.pc, exec.lanes, Group::AtGrid});
}

bool Streams::pass_wait(const Execution& exec) {
  if (exec.launch().pdl) {
    const Entry& entry = *entries_[exec.launch().id];
    if (entry.previous && !entry.previous->finished) return false;
    order_.learn(exec, Knowledge::after_launch(prerequisite(entry)));
  }
  tracer_.record_sync(exec);
  return true;
}

}  // namespace ws
