// Integer arithmetic, comparisons, logic and moves.
#include "alu.h"

namespace ws {
namespace {

// dp2a and dp4a: the parts of `a` times the bytes of `b` from kFirst on, plus `c`.
template <class A, class B, int kFirst>
constexpr auto dot_product = [](u32 a, u32 b, u32 c) {
  for (u32 i = 0; i < 4 / sizeof(A); ++i) c += u32(A(a >> 8 * sizeof(A) * i) * B(b >> 8 * (kFirst + i)));
  return c;
};

template <class T>
using Unsigned = std::make_unsigned_t<T>;
// Unsigned and at least as wide as int, so that arithmetic wraps and never overflows.
template <class T>
using Wrapping = std::conditional_t<sizeof(T) == 8, u64, u32>;
template <class T>
constexpr u32 kBits = 8 * sizeof(T);

template <class T, class Wide>
void add_arithmetic(FormTable& t) {
  using W = Wrapping<T>;
  const std::string type = suffix<T>();
  t.add("add" + type, [](T a, T b) { return T(W(a) + W(b)); });
  t.add("sub" + type, [](T a, T b) { return T(W(a) - W(b)); });
  t.add("mul.lo" + type, [](T a, T b) { return T(W(a) * W(b)); });
  t.add("mad.lo" + type, [](T a, T b, T c) { return T(W(a) * W(b) + W(c)); });
  t.add("mul.hi" + type, [](T a, T b) { return T(Wide(a) * Wide(b) >> kBits<T>); });
  t.add("mad.hi" + type, [](T a, T b, T c) { return T(W(Wide(a) * Wide(b) >> kBits<T>) + W(c)); });
  if constexpr (sizeof(T) < 8) {
    t.add("mul.wide" + type, [](T a, T b) { return Wide(Wide(a) * Wide(b)); });
    t.add("mad.wide" + type, [](T a, T b, Wide c) { return Wide(Unsigned<Wide>(Wide(a) * Wide(b)) + c); });
  }
  // The manual leaves division by zero to the machine. The GPU gives all ones.
  t.add("div" + type, [](T a, T b) { return b == 0 ? T(-1) : T(Wide(a) / Wide(b)); });
  t.add("rem" + type, [](T a, T b) { return b == 0 ? T(-1) : T(Wide(a) % Wide(b)); });
  t.add("min" + type, [](T a, T b) { return a < b ? a : b; });
  t.add("max" + type, [](T a, T b) { return a > b ? a : b; });
  t.add("setp.lt" + type, [](T a, T b) { return a < b; });
  t.add("setp.le" + type, [](T a, T b) { return a <= b; });
  t.add("setp.gt" + type, [](T a, T b) { return a > b; });
  t.add("setp.ge" + type, [](T a, T b) { return a >= b; });
  if constexpr (std::is_signed_v<T>) {
    t.add("neg" + type, [](T a) { return T(W(0) - W(a)); });
    t.add("abs" + type, [](T a) { return a < 0 ? T(W(0) - W(a)) : a; });
    t.routed("shr" + type, [](T a, u32 n) { return T(a >> std::min(n, kBits<T> - 1)); });
  }
}

template <class T>
void add_bitwise(FormTable& t) {
  const std::string size = std::to_string(kBits<T>), type = ".b" + size;
  t.routed("and" + type, [](T a, T b) { return T(a & b); });
  t.routed("or" + type, [](T a, T b) { return T(a | b); });
  t.add("xor" + type, [](T a, T b) { return T(a ^ b); });
  t.routed("not" + type, [](T a) { return T(~a); });
  t.add("cnot" + type, [](T a) { return T(a == 0); });
  t.routed("shl" + type, [](T a, u32 n) { return n < kBits<T> ? T(Wrapping<T>(a) << n) : T(0); });
  for (const char* kind : {".b", ".u"})
    t.routed("shr" + (kind + size), [](T a, u32 n) { return n < kBits<T> ? T(a >> n) : T(0); });
  for (const char* kind : {".b", ".u", ".s"}) {
    t.add("setp.eq" + (kind + size), [](T a, T b) { return a == b; });
    t.add("setp.ne" + (kind + size), [](T a, T b) { return a != b; });
  }
  for (const char* kind : {".b", ".u", ".s", ".f"}) {
    t.routed("mov" + (kind + size), [](T a) { return a; });
    t.routed("selp" + (kind + size), [](T a, T b, bool p) { return p ? a : b; });
  }
}

template <class T>
T low_bits(u32 count) {
  return count >= kBits<T> ? ~T(0) : (T(1) << count) - 1;
}

template <class T>
void add_bit_fields(FormTable& t) {
  using S = std::make_signed_t<T>;
  const std::string type = ".b" + std::to_string(kBits<T>);
  t.add("popc" + type, [](T a) { return u32(std::popcount(a)); });
  t.add("clz" + type, [](T a) { return u32(std::countl_zero(a)); });
  t.routed("brev" + type, [](T a) {
    T reversed = 0;
    for (u32 i = 0; i < kBits<T>; ++i) reversed = reversed << 1 | (a >> i & 1);
    return reversed;
  });
  t.add("bfind" + suffix<T>(), [](T a) { return u32(std::bit_width(a)) - 1; });
  t.add("bfind" + suffix<S>(), [](S a) { return u32(std::bit_width(T(a < 0 ? ~a : a))) - 1; });
  t.add("bfind.shiftamt" + suffix<T>(), [](T a) { return a ? u32(std::countl_zero(a)) : ~0u; });
  t.routed("bfe" + suffix<T>(),
           [](T a, u8 at, u8 length) { return at < kBits<T> ? a >> at & low_bits<T>(length) : 0; });
  t.routed("bfe" + suffix<S>(), [](S a, u8 at, u8 length) {
    const T field = T(a >> std::min<u32>(at, kBits<T> - 1)), mask = low_bits<T>(length);
    const bool negative = length && (field >> (std::min<u32>(length, kBits<T>) - 1) & 1);
    return negative ? field | ~mask : field & mask;
  });
  t.routed("bfi" + type, [](T field, T into, u8 at, u8 length) {
    if (at >= kBits<T>) return into;
    const T mask = low_bits<T>(length) << at;
    return (into & ~mask) | (field << at & mask);
  });
}

template <class T>
void add_24_bits(FormTable& t) {
  static constexpr auto product = [](T a, T b) { return i64(T(u32(a) << 8) >> 8) * (T(u32(b) << 8) >> 8); };
  t.add("mul24.lo" + suffix<T>(), [](T a, T b) { return u32(product(a, b)); });
  t.add("mul24.hi" + suffix<T>(), [](T a, T b) { return u32(product(a, b) >> 16); });
  t.add("mad24.lo" + suffix<T>(), [](T a, T b, u32 c) { return u32(product(a, b)) + c; });
  t.add("mad24.hi" + suffix<T>(), [](T a, T b, u32 c) { return u32(product(a, b) >> 16) + c; });
}

void add_word_forms(FormTable& t) {
  t.routed("prmt.b32", [](u32 a, u32 b, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) {
      const u32 selector = selectors >> 4 * i, byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 0xFF;
      result |= (selector & 8 ? (byte >> 7) * 0xFF : byte) << 8 * i;
    }
    return result;
  });
  t.add("lop3.b32", [](u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int row = 0; row < 8; ++row)
      result |= (0 - (table >> row & 1)) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
  });
  static constexpr auto both = [](u32 low, u32 high) { return low | u64(high) << 32; };
  t.routed("shf.l.wrap.b32", [](u32 a, u32 b, u32 n) { return u32(both(a, b) << (n & 31) >> 32); });
  t.routed("shf.r.wrap.b32", [](u32 a, u32 b, u32 n) { return u32(both(a, b) >> (n & 31)); });
  t.routed("shf.l.clamp.b32", [](u32 a, u32 b, u32 n) { return u32(both(a, b) << std::min(n, 32u) >> 32); });
  t.routed("shf.r.clamp.b32", [](u32 a, u32 b, u32 n) { return u32(both(a, b) >> std::min(n, 32u)); });
  add_24_bits<u32>(t);
  add_24_bits<i32>(t);
  t.add("dp4a.u32.u32", dot_product<u8, u8, 0>);
  t.add("dp4a.s32.s32", dot_product<i8, i8, 0>);
  t.add("dp4a.u32.s32", dot_product<u8, i8, 0>);
  t.add("dp4a.s32.u32", dot_product<i8, u8, 0>);
  t.routed("dp2a.lo.u32.u32", dot_product<u16, u8, 0>);
  t.routed("dp2a.hi.u32.u32", dot_product<u16, u8, 2>);
  t.routed("dp2a.lo.s32.s32", dot_product<i16, i8, 0>);
  t.routed("dp2a.hi.s32.s32", dot_product<i16, i8, 2>);
  t.add("min.relu.s32", [](i32 a, i32 b) { return std::max(std::min(a, b), 0); });
  t.add("max.relu.s32", [](i32 a, i32 b) { return std::max({a, b, 0}); });
  t.add("add.sat.s32", [](i32 a, i32 b) { return i32(std::clamp<i64>(i64(a) + b, INT32_MIN, INT32_MAX)); });
  t.add("sub.sat.s32", [](i32 a, i32 b) { return i32(std::clamp<i64>(i64(a) - b, INT32_MIN, INT32_MAX)); });

  static constexpr auto peer = [](u32 address, u32 rank) {
    return (address & ((1u << kPeerShift) - 1)) | std::min(rank, 255u) << kPeerShift;
  };
  t.add("mapa.u32", [](u32 address, u32 rank) { return peer(address, rank); });
  t.add("mapa.u64", [](u64 address, u32 rank) { return both(peer(u32(address), rank), u32(address >> 32)); });
  t.add("getctarank.u32", [](u32 address) { return address >> kPeerShift; });
  t.add("getctarank.u64", [](u64 address) { return u32(address) >> kPeerShift; });

  t.add("bmsk.clamp.b32", [](u32 at, u32 length) { return at < 32 ? low_bits<u32>(length) << at : 0; });
  t.add("bmsk.wrap.b32", [](u32 at, u32 length) { return low_bits<u32>(length & 31) << (at & 31); });
  static constexpr auto extend = [](u32 a, u32 bits) {
    return bits - 1 < 31 ? u32(i32(a << (32 - bits)) >> (32 - bits)) : bits ? a : 0;
  };
  t.routed("szext.clamp.u32", [](u32 a, u32 bits) { return a & low_bits<u32>(bits); });
  t.routed("szext.wrap.u32", [](u32 a, u32 bits) { return a & low_bits<u32>(bits & 31); });
  t.routed("szext.clamp.s32", [](u32 a, u32 bits) { return extend(a, bits); });
  t.routed("szext.wrap.s32", [](u32 a, u32 bits) { return extend(a, bits & 31); });
  t.add("fns.b32", [](u32 mask, u32 base, i32 offset) {
    if (!offset) return base < 32 && mask >> base & 1 ? base : ~0u;
    for (i64 left = std::abs(i64(offset)); base < 32; base += offset > 0 ? 1 : -1)
      if (mask >> base & 1 && !--left) return base;
    return ~0u;
  });
  t.add("sad.u32", [](u32 a, u32 b, u32 c) { return c + (a < b ? b - a : a - b); });
  t.add("sad.s32", [](i32 a, i32 b, u32 c) { return c + (a < b ? u32(b) - u32(a) : u32(a) - u32(b)); });
}

// cvt.pack: `a` and `b` saturate to kWidth bits each, and `c` fills the rest.
template <int kWidth, bool kSigned>
void add_saturating_pack(FormTable& t) {
  static constexpr auto pair = [](i32 a, i32 b) {
    constexpr i32 kLeast = kSigned ? -(1 << (kWidth - 1)) : 0, kOnes = (1 << kWidth) - 1;
    return u32(std::clamp(a, kLeast, kLeast + kOnes) & kOnes) << kWidth |
           (std::clamp(b, kLeast, kLeast + kOnes) & kOnes);
  };
  const std::string name = std::string("cvt.pack.sat.") + (kSigned ? "s" : "u") + std::to_string(kWidth) + ".s32";
  if constexpr (kWidth == 16) t.add(name, [](i32 a, i32 b) { return pair(a, b); });
  else t.add(name + ".b32", [](i32 a, i32 b, u32 c) { return pair(a, b) | c << 2 * kWidth; });
}

// The lowering passes the carry flag as a last source and a second result.
template <class T>
void add_carrying(FormTable& t) {
  static constexpr auto split = [](u64 total) { return std::array<u32, 2>{u32(total), u32(total >> 32 & 1)}; };
  const std::string type = suffix<T>();
  t.add("addc" + type, [](u32 a, u32 b, bool carry) { return split(u64(a) + b + carry); });
  t.add("subc" + type, [](u32 a, u32 b, bool borrow) { return split(u64(a) - b - borrow); });
  t.add("madc.lo" + type, [](u32 a, u32 b, u32 c, bool carry) { return split(u64(a * b) + c + carry); });
  t.add("madc.hi" + type, [](T a, T b, u32 c, bool carry) { return split((u64(a) * u64(b) >> 32) + c + carry); });
}

// A move to or from a brace list. The lowering appends the direction and the list's length.
void add_packing(FormTable& t) {
  using Two = std::array<u32, 2>;
  using Four = std::array<u32, 4>;
  t.routed("mov.pack2.b16", [](u8 a, u8 b) { return u16(a | b << 8); });
  t.routed("mov.pack2.b32", [](u16 a, u16 b) { return a | u32(b) << 16; });
  t.routed("mov.pack4.b32", [](u8 a, u8 b, u8 c, u8 d) { return a | u32(b) << 8 | u32(c) << 16 | u32(d) << 24; });
  t.routed("mov.pack2.b64", [](u32 a, u32 b) { return Two{a, b}; });
  t.routed("mov.pack4.b64", [](u16 a, u16 b, u16 c, u16 d) { return Two{a | u32(b) << 16, c | u32(d) << 16}; });
  t.routed("mov.unpack2.b16", [](u16 a) { return Two{a & 0xFFu, u32(a >> 8)}; });
  t.routed("mov.unpack2.b32", [](u32 a) { return Two{a & 0xFFFF, a >> 16}; });
  t.routed("mov.unpack4.b32", [](u32 a) { return Four{a & 0xFF, a >> 8 & 0xFF, a >> 16 & 0xFF, a >> 24}; });
  t.routed("mov.unpack2.b64", [](u64 a) { return Two{u32(a), u32(a >> 32)}; });
  t.routed("mov.unpack4.b64", [](u64 a) { return Four{u16(a), u16(a >> 16), u16(a >> 32), u16(a >> 48)}; });
}

template <class T, class F>
void add_pair(FormTable& t, const std::string& name, F) {
  t.routed(name + suffix<T>() + "x2",
           [](u32 a, u32 b) { return u16(F{}(T(a), T(b))) | u32(u16(F{}(T(a >> 16), T(b >> 16)))) << 16; });
}

template <class T>
void add_pairs(FormTable& t) {
  add_pair<T>(t, "add", [](int a, int b) { return a + b; });
  add_pair<T>(t, "min", [](int a, int b) { return std::min(a, b); });
  add_pair<T>(t, "max", [](int a, int b) { return std::max(a, b); });
  if constexpr (std::is_signed_v<T>) {
    add_pair<T>(t, "min.relu", [](int a, int b) { return std::max(std::min(a, b), 0); });
    add_pair<T>(t, "max.relu", [](int a, int b) { return std::max({a, b, 0}); });
  }
}

}  // namespace

void add_integer_forms(FormTable& t) {
  add_arithmetic<u16, u32>(t);
  add_arithmetic<i16, i32>(t);
  add_arithmetic<u32, u64>(t);
  add_arithmetic<i32, i64>(t);
  add_arithmetic<u64, unsigned __int128>(t);
  add_arithmetic<i64, __int128>(t);
  add_pairs<u16>(t);
  add_pairs<i16>(t);
  add_bitwise<u16>(t);
  add_bitwise<u32>(t);
  add_bitwise<u64>(t);
  add_bit_fields<u32>(t);
  add_bit_fields<u64>(t);
  add_word_forms(t);
  add_carrying<u32>(t);
  add_carrying<i32>(t);
  add_packing(t);
  [&]<int... kWidth>(std::integer_sequence<int, kWidth...>) {
    ((add_saturating_pack<kWidth, false>(t), add_saturating_pack<kWidth, true>(t)), ...);
  }(std::integer_sequence<int, 4, 8, 16>{});
  t.routed("and.pred", [](bool a, bool b) { return bool(a & b); });
  t.routed("or.pred", [](bool a, bool b) { return bool(a | b); });
  t.add("xor.pred", [](bool a, bool b) { return a != b; });
  t.add("not.pred", [](bool a) { return !a; });
  t.add("mov.pred", [](bool a) { return a; });
}

}  // namespace ws
