#include "tracer.h"

#include "addresses.h"
#include "forms.h"
#include "trace_polls.h"

namespace ws {

struct WarpTrace {
  std::vector<TraceEntry> entries;
  std::vector<Try> tries;  // from its first poll since it last wrote or signalled
  u32 polls = 0;           // among them
  size_t run = 0;          // where the current run begins
  size_t deeds_end = 0;    // just past its last write or signal
  u32 back_edges = 0;      // the warp's, as it began
  Policy policy = Policy::Normal;

  size_t round() const { return std::max(run, deeds_end); }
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
  for (int i = 0; i < count; ++i) ++load[units[i] & (columns - 1)];
  return *std::max_element(load, load + columns);
}

// The lanes that are served together move 128 bytes, however many of them want the same ones. Only a load from shared
// memory serves twice as many, if they all come in pairs.
template <class F>
int sum_over_groups(const Access& access, bool may_pair, F passes_of) {
  const auto paired = [&](int distance) {
    return !(access.lanes & lanes_where([&](int lane) {
               return (access.lanes >> (lane ^ distance) & 1) &&
                      access.offsets[lane] != access.offsets[lane ^ distance];
             }));
  };
  const int size = std::min(128 / int(std::max(access.bytes, 4u)) << (may_pair && (paired(1) || paired(2))), kLanes);
  int total = 0;
  for (int first = 0; first < kLanes; first += size)
    if (const Mask group = access.lanes & Mask((u64(1) << size) - 1) << first) total += passes_of(group);
  return total;
}

int most_at_one_address(const Access& access) {
  int most = 0;
  each_lane(access.lanes, [&](int lane) {
    const Mask same = lanes_where([&](int other) { return access.offsets[other] == access.offsets[lane]; });
    most = std::max(most, std::popcount(same & access.lanes));
  });
  return most;
}

u8 take_policy(const Execution& exec) {
  const Policy hinted = std::exchange(exec.warp.trace.get().policy, Policy::Normal);
  return u8(exec.in.has(Flag::EvictFirst)  ? Policy::EvictFirst
            : exec.in.has(Flag::EvictLast) ? Policy::EvictLast
                                           : hinted);
}

}  // namespace

void Tracer::add_launch(const Launch& launch) {
  LaunchTrace& trace = *traces_.emplace_back(std::make_unique<LaunchTrace>());
  trace.launch = &launch;
  if (launch.traced) trace.counters.resize(launch.kernel->code.size());
}

void Tracer::append(Warp& warp, const TraceEntry& entry) {
  if (is_timed(*warp.block->launch) && ++entries_ <= most_entries()) warp.trace.get().entries.push_back(entry);
}

// What a failed poll cannot contain.
void Tracer::append_deed(Warp& warp, const TraceEntry& entry) {
  end_polls(warp);
  append(warp, entry);
  ++warp.trace.get().deeds_end;
}

void Tracer::end_polls(Warp& warp) {
  WarpTrace& mine = warp.trace.get();
  if (mine.polls > 1 && !overflowed()) {
    const size_t dropped =
        drop_failed_polls(mine.entries, mine.tries, warp.block->launch->kernel->code, trace_of(warp).counters, flow_);
    mine.run -= dropped;
    entries_ -= dropped;
  }
  mine.tries.clear();
  mine.polls = 0;
  mine.deeds_end = mine.entries.size();
}

// An instruction that has to wait is issued again, and that is no new run.
void Tracer::record_run(Warp& warp, u32 pc) {
  WarpTrace& mine = warp.trace.get();
  const bool repeats = mine.run + 1 == mine.entries.size() && mine.entries.back().pc == pc;
  if (std::exchange(mine.back_edges, warp.back_edges) == warp.back_edges && repeats) return;
  mine.run = mine.entries.size();
  append(warp, {pc, TraceEntry::Run});
}

void Tracer::append_other(const Execution& exec) {
  TraceEntry entry{exec.pc, TraceEntry::Other};
  const Op op = exec.in.op;
  if (op == Op::Sleep)
    each_lane(exec.lanes, [&](int lane) { entry.amount = std::max(entry.amount, exec.source(0)[lane]); });
  if (op == Op::TensorAlloc || op == Op::TensorFree) entry.amount = exec.source(1)[first_lane(exec.lanes)];
  if (op == Op::TryCancel) exec.warp.pause = Pause::ForClaim;
  if (op == Op::Sleep || op == Op::Fence || op == Op::ProxyFence) append(exec.warp, entry);
  else append_deed(exec.warp, entry);
}

// The top byte of a policy is as CUTLASS's CacheHintSm90 has it.
void Tracer::set_policy(const Execution& exec) {
  if (!exec.launch().traced) return;
  const u32 kind = exec.source(0)[first_lane(exec.lanes)] >> 24;
  exec.warp.trace.get().policy = kind == 0x12 ? Policy::EvictFirst : kind == 0x14 ? Policy::EvictLast : Policy::Normal;
}

void Tracer::signal(const Execution& exec, Gate& gate, const Block& owner, TraceEntry::After after, u64 bytes) {
  if (!exec.launch().traced) return;
  std::vector<u32>& signals = trace_of(exec.warp).signals;
  if (!gate) gate = Gate(signals.size()), signals.push_back(0);
  ++signals[gate];
  append_deed(exec.warp, {exec.pc, TraceEntry::Signal, 0, u8(owner.cluster_rank), after, gate, u32(bytes)});
}

void Tracer::test(const Execution& exec, u64 phase, Gate gate) {
  if (!exec.launch().traced || !is_timed(exec.launch())) return;
  WarpTrace& mine = exec.warp.trace.get();
  if (mine.polls || (!gate && !exec.in.has(Flag::Blocks)))
    mine.tries.push_back({exec.pc, mine.round(), mix(mix(phase) + exec.pc), gate}), ++mine.polls;
  if (gate) append(exec.warp, {exec.pc, TraceEntry::Await, 0, 0, 0, gate});
}

void Tracer::record_remote(const Execution& exec, const u64* offsets, u32 ranks) {
  if (!exec.launch().traced) return;
  u64 units[kLanes];
  const int lines = distinct(offsets, exec.lanes, kLineShift, units);
  const int sectors = distinct(offsets, exec.lanes, kSectorShift, units);
  append(exec.warp, {exec.pc, TraceEntry::Remote, u8(lines), u8(sectors), u8(ranks)});
  take_policy(exec);
  write_ = 0;
}

void Tracer::append_access(const Access& access) {
  const Region& region = access.region;
  if (region.kind == RegionKind::Param || region.kind == RegionKind::Const || overflowed()) return;
  if (access.in.op == Op::StoreAsync) return;                                                // traced as its signal
  if (access.owner && access.stamp.agent == Agent::Copy) return;                             // traced at its source
  const bool is_multimem = access.in.has(Flag::Multimem) || access.in.op == Op::LoadReduce;  // it has its entry
  const bool leaves = is_multimem || (region.home >= 0 && u32(region.home) != access.launch().rank);
  if (leaves && !is_multimem) record_remote(access, access.offsets, 1);
  if (!leaves) {
    TraceEntry entry{access.pc, TraceEntry::Global};
    if (is_timed(access.launch())) describe(access, entry);
    append(access.warp, entry);
    write_ = 0;
  }
  if (leaves && access.writes()) mailboxes_.insert(region.buffer);
  if (!overflowed()) link(access, leaves);
}

void Tracer::describe(const Access& access, TraceEntry& entry) {
  u64 units[kLanes];
  const int rivals = access.in.op == Op::Atomic ? most_at_one_address(access) : 0;
  entry.detail = u8(take_policy(access) | rivals << 2);
  if (access.region.kind == RegionKind::Local) {
    entry.kind = TraceEntry::Local;
    entry.passes = u8(std::max(access.bytes / 4, 1u));
    entry.sectors = u8(std::max(std::popcount(access.lanes) * access.bytes / kSectorBytes, 1u));
  } else if (access.owner) {
    entry.kind = access.owner == &access.block() ? TraceEntry::Shared : TraceEntry::Peer;
    entry.passes = u8(sum_over_groups(access, access.in.op == Op::Load && access.bytes > 4,
                                      [&](Mask group) { return bank_passes(access.offsets, group, access.bytes); }));
    if (entry.kind == TraceEntry::Peer) entry.sectors = u8(distinct(access.offsets, access.lanes, kSectorShift, units));
  } else {
    entry.sectors = u8(distinct(access.offsets, access.lanes, kSectorShift, units));
    if (!std::is_sorted(units, units + entry.sectors)) std::sort(units, units + entry.sectors);
    entry.item = u32(first_span_ = trace_of(access.warp).spans.size());
    for (int i = 0; i < entry.sectors; ++i) {
      entry.passes += !i || units[i] / 4 != units[i - 1] / 4;
      add_line(access.warp, {u32(units[i] / 4), 1, 0, u16(access.region.buffer), u8(1 << units[i] % 4), false});
    }
    end_lines(access.warp);
    entry.passes = u8(std::max<int>(entry.passes, sum_over_groups(access, false, [](Mask) { return 1; })));
    access.block().traced_sectors += entry.sectors;
  }
  Counters& counters = trace_of(access.warp).counters[access.pc];
  ++counters.accesses;
  counters.bytes += u64(std::popcount(access.lanes)) * access.bytes;
  counters.passes += entry.passes;
  counters.sectors += entry.kind == TraceEntry::Global ? entry.sectors : 0;
}

// Ties the warp's last entry to the writes that it found, and to the polls that will find it.
void Tracer::link(const Access& access, bool leaves) {
  WarpTrace& mine = access.warp.trace.get();
  const Instr& in = access.in;
  const bool polls = in.strong() && in.nd;
  if (is_timed(access.launch()) && (polls || (mine.polls && !access.writes()))) {
    Try made{access.pc, mine.round(), mix(access.pc + (u64(access.region.buffer) << 32)), 0};
    made.entry = mine.entries.size() - 1;
    made.lanes = access.lanes;
    each_lane(access.lanes, [&](int lane) {
      const u64 place = mix(access.offsets[lane] * kLanes + lane);
      made.asked += place;
      made.places[lane] = u32(place) + access.region.buffer;
    });
    const Flow::Writes found = polls ? flow_.found_by(access, access.lanes) : Flow::Writes{};
    for (const u32 write : flow_.ids(found)) made.found += mix(write);
    if (found.count) mine.entries.back().amount = flow_.add_link({0, found});
    mine.tries.push_back(made);
    mine.polls += polls;
  }
  leaves_ = leaves;
  if (access.writes() && in.op != Op::Atomic) record_change(access, access.lanes);
}

void Tracer::record_change(const Access& access, Mask changed) {
  const Instr& in = access.in;
  if (!access.launch().traced || overflowed() || (!changed && in.nd)) return;
  end_polls(access.warp);
  if (!access.region.is_buffer() && !(access.owner && in.strong())) return;
  if (!write_) {  // a multimem access is one write to all the copies
    write_ = flow_.add_write(access, leaves_);
    if (is_timed(access.launch())) {
      u32& number = access.warp.trace.get().entries.back().amount;
      number = number ? number : flow_.add_link({});
      flow_.link(number).write = write_;
    }
  }
  flow_.mark(access, changed, write_);
  if (in.strong() && access.region.is_buffer() && !leaves_)
    access.warp.pause = std::max(access.warp.pause, in.nd ? Pause::ForClaim : Pause::ForPolls);
}

void Tracer::add_line(Warp& warp, const Span& line) {
  if (line_.count && line_.line == line.line && line_.buffer == line.buffer) {
    line_.sectors |= line.sectors;
    return;
  }
  const Span whole = std::exchange(line_, line);
  if (!whole.count) return;
  std::vector<Span>& spans = trace_of(warp).spans;
  if (spans.size() > first_span_) {
    Span& last = spans.back();
    const i64 step = i64(whole.line) - last.line;
    if (last.buffer == whole.buffer && last.sectors == whole.sectors && step == i32(step)) {
      if (last.count == 1) last.stride = i32(step);
      if (step == i64(last.stride) * last.count) return void(++last.count);
    }
  }
  if (++entries_ <= most_entries()) spans.push_back(whole);
}

void Tracer::end_lines(Warp& warp) {
  add_line(warp, {0, 0, 0, u16(line_.buffer + 1), 0, false});
  if (std::vector<Span>& spans = trace_of(warp).spans; spans.size() > first_span_) spans.back().last = true;
}

void Tracer::add_lines(Warp& warp, u32 buffer, u64 offset, u64 bytes) {
  const u64 first = offset >> kSectorShift, last = (offset + bytes - 1) >> kSectorShift;
  for (u64 line = first / 4; bytes && is_timed(*warp.block->launch) && line <= last / 4; ++line) {
    const u32 from = line == first / 4 ? first % 4 : 0, to = line == last / 4 ? last % 4 : 3;
    add_line(warp, {u32(line), 1, 0, u16(buffer), u8((2 << to) - (1 << from)), false});
  }
  warp.block->traced_sectors += bytes / kSectorBytes;
}

void Tracer::begin_copy(const Execution& exec) {
  if (!(copying_ = exec.launch().traced)) return;
  first_span_ = trace_of(exec.warp).spans.size();
  leaves_ = false;
  write_ = 0;
}

void Tracer::append_range(const Access& access, u64 offset, u64 bytes) {
  const Region& region = access.region;
  add_lines(access.warp, region.buffer, offset, bytes);
  Counters& counters = trace_of(access.warp).counters[access.pc];
  ++counters.accesses;
  counters.bytes += bytes;
  counters.sectors += ((offset + bytes - 1) >> kSectorShift) - (offset >> kSectorShift) + 1;
  leaves_ = region.home >= 0 && u32(region.home) != access.launch().rank;
  if (!leaves_ || !access.writes()) return;
  mailboxes_.insert(region.buffer);
  flow_.mark_range(access, offset, bytes, write_ = write_ ? write_ : flow_.add_write(access, true));
}

void Tracer::record_prefetch(const Execution& exec, u64 address, u64 bytes) {
  const u64 window = address >> kWindowShift;
  if (copying_ && window - 1 < kSharedWindow - 1)
    add_lines(exec.warp, u32(window - 1), address - (window << kWindowShift), bytes);
}

void Tracer::end_copy(const Execution& exec, TraceEntry::Way way, u64 bytes) {
  if (!std::exchange(copying_, false)) return;
  end_lines(exec.warp);
  const bool has_lines = trace_of(exec.warp).spans.size() > first_span_;
  const u32 spans = has_lines ? u32(first_span_) : ~0u;
  append_deed(exec.warp,
              {exec.pc, TraceEntry::Copy, leaves_ ? TraceEntry::ToRank : way, 0, take_policy(exec), spans, u32(bytes)});
  if (write_) append_deed(exec.warp, {exec.pc, TraceEntry::Remote, 0, 0, 0, 0, flow_.add_link({write_, {}})});
}

void Tracer::keep(Block& block) {
  if (!block.launch->traced) return;
  BlockTrace mine{block.id, block.cluster_rank, u32(block.cluster->blocks.size()), pace_of(block), {}};
  for (Warp& warp : block.warps) {
    end_polls(warp);
    if (is_timed(*block.launch)) mine.warps.emplace_back(std::move(warp.trace.get().entries)).shrink_to_fit();
  }
  traces_[block.launch->id]->blocks.push_back(std::move(mine));
}

}  // namespace ws
