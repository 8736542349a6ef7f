// ldmatrix, stmatrix, movmatrix and mma.sync. In an 8 x 8 fragment, lane 4r + c holds word c of row r.
#pragma once

#include "memory.h"

namespace ws {

class WarpMatrices {
 public:
  WarpMatrices(Findings& findings, Memory& memory) : findings_(findings), memory_(memory) {}

  void load(const Execution& exec);
  void store(const Execution& exec);
  static void transpose(const Execution& exec);
  static void mma(const Execution& exec);

 private:
  Findings& findings_;
  Memory& memory_;
};

}  // namespace ws
