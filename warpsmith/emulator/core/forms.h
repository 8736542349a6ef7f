// The forms of arithmetic and atomic instructions. alu*.cpp and atomics.cpp hold their tables.
#pragma once

#include <string>

#include "program.h"

namespace ws {

enum class Round : u32 { Nearest, Zero, Down, Up };

// A form's lambda that takes this first sees the run's seed and the form's rounding mode.
struct Context {
  u32 seed;
  Round mode;
};

constexpr int kMaxResultWords = 4, kMaxSourceWords = 6;

// How unwritten bytes of the sources reach the result.
enum class Spread : u8 {
  Whole,   // any spoils all of it
  Routed,  // only where they land: moves, masks, selects and packed pairs
};

struct RegisterFile {
  Lanes* registers;
  const Lanes* constants;
  const Lanes& read(Slot slot) const { return *(slot < 0 ? constants + ~slot : registers + slot); }
};

struct AluForm {
  std::string name;
  // A letter an operand: p predicate, w up to 32 bits, l 64 bits, f f32, F f32x2, d f64.
  const char *results, *sources;
  void (*run)(const Slot* sources, const Slot* results, RegisterFile file, Context context);
  Round mode;
  Spread spread;
  u8 result_words = 0, source_words = 0;
  u8 f32_results = 0, f32_sources = 0;  // a bit a word, for .ftz and .sat
  bool moves = false;                   // it only copies bits, so ptxas may need no instruction for it
};

constexpr int words_of(char letter) { return letter == 'l' || letter == 'F' || letter == 'd' ? 2 : 1; }

WS_SPELLED_ENUM(AtomicType, u8, "b16 b32 b64 u32 s32 u64 s64 noftz.f16 noftz.f16x2 noftz.bf16 noftz.bf16x2 f32 f64",
                B16, B32, B64, U32, S32, U64, S64, F16, F16x2, Bf16, Bf16x2, F32, F64);

struct AtomicForm {
  AtomicOp op;
  AtomicType type;
  u8 width;
  u64 (*apply)(u64 old, u64 a, u64 b);

  int operands() const { return op == AtomicOp::Cas ? 2 : 1; }
  // Applies it to each element of `to`, with the same element of `from`.
  void reduce(u8* to, const u8* from, u64 bytes) const;
};

const std::vector<AluForm>& alu_forms();
const std::vector<AtomicForm>& atomic_forms();

}  // namespace ws
