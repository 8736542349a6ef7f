// Instructions that do nothing, or end the run.
#pragma once

#include "state.h"

namespace ws {

class Control {
 public:
  explicit Control(Findings& findings) : findings_(findings) {}

  static void skip(const Execution&) {}
  void trap(const Execution& exec) {
    findings_.halt(exec.in.form ? Problem::Assertion : Problem::Trap, {exec.site(Action::Trap)});
  }
  // At an instruction that the lowering has already reported as unknown.
  static void give_up(const Execution&) { throw Halt{}; }

 private:
  Findings& findings_;
};

}  // namespace ws
