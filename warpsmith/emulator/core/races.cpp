#include "races.h"

namespace ws {
namespace {

// Whether the lane knows, however weakly, of another agent of the record's warp at the record's time.
bool knows(const Access& access, int lane, const Record& record, Agent agent) {
  const Knowledge& mine = access.warp.knowledge.of(lane);
  return mine.known.lanes_at(record.block, record.warp, agent, record.time) ||
         mine.loose.lanes_at(record.block, record.warp, agent, record.time);
}

// Tensor-core operations that run in the order of their issue, with no wait between them.
bool pipelined(const Access& access, int lane, const Record& record) {
  const bool same_warp = record.block == access.block().id && record.warp == access.warp.index;
  // The manual names only cp then mma, and mma then mma on one accumulator. NVIDIA's GEMMs rely on the rest too.
  if (access.stamp.agent == Agent::Mma && record.agent == Agent::Mma)
    return same_warp || knows(access, lane, record, Agent::MmaIssued);
  return same_warp && access.stamp.agent == Agent::TensorStore &&
         (record.agent == Agent::TensorLoad || record.agent == Agent::TensorStore);
}

// Whether its lanes made one access between them, so that to come after any of them is to come after it.
bool as_one(const Record& record) {
  const bool bulk = record.agent == Agent::BulkRead || record.agent == Agent::BulkWrite;
  return record.agent == Agent::Together || (bulk && !std::has_single_bit(record.lanes));
}

// Whether the record is of this lane's warp, and of a kind of copy that the lane has waited for since.
bool awaited(const Access& access, int lane, const Record& record) {
  const u32 kind = u32(record.agent) - u32(Agent::Copy);
  return kind < 3 && access.warp.awaited && record.block == access.block().id && record.warp == access.warp.index &&
         (*access.warp.awaited)[kind][lane] >= record.time;
}

template <class F>
void each_cell(const Access& access, Cursor& cursor, u64 offset, F&& visit) {
  offset += access.region.skew();
  Page& page = cursor.seek(offset, std::countr_zero(access.bytes));
  if (access.in.strong() && !page.strong) page.strong = std::make_unique<StrongCell[]>(page.size());
  const size_t first = Cursor::cell_of(page, offset), shift = page.cell_shift;
  for (size_t i = first; i < first + (access.bytes >> shift); ++i)
    visit(page.cells[i], !page.strong ? nullptr : &page.strong[i]);
}

}  // namespace

Site Races::site(const Record& record, Mask lanes, Action action) const {
  const u32 thread = record.warp * kLanes + first_lane(lanes);
  return {launch_of(record).id, order_.block(record.block).linear, thread, record.pc, &instr_of(record), action};
}

// The lanes of the record's warp whose access at that time the clock covers.
Mask Races::known_lanes(const Clock& clock, const Record& record) {
  if ((record.channel && time_of(clock, actor::mbarrier(record.channel)) >= record.phase) ||
      time_of(clock, actor::launch(launch_of(record).id)) ||
      (record.synchronous() && time_of(clock, actor::all_threads(record.block)) >= record.time))
    return kAllLanes;
  if (record.agent == Agent::Signalled) return 0;
  const Agent agent = record.synchronous() ? Agent::Thread : record.agent;
  const Mask lanes = known_lanes_.get(clock, u64(&record),
                                      [&] { return clock.lanes_at(record.block, record.warp, agent, record.time); });
  return lanes && as_one(record) ? kAllLanes : lanes;
}

// Those of `lanes` whose access in `record` does not happen before this lane's.
Mask Races::unordered(const Access& access, int lane, const Record& record, Mask lanes) {
  // The compiler may move a non-coherent load anywhere in its launch.
  if (access.in.has(Flag::NonCoherent)) return unknown_to(access.launch().start, record, lanes);
  if (!record.synchronous()) {
    if (pipelined(access, lane, record)) return 0;
    if (awaited(access, lane, record) && (as_one(record) || !(lanes &= ~bit(lane)))) return 0;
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
  if (theirs.rank != ours.rank) return Problem::RaceRanks;
  if (theirs.id != ours.id) return theirs.stream == ours.stream ? Problem::RaceLaunches : Problem::RaceStreams;
  if (record.block != exec.block().id) return Problem::RaceGrid;
  return record.warp == exec.warp.index ? Problem::RaceWarp : Problem::RaceBlock;
}

// What is wrong, if anything, when these lanes of the record do not happen before this lane's access.
std::optional<Problem> Races::judge(const Access& access, int lane, const Record& record, Mask lanes, Action earlier) {
  if (access.in.has(Flag::NonCoherent)) return Problem::NonCoherent;
  if (executed_before(access, lane, record, lanes, false)) {
    // An SM's own memories have no cache to make stale, and the compiler moves no asynchronous operation across a wait.
    const bool in_sm = !access.region.is_buffer();
    const bool by_engine = access.stamp.agent > Agent::Copy || access.region.kind == RegionKind::Tensor;
    const bool acquired = unknown_to(access.warp.knowledge.of(lane).observed[level(Scope::Cta)], record, lanes);
    // Between tcgen05 operations the manual has a fence of their own follow a relaxed wait.
    const bool fenced = record.agent >= Agent::Mma && record.agent <= Agent::TensorStore &&
                        !unknown_to(access.warp.behind_tensor_fence, record, lanes);
    if (in_sm && by_engine && !record.synchronous())
      return acquired || fenced ? std::nullopt : std::optional(Problem::RaceWeakBarrier);
    if (earlier == Action::Read) return Problem::LooseReuse;
    const bool own_memory = access.owner && access.owner->id == record.block;
    return acquired && own_memory && access.stamp.through_async_proxy ? Problem::LooseHandoff
                                                                      : Problem::RaceWeakBarrier;
  }
  if (access.owner && record.synchronous() && knows(access, lane, record, Agent::Converged) &&
      (earlier == Action::Read || (access.owner->id == record.block && access.stamp.through_async_proxy)))
    return Problem::OneLaneSignals;
  if (access.in.op == Op::LoadReduce && executed_before(access, lane, record, lanes, true))
    return Problem::RelaxedMultimem;
  if (record.agent == Agent::TensorLoad && knows(access, lane, record, Agent::LoadUsed)) return Problem::LoadNotAwaited;
  if (const Problem problem = race_between(record, access); problem == Problem::RaceStreams) return problem;
  if (access.stamp.of_tensor_map ||
      (record.agent == Agent::BulkRead && instr_of(record).op == Op::TensorCopy && access.region.is_buffer()))
    return Problem::RaceTensorMap;
  if (record.agent >= Agent::Mma && record.agent <= Agent::GroupMma) return Problem::RaceTensor;
  if (!record.synchronous()) return Problem::RaceCopy;
  return access.in.strong() && instr_of(record).strong() ? Problem::RaceScope : race_between(record, access);
}

[[gnu::noinline]] void Races::require_order(const Access& access, int lane, u64 offset, History history,
                                            Action earlier) {
  const Scope mine = access.in.scope;
  for (u32 at = history.head(); at; at = records_[at].next) {
    const Record& record = records_[at];
    if (mine != Scope::Weak) {
      if (record.covers && !unordered(access, lane, record, std::rotl(record.lanes, history.anchor()))) return;
      const Scope apart = order_.distance(record.block, access.block().id);
      if (std::min(mine, Scope(record.narrowest)) >= std::max(apart, Scope(record.span))) return;
      if (std::min(mine, instr_of(record).scope) >= apart) continue;
    }
    const Mask lanes = unordered(access, lane, record, std::rotl(record.lanes, history.anchor()));
    if (!lanes && record.covers) return;
    // An atomic is among the reads only as an observer. It is judged as a write.
    if (!lanes || (earlier == Action::Read && instr_of(record).op == Op::Atomic)) continue;
    if (access.in.has(Flag::Reduces) && instr_of(record).has(Flag::Reduces)) continue;
    const std::optional<Problem> problem = judge(access, lane, record, lanes, earlier);
    if (!problem) continue;
    findings_.report(*problem, {site(record, lanes, earlier), access.site(bit(lane), access.role)},
                     access.region.at(offset));
    // An advisory must not hide an error further down the list.
    const bool advisory = problem == Problem::LooseReuse || problem == Problem::LooseHandoff ||
                          problem == Problem::OneLaneSignals || problem == Problem::LoadNotAwaited ||
                          problem == Problem::RelaxedMultimem;
    if (!advisory) return;
  }
}

[[gnu::noinline]] u32 Races::make_record(const Access& access, u32 next, Mask lanes) {
  const Block& block = access.block();
  const Stamp& stamp = access.stamp;
  Scope narrowest = access.in.scope, span = Scope::Cta;
  bool local = stamp.agent <= Agent::Together;
  if (next) {
    const Record& before = records_[next];
    local &= before.local && before.block == block.id;
    if (access.in.strong()) {
      narrowest = std::min(narrowest, Scope(before.narrowest));
      span = std::max(Scope(before.span), order_.distance(before.block, block.id));
    }
  }
  return records_.intern(*new (&records_.draft())
                             Record{block.id, block.now, access.pc, lanes, next, stamp.channel, stamp.time,
                                    u8(access.warp.index), stamp.agent, narrowest, span, access.covers, local});
}

// A strong write also precedes whatever follows a strong read that saw it. Returns whether that is what orders it.
[[gnu::noinline]] bool Races::check_strong_writes(const Access& access, int lane, u64 offset, const StrongCell& strong,
                                                  bool after_reads) {
  if (in_every_scope(access, strong)) return false;
  const Record& last = records_[strong.writes.head()];
  const Scope near = order_.distance(last.block, access.block().id), apart = std::max(Scope(last.span), near);
  if (std::min(access.in.scope, Scope(last.narrowest)) >= apart) return false;
  const bool seen =
      instr_of(last).scope >= near && (after_reads ? strong.reads.head() != strong.stale_reads
                                                   : any_ordered(access, lane, strong.reads, strong.stale_reads));
  if (seen && last.narrowest >= apart) return true;
  require_order(access, lane, offset, seen ? History(last.next, strong.writes.anchor()) : strong.writes, Action::Write);
  return seen;
}

// A shortcut: true only if every lane of the access comes after every lane of the record.
bool Races::all_lanes_know(const Access& access, const Record& record) {
  if (access.in.has(Flag::NonCoherent)) return false;
  if (record.block == access.block().id && record.synchronous() && record.time <= access.warp.known_block_time)
    return true;
  return !access.lanes_lacking([&](const Knowledge& mine) { return known_lanes(mine.known, record) == kAllLanes; });
}

[[gnu::noinline]] bool Races::find_followed(const Access& access, int lane, History history, Followed& memo,
                                            u32 relative) {
  if (access.in.has(Flag::NonCoherent)) {
    const Record& last = records_[history.head()];
    if (last.next || known_lanes(access.launch().start, last) != kAllLanes) return false;
    return memo.head = history.head(), true;
  }
  const u32 block = access.block().id;
  bool every_lane = true;
  for (u32 at = history.head(); at; at = records_[at].next) {
    const Record& record = records_[at];
    if (record.local && record.block == block && record.time <= access.warp.known_block_time) break;
    const bool own_warp = record.synchronous() && record.block == block && record.warp == access.warp.index;
    if (own_warp && record.agent == Agent::Together) continue;
    if (own_warp && std::rotl(record.lanes, history.anchor()) == bit(lane)) every_lane = false;
    else if (!all_lanes_know(access, record)) return false;
  }
  if (every_lane) memo.head = history.head();
  else memo.relative = relative;
  return true;
}

// Of several writes of identical bytes, a reader needs to come after only one. Of reductions, after all.
[[gnu::noinline]] void Races::check_last_write(const Access& access, Mask lanes, u64 offset, History write) {
  each_lane(lanes, [&](int lane) {
    const Record& last = records_[write.head()];
    if ((last.next && !last.synchronous()) || !any_ordered(access, lane, write, 0))
      require_order(access, lane, offset, write, Action::Write);
  });
}

[[gnu::noinline]] void Races::check_writes_before(const Access& access, u64 offset, Mask lanes, const Cell& cell,
                                                  const StrongCell* strong, Followed& writes) {
  if (!follows(access, first_lane(lanes), cell.write, writes) ||
      (lanes & (lanes - 1) && cell.write && cell.write.head() != writes.head))
    check_last_write(access, lanes, offset, cell.write);
  if (strong) each_lane(lanes, [&](int lane) { check_strong_writes(access, lane, offset, *strong); });
}

[[gnu::noinline]] void Races::check_read(const Access& access, Cursor& cursor, u64 offset, Mask lanes,
                                         Followed& writes) {
  each_cell(access, cursor, offset, [&](Cell& cell, StrongCell* strong) {
    check_writes_before(access, offset, lanes, cell, strong, writes);
    cell.reads =
        push(access, still_needed(access, cell.reads), access.stamp.agent == Agent::Together ? kAllLanes : lanes);
  });
}

// The words of a mailbox mostly have the readers of the word before, moved on by a lane.
void Races::check_strong_reads(const Access& access) {
  Cursor cursor = access.region.cursor();
  Followed writes;
  struct {
    u32 reads = 0, after = 0;
    Mask lanes = 0;
    bool stale = false;
  } last;
  Counted<Releases> found;  // by the lanes of `finders`, which pick them up together
  Mask finders = 0;
  for (const Run& run : access.pattern->runs())
    for (u32 i = 0; i < run.count; ++i) {
      const u64 offset = access.offsets[run.lane()] + i * access.bytes;
      const Mask lanes = run.lanes_at(i);
      const int lane = first_lane(lanes);
      each_cell(access, cursor, offset, [&](Cell& cell, StrongCell* strong) {
        if ((cell.write && cell.write.head() != writes.head) || !in_every_scope(access, *strong))
          check_writes_before(access, offset, lanes, cell, strong, writes);
        const u32 reads = strong->reads ? strong->reads.seen_from(lane) : 0;
        const bool stale = strong->reads.head() == strong->stale_reads;
        if (reads == last.reads && lanes >> lane == last.lanes && stale == last.stale) {
          strong->reads = {last.after, reads ? strong->reads.anchor() : lane};
        } else {
          record_strong_read(access, lanes, *strong);
          last = {reads, strong->reads.head(), lanes >> lane, stale};
        }
        strong->polled = true;
        if (strong->releases != found) {
          if (found) order_.observe(access, finders, *found);
          found = strong->releases, finders = 0;
        }
        finders |= lanes;
      });
    }
  if (found) order_.observe(access, finders, *found);
}

[[gnu::noinline]] void Races::record_strong_read(const Access& access, Mask lanes, StrongCell& strong) {
  // A poll adds nothing to its own last try, unless a write has come between.
  const Record& last = records_[strong.reads.head()];
  const bool repeats = strong.reads.head() != strong.stale_reads && last.block == access.block().id &&
                       last.warp == access.warp.index && last.time == access.block().now && last.pc == access.pc &&
                       std::rotl(last.lanes, strong.reads.anchor()) == lanes;
  if (!repeats) strong.reads = push(access, strong.reads, lanes);
}

bool Races::is_polled(Region& region, u64 offset) {
  if (region.pages.empty() || offset >= region.size) return false;
  Cursor cursor = region.cursor();
  const Page& page = cursor.seek(offset += region.skew(), 4);
  return page.strong && page.strong[Cursor::cell_of(page, offset)].polled;
}

// A shortcut: true only if a block barrier lies between a read of the last write and this access.
bool Races::block_has_read(const Access& access, const StrongCell& strong) const {
  const std::pair reads{strong.reads.head(), strong.stale_reads};
  if (reads == access.read_by_block) return true;
  for (u32 at = reads.first; at && at != reads.second; at = records_[at].next)
    if (const Record& read = records_[at];
        read.block == access.block().id && read.synchronous() && read.time <= access.warp.known_block_time)
      return access.read_by_block = reads, true;
  return false;
}

// Two plain strong writes do not race. But if nothing orders them, and they come from different
// launches into a location that is polled, the later one may wipe a message that nobody has read.
[[gnu::noinline]] void Races::check_overwrite(const Access& access, int lane, u64 offset, const StrongCell& strong) {
  const Record &poll = records_[strong.reads.head()], &last = records_[strong.writes.head()];
  const bool has_read_it = strong.reads.head() != strong.stale_reads && poll.synchronous() &&
                           poll.block == access.block().id && poll.warp == access.warp.index &&
                           std::rotl(poll.lanes, strong.reads.anchor()) & bit(lane);
  if (has_read_it || launch_of(last).id == access.launch().id || instr_of(last).op != Op::Store) return;
  if (block_has_read(access, strong)) return;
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

void Races::check_atomic(const Access& access, int lane) {
  Cursor cursor = access.region.cursor();
  Followed polls;
  check_write(access, cursor, lane, false, true, polls);
}

[[gnu::noinline]] void Races::check_write(const Access& access, Cursor& cursor, int lane, bool same_bytes,
                                          bool modifies, Followed& polls) {
  const u64 offset = access.offsets[lane];
  const bool weak = !access.in.strong(), returns = modifies && access.in.nd;
  each_cell(access, cursor, offset, [&](Cell& cell, StrongCell* strong) {
    // An acquiring atomic is ordered by the very release that it reads.
    if (returns && strong->releases) order_.observe(access, bit(lane), *strong->releases);
    bool redundant = false;  // it stores the same bytes as a write that nothing orders it with
    for (u32 at = same_bytes && weak && !access.stamp.channel ? cell.write.head() : 0; at && !redundant;) {
      const Record& other = records_[at];
      const Mask lanes = std::rotl(other.lanes, cell.write.anchor());
      // Of copies, only the lanes of one instruction may share their bytes.
      const bool same_copy = other.agent == Agent::Copy && other.pc == access.pc && other.time == access.block().now &&
                             other.block == access.block().id && other.warp == access.warp.index;
      if (!other.synchronous() && !same_copy) break;
      if ((redundant = unordered(access, lane, other, lanes)))
        findings_.report(Problem::SameBytes, {site(other, lanes, Action::Write), access.site(bit(lane), Action::Write)},
                         access.region.at(offset));
      at = other.next;
    }
    if (cell.write && !redundant) require_order(access, lane, offset, cell.write, Action::Write);
    if (cell.reads && !redundant) require_order(access, lane, offset, cell.reads, Action::Read);
    const bool after_polls = !strong || !strong->reads || (weak && follows(access, lane, strong->reads, polls));
    const bool covers =
        strong && !in_every_scope(access, *strong) && check_strong_writes(access, lane, offset, *strong, after_polls);
    if (!after_polls) require_order(access, lane, offset, strong->reads, Action::Read);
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
    if ((access.covers = covers)) access.pushed_lanes = 0;
    strong->writes = push(access, strong->writes, bit(lane));
    if (std::exchange(access.covers, false)) access.pushed_lanes = 0;
    strong->stale_reads = strong->reads.head();
    strong->polled = false;
    strong->narrowest = std::min(strong->narrowest, access.in.scope);
    if (returns) strong->reads = push(access, strong->reads, bit(lane));
  });
}

}  // namespace ws
