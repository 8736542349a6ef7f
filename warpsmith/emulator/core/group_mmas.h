// wgmma. Each warp of the warpgroup computes its 16 rows as it issues the instruction. The reads of shared memory
// belong to an agent that nobody knows of before a wait, and the accumulators may not be used until then.
#pragma once

#include "budget.h"
#include "matrix.h"

namespace ws {

class GroupMmas {
 public:
  GroupMmas(Findings& findings, Budget& budget, HappensBefore& order, Memory& memory, Tracer& tracer)
      : findings_(findings), budget_(budget), order_(order), memory_(memory), tracer_(tracer) {}

  void multiply(const Execution& exec);
  void accumulate(const Execution& exec);
  static void fence(const Execution& exec);
  void commit(const Execution& exec);
  // Returns false while another warp of the warpgroup has not committed the groups that it waits for.
  bool wait(const Execution& exec);

  // Sees each instruction of a warp from its first wgmma or fence on, before it is executed.
  void watch(const Execution& exec);

 private:
  void require_fence(const Execution& exec, Slot slot);

  Findings& findings_;
  Budget& budget_;
  HappensBefore& order_;
  Memory& memory_;
  Tracer& tracer_;
};

}  // namespace ws
