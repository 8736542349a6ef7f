// From the addresses in a warp's registers to offsets in regions, with their bounds and alignment checked.
#pragma once

#include "machine.h"

namespace ws {

constexpr u64 kPeerMask = (1u << kPeerShift) - 1;

inline u64 generic_address(Space space, u64 address) {
  switch (space) {
    case Space::Shared:
    case Space::SharedCluster: return kSharedWindow << kWindowShift | u32(address);
    case Space::Local: return kLocalWindow << kWindowShift | u32(address);
    case Space::Param: return kParamWindow << kWindowShift | u32(address);
    case Space::Const: return kConstWindow << kWindowShift | u32(address);
    default: return address;
  }
}

// Equal for addresses in the same region. Shared memory has a region a peer.
inline u64 region_key(u64 address) {
  constexpr u64 kBias = u64{1} << (kWindowShift - 1);  // keeps an address just below a buffer in its window
  const u64 window = (address + kBias) >> kWindowShift;
  return window == kSharedWindow ? window | u64(u32(address) >> kPeerShift) << 32 : window;
}

inline u64 region_base(u64 address, bool shared) {
  return shared ? (address & ~kPeerMask) + kSharedBase : u64(u32(region_key(address))) << kWindowShift;
}

// The same place in the shared memory of another block of the cluster.
inline u32 in_peer(u32 address, u32 rank) { return u32(address & kPeerMask) | (rank + 1) << kPeerShift; }

// Calls `visit` with the lanes in each region, once their addresses are known to be good.
template <class F>
void Machine::resolve(const Step& step, Space space, int operand, i64 displacement, u32 bytes, bool writes, F&& visit) {
  const char* action = writes ? "write" : "read";
  require_defined(step, step.in.s[operand], "address");
  require_defined(step, step.in.s[operand + 1], "address");
  const Lanes &low = read(step.warp, step.in.s[operand]), &high = read(step.warp, step.in.s[operand + 1]);
  u64 addresses[kLanes], offsets[kLanes];
  for (int lane = 0; lane < kLanes; ++lane)
    addresses[lane] = generic_address(space, (low[lane] | u64(high[lane]) << 32) + displacement);

  for (Mask rest = step.lanes; rest;) {
    const u64 first = addresses[first_lane(rest)], key = region_key(first);
    Block* owner = nullptr;
    Region* region = &find_region({step.warp, step.in, step.pc, rest}, space, first, owner, action);
    const u64 lead = region->lead, base = region_base(first, owner) + lead;
    const u64 last = region->size - bytes, low_bits = step.in.bytes() - 1, size = region->size;
    u64 suspect = last;  // the top bit marks an offset below 0 or beyond `last`
    u64 all_bits = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      offsets[lane] = addresses[lane] - base;
      suspect |= (last - offsets[lane]) | offsets[lane];
      all_bits |= offsets[lane] + lead;
    }
    Mask lanes = rest;
    if (suspect >> 63 || all_bits & low_bits) {  // but perhaps only in lanes that are idle, or elsewhere
      each_lane(rest, [&](int lane) {
        if (region_key(addresses[lane]) != key) lanes &= ~bit(lane);
        else if (offsets[lane] > size || size - offsets[lane] < bytes)
          halt("out_of_bounds", {site(step, bit(lane), action)}, region->id, i64(offsets[lane]));
        else if ((offsets[lane] + lead) & low_bits) halt("misaligned", {site(step, bit(lane), action)}, region->id, i64(offsets[lane]));
      });
    }
    if (region->id == Region::kLocal)
      for (int lane = 0; lane < kLanes; ++lane) offsets[lane] += lane * size;

    const Agent agent = step.in.op == Op::CopyAsync ? Agent::Copy : step.in.op == Op::LoadMatrix ? Agent::Together : Agent::Thread;
    const Access access{{step.warp, step.in, step.pc, lanes}, *region, owner, offsets, bytes, {agent}};
    check_access(access, writes);
    if (options_.trace) trace_access(access, writes);
    visit(access);
    rest &= ~lanes;
  }
}

}  // namespace ws
