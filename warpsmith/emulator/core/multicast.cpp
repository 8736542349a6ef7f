// multimem: an access to a multicast address is the same access to each rank's copy.
#include "resolve.h"

namespace ws {

void Machine::multimem(const Step& step) {
  const Instr& in = step.in;
  for (int i = 0; i < 2; ++i) require_defined(step, in.s[i], "address");
  const Lanes &low = read(step.warp, in.s[0]), &high = read(step.warp, in.s[1]);
  auto address = [&](int lane) { return (low[lane] | u64(high[lane]) << 32) + in.offset; };
  for (Mask rest = step.lanes; rest;) {
    const u64 window = region_key(address(first_lane(rest))), base = window << kWindowShift;
    const Step some{step.warp, in, step.pc, rest & lanes_where([&](int lane) { return region_key(address(lane)) == window; })};
    rest &= ~some.lanes;
    if (window - 1 >= buffers_.size() || buffers_[window - 1].members.empty()) halt("not_multicast", {site(some, some.lanes, "multimem")});
    const Region& group = buffers_[window - 1];
    each_lane(some.lanes, [&](int lane) {
      if (const u64 offset = address(lane) - base; offset > group.size || group.size - offset < in.bytes())
        halt("out_of_bounds", {site(some, bit(lane), "multimem")}, group.id, i64(offset));
    });
    if (step.launch().traced) {
      u64 offsets[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = address(lane);
      trace_remote(some, offsets, in.op == Op::LoadReduce ? 1 : u32(group.members.size()));
    }
    if (in.op == Op::LoadReduce) load_reduce(some, group, i64(base));
    else
      for (const u64 member : group.members) {
        const i64 displacement = i64(member - base + in.offset);
        in.op == Op::Store ? store(some, displacement) : atomic(some, displacement);
      }
  }
}

// With kWideSum, pairs of halves are summed in FP32, and rounded once.
void Machine::load_reduce(const Step& step, const Region& group, i64 base) {
  const Instr& in = step.in;
  const AtomicForm& form = atomic_forms()[in.form];
  const bool wide = in.has(kWideSum), bf16 = form.name.ends_with("bf16x2");
  auto half = [&](u64 bits) { return bf16 ? Bf16{u16(bits)}.value() : F16{u16(bits)}.value(); };
  auto rounded = [&](float value) -> u32 { return bf16 ? Bf16::from(value).bits : F16::from(value).bits; };
  u64 totals[kLanes][8] = {};
  float sums[kLanes][8][2] = {};
  Taint taint{{}, step.pc};
  if (in.scope != Scope::Weak) step.warp.poll = step.pc;
  for (const u64& member : group.members)
    resolve(step, Space::Global, 0, i64(member - base + in.offset), in.bytes(), false, [&](const Access& access) {
      const Region& region = access.region;
      if (!region.pages.empty()) check_reads(access);
      each_lane(access.lanes, [&](int lane) {
        if (!region.unwritten.empty() && any_set(&region.unwritten[access.offsets[lane]], in.bytes()))
          for (Mask& byte : taint.bytes) byte |= bit(lane);
        for (int i = 0; i < in.count; ++i) {
          u64 value = 0;
          std::memcpy(&value, region.data + access.offsets[lane] + i * in.width, in.width);
          totals[lane][i] = &member == group.members.data() ? value : form.apply(totals[lane][i], value, 0);
          if (wide) totals[lane][i] = rounded(sums[lane][i][0] += half(value)) | rounded(sums[lane][i][1] += half(value >> 16)) << 16;
        }
      });
    });
  const int words = in.width / 4;
  for (int i = 0; i < in.nd; ++i) {
    Lanes value;
    for (int lane = 0; lane < kLanes; ++lane) value[lane] = u32(totals[lane][i / words] >> 32 * (i % words));
    write(step.warp, in.d[i], step.lanes, value);
    set_taint(step.warp, in.d[i], step.lanes, taint);
  }
}

}  // namespace ws
