// Which rank, launch, cluster and warp runs next, and which clusters fit on the SMs at once.
#pragma once

#include "interpreter.h"

namespace ws {

class Scheduler {
 public:
  // Seed 0 runs everything in order. Any other shuffles ranks, clusters and warps.
  Scheduler(Findings& findings, Streams& streams, Blocks& blocks, Interpreter& interpreter, u32 ranks, u32 sms,
            u64 seed)
      : findings_(findings),
        streams_(streams),
        blocks_(blocks),
        interpreter_(interpreter),
        seed_(seed),
        random_state_(mix(seed)),
        free_sms_(ranks, sms) {}

  // Runs until nothing can move, and reports a deadlock if a launch is left.
  void run();

 private:
  struct Residents {
    u32 admitted = 0;
    std::vector<std::unique_ptr<Cluster>> clusters;
  };

  bool run_rank(u32 rank);
  bool run_launch(Launch& launch);
  bool run_cluster(Launch& launch, Cluster& cluster);
  void report_deadlock();
  u64 random(u64 bound) { return mix(random_state_ += 0x9E3779B97F4A7C15ull) % bound; }
  template <class T>
  void shuffle(std::vector<T>& items);

  Findings& findings_;
  Streams& streams_;
  Blocks& blocks_;
  Interpreter& interpreter_;
  const u64 seed_;
  u64 random_state_;
  std::vector<double> free_sms_;      // by rank
  std::vector<Residents> residents_;  // by launch
};

}  // namespace ws
