#include "alu.h"

namespace ws {
namespace {

void count_words(const std::string& letters, u8& words, u8& f32_words) {
  for (char letter : letters)
    for (int n = letter == 'l' || letter == 'F' || letter == 'd' ? 2 : 1; n > 0; --n)
      f32_words |= u8(letter == 'f' || letter == 'F') << words++;
}

template <class T, class F>
AtomicForm atomic(const std::string& name, F, u8 operands = 1) {
  return {name, sizeof(T), operands, [](u64 old, u64 a, u64 b) { return u64(T(F{}(T(old), T(a), T(b)))); }};
}

template <class U, class S>
void add_integer_atomics(std::vector<AtomicForm>& forms) {
  const std::string bits = ".b" + std::to_string(8 * sizeof(U));
  for (const auto& type : {suffix<U>(), suffix<S>()})
    forms.push_back(atomic<U>("add" + type, [](U old, U a, U) { return old + a; }));
  forms.push_back(atomic<U>("min" + suffix<U>(), [](U old, U a, U) { return std::min(old, a); }));
  forms.push_back(atomic<U>("max" + suffix<U>(), [](U old, U a, U) { return std::max(old, a); }));
  forms.push_back(atomic<S>("min" + suffix<S>(), [](S old, S a, S) { return std::min(old, a); }));
  forms.push_back(atomic<S>("max" + suffix<S>(), [](S old, S a, S) { return std::max(old, a); }));
  forms.push_back(atomic<U>("and" + bits, [](U old, U a, U) { return old & a; }));
  forms.push_back(atomic<U>("or" + bits, [](U old, U a, U) { return old | a; }));
  forms.push_back(atomic<U>("xor" + bits, [](U old, U a, U) { return old ^ a; }));
  forms.push_back(atomic<U>("exch" + bits, [](U, U a, U) { return a; }));
  forms.push_back(atomic<U>("cas" + bits, [](U old, U a, U b) { return old == a ? b : old; }, 2));
}

template <class H>
void add_half_atomics(std::vector<AtomicForm>& forms) {
  static constexpr auto sum = [](u32 a, u32 b) {
    return H::from(sticky_sum(low_half<H>(a).value(), low_half<H>(b).value()));
  };
  forms.push_back(atomic<u16>("add.noftz" + suffix<H>(), [](u16 old, u16 a, u16) { return sum(old, a).bits; }));
  forms.push_back(atomic<u32>("add.noftz" + suffix<H>() + "x2",
                              [](u32 old, u32 a, u32) { return pair_of(sum(old, a), sum(old >> 16, a >> 16)); }));
}

}  // namespace

void FormTable::push(AluForm form) {
  count_words(form.results, form.result_words, form.f32_results);
  count_words(form.sources, form.source_words, form.f32_sources);
  forms.push_back(std::move(form));
}

const std::vector<AluForm>& alu_forms() {
  static const std::vector<AluForm> forms = [] {
    FormTable table;
    add_integer_forms(table);
    add_float_forms(table);
    add_approximate_forms(table);
    add_conversion_forms(table);
    add_narrow_forms(table);
    return table.forms;
  }();
  return forms;
}

const std::vector<AtomicForm>& atomic_forms() {
  static const std::vector<AtomicForm> forms = [] {
    std::vector<AtomicForm> all;
    add_integer_atomics<u32, i32>(all);
    add_integer_atomics<u64, i64>(all);
    add_half_atomics<F16>(all);
    add_half_atomics<Bf16>(all);
    all.push_back(atomic<u16>("cas.b16", [](u16 old, u16 a, u16 b) { return old == a ? b : old; }, 2));
    all.push_back(atomic<u32>("inc.u32", [](u32 old, u32 a, u32) { return old >= a ? 0 : old + 1; }));
    all.push_back(atomic<u32>("dec.u32", [](u32 old, u32 a, u32) { return old == 0 || old > a ? a : old - 1; }));
    all.push_back(atomic<u32>("add.f32", [](u32 old, u32 a, u32) {
      const float sum = std::bit_cast<float>(flush_subnormal(old)) + std::bit_cast<float>(flush_subnormal(a));
      return flush_subnormal(std::bit_cast<u32>(sum));
    }));
    all.push_back(atomic<u64>("add.f64", [](u64 old, u64 a, u64) {
      return std::bit_cast<u64>(std::bit_cast<double>(old) + std::bit_cast<double>(a));
    }));
    return all;
  }();
  return forms;
}

void run_form(const AluForm& form, u16 flags, const Lanes* const* sources, Lanes* results, u32 seed) {
  if (!(flags & (kFlush | kSaturate))) return form.run(sources, results, {seed, form.mode});
  Lanes flushed[kMaxSourceWords];
  const Lanes* inputs[kMaxSourceWords];
  for (int i = 0; i < form.source_words; ++i) {
    inputs[i] = sources[i];
    if (!(flags & kFlush) || !(form.f32_sources >> i & 1)) continue;
    for (int lane = 0; lane < kLanes; ++lane) flushed[i][lane] = flush_subnormal(sources[i]->v[lane]);
    inputs[i] = &flushed[i];
  }
  form.run(inputs, results, {seed, form.mode});
  for (int i = 0; i < form.result_words; ++i) {
    if (!(form.f32_results >> i & 1)) continue;
    if (flags & kFlush)
      for (u32& word : results[i].v) word = flush_subnormal(word);
    if (flags & kSaturate)
      for (u32& word : results[i].v) {
        const float value = std::bit_cast<float>(word);
        word = std::bit_cast<u32>(value > 0 ? std::min(value, 1.0f) : 0.0f);
      }
  }
}

}  // namespace ws
