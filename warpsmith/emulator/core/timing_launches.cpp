#include "timing_launches.h"

#include <cmath>

namespace ws::timing {

Call::Call(World& world, const Recording& recording)
    : world(world), recording(recording), landings(recording.landings.size()) {
  for (size_t i = 0; i < landings.size(); ++i) landings[i].missing = std::max(recording.landings[i].inputs, 1u);
  for (const u32 buffer : recording.mailboxes) lines.keep(buffer);
}

void Call::land(u32 first, const Moment& moment) {
  const double skew = world.constants.rank_skew * std::log2(std::max(recording.ranks, 2u));
  for (std::vector<std::pair<u32, Moment>> stack{{first, moment}}; !stack.empty();) {
    auto [number, at] = stack.back();
    stack.pop_back();
    const Recording::Landing& landing = recording.landings[number];
    if (landing.skewed && at.time)
      at = world.paths.extend(at, at.time + skew, Cause::Nvlink, world.paths[at.path].origin);
    if (!landings[number].signal(world.agenda, at)) continue;
    for (const u32 next : std::span(recording.outputs).subspan(landing.first_output, landing.outputs))
      stack.emplace_back(next, landings[number].moment);
  }
}

Gpu::Gpu(World& world, const Layout& layout) : world(world), placement({layout}) {
  for (size_t gpc = 0; gpc < layout.size(); ++gpc)
    for (u32 i = 0; i < layout[gpc]; ++i) sms.emplace_back(world, *this, world.agenda, gpc % 2);
}

void Gpu::dispatch(const Moment& now) {
  for (Running* launch : starting)
    while (launch->start_cluster(now)) {
    }
  std::erase_if(starting, [](const Running* launch) { return launch->all_started(); });
}

void Resident::trigger(const Moment& now) {
  if (!std::exchange(triggered, true)) launch.block_triggered(now);
}

void Resident::return_permit(const Moment& now) {
  if (!std::exchange(has_permit, false)) return;
  sm.gpu.placement.return_permit(cluster_sms, cluster_rank);
  sm.gpu.alarms.set(now.time, [&gpu = sm.gpu, now] { gpu.dispatch(now); });
}

void Resident::warp_exited(const Moment& now, const Moment& drained) {
  left.merge(now);
  launch.end.merge(drained);
  if (--live_warps) return;
  trigger(left);
  return_permit(left);
  sm.gpu.alarms.set(left.time, [this] {
    std::vector<Warp>().swap(warps);
    loads = std::vector<Moment>();
    sm.gpu.placement.leave(launch.trace->needs, cluster_sms.subspan(cluster_rank, 1));
    const double next = left.time + launch.world.constants.block_start;
    sm.gpu.dispatch(launch.world.paths.extend(left, next, Cause::NextWave, {launch.number}));
  });
  launch.part_done(left);
}

Running::Running(u32 number, Gpu& gpu, Call& call, const Recording::Launch* trace, Order order, Assumed assumed)
    : number(number),
      world(gpu.world),
      gpu(gpu),
      call(call),
      trace(trace),
      code(trace ? &call.recording.codes[trace->code] : nullptr),
      order(std::move(order)),
      assumed_(assumed),
      untriggered_(trace ? u32(trace->blocks.size()) : 1),
      unfinished_(untriggered_) {}

void Running::follow(Running& earlier, bool under_pdl) {
  ++obstacles_;
  (under_pdl ? earlier.overlappers_ : earlier.followers_).push_back(this);
  if (under_pdl) released.missing = 1, ++unfinished_;  // no launch is complete before the one that it overlaps
}

void Running::unblock(const Moment& moment) {
  ready_.merge(moment);
  if (!--obstacles_) gpu.alarms.set(ready_.time, [this] { begin(); });
}

void Running::begin() {
  if (!trace) {
    started = ready_.time;
    const double done = gpu.uncore.stream(started, assumed_.bytes, traffic) + assumed_.cycles;
    const Moment moment = world.paths.extend(ready_, done, Cause::Assumed, {number});
    return block_triggered(moment), part_done(moment);
  }
  gates.resize(trace->signals.size());
  for (size_t i = 0; i < gates.size(); ++i) gates[i].missing = trace->signals[i];
  l2_sectors.resize(code->deeds.size());
  repeats = gpu.code.contains(code);
  gpu.starting.push_back(this);
  gpu.dispatch(ready_);
}

bool Running::start_cluster(const Moment& now) {
  if (all_started()) return false;
  const Needs& needs = trace->needs;
  std::vector<u16> found = gpu.placement.find_room(needs, trace->blocks[next_block_].cluster_size);
  if (found.empty()) return false;
  const std::span<const u16> sms = clusters_.emplace_back(std::move(found));
  gpu.placement.enter(needs, sms);
  Moment start = ready_;
  start.merge(now);
  const double turn = gpu.dispatcher.take(start.time, double(sms.size()) * world.constants.block_dispatch);
  start = world.paths.extend(start, turn, Cause::NextWave, {number});
  if (started < 0) started = start.time;
  for (u32 rank = 0; rank < sms.size(); ++rank, ++next_block_) {
    Sm& sm = gpu.sms[sms[rank]];
    sm.l1_bytes = Sm::kL1AndShared - gpu.placement.carveout(sms[rank]);
    const double pace = 1 + world.constants.sm_spread * trace->blocks[next_block_].pace;
    auto &in_sm = sm.code[code], &in_l2 = gpu.code[code];
    in_sm.resize(code->stages.size()), in_l2.resize(code->stages.size());
    blocks_.push_back({*this, sm, sms, rank, pace, in_sm, in_l2, needs.warps, false, needs.permit, {}, {}, {}});
    Resident& block = blocks_.back();
    block.loads.resize(size_t(needs.warps) * code->slots);
    block.warps.reserve(needs.warps);
    for (u32 warp = 0; warp < needs.warps; ++warp) {
      const u32* const starts = &trace->warp_starts[next_block_ * needs.warps + warp];
      const auto entries = std::span(trace->entries).subspan(starts[0], starts[1] - starts[0]);
      world.agenda.add(&block.warps.emplace_back(block, entries, block.loads.data() + warp * code->slots, start),
                       start.time);
    }
  }
  return true;
}

void Running::block_triggered(const Moment& now) {
  triggered_.merge(now);
  if (--untriggered_) return;
  for (Running* next : overlappers_) {
    const double latency = trace ? world.constants.pdl_start : world.constants.boundary;
    next->unblock(world.paths.extend({triggered_.time, triggered_.path, 0}, triggered_.time + latency, Cause::Launch,
                                     {next->number}));
  }
}

void Running::part_done(const Moment& now) {
  end.merge(now);
  if (--unfinished_) return;
  ended = true;
  const Constants& c = world.constants;
  for (Running* next : followers_) {
    const double latency = c.boundary + c.stream_join * (next->order.stream != order.stream);
    next->unblock(world.paths.extend(end, end.time + latency, Cause::Launch, {next->number}));
  }
  for (Running* next : overlappers_) {
    next->released.signal(world.agenda,
                          world.paths.extend(end, end.time + c.pdl_boundary, Cause::Launch, {next->number}));
    next->part_done(end);
  }
}

}  // namespace ws::timing
