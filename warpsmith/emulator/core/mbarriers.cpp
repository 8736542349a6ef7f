#include "mbarriers.h"

namespace ws {

struct Mbarrier {
  struct Arrivals {
    Knowledge
        near;   // released by threads of its own block, and the asynchronous operations and phases that it completes
    Clock far;  // released by peers, which only a wait at cluster scope acquires
  };
  u32 id, phase = 0;
  i64 expected, pending, bytes = 0;
  Site init;
  Arrivals gathering, gathered;
  Clock senders;                   // what the peers that completed bytes knew; it joins `gathering` as the phase ends
  u32 fence = 0;                   // the actor that stands for the first fence after its initialisation
  std::vector<u32> earlier_inits;  // the ids that the same instruction gave it before; on a GPU any could be the last
  Gate gate = 0, opened = 0;       // of this phase, and of the one before

  bool is_new(u32 pc, i64 count) const {
    return init.pc == pc && !phase && !bytes && expected == count && pending == count && earlier_inits.size() < 1024;
  }
  u32 time_before() const { return phase + 1; }  // as an actor: when the phase before this one completed
};

struct BlockMbarriers {
  std::map<u32, Mbarrier> by_offset;
};

namespace {

constexpr i64 kMaxCount = (1 << 20) - 1;

// What an initialised mbarrier's bytes hold, so that an ordinary write to them shows.
u64 marker(u32 id) { return mix(id) | 1; }

}  // namespace

Stamp Signal::stamp(bool through_async_proxy) const {
  return {Agent::Signalled, through_async_proxy, barrier.id, barrier.phase + 2};
}

void Mbarriers::init(const Execution& exec) {
  const Place place = memory_.locate(exec, Space::Shared, scalar(findings_, exec, 0), 8, 8, Action::Init);
  const i64 count = scalar(findings_, exec, 1);
  if (count < 1 || count > kMaxCount) findings_.halt(Problem::MbarrierCount, {exec.site(Action::Init)});
  auto& all = exec.block().mbarriers.get().by_offset;
  std::vector<u32> earlier;
  if (const auto old = all.find(u32(place.offset)); old != all.end() && old->second.is_new(exec.pc, count)) {
    earlier = std::move(old->second.earlier_inits);
    earlier.push_back(old->second.id);
  }
  Sweep(memory_, exec, place, Action::Write, {.repeats = !earlier.empty()}).touch(place.offset, 8);
  const u32 id = order_.add_mbarrier();
  const u64 bytes = marker(id);
  std::memcpy(place.data(), &bytes, 8);
  std::memset(&place.region->unwritten[place.offset], 0, 8);
  all[u32(place.offset)] = {id, 0, count, count, 0, exec.site(Action::Init), {}, {}, {}, 0, std::move(earlier)};
  ++exec.block().signals;
  Clock& known = exec.warp.knowledge.own(first_lane(exec.lanes)).known;
  known = clocks_.with(std::move(known), actor::mbarrier(id), 1);
}

void Mbarriers::fence_inits(const Execution& exec) {
  order_.fence_mbarrier_inits(exec);
  u32 fence = 0;
  for (auto& [_, barrier] : exec.block().mbarriers.get().by_offset) {
    auto knows = [&](const Knowledge& mine) { return mine.known.time_of(actor::mbarrier(barrier.id)); };
    if (barrier.fence || exec.lanes_lacking(knows) == exec.lanes) continue;
    barrier.fence = fence = fence ? fence : order_.add_mbarrier();
  }
  if (fence) order_.learn(exec, clocks_.with({}, actor::mbarrier(fence), 1));
}

void Mbarriers::invalidate(const Execution& exec) {
  const Signal signal = find(exec, scalar(findings_, exec, 0), false);
  signal.owner.mbarriers.get().by_offset.erase(signal.offset);
  ++signal.owner.signals;
}

// The lanes must know of its initialisation and, to signal it, that the phase before is over.
Signal Mbarriers::find(const Execution& exec, u32 address, bool signals) {
  const Place place = memory_.locate(exec, signals ? Space::SharedCluster : Space::Shared, address, 8, 8, Action::Uses);
  Block& owner = *place.owner;
  auto& mbarriers = owner.mbarriers.get().by_offset;
  const auto found = mbarriers.find(u32(place.offset));
  u64 bytes;
  std::memcpy(&bytes, place.data(), 8);
  if (found == mbarriers.end() || bytes != marker(found->second.id))
    findings_.halt(Problem::MbarrierMissing, {exec.site(Action::Uses)}, {RegionKind::Shared, i64(place.offset)});
  if (!owner.live_warps)
    findings_.halt(Problem::PeerExited, {exec.site(Action::Signals)}, {RegionKind::Shared, i64(place.offset)});
  Mbarrier& barrier = found->second;
  const u64 who = actor::mbarrier(barrier.id);
  auto knows_phase = [&](const Knowledge& mine) { return mine.has_seen(who, barrier.time_before()); };
  auto knows_fence = [&](const Knowledge& mine) {
    const u64 fence = actor::mbarrier(barrier.fence);
    return mine.known.time_of(who) || (barrier.fence && mine.has_seen(fence, 1));
  };
  auto knows_earlier = [&](const Knowledge& mine) {
    return std::ranges::all_of(barrier.earlier_inits, [&](u32 id) { return mine.has_seen(actor::mbarrier(id), 1); });
  };
  if (const Mask early = exec.lanes_lacking(knows_earlier))
    findings_.report(Problem::MbarrierInitRace, {barrier.init, exec.site(early, Action::Uses)},
                     {RegionKind::Shared, i64(place.offset)});
  else if (const Mask early = exec.lanes_lacking([&](const Knowledge& mine) { return mine.known.time_of(who); }))
    findings_.report(exec.lanes_lacking(knows_fence) ? Problem::MbarrierInitRace : Problem::LooseInit,
                     {barrier.init, exec.site(early, Action::Uses)}, {RegionKind::Shared, i64(place.offset)});
  else if (const Mask ahead = signals && barrier.phase ? exec.lanes_lacking(knows_phase) : 0)
    findings_.report(Problem::MbarrierOverrun, {exec.site(ahead, Action::Signals)},
                     {RegionKind::Shared, i64(place.offset)});
  return {barrier, owner, u32(place.offset)};
}

void Mbarriers::settle(const Execution& exec, const Signal& signal) {
  Mbarrier& barrier = signal.barrier;
  if (barrier.pending < 0 || barrier.expected < 0 || std::abs(barrier.bytes) > kMaxCount)
    findings_.halt(Problem::MbarrierCount, {barrier.init, exec.site(Action::Signals)},
                   {RegionKind::Shared, signal.offset});
  if (barrier.pending || barrier.bytes) return;
  Knowledge& near = barrier.gathering.near;
  near.known = clocks_.with(std::move(near.known), actor::mbarrier(barrier.id), barrier.phase + 2);
  clocks_.add(near.loose, std::exchange(barrier.senders, {}));
  barrier.gathered = barrier.gathering;
  barrier.pending = barrier.expected;
  barrier.opened = std::exchange(barrier.gate, 0);
  ++barrier.phase;
  ++signal.owner.signals;
  memory_.note_change();
}

void Mbarriers::release_to(const Execution& exec, const Signal& signal) {
  Mbarrier::Arrivals& into = signal.barrier.gathering;
  Warp& warp = exec.warp;
  const bool remote = &signal.owner != &exec.block();
  const Scope needed = remote ? Scope::Cluster : Scope::Cta;
  const bool releases = exec.in.has(Flag::Release) && exec.in.scope >= needed;
  // A warp's accesses to shared memory are served in order. So those that it made before it last converged, with any
  // of its lanes, go ahead of one lane's arrival.
  if (exec.lanes != warp.alive && warp.converged_time)
    into.near.loose =
        order_.with_lanes(std::move(into.near.loose), warp, warp.alive, Agent::Converged, warp.converged_time);
  if (releases && !remote) return order_.gather(into.near, warp, exec.lanes);
  Clock past;
  warp.knowledge.each(exec.lanes, [&](const Knowledge& mine) {
    clocks_.add(past, mine.known);
    clocks_.add(into.near.loose, mine.loose);
    if (exec.in.scope >= needed) clocks_.add(remote ? into.far : into.near.known, mine.released[level(needed)]);
  });
  clocks_.add(releases ? into.far : into.near.loose, order_.with_lanes(past, warp, exec.lanes));
}

// With Flag::ManyBlocks, the last operand is a mask of blocks, and not bytes.
void Mbarriers::arrive(const Execution& exec) {
  for (int i = 0; i < 3; ++i) require_written(findings_, exec, exec.in.s[i], Action::MbarrierOperand);
  if (!exec.in.has(Flag::ManyBlocks)) return arrive_at(exec, exec.source(0), exec.source(2));
  Lanes addresses = exec.source(0);
  each_lane(scalar(findings_, exec, 2) & 0xFFFF, [&](int rank) {
    for (u32& address : addresses.v) address = in_peer(address, rank);
    arrive_at(exec, addresses, {});
  });
}

void Mbarriers::arrive_at(const Execution& exec, const Lanes& addresses, const Lanes& bytes) {
  Warp& warp = exec.warp;
  const Instr& in = exec.in;
  const Arrival kind = Arrival(in.form);
  const Lanes& counts = exec.source(1);
  Lanes states{};
  for (Mask rest = exec.lanes; rest;) {
    const u32 address = addresses[first_lane(rest)];
    const Execution some = exec.only(rest & lanes_where([&](int lane) { return addresses[lane] == address; }));
    rest &= ~some.lanes;
    const Signal signal = find(some, address, true);
    Mbarrier& barrier = signal.barrier;
    const bool remote = &signal.owner != &exec.block();
    if (remote) {  // its block must live until this has landed
      const Access sent{some, signal.owner.shared, &signal.owner, nullptr, 8, Action::Write, {}};
      const Access landed{some, sent.region, sent.owner, nullptr, 8, Action::Write, signal.stamp(false)};
      races_.note_visit(sent, signal.offset, &landed);
    }
    auto after = TraceEntry::Nothing;
    if (kind >= Arrival::AfterCopies) {
      after = kind == Arrival::AfterMma ? TraceEntry::Mmas : TraceEntry::Copies;
      clocks_.add(barrier.gathering.near.known,
                  order_.with_lanes({}, warp, some.lanes, kind == Arrival::AfterMma ? Agent::Mma : Agent::Copy));
    }
    release_to(some, signal);
    each_lane(some.lanes, [&](int lane) {
      states[lane] = barrier.phase;
      barrier.bytes += kind == Arrival::CompleteBytes ? -i64(bytes[lane]) : i64(bytes[lane]);
      barrier.pending -= kind == Arrival::AfterCopies ? 0 : counts[lane];
      barrier.expected -= kind == Arrival::Drop ? counts[lane] : 0;
    });
    tracer_.signal(exec, barrier.gate, signal.owner, after);
    settle(some, signal);
  }
  ++warp.arrivals;
  warp.write(in.d[0], exec.lanes, states);
}

// Unlike an arrival, this releases nothing that the issuing thread did.
void Mbarriers::complete_bytes(const Execution& exec, const Signal& signal, u64 bytes, TraceEntry::After after) {
  if (&signal.owner != &exec.block()) {
    Clock &senders = signal.barrier.senders, &loose = signal.barrier.gathering.near.loose;
    exec.warp.knowledge.each(
        exec.lanes, [&](const Knowledge& mine) { clocks_.add(senders, clocks_.join(mine.loose, mine.known)); });
    loose = order_.with_lanes(std::move(loose), exec.warp, exec.lanes);
  }
  signal.barrier.bytes -= i64(bytes);
  tracer_.signal(exec, signal.barrier.gate, signal.owner, after, bytes);
  settle(exec, signal);
}

// Returns the lanes whose phase is complete, which have now acquired it.
Mask Mbarriers::try_phase(const Execution& exec) {
  const Instr& in = exec.in;
  for (int i = 0; i < 2; ++i) require_written(findings_, exec, in.s[i], Action::MbarrierOperand);
  const Lanes &addresses = exec.source(0), &phases = exec.source(1);
  Mask passed = 0;
  for (Mask rest = exec.lanes; rest;) {
    const u32 address = addresses[first_lane(rest)], phase = phases[first_lane(rest)];
    const Execution some =
        exec.only(rest & lanes_where([&](int lane) { return (addresses[lane] == address) & (phases[lane] == phase); }));
    rest &= ~some.lanes;
    const Signal signal = find(some, address, false);
    const Mbarrier& barrier = signal.barrier;
    const bool complete = in.form ? (phase ^ barrier.phase) % 2 : phase < barrier.phase;
    tracer_.test(exec, u64(barrier.id) << 32 | (barrier.phase - complete), complete ? barrier.opened : 0);
    if (!complete) continue;
    passed |= some.lanes;
    if (!barrier.phase) continue;  // a new mbarrier lets a wait for the odd parity through

    // Unless it knows that the phase before is over, the wait could have taken an older one of this parity.
    const u64 who = actor::mbarrier(barrier.id);
    auto in_step = [&](const Knowledge& mine) { return mine.has_seen(who, barrier.phase); };
    if (const Mask stale = in.form && barrier.phase > 1 ? some.lanes_lacking(in_step) : 0)
      findings_.report(Problem::MbarrierStale, {exec.site(stale, Action::Waits)}, {RegionKind::Shared, signal.offset});

    Knowledge learnt = barrier.gathered.near;
    if (!in.has(Flag::Acquire)) {
      clocks_.add(learnt.observed[level(Scope::Cta)], learnt.known);
      clocks_.add(learnt.loose, std::exchange(learnt.known, {}));
    }
    if (in.has(Flag::Acquire) && in.scope >= Scope::Cluster) {
      clocks_.add(learnt.known, barrier.gathered.far);
    } else {
      clocks_.add(learnt.observed[level(Scope::Cluster)], barrier.gathered.far);
      clocks_.add(learnt.loose, barrier.gathered.far);
    }
    order_.learn(some, learnt);
  }
  return passed;
}

void Mbarriers::wait(const Execution& exec) {
  Warp& warp = exec.warp;
  const Mask passed = try_phase(exec), going_on = exec.in.has(Flag::Blocks) ? passed : exec.lanes;
  Lanes outcome;
  for (int lane = 0; lane < kLanes; ++lane) outcome[lane] = passed >> lane & 1;
  warp.write(exec.in.d[0], going_on, outcome);
  if (passed != exec.lanes && !exec.in.has(Flag::Blocks)) warp.poll = exec.pc;
  warp.park({exec.pc + 1, going_on});
  warp.park({exec.pc, exec.lanes & ~going_on, Group::AtPhase, exec.block().signals});
}

Site Mbarriers::stuck_at(const Execution& exec) {
  const auto& mbarriers = exec.block().mbarriers.get().by_offset;
  const auto found = mbarriers.find(u32(exec.source(0)[first_lane(exec.lanes)] & kPeerMask) - kSharedBase);
  if (found == mbarriers.end()) return exec.site(Action::Waits);
  Site site = exec.site(Action::WaitsForPhase);
  site.counts = {found->second.pending, found->second.bytes, found->second.phase};
  return site;
}

}  // namespace ws
