// The special registers, such as %tid and %clock.
#pragma once

#include "budget.h"

namespace ws {

class SpecialRegisters {
 public:
  SpecialRegisters(const Budget& budget, u32 sms) : budget_(budget), sms_(sms) {}

  void read(const Execution& exec) const;

 private:
  const Budget& budget_;  // %clock counts instructions
  const u32 sms_;
};

}  // namespace ws
