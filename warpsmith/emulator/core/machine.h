// Runs launches on several ranks, and checks them. It owns the parts and wires them together.
#pragma once

#include "scheduler.h"

namespace ws {

struct Options {
  u32 ranks, sms;
  u64 schedule_seed;  // 0 runs blocks in order
  u32 value_seed;     // for the .approx instructions
  u64 budget;         // warp instructions
  bool trace;
  u64 memory_budget;  // bytes by which the process may grow
};

class Machine {
 public:
  explicit Machine(const Options& options);
  Machine(const Machine&) = delete;
  ~Machine();

  Memory& memory() { return memory_; }
  void add_launch(LaunchConfig config);
  // Runs once. `poll` is called now and then, and may throw to abandon the run.
  void run(std::function<void()> poll);

  const std::vector<Finding>& findings() const { return findings_.all(); }
  const LaunchTrace& trace_of(u32 launch) const { return tracer_.of(launch); }
  bool waited_first(u32 launch) const { return streams_.waited_first(launch); }
  const std::vector<u8>& reached(u32 launch) const { return streams_.launch(launch).reached; }
  u64 instructions() const { return budget_.instructions(); }

 private:
  // A part refers only to parts above it, so each outlives its users.
  const Options options_;
  Findings findings_;
  Budget budget_{findings_, options_.budget, options_.memory_budget};
  Clocks clocks_;
  HappensBefore order_{clocks_};
  Races races_{findings_, order_};
  Tracer tracer_{races_};
  Memory memory_{findings_, races_, tracer_};
  Streams streams_{clocks_, order_, tracer_, options_.ranks};

  Arithmetic arithmetic_{options_.value_seed};
  SpecialRegisters special_registers_{budget_, options_.sms};
  Control control_{findings_};
  LoadStore load_store_{findings_, memory_, tracer_};
  Collectives collectives_{findings_, order_};
  Barriers barriers_{findings_, clocks_, order_, tracer_};
  Mbarriers mbarriers_{findings_, clocks_, order_, races_, memory_, tracer_};
  AsyncCopies copies_{findings_, budget_, memory_, mbarriers_, tracer_};
  CopyGroups copy_groups_{order_};
  WarpMatrices matrices_{findings_, memory_};
  TensorMemory tensor_memory_{findings_, order_, memory_};
  TensorCores tensor_cores_{findings_, budget_, order_, memory_, tensor_memory_, tracer_};

  Blocks blocks_{{budget_, clocks_, order_, races_, tracer_, streams_, barriers_, collectives_, tensor_memory_}};
  Interpreter interpreter_{
      findings_,
      budget_,
      races_,
      memory_,
      tracer_,
      {arithmetic_, special_registers_, control_, blocks_, streams_, load_store_, order_, collectives_, barriers_,
       mbarriers_, copies_, copy_groups_, matrices_, tensor_memory_, tensor_cores_}};
  Scheduler scheduler_{
      findings_, streams_, blocks_, interpreter_, options_.ranks, options_.sms, options_.schedule_seed};
};

}  // namespace ws
