#include "races.h"

namespace ws {
namespace {

// Tensor-core operations that run in the order of their issue, with no wait between them.
bool pipelined(const Access& access, int lane, const Record& record) {
  const bool same_warp = record.block == access.block().id && record.warp == access.warp.index;
  // The manual names only cp then mma, and mma then mma on one accumulator. NVIDIA's GEMMs rely on the rest too.
  if (access.stamp.agent == Agent::Mma && record.agent == Agent::Mma)
    return same_warp || access.warp.knowledge.of(lane).known.time_of(
                            actor::warp(record.block, record.warp, Agent::MmaIssued)) >= record.time;
  return same_warp && access.stamp.agent == Agent::TensorStore &&
         (record.agent == Agent::TensorLoad || record.agent == Agent::TensorStore);
}

template <class F>
void each_cell(const Access& access, u64 offset, F&& visit) {
  offset += access.region.skew();
  Page& page = access.region.pages.at(offset);
  const int shift = std::min(page.cell_shift, std::countr_zero(access.bytes));
  if (shift < page.cell_shift || page.cells.empty()) page.refine(shift);
  if (access.in.strong()) page.strong.resize(page.cells.size());
  const size_t first = offset % (1 << Page::kShift) >> shift;
  for (size_t i = first; i < first + (access.bytes >> shift); ++i)
    visit(page.cells[i], page.strong.empty() ? nullptr : &page.strong[i]);
}

}  // namespace

Site Races::site(const Record& record, Mask lanes, Action action) const {
  const u32 thread = record.warp * kLanes + first_lane(lanes);
  return {launch_of(record).id, order_.block(record.block).linear, thread, record.pc, &instr_of(record), action};
}

// The lanes of `record` that the clock is so far known to cover: all, if one entry covers its warp.
Mask& Races::known_lanes(const Clock& clock, const Record& record) {
  KnownLanes& known = known_lanes_[mix(clock.serial() ^ u64(&record) << 16) % known_lanes_.size()];
  if (known.record == &record && known.clock == clock.serial()) return known.lanes;
  auto covers = [&](u64 who) { return clock.time_of(who) >= record.time; };
  const u64 warp = actor::warp(record.block, record.warp, record.synchronous() ? Agent::Thread : record.agent);
  bool all = record.synchronous() ? covers(warp) || covers(actor::all_threads(record.block))
                                  : covers(record.channel ? actor::mbarrier(record.channel) : warp);
  all = all || clock.time_of(actor::launch(launch_of(record).id));
  for (int lane = 0; lane < kLanes && !all && record.agent == Agent::Together; ++lane)
    all = covers(actor::thread(record.block, record.warp * kLanes + lane));
  known = {clock.serial(), &record, all ? kAllLanes : 0};
  return known.lanes;
}

// Those of `lanes` whose access in `record` the clock does not cover.
Mask Races::unknown_to(const Clock& clock, const Record& record, Mask lanes) {
  Mask& known = known_lanes(clock, record);
  each_lane(lanes & ~known, [&](int lane) {
    if (clock.time_of(actor::thread(record.block, record.warp * kLanes + lane, record.agent)) >= record.time)
      known |= bit(lane);
  });
  return lanes & ~known;
}

// Those of `lanes` whose access in `record` does not happen before this lane's.
Mask Races::unordered(const Access& access, int lane, const Record& record, Mask lanes) {
  // The compiler may move a non-coherent load anywhere in its launch.
  if (access.in.has(Flag::NonCoherent)) return unknown_to(access.launch().start, record, lanes);
  if (!record.synchronous()) {
    if (pipelined(access, lane, record)) return 0;
  } else if (record.block == access.block().id) {
    if (record.time <= access.warp.known_block_time) return 0;
    if (record.warp == access.warp.index && (record.agent == Agent::Together || !(lanes &= ~bit(lane)))) return 0;
  }
  const Knowledge& mine = access.warp.knowledge.of(lane);
  lanes = unknown_to(mine.known, record, lanes);
  const Launch& theirs = launch_of(record);
  return lanes && theirs.rank == access.launch().rank && mine.follows(actor::launch(theirs.id)) ? 0 : lanes;
}

// Whether the record's access had at least been executed, by a chain too weak for the memory model.
bool Races::executed_before(const Access& access, int lane, const Record& record, Mask lanes, bool by_polling) {
  const Knowledge& mine = access.warp.knowledge.of(lane);
  lanes = unknown_to(mine.loose, record, lanes);
  for (int i = 0; i < kScopes && by_polling; ++i) lanes = unknown_to(mine.observed[i], record, lanes);
  return !lanes;
}

// Whether any access of `history` that is newer than record `until` happens before this lane's.
bool Races::any_ordered(const Access& access, int lane, History history, u32 until) {
  for (u32 at = history.head(); at != until && at; at = records_[at].next) {
    const Mask lanes = std::rotl(records_[at].lanes, history.anchor());
    if (unordered(access, lane, records_[at], lanes) != lanes) return true;
  }
  return false;
}

// The remedy depends on how far apart the two threads are.
Problem Races::race_between(const Record& record, const Execution& exec) const {
  const Launch &theirs = launch_of(record), &ours = exec.launch();
  if (theirs.id != ours.id) return theirs.rank == ours.rank ? Problem::RaceLaunches : Problem::RaceRanks;
  if (record.block != exec.block().id) return Problem::RaceGrid;
  return record.warp == exec.warp.index ? Problem::RaceWarp : Problem::RaceBlock;
}

[[gnu::noinline]] void Races::require_order(const Access& access, int lane, u64 offset, History history,
                                            Action earlier) {
  const Scope mine = access.in.scope;
  for (u32 at = history.head(); at; at = records_[at].next) {
    const Record& record = records_[at];
    Scope theirs = Scope::Weak;
    if (mine != Scope::Weak) {
      const Scope apart = order_.distance(record.block, access.block().id);
      if (std::min(mine, record.narrowest) >= std::max(apart, record.span)) return;
      theirs = instr_of(record).scope;
      if (std::min(mine, theirs) >= apart) continue;
    }
    const Mask lanes = unordered(access, lane, record, std::rotl(record.lanes, history.anchor()));
    // An atomic is among the reads only as an observer. It is judged as a write.
    if (!lanes || (earlier == Action::Read && instr_of(record).op == Op::Atomic)) continue;
    if (access.in.has(Flag::Reduces) && instr_of(record).has(Flag::Reduces)) continue;
    const bool loosely = executed_before(access, lane, record, lanes, false);
    Problem problem = race_between(record, access);
    if (access.in.has(Flag::NonCoherent)) problem = Problem::NonCoherent;
    else if (loosely) problem = earlier == Action::Read ? Problem::LooseReuse : Problem::RaceWeakBarrier;
    else if (access.in.op == Op::LoadReduce && executed_before(access, lane, record, lanes, true))
      problem = Problem::RelaxedMultimem;
    else if (record.agent >= Agent::Mma && record.agent <= Agent::TensorStore) problem = Problem::RaceTensor;
    else if (!record.synchronous()) problem = Problem::RaceCopy;
    else if (theirs != Scope::Weak) problem = Problem::RaceScope;
    findings_.report(problem, {site(record, lanes, earlier), access.site(bit(lane), access.role)},
                     access.region.at(offset));
    if (!loosely) return;
  }
}

[[gnu::noinline]] u32 Races::make_record(const Access& access, u32 next, Mask lanes) {
  const Block& block = access.block();
  const Stamp& stamp = access.stamp;
  Record record{block.id,
                stamp.channel ? stamp.time : block.now,
                access.pc,
                lanes,
                next,
                stamp.channel,
                u8(access.warp.index),
                stamp.agent,
                access.in.scope};
  if (next && access.in.strong()) {
    record.narrowest = std::min(record.narrowest, records_[next].narrowest);
    record.span = std::max(records_[next].span, order_.distance(records_[next].block, block.id));
  }
  return records_.intern(record);
}

// A strong write also precedes whatever follows a strong read that saw it.
[[gnu::noinline]] void Races::check_strong_writes(const Access& access, int lane, u64 offset,
                                                  const StrongCell& strong) {
  if (!strong.writes) return;
  const Record& last = records_[strong.writes.head()];
  const Scope apart = std::max(last.span, order_.distance(last.block, access.block().id));
  if (std::min(access.in.scope, last.narrowest) >= apart) return;
  if (last.narrowest >= apart && any_ordered(access, lane, strong.reads, strong.stale_reads)) return;
  require_order(access, lane, offset, strong.writes, Action::Write);
}

// A shortcut: true only if every lane of the access comes after every lane of the record.
bool Races::all_lanes_know(const Access& access, const Record& record) {
  if (access.in.has(Flag::NonCoherent)) return false;
  if (record.block == access.block().id && record.synchronous() && record.time <= access.warp.known_block_time)
    return true;
  return access.warp.knowledge.uniform() && known_lanes(access.warp.knowledge.of(0).known, record) == kAllLanes;
}

// Of several writes of identical bytes, a reader needs to come after only one. Of reductions, after all.
[[gnu::noinline]] void Races::check_last_write(const Access& access, Mask lanes, u64 offset, History write) {
  each_lane(lanes, [&](int lane) {
    const Record& last = records_[write.head()];
    if ((last.next && !last.synchronous()) || !any_ordered(access, lane, write, 0))
      require_order(access, lane, offset, write, Action::Write);
  });
}

[[gnu::flatten]] void Races::check_reads(const Access& access) {
  const bool weak = !access.in.strong();
  u32 low[kLanes + 1], settled = 0;
  low[kLanes] = 0;
  for (int lane = 0; lane < kLanes; ++lane) low[lane] = u32(access.offsets[lane]);
  const bool apart = access.region.size >> 32 ||
                     !(access.lanes >> 1 & lanes_where([&](int lane) { return low[lane] >= low[lane + 1]; }));
  for (Mask rest = access.lanes; rest;) {
    // Lanes that read the same address share a record.
    const u64 offset = access.offsets[first_lane(rest)];
    const Mask lanes =
        apart ? bit(first_lane(rest)) : rest & lanes_where([&](int lane) { return low[lane] == u32(offset); });
    rest &= ~lanes;
    each_cell(access, offset, [&](Cell& cell, StrongCell* strong) {
      if (cell.write && cell.write.head() != settled) {
        if (const Record& last = records_[cell.write.head()]; !last.next && all_lanes_know(access, last))
          settled = cell.write.head();
        else check_last_write(access, lanes, offset, cell.write);
      }
      if (strong) each_lane(lanes, [&](int lane) { check_strong_writes(access, lane, offset, *strong); });
      if (!weak) return record_strong_read(access, lanes, *strong);
      cell.reads = push(access, cell.reads, access.stamp.agent == Agent::Together ? kAllLanes : lanes);
    });
  }
}

[[gnu::noinline]] void Races::record_strong_read(const Access& access, Mask lanes, StrongCell& strong) {
  // A poll adds nothing to its own last try, unless a write has come between.
  const Record& last = records_[strong.reads.head()];
  const bool repeats = strong.reads.head() != strong.stale_reads && last.block == access.block().id &&
                       last.warp == access.warp.index && last.time == access.block().now && last.pc == access.pc &&
                       std::rotl(last.lanes, strong.reads.anchor()) == lanes;
  if (!repeats) strong.reads = push(access, strong.reads, lanes);
  if (strong.releases) order_.observe(access, lanes, *strong.releases);
}

// Two plain strong writes do not race. But if nothing orders them, and they come from different
// launches into a location that is polled, the later one may wipe a message that nobody has read.
[[gnu::noinline]] void Races::check_overwrite(const Access& access, int lane, u64 offset, const StrongCell& strong) {
  const Record& last = records_[strong.writes.head()];
  if (launch_of(last).id == access.launch().id || instr_of(last).op != Op::Store) return;
  const Mask lanes = unordered(access, lane, last, std::rotl(last.lanes, strong.writes.anchor()));
  if (!lanes || executed_before(access, lane, last, lanes, true)) return;
  for (u32 at = strong.reads.head(); at && at != strong.stale_reads; at = records_[at].next) {
    const Mask readers = std::rotl(records_[at].lanes, strong.reads.anchor());
    if (unordered(access, lane, records_[at], readers) != readers ||
        executed_before(access, lane, records_[at], readers, true))
      return;
  }
  findings_.report(Problem::MailboxOverwrite, {site(last, lanes, Action::Write), access.site(bit(lane), Action::Write)},
                   access.region.at(offset));
}

void Races::check_write(const Access& access, int lane, bool same_bytes, bool modifies) {
  const u64 offset = access.offsets[lane];
  const bool weak = !access.in.strong(), returns = modifies && access.in.nd;
  each_cell(access, offset, [&](Cell& cell, StrongCell* strong) {
    // An acquiring atomic is ordered by the very release that it reads.
    if (returns && strong->releases) order_.observe(access, bit(lane), *strong->releases);
    bool redundant = false;  // it stores the same bytes as a write that nothing orders it with
    if (cell.write) {
      const Record& last = records_[cell.write.head()];
      redundant = same_bytes && weak && last.synchronous() &&
                  unordered(access, lane, last, std::rotl(last.lanes, cell.write.anchor()));
      if (redundant)
        findings_.report(Problem::SameBytes,
                         {site(last, std::rotl(last.lanes, cell.write.anchor()), Action::Write),
                          access.site(bit(lane), Action::Write)},
                         access.region.at(offset));
      else require_order(access, lane, offset, cell.write, Action::Write);
    }
    if (cell.reads && !redundant) require_order(access, lane, offset, cell.reads, Action::Read);
    if (strong) {
      check_strong_writes(access, lane, offset, *strong);
      require_order(access, lane, offset, strong->reads, Action::Read);
    }
    if (weak) {
      cell = {push(access, redundant ? cell.write : History(), bit(lane)), redundant ? cell.reads : History()};
      if (strong) *strong = {};
      return;
    }
    if (!modifies && !same_bytes && strong->writes && strong->reads) check_overwrite(access, lane, offset, *strong);
    // A release sequence goes on through atomics, and through later writes of the releasing thread.
    const Record& last = records_[strong->writes.head()];
    const bool own = last.block == access.block().id && last.warp == access.warp.index &&
                     std::rotl(last.lanes, strong->writes.anchor()) == bit(lane);
    order_.publish(access, lane, *strong, modifies || own);
    strong->writes = push(access, strong->writes, bit(lane));
    strong->stale_reads = strong->reads.head();
    if (returns) strong->reads = push(access, strong->reads, bit(lane));
  });
}

Races::Writer Races::remote_writer(const Access& access, int lane) const {
  const u64 offset = access.offsets[lane] + access.region.skew();
  const Page& page = access.region.pages.at(offset);
  if (page.cells.empty()) return {};
  const size_t cell = offset % (1 << Page::kShift) >> page.cell_shift;
  const History write =
      !page.strong.empty() && page.strong[cell].writes ? page.strong[cell].writes : page.cells[cell].write;
  const Record& record = records_[write.head()];
  return write && record.block != access.block().id ? Writer{&launch_of(record), record.pc} : Writer{};
}

}  // namespace ws
