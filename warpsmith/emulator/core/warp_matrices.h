// ldmatrix, stmatrix, movmatrix and mma.sync. In an 8 x 8 fragment, lane 4r + c holds word c of row r.
#pragma once

#include "memory.h"

namespace ws {

class WarpMatrices {
 public:
  WarpMatrices(Findings& findings, Memory& memory) : findings_(findings), memory_(memory) {}

  void load(const Step& step);
  void store(const Step& step);
  static void transpose(const Step& step);
  static void mma(const Step& step);

 private:
  Findings& findings_;
  Memory& memory_;
};

}  // namespace ws
