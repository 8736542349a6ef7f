// Tensor maps as objects in memory: their use by a copy, tensormap.replace, and the tensormap proxy's fences.
#pragma once

#include "memory.h"
#include "tensor_map.h"

namespace ws {

class TensorMaps {
 public:
  TensorMaps(Findings& findings, HappensBefore& order, Races& races, Memory& memory)
      : findings_(findings), order_(order), races_(races), memory_(memory) {}

  void replace(const Execution& exec);
  void copy_and_release(const Execution& exec);
  void acquire(const Execution& exec);

  // The map whose generic address is in these two sources.
  Place locate(const Execution& exec, int operand, Action role);
  // A copy reads its map at some time before `completion` says that it is complete, or that its source has been read.
  void use(const Execution& exec, const Place& map, Stamp completion);

 private:
  Findings& findings_;
  HappensBefore& order_;
  Races& races_;
  Memory& memory_;
};

}  // namespace ws
