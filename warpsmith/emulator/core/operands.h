// Operands whose values matter, so that it is a finding if nothing wrote them.
#pragma once

#include "state.h"

namespace ws {

[[gnu::cold]] void report_unwritten(Findings& findings, const Execution& exec, u32 origin, Action use);

// Of the low `bytes` of the slot, in the execution's lanes.
inline void require_written(Findings& findings, const Execution& exec, Slot slot, Action use, int bytes = 4) {
  if (slot < 0 || !exec.warp.tainted_slots) return;
  const Taint& taint = exec.warp.taints[slot];
  Mask lanes = 0;
  for (int i = 0; i < bytes; ++i) lanes |= taint.bytes[i] & exec.lanes;
  if (lanes) report_unwritten(findings, exec.only(lanes), taint.origin, use);
}

// Calls `visit` with each set of lanes whose sources are all the same.
template <class F>
void each_alike(const Execution& exec, F&& visit) {
  for (Mask rest = exec.lanes; rest;) {
    Mask alike = rest;
    for (int i = 0; i < exec.in.ns && !std::has_single_bit(alike); ++i) {
      const Lanes& values = exec.source(i);
      alike &= lanes_where([&, first = values[first_lane(rest)]](int lane) { return values[lane] == first; });
    }
    rest &= ~alike;
    visit(exec.only(alike));
  }
}

// An operand of the first lane. C++ evaluates a call's arguments in no fixed order, and findings come in the order of
// these reads, so make at most one in each call.
u32 scalar(Findings& findings, const Execution& exec, int operand);
u64 wide_scalar(Findings& findings, const Execution& exec, int operand);

}  // namespace ws
