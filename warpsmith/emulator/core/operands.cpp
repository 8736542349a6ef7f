#include "operands.h"

namespace ws {

void report_unwritten(Findings& findings, const Execution& exec, u32 origin, Action use) {
  if (origin == kNoOrigin) return findings.report(Problem::UnwrittenRegister, {exec.site(use)});
  const Execution source = Execution::of(exec.warp, {origin, exec.lanes});
  if (source.in.op == Op::Collective)
    findings.report(Problem::UnwrittenLane, {source.site(Action::Shuffle), exec.site(use)});
  else findings.report(Problem::Unwritten, {source.site(Action::Read), exec.site(use)});
}

u32 scalar(Findings& findings, const Execution& exec, int operand) {
  require_written(findings, exec, exec.in.s[operand], Action::Operand);
  return exec.source(operand)[first_lane(exec.lanes)];
}

u64 wide_scalar(Findings& findings, const Execution& exec, int operand) {
  const u32 low = scalar(findings, exec, operand);
  return low | u64(scalar(findings, exec, operand + 1)) << 32;
}

}  // namespace ws
