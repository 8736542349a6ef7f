// The PTX memory model: two accesses race if they conflict, neither happens before the other, and
// they are not both strong within each other's scope.
#include "machine.h"

namespace ws {

Scope Machine::distance(u32 a, u32 b) const {
  if (a == b) return Scope::Cta;
  if (blocks_[a].cluster == blocks_[b].cluster) return Scope::Cluster;
  return blocks_[a].rank == blocks_[b].rank ? Scope::Gpu : Scope::Sys;
}

// Names the threads that share the scope of this level with `block`.
u64 Machine::domain(int level, u32 block) const {
  const u32 ids[kScopes] = {block, blocks_[block].cluster, blocks_[block].rank, 0};
  return u64(level) << 32 | ids[level];
}

// The lanes of `record` that the clock is so far known to cover: all, if one entry covers its warp.
Mask& Machine::known_lanes(const Clock& clock, const Record& record) {
  KnownLanes& known = known_lanes_[mix(clock.serial() ^ u64(&record) << 16) % known_lanes_.size()];
  if (known.record == &record && known.clock == clock.serial()) return known.lanes;
  auto covers = [&](u64 who) { return clock.time_of(who) >= record.time; };
  bool all;
  if (record.synchronous()) all = covers(actor::warp(record.block, record.warp)) || covers(actor::all_threads(record.block));
  else all = covers(record.channel ? actor::mbarrier(record.channel) : actor::warp(record.block, record.warp, record.agent));
  all = all || clock.time_of(actor::launch(blocks_[record.block].launch));
  for (int lane = 0; lane < kLanes && !all && record.agent == Agent::Together; ++lane)
    all = covers(actor::thread(record.block, record.warp * kLanes + lane));
  known = {clock.serial(), &record, all ? kAllLanes : 0};
  return known.lanes;
}

// Those of `lanes` whose access in `record` the clock does not cover.
Mask Machine::unknown_to(const Clock& clock, const Record& record, Mask lanes) {
  Mask& known = known_lanes(clock, record);
  each_lane(lanes & ~known, [&](int lane) {
    if (clock.time_of(actor::thread(record.block, record.warp * kLanes + lane, record.agent)) >= record.time) known |= bit(lane);
  });
  return lanes & ~known;
}

// Tensor-core operations that run in the order of their issue, with no wait between them.
bool Machine::pipelined(const Access& access, int lane, const Record& record) const {
  const bool same_warp = record.block == access.block().id && record.warp == access.warp.index;
  // The manual names only cp then mma, and mma then mma on one accumulator. NVIDIA's GEMMs rely on the rest too.
  if (access.stamp.agent == Agent::Mma && record.agent == Agent::Mma)
    return same_warp || access.warp.knowledge.of(lane).known.time_of(actor::warp(record.block, record.warp, Agent::MmaIssued)) >= record.time;
  return same_warp && access.stamp.agent == Agent::TensorStore && (record.agent == Agent::TensorLoad || record.agent == Agent::TensorStore);
}

// Those of `lanes` whose access in `record` does not happen before this lane's.
Mask Machine::unordered(const Access& access, int lane, const Record& record, Mask lanes) {
  // The compiler may move a non-coherent load anywhere in its launch.
  if (access.in.has(kNonCoherent)) return unknown_to(access.launch().start, record, lanes);
  if (!record.synchronous()) {
    if (pipelined(access, lane, record)) return 0;
  } else if (record.block == access.block().id) {
    if (record.time <= access.warp.known_block_time) return 0;
    if (record.warp == access.warp.index && (record.agent == Agent::Together || !(lanes &= ~bit(lane)))) return 0;
  }
  const Knowledge& mine = access.warp.knowledge.of(lane);
  lanes = unknown_to(mine.known, record, lanes);
  const BlockInfo& theirs = blocks_[record.block];
  return lanes && theirs.rank == access.launch().rank && mine.follows(actor::launch(theirs.launch)) ? 0 : lanes;
}

// Whether the record's access had at least been executed, by a chain too weak for the memory model.
bool Machine::executed_before(const Access& access, int lane, const Record& record, Mask lanes, bool by_polling) {
  const Knowledge& mine = access.warp.knowledge.of(lane);
  lanes = unknown_to(mine.loose, record, lanes);
  for (int i = 0; i < kScopes && by_polling; ++i) lanes = unknown_to(mine.observed[i], record, lanes);
  return !lanes;
}

// Whether any access of `history` that is newer than record `until` happens before this lane's.
bool Machine::any_ordered(const Access& access, int lane, History history, u32 until) {
  for (u32 at = history.head(); at != until && at; at = records_[at].next) {
    const Mask lanes = std::rotl(records_[at].lanes, history.anchor());
    if (unordered(access, lane, records_[at], lanes) != lanes) return true;
  }
  return false;
}

// The remedy depends on how far apart the two threads are.
const char* Machine::race_between(const Record& record, const Step& step) const {
  const BlockInfo &theirs = blocks_[record.block], &ours = blocks_[step.block().id];
  if (theirs.launch != ours.launch) return theirs.rank == ours.rank ? "race_launches" : "race_ranks";
  if (record.block != step.block().id) return "race_grid";
  return record.warp == step.warp.index ? "race_warp" : "race_block";
}

[[gnu::noinline]] void Machine::require_order(const Access& access, int lane, u64 offset, History history, const char* earlier,
                            const char* later) {
  const Scope mine = access.in.scope;
  for (u32 at = history.head(); at; at = records_[at].next) {
    const Record& record = records_[at];
    Scope theirs = Scope::Weak;
    if (mine != Scope::Weak) {
      const Scope apart = distance(record.block, access.block().id);
      if (std::min(mine, record.narrowest) >= std::max(apart, record.span)) return;
      theirs = instr_of(record).scope;
      if (std::min(mine, theirs) >= apart) continue;
    }
    const Mask lanes = unordered(access, lane, record, std::rotl(record.lanes, history.anchor()));
    // An atomic is among the reads only as an observer. It is judged as a write.
    if (!lanes || (std::string_view(earlier) == "read" && instr_of(record).op == Op::Atomic)) continue;
    if (access.in.has(kReduces) && instr_of(record).has(kReduces)) continue;
    const bool loosely = executed_before(access, lane, record, lanes, false);
    const char* code = race_between(record, access);
    if (access.in.has(kNonCoherent)) code = "non_coherent";
    else if (loosely) code = std::string_view(earlier) == "read" ? "loose_reuse" : "race_weak_barrier";
    else if (access.in.op == Op::LoadReduce && executed_before(access, lane, record, lanes, true)) code = "relaxed_multimem";
    else if (record.agent >= Agent::Mma && record.agent <= Agent::TensorStore) code = "race_tensor";
    else if (!record.synchronous()) code = "race_copy";
    else if (theirs != Scope::Weak) code = "race_scope";
    report(code, {site(record, lanes, earlier), site(access, bit(lane), later)}, access.region.id, i64(offset));
    if (!loosely) return;
  }
}

inline History Machine::push(const Access& access, History history, Mask lanes) {
  const int anchor = history ? history.anchor() : first_lane(lanes);
  const Mask relative = std::rotr(lanes, anchor);
  if (relative != access.pushed_lanes || history.head() != access.pushed_onto) {
    access.pushed = make_record(access, access.pushed_onto = history.head(), access.pushed_lanes = relative);
  }
  return {access.pushed, anchor};
}

History Machine::push_record(const Access& access, History history) { return push(access, history, access.lanes); }

[[gnu::noinline]] u32 Machine::make_record(const Access& access, u32 next, Mask lanes) {
  const Block& block = access.block();
  const Stamp& stamp = access.stamp;
  Record record{block.id, stamp.channel ? stamp.time : block.now, access.pc, lanes, next, stamp.channel,
                u8(access.warp.index), stamp.agent, access.in.scope};
  if (next && access.in.scope != Scope::Weak) {
    record.narrowest = std::min(record.narrowest, records_[next].narrowest);
    record.span = std::max(records_[next].span, distance(records_[next].block, block.id));
  }
  return records_.intern(record);
}

template <class F>
void Machine::each_cell(const Access& access, u64 offset, F&& visit) {
  offset += access.region.skew();
  Page& page = access.region.pages.at(offset);
  const int shift = std::min(page.cell_shift, std::countr_zero(access.bytes));
  if (shift < page.cell_shift || page.cells.empty()) page.refine(shift);
  if (access.in.scope != Scope::Weak) page.strong.resize(page.cells.size());
  const size_t first = offset % (1 << Page::kShift) >> shift;
  for (size_t i = first; i < first + (access.bytes >> shift); ++i) visit(page.cells[i], page.strong.empty() ? nullptr : &page.strong[i]);
}

// A strong write also precedes whatever follows a strong read that saw it.
[[gnu::noinline]] void Machine::check_strong_writes(const Access& access, int lane, u64 offset, const StrongCell& strong, const char* action) {
  if (!strong.writes) return;
  const Record& last = records_[strong.writes.head()];
  const Scope apart = std::max(last.span, distance(last.block, access.block().id));
  if (std::min(access.in.scope, last.narrowest) >= apart) return;
  if (last.narrowest >= apart && any_ordered(access, lane, strong.reads, strong.stale_reads)) return;
  require_order(access, lane, offset, strong.writes, "write", action);
}

// A shortcut: true only if every lane of the access comes after every lane of the record.
bool Machine::all_lanes_know(const Access& access, const Record& record) {
  if (access.in.has(kNonCoherent)) return false;
  if (record.block == access.block().id && record.synchronous() && record.time <= access.warp.known_block_time) return true;
  return access.warp.knowledge.uniform() && known_lanes(access.warp.knowledge.of(0).known, record) == kAllLanes;
}

// Of several writes of identical bytes, a reader needs to come after only one. Of reductions, after all.
[[gnu::noinline]] void Machine::check_last_write(const Access& access, Mask lanes, u64 offset, History write) {
  each_lane(lanes, [&](int lane) {
    const Record& last = records_[write.head()];
    if ((last.next && !last.synchronous()) || !any_ordered(access, lane, write, 0)) require_order(access, lane, offset, write, "write", "read");
  });
}

[[gnu::flatten]] void Machine::check_reads(const Access& access) {
  const bool weak = access.in.scope == Scope::Weak;
  u32 low[kLanes + 1], settled = 0;
  low[kLanes] = 0;
  for (int lane = 0; lane < kLanes; ++lane) low[lane] = u32(access.offsets[lane]);
  const bool apart = access.region.size >> 32 || !(access.lanes >> 1 & lanes_where([&](int lane) { return low[lane] >= low[lane + 1]; }));
  for (Mask rest = access.lanes; rest;) {
    // Lanes that read the same address share a record.
    const u64 offset = access.offsets[first_lane(rest)];
    const Mask lanes = apart ? bit(first_lane(rest)) : rest & lanes_where([&](int lane) { return low[lane] == u32(offset); });
    rest &= ~lanes;
    each_cell(access, offset, [&](Cell& cell, StrongCell* strong) {
      if (cell.write && cell.write.head() != settled) {
        if (const Record& last = records_[cell.write.head()]; !last.next && all_lanes_know(access, last)) settled = cell.write.head();
        else check_last_write(access, lanes, offset, cell.write);
      }
      if (strong) each_lane(lanes, [&](int lane) { check_strong_writes(access, lane, offset, *strong, "read"); });
      if (!weak) return record_strong_read(access, lanes, *strong);
      cell.reads = push(access, cell.reads, access.stamp.agent == Agent::Together ? kAllLanes : lanes);
    });
  }
}

[[gnu::noinline]] void Machine::record_strong_read(const Access& access, Mask lanes, StrongCell& strong) {
  // A poll adds nothing to its own last try, unless a write has come between.
  const Record& last = records_[strong.reads.head()];
  const bool repeats = strong.reads.head() != strong.stale_reads && last.block == access.block().id && last.warp == access.warp.index &&
                       last.time == access.block().now && last.pc == access.pc && std::rotl(last.lanes, strong.reads.anchor()) == lanes;
  if (!repeats) strong.reads = push(access, strong.reads, lanes);
  if (strong.releases) observe(access, lanes, *strong.releases);
}

// Two plain strong writes do not race. But if nothing orders them, and they come from different
// launches into a location that is polled, the later one may wipe a message that nobody has read.
[[gnu::noinline]] void Machine::check_overwrite(const Access& access, int lane, u64 offset, const StrongCell& strong) {
  const Record& last = records_[strong.writes.head()];
  if (blocks_[last.block].launch == access.launch().id || instr_of(last).op != Op::Store) return;
  const Mask lanes = unordered(access, lane, last, std::rotl(last.lanes, strong.writes.anchor()));
  if (!lanes || executed_before(access, lane, last, lanes, true)) return;
  for (u32 at = strong.reads.head(); at && at != strong.stale_reads; at = records_[at].next) {
    const Mask readers = std::rotl(records_[at].lanes, strong.reads.anchor());
    if (unordered(access, lane, records_[at], readers) != readers || executed_before(access, lane, records_[at], readers, true)) return;
  }
  report("mailbox_overwrite", {site(last, lanes, "write"), site(access, bit(lane), "write")}, access.region.id, i64(offset));
}

void Machine::check_write(const Access& access, int lane, bool same_bytes, bool modifies) {
  const u64 offset = access.offsets[lane];
  const bool weak = access.in.scope == Scope::Weak, returns = modifies && access.in.nd;
  each_cell(access, offset, [&](Cell& cell, StrongCell* strong) {
    // An acquiring atomic is ordered by the very release that it reads.
    if (returns && strong->releases) observe(access, bit(lane), *strong->releases);
    bool twin = false;
    if (cell.write) {
      const Record& last = records_[cell.write.head()];
      twin = same_bytes && weak && last.synchronous() && unordered(access, lane, last, std::rotl(last.lanes, cell.write.anchor()));
      if (twin) report("same_bytes", {site(last, std::rotl(last.lanes, cell.write.anchor()), "write"), site(access, bit(lane), "write")}, access.region.id, i64(offset));
      else require_order(access, lane, offset, cell.write, "write", "write");
    }
    if (cell.reads && !twin) require_order(access, lane, offset, cell.reads, "read", "write");
    if (strong) {
      check_strong_writes(access, lane, offset, *strong, "write");
      require_order(access, lane, offset, strong->reads, "read", "write");
    }
    if (weak) {
      cell = {push(access, twin ? cell.write : History(), bit(lane)), twin ? cell.reads : History()};
      if (strong) *strong = {};
      return;
    }
    if (!modifies && !same_bytes && strong->writes && strong->reads) check_overwrite(access, lane, offset, *strong);
    // A release sequence goes on through atomics, and through later writes of the releasing thread.
    const Record& last = records_[strong->writes.head()];
    const bool own = last.block == access.block().id && last.warp == access.warp.index && std::rotl(last.lanes, strong->writes.anchor()) == bit(lane);
    publish(access, lane, *strong, modifies || own);
    strong->writes = push(access, strong->writes, bit(lane));
    strong->stale_reads = strong->reads.head();
    if (returns) strong->reads = push(access, strong->reads, bit(lane));
  });
}

void Machine::publish(const Access& access, int lane, StrongCell& cell, bool continues) {
  const Knowledge& mine = access.warp.knowledge.of(lane);
  const Clock past = access.in.has(kRelease) ? with_lanes(mine.known, access.warp, bit(lane)) : Clock();
  if (!continues) cell.releases.reset();
  const bool fresh = !cell.releases;
  for (int i = 0; i < kScopes; ++i) {
    const Clock& clock = past && i <= level(access.in.scope) ? past : mine.released[i];
    if (!clock) continue;
    if (cell.releases.use_count() != 1) cell.releases = std::make_shared<Releases>(cell.releases ? *cell.releases : Releases());
    const u64 key = domain(i, access.block().id);
    auto at = std::ranges::lower_bound(*cell.releases, key, {}, &Release::domain);
    if (at == cell.releases->end() || at->domain != key) cell.releases->insert(at, {key, clock});
    else at->clock = clocks_.join(at->clock, clock);
  }
  // The words of a mailbox all carry the same releases: keep one copy.
  if (!fresh || !cell.releases) return;
  if (last_published_ && *last_published_ == *cell.releases) cell.releases = last_published_;
  else last_published_ = cell.releases;
}

void Machine::observe(const Access& access, Mask lanes, const Releases& releases) {
  WarpKnowledge& knowledge = access.warp.knowledge;
  for (int i = 0; i < kScopes; ++i) {
    const u64 key = domain(i, access.block().id);
    const auto at = std::ranges::lower_bound(releases, key, {}, &Release::domain);
    if (at == releases.end() || at->domain != key) continue;
    const bool acquires = access.in.has(kAcquire) && i <= level(access.in.scope);
    if (knowledge.uniform() && clocks_.join(knowledge.of(0).known, at->clock) == knowledge.of(0).known) continue;
    knowledge.update(lanes, access.warp.alive, [&](Knowledge& mine) {
      Clock& into = acquires ? mine.known : mine.observed[i];
      into = clocks_.join(into, at->clock);
    });
  }
}

}  // namespace ws
