// What a run has found wrong. emulator/meanings.py puts each Problem and Action into words.
#pragma once

#include <map>
#include <mutex>
#include <span>
#include <tuple>

#include "program.h"

namespace ws {

WS_ENUM(Problem, u8,
        // Accesses that nothing orders.
        RaceWarp, RaceBlock, RaceGrid, RaceRanks, RaceLaunches, RaceStreams, RaceScope, RaceCopy, RaceTensor,
        RaceWeakBarrier, LooseReuse, LooseHandoff, LooseInit, OneLaneSignals, LoadNotAwaited, RelaxedMultimem,
        SameBytes, Proxy, MailboxOverwrite, BeforeWait, WriteBeforeWait, NeverWaits, NonCoherent,
        // Tensor maps that change, and the registers of wgmma.
        RaceTensorMap, TensorMapStale, TensorMapUnfenced, TensorMapFromLaunch, AccumulatorInFlight, RegistersUnfenced,
        // Bad addresses and operands.
        OutOfBounds, StrayWrite, WildAddress, Misaligned, ReadOnly, CopySize, MulticastMisuse, NotMulticast,
        BadDescriptor, UnknownOperand, Unwritten, UnwrittenRegister, UnwrittenLane,
        // Barriers.
        MbarrierMissing, MbarrierInitRace, MbarrierCount, MbarrierOverrun, MbarrierStale, MbarrierElsewhere,
        PartialWarp, WarpDivergence, NotAMember, BarrierSkipped, BarrierMismatch, BarrierExit, BarrierCounts,
        BarrierTwice, BarrierPrimed, BarrierOperands,
        // Lifetimes.
        PeerNotStarted, PeerExited, ExitBeforeCopy, TensorUnallocated, TensorRows, TensorRowsImplied, TensorAllocation,
        TensorLeak, NoPeer,
        // The run as a whole.
        Deadlock, DeadlockResidency, Trap, Assertion, InstructionBudget, MemoryBudget, HistoryBudget);

// What a thread does at a Site.
WS_ENUM(Action, u8, Read, Write, Access, Copy, Multimem, Shuffle, Init, Uses, Signals, Arrives, Executes, Allocates,
        Frees, Runs, Loops, Exit, Trap,
        // It uses an unwritten value.
        Address, Operand, BranchOn, StoreOf, CopyOf, CopySize, AtomicOn, AtomicWith, LaneIndex, BarrierOperand,
        MbarrierOperand,
        // It gives a descriptor of which this part is bad or unknown.
        TensorMap, TensorMapRank, Box, MatrixDescriptor, NarrowInTensorMemory, ScaleFactorId, ShapeOrTypes, MmaMode,
        // It is stuck.
        Spins, Waits, WaitsForWarp, WaitsAtBarrier, WaitsForCluster, WaitsForLaunch, WaitsForPhase, WaitsForColumns,
        WaitsForRegisters, WaitsForWarpgroup);

WS_ENUM(RegionKind, u8, Nowhere, Buffer, Shared, Local, Param, Const, Tensor);

struct Site {
  u32 launch, block, thread, pc;  // `block` is the linear index in its grid
  const Instr* instr;             // null for work outside the emulator
  Action action;
  std::array<i64, 3> counts{};  // of WaitsForPhase: the arrivals and the bytes that it lacks, and the phase
};

// The memory that a finding is about. With no memory, `offset` is whatever number its message has.
struct Where {
  RegionKind kind = RegionKind::Nowhere;
  i64 offset = 0;
  u32 buffer = 0;
};

struct Finding {
  Problem problem;
  std::vector<Site> sites;
  Where where;
  u64 count = 1;
};

// Thrown once going on is pointless. Machine::run catches it.
struct Halt {};

class Findings {
 public:
  // One problem between one pair of instructions is one finding, however many threads have it.
  void report(Problem problem, std::span<const Site> sites, Where where = {});
  [[gnu::cold]] void report(Problem problem, std::initializer_list<Site> sites, Where where = {});
  [[noreturn, gnu::cold]] void halt(Problem problem, std::initializer_list<Site> sites, Where where = {});

  const std::vector<Finding>& all() const { return all_; }

 private:
  std::vector<Finding> all_;
  std::map<std::tuple<Problem, u64, u64>, size_t> index_;
  std::mutex mutex_;
};

}  // namespace ws
