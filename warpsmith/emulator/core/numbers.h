// The element types of tensor cores: FP8, FP6, FP4 and E8M0 beside the 16-bit ones.
#pragma once

#include "floats.h"

namespace ws {

// A format with no infinity that saturates at code kMax. Any code above that is a NaN.
template <int E, int M, u32 Max>
struct Narrow {
  static constexpr int kBits = 1 + E + M, kBias = (1 << (E - 1)) - 1;
  static constexpr u32 kSign = 1u << (E + M), kMax = Max;

  static float value(u32 code) {
    const u32 magnitude = code & (kSign - 1), exponent = magnitude >> M, fraction = magnitude % (1 << M);
    float result = std::ldexp(float(fraction + (exponent ? 1 << M : 0)), std::max<int>(exponent, 1) - kBias - M);
    if (magnitude > kMax) result = E == 5 && !fraction ? INFINITY : NAN;  // E5M2 alone has one
    return code & kSign ? -result : result;
  }

  // To nearest even, as .satfinite.
  static u32 from(float x) {
    if (x != x) return kSign - 1;
    const float magnitude = std::min(std::fabs(x), value(kMax));
    const int exponent = magnitude ? std::max(std::ilogb(magnitude), 1 - kBias) : 1 - kBias;
    const u32 steps = u32(std::nearbyint(std::ldexp(magnitude, M - exponent)));
    return (std::signbit(x) ? kSign : 0) | ((u32(exponent + kBias - 1) << M) + steps);
  }
};

using E4m3 = Narrow<4, 3, 0x7E>;
using E5m2 = Narrow<5, 2, 0x7B>;
using E2m3 = Narrow<2, 3, 0x1F>;
using E3m2 = Narrow<3, 2, 0x1F>;
using E2m1 = Narrow<2, 1, 0x7>;

inline float e8m0_value(u8 code) {
  return code == 0xFF ? NAN : std::bit_cast<float>(code ? u32(code) << 23 : 0x400000);
}

constexpr int bits_of(Number type) {
  constexpr int bits[] = {16, 16, 32, 8, 8, 6, 6, 4, 8, 8};
  return bits[int(type)];
}

// The value of each code of a type of 8 bits or fewer.
inline const float* value_table(Number type) {
  static const auto tables = [] {
    std::array<std::array<float, 256>, 7> all;
    for (u32 code = 0; code < 256; ++code) {
      int index = 0;
      for (auto value : {E4m3::value, E5m2::value, E2m3::value, E3m2::value, E2m1::value})
        all[index++][code] = value(code);
      all[index][code] = i8(code);
      all[index + 1][code] = u8(code);
    }
    return all;
  }();
  return tables[int(type) - int(Number::E4m3)].data();
}

inline const auto kFp4Pairs = [] {
  std::array<std::array<float, 2>, 256> pairs;
  for (u32 byte = 0; byte < 256; ++byte) pairs[byte] = {E2m1::value(byte & 15), E2m1::value(byte >> 4)};
  return pairs;
}();

// `count` densely packed elements. Six-bit ones must be followed by padding, as they always are.
inline void decode(Number type, const u8* bytes, int count, float* values) {
  auto word = [&]<class T>(T, int index) {
    T raw;
    std::memcpy(&raw, bytes + index * sizeof(T), sizeof(T));
    return raw;
  };
  if (type == Number::Bf16)
    for (int i = 0; i < count; ++i) values[i] = Bf16{word(u16{}, i)}.value();
  else if (type == Number::F16)
    for (int i = 0; i < count; ++i) values[i] = F16{word(u16{}, i)}.value();
  else if (type == Number::Tf32)
    for (int i = 0; i < count; ++i) values[i] = std::bit_cast<float>(word(u32{}, i) & ~0x1FFFu);
  else if (type == Number::E2m1)
    for (int i = 0; i < count / 2; ++i) std::memcpy(values + 2 * i, &kFp4Pairs[bytes[i]], 2 * sizeof(float));
  else if (const float* table = value_table(type); bits_of(type) == 8)
    for (int i = 0; i < count; ++i) values[i] = table[bytes[i]];
  else
    for (int i = 0; i < count; ++i) values[i] = table[(bytes[6 * i / 8] | bytes[6 * i / 8 + 1] << 8) >> 6 * i % 8 & 63];
}

// Tensor cores cut their sums off, and do not round them. The GPU has one NaN.
inline u32 accumulate(float accumulator, float products) {
  const float nearest = accumulator + products, part = nearest - accumulator;
  const float error = (accumulator - (nearest - part)) + (products - part);  // exact, or a NaN after an overflow
  const bool rounded_away = ((error < 0) & (nearest > 0)) | ((error > 0) & (nearest < 0));
  return nearest != nearest ? 0x7FFFFFFF : std::bit_cast<u32>(nearest) - rounded_away;
}

// Adds to `count` accumulators, one a word, after scaling the floating-point ones by `kept`. With 0 it replaces them.
// The products of one instruction's integers are exact in a float.
inline void accumulate(Sum type, u32* words, const float* products, int count, float kept) {
  if (!kept) std::fill_n(words, count, 0);
  if (type == Sum::F32)
    for (int i = 0; i < count; ++i) words[i] = accumulate(std::bit_cast<float>(words[i]) * kept, products[i]);
  else if (type == Sum::F16)
    for (int i = 0; i < count; ++i)
      words[i] = F16::from(double(low_half<F16>(words[i]).value()) * kept + products[i]).bits;
  else
    for (int i = 0; i < count; ++i) {
      const i64 sum = i64(i32(words[i])) + (std::fabs(products[i]) < 0x1p31f ? i32(products[i]) : 0);
      words[i] = u32(type == Sum::S32 ? sum : std::clamp<i64>(sum, INT32_MIN, INT32_MAX));
    }
}

}  // namespace ws
