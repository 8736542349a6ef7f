// setmaxnreg: the warps of a block hand registers to each other through a pool, and wait while it has too few.
#pragma once

#include "memory.h"

namespace ws {

class RegisterPool {
 public:
  explicit RegisterPool(Memory& memory) : memory_(memory) {}

  // Returns false while the warp must wait.
  bool resize(const Execution& exec);

 private:
  Memory& memory_;
};

}  // namespace ws
