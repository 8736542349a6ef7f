// What a kernel can do to launches: programmatic dependent launch, and the cancelling of its own clusters.
#pragma once

#include "launches.h"
#include "mbarriers.h"

namespace ws {

class LaunchControl {
 public:
  LaunchControl(Findings& findings, Launches& launches, Clocks& clocks, HappensBefore& order, Memory& memory,
                Mbarriers& mbarriers, Tracer& tracer)
      : findings_(findings),
        launches_(launches),
        clocks_(clocks),
        order_(order),
        memory_(memory),
        mbarriers_(mbarriers),
        tracer_(tracer) {}

  void trigger(const Execution& exec);
  void wait(const Execution& exec);
  // Returns false, having changed nothing, if the lanes must go on waiting.
  bool pass_wait(const Execution& exec);
  void try_cancel(const Execution& exec);

 private:
  Findings& findings_;
  Launches& launches_;
  Clocks& clocks_;
  HappensBefore& order_;
  Memory& memory_;
  Mbarriers& mbarriers_;
  Tracer& tracer_;
};

}  // namespace ws
