// The table of atomic operations, which reductions and multimem loads use too.
#include "floats.h"

namespace ws {
namespace {

template <class T, class F>
AtomicForm atomic_form(AtomicOp op, AtomicType type, F) {
  return {op, type, sizeof(T), [](u64 old, u64 a, u64 b) { return u64(T(F{}(T(old), T(a), T(b)))); }};
}

template <class T, class Bits>
Bits sum_of_bits(Bits old, Bits operand) {
  const T a = std::bit_cast<T>(old), b = std::bit_cast<T>(operand);
  return std::bit_cast<Bits>(with_fixed_nan(a + b, a, b));
}

template <class U, class S>
void add_integer_atomics(std::vector<AtomicForm>& forms, AtomicType bits, AtomicType unsigned_type,
                         AtomicType signed_type) {
  using enum AtomicOp;
  for (const AtomicType type : {unsigned_type, signed_type})
    forms.push_back(atomic_form<U>(Add, type, [](U old, U a, U) { return old + a; }));
  forms.push_back(atomic_form<U>(Min, unsigned_type, [](U old, U a, U) { return std::min(old, a); }));
  forms.push_back(atomic_form<U>(Max, unsigned_type, [](U old, U a, U) { return std::max(old, a); }));
  forms.push_back(atomic_form<S>(Min, signed_type, [](S old, S a, S) { return std::min(old, a); }));
  forms.push_back(atomic_form<S>(Max, signed_type, [](S old, S a, S) { return std::max(old, a); }));
  forms.push_back(atomic_form<U>(And, bits, [](U old, U a, U) { return old & a; }));
  forms.push_back(atomic_form<U>(Or, bits, [](U old, U a, U) { return old | a; }));
  forms.push_back(atomic_form<U>(Xor, bits, [](U old, U a, U) { return old ^ a; }));
  forms.push_back(atomic_form<U>(Exch, bits, [](U, U a, U) { return a; }));
  forms.push_back(atomic_form<U>(Cas, bits, [](U old, U a, U b) { return old == a ? b : old; }));
}

template <class H>
void add_half_atomics(std::vector<AtomicForm>& forms, AtomicType one, AtomicType pair) {
  static constexpr auto sum = [](u32 a, u32 b) {
    return H::from(sticky_sum(low_half<H>(a).value(), low_half<H>(b).value()));
  };
  forms.push_back(atomic_form<u16>(AtomicOp::Add, one, [](u16 old, u16 a, u16) { return sum(old, a).bits; }));
  forms.push_back(atomic_form<u32>(AtomicOp::Add, pair,
                                   [](u32 old, u32 a, u32) { return pair_of(sum(old, a), sum(old >> 16, a >> 16)); }));
}

}  // namespace

const std::vector<AtomicForm>& atomic_forms() {
  static const std::vector<AtomicForm> forms = [] {
    using enum AtomicOp;
    using Type = AtomicType;
    std::vector<AtomicForm> all;
    add_integer_atomics<u32, i32>(all, Type::B32, Type::U32, Type::S32);
    add_integer_atomics<u64, i64>(all, Type::B64, Type::U64, Type::S64);
    add_half_atomics<F16>(all, Type::F16, Type::F16x2);
    add_half_atomics<Bf16>(all, Type::Bf16, Type::Bf16x2);
    all.push_back(atomic_form<u16>(Cas, Type::B16, [](u16 old, u16 a, u16 b) { return old == a ? b : old; }));
    all.push_back(atomic_form<u32>(Inc, Type::U32, [](u32 old, u32 a, u32) { return old >= a ? 0 : old + 1; }));
    all.push_back(
        atomic_form<u32>(Dec, Type::U32, [](u32 old, u32 a, u32) { return old == 0 || old > a ? a : old - 1; }));
    all.push_back(atomic_form<u32>(Add, Type::F32, [](u32 old, u32 a, u32) {
      return flush_subnormal(sum_of_bits<float>(flush_subnormal(old), flush_subnormal(a)));
    }));
    all.push_back(atomic_form<u64>(Add, Type::F64, [](u64 old, u64 a, u64) { return sum_of_bits<double>(old, a); }));
    return all;
  }();
  return forms;
}

void AtomicForm::reduce(u8* to, const u8* from, u64 bytes) const {
  for (u64 at = 0; at + width <= bytes; at += width) {
    u64 old = 0, operand = 0;
    std::memcpy(&old, to + at, width);
    std::memcpy(&operand, from + at, width);
    old = apply(old, operand, 0);
    std::memcpy(to + at, &old, width);
  }
}

}  // namespace ws
