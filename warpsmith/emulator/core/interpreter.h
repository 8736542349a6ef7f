// Executes one warp: guards, divergence and loops that wait. It hands each instruction to the unit that its row in
// operations.inc names.
#pragma once

#include "arithmetic.h"
#include "async_copies.h"
#include "blocks.h"
#include "control.h"
#include "copy_groups.h"
#include "group_mmas.h"
#include "hints.h"
#include "launch_control.h"
#include "load_store.h"
#include "operations.h"
#include "printer.h"
#include "register_pool.h"
#include "special_registers.h"
#include "stragglers.h"
#include "tensor_cores.h"
#include "tensor_maps.h"
#include "warp_matrices.h"

namespace ws {

class Interpreter {
 public:
  // The parts that execute instructions, by their names in operations.inc.
  struct Units {
    Arithmetic& arithmetic;
    SpecialRegisters& special_registers;
    Control& control;
    Blocks& blocks;
    RegisterPool& register_pool;
    Printer& printer;
    LaunchControl& launch_control;
    LoadStore& load_store;
    Hints& hints;
    HappensBefore& order;
    Collectives& collectives;
    Barriers& barriers;
    Mbarriers& mbarriers;
    AsyncCopies& copies;
    CopyGroups& copy_groups;
    TensorMaps& tensor_maps;
    WarpMatrices& matrices;
    GroupMmas& group_mmas;
    TensorMemory& tensor_memory;
    TensorCores& tensor_cores;
  };

  Interpreter(Findings& findings, Budget& budget, Races& races, const Memory& memory, Tracer& tracer,
              Stragglers& stragglers, const Units& units)
      : findings_(findings),
        budget_(budget),
        races_(races),
        memory_(memory),
        tracer_(tracer),
        stragglers_(stragglers),
        units_(units) {}

  // Runs until all its lanes wait, or for about `slice` instructions. Returns whether any lane moved.
  bool run(Warp& warp, u64 slice);

 private:
  bool wake(Warp& warp);
  static bool holds_back(Warp& warp, u32 position);
  void run_group(Warp& warp, Group group, u64 until);
  bool branch(const Execution& exec, Group& group, u64 until);
  Group::State loop_back(const Execution& exec, Group& group) const;
  template <Issue kIssue, class F>
  bool issue(const Execution& exec, Group& group, u64 until, F&& handler);

  Findings& findings_;
  Budget& budget_;
  Races& races_;
  const Memory& memory_;
  Tracer& tracer_;
  Stragglers& stragglers_;
  const Units units_;
};

}  // namespace ws
