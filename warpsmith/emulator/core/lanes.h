// Integers, and the 32 lanes of a warp.
#pragma once

#include <bit>
#include <cstdint>

namespace ws {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;

using Mask = u32;  // one bit a lane
constexpr int kLanes = 32;
constexpr Mask kAllLanes = ~Mask{0};

// One 32-bit word in each lane. A 64-bit register is two of these; a predicate holds 0 or 1.
struct alignas(32) Lanes {
  u32 v[kLanes];
  u32& operator[](int lane) { return v[lane]; }
  u32 operator[](int lane) const { return v[lane]; }
};

constexpr Mask bit(int lane) { return Mask{1} << lane; }
constexpr int first_lane(Mask mask) { return std::countr_zero(mask); }

template <class F>
inline void each_lane(Mask mask, F&& visit) {
  for (; mask; mask &= mask - 1) visit(first_lane(mask));
}

// A table, because compilers vectorize a loop over it and not one that shifts by the lane.
inline constexpr Lanes kLaneBits = [] {
  Lanes bits{};
  for (int lane = 0; lane < kLanes; ++lane) bits.v[lane] = bit(lane);
  return bits;
}();

template <class F>
inline Mask lanes_where(F&& test) {
  Mask mask = 0;
#pragma GCC unroll 1
  for (int lane = 0; lane < kLanes; ++lane) mask |= kLaneBits[lane] & -Mask(bool(test(lane)));
  return mask;
}

// Calls `visit` with each value that `lanes` hold, and those of them that hold it.
template <class F>
inline void each_value(const Lanes& values, Mask lanes, F&& visit) {
  while (lanes) {
    const u32 value = values[first_lane(lanes)];
    const Mask some = lanes & lanes_where([&](int lane) { return values[lane] == value; });
    lanes &= ~some;
    visit(value, some);
  }
}

constexpr u64 mix(u64 x) {
  x = (x ^ (x >> 31)) * 0x9E3779B97F4A7C15ull;
  x = (x ^ (x >> 29)) * 0xBF58476D1CE4E5B9ull;
  return x ^ (x >> 32);
}

}  // namespace ws
