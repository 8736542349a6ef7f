// cvt, between integers, f16, bf16, tf32, f32 and f64.
#include <limits>

#include "alu.h"

namespace ws {
namespace {

template <class T>
double widen(T x) {
  if constexpr (std::is_integral_v<T> && sizeof(T) == 8) return sticky_sum(double(x >> 32) * 0x1p32, double(u32(x)));
  else if constexpr (std::is_arithmetic_v<T>) return x;
  else return x.value();
}

template <class T>
T narrow(double value, Round mode) {
  if constexpr (std::is_same_v<T, double>) return value;
  else if constexpr (std::is_same_v<T, float>) return mode == Round::Nearest ? float(value) : to_f32(value, mode);
  else return T::from(value, mode);
}

template <class T>
T saturate(double value) {
  using Limits = std::numeric_limits<T>;
  return value >= double(Limits::max()) ? Limits::max() : value <= double(Limits::min()) ? Limits::min() : T(value);
}

template <class To, class From>
void add_conversion(FormTable& t) {
  const std::string types = suffix<To>() + suffix<From>();
  if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) {
    t.routed("cvt" + types, [](From a) { return To(a); });
    t.add("cvt.sat" + types, [](From a) {
      using Limits = std::numeric_limits<To>;
      return To(std::clamp<__int128>(a, Limits::min(), Limits::max()));
    });
  } else if constexpr (std::is_integral_v<To>) {
    t.rounded_to_integer(types, [](Context x, From a) {
      constexpr bool wide = sizeof(To) == 8 || std::is_same_v<From, double>;
      if (std::isnan(widen(a))) return wide ? To(u64{1} << (8 * sizeof(To) - 1)) : To(0);
      return saturate<To>(round_to_integer(widen(a), x.mode));
    });
  } else if constexpr (std::is_same_v<To, From>) {
    t.add("cvt" + types, [](From a) { return a; });
    t.rounded_to_integer(types,
                         [](Context x, From a) { return narrow<To>(round_to_integer(widen(a), x.mode), x.mode); });
  } else if constexpr (std::is_same_v<To, float> && std::is_class_v<From>) {
    t.add("cvt" + types, [](From a) { return a.value(); });
  } else if constexpr (std::is_same_v<To, double>) {
    if constexpr (std::is_integral_v<From>) t.add("cvt.rn" + types, [](From a) { return double(a); });
    else t.add("cvt" + types, [](From a) { return widen(a); });
  } else if constexpr (!(std::is_class_v<To> && std::is_same_v<From, float>)) {  // those are in add_halving
    t.rounded("cvt", types, [](Context x, From a) { return narrow<To>(widen(a), x.mode); });
  }
}

template <class... T>
void add_conversions(FormTable& t) {
  auto add_to = [&]<class To>() { (add_conversion<To, T>(t), ...); };
  (add_to.template operator()<T>(), ...);
}

template <class H, bool kRelu, bool kFinite>
void add_halving(FormTable& t) {
  static constexpr auto limit = [](H half) {
    if (kRelu && half.bits >> 15) return H{0};
    return kFinite && (half.bits & 0x7FFF) == H::kMax + 1 ? H{u16(half.bits - 1)} : half;
  };
  static constexpr auto nearest = [](float a) { return limit(H::nearest(a)); };
  static constexpr auto directed = [](Context x, float a) { return limit(H::from(a, x.mode)); };
  const std::string type = std::string(kRelu ? ".relu" : "") + (kFinite ? ".satfinite" : "") + suffix<H>();
  t.add("cvt.rn" + type + ".f32", [](float a) { return nearest(a); });
  t.rounded("cvt", type + ".f32", [](Context x, float a) { return directed(x, a); }, Round::Zero);
  t.routed("cvt.rn" + type + "x2.f32", [](float high, float low) { return pair_of(nearest(low), nearest(high)); });
  // The random bits are added to those that are cut off, and a carry rounds away from zero.
  static constexpr auto stochastic = [](float a, u32 random) {
    constexpr u32 kRange = std::is_same_v<H, F16> ? 1 << 13 : 1 << 16;
    const H down = H::from(a, Round::Zero);
    const u16 step_from = std::min<u16>(down.bits & 0x7FFF, H::kMax - 1);
    const double step = H{u16(step_from + 1)}.value() - H{step_from}.value();
    const bool carries = std::fabs(double(a) - down.value()) / step * kRange + random % kRange >= kRange;
    return limit(H{u16(down.bits + carries)});
  };
  t.add("cvt.rs" + type + "x2.f32", [](float high, float low, u32 random) {
    return pair_of(stochastic(low, random), stochastic(high, random >> 16));
  });
  t.add(
      "cvt.rz" + type + "x2.f32",
      [](Context x, float high, float low) { return pair_of(directed(x, low), directed(x, high)); }, Spread::Routed,
      Round::Zero);
}

template <class H>
void add_halvings(FormTable& t) {
  add_halving<H, false, false>(t);
  add_halving<H, false, true>(t);
  add_halving<H, true, false>(t);
  add_halving<H, true, true>(t);
}

}  // namespace

void add_conversion_forms(FormTable& t) {
  add_conversions<u8, i8, u16, i16, u32, i32, u64, i64, F16, Bf16, float, double>(t);
  add_halvings<F16>(t);
  add_halvings<Bf16>(t);
  t.rounded("cvt", ".tf32.f32", [](Context x, float a) { return encode<8, 10>(a, x.mode) << 13; });
  t.add("cvt.rna.satfinite.tf32.f32", [](float a) {
    return a != a ? 0x7FFFE000 : (std::bit_cast<u32>(std::clamp(a, -0x1.ffcp127f, 0x1.ffcp127f)) + 0x1000) & ~0x1FFFu;
  });
  t.rounded("cvt", ".satfinite.tf32.f32",
            [](Context x, float a) { return encode<8, 10>(std::clamp(a, -0x1.ffcp127f, 0x1.ffcp127f), x.mode) << 13; });
  t.add("cvt.rna.tf32.f32", [](float a) { return a != a ? 0x7FFFE000 : (std::bit_cast<u32>(a) + 0x1000) & ~0x1FFFu; });
}

}  // namespace ws
