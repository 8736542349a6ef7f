// The race check for accesses to whole ranges, and the rule between the generic and the async proxy.
#include "races.h"

namespace ws {

// Returns what becomes of the cell.
[[gnu::noinline]] Cell Races::check_cell(const Access& access, const Cell& cell, u64 offset, Outcomes& outcomes) {
  const int lane = first_lane(access.lanes);
  if (const Record& last = records_[cell.write.head()];
      access.stamp.repeats && last.pc == access.pc && last.block == access.block().id && !cell.reads) {
    if (const Mask lanes = unordered(access, lane, last, std::rotl(last.lanes, cell.write.anchor()))) {
      findings_.report(Problem::SameBytes, {site(last, lanes, Action::Write), access.site(Action::Write)},
                       access.region.at(offset));
      return {push(access, cell.write, access.lanes), {}};
    }
  }
  if (access.writes()) {
    require_order(access, lane, offset, cell.write, Action::Write);
    require_order(access, lane, offset, cell.reads, Action::Read);
    require_proxy_fence(access, offset, cell.reads, Action::Read, outcomes);
  } else if (cell.write) {
    check_last_write(access, bit(lane), offset, cell.write);
  }
  require_proxy_fence(access, offset, cell.write, Action::Write, outcomes);
  if (!access.writes()) return {cell.write, push(access, cell.reads, access.lanes)};
  const bool joins =
      access.in.has(Flag::Reduces) && cell.write && instr_of(records_[cell.write.head()]).has(Flag::Reduces);
  return {push(access, joins ? cell.write : History(), access.lanes), {}};
}

inline Cell Races::check_cell_once(const Access& access, const Cell& cell, u64 offset, Outcomes& outcomes) {
  const u64 key = std::bit_cast<u64>(cell), entry = key * 0x9E3779B97F4A7C15 >> 58;
  if (!(outcomes.remembered >> entry & 1) || outcomes.before[entry] != key) {
    outcomes.remembered |= u64{1} << entry;
    outcomes.before[entry] = key;
    outcomes.after[entry] = std::bit_cast<u64>(check_cell(access, cell, offset, outcomes));
  }
  return std::bit_cast<Cell>(outcomes.after[entry]);
}

void Races::check_range(const Access& access, Cursor& cursor, u64 offset, u64 bytes, Outcomes& outcomes) {
  const u64 skew = access.region.skew();
  for (const u64 end = offset + bytes; offset < end;) {
    const u64 stop = std::min(end, ((offset + skew) | ((1 << Page::kShift) - 1)) + 1 - skew);
    Page& page = cursor.seek(offset + skew, std::countr_zero((offset + skew) | (stop + skew)));
    const u64 step = u64{1} << page.cell_shift;
    for (size_t i = Cursor::cell_of(page, offset + skew); offset < stop; ++i, offset += step) {
      if (page.strong) [[unlikely]] {
        StrongCell& strong = page.strong[i];
        check_strong_writes(access, first_lane(access.lanes), offset, strong);
        if (access.writes())
          require_order(access, first_lane(access.lanes), offset, std::exchange(strong, {}).reads, Action::Read);
      }
      page.cells[i] = check_cell_once(access, page.cells[i], offset, outcomes);
    }
  }
}

void Races::check_outside(const OutsideAccess& access, const Clock& start) {
  auto check = [&](History history, Action earlier, u64 offset) {
    for (u32 at = history.head(); at; at = records_[at].next)
      if (const Record& record = records_[at]; !start.time_of(actor::launch(launch_of(record).id)))
        return findings_.report(Problem::RaceStreams,
                                {site(record, std::rotl(record.lanes, history.anchor()), earlier), access.site()},
                                access.region->at(offset));
  };
  access.region->pages.each([&](u64 first, const Page& page) {
    for (size_t i = 0; i < page.size(); ++i) {
      const u64 offset = first + (i << page.cell_shift) - access.region->skew();
      if (!access.overlaps(offset, u64{1} << page.cell_shift)) continue;
      const StrongCell* strong = !page.strong ? nullptr : &page.strong[i];
      for (const History writes : {page.cells[i].write, strong ? strong->writes : History()})
        check(writes, Action::Write, offset);
      for (const History reads : {page.cells[i].reads, strong ? strong->reads : History()})
        if (access.writes) check(reads, Action::Read, offset);
    }
  });
}

// An ordinary access comes before one through the async proxy only with a proxy fence between them.
void Races::require_proxy_fence(const Access& access, u64 offset, History history, Action earlier, Outcomes& outcomes) {
  if (!access.stamp.through_async_proxy) return;
  const int lane = first_lane(access.lanes);
  const Knowledge& mine = access.warp.knowledge.of(lane);
  const Crossing crossing = access.region.is_buffer() ? Crossing::AsyncGlobal : Crossing::AsyncShared;
  for (u32 at = history.head(); at; at = records_[at].next) {
    const Record& record = records_[at];
    const bool generic = record.synchronous() || record.agent == Agent::Copy || instr_of(record).op == Op::StoreAsync;
    if (!generic || time_of(mine.known, actor::launch(launch_of(record).id))) continue;
    Mask lanes = std::rotl(record.lanes, history.anchor());
    if (!outcomes.fenced)
      outcomes.fenced = {order_.behind_proxy_fences(mine.known, crossing),
                         order_.behind_proxy_fences(mine.loose, crossing)};
    for (const Clock& fenced : *outcomes.fenced)
      if (lanes) lanes = unknown_to(fenced, record, lanes);
    // One that nothing orders has been reported as a race.
    if (lanes && (!unordered(access, lane, record, lanes) || executed_before(access, lane, record, lanes, false) ||
                  mine.loose.lanes_at(record.block, record.warp, Agent::Converged, record.time)))
      return findings_.report(Problem::Proxy, {site(record, lanes, earlier), access.site(bit(lane), access.role)},
                              access.region.at(offset));
  }
}

// The caller reads back only the runs of a sparse buffer, so it would not see a write between them.
void Races::check_gaps(const Region& region) {
  region.pages.each([&](u64 start, const Page& page) {
    for (size_t i = 0; i < page.size(); ++i) {
      const History write = page.cells[i].write || !page.strong ? page.cells[i].write : page.strong[i].writes;
      if (!write) continue;
      const u64 bytes = u64{1} << page.cell_shift, offset = start + i * bytes - region.skew();
      const auto after = std::ranges::upper_bound(region.runs, offset);
      if (after != region.runs.begin() && offset + bytes <= after[-1] + region.run_bytes) continue;
      const Record& record = records_[write.head()];
      findings_.report(Problem::StrayWrite, {site(record, std::rotl(record.lanes, write.anchor()), Action::Write)},
                       region.at(offset));
    }
  });
}

}  // namespace ws
