// A block's sixteen barriers, and a cluster's barrier.
#pragma once

#include "happens_before.h"
#include "tracer.h"

namespace ws {

class Barriers {
 public:
  Barriers(Findings& findings, Clocks& clocks, HappensBefore& order, Tracer& tracer)
      : findings_(findings), clocks_(clocks), order_(order), tracer_(tracer) {}

  void arrive(const Execution& exec);
  void cluster_arrive(const Execution& exec);
  void cluster_wait(const Execution& exec);
  // Returns false, having changed nothing, if the lanes must go on waiting.
  bool pass_cluster_wait(const Execution& exec);

  // Threads that exit are no longer waited for, so each of these may let others go on.
  void lanes_exited(const Execution& exec);
  void settle(Warp& warp);
  void warp_exited(Block& block);

 private:
  void try_release(Block& block, u32 id);
  void try_release(Cluster& cluster);

  Findings& findings_;
  Clocks& clocks_;
  HappensBefore& order_;
  Tracer& tracer_;
};

}  // namespace ws
