// How an address names a region, and a place in it.
#pragma once

#include "program.h"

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
inline u32 in_peer(u32 address, u32 rank) { return u32(address & kPeerMask) | rank << kPeerShift; }

}  // namespace ws
