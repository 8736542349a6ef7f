// The .approx instructions. Each is off by up to the error that the PTX manual allows, as a function
// of its input and the run's seed. Computed exactly, they would pass kernels that fail on a GPU.
#include <numbers>

#include "alu.h"

namespace ws {
namespace {

// The common ones are written without a branch or a library call, so that they vectorize.

// In [-1, 1).
double noise(Context context, float input) {
  u32 x = std::bit_cast<u32>(input) ^ context.seed * 0x9E3779B9u;
  x = (x ^ x >> 16) * 0x85EBCA6Bu;
  x = (x ^ x >> 13) * 0xC2B2AE35u + context.seed;
  return double(i32(x ^ x >> 16)) * 0x1p-31;
}

// Within 2^-40 of the truth, for results in the range of a float.
double power_of_two(float input) {
  constexpr double kRounder = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  const double x = std::min(std::max(input, -160.0f), 130.0f), shifted = x + kRounder;
  const double rest = (x - (shifted - kRounder)) * std::numbers::ln2;
  double sum = 1.0 / 3628800;
  for (const double factorial : {362880, 40320, 5040, 720, 120, 24, 6, 2, 1, 1})
    sum = std::fma(sum, rest, 1 / factorial);
  return sum * std::bit_cast<double>((std::bit_cast<u64>(shifted) + 1023) << 52);
}

// `exact`, moved by up to `limit` and rounded by `round` without passing the limit.
template <class F>
auto within(double exact, double limit, double noise, F round) {
  const auto moved = round(exact + limit * noise), nearest = round(exact);
  return (nearest != 0) & (std::fabs(nearest) != INFINITY) & (std::fabs(moved - exact) <= limit) ? moved : nearest;
}

float absolute(double exact, double limit, double noise) {
  return within(exact, limit, noise, [](double value) { return float(value); });
}

float relative(double exact, double limit, double noise) { return absolute(exact, std::fabs(exact) * limit, noise); }

float ulps(double exact, double count, double noise) {
  const u32 exponent = std::bit_cast<u32>(float(exact)) & 0x7F800000;
  return absolute(exact, count * std::max(std::bit_cast<float>(exponent) * 0x1p-23, 0x1p-149), noise);
}

// The manual fixes the results at zero and at the infinities.
bool pinned(float input) { return (input == 0) | (std::fabs(input) == INFINITY); }

float periodic(Context context, float input, double exact) {
  if (pinned(input)) return float(exact);
  const double limit = std::fabs(input) <= 2 * std::numbers::pi ? std::exp2(-20.5) : std::exp2(-14.7);
  return absolute(exact, limit, noise(context, input));
}

// F gives the exact result and the largest error.
template <class H, class F>
void add_approximate_half(FormTable& t, const std::string& name, F) {
  static constexpr auto one = [](Context context, H a) {
    const auto [exact, limit] = F{}(a.value());
    auto round = [](double value) { return H::from(value).value(); };
    return H::from(within(exact, pinned(a.value()) ? 0 : limit, noise(context, a.value()), round));
  };
  t.add(name + suffix<H>(), [](Context x, H a) { return one(x, a); });
  t.routed(name + suffix<H>() + "x2",
           [](Context x, u32 a) { return pair_of(one(x, low_half<H>(a)), one(x, high_half<H>(a))); });
}

}  // namespace

void add_approximate_forms(FormTable& t) {
  t.add("ex2.approx.f32", [](Context x, float a) { return ulps(power_of_two(a), pinned(a) ? 0 : 2, noise(x, a)); });
  t.add("rcp.approx.f32", [](Context x, float a) { return ulps(1.0 / a, 1, noise(x, a)); });
  // Only their top 20 bits of mantissa mean anything, and they flush subnormal numbers.
  static constexpr auto coarse = [](double exact) {
    if (std::fpclassify(exact) == FP_SUBNORMAL) return std::copysign(0.0, exact);
    return std::bit_cast<double>(std::bit_cast<u64>(exact) >> 32 << 32);
  };
  t.add("rcp.approx.ftz.f64", [](double a) { return coarse(1 / coarse(a)); });
  t.add("rsqrt.approx.ftz.f64", [](double a) { return coarse(with_fixed_nan(1 / std::sqrt(coarse(a)), a)); });
  t.add("rsqrt.approx.f64", [](double a) { return with_fixed_nan(1 / std::sqrt(a), a); });
  t.add("sqrt.approx.f32", [](Context x, float a) { return relative(std::sqrt(double(a)), 0x1p-23, noise(x, a)); });
  t.add("rsqrt.approx.f32",
        [](Context x, float a) { return relative(1 / std::sqrt(double(a)), std::exp2(-22.9), noise(x, a)); });
  t.add("lg2.approx.f32", [](Context x, float a) {
    const double exact = std::log2(double(a));
    return absolute(exact, 0x1p-22 * std::max(1.0, std::fabs(exact)), noise(x, a));
  });
  t.add("tanh.approx.f32", [](Context x, float a) {
    if (!std::isnormal(a)) return std::tanh(a);
    return std::clamp(relative(std::tanh(double(a)), 0x1p-11, noise(x, a)), -1.0f, 1.0f);
  });
  t.add("sin.approx.f32", [](Context x, float a) { return periodic(x, a, std::sin(double(a))); });
  t.add("cos.approx.f32", [](Context x, float a) { return periodic(x, a, std::cos(double(a))); });
  t.add("div.full.f32", [](Context x, float a, float b) { return ulps(double(a) / b, 2, noise(x, a + b)); });
  t.add("div.approx.f32", [](Context x, float a, float b) {
    return std::fabs(b) > 0x1p126f ? a * std::copysign(0.0f, b) : ulps(double(a) / b, 2, noise(x, a + b));
  });

  add_approximate_half<F16>(t, "tanh.approx", [](double a) { return std::pair(std::tanh(a), std::exp2(-10.987)); });
  add_approximate_half<Bf16>(t, "tanh.approx", [](double a) { return std::pair(std::tanh(a), 0x1p-8); });
  add_approximate_half<F16>(t, "ex2.approx", [](double a) { return std::pair(std::exp2(a), std::exp2(a - 9.9)); });
  add_approximate_half<Bf16>(t, "ex2.approx.ftz",
                             [](double a) { return std::pair(a < -126 ? 0 : std::exp2(a), std::exp2(a - 7)); });
}

}  // namespace ws
