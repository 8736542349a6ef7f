// What one host thread needs to run clusters. It owns those parts, and wires them to the ones that all threads share.
#pragma once

#include "interpreter.h"

namespace ws {

struct Options {
  u32 ranks;
  std::vector<Layout> layouts;  // each with the same number of SMs
  u64 schedule_seed;            // 0 runs blocks in order
  u32 value_seed;               // for the .approx instructions
  bool trace;
  u64 memory_budget;  // bytes by which the process may grow
  u32 threads;
  bool traces_first_rank;  // the trace has whole launches only of rank 0
  bool checks_races;
};

struct Shared {
  const Options& options;
  Findings& findings;
  Limits& limits;
  Actors& actors;
  RecordStore& records;
  Buffers& buffers;
  Stragglers& stragglers;
  Launches& launches;
  std::deque<Placement>& gpus;  // by rank
  Output& output;
};

struct Worker {
  Worker(const Shared& shared, NodePool& pool, Clocks& clocks) : shared(shared), pool(pool), clocks(clocks) {}
  Worker(const Worker&) = delete;

  // A part refers only to parts above it, so each outlives its users.
  const Shared shared;
  NodePool& pool;
  Clocks& clocks;
  Findings& findings = shared.findings;
  Budget budget{findings, shared.limits};
  HappensBefore order{clocks, shared.actors};
  Races races{findings, order, shared.records};
  Tracer tracer{shared.options.traces_first_rank};
  Memory memory{findings, shared.buffers, races, tracer, shared.options.checks_races};

  Arithmetic arithmetic{shared.options.value_seed};
  SpecialRegisters special_registers{budget, shared.gpus[0].sms()};
  Control control{findings};
  RegisterPool register_pool{memory};
  Printer printer{findings, memory, shared.output};
  LoadStore load_store{findings, memory, tracer};
  Hints hints{shared.buffers, budget, tracer};
  Collectives collectives{findings, order};
  Barriers barriers{findings, clocks, order, tracer};
  Mbarriers mbarriers{findings, clocks, order, races, memory, tracer};
  LaunchControl launch_control{findings, shared.launches, clocks, order, memory, mbarriers, tracer};
  TensorMaps tensor_maps{findings, order, races, memory};
  AsyncCopies copies{findings, budget, memory, load_store, mbarriers, tensor_maps, tracer};
  CopyGroups copy_groups;
  WarpMatrices matrices{findings, memory};
  GroupMmas group_mmas{findings, budget, order, memory, tracer};
  TensorMemory tensor_memory{findings, order, memory, shared.gpus};
  TensorCores tensor_cores{findings, budget, order, memory, tensor_memory, tracer};

  Blocks blocks{{budget, clocks, order, races, memory, tracer, shared.launches, barriers, collectives, tensor_memory}};
  Interpreter interpreter{findings,
                          budget,
                          races,
                          memory,
                          tracer,
                          shared.stragglers,
                          {arithmetic,  special_registers, control,    blocks,        register_pool,
                           printer,     launch_control,    load_store, hints,         order,
                           collectives, barriers,          mbarriers,  copies,        copy_groups,
                           tensor_maps, matrices,          group_mmas, tensor_memory, tensor_cores}};
};

}  // namespace ws
