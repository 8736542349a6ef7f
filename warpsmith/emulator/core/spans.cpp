// The race check for accesses to whole ranges, and the rule between the generic and the async proxy.
#include "machine.h"

namespace ws {

Machine::Sweep::Sweep(Machine& machine, const Step& step, const Place& place, Stamp stamp, bool writes)
    : machine_(machine), access_{step, *place.region, place.owner, offsets_, 0, stamp}, writes_(writes) {
  std::ranges::fill(offsets_, place.offset);
  machine.check_access(access_, writes);
}

// What becomes of a cell.
Cell Machine::Sweep::judge(const Cell& cell, u64 offset) {
  const int lane = first_lane(access_.lanes);
  const char* action = writes_ ? "write" : "read";
  if (writes_) {
    machine_.require_order(access_, lane, offset, cell.write, "write", action);
    machine_.require_order(access_, lane, offset, cell.reads, "read", action);
    machine_.require_proxy_fence(access_, offset, cell.reads, "read", action);
  } else if (cell.write) {
    machine_.check_last_write(access_, bit(lane), offset, cell.write);
  }
  machine_.require_proxy_fence(access_, offset, cell.write, "write", action);
  if (!writes_) return {cell.write, machine_.push_record(access_, cell.reads)};
  const bool joins = access_.in.has(kReduces) && cell.write && machine_.instr_of(machine_.records_[cell.write.head()]).has(kReduces);
  return {machine_.push_record(access_, joins ? cell.write : History()), {}};
}

// The cells of a tile have a few histories between them, which a swizzle interleaves.
inline Cell Machine::Sweep::judge_once(const Cell& cell, u64 offset) {
  const u64 key = std::bit_cast<u64>(cell), entry = key * 0x9E3779B97F4A7C15 >> 58;
  if (!(remembered_ >> entry & 1) || before_[entry] != key) {
    remembered_ |= u64{1} << entry;
    before_[entry] = key;
    after_[entry] = std::bit_cast<u64>(judge(cell, offset));
  }
  return std::bit_cast<Cell>(after_[entry]);
}

void Machine::Sweep::touch(u64 offset, u64 bytes) {
  Region& region = access_.region;
  if (machine_.options_.trace) machine_.trace_span(access_, region, offset, bytes, writes_);
  if (region.pages.empty()) return;
  const u64 skew = region.skew();
  for (const u64 end = offset + bytes; offset < end;) {
    Page& page = region.pages.at(offset + skew);
    const u64 stop = std::min(end, ((offset + skew) | ((1 << Page::kShift) - 1)) + 1 - skew);
    const int shift = std::min(page.cell_shift, std::countr_zero((offset + skew) | (stop + skew)));
    if (shift < page.cell_shift || page.cells.empty()) page.refine(shift);
    for (size_t i = (offset + skew) % (1 << Page::kShift) >> shift; offset < stop; ++i, offset += u64{1} << shift) {
      if (!page.strong.empty()) {
        StrongCell& strong = page.strong[i];
        const char* action = writes_ ? "write" : "read";
        machine_.check_strong_writes(access_, first_lane(access_.lanes), offset, strong, action);
        if (writes_) machine_.require_order(access_, first_lane(access_.lanes), offset, std::exchange(strong, {}).reads, "read", action);
      }
      page.cells[i] = judge_once(page.cells[i], offset);
    }
  }
}

// A fence is an event that others learn of as they learn of anything. What it covers is kept in a table.
void Machine::proxy_fence(const Step& step) {
  Warp& warp = step.warp;
  Clock covered;
  warp.knowledge.each(step.lanes, [&](const Knowledge& mine) { clocks_.add(covered, clocks_.join(mine.known, mine.loose)); });
  covered = with_lanes(covered, warp, step.lanes);
  for (const bool global : {false, true}) {
    const bool applies = step.in.space == Space::Generic || (step.in.space == Space::Global) == global;
    const Clock earlier = fenced_[global][warp.last_proxy_fence];
    fenced_[global].push_back(applies ? clocks_.join(earlier, covered) : earlier);
  }
  warp.last_proxy_fence = u32(fenced_[0].size() - 1);
  const Clock event = clocks_.with({}, actor::proxy_fences(step.block().id, warp.index), warp.last_proxy_fence);
  warp.knowledge.update(step.lanes, warp.alive, [&](Knowledge& mine) { clocks_.add(mine.known, event); });
}

// An ordinary access comes before one through the async proxy only with a proxy fence between them.
void Machine::require_proxy_fence(const Access& access, u64 offset, History history, const char* earlier, const char* later) {
  if (!access.stamp.through_async_proxy) return;
  const int lane = first_lane(access.lanes);
  const Knowledge& mine = access.warp.knowledge.of(lane);
  for (u32 at = history.head(); at; at = records_[at].next) {
    const Record& record = records_[at];
    const bool generic = record.synchronous() || record.agent == Agent::Copy || instr_of(record).op == Op::StoreAsync;
    if (!generic || mine.known.time_of(actor::launch(blocks_[record.block].launch))) continue;
    Mask lanes = std::rotl(record.lanes, history.anchor());
    for (const Clock* clock : {&mine.known, &mine.loose})
      if (lanes) lanes = unknown_to(clocks_.expand(clock->only(actor::kProxyFences), fenced_[access.region.id >= 0]), record, lanes);
    // One that nothing orders has been reported as a race.
    if (lanes && (!unordered(access, lane, record, lanes) || executed_before(access, lane, record, lanes, false)))
      return report("proxy", {site(record, lanes, earlier), site(access, bit(lane), later)}, access.region.id, i64(offset));
  }
}

}  // namespace ws
