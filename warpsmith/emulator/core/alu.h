// The table of instruction forms that work lane by lane. Each is one named lambda over scalars;
// its parameter types give the operand types that the PTX lowering checks against.
#pragma once

#include <string>
#include <type_traits>
#include <utility>

#include "floats.h"

namespace ws {

struct F32x2 {
  float low, high;
};

template <class T>
struct Operand {
  static constexpr int words = std::is_same_v<T, Context> ? 0 : sizeof(T) > 4 ? 2 : 1;

  static constexpr char letter = std::is_same_v<T, bool>     ? 'p'
                                 : std::is_same_v<T, float>  ? 'f'
                                 : std::is_same_v<T, F32x2>  ? 'F'
                                 : std::is_same_v<T, double> ? 'd'
                                 : words == 2                ? 'l'
                                                             : 'w';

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

  static void put(Lanes* const* to, int lane, T value) {
    if constexpr (std::is_same_v<T, float>) {
      to[0]->v[lane] = value != value ? 0x7FFFFFFF : std::bit_cast<u32>(value);  // the GPU has one NaN
    } else if constexpr (std::is_same_v<T, F32x2>) {
      Operand<float>::put(to, lane, value.low);
      Operand<float>::put(to + 1, lane, value.high);
    } else if constexpr (words == 2) {
      to[0]->v[lane] = u32(std::bit_cast<u64>(value));
      to[1]->v[lane] = u32(std::bit_cast<u64>(value) >> 32);
    } else if constexpr (std::is_integral_v<T>) {
      to[0]->v[lane] = u32(value);
    } else {
      to[0]->v[lane] = value.bits;
    }
  }
};

// Several results, as an unpacking move has.
template <size_t N>
struct Operand<std::array<u32, N>> {
  static void put(Lanes* const* to, int lane, std::array<u32, N> value) {
    for (size_t i = 0; i < N; ++i) to[i]->v[lane] = value[i];
  }
};

// The operands' letters, as a string.
template <class... T>
constexpr char kLetters[] = {Operand<T>::letter..., 0};
template <class... T>
constexpr const char* kLettersOf = kLetters<T...>;
template <class... T>
constexpr const char* kLettersOf<Context, T...> = kLetters<T...>;
template <size_t N>
constexpr const char* kLettersOf<std::array<u32, N>> = &"wwww"[kMaxResultWords - N];

// The code that fills it runs once, and is marked cold so that the compiler spends little time on it.
class FormTable {
 public:
  template <class F>
  void add(const std::string& name, F, Spread spread = Spread::Whole, Round mode = Round::Nearest) {
    push(name, kCode<F>, spread, mode);
  }

  template <class F>
  void routed(const std::string& name, F) {
    push(name, kCode<F>, Spread::Routed, Round::Nearest);
  }

  // One form a rounding mode, named prefix + {.rn, .rz, .rm, .rp} + suffix.
  template <class F>
  void rounded(const char* prefix, const std::string& suffix, F, Round first = Round::Nearest) {
    push_rounded(prefix, "", suffix, kCode<F>, first);
  }

  // The same for cvt with {.rni, .rzi, .rmi, .rpi}.
  template <class F>
  void rounded_to_integer(const std::string& suffix, F) {
    push_rounded("cvt", "i", suffix, kCode<F>, Round::Nearest);
  }

  std::vector<AluForm> forms;

 private:
  struct Code {
    const char *results, *sources;
    decltype(AluForm::run) run;
  };

  template <class... A>
  static constexpr int words_before(size_t index) {
    int total = 0;
    size_t at = 0;
    ((total += at++ < index ? Operand<A>::words : 0), ...);
    return total;
  }

  template <class F, class R, class... A>
  [[gnu::flatten]] static void run(const Slot* s, const Slot* d, RegisterFile file, Context context) {
    constexpr int kSources = (Operand<A>::words + ...), kResults = (sizeof(R) + 3) / 4;
    const Lanes* sources[kSources];
    Lanes* results[kResults];
    for (int i = 0; i < kSources; ++i) sources[i] = &file.read(s[i]);
    for (int i = 0; i < kResults; ++i) results[i] = file.registers + d[i];
    [&]<size_t... I>(std::index_sequence<I...>) {
#pragma GCC ivdep
      for (int lane = 0; lane < kLanes; ++lane)
        Operand<R>::put(results, lane, F{}(Operand<A>::get(sources + words_before<A...>(I), lane, context)...));
    }(std::index_sequence_for<A...>{});
  }

  template <class F, class R, class... A>
  static constexpr Code describe(R (F::*)(A...) const) {
    static_assert((Operand<A>::words + ...) <= kMaxSourceWords);
    return {kLettersOf<R>, kLettersOf<A...>, &run<F, R, A...>};
  }

  template <class F>
  static constexpr Code kCode = describe<F>(&F::operator());

  [[gnu::cold, gnu::noinline]] void push(const std::string& name, const Code& code, Spread spread, Round mode);
  [[gnu::cold, gnu::noinline]] void push_rounded(const char* prefix, const char* letter, const std::string& suffix,
                                                 const Code& code, Round first);
};

template <class T>
[[gnu::cold, gnu::noinline]] std::string suffix() {
  if constexpr (std::is_same_v<T, float>) return ".f32";
  else if constexpr (std::is_same_v<T, double>) return ".f64";
  else if constexpr (std::is_same_v<T, F16>) return ".f16";
  else if constexpr (std::is_same_v<T, Bf16>) return ".bf16";
  else return (std::is_signed_v<T> ? ".s" : ".u") + std::to_string(8 * sizeof(T));
}

void add_integer_forms(FormTable& table);
void add_float_forms(FormTable& table);
void add_approximate_forms(FormTable& table);
void add_conversion_forms(FormTable& table);
void add_narrow_forms(FormTable& table);

}  // namespace ws
