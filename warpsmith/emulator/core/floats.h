// Binary floating-point formats, and correct rounding into them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "forms.h"

namespace ws {

// The bits of `value` in a format with E exponent and M mantissa bits. NaN is all ones but the sign.
template <int E, int M>
u32 encode(double value, Round mode) {
  constexpr int bias = (1 << (E - 1)) - 1;
  constexpr u32 infinity = ((1u << E) - 1) << M;
  if (std::isnan(value)) return (1u << (E + M)) - 1;
  const u64 raw = std::bit_cast<u64>(value);
  const bool negative = raw >> 63;
  const u32 sign = u32(negative) << (E + M);
  if (std::isinf(value)) return sign | infinity;
  if (value == 0) return sign;

  const int exponent = int(raw >> 52 & 0x7FF) - 1023, kept_exponent = std::max(exponent, 1 - bias);
  const u64 significand = (raw & ((1ull << 52) - 1)) | 1ull << 52;
  const int dropped = std::min(52 - M + kept_exponent - exponent, 60);
  const u64 kept = significand >> dropped, rest = significand & ((1ull << dropped) - 1), half = 1ull << (dropped - 1);
  const bool away = mode == (negative ? Round::Down : Round::Up);
  const bool up = mode == Round::Nearest ? rest > half || (rest == half && (kept & 1)) : away && rest;
  // The hidden bit of `kept` adds one to the exponent field, and so does a carry out of the mantissa.
  const u64 magnitude = (u64(kept_exponent + bias - 1) << M) + kept + up;
  if (magnitude >= infinity) return sign | (mode == Round::Nearest || away ? infinity : infinity - 1);
  return sign | u32(magnitude);
}

struct F16 {
  u16 bits;
  static constexpr u16 kMax = 0x7BFF;
  static F16 from(double value, Round mode = Round::Nearest) { return {u16(encode<5, 10>(value, mode))}; }
  // The same as from(value), in a form that vectorizes. Adding one half leaves a subnormal's bits at the bottom.
  static F16 nearest(float value) {
    const u32 raw = std::bit_cast<u32>(value), magnitude = raw & 0x7FFFFFFF;
    const u32 normal = std::min((magnitude - (112 << 23) + 0xFFF + (raw >> 13 & 1)) >> 13, 0x7C00u);
    const u32 subnormal = std::bit_cast<u32>(std::bit_cast<float>(magnitude) + 0.5f) - std::bit_cast<u32>(0.5f);
    return {u16(value != value ? 0x7FFF : (raw >> 16 & 0x8000) | (magnitude < (113 << 23) ? subnormal : normal))};
  }
  float value() const {
    const u32 magnitude = bits & 0x7FFF, sign = u32(bits & 0x8000) << 16;
    const u32 finite = std::bit_cast<u32>(std::bit_cast<float>(magnitude << 13) * 0x1p112f);
    return std::bit_cast<float>(sign | (magnitude >= 0x7C00 ? 0x7F800000 | magnitude << 13 : finite));
  }
};

struct Bf16 {
  u16 bits;
  static constexpr u16 kMax = 0x7F7F;
  static Bf16 from(double value, Round mode = Round::Nearest) { return {u16(encode<8, 7>(value, mode))}; }
  // The same as from(value), in a form that vectorizes.
  static Bf16 nearest(float value) {
    const u32 raw = std::bit_cast<u32>(value);
    return {u16(value != value ? 0x7FFF : (raw + 0x7FFF + (raw >> 16 & 1)) >> 16)};
  }
  float value() const { return std::bit_cast<float>(u32(bits) << 16); }
};

template <class H>
H low_half(u32 pair) {
  return {u16(pair)};
}
template <class H>
H high_half(u32 pair) {
  return {u16(pair >> 16)};
}
template <class H>
u32 pair_of(H low, H high) {
  return low.bits | u32(high.bits) << 16;
}

inline float to_f32(double value, Round mode) { return std::bit_cast<float>(encode<8, 23>(value, mode)); }

// a + b, with the last bit set if the sum is inexact, so that one more rounding is a correct one.
inline double sticky_sum(double a, double b, Round mode = Round::Nearest) {
  const double sum = a + b;
  if (sum == 0 && mode == Round::Down) return -(-a - b);
  if (!std::isfinite(sum)) return sum;
  const double b_part = sum - a, error = (a - (sum - b_part)) + (b - b_part);
  if (error == 0 || (std::bit_cast<u64>(sum) & 1)) return sum;
  return std::nextafter(sum, error > 0 ? INFINITY : -INFINITY);
}

inline double round_to_integer(double value, Round mode) {
  switch (mode) {
    case Round::Zero: return std::trunc(value);
    case Round::Down: return std::floor(value);
    case Round::Up: return std::ceil(value);
    default: return std::nearbyint(value);
  }
}

constexpr u32 flush_subnormal(u32 f32_bits) { return f32_bits & 0x7F800000 ? f32_bits : f32_bits & 0x80000000; }

template <class T, class... Rest>
T first_nan(T first, Rest... rest) {
  if constexpr (sizeof...(Rest) == 0) return first != first ? first : -std::numeric_limits<T>::quiet_NaN();
  else return first != first ? first : first_nan(rest...);
}

// x86-64 and Arm disagree on the sign of a new NaN, and on which of two goes on. So that no result depends on the
// host, a NaN is the first NaN among the operands, made quiet, or else the negative quiet one.
template <class T, class... Operands>
T with_fixed_nan(T result, Operands... operands) {
  using Bits = std::conditional_t<sizeof(T) == 8, u64, u32>;
  constexpr Bits kQuiet = Bits{1} << (std::numeric_limits<T>::digits - 2);
  return result == result ? result : std::bit_cast<T>(std::bit_cast<Bits>(first_nan(operands...)) | kQuiet);
}

// PTX's min and max: a NaN loses, and -0 is below +0.
template <class T>
T minimum(T a, T b) {
  return (a == a) & ((b != b) | (a < b) | ((a == b) & (std::copysign(T(1), a) < 0))) ? a : b;
}
template <class T>
T maximum(T a, T b) {
  return (a == a) & ((b != b) | (a > b) | ((a == b) & (std::copysign(T(1), a) > 0))) ? a : b;
}

}  // namespace ws
