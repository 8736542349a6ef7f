#include "async_copies.h"

#include "forms.h"

namespace ws {

void AsyncCopies::copy(const Execution& exec) {
  const Instr& in = exec.in;
  require_written(findings_, exec, in.s[4], Action::CopySize);
  const Lanes& sizes = exec.source(4);
  u8 staged[kLanes][32] = {}, unwritten[kLanes][32] = {};
  for (Mask rest = exec.lanes; rest;) {
    const u32 size = sizes[first_lane(rest)];
    const Execution some = exec.only(rest & lanes_where([&](int lane) { return sizes[lane] == size; }));
    rest &= ~some.lanes;
    if (size > in.bytes()) findings_.halt(Problem::CopySize, {some.site(Action::Copy)});
    if (size == 0) continue;
    const Request request{Action::Read, Space::Global, size, 0, 2, {Agent::Copy}};
    memory_.resolve(some, request, [&](const Access& access) {
      const Region& region = access.region;
      memory_.check_reads(access);
      each_lane(access.lanes, [&](int lane) {
        copy_bytes(staged[lane], region.data + access.offsets[lane], size);
        if (!region.unwritten.empty()) std::memcpy(unwritten[lane], &region.unwritten[access.offsets[lane]], size);
      });
    });
  }
  const Request request{Action::Write, Space::Shared, in.bytes(), in.offset, 0, {Agent::Copy}};
  memory_.resolve(exec, request, [&](const Access& access) {
    Mask same = 0;
    each_lane(access.lanes, [&](int lane) {
      u8* to = access.region.data + access.offsets[lane];
      if (!(access.pattern->leaders >> lane & 1)) same |= Mask(!std::memcmp(to, staged[lane], in.bytes())) << lane;
      copy_bytes(to, staged[lane], in.bytes());
      copy_bytes(&access.region.unwritten[access.offsets[lane]], unwritten[lane], in.bytes());
    });
    memory_.check_writes(access, same);
  });
  memory_.note_change();
}

void AsyncCopies::store(const Execution& exec) {
  const Instr& in = exec.in;
  for (int i = 0; i < 2; ++i) require_written(findings_, exec, in.s[i], Action::Address);
  each_value(exec.source(1), exec.lanes, [&](u32 barrier, Mask lanes) {
    const Execution some = exec.only(lanes);
    const Signal signal = mbarriers_.find_to_signal(some, barrier);
    const Request request{Action::Write, Space::SharedCluster, in.bytes(), 0, 0, signal.stamp(false)};
    if (in.has(Flag::Reduces)) each_lane(lanes, [&](int lane) { reduce(exec.only(bit(lane)), signal); });
    else
      memory_.resolve(some, request, [&](const Access& access) {
        if (access.owner != &signal.owner) findings_.halt(Problem::MbarrierElsewhere, {access.site(Action::Write)});
        load_store_.write(access);
      });
    mbarriers_.complete_bytes(some, signal, std::popcount(lanes) * in.bytes(), TraceEntry::Nothing);
  });
  memory_.note_change();
}

// One lane's red.async.
void AsyncCopies::reduce(const Execution& exec, const Signal& signal) {
  const Instr& in = exec.in;
  const int lane = first_lane(exec.lanes);
  const Place place =
      memory_.locate(exec, Space::SharedCluster, exec.source(0)[lane], in.bytes(), in.bytes(), Action::Write);
  if (place.owner != &signal.owner) findings_.halt(Problem::MbarrierElsewhere, {exec.site(Action::Write)});
  Sweep(memory_, exec, place, Action::Write, signal.stamp(false)).touch(place.offset, in.bytes());
  u8 bytes[32], *flags = &place.region->unwritten[place.offset];
  const bool spoiled = any_set(flags, in.bytes());
  for (u32 i = 0; i < in.bytes(); ++i) {
    bytes[i] = u8(exec.source(2 + i / 4)[lane] >> i % 4 * 8);
    flags[i] = spoiled || exec.warp.taint(in.s[2 + i / 4]).bytes[i % 4] >> lane & 1;
  }
  atomic_forms()[in.form].reduce(place.data(), bytes, in.bytes());
}

void AsyncCopies::zero_fill(const Execution& exec) {
  const u32 bytes = scalar(findings_, exec, 1);
  const Place place = memory_.locate(exec, Space::Shared, scalar(findings_, exec, 0), bytes, 8, Action::Write);
  if (bytes % 8) findings_.halt(Problem::Misaligned, {exec.site(Action::Write)}, {RegionKind::Shared, bytes});
  Sweep(memory_, exec, place, Action::Write).touch(place.offset, bytes);
  std::fill_n(place.data(), bytes, 0);
  std::fill_n(place.region->unwritten.data() + place.offset, bytes, 0);
  memory_.note_change();
}

}  // namespace ws
