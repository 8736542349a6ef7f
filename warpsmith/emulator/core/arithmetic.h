// Executes the forms of alu_forms() on a warp's registers, and follows unwritten bytes through them.
#pragma once

#include "forms.h"
#include "state.h"

namespace ws {

class Arithmetic {
 public:
  // The seed picks the errors of the .approx instructions.
  explicit Arithmetic(u32 seed) : forms_(alu_forms().data()), seed_(seed) {}

  void compute(const Execution& exec) const;

  // Most of a kernel's instructions come here. Returns the first that is not plain, has one of the `stopping` flags, or
  // involves an unwritten value.
  [[gnu::always_inline]] const Instr* compute_plain(Warp& warp, const Instr* in, u32 stopping) const {
    const RegisterFile file{warp.registers.data(), warp.constants};
    const AluForm* const forms = forms_;
    const bool any_taint = warp.tainted_slots;
    for (; in->plain && !(in->flags & stopping) && !(any_taint && has_taint(warp, *in)); ++in)
      forms[in->form].run(in->s.data(), in->d.data(), file, {seed_, forms[in->form].mode});
    return in;
  }

 private:
  static bool has_taint(const Warp& warp, const Instr& in) {
    Mask lanes = 0;
    for (int i = 0; i < in.ns; ++i) lanes |= in.s[i] < 0 ? 0 : warp.taints[in.s[i]].lanes();
    for (int i = 0; i < in.nd; ++i) lanes |= warp.taints[in.d[i]].lanes();
    return lanes;
  }

  // An instruction's sources, and then its results.
  struct Scratch {
    Lanes words[kMaxSourceWords + kMaxResultWords];
    Lanes* results() { return words + kMaxSourceWords; }
  };
  void run(const Instr& in, Scratch& scratch) const;
  void spread_taint(const Execution& exec) const;

  const AluForm* const forms_;
  const u32 seed_;
};

}  // namespace ws
