#include "tracer.h"

namespace ws {

struct WarpTrace {
  struct Poll {
    u32 pc;
    size_t run;  // where in the entries its run of instructions starts
    std::array<u64, kLanes> offsets;
  };
  std::vector<TraceEntry> entries;
  std::vector<Poll> polls;  // the strong loads since it last wrote or synchronized
  size_t run = 0;           // where the current run starts
};

namespace {

// The distinct values of offset >> shift among the lanes, and how many there are.
int distinct(const u64* offsets, Mask lanes, int shift, u64* found) {
  int count = 0;
  u64 highest = 0;
  each_lane(lanes, [&](int lane) {
    const u64 unit = offsets[lane] >> shift;
    if (count && unit <= highest &&
        (found[count - 1] == unit || std::find(found, found + count, unit) != found + count))
      return;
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

// How often a poll fails here says nothing of a GPU. Only its last try stays in the trace.
void forget_failed_poll(const Access& access) {
  WarpTrace& warp = access.warp.trace.get();
  const int lane = first_lane(access.lanes);
  const auto earlier = std::ranges::find_if(warp.polls, [&](const WarpTrace::Poll& poll) {
    return poll.pc == access.pc && poll.run < warp.run && poll.offsets[lane] == access.offsets[lane];
  });
  if (earlier != warp.polls.end()) {
    warp.entries.erase(warp.entries.begin() + earlier->run, warp.entries.begin() + warp.run);
    warp.run = earlier->run;
    std::erase_if(warp.polls, [&](const WarpTrace::Poll& poll) { return poll.run >= warp.run; });
  }
  if (warp.polls.size() >= 256) warp.polls.clear();
  warp.polls.push_back({access.pc, warp.run, {}});
  std::copy_n(access.offsets, kLanes, warp.polls.back().offsets.begin());
}

}  // namespace

void Tracer::add_launch(const Launch& launch) {
  LaunchTrace& trace = *traces_.emplace_back(std::make_unique<LaunchTrace>());
  if (launch.traced) trace.counters.resize(launch.kernel->code.size());
}

void Tracer::append(Warp& warp, const TraceEntry& entry) {
  LaunchTrace& trace = *traces_[warp.block->launch->id];
  WarpTrace& mine = warp.trace.get();
  if (entry.kind == TraceEntry::Leader) {
    ++trace.counters[entry.pc].executed;
    mine.run = mine.entries.size();
  } else if (warp.code[entry.pc].op != Op::Load) {
    mine.polls.clear();
  }
  if (mine.entries.size() < LaunchTrace::kMaxEntries) mine.entries.push_back(entry);
  else trace.truncated = true;
}

// Of the other blocks' writes that a strong load finds, the one from the latest launch.
u32 Tracer::writer_seen(const Access& access) const {
  u32 found = 0;
  each_lane(access.region.pages.empty() ? 0 : access.lanes, [&](int lane) {
    if (const auto [launch, pc] = races_.remote_writer(access, lane); launch)
      found = std::max(found, (launch->place + 1) << TraceEntry::kLaunchShift | pc);
  });
  return found;
}

// Zeroed by the system a page at a time, since a step reads a small part of the experts' weights.
Tracer::SectorUse* Tracer::sectors_of(const Region& buffer) {
  if (buffer.buffer >= sectors_.size()) sectors_.resize(buffer.buffer + 1);
  auto& uses = sectors_[buffer.buffer];
  if (!uses) uses.reset(static_cast<SectorUse*>(std::calloc(buffer.size / 32 + 1, sizeof(SectorUse))));
  if (!uses) throw std::bad_alloc();
  return uses.get();
}

void Tracer::record_remote(const Execution& exec, const u64* offsets, u32 ranks) {
  if (!exec.launch().traced) return;
  u64 units[kLanes];
  const int lines = distinct(offsets, exec.lanes, 7, units), sectors = distinct(offsets, exec.lanes, 5, units);
  counters_of(exec).remote_sectors += u64(sectors) * ranks;
  append(exec.warp, {exec.pc, TraceEntry::Remote, u8(lines), u8(sectors), 0, 0, ranks});
}

void Tracer::append_access(const Access& access) {
  const Region& region = access.region;
  if (region.kind == RegionKind::Param || region.kind == RegionKind::Const) return;
  if (access.in.has(Flag::Multimem) || access.in.op == Op::LoadReduce) return;  // traced once, not for each copy
  if (access.in.op == Op::StoreAsync) return;                                   // traced as its signal
  if (region.home >= 0 && u32(region.home) != access.launch().rank) return record_remote(access, access.offsets, 1);
  if (access.in.strong() && !access.writes()) forget_failed_poll(access);
  TraceEntry entry{access.pc, TraceEntry::Global};
  if (region.kind == RegionKind::Local) {
    entry.kind = TraceEntry::Local;
    entry.wavefronts = u8(std::max(access.bytes / 4, 1u));
  } else if (access.owner) {
    if (access.stamp.agent == Agent::Copy) return;  // counted at its source
    u64 units[kLanes];
    entry.kind = access.owner == &access.block() ? TraceEntry::Shared : TraceEntry::Peer;
    entry.wavefronts = u8(bank_passes(access.offsets, access.lanes, access.bytes));
    if (entry.kind == TraceEntry::Peer) entry.sectors = u8(distinct(access.offsets, access.lanes, 5, units));
  } else {
    count_sectors(access, entry);
  }
  Counters& counters = counters_of(access);
  ++counters.accesses;
  counters.bytes += u64(std::popcount(access.lanes)) * access.bytes;
  counters.wavefronts += entry.wavefronts;
  append(access.warp, entry);
}

// The caches: a sector stays in the L1 of the last block that touched it, and in the L2 for good.
void Tracer::count_sectors(const Access& access, TraceEntry& entry) {
  const Block& block = access.block();
  const bool strong = access.in.strong(), writes = access.writes();
  Counters& counters = counters_of(access);
  u64 units[kLanes];
  SectorUse* uses = sectors_of(access.region);
  if (strong && access.in.nd) entry.phase = writer_seen(access);
  entry.wavefronts = u8(distinct(access.offsets, access.lanes, 7, units));
  const int sectors = distinct(access.offsets, access.lanes, 5, units);
  const bool cached = !writes && !strong && access.stamp.agent == Agent::Thread;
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

// A bulk or tensor copy's share of global memory. It goes past the L1.
void Tracer::count_range(const Access& access, u64 offset, u64 bytes) {
  const bool writes = access.writes();
  SectorUse* uses = sectors_of(access.region);
  Counters& counters = counters_of(access);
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

void Tracer::keep(Block& block) {
  if (!block.launch->traced) return;
  LaunchTrace& trace = *traces_[block.launch->id];
  trace.instructions += block.instructions;
  BlockTrace mine{0, block.instructions, {}};
  for (Warp& warp : block.warps) {
    std::vector<TraceEntry>& entries = warp.trace.get().entries;
    for (const TraceEntry& entry : entries) {
      const u64 what = u64(entry.kind == TraceEntry::Global ? entry.phase : 0) << 32 | u64(entry.kind) << 28 | entry.pc;
      mine.path = mine.path * 0x100000001B3ull + mix(what);
      if (entry.kind == TraceEntry::Global || entry.kind == TraceEntry::Remote)
        mine.pioneer |= trace.visited.insert(what).second;
    }
    mine.warps.push_back(std::move(entries));
  }
  if (std::ranges::find(trace.blocks, mine.path, &BlockTrace::path) != trace.blocks.end()) return;
  const auto shorter =
      std::ranges::upper_bound(trace.blocks, mine.instructions, std::greater(), &BlockTrace::instructions);
  trace.blocks.insert(shorter, std::move(mine));
  size_t place = 0;
  std::erase_if(trace.blocks,
                [&](const BlockTrace& each) { return ++place > LaunchTrace::kKeptBlocks && !each.pioneer; });
  if (trace.blocks.size() > LaunchTrace::kKeptBlocks + LaunchTrace::kKeptPioneers) trace.blocks.pop_back();
}

}  // namespace ws
