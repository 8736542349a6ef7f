#include "operands.h"

namespace ws {

void report_unwritten(Findings& findings, const Step& step, u32 origin, Action use) {
  if (origin == kNoOrigin) return findings.report(Problem::UnwrittenRegister, {step.site(use)});
  const Step source = Step::of(step.warp, {origin, step.lanes});
  if (source.in.op == Op::Collective)
    findings.report(Problem::UnwrittenLane, {source.site(Action::Shuffle), step.site(use)});
  else findings.report(Problem::Unwritten, {source.site(Action::Read), step.site(use)});
}

u32 scalar(Findings& findings, const Step& step, int operand) {
  require_written(findings, step, step.in.s[operand], Action::Operand);
  return step.source(operand)[first_lane(step.lanes)];
}

u64 wide_scalar(Findings& findings, const Step& step, int operand) {
  const u32 low = scalar(findings, step, operand);
  return low | u64(scalar(findings, step, operand + 1)) << 32;
}

}  // namespace ws
