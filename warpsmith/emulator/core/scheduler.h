// Which rank, launch, cluster and warp runs next.
#pragma once

#include "crew.h"

namespace ws {

class Scheduler {
 public:
  // Seed 0 runs everything in order. Any other shuffles ranks, clusters and warps.
  Scheduler(Findings& findings, Launches& launches, std::deque<Placement>& gpus, Stragglers& stragglers, Crew& crew,
            u64 seed)
      : findings_(findings),
        launches_(launches),
        gpus_(gpus),
        stragglers_(stragglers),
        crew_(crew),
        seed_(seed),
        random_{mix(seed)} {}

  // Runs until nothing can move.
  void run();
  void report_deadlock();

  struct Progress {
    u32 launch = 0;
    u64 blocks_done = 0;
  };
  // Of the launch whose cluster the first thread last ran.
  Progress progress() const;

 private:
  struct Random {
    u64 state;
    u64 below(u64 bound) { return mix(state += 0x9E3779B97F4A7C15ull) % bound; }
  };
  struct Residents {
    u64 admitted = 0;
    bool held_back = true;
    std::atomic<u64> blocks_done = 0;
    std::vector<std::unique_ptr<Cluster>> clusters;
  };

  bool run_ahead(std::span<const u32> ranks);
  bool run_ranks(std::span<const u32> ranks);
  void admit(Launch& launch);
  bool take_turns(const std::vector<Cluster*>& clusters);
  bool take_turn(Worker& worker, Cluster& cluster, Random random);
  bool retire(Launch& launch);
  bool let_more_start();
  bool let_lanes_pass();
  template <class T>
  void shuffle(std::vector<T>& items);

  Findings& findings_;
  Launches& launches_;
  std::deque<Placement>& gpus_;
  Stragglers& stragglers_;
  Crew& crew_;
  const u64 seed_;
  Random random_;
  std::map<u32, Residents> residents_;  // by running launch
  u32 current_ = 0;
  u64 last_turn_ = 0;  // the instructions in a recent cluster's turn
  bool few_clusters_ = false;
};

}  // namespace ws
