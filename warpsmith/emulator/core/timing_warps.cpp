#include "timing_warps.h"

#include "timing_launches.h"

namespace ws::timing {
namespace {

constexpr double kSharedBytesPerCycle = 128, kInstructionBytes = 16;
constexpr double kBarrierIssue = 8;  // the cycles of a barrier that its stage has already charged
constexpr u32 kMostCopyGroups = 8;   // of `cp.async` in flight for a warp: published rates rise no further

}  // namespace

Warp::Warp(Resident& block, std::span<const TraceEntry> entries, Moment* loads, const Moment& start)
    : block_(block),
      launch_(block.launch),
      world_(launch_.world),
      sm_(block.sm),
      c_(world_.constants),
      units_(sm_.schedulers[sm_.warps_started++ % Sm::kSchedulers].data()),
      next_(entries.data()),
      end_(next_ + entries.size()),
      loads_(loads),
      now_(start) {}

Moment Warp::until(double time, Cause cause, u32 deeper) const {
  const u32 site = next_ == end_ ? Recording::kNone : next_->kind == TraceEntry::Stage ? next_->item : next_->pc;
  return world_.paths.extend(now_, time, cause, {launch_.number, site}, deeper);
}

bool Warp::is_due() {
  if (now_.time < world_.agenda.horizon()) return true;
  world_.agenda.add(this, now_.time);
  return false;
}

void Warp::act(double now) {
  if (std::exchange(at_port_, false)) wait(now, Cause::Bandwidth);
  for (; next_ != end_; ++next_, fenced_ = false) {
    const TraceEntry& entry = *next_;
    if (entry.kind == TraceEntry::Stage) {
      if (!compute(entry)) return;
      continue;
    }
    const Deed& deed = launch_.code->deeds[entry.pc];
    if (deed.fence != Scope::Weak && !fenced_ && entry.kind != TraceEntry::Await &&
        next_[-1].kind == TraceEntry::Stage) {
      if (!is_due()) return;
      fence(deed.fence);
    }
    fenced_ = true;
    if (entry.is_access()) {
      if (!access(entry, deed)) return;
    } else if (entry.kind == TraceEntry::Await) {
      if (!await(launch_.gates[entry.item], deed.poll_sleep_ns ? sleep(deed.poll_sleep_ns) / 2 : 0, Cause::Sleep))
        return;
      if (deed.acquires) sm_.l1.invalidate();
    } else if (!is_due()) {
      return;
    } else if (entry.kind == TraceEntry::Copy) {
      copy(entry);
    } else if (entry.kind == TraceEntry::Signal) {
      signal(entry, deed);
    } else if (entry.kind == TraceEntry::Tensor) {  // bound by its multiplies, or by reading its operands
      const double busy = std::max(entry.amount / c_.tensor_macs_per_cycle, entry.item / kSharedBytesPerCycle);
      mmas_ = until(sm_.tensor.take(now_.time, busy) + c_.tensor, Cause::Tensor);
      group_mmas_.add(mmas_);
    } else if (!other(entry, deed)) {
      return;
    }
  }
  for (u32 slot = 0; slot < launch_.code->slots; ++slot)
    now_.merge(loads_[slot]);  // its registers must stay until then
  now_.merge(copies_.all());
  stores_.merge(now_);
  block_.warp_exited(now_, stores_);
}

bool Warp::await(Latch& latch, double later, Cause cause) {
  if (!latch.open()) return latch.waiting.push(this), false;
  if (latch.moment.time)
    now_.merge(world_.paths.extend(latch.moment, latch.moment.time + later, cause, {launch_.number, next_->pc}));
  return true;
}

bool Warp::compute(const TraceEntry& entry) {
  const Stage& stage = launch_.code->stages[entry.item];
  for (u32 i = 0; i < stage.waits; ++i) now_.merge(loads_[launch_.code->waits[stage.first_wait + i]]);
  if (!is_due()) return false;
  const auto demand = [&](Unit unit) { return stage.demand[size_t(unit)]; };
  const double start = now_.time;
  double end = start + stage.cycles;
  for (size_t unit = 0; unit < size_t(Unit::LoadStore); ++unit) {
    const double scale = Unit(unit) == Unit::Mma ? c_.mma : Unit(unit) == Unit::Double ? c_.fp64 : 1;
    if (stage.demand[unit]) end = std::max(end, units_[unit].take(start, stage.demand[unit] * scale));
  }
  if (demand(Unit::LoadStore)) end = std::max(end, sm_.load_store.take(start, demand(Unit::LoadStore)));
  if (demand(Unit::Spill)) end = std::max(end, sm_.out.take(start, demand(Unit::Spill) * c_.sm_write_rate) - c_.l2);
  wait(end, Cause::Instructions);
  wait(fetch(entry.item, demand(Unit::Issue) * kInstructionBytes, start), Cause::Fetch);
  return true;
}

// When a stage's code has come, through the L2 and the SM's two caches. It stays in them from launch to launch.
double Warp::fetch(u32 stage, double bytes, double now) {
  Fetched &cached = block_.code[stage], &in_l2 = block_.code_in_l2[stage];
  // A few launches stand for a long replay, in which every SM has met all the code that its caches can hold.
  if (!cached.at && launch_.repeats && sm_.gpu.code_bytes <= c_.instruction_cache_bytes) {
    cached.at = sm_.code_fetched;
    if (sm_.gpu.code_bytes <= c_.near_cache_bytes) cached.near_at = sm_.near_fetched;
  }
  if (cached.near_at && sm_.near_fetched - cached.near_at <= c_.near_cache_bytes) return cached.ready;
  cached.near_at = std::exchange(sm_.near_fetched, sm_.near_fetched + u32(bytes));
  double ready = std::max<double>(cached.ready, sm_.near_fetch.take(now, bytes * c_.near_fetch));
  if (!cached.at || sm_.code_fetched - cached.at > c_.instruction_cache_bytes) {
    if (!in_l2.at) sm_.gpu.code_bytes += bytes;
    if (!in_l2.at || !sm_.gpu.uncore.holds(in_l2.at)) in_l2.ready = float(now + bytes * c_.cold_fetch);
    in_l2.at = sm_.gpu.uncore.age();
    cached.at = std::exchange(sm_.code_fetched, sm_.code_fetched + u32(bytes));
    ready = std::max<double>({ready, sm_.fetch.take(now, bytes * c_.fetch), in_l2.ready});
  }
  return cached.ready = float(ready);
}

// `nanosleep` wakes at a multiple of the next power of two, and sleeps a millisecond at most.
double Warp::sleep(double ns) const {
  return std::max(c_.shortest_sleep, std::bit_ceil(u32(std::min(ns, 1e6))) * c_.cycles_per_ns);
}

// It waits until the warp's writes can be seen in its scope.
void Warp::fence(Scope scope) {
  if (scope == Scope::Cta) return wait(now_.time + c_.shared, Cause::Fence);
  const double trip = scope == Scope::Sys ? c_.system_fence : c_.fence;
  Moment done = until(now_.time + trip, Cause::Fence);
  done.merge(world_.paths.extend(stores_, stores_.time + trip - c_.l2, Cause::Fence, {launch_.number, next_->pc}));
  now_ = done;
}

bool Warp::access(const TraceEntry& entry, const Deed& deed) {
  const Recording::Link& link = launch_.call.recording.links[entry.amount];
  const bool on_chip = entry.kind == TraceEntry::Shared || entry.kind == TraceEntry::Local;
  // The try that succeeds starts, on average, half a round of the loop after it first could. Under contention, a
  // compare-and-swap must first learn the new value.
  if (link.awaited != Recording::kNone) {
    const double trip = on_chip ? c_.shared : entry.kind == TraceEntry::Peer ? c_.peer : c_.l2;
    const double round = trip + (deed.poll_sleep_ns ? sleep(deed.poll_sleep_ns) : 0);
    const double before = now_.time;
    if (!await(launch_.call.landings[link.awaited], (round - trip) / 2 + deed.retries * trip, Cause::Polling))
      return false;
    if (const double failed = std::min((now_.time - before) / round, 1.0);
        failed > 0) {  // the last failure is in its way
      sm_.load_store.free = std::max(sm_.load_store.free, before) + failed * entry.passes;
      sm_.in.free = std::max(sm_.in.free, before) + failed * entry.sectors * c_.sm_rate;
    }
  }
  if (!is_due()) return false;
  const bool needs_l1 = deed.op != Op::CopyAsync || !deed.past_l1;
  const double window = needs_l1 ? std::min<double>(c_.window_bytes, sm_.l1_bytes) : c_.window_bytes;
  if (entry.kind == TraceEntry::Global && deed.reads && !sm_.port.admits(this, now_.time, window))
    return !(at_port_ = true);

  const double sent =
      sm_.load_store.take(now_.time, entry.passes + (on_chip && entry.rivals() ? 2 * entry.rivals() : 0));
  const Moment done = entry.kind == TraceEntry::Global   ? to_memory(entry, deed, sent)
                      : entry.kind != TraceEntry::Remote ? to_shared(entry, deed, sent)
                      : entry.sectors                    ? to_rank(entry.sectors, entry.detail, deed.reads, sent)
                                                         : last_copy_;
  if (link.made != Recording::kNone) {  // it is in the L2 before word of that has come back
    Moment landed = done;
    landed.time = std::max(done.time - (entry.kind == TraceEntry::Global ? c_.l2 / 2 : 0), now_.time);
    launch_.call.land(link.made, landed);
  }
  if (deed.op == Op::CopyAsync) copies_.add(done);
  else if (deed.reads) loads_[deed.slot].merge(done);
  else if (!on_chip) stores_.merge(done);
  if (deed.acquires) now_.merge(done), sm_.l1.invalidate();
  // Only so many instructions and writes can queue.
  wait(sent - 4 * c_.shared, on_chip ? Cause::Shared : Cause::Bandwidth);
  if (!deed.reads && !on_chip) wait(sm_.out.free - 2 * c_.l2, Cause::Bandwidth);
  return true;
}

Moment Warp::to_shared(const TraceEntry& entry, const Deed& deed, double sent) {
  if (entry.kind == TraceEntry::Local) {
    if (!deed.reads) sent = std::max(sent, sm_.out.take(sent, entry.sectors * c_.sm_write_rate) - c_.l2);
    // What the L1 cannot hold of its warps' arrays comes from the L2.
    const u32 warps = sm_.gpu.placement.warps(block_.cluster_sms[block_.cluster_rank]);
    const double misses = 1 - sm_.l1_bytes / (1.0 + double(launch_.trace->needs.local_bytes) * kLanes * warps);
    if (!deed.reads || misses <= 0) return until(sent + c_.l1, Cause::L1);
    return until(sm_.in.take(sent, misses * entry.sectors * c_.sm_rate) + misses * c_.l2 + c_.l1, Cause::Latency);
  }
  const double tries = deed.retries ? 2 * entry.rivals() : 1;
  if (entry.kind == TraceEntry::Shared)
    return until(sent + tries * c_.shared, tries > 1 ? Cause::Atomics : Cause::Shared);
  const double moved = (deed.reads ? sm_.in : sm_.out).take(sent, entry.sectors * c_.sm_write_rate);
  return until(moved + tries * c_.peer, Cause::Peer);
}

Moment Warp::to_memory(const TraceEntry& entry, const Deed& deed, double sent) {
  Uncore& uncore = sm_.gpu.uncore;
  const bool writes = !deed.reads || deed.op == Op::Atomic, cached = !writes && !deed.strong && !deed.past_l1;
  double in_l1 = 0, contended = 0;
  u32 sectors = 0;
  L1::Way* filling[kLanes];
  int fills = 0;
  for (LineWalk lines(*launch_.trace, entry); !lines.done();) {
    Span line = lines.next();
    const u64 name = line.line + mix(u64(launch_.number) << 16 | line.buffer);
    if (cached) {
      L1::Way& way = sm_.l1.find(name, sm_.l1_bytes);
      if (way.valid & line.sectors) in_l1 = std::max<double>(in_l1, way.ready);
      if (!(line.sectors &= ~way.valid)) continue;
      way.valid |= line.sectors;
      if (fills < kLanes) filling[fills++] = &way;
    }
    if (deed.strong) {
      const double turns = deed.op == Op::Atomic ? std::max(entry.rivals(), 1u) * c_.atomic : 1;
      contended = std::max(contended, uncore.contend(name, sent, turns));
    }
    uncore.add(launch_.call.lines, line, deed.reads || deed.op == Op::Atomic, writes, entry.policy(), sm_.side);
    sectors += std::popcount(line.sectors);
  }
  if (!sectors)
    return in_l1 > sent + c_.l1 ? until(in_l1, Cause::Latency, Moment::kTrip) : until(sent + c_.l1, Cause::L1);
  launch_.count_sectors(entry.pc, sectors);
  const Uncore::Served served = uncore.serve(now_.time, true, launch_.traffic);
  const double linked =
      writes ? sm_.out.take(sent, sectors * c_.sm_write_rate) : sm_.in.take(sent, sectors * c_.sm_rate);
  const double slowest = std::max({served.at_l2 + sent - now_.time, linked, contended});
  const double done = std::max(slowest + c_.l2 * block_.pace, in_l1);
  for (L1::Way* way : std::span(filling, fills)) way->ready = float(done);
  if (deed.reads) sm_.port.window.add(done, sectors * kSectorBytes);
  const Cause cause = slowest == contended && contended - sent > c_.l2        ? Cause::Atomics
                      : std::max(served.queued, linked - now_.time) > c_.dram ? Cause::Bandwidth
                      : deed.reads                                            ? Cause::Latency
                                                                              : Cause::Stores;
  return until(done, cause, Moment::kTrip);
}

Moment Warp::to_rank(u32 sectors, u32 ranks, bool returns, double sent) {
  const double through = sm_.gpu.uncore.send(now_.time, sectors * ranks, launch_.traffic);
  const double left = std::max(through, sm_.out.take(sent, sectors * c_.sm_write_rate));
  return until(left + c_.nvlink * (1 + returns), Cause::Nvlink, Moment::kHop * (1 + returns));
}

void Warp::copy(const TraceEntry& entry) {
  LineWalk lines(*launch_.trace, entry);
  if (entry.passes == TraceEntry::Load || entry.passes == TraceEntry::Prefetch) {
    while (next_ + 1 != end_ && next_[1].kind == TraceEntry::Signal && next_[1].detail == TraceEntry::OwnCopy) ++next_;
    return sm_.copier.add({&block_, &entry, next_ + 1, now_, lines});
  }
  const u32 sectors = entry.amount / kSectorBytes;
  const double begun = sm_.copier.issue.take(now_.time, c_.bulk_issue) + c_.bulk_copy;
  if (entry.passes == TraceEntry::ToRank) {
    last_copy_ = to_rank(sectors, 1, false, begun);
  } else if (entry.passes == TraceEntry::ToPeer) {
    last_copy_ = until(sm_.out.take(begun, sectors * c_.sm_write_rate) + c_.peer, Cause::Peer);
  } else {
    while (!lines.done()) sm_.gpu.uncore.add(launch_.call.lines, lines.next(), false, true, entry.policy(), sm_.side);
    const double at_l2 = sm_.gpu.uncore.serve(now_.time, true, launch_.traffic).at_l2;
    const double left = std::max(at_l2, sm_.out.take(begun, sectors * c_.sm_write_rate));
    last_copy_ = until(left + c_.l2 * block_.pace, Cause::Stores, Moment::kTrip);
    launch_.count_sectors(entry.pc, sectors);
  }
  bulk_reads_.add(until(sm_.out.free, Cause::Stores));
  bulk_writes_.add(last_copy_);
  stores_.merge(last_copy_);
}

void Warp::signal(const TraceEntry& entry, const Deed& deed) {
  const bool remote = entry.sectors != block_.cluster_rank;
  Moment at = now_;
  Cause cause = Cause::Barrier;
  double delay = c_.shared;
  if (entry.detail == TraceEntry::Barrier) {
    delay = deed.op == Op::Barrier ? c_.barrier - kBarrierIssue + 2 * launch_.trace->signals[entry.item]
                                   : c_.cluster_barrier;
  } else if (entry.detail == TraceEntry::Mmas) {
    at.merge(mmas_), cause = Cause::Tensor, delay = deed.paired * c_.shared;
  } else if (entry.detail != TraceEntry::Nothing) {
    at.merge(entry.detail == TraceEntry::Copies ? copies_.all() : last_copy_), cause = Cause::Shared;
  } else if (deed.op == Op::TryCancel) {
    cause = Cause::Latency, delay = c_.dram;
  } else if (remote) {
    cause = Cause::Peer;
    delay = sm_.out.take(at.time, entry.amount / kSectorBytes * c_.sm_write_rate) - at.time + c_.peer;
  }
  launch_.gates[entry.item].signal(world_.agenda,
                                   world_.paths.extend(at, at.time + delay, cause, {launch_.number, entry.pc}));
}

bool Warp::other(const TraceEntry& entry, const Deed& deed) {
  switch (deed.op) {
    case Op::Sleep: wait(now_.time + sleep(entry.amount), Cause::Sleep); break;
    case Op::GridTrigger: block_.trigger(now_); break;
    case Op::GridWait:
      if (!await(launch_.released, 0, Cause::Launch)) return false;
      if (!launch_.order.previous) now_.depth = std::max(now_.depth, Moment::kAfterWait);
      break;
    case Op::CommitAsync: copies_.commit(); break;
    case Op::WaitAsync: now_.merge(copies_.all_but(std::min(deed.pending, kMostCopyGroups - 1))); break;
    case Op::CommitBulk: bulk_reads_.commit(), bulk_writes_.commit(); break;
    case Op::WaitBulk: now_.merge((deed.reads_only ? bulk_reads_ : bulk_writes_).all_but(deed.pending)); break;
    case Op::GroupCommit: group_mmas_.commit(); break;
    case Op::GroupWait: now_.merge(group_mmas_.all_but(deed.pending)); break;
    case Op::TensorAlloc:
      if (sm_.free_columns < entry.amount) return sm_.wanting_columns.push(this), false;
      sm_.free_columns -= entry.amount;
      if (world_.agenda.now() > now_.time + Agenda::kTick) now_.merge(sm_.columns_freed);
      break;
    case Op::TensorFree:
      sm_.free_columns += entry.amount;
      sm_.columns_freed = {now_.time, now_.path, 0};
      while (!sm_.wanting_columns.empty()) world_.agenda.add(sm_.wanting_columns.pop(), now_.time);
      break;
    case Op::TensorRelinquish: block_.return_permit({now_.time, now_.path, 0}); break;
    case Op::ZeroFill:
    case Op::ProxyFence: wait(std::max(sm_.load_store.free, now_.time) + c_.shared, Cause::Fence); break;
    case Op::MapAcquire:
    case Op::MapPublish: wait(now_.time + c_.l2, Cause::Fence); break;
    default:  // a fence, which its deed has had
      if (deed.acquires) sm_.l1.invalidate();
  }
  return true;
}

}  // namespace ws::timing
