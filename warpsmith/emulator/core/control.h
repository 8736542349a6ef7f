// Instructions that do nothing, or end the run.
#pragma once

#include "state.h"

namespace ws {

class Control {
 public:
  explicit Control(Findings& findings) : findings_(findings) {}

  static void skip(const Step&) {}
  void trap(const Step& step) { findings_.halt(Problem::Trap, {step.site(Action::Trap)}); }
  // At an instruction that the lowering has already reported as unknown.
  static void give_up(const Step&) { throw Halt{}; }

 private:
  Findings& findings_;
};

}  // namespace ws
