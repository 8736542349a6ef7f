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
    const Request request{Action::Read, Space::Global, size, 0, 2, Agent::Copy};
    memory_.resolve(some, request, [&](const Access& access) {
      const Region& region = access.region;
      memory_.check_reads(access);
      each_lane(access.lanes, [&](int lane) {
        std::memcpy(staged[lane], region.data + access.offsets[lane], size);
        if (!region.unwritten.empty()) std::memcpy(unwritten[lane], &region.unwritten[access.offsets[lane]], size);
      });
    });
  }
  const Request request{Action::Write, Space::Shared, in.bytes(), in.offset, 0, Agent::Copy};
  memory_.resolve(exec, request, [&](const Access& access) {
    each_lane(access.lanes, [&](int lane) {
      memory_.check_write(access, lane);
      std::memcpy(access.region.data + access.offsets[lane], staged[lane], in.bytes());
      std::memcpy(&access.region.unwritten[access.offsets[lane]], unwritten[lane], in.bytes());
    });
  });
  memory_.note_change();
}

void AsyncCopies::store(const Execution& exec) {
  const Instr& in = exec.in;
  Warp& warp = exec.warp;
  for (int i = 0; i < 2; ++i) require_written(findings_, exec, in.s[i], Action::Address);
  const Lanes &addresses = exec.source(0), &barriers = exec.source(1);
  for (Mask rest = exec.lanes; rest;) {
    const u32 barrier = barriers[first_lane(rest)];
    const Execution some = exec.only(rest & lanes_where([&](int lane) { return barriers[lane] == barrier; }));
    rest &= ~some.lanes;
    const Signal signal = mbarriers_.find_to_signal(some, barrier);
    each_lane(some.lanes, [&](int lane) {
      const Execution one = exec.only(bit(lane));
      const Place place =
          memory_.locate(one, Space::SharedCluster, addresses[lane], in.bytes(), in.bytes(), Action::Write);
      if (place.owner != &signal.owner) findings_.halt(Problem::MbarrierElsewhere, {one.site(Action::Write)});
      Sweep(memory_, one, place, Action::Write, signal.stamp(false)).touch(place.offset, in.bytes());
      u8 bytes[32], *flags = &place.region->unwritten[place.offset];
      const bool spoiled = in.has(Flag::Reduces) && any_set(flags, in.bytes());
      for (u32 i = 0; i < in.bytes(); ++i) {
        const Slot slot = in.s[2 + i / 4];
        bytes[i] = u8(warp.read(slot)[lane] >> i % 4 * 8);
        flags[i] = spoiled || (slot >= 0 && warp.taints[slot].bytes[i % 4] >> lane & 1);
      }
      if (in.has(Flag::Reduces)) atomic_forms()[in.form].reduce(place.data(), bytes, in.bytes());
      else std::memcpy(place.data(), bytes, in.bytes());
    });
    mbarriers_.complete_bytes(some, signal, std::popcount(some.lanes) * in.bytes(), TraceEntry::PeerTrip);
  }
  memory_.note_change();
}

}  // namespace ws
