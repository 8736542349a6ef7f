// The table of instruction forms that work lane by lane. Each is one named lambda over scalars;
// its parameter types give the operand types that the PTX lowering checks against.
#pragma once

#include <string>
#include <type_traits>
#include <utility>

#include "floats.h"

namespace ws {

// A lambda that takes this first sees the run's seed and the form's rounding mode.
struct Context {
  u32 seed;
  Round mode;
};

struct F32x2 { float low, high; };

constexpr int kMaxResultWords = 4, kMaxSourceWords = 6;

// How unwritten bytes of the sources reach the result.
enum class Spread : u8 {
  Whole,   // any spoils all of it
  Routed,  // only where they land: moves, masks, selects and packed pairs
};

struct AluForm {
  std::string name;
  // A letter an operand: p predicate, w up to 32 bits, l 64 bits, f f32, F f32x2, d f64.
  std::string results, sources;
  void (*run)(const Lanes* const* sources, Lanes* results, Context context);
  Round mode;
  Spread spread;
  u8 result_words = 0, source_words = 0;
  u8 f32_results = 0, f32_sources = 0;  // a bit a word, for .ftz and .sat
};

struct AtomicForm {
  std::string name;
  u8 width, operands;
  u64 (*apply)(u64 old, u64 a, u64 b);
};

const std::vector<AluForm>& alu_forms();
const std::vector<AtomicForm>& atomic_forms();

// Runs a form on all lanes, with the .ftz and .sat of `flags`.
void run_form(const AluForm& form, u16 flags, const Lanes* const* sources, Lanes* results, u32 seed);

template <class T>
struct Operand {
  static constexpr int words = std::is_same_v<T, Context> ? 0 : sizeof(T) > 4 ? 2 : 1;

  static std::string letters() {
    if constexpr (words == 0) return "";
    if constexpr (std::is_same_v<T, bool>) return "p";
    if constexpr (std::is_same_v<T, float>) return "f";
    if constexpr (std::is_same_v<T, F32x2>) return "F";
    if constexpr (std::is_same_v<T, double>) return "d";
    return words == 2 ? "l" : "w";
  }

  static T get(const Lanes* const* from, int lane, Context context) {
    auto word = [&](int index) { return from[index]->v[lane]; };
    if constexpr (words == 0) return context;
    else if constexpr (std::is_same_v<T, bool>) return word(0) & 1;
    else if constexpr (std::is_same_v<T, F32x2>) return {std::bit_cast<float>(word(0)), std::bit_cast<float>(word(1))};
    else if constexpr (words == 2) return std::bit_cast<T>(word(0) | u64(word(1)) << 32);
    else if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(word(0));
    else if constexpr (std::is_integral_v<T>) return T(word(0));
    else return T{u16(word(0))};
  }

  static void put(Lanes* to, int lane, T value) {
    if constexpr (std::is_same_v<T, float>) {
      to[0][lane] = value != value ? 0x7FFFFFFF : std::bit_cast<u32>(value);  // the GPU has one NaN
    } else if constexpr (std::is_same_v<T, F32x2>) {
      Operand<float>::put(to, lane, value.low);
      Operand<float>::put(to + 1, lane, value.high);
    } else if constexpr (words == 2) {
      to[0][lane] = u32(std::bit_cast<u64>(value));
      to[1][lane] = u32(std::bit_cast<u64>(value) >> 32);
    } else if constexpr (std::is_integral_v<T>) {
      to[0][lane] = u32(value);
    } else {
      to[0][lane] = value.bits;
    }
  }
};

// Several results, as an unpacking move has.
template <size_t N>
struct Operand<std::array<u32, N>> {
  static std::string letters() { return std::string(N, 'w'); }
  static void put(Lanes* to, int lane, std::array<u32, N> value) {
    for (size_t i = 0; i < N; ++i) to[i][lane] = value[i];
  }
};

class FormTable {
 public:
  template <class F>
  void add(const std::string& name, F, Spread spread = Spread::Whole, Round mode = Round::Nearest) {
    describe<F>(name, &F::operator(), spread, mode);
  }

  template <class F>
  void routed(const std::string& name, F function) { add(name, function, Spread::Routed); }

  // One form a rounding mode, named prefix + {.rn, .rz, .rm, .rp} + suffix.
  template <class F>
  void rounded(const std::string& prefix, const std::string& suffix, F function, Round first = Round::Nearest) {
    static const char* const names[] = {".rn", ".rz", ".rm", ".rp"};
    for (int mode = int(first); mode < 4; ++mode)
      add(prefix + names[mode] + suffix, function, Spread::Whole, Round(mode));
  }

  std::vector<AluForm> forms;

 private:
  template <class... A>
  static constexpr int words_before(size_t index) {
    int total = 0;
    size_t at = 0;
    ((total += at++ < index ? Operand<A>::words : 0), ...);
    return total;
  }

  template <class F, class R, class... A>
  [[gnu::flatten]] static void run(const Lanes* const* sources, Lanes* results, Context context) {
    [&]<size_t... I>(std::index_sequence<I...>) {
#pragma GCC ivdep
      for (int lane = 0; lane < kLanes; ++lane)
        Operand<R>::put(results, lane, F{}(Operand<A>::get(sources + words_before<A...>(I), lane, context)...));
    }(std::index_sequence_for<A...>{});
  }

  template <class F, class R, class... A>
  void describe(const std::string& name, R (F::*)(A...) const, Spread spread, Round mode) {
    static_assert((Operand<A>::words + ...) <= kMaxSourceWords);
    push({name, Operand<R>::letters(), (Operand<A>::letters() + ...), &run<F, R, A...>, mode, spread});
  }

  void push(AluForm form);
};

template <class T>
std::string suffix() {
  if constexpr (std::is_same_v<T, float>) return ".f32";
  else if constexpr (std::is_same_v<T, double>) return ".f64";
  else if constexpr (std::is_same_v<T, F16>) return ".f16";
  else if constexpr (std::is_same_v<T, Bf16>) return ".bf16";
  else return (std::is_signed_v<T> ? ".s" : ".u") + std::to_string(8 * sizeof(T));
}

template <class H> H low_half(u32 pair) { return {u16(pair)}; }
template <class H> H high_half(u32 pair) { return {u16(pair >> 16)}; }
template <class H> u32 pair_of(H low, H high) { return low.bits | u32(high.bits) << 16; }

void add_integer_forms(FormTable& table);
void add_float_forms(FormTable& table);
void add_approximate_forms(FormTable& table);
void add_conversion_forms(FormTable& table);
void add_narrow_forms(FormTable& table);

}  // namespace ws
