// Executes the forms of alu_forms() on a warp's registers, and follows unwritten bytes through them.
#pragma once

#include "forms.h"
#include "state.h"

namespace ws {

class Arithmetic {
 public:
  // The seed picks the errors of the .approx instructions.
  explicit Arithmetic(u32 seed) : forms_(alu_forms().data()), seed_(seed) {}

  // Most of a kernel's instructions come here, so the interpreter inlines it.
  [[gnu::always_inline]] void compute(const Execution& exec) const {
    const Instr& in = exec.in;
    Warp& warp = exec.warp;
    const Lanes* sources[kMaxSourceWords];
    Mask tainted = 0;
    for (int i = 0; i < in.ns; ++i) {
      sources[i] = &exec.source(i);
      if (in.s[i] >= 0) tainted |= warp.taints[in.s[i]].lanes();
    }
    Lanes results[kMaxResultWords];
    run(in, sources, results);
    if (tainted & exec.lanes) spread_taint(exec, sources);
    else
      for (int i = 0; i < in.nd; ++i) warp.set_taint(in.d[i], exec.lanes, {});
    for (int i = 0; i < in.nd; ++i) warp.set_value(in.d[i], exec.lanes, results[i]);
  }

 private:
  void run(const Instr& in, const Lanes* const* sources, Lanes* results) const {
    const AluForm& form = forms_[in.form];
    if (in.has(Flag::Flush) || in.has(Flag::Saturate)) run_modified(in, sources, results);
    else form.run(sources, results, {seed_, form.mode});
  }
  void run_modified(const Instr& in, const Lanes* const* sources, Lanes* results) const;
  void spread_taint(const Execution& exec, const Lanes* const* sources) const;

  const AluForm* const forms_;
  const u32 seed_;
};

}  // namespace ws
