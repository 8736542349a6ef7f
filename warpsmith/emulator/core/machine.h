// Runs launches on several ranks, and checks them. It owns the parts that all host threads share.
#pragma once

#include "scheduler.h"

namespace ws {

class Machine {
 public:
  explicit Machine(const Options& options);
  Machine(const Machine&) = delete;
  ~Machine();

  Buffers& buffers() { return buffers_; }
  // Returns its id.
  u32 add_launch(LaunchConfig config);
  // Runs until nothing can move, for about `budget` warp instructions at most. More launches may be added after it,
  // unless it has halted. `poll` is called now and then, and may throw to abandon the run.
  void run(u64 budget, std::function<void()> poll);
  // Reports a deadlock if a launch is left.
  void require_finished();
  // Checks and records what a finished launch with no kernel did to the buffer at `address`.
  void add_outside(u32 launch, u64 address, bool writes, u64 start, u64 bytes, u64 pitch, u64 rows);

  bool halted() const { return limits_.halted; }
  const Launches& launches() const { return launches_; }
  Scheduler::Progress progress() const { return scheduler_.progress(); }
  const std::vector<Finding>& findings() const { return findings_.all(); }
  const Tracer& tracer() const { return crew_.first().tracer; }
  Output& output() { return output_; }
  u64 instructions() const { return crew_.instructions(); }
  u64 history_bytes() const { return u64(records_.size()) * sizeof(Record); }

 private:
  // A part refers only to parts above it, so each outlives its users.
  const Options options_;
  ClockStore clock_store_;
  Findings findings_;
  Limits limits_{options_.memory_budget};
  Actors actors_;
  RecordStore records_;
  Buffers buffers_;
  Stragglers stragglers_{buffers_, options_.schedule_seed % 4 >= 2};
  Launches launches_{*clock_store_.parts[0].clocks, actors_, options_.ranks};
  std::deque<Placement> gpus_;
  Output output_;
  Crew crew_{{options_, findings_, limits_, actors_, records_, buffers_, stragglers_, launches_, gpus_, output_},
             clock_store_};
  Scheduler scheduler_{findings_, launches_, gpus_, stragglers_, crew_, options_.schedule_seed};
};

}  // namespace ws
