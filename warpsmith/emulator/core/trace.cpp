// Records what the timing model needs: each warp's path, and how its accesses coalesce.
#include "machine.h"

namespace ws {
namespace {

// The distinct values of offset >> shift among the lanes, and how many there are.
int distinct(const u64* offsets, Mask lanes, int shift, u64* found) {
  int count = 0;
  u64 highest = 0;
  each_lane(lanes, [&](int lane) {
    const u64 unit = offsets[lane] >> shift;
    if (count && unit <= highest && (found[count - 1] == unit || std::find(found, found + count, unit) != found + count)) return;
    highest = std::max(highest, found[count++] = unit);
  });
  return count;
}

// Shared memory serves one word a bank in each pass.
int bank_passes(const u64* offsets, Mask lanes, u32 bytes) {
  const int shift = std::countr_zero(std::max(bytes, 4u)), columns = 128 >> shift;
  u64 units[kLanes];
  int load[kLanes] = {};
  const int count = distinct(offsets, lanes, shift, units);
  for (int i = 0; i < count; ++i) ++load[units[i] % columns];
  return *std::max_element(load, load + columns);
}

}  // namespace

void Machine::trace(Warp& warp, TraceEntry entry) {
  if (!warp.block->launch->traced) return;
  LaunchTrace& trace = warp.block->launch->trace;
  if (entry.kind == TraceEntry::Leader) {
    ++trace.counters[entry.pc].executed;
    warp.run = warp.trace.size();
  } else if (instr_at(warp, entry.pc).op != Op::Load) {
    warp.polls.clear();
  }
  if (warp.trace.size() < LaunchTrace::kMaxEntries) warp.trace.push_back(entry);
  else trace.truncated = true;
}

// How often a poll fails here says nothing of a GPU. Only its last try stays in the trace.
void Machine::forget_failed_poll(const Access& access) {
  Warp& warp = access.warp;
  const int lane = first_lane(access.lanes);
  const auto earlier = std::ranges::find_if(warp.polls, [&](const Warp::Poll& poll) {
    return poll.pc == access.pc && poll.run < warp.run && poll.offsets[lane] == access.offsets[lane];
  });
  if (earlier != warp.polls.end()) {
    warp.trace.erase(warp.trace.begin() + earlier->run, warp.trace.begin() + warp.run);
    warp.run = earlier->run;
    std::erase_if(warp.polls, [&](const Warp::Poll& poll) { return poll.run >= warp.run; });
  }
  if (warp.polls.size() >= 256) warp.polls.clear();
  warp.polls.push_back({access.pc, warp.run, {}});
  std::copy_n(access.offsets, kLanes, warp.polls.back().offsets.begin());
}

// Of the other blocks' writes that a strong load finds, the one from the latest launch.
u32 Machine::writer_seen(const Access& access) {
  u32 found = 0;
  each_lane(access.region.pages.empty() ? 0 : access.lanes, [&](int lane) {
    const u64 offset = access.offsets[lane] + access.region.skew();
    const Page& page = access.region.pages.at(offset);
    if (page.cells.empty()) return;
    const size_t cell = offset % (1 << Page::kShift) >> page.cell_shift;
    const History write = !page.strong.empty() && page.strong[cell].writes ? page.strong[cell].writes : page.cells[cell].write;
    if (const Record& record = records_[write.head()]; write && record.block != access.block().id)
      found = std::max(found, (launches_[blocks_[record.block].launch]->place + 1) << TraceEntry::kLaunchShift | record.pc);
  });
  return found;
}

void Machine::trace_remote(const Step& step, const u64* offsets, u32 ranks) {
  u64 units[kLanes];
  const int lines = distinct(offsets, step.lanes, 7, units), sectors = distinct(offsets, step.lanes, 5, units);
  step.launch().trace.counters[step.pc].remote_sectors += u64(sectors) * ranks;
  trace(step.warp, {step.pc, TraceEntry::Remote, u8(lines), u8(sectors), 0, 0, ranks});
}

void Machine::trace_access(const Access& access, bool writes) {
  Region& region = access.region;
  if (!access.launch().traced || region.id == Region::kParam || region.id == Region::kConst) return;
  if (access.in.has(kMultimem) || access.in.op == Op::LoadReduce) return;  // traced once, not for each copy
  if (region.home >= 0 && u32(region.home) != access.launch().rank) return trace_remote(access, access.offsets, 1);
  const bool strong = access.in.scope != Scope::Weak;
  if (strong && !writes) forget_failed_poll(access);
  Counters& counters = access.launch().trace.counters[access.pc];
  const Block& block = access.block();
  TraceEntry entry{access.pc, TraceEntry::Global};
  u64 units[kLanes];
  if (region.id == Region::kLocal) {
    entry.kind = TraceEntry::Local;
    entry.wavefronts = u8(std::max(access.bytes / 4, 1u));
  } else if (access.owner) {
    if (access.stamp.agent == Agent::Copy) return;  // counted at its source
    entry.kind = access.owner == &block ? TraceEntry::Shared : TraceEntry::Peer;
    entry.wavefronts = u8(bank_passes(access.offsets, access.lanes, access.bytes));
    if (entry.kind == TraceEntry::Peer) entry.sectors = u8(distinct(access.offsets, access.lanes, 5, units));
  } else {
    SectorUse* uses = region.sectors.of(region.size);
    if (strong && access.in.nd) entry.phase = writer_seen(access);
    entry.wavefronts = u8(distinct(access.offsets, access.lanes, 7, units));
    const int sectors = distinct(access.offsets, access.lanes, 5, units);
    const bool cached = !writes && access.in.scope == Scope::Weak && access.stamp.agent == Agent::Thread;
    entry.hit = cached;
    for (int i = 0; i < sectors; ++i) {
      SectorUse& use = uses[units[i]];
      const bool in_l1 = cached && use.block == block.id;
      // Another warp's load of the sector may still be on its way.
      if (!in_l1 || (use.warp != access.warp.index && use.time > access.warp.known_block_time)) entry.hit = false;
      entry.sectors += !in_l1;
      counters.dram_sectors += !strong && (writes ? !use.written : !use.block);  // mailboxes and flags live in the L2
      if (!in_l1) use = {block.id, block.now, access.warp.index, use.written || writes};
    }
    counters.requested_sectors += sectors;
    counters.l2_sectors += entry.sectors;
  }
  ++counters.accesses;
  counters.bytes += u64(std::popcount(access.lanes)) * access.bytes;
  counters.wavefronts += entry.wavefronts;
  trace(access.warp, entry);
}

// A bulk or tensor copy's share of global memory. It goes past the L1.
void Machine::trace_span(const Step& step, Region& region, u64 offset, u64 bytes, bool writes) {
  if (!step.launch().traced || region.id < 0 || !bytes) return;
  SectorUse* uses = region.sectors.of(region.size);
  Counters& counters = step.launch().trace.counters[step.pc];
  for (u64 sector = offset / 32; sector <= (offset + bytes - 1) / 32; ++sector) {
    SectorUse& use = uses[sector];
    counters.dram_sectors += writes ? !use.written : !use.block;
    use = {~0u, 0, 0, use.written || writes};
    ++counters.requested_sectors;
    ++counters.l2_sectors;
  }
  ++counters.accesses;
  counters.bytes += bytes;
}

void Machine::keep_trace(Block& block) {
  if (!block.launch->traced) return;
  LaunchTrace& trace = block.launch->trace;
  trace.instructions += block.instructions;
  BlockTrace mine{0, block.instructions, {}};
  for (Warp& warp : block.warps) {
    for (const TraceEntry& entry : warp.trace) {
      const u64 what = u64(entry.kind == TraceEntry::Global ? entry.phase : 0) << 32 | u64(entry.kind) << 28 | entry.pc;
      mine.path = mine.path * 0x100000001B3ull + mix(what);
      if (entry.kind == TraceEntry::Global || entry.kind == TraceEntry::Remote) mine.pioneer |= trace.visited.insert(what).second;
    }
    mine.warps.push_back(std::move(warp.trace));
  }
  if (std::ranges::find(trace.blocks, mine.path, &BlockTrace::path) != trace.blocks.end()) return;
  trace.blocks.push_back(std::move(mine));
  std::ranges::stable_sort(trace.blocks, std::greater(), &BlockTrace::instructions);
  size_t place = 0;
  std::erase_if(trace.blocks, [&](const BlockTrace& each) { return ++place > LaunchTrace::kKeptBlocks && !each.pioneer; });
  if (trace.blocks.size() > LaunchTrace::kKeptBlocks + LaunchTrace::kKeptPioneers) trace.blocks.pop_back();
}

}  // namespace ws
