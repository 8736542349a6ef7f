// Shuffles, votes, matches, reductions and the warp barrier. Diverged lanes wait for their members.
#pragma once

#include "happens_before.h"

namespace ws {

class Collectives {
 public:
  Collectives(Findings& findings, HappensBefore& order) : findings_(findings), order_(order) {}

  void meet(const Execution& exec);
  // A shortcut that does not stop the lanes. Returns false, having done nothing, where it does not apply.
  static bool shuffle_converged(const Execution& exec);
  // Executes each collective whose live members have all come.
  void settle(Warp& warp);

 private:
  void execute(Warp& warp, std::span<const Group> groups);

  Findings& findings_;
  HappensBefore& order_;
};

}  // namespace ws
