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
  LaunchTrace& trace = warp.block->launch->trace;
  if (entry.kind == TraceEntry::Leader) ++trace.counters[entry.pc].executed;
  if (warp.trace.size() < LaunchTrace::kMaxEntries) warp.trace.push_back(entry);
  else trace.truncated = true;
}

void Machine::trace_access(const Access& access, bool writes) {
  Region& region = access.region;
  if (region.id == Region::kParam || region.id == Region::kConst) return;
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
    if (region.sectors.empty()) region.sectors.resize(region.size / 32 + 1);
    entry.wavefronts = u8(distinct(access.offsets, access.lanes, 7, units));
    const int sectors = distinct(access.offsets, access.lanes, 5, units);
    const bool cached = !writes && access.in.scope == Scope::Weak && access.stamp.agent == Agent::Thread;
    entry.hit = cached;
    for (int i = 0; i < sectors; ++i) {
      SectorUse& use = region.sectors[units[i]];
      const bool in_l1 = cached && use.block == block.id;
      // Another warp's load of the sector may still be on its way.
      if (!in_l1 || (use.warp != access.warp.index && use.time > access.warp.known_block_time)) entry.hit = false;
      entry.sectors += !in_l1;
      counters.dram_sectors += writes ? !use.written : !use.block;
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
  if (region.id < 0 || !bytes) return;
  if (region.sectors.empty()) region.sectors.resize(region.size / 32 + 1);
  Counters& counters = step.launch().trace.counters[step.pc];
  for (u64 sector = offset / 32; sector <= (offset + bytes - 1) / 32; ++sector) {
    SectorUse& use = region.sectors[sector];
    counters.dram_sectors += writes ? !use.written : !use.block;
    use = {~0u, 0, 0, use.written || writes};
    ++counters.requested_sectors;
    ++counters.l2_sectors;
  }
  ++counters.accesses;
  counters.bytes += bytes;
}

void Machine::keep_trace(Block& block) {
  LaunchTrace& trace = block.launch->trace;
  trace.instructions += block.instructions;
  BlockTrace mine{0, block.instructions, {}};
  for (Warp& warp : block.warps) {
    for (const TraceEntry& entry : warp.trace) mine.path = mine.path * 0x100000001B3ull + entry.pc;
    mine.warps.push_back(std::move(warp.trace));
  }
  if (std::ranges::find(trace.blocks, mine.path, &BlockTrace::path) != trace.blocks.end()) return;
  trace.blocks.push_back(std::move(mine));
  std::ranges::stable_sort(trace.blocks, std::greater(), &BlockTrace::instructions);
  if (trace.blocks.size() > LaunchTrace::kKeptBlocks) trace.blocks.pop_back();
}

}  // namespace ws
