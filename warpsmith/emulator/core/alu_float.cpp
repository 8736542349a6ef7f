// Correctly rounded floating-point arithmetic and comparisons.
#include "alu.h"

namespace ws {
namespace {

template <class T>
auto number(T x) {
  if constexpr (std::is_floating_point_v<T>) return x;
  else return x.value();
}

template <class T>
void add_comparisons(FormTable& t) {
  const std::string type = suffix<T>();
  t.add("setp.eq" + type, [](T a, T b) { return number(a) == number(b); });
  t.add("setp.ne" + type, [](T a, T b) { return bool((number(a) < number(b)) | (number(a) > number(b))); });
  t.add("setp.lt" + type, [](T a, T b) { return number(a) < number(b); });
  t.add("setp.le" + type, [](T a, T b) { return number(a) <= number(b); });
  t.add("setp.gt" + type, [](T a, T b) { return number(a) > number(b); });
  t.add("setp.ge" + type, [](T a, T b) { return number(a) >= number(b); });
  t.add("setp.equ" + type, [](T a, T b) { return !((number(a) < number(b)) | (number(a) > number(b))); });
  t.add("setp.neu" + type, [](T a, T b) { return number(a) != number(b); });
  t.add("setp.ltu" + type, [](T a, T b) { return !(number(a) >= number(b)); });
  t.add("setp.leu" + type, [](T a, T b) { return !(number(a) > number(b)); });
  t.add("setp.gtu" + type, [](T a, T b) { return !(number(a) <= number(b)); });
  t.add("setp.geu" + type, [](T a, T b) { return !(number(a) < number(b)); });
  t.add("setp.num" + type, [](T a, T b) { return !std::isunordered(number(a), number(b)); });
  t.add("setp.nan" + type, [](T a, T b) { return std::isunordered(number(a), number(b)); });
}

template <class T>
void add_native(FormTable& t) {
  // An f32 result needs no such care, since Operand::put gives all its NaNs the same bits.
  static constexpr auto fixed = [](T result, auto... operands) {
    return sizeof(T) == 8 ? with_fixed_nan(result, operands...) : result;
  };
  const std::string type = suffix<T>();
  t.add("add.rn" + type, [](T a, T b) { return fixed(a + b, a, b); });
  t.add("sub.rn" + type, [](T a, T b) { return fixed(a - b, a, b); });
  t.add("mul.rn" + type, [](T a, T b) { return fixed(a * b, a, b); });
  t.add("div.rn" + type, [](T a, T b) { return fixed(a / b, a, b); });
  for (const char* name : {"fma.rn", "mad.rn"})
    t.add(name + type, [](T a, T b, T c) { return fixed(std::fma(a, b, c), a, b, c); });
  t.add("rcp.rn" + type, [](T a) { return 1 / a; });
  t.add("sqrt.rn" + type, [](T a) { return fixed(std::sqrt(a), a); });
  t.add("neg" + type, [](T a) { return -a; });
  t.add("abs" + type, [](T a) { return std::fabs(a); });
  t.add("min" + type, [](T a, T b) { return minimum(a, b); });
  t.add("max" + type, [](T a, T b) { return maximum(a, b); });
  t.add("copysign" + type, [](T sign, T magnitude) { return std::copysign(magnitude, sign); });
  t.add("testp.finite" + type, [](T a) { return std::isfinite(a); });
  t.add("testp.infinite" + type, [](T a) { return std::isinf(a); });
  t.add("testp.normal" + type, [](T a) { return std::isnormal(a) || a == 0; });
  t.add("testp.subnormal" + type, [](T a) { return std::fpclassify(a) == FP_SUBNORMAL; });
  t.add("testp.number" + type, [](T a) { return !std::isnan(a); });
  t.add("testp.notanumber" + type, [](T a) { return std::isnan(a); });
  add_comparisons<T>(t);
}

// A double holds the product of two floats exactly, and their quotient closely enough to round again.
void add_directed(FormTable& t) {
  auto directed = [&](const char* name, auto function) { t.rounded(name, ".f32", function, Round::Zero); };
  directed("add", [](Context x, float a, float b) { return to_f32(sticky_sum(a, b, x.mode), x.mode); });
  directed("sub", [](Context x, float a, float b) { return to_f32(sticky_sum(a, -b, x.mode), x.mode); });
  directed("mul", [](Context x, float a, float b) { return to_f32(double(a) * b, x.mode); });
  directed("div", [](Context x, float a, float b) { return to_f32(double(a) / b, x.mode); });
  directed("rcp", [](Context x, float a) { return to_f32(1.0 / a, x.mode); });
  directed("sqrt", [](Context x, float a) { return to_f32(std::sqrt(double(a)), x.mode); });
  directed("fma",
           [](Context x, float a, float b, float c) { return to_f32(sticky_sum(double(a) * b, c, x.mode), x.mode); });

  static constexpr auto fused = [](Context x, F32x2 a, F32x2 b, F32x2 c) {
    return F32x2{to_f32(sticky_sum(double(a.low) * b.low, c.low, x.mode), x.mode),
                 to_f32(sticky_sum(double(a.high) * b.high, c.high, x.mode), x.mode)};
  };
  auto packed = [&](const char* name, auto function) { t.rounded(name, ".f32x2", function, Round::Zero); };
  packed("add", [](Context x, F32x2 a, F32x2 b) { return fused(x, a, {1, 1}, b); });
  packed("sub", [](Context x, F32x2 a, F32x2 b) { return fused(x, b, {-1, -1}, a); });
  packed("fma", [](Context x, F32x2 a, F32x2 b, F32x2 c) { return fused(x, a, b, c); });
  packed("mul", [](Context x, F32x2 a, F32x2 b) {
    return F32x2{to_f32(double(a.low) * b.low, x.mode), to_f32(double(a.high) * b.high, x.mode)};
  });
}

// With .xorsign.abs: the extreme of the magnitudes, with the sign of the product.
template <class T>
T with_xor_sign(T extreme, T a, T b) {
  return std::signbit(a) != std::signbit(b) ? -extreme : extreme;
}

// The scalar and the packed form of a 16-bit operation, given as a function of doubles or of floats.
template <class H, class F>
void add_half(FormTable& t, const std::string& name, F, Spread spread = Spread::Routed) {
  static constexpr auto one = [](auto... words) {
    const auto result = F{}(low_half<H>(words).value()...);
    if constexpr (sizeof result == sizeof(float)) return H::nearest(result);
    else return H::from(result);
  };
  static constexpr auto two = [](auto... words) { return pair_of(one(words...), one((words >> 16)...)); };
  const std::string scalar = name + suffix<H>(), packed = scalar + "x2";
  if constexpr (std::is_invocable_v<F, double>) {
    t.add(scalar, [](u32 a) { return one(a); });
    t.add(packed, [](u32 a) { return two(a); }, spread);
  } else if constexpr (std::is_invocable_v<F, double, double>) {
    t.add(scalar, [](u32 a, u32 b) { return one(a, b); });
    t.add(packed, [](u32 a, u32 b) { return two(a, b); }, spread);
  } else {
    t.add(scalar, [](u32 a, u32 b, u32 c) { return one(a, b, c); });
    t.add(packed, [](u32 a, u32 b, u32 c) { return two(a, b, c); }, spread);
  }
}

template <class H>
void add_halves(FormTable& t) {
  // A float has more than twice their bits, so a sum may be rounded to one first.
  add_half<H>(t, "add.rn", [](float a, float b) { return a + b; });
  add_half<H>(t, "sub.rn", [](float a, float b) { return a - b; });
  add_half<H>(t, "mul.rn", [](double a, double b) { return a * b; });
  add_half<H>(t, "fma.rn", [](double a, double b, double c) { return sticky_sum(a * b, c); });
  add_half<H>(t, "neg", [](double a) { return -a; });
  add_half<H>(t, "abs", [](double a) { return std::fabs(a); });
  // A NaN loses in min and max, so the probe that routes unwritten bytes would miss them there.
  add_half<H>(t, "min", [](double a, double b) { return minimum(a, b); }, Spread::Whole);
  add_half<H>(t, "max", [](double a, double b) { return maximum(a, b); }, Spread::Whole);
  add_half<H>(
      t, "min.NaN", [](double a, double b) { return std::isunordered(a, b) ? NAN : minimum(a, b); }, Spread::Whole);
  add_half<H>(
      t, "max.NaN", [](double a, double b) { return std::isunordered(a, b) ? NAN : maximum(a, b); }, Spread::Whole);
  add_half<H>(
      t, "min.xorsign.abs", [](double a, double b) { return with_xor_sign(minimum(std::fabs(a), std::fabs(b)), a, b); },
      Spread::Whole);
  add_half<H>(
      t, "max.xorsign.abs", [](double a, double b) { return with_xor_sign(maximum(std::fabs(a), std::fabs(b)), a, b); },
      Spread::Whole);
  add_half<H>(t, "fma.rn.relu", [](double a, double b, double c) {
    const double sum = sticky_sum(a * b, c);
    return sum <= 0 ? 0 : sum;
  });
  add_comparisons<H>(t);
  const std::string mixed = ".rn.f32" + suffix<H>();
  t.add("add" + mixed, [](H a, float c) { return a.value() + c; });
  t.add("sub" + mixed, [](H a, float c) { return a.value() - c; });
  t.add("fma" + mixed, [](H a, H b, float c) { return std::fma(a.value(), b.value(), c); });
}

}  // namespace

void add_float_forms(FormTable& t) {
  add_native<float>(t);
  add_native<double>(t);
  add_directed(t);
  add_halves<F16>(t);
  add_halves<Bf16>(t);
  t.add("min.NaN.f32", [](float a, float b) { return std::isunordered(a, b) ? NAN : minimum(a, b); });
  t.add("max.NaN.f32", [](float a, float b) { return std::isunordered(a, b) ? NAN : maximum(a, b); });
  t.add("min.xorsign.abs.f32",
        [](float a, float b) { return with_xor_sign(minimum(std::fabs(a), std::fabs(b)), a, b); });
  t.add("max.xorsign.abs.f32",
        [](float a, float b) { return with_xor_sign(maximum(std::fabs(a), std::fabs(b)), a, b); });
  t.routed("add.rn.f32x2", [](F32x2 a, F32x2 b) { return F32x2{a.low + b.low, a.high + b.high}; });
  t.routed("sub.rn.f32x2", [](F32x2 a, F32x2 b) { return F32x2{a.low - b.low, a.high - b.high}; });
  t.routed("mul.rn.f32x2", [](F32x2 a, F32x2 b) { return F32x2{a.low * b.low, a.high * b.high}; });
  t.routed("fma.rn.f32x2", [](F32x2 a, F32x2 b, F32x2 c) {
    return F32x2{std::fma(a.low, b.low, c.low), std::fma(a.high, b.high, c.high)};
  });
}

}  // namespace ws
