#include "arithmetic.h"

#include "floats.h"

namespace ws {

// With .ftz or .sat.
void Arithmetic::run_modified(const Instr& in, const Lanes* const* sources, Lanes* results) const {
  const AluForm& form = forms_[in.form];
  Lanes flushed[kMaxSourceWords];
  const Lanes* inputs[kMaxSourceWords];
  for (int i = 0; i < form.source_words; ++i) {
    inputs[i] = sources[i];
    if (!in.has(Flag::Flush) || !(form.f32_sources >> i & 1)) continue;
    for (int lane = 0; lane < kLanes; ++lane) flushed[i][lane] = flush_subnormal(sources[i]->v[lane]);
    inputs[i] = &flushed[i];
  }
  form.run(inputs, results, {seed_, form.mode});
  for (int i = 0; i < form.result_words; ++i) {
    if (!(form.f32_results >> i & 1)) continue;
    if (in.has(Flag::Flush))
      for (u32& word : results[i].v) word = flush_subnormal(word);
    if (in.has(Flag::Saturate))
      for (u32& word : results[i].v) {
        const float value = std::bit_cast<float>(word);
        word = std::bit_cast<u32>(value > 0 ? std::min(value, 1.0f) : 0.0f);
      }
  }
}

// For a routed form, the spoiled bytes are those that change when the unwritten ones do.
void Arithmetic::spread_taint(const Execution& exec, const Lanes* const* sources) const {
  const Instr& in = exec.in;
  const AluForm& form = forms_[in.form];
  Lanes filled[2][kMaxSourceWords], results[2][kMaxResultWords];
  const Lanes* probes[2][kMaxSourceWords];
  Taint whole;
  for (int i = 0; i < in.ns; ++i) {
    const Taint taint = exec.warp.taint(in.s[i]);
    if (taint.lanes() & exec.lanes) whole.origin = taint.origin;
    for (Mask& byte : whole.bytes) byte |= taint.lanes();
    for (int lane = 0; lane < kLanes; ++lane) {
      u32 bits = 0;
      for (int byte = 0; byte < 4; ++byte) bits |= (taint.bytes[byte] >> lane & 1) * 0xFFu << 8 * byte;
      filled[0][i][lane] = sources[i]->v[lane] & ~bits;
      filled[1][i][lane] = sources[i]->v[lane] | bits;
    }
    for (int k = 0; k < 2; ++k) probes[k][i] = &filled[k][i];
  }
  if (form.spread == Spread::Routed)
    for (int k = 0; k < 2; ++k) run(in, probes[k], results[k]);
  for (int i = 0; i < in.nd; ++i) {
    Taint taint = whole;
    for (int byte = 0; byte < 4 && form.spread == Spread::Routed; ++byte)
      taint.bytes[byte] =
          lanes_where([&](int lane) { return (results[0][i][lane] ^ results[1][i][lane]) >> 8 * byte & 0xFF; });
    exec.warp.set_taint(in.d[i], exec.lanes, taint);
  }
}

}  // namespace ws
