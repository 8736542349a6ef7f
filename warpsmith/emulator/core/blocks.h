// How blocks begin and end.
#pragma once

#include "barriers.h"
#include "budget.h"
#include "collectives.h"
#include "launches.h"
#include "tensor_memory.h"

namespace ws {

class Blocks {
 public:
  // Those that must hear of a block's start or of its threads' exits.
  struct Parts {
    Budget& budget;
    Clocks& clocks;
    HappensBefore& order;
    Races& races;
    Memory& memory;
    Tracer& tracer;
    Launches& launches;
    Barriers& barriers;
    Collectives& collectives;
    TensorMemory& tensor_memory;
  };

  explicit Blocks(const Parts& parts) : parts_(parts) {}

  // What one resident block takes of the process's memory.
  static u64 bytes_of(const LaunchConfig& launch);
  // Makes the cluster's blocks, with every warp at its first instruction.
  void start(Cluster& cluster);
  void exit(const Execution& exec);

 private:
  void start(Block& block);
  void finish(const Execution& exec);

  const Parts parts_;
};

}  // namespace ws
