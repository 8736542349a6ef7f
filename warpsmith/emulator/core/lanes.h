// Integers, and the 32 lanes of a warp.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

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

// Eight words, which is what the host works on at once.
using Words = u32 __attribute__((vector_size(32), may_alias));

using UnalignedWords = u32 __attribute__((vector_size(32), may_alias, aligned(1)));

inline Words words_at(const void* from) { return *static_cast<const UnalignedWords*>(from); }
inline void put_words(void* to, Words words) { *static_cast<UnalignedWords*>(to) = words; }

using Quad = u32 __attribute__((vector_size(16)));

inline Words two_quads(const void* low, const void* high) {
  Quad a, b;
  std::memcpy(&a, low, sizeof(Quad));
  std::memcpy(&b, high, sizeof(Quad));
  return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
}

// In each half, turns four lanes' rows of four words into four words' rows of four lanes, or back.
inline void transpose_quads(Words (&rows)[4]) {
  const Words a = __builtin_shufflevector(rows[0], rows[1], 0, 8, 1, 9, 4, 12, 5, 13);
  const Words b = __builtin_shufflevector(rows[0], rows[1], 2, 10, 3, 11, 6, 14, 7, 15);
  const Words c = __builtin_shufflevector(rows[2], rows[3], 0, 8, 1, 9, 4, 12, 5, 13);
  const Words d = __builtin_shufflevector(rows[2], rows[3], 2, 10, 3, 11, 6, 14, 7, 15);
  rows[0] = __builtin_shufflevector(a, c, 0, 1, 8, 9, 4, 5, 12, 13);
  rows[1] = __builtin_shufflevector(a, c, 2, 3, 10, 11, 6, 7, 14, 15);
  rows[2] = __builtin_shufflevector(b, d, 0, 1, 8, 9, 4, 5, 12, 13);
  rows[3] = __builtin_shufflevector(b, d, 2, 3, 10, 11, 6, 7, 14, 15);
}

inline bool any(Words words) {
  using Halves = long long __attribute__((vector_size(32)));
  const Halves wide = Halves(words);
#ifdef __AVX__
  return !__builtin_ia32_ptestz256(wide, wide);
#else
  return wide[0] | wide[1] | wide[2] | wide[3];
#endif
}

// One 32-bit word in each lane. A 64-bit register is two of these; a predicate holds 0 or 1.
struct alignas(32) Lanes {
  u32 v[kLanes];
  u32& operator[](int lane) { return v[lane]; }
  u32 operator[](int lane) const { return v[lane]; }
  // From a lane that is a multiple of 8.
  Words eight(int first) const { return *reinterpret_cast<const Words*>(v + first); }
  void set(int first, Words words) { *reinterpret_cast<Words*>(v + first) = words; }
};

// An assignment would move half as much at a time, and the next instruction's loads would wait for each half.
inline void copy(const Lanes& from, Lanes& to) {
#pragma GCC unroll 4
  for (int lane = 0; lane < kLanes; lane += 8) to.set(lane, from.eight(lane));
}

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

// One step of a hash of many words. It is cheaper than `mix`, which must end the hash.
constexpr u64 absorbed(u64 hash, u64 word) { return std::rotl((hash ^ word) * 0x9E3779B97F4A7C15ull, 29); }

}  // namespace ws
