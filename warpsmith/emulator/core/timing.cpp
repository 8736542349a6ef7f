#include "timing.h"

#include <set>
#include <stdexcept>

namespace ws::timing {

Simulation::Simulation(const Constants& constants, Layout layout, bool profiles)
    : world_{constants, {}, Paths(profiles)}, layout_(std::move(layout)) {
  calls_.emplace_back(world_, nothing_);
}

u32 Simulation::add_call(const Recording& recording, std::span<const u32> warm) {
  Call& call = calls_.emplace_back(world_, recording);
  for (const u32 buffer : warm) call.lines.keep(u16(buffer));
  return u32(calls_.size() - 1);
}

u32 Simulation::add_launch(u32 call, u32 launch, Running::Order order) {
  const Recording::Launch& trace = calls_.at(call).recording.launches.at(launch);
  return add(trace.rank, calls_[call], &trace, std::move(order), {}).number;
}

u32 Simulation::add_assumed(Running::Assumed assumed, Running::Order order) {
  return add(0, calls_[0], nullptr, std::move(order), assumed).number;
}

Running& Simulation::add(u32 rank, Call& call, const Recording::Launch* trace, Running::Order order,
                         Running::Assumed assumed) {
  const u32 number = u32(launches_.size());
  if (started_ || std::ranges::any_of(order.after, [&](u32 other) { return other >= number; }) ||
      (order.previous && *order.previous >= number))
    throw std::invalid_argument("a launch can only follow earlier ones, and must be added before the run");
  Gpu& gpu = gpus_.try_emplace(rank, world_, layout_).first->second;
  Running& launch = launches_.emplace_back(number, gpu, call, trace, std::move(order), assumed);
  for (const u32 other : launch.order.after) launch.follow(launches_[other], false);
  if (launch.order.previous) launch.follow(launches_[*launch.order.previous], true);
  return launch;
}

void Simulation::start() {
  std::set<std::pair<const Call*, const Recording::Launch*>> added;
  for (const Running& launch : launches_) added.emplace(&launch.call, launch.trace);
  for (Call& call : calls_)
    for (u32 i = 0; i < call.landings.size(); ++i) {
      const u32 launch = call.recording.landings[i].launch;
      if (launch != Recording::kNone && !added.contains({&call, &call.recording.launches[launch]})) call.land(i, {});
    }
  for (Running& launch : launches_) launch.unblock({});
}

// In the emulator, a strong load may have found a write that on this GPU comes only after it. It was then no poll.
// Real polls may be held up behind it, so all go on only from now: otherwise such a load would make them free.
bool Simulation::excuse() {
  bool any = false;
  for (Call& call : calls_) {
    for (u32 i = 0; i < call.landings.size(); ++i) {
      Latch& latch = call.landings[i];
      if (latch.waiting.empty()) continue;
      latch.missing = 1;
      any = true;
      call.land(i, world_.paths.extend({}, world_.agenda.now(), Cause::Polling, {0}));
    }
    if (any) break;
  }
  return any;
}

bool Simulation::run(u32 number) {
  if (!std::exchange(started_, true)) start();
  for (const Running& launch = launches_.at(number); !launch.ended;)
    if (!world_.agenda.run_next() && !excuse()) return false;
  return true;
}

std::vector<Simulation::Share> Simulation::critical_path(u32 number, double since) const {
  std::map<std::tuple<Cause, u32, u32>, double> totals;
  double until = launches_.at(number).end.time;
  for (u32 path = launches_[number].end.path; path && until > since;) {
    const Paths::Step& step = world_.paths[path];
    const double from = std::clamp(world_.paths[step.earlier].until, since, until);
    totals[{step.cause, step.origin.launch, step.origin.site}] += until - from;
    until = from;
    path = step.earlier;
  }
  std::vector<Share> shares;
  for (const auto& [key, cycles] : totals)
    shares.push_back({std::get<0>(key), {std::get<1>(key), std::get<2>(key)}, cycles});
  return shares;
}

}  // namespace ws::timing
