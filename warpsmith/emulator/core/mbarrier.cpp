// mbarriers: phases, arrival and byte counts, and what a wait learns.
//
// An asynchronous operation moves its bytes as it is issued, and signals at once. Its accesses belong
// to the phase that it signalled, so whoever has not waited for that phase races with it.
#include "resolve.h"

namespace ws {
namespace {

constexpr i64 kMaxCount = (1 << 20) - 1;

// What an initialised mbarrier's bytes hold, so that an ordinary write to them shows.
u64 marker(u32 id) { return mix(id) | 1; }

}  // namespace

void Machine::init_mbarrier(const Step& step) {
  const Place place = locate(step, Space::Shared, scalar(step, 0), 8, 8, "init");
  const i64 count = scalar(step, 1);
  if (count < 1 || count > kMaxCount) halt("mbarrier_count", {site(step, step.lanes, "init")});
  Sweep(*this, step, place, {}, true).touch(place.offset, 8);
  const u32 id = ++mbarriers_;
  const u64 bytes = marker(id);
  std::memcpy(place.data(), &bytes, 8);
  std::memset(&place.region->unwritten[place.offset], 0, 8);
  step.block().mbarriers[u32(place.offset)] = {id, 0, count, count, 0, site(step, step.lanes, "init"), {}, {}};
  ++step.block().signals;
  Clock& known = step.warp.knowledge.own(first_lane(step.lanes)).known;
  known = clocks_.with(known, actor::mbarrier(id), 1);
}

void Machine::invalidate_mbarrier(const Step& step) {
  const Signal signal = find_mbarrier(step, scalar(step, 0), false);
  signal.owner.mbarriers.erase(signal.offset);
  ++signal.owner.signals;
}

// The lanes must know of its initialisation and, to signal it, that the phase before is over.
Machine::Signal Machine::find_mbarrier(const Step& step, u32 address, bool signals) {
  const Place place = locate(step, signals ? Space::SharedCluster : Space::Shared, address, 8, 8, "uses");
  Block& owner = *place.owner;
  const auto found = owner.mbarriers.find(u32(place.offset));
  u64 bytes;
  std::memcpy(&bytes, place.data(), 8);
  if (found == owner.mbarriers.end() || bytes != marker(found->second.id))
    halt("mbarrier_missing", {site(step, step.lanes, "uses")}, Region::kShared, i64(place.offset));
  if (!owner.live_warps) halt("peer_exited", {site(step, step.lanes, "signals")}, Region::kShared, i64(place.offset));
  Mbarrier& barrier = found->second;
  const u64 who = actor::mbarrier(barrier.id);
  auto knows_phase = [&](const Knowledge& mine) { return std::max(mine.known.time_of(who), mine.loose.time_of(who)) >= barrier.time_before(); };
  if (const Mask early = lanes_lacking(step, [&](const Knowledge& mine) { return mine.known.time_of(who); }))
    report("mbarrier_init_race", {barrier.init, site(step, early, "uses")}, Region::kShared, i64(place.offset));
  else if (const Mask ahead = signals ? lanes_lacking(step, knows_phase) : 0)
    report("mbarrier_overrun", {site(step, ahead, "signals")}, Region::kShared, i64(place.offset));
  return {barrier, owner, u32(place.offset)};
}

void Machine::settle(const Step& step, const Signal& signal) {
  Mbarrier& barrier = signal.barrier;
  if (barrier.pending < 0 || barrier.expected < 0 || std::abs(barrier.bytes) > kMaxCount)
    halt("mbarrier_count", {barrier.init, site(step, step.lanes, "signals")}, Region::kShared, signal.offset);
  if (barrier.pending || barrier.bytes) return;
  barrier.gathering.completions = clocks_.with(barrier.gathering.completions, actor::mbarrier(barrier.id), barrier.phase + 2);
  barrier.gathered = barrier.gathering;
  barrier.pending = barrier.expected;
  ++barrier.phase;
  ++signal.owner.signals;
  ++version_;
}

void Machine::release_to(const Step& step, const Signal& signal) {
  Mbarrier::Arrivals& into = signal.barrier.gathering;
  Warp& warp = step.warp;
  const bool remote = &signal.owner != &step.block();
  const Scope needed = remote ? Scope::Cluster : Scope::Cta;
  const bool releases = step.in.has(kRelease) && step.in.scope >= needed;
  if (releases && !remote) return gather(into.near, warp, step.lanes);
  Clock past;
  warp.knowledge.each(step.lanes, [&](const Knowledge& mine) {
    clocks_.add(past, mine.known);
    clocks_.add(into.near.loose, mine.loose);
    if (step.in.scope >= needed) clocks_.add(remote ? into.far : into.near.known, mine.released[level(needed)]);
  });
  clocks_.add(releases ? into.far : into.near.loose, with_lanes(past, warp, step.lanes));
}

// With kManyBlocks, the last operand is a mask of blocks, and not bytes.
void Machine::arrive(const Step& step) {
  for (int i = 0; i < 3; ++i) require_defined(step, step.in.s[i], "mbarrier operand");
  if (!step.in.has(kManyBlocks)) return arrive_at(step, read(step.warp, step.in.s[0]), read(step.warp, step.in.s[2]));
  Lanes addresses = read(step.warp, step.in.s[0]);
  each_lane(scalar(step, 2) & 0xFFFF, [&](int rank) {
    for (u32& address : addresses.v) address = in_peer(address, rank);
    arrive_at(step, addresses, {});
  });
}

void Machine::arrive_at(const Step& step, const Lanes& addresses, const Lanes& bytes) {
  Warp& warp = step.warp;
  const Instr& in = step.in;
  const Arrival kind = Arrival(in.form);
  const Lanes& counts = read(warp, in.s[1]);
  Lanes states{};
  for (Mask rest = step.lanes; rest;) {
    const u32 address = addresses[first_lane(rest)];
    const Step some{warp, in, step.pc, rest & lanes_where([&](int lane) { return addresses[lane] == address; })};
    rest &= ~some.lanes;
    const Signal signal = find_mbarrier(some, address, true);
    Mbarrier& barrier = signal.barrier;
    const bool remote = &signal.owner != &step.block();
    if (remote) {  // its block must live until this has landed
      const Access access{some, signal.owner.shared, &signal.owner, nullptr, 8, {}}, landed{some, access.region, access.owner, nullptr, 8, signal.stamp(false)};
      signal.owner.visit({make_record(access, 0, some.lanes), make_record(landed, 0, some.lanes), signal.offset});
    }
    auto after = remote ? TraceEntry::PeerTrip : TraceEntry::Nothing;
    if (kind >= Arrival::AfterCopies) {
      after = kind == Arrival::AfterMma ? TraceEntry::Mmas : TraceEntry::Copies;
      clocks_.add(barrier.gathering.completions, with_lanes({}, warp, some.lanes, kind == Arrival::AfterMma ? Agent::Mma : Agent::Copy));
    }
    release_to(some, signal);
    each_lane(some.lanes, [&](int lane) {
      states[lane] = barrier.phase;
      barrier.bytes += kind == Arrival::CompleteBytes ? -i64(bytes[lane]) : i64(bytes[lane]);
      barrier.pending -= kind == Arrival::AfterCopies ? 0 : counts[lane];
      barrier.expected -= kind == Arrival::Drop ? counts[lane] : 0;
    });
    if (options_.trace) trace(warp, {step.pc, TraceEntry::Signal, 0, 0, after, signal.traced_phase()});
    settle(some, signal);
  }
  ++warp.collectives;
  write(warp, in.d[0], step.lanes, states);
  set_taint(warp, in.d[0], step.lanes, {});
}

// Unlike an arrival, this releases nothing that the issuing thread did.
void Machine::complete_bytes(const Step& step, const Signal& signal, u64 bytes, TraceEntry::After after) {
  if (&signal.owner != &step.block()) {
    Clock& loose = signal.barrier.gathering.near.loose;
    step.warp.knowledge.each(step.lanes, [&](const Knowledge& mine) { clocks_.add(loose, clocks_.join(mine.loose, mine.known)); });
    loose = with_lanes(loose, step.warp, step.lanes);
  }
  signal.barrier.bytes -= i64(bytes);
  if (options_.trace) trace(step.warp, {step.pc, TraceEntry::Signal, 0, 0, after, signal.traced_phase(), u32(bytes)});
  settle(step, signal);
}

// Returns the lanes whose phase is complete, which have now acquired it.
Mask Machine::try_phase(const Step& step) {
  Warp& warp = step.warp;
  const Instr& in = step.in;
  for (int i = 0; i < 2; ++i) require_defined(step, in.s[i], "mbarrier operand");
  const Lanes &addresses = read(warp, in.s[0]), &phases = read(warp, in.s[1]);
  Mask passed = 0;
  for (Mask rest = step.lanes; rest;) {
    const u32 address = addresses[first_lane(rest)], phase = phases[first_lane(rest)];
    const Step some{warp, in, step.pc, rest & lanes_where([&](int lane) { return (addresses[lane] == address) & (phases[lane] == phase); })};
    rest &= ~some.lanes;
    const Signal signal = find_mbarrier(some, address, false);
    const Mbarrier& barrier = signal.barrier;
    if (in.form ? (phase ^ barrier.phase) % 2 == 0 : phase >= barrier.phase) continue;
    passed |= some.lanes;
    if (!barrier.phase) continue;  // a new mbarrier lets a wait for the odd parity through

    // Unless it knows that the phase before is over, the wait could have taken an older one of this parity.
    const u64 who = actor::mbarrier(barrier.id);
    auto in_step = [&](const Knowledge& mine) { return std::max(mine.known.time_of(who), mine.loose.time_of(who)) >= barrier.phase; };
    if (const Mask stale = in.form && barrier.phase > 1 ? lanes_lacking(some, in_step) : 0)
      report("mbarrier_stale", {site(step, stale, "waits")}, Region::kShared, signal.offset);

    Knowledge learnt = barrier.gathered.near;
    clocks_.add(learnt.known, barrier.gathered.completions);
    if (!in.has(kAcquire)) {
      clocks_.add(learnt.observed[level(Scope::Cta)], learnt.known);
      clocks_.add(learnt.loose, std::exchange(learnt.known, {}));
    }
    if (in.has(kAcquire) && in.scope >= Scope::Cluster) {
      clocks_.add(learnt.known, barrier.gathered.far);
    } else {
      clocks_.add(learnt.observed[level(Scope::Cluster)], barrier.gathered.far);
      clocks_.add(learnt.loose, barrier.gathered.far);
    }
    warp.knowledge.update(some.lanes, warp.alive, [&](Knowledge& mine) { mine.join(clocks_, learnt); });
    if (options_.trace) trace(warp, {step.pc, TraceEntry::Await, 0, 0, 0, signal.offset / 8 << 16 | (barrier.phase - 1) % 0x10000});
  }
  return passed;
}

void Machine::phase_wait(const Step& step) {
  Warp& warp = step.warp;
  const Mask passed = try_phase(step), going_on = step.in.has(kBlocks) ? passed : step.lanes;
  Lanes outcome;
  for (int lane = 0; lane < kLanes; ++lane) outcome[lane] = passed >> lane & 1;
  write(warp, step.in.d[0], going_on, outcome);
  set_taint(warp, step.in.d[0], going_on, {});
  if (passed != step.lanes && !step.in.has(kBlocks)) warp.poll = step.pc;
  park(warp, {step.pc + 1, going_on});
  park(warp, {step.pc, step.lanes & ~going_on, Group::AtPhase, step.block().signals});
}

std::string Machine::phase_state(const Warp& warp, const Group& group) const {
  const u32 address = read(warp, instr_at(warp, group.pc).s[0])[first_lane(group.lanes)];
  const auto found = warp.block->mbarriers.find(u32(address & kPeerMask) - kSharedBase);
  if (found == warp.block->mbarriers.end()) return "waits";
  const Mbarrier& barrier = found->second;
  return "lacks " + std::to_string(barrier.pending) + " arrivals and " + std::to_string(barrier.bytes) + " bytes in phase " +
         std::to_string(barrier.phase);
}

}  // namespace ws
