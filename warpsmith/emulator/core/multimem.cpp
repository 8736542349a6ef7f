// multimem: an access to a multicast address is the same access to each rank's copy.
#include "floats.h"
#include "load_store.h"

namespace ws {

// Calls `visit` with the lanes at each multicast address, its region, and the start of its window.
template <class F>
void LoadStore::each_multicast(const Execution& exec, F&& visit) {
  const Instr& in = exec.in;
  for (int i = 0; i < 2; ++i) require_written(findings_, exec, in.s[i], Action::Address);
  const Lanes &low = exec.source(0), &high = exec.source(1);
  auto address = [&](int lane) { return (low[lane] | u64(high[lane]) << 32) + in.offset; };
  for (Mask rest = exec.lanes; rest;) {
    const u64 window = region_key(address(first_lane(rest))), base = window << kWindowShift;
    const Execution some = exec.only(rest & lanes_where([&](int lane) { return region_key(address(lane)) == window; }));
    rest &= ~some.lanes;
    const Region* found = memory_.multicast_in(window);
    if (!found) findings_.halt(Problem::NotMulticast, {some.site(Action::Multimem)});
    const Region& group = *found;
    each_lane(some.lanes, [&](int lane) {
      if (const u64 offset = address(lane) - base; offset > group.size || group.size - offset < in.bytes())
        findings_.halt(Problem::OutOfBounds, {some.site(bit(lane), Action::Multimem)}, group.at(offset));
    });
    if (exec.launch().traced) {
      u64 offsets[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = address(lane);
      tracer_.record_remote(some, offsets, in.op == Op::LoadReduce ? 1 : u32(group.members.size()));
    }
    visit(some, group, base);
  }
}

void LoadStore::write_copies(const Execution& exec, Write write) {
  each_multicast(exec, [&](const Execution& some, const Region& group, u64 base) {
    for (const u64 member : group.members) (this->*write)(some, i64(member - base + exec.in.offset));
  });
}

void LoadStore::load_reduce(const Execution& exec) {
  each_multicast(exec, [&](const Execution& some, const Region& group, u64 base) { reduce_copies(some, group, base); });
}

// With Flag::WideSum, pairs of halves are summed in FP32, and rounded once.
void LoadStore::reduce_copies(const Execution& exec, const Region& group, u64 base) {
  const Instr& in = exec.in;
  const AtomicForm& form = atomic_forms()[in.form];
  const bool wide = in.has(Flag::WideSum), bf16 = form.type == AtomicType::Bf16x2;
  auto half = [&](u64 bits) { return bf16 ? Bf16{u16(bits)}.value() : F16{u16(bits)}.value(); };
  auto rounded = [&](float value) -> u32 { return bf16 ? Bf16::from(value).bits : F16::from(value).bits; };
  u64 totals[kLanes][8] = {};
  float sums[kLanes][8][2] = {};
  Taint taint{{}, exec.pc};
  if (in.strong()) exec.warp.poll = exec.pc;
  for (const u64& member : group.members) {
    const Request request{Action::Read, Space::Global, in.bytes(), i64(member - base + in.offset)};
    memory_.resolve(exec, request, [&](const Access& access) {
      const Region& region = access.region;
      memory_.check_reads(access);
      each_lane(access.lanes, [&](int lane) {
        if (!region.unwritten.empty() && any_set(&region.unwritten[access.offsets[lane]], in.bytes()))
          for (Mask& byte : taint.bytes) byte |= bit(lane);
        for (int i = 0; i < in.count; ++i) {
          u64 value = 0;
          std::memcpy(&value, region.data + access.offsets[lane] + i * in.width, in.width);
          totals[lane][i] = &member == group.members.data() ? value : form.apply(totals[lane][i], value, 0);
          if (!wide) continue;
          auto& [low, high] = sums[lane][i];
          totals[lane][i] = rounded(low += half(value)) | rounded(high += half(value >> 16)) << 16;
        }
      });
    });
  }
  const int words = in.width / 4;
  for (int i = 0; i < in.nd; ++i) {
    Lanes value;
    for (int lane = 0; lane < kLanes; ++lane) value[lane] = u32(totals[lane][i / words] >> 32 * (i % words));
    exec.warp.write(in.d[i], exec.lanes, value, taint);
  }
}

}  // namespace ws
