#include "arithmetic.h"

#include "floats.h"

namespace ws {

void Arithmetic::compute(const Execution& exec) const {
  const Instr& in = exec.in;
  Warp& warp = exec.warp;
  Scratch scratch;
  Mask tainted = 0;
  for (int i = 0; i < in.ns; ++i) {
    copy(exec.source(i), scratch.words[i]);
    if (warp.tainted_slots) tainted |= warp.taint(in.s[i]).lanes();
  }
  run(in, scratch);
  if (tainted & exec.lanes) spread_taint(exec);
  else
    for (int i = 0; i < in.nd; ++i) warp.set_taint(in.d[i], exec.lanes, {});
  for (int i = 0; i < in.nd; ++i) warp.set_value(in.d[i], exec.lanes, scratch.results()[i]);
}

// With any .ftz or .sat.
void Arithmetic::run(const Instr& in, Scratch& scratch) const {
  static constexpr Slot kInOrder[kMaxSourceWords + kMaxResultWords] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9};
  const AluForm& form = forms_[in.form];
  auto flush = [&](Lanes* words, u32 which) {
    each_lane(in.has(Flag::Flush) ? which : 0, [&](int i) {
      for (u32& word : words[i].v) word = flush_subnormal(word);
    });
  };
  flush(scratch.words, form.f32_sources);
  form.run(kInOrder, kInOrder + kMaxSourceWords, {scratch.words, nullptr}, {seed_, form.mode});
  flush(scratch.results(), form.f32_results);
  each_lane(in.has(Flag::Saturate) ? form.f32_results : 0, [&](int i) {
    for (u32& word : scratch.results()[i].v) {
      const float value = std::bit_cast<float>(word);
      word = std::bit_cast<u32>(value > 0 ? std::min(value, 1.0f) : 0.0f);
    }
  });
}

// For a routed form, the spoiled bytes are those that change when the unwritten ones do.
void Arithmetic::spread_taint(const Execution& exec) const {
  const Instr& in = exec.in;
  const bool routed = forms_[in.form].spread == Spread::Routed;
  Scratch cleared, filled;
  Taint whole;
  for (int i = 0; i < in.ns; ++i) {
    const Taint taint = exec.warp.taint(in.s[i]);
    if (taint.lanes() & exec.lanes) whole.origin = taint.origin;
    for (Mask& byte : whole.bytes) byte |= taint.lanes();
    const Lanes& source = exec.source(i);
    for (int lane = 0; lane < kLanes && routed; ++lane) {
      u32 bits = 0;
      for (int byte = 0; byte < 4; ++byte) bits |= taint.bytes[byte] & kLaneBits[lane] ? 0xFFu << 8 * byte : 0;
      cleared.words[i][lane] = source[lane] & ~bits;
      filled.words[i][lane] = source[lane] | bits;
    }
  }
  if (routed) run(in, cleared), run(in, filled);
  for (int i = 0; i < in.nd; ++i) {
    Taint taint = whole;
    for (int byte = 0; byte < 4 && routed; ++byte)
      taint.bytes[byte] = lanes_where(
          [&](int lane) { return (cleared.results()[i][lane] ^ filled.results()[i][lane]) >> 8 * byte & 0xFF; });
    exec.warp.set_taint(in.d[i], exec.lanes, taint);
  }
}

}  // namespace ws
