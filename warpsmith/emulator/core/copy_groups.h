// The async-groups in which a thread commits its copies, and later waits for them.
#pragma once

#include "happens_before.h"

namespace ws {

class CopyGroups {
 public:
  explicit CopyGroups(HappensBefore& order) : order_(order) {}

  static void commit(const Execution& exec);
  static void commit_bulk(const Execution& exec);
  void wait(const Execution& exec);
  void wait_bulk(const Execution& exec);

 private:
  void learn_own(Warp& warp, int lane, Agent agent, u32 time);

  HappensBefore& order_;
};

}  // namespace ws
