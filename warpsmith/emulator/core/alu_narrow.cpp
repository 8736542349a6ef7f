// cvt to and from pairs of FP8, FP6, FP4, E8M0 and S2F6.
#include "alu.h"
#include "numbers.h"

namespace ws {
namespace {

template <class N, bool kRelu>
void add_format(FormTable& t, const std::string& name) {
  static constexpr int shift = N::kBits == 4 ? 4 : 8;
  static constexpr auto clamp = [](float x) { return kRelu && std::signbit(x) && x == x ? 0.0f : x; };
  static constexpr auto pack = [](float high, float low) {
    return N::from(clamp(low)) | N::from(clamp(high)) << shift;
  };
  const std::string prefix = kRelu ? "cvt.rn.relu" : "cvt.rn", to = prefix + ".satfinite." + name;
  t.routed(to + ".f32", [](float high, float low) { return pack(high, low); });
  auto add_halves = [&]<class H>(H) {
    t.routed(to + suffix<H>() + "x2", [](u32 a) { return pack(high_half<H>(a).value(), low_half<H>(a).value()); });
    t.routed(prefix + suffix<H>() + "x2." + name,
             [](u32 a) { return pair_of(H::from(clamp(N::value(a))), H::from(clamp(N::value(a >> shift)))); });
  };
  add_halves(F16{});
  add_halves(Bf16{});
}

template <class N>
void add_formats(FormTable& t, const std::string& name) {
  add_format<N, false>(t, name);
  add_format<N, true>(t, name);
}

// A power of two with no sign and no zero. Without .satfinite, one that is too large becomes the NaN.
template <bool kUp, bool kFinite>
void add_scale(FormTable& t) {
  static constexpr auto one = [](float x) -> u32 {
    const u32 magnitude = std::bit_cast<u32>(x) & 0x7FFFFFFF;
    if (x != x) return 0xFF;
    const u32 code = magnitude <= 0x400000 ? 0 : (magnitude >> 23) + (kUp && magnitude % (1 << 23));
    return std::min(code, kFinite ? 0xFEu : 0xFFu);
  };
  const std::string name = std::string(kUp ? "cvt.rp" : "cvt.rz") + (kFinite ? ".satfinite" : "") + ".ue8m0x2";
  t.routed(name + ".f32", [](float high, float low) { return one(low) | one(high) << 8; });
  t.routed(name + ".bf16x2",
           [](u32 a) { return one(low_half<Bf16>(a).value()) | one(high_half<Bf16>(a).value()) << 8; });
}

// A signed byte with six bits after the point. Each of a pair may have a scale of its own.
template <bool kRelu>
void add_fixed_point(FormTable& t) {
  static constexpr auto down = [](double x, u32 scale) -> u32 {
    const double units = std::nearbyint(x / e8m0_value(u8(scale)) * 64);
    return units != units ? 127 : u8(i8(std::clamp(units, kRelu ? 0.0 : -128.0, 127.0)));
  };
  static constexpr auto up = [](u32 code, u32 scale, bool finite) {
    const double x = std::max<int>(i8(code), kRelu ? 0 : -128) / 64.0 * e8m0_value(u8(scale));
    return Bf16::from(finite ? std::clamp(x, -0x1.fep127, 0x1.fep127) : x);
  };
  static constexpr auto pack = [](float high, float low, u32 scales) {
    return down(low, scales) | down(high, scales >> 8) << 8;
  };
  static constexpr auto pack_pair = [](u32 a, u32 scales) {
    return pack(high_half<Bf16>(a).value(), low_half<Bf16>(a).value(), scales);
  };
  static constexpr auto unpack = [](u32 a, u32 scales, bool finite) {
    return pair_of(up(a, scales, finite), up(a >> 8, scales >> 8, finite));
  };
  static constexpr u32 kOnes = 0x7F7F;
  const std::string plain = kRelu ? "cvt.rn.relu" : "cvt.rn", scaled = plain + ".scaled::n2::ue8m0";
  t.add(plain + ".satfinite.s2f6x2.f32", [](float high, float low) { return pack(high, low, kOnes); });
  t.add(scaled + ".satfinite.s2f6x2.f32", [](float high, float low, u32 scales) { return pack(high, low, scales); });
  t.add(plain + ".satfinite.s2f6x2.bf16x2", [](u32 a) { return pack_pair(a, kOnes); });
  t.add(scaled + ".satfinite.s2f6x2.bf16x2", [](u32 a, u32 scales) { return pack_pair(a, scales); });
  t.add(plain + ".bf16x2.s2f6x2", [](u32 a) { return unpack(a, kOnes, false); });
  t.add(plain + ".satfinite.bf16x2.s2f6x2", [](u32 a) { return unpack(a, kOnes, true); });
  t.add(scaled + ".bf16x2.s2f6x2", [](u32 a, u32 scales) { return unpack(a, scales, false); });
  t.add(scaled + ".satfinite.bf16x2.s2f6x2", [](u32 a, u32 scales) { return unpack(a, scales, true); });
}

}  // namespace

void add_narrow_forms(FormTable& t) {
  add_formats<E4m3>(t, "e4m3x2");
  add_formats<E5m2>(t, "e5m2x2");
  add_formats<E2m3>(t, "e2m3x2");
  add_formats<E3m2>(t, "e3m2x2");
  add_formats<E2m1>(t, "e2m1x2");
  add_fixed_point<false>(t);
  add_fixed_point<true>(t);
  add_scale<false, false>(t);
  add_scale<false, true>(t);
  add_scale<true, false>(t);
  add_scale<true, true>(t);
  t.routed("cvt.rn.bf16x2.ue8m0x2",
           [](u32 a) { return pair_of(Bf16::from(e8m0_value(u8(a))), Bf16::from(e8m0_value(u8(a >> 8)))); });
}

}  // namespace ws
