#include "timing_sm.h"

#include "timing_launches.h"

namespace ws::timing {

L1::Way& L1::find(u64 line, u32 capacity_bytes) {
  if (ways_.empty()) ways_.resize(1 << kBits);
  const u64 hash = line * 0x9E3779B97F4A7C15ull;
  Way& way = ways_[hash >> (64 - kBits)];
  const u32 tag = u32(hash >> 20);
  if (way.tag != tag || way.filled <= invalid_until_ || fills_ - way.filled >= capacity_bytes >> kLineShift)
    way = {tag, ++fills_, 0, 0};
  return way;
}

bool LoadPort::admits(Actor* warp, double now, double capacity) {
  if (std::exchange(admitted_, nullptr) == warp) return true;
  capacity_ = capacity;
  if (waiting_.empty()) {
    const double opens = window.opens(now, capacity);
    if (opens <= now) return true;
    agenda_.add(this, opens);
  }
  waiting_.push(warp);
  return false;
}

void LoadPort::act(double now) {
  for (const double late = now + Agenda::kTick;;) {
    if (const double opens = window.opens(late, capacity_); opens > late) return agenda_.add(this, opens);
    Actor* const warp = admitted_ = waiting_.pop();
    const bool last = waiting_.empty();  // if it then has to wait again, that puts us on the agenda
    warp->act(now);
    if (last) return;
  }
}

void Copier::add(const Load& load) {
  loads_.push_back(load);
  if (load.entry->passes == TraceEntry::Prefetch) load.block->launch.add_part();
  if (loads_.size() == 1) world_.agenda.add(this, std::max(load.asked.time, issue.free));
}

void Copier::act(double now) {
  constexpr u32 kPiece = 16;  // lines
  const Constants& c = world_.constants;
  while (!loads_.empty()) {
    Load& load = loads_.front();
    now = std::max({now, load.asked.time, issue.free});
    const double opens = window_.opens(std::max(now, world_.agenda.horizon()), c.window_bytes);
    if (now > world_.agenda.horizon() || opens > world_.agenda.horizon())
      return world_.agenda.add(this, std::max(now, opens));
    Running& launch = load.block->launch;
    const bool delivers = load.entry->passes == TraceEntry::Load;
    u32 lines = 0, sectors = 0;
    for (; lines < kPiece && !load.lines.done(); ++lines) {
      const Span line = load.lines.next();
      sm_.gpu.uncore.add(launch.call.lines, line, true, false, load.entry->policy(),
                         delivers ? std::optional(sm_.side) : std::nullopt);
      sectors += std::popcount(line.sectors);
    }
    issue.take(now, std::max<double>(lines, std::exchange(load.begun, true) ? 0 : c.bulk_issue));
    const Uncore::Served served = sm_.gpu.uncore.serve(now, delivers, launch.traffic);
    const double linked = delivers ? sm_.in.take(now, sectors * c.sm_rate) : now;
    const double done = std::max(served.at_l2, linked) + c.l2 * load.block->pace;
    window_.add(done, sectors * kSectorBytes);
    launch.count_sectors(load.entry->pc, sectors);
    if (done > load.done) load.done = done, load.queued = now - load.asked.time + std::max(served.queued, linked - now);
    if (load.lines.done()) finish(load, now), loads_.pop_front();
  }
}

void Copier::finish(const Load& load, double now) {
  const Constants& c = world_.constants;
  Running& launch = load.block->launch;
  if (load.entry->passes == TraceEntry::Prefetch)  // its launch lasts until it has been asked for in full
    launch.part_done(world_.paths.extend(load.asked, now, Cause::Bandwidth, {launch.number, load.entry->pc}));
  const Cause cause = load.queued > c.dram ? Cause::Bandwidth : Cause::Latency;
  for (const TraceEntry* signal = load.entry + 1; signal < load.end; ++signal) {
    double done = load.done;
    if (Sm& to = load.block->peer(signal->sectors); &to != &sm_ && load.end - load.entry > 2)  // a multicast
      done = std::max(done, to.in.take(load.asked.time, load.entry->amount / kSectorBytes * c.sm_rate) + c.l2);
    const Origin origin{launch.number, signal->pc};
    launch.gates[signal->item].signal(world_.agenda, world_.paths.extend(load.asked, std::max(done, now) + c.bulk_copy,
                                                                         cause, origin, Moment::kTrip));
  }
}

}  // namespace ws::timing
