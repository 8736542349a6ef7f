"""The words for what the core reports: its problems, its threads' actions and its kinds of memory."""

from collections.abc import Sequence
from typing import NamedTuple

from warpsmith.emulator._core import Action, Problem, RegionKind
from warpsmith.emulator.findings import Finding, Kind, Severity, Site

REGIONS = {
    RegionKind.Nowhere: "",
    RegionKind.Shared: "shared memory",
    RegionKind.Local: "local memory",
    RegionKind.Param: "the parameters",
    RegionKind.Const: "constant memory",
    RegionKind.Tensor: "tensor memory",
}
# A site's counts fill the braces.
ACTIONS = {
    Action.Read: "read",
    Action.Write: "write",
    Action.Access: "access",
    Action.Copy: "copy",
    Action.Multimem: "multimem",
    Action.Shuffle: "shuffle",
    Action.Init: "init",
    Action.Uses: "uses",
    Action.Signals: "signals",
    Action.Arrives: "arrives",
    Action.Executes: "executes",
    Action.Allocates: "allocates",
    Action.Frees: "frees",
    Action.Runs: "runs",
    Action.Loops: "loops",
    Action.Exit: "exit",
    Action.Trap: "trap",
    Action.Address: "address",
    Action.Operand: "operand",
    Action.BranchOn: "branch on",
    Action.StoreOf: "store of",
    Action.CopyOf: "copy of",
    Action.CopySize: "copy size",
    Action.AtomicOn: "atomic on",
    Action.AtomicWith: "atomic with",
    Action.LaneIndex: "lane index",
    Action.BarrierOperand: "barrier operand",
    Action.MbarrierOperand: "mbarrier operand",
    Action.TensorMap: "tensor map",
    Action.TensorMapRank: "tensor map of another rank",
    Action.Box: "box",
    Action.MatrixDescriptor: "matrix descriptor",
    Action.NarrowInTensorMemory: "FP4 or FP6 in tensor memory",
    Action.ScaleFactorId: "scale factor id",
    Action.ShapeOrTypes: "shape or types",
    Action.MmaMode: "sparsity, or masked rows or columns",
    Action.Spins: "spins",
    Action.Waits: "waits",
    Action.WaitsForWarp: "waits for its warp",
    Action.WaitsAtBarrier: "waits at a barrier",
    Action.WaitsForCluster: "waits for its cluster",
    Action.WaitsForLaunch: "waits for the launch before",
    Action.WaitsForPhase: "lacks {} arrivals and {} bytes in phase {}",
    Action.WaitsForRegisters: "waits for registers that no warp gives up",
    Action.WaitsForColumns: "waits for its peer, or for free columns",
    Action.WaitsForWarpgroup: "waits for its warpgroup",
}


class _Meaning(NamedTuple):
    kind: Kind
    message: str
    hint: str
    severity: Severity = Severity.ERROR


# {where} is a memory space or buffer, {at} an offset in it, {order} such as "read after write".
MEANINGS = {
    Problem.RaceBlock: _Meaning(
        Kind.RACE, "race in {where}: {order}, no barrier between", "add cute.arch.sync_threads() between them"
    ),
    Problem.RaceWarp: _Meaning(
        Kind.RACE,
        "race in {where}: {order} by lanes of one warp, no warp barrier between",
        "add cute.arch.sync_warp() between them; a shuffle does not order memory",
    ),
    Problem.RaceGrid: _Meaning(
        Kind.RACE,
        "race in {where}: {order} by different blocks, with nothing to order them",
        "give each location one owner, or order the blocks with a cluster barrier or a release and an acquire",
    ),
    Problem.RaceRanks: _Meaning(
        Kind.RACE,
        "race in {where}: {order} on different ranks, with nothing to order them",
        "signal with a release and wait with an acquire, both at sys scope",
    ),
    Problem.RaceLaunches: _Meaning(
        Kind.PDL_RACE,
        "race in {where}: {order} by launches that overlap under PDL",
        "call cute.arch.griddepcontrol_wait() in every thread that touches it, before it does",
    ),
    Problem.RaceStreams: _Meaning(
        Kind.RACE,
        "race in {where}: {order} on different streams, with nothing to order them",
        "record an event after the first and make the other stream wait for it, as wait_stream does",
    ),
    Problem.RaceTensorMap: _Meaning(
        Kind.TENSOR_MAP,
        "a tensor map in {where} is rewritten while a copy may be using it: {order}",
        "wait for the copy, or commit it and call cp.async.bulk.wait_group.read, before the map changes",
    ),
    Problem.TensorMapStale: _Meaning(
        Kind.TENSOR_MAP,
        "a tensor map in {where} is used after a change, without its fences",
        "release it with fence.proxy.tensormap or tensormap.cp_fenceproxy, then acquire it in each block that uses it",
    ),
    Problem.TensorMapUnfenced: _Meaning(
        Kind.TENSOR_MAP,
        "a tensor map in {where} is used with no acquiring fence",
        "an SM may remember an older map there; call fence.proxy.tensormap::generic.acquire in each block that uses it",
    ),
    Problem.TensorMapFromLaunch: _Meaning(
        Kind.TENSOR_MAP,
        "a tensor map that an earlier launch wrote in {where} is used with no acquiring fence",
        "NVIDIA's own kernels do this; fence.proxy.tensormap::generic.acquire would make it formal",
        Severity.ADVISORY,
    ),
    Problem.AccumulatorInFlight: _Meaning(
        Kind.WGMMA,
        "an accumulator is used while its wgmma may be under way",
        "commit the wgmma, and wait for its group first",
    ),
    Problem.RegistersUnfenced: _Meaning(
        Kind.WGMMA,
        "a wgmma uses registers with no wgmma.fence since they were written",
        "fence before the first wgmma, and after changing its accumulators or its A",
    ),
    Problem.RaceScope: _Meaning(
        Kind.RACE,
        "race in {where}: {order}, with a scope that does not reach the other thread",
        "use gpu scope between blocks, and sys scope between ranks",
    ),
    Problem.RaceCopy: _Meaning(
        Kind.RACE,
        "race in {where}: {order}, while an asynchronous copy may be under way",
        "wait for the copy's group or for the right phase of its mbarrier, then pass a barrier before others use it",
    ),
    Problem.RaceTensor: _Meaning(
        Kind.RACE,
        "race in {where}: {order}, while a tensor-core operation may be under way",
        "an MMA or copy needs tcgen05.commit and a wait on its mbarrier; a load or store needs tcgen05.wait; "
        "a wgmma needs its commit and wait",
    ),
    Problem.RaceWeakBarrier: _Meaning(
        Kind.RACE,
        "race in {where}: {order}, with a barrier between that is too weak to pass writes on",
        "arrive with release and wait with acquire, at cluster scope if the two are in different blocks",
    ),
    Problem.LooseReuse: _Meaning(
        Kind.RACE,
        "{where} is overwritten after a read that only a relaxed or narrow barrier orders",
        "the read has been executed; a release and an acquire of the right scope would make that formal",
        Severity.ADVISORY,
    ),
    Problem.LooseHandoff: _Meaning(
        Kind.RACE,
        "a copy or an MMA uses a block's {where} after a write that only a relaxed or narrow barrier orders",
        "the block wrote its own memory, which has no cache; a release and an acquire at cluster scope would be formal",
        Severity.ADVISORY,
    ),
    Problem.LooseInit: _Meaning(
        Kind.MBARRIER,
        "use of an mbarrier whose initialisation was fenced, but is ordered only by a relaxed or narrow barrier",
        "the initialisation was complete by then; a cluster barrier after the fence would be formal",
        Severity.ADVISORY,
    ),
    Problem.OneLaneSignals: _Meaning(
        Kind.RACE,
        "one lane hands on {where} that other lanes of its warp used, with no warp barrier between",
        "the warp had converged since, and its accesses are served in order; cute.arch.sync_warp() would be formal",
        Severity.ADVISORY,
    ),
    Problem.LoadNotAwaited: _Meaning(
        Kind.RACE,
        "{where} is reused after a tcgen05.ld with no tcgen05.wait::ld",
        "it was over: its values were stored or dead, or a tcgen05.wait::st followed; the wait would make that formal",
        Severity.ADVISORY,
    ),
    Problem.RelaxedMultimem: _Meaning(
        Kind.RACE,
        "a multimem load of {where} follows relaxed polling, with no acquire",
        "NVIDIA's own kernels do this; an acquire would make it formal",
        Severity.ADVISORY,
    ),
    Problem.Proxy: _Meaning(
        Kind.PROXY,
        "{order} in {where} through the async proxy, no proxy fence between",
        "add fence.proxy.async after the ordinary access, before the barrier that hands the memory on",
    ),
    Problem.MailboxOverwrite: _Meaning(
        Kind.MAILBOX,
        "unordered writes to a polled location of {where}: one may wipe a message that nobody has read",
        "re-arm a slot before the writer can learn that it is free, and rotate enough buffers",
    ),
    Problem.MbarrierMissing: _Meaning(
        Kind.MBARRIER,
        "use of an mbarrier at byte {at} of {where} that is not initialised, or was overwritten",
        "initialise it, then pass a barrier; between blocks, fence.mbarrier_init and a cluster barrier",
    ),
    Problem.MbarrierInitRace: _Meaning(
        Kind.MBARRIER,
        "use of an mbarrier that may not be initialised yet",
        "pass a barrier after the init; between blocks, fence.mbarrier_init and a cluster barrier",
    ),
    Problem.MbarrierCount: _Meaning(
        Kind.MBARRIER,
        "an mbarrier gets more arrivals than it expects, or a count out of range",
        "its count must be the number of threads that arrive in each phase",
    ),
    Problem.MbarrierOverrun: _Meaning(
        Kind.MBARRIER,
        "an mbarrier is signalled for a phase while the one before may not be over",
        "check its arrival and byte counts, and wait for the stage to be free before filling it again",
    ),
    Problem.MbarrierStale: _Meaning(
        Kind.MBARRIER,
        "a wait on an mbarrier could pass on an older phase of the same parity",
        "wait for every phase in turn, and flip the parity each time",
    ),
    Problem.MbarrierElsewhere: _Meaning(
        Kind.MBARRIER, "the data and its mbarrier are in different blocks", "map both addresses to the same block"
    ),
    Problem.ExitBeforeCopy: _Meaning(
        Kind.ASYNC_LIFETIME,
        "a block may exit while an asynchronous operation still uses its shared memory",
        "wait for the operation before the block's last thread exits",
    ),
    Problem.TensorUnallocated: _Meaning(
        Kind.OUT_OF_BOUNDS, "access to columns of {where}, from {at}, that are not allocated", "allocate more columns"
    ),
    Problem.TensorRows: _Meaning(
        Kind.OUT_OF_BOUNDS,
        "access to row {at} of {where}, which this warp or shape cannot reach",
        "warp w reaches the 32 rows from 32 * (w % 4)",
    ),
    Problem.TensorRowsImplied: _Meaning(
        Kind.OUT_OF_BOUNDS,
        "a warp names row {at} of {where}, and gets that row of its own quarter",
        "add 32 * (w % 4) << 16 to the address of warp w",
        Severity.ADVISORY,
    ),
    Problem.TensorAllocation: _Meaning(
        Kind.TENSOR_MEMORY,
        "an allocation of tensor memory that cannot succeed",
        "a power of two from 32 columns, 512 in all, and before the permit is given up",
    ),
    Problem.TensorLeak: _Meaning(
        Kind.TENSOR_MEMORY, "a block exits with tensor memory allocated", "call tcgen05.dealloc"
    ),
    Problem.NoPeer: _Meaning(
        Kind.TENSOR_MEMORY, "a .cta_group::2 instruction in a block that has no peer", "launch clusters of an even size"
    ),
    Problem.BadDescriptor: _Meaning(Kind.DESCRIPTOR, "a descriptor does not fit its instruction", ""),
    Problem.UnknownOperand: _Meaning(
        Kind.UNSUPPORTED, "the emulator does not know a mode that this descriptor asks for", "", Severity.INCOMPLETE
    ),
    Problem.MulticastMisuse: _Meaning(Kind.MULTICAST, "an ordinary access to {where}", "use a multimem instruction"),
    Problem.NotMulticast: _Meaning(Kind.MULTICAST, "a multimem access to an address that is not a multicast one", ""),
    Problem.PartialWarp: _Meaning(
        Kind.BARRIER_DIVERGENCE,
        "only some lanes execute an instruction that takes the whole warp",
        "move it out of the branch",
    ),
    Problem.SameBytes: _Meaning(
        Kind.RACE, "unordered writes of identical bytes to {where}", "let one thread write", Severity.ADVISORY
    ),
    Problem.BeforeWait: _Meaning(
        Kind.PDL_RACE,
        "{where} is used before the PDL wait, while the kernel before may still be using it",
        "before cute.arch.griddepcontrol_wait(), only read constants and settled buffers; every thread must wait",
    ),
    Problem.WriteBeforeWait: _Meaning(
        Kind.PDL_RACE,
        "{where} is written before the PDL wait, while the kernel before may still be using it",
        "call cute.arch.griddepcontrol_wait() first, in every thread that writes",
    ),
    Problem.NeverWaits: _Meaning(
        Kind.PDL_RACE,
        "a kernel that is launched with PDL never waits, and uses {where}",
        "call cute.arch.griddepcontrol_wait() before it reads its inputs, or launch it without PDL",
    ),
    Problem.NonCoherent: _Meaning(
        Kind.PDL_RACE,
        "non-coherent load of {where}, which is written while this launch may be running",
        "the compiler may move ld.global.nc above any wait or barrier; use an ordinary load",
    ),
    Problem.OutOfBounds: _Meaning(
        Kind.OUT_OF_BOUNDS, "out-of-bounds access at byte {at} of {where}", "check the index and its guard"
    ),
    Problem.StrayWrite: _Meaning(
        Kind.OUT_OF_BOUNDS,
        "write at byte {at} of {where}, which belongs to no row or slot of this call",
        "compute the offset in 64 bits, from the run-time stride",
    ),
    Problem.WildAddress: _Meaning(
        Kind.OUT_OF_BOUNDS, "access to address {at:#x}, which is in no buffer", "check the pointer arithmetic"
    ),
    Problem.Misaligned: _Meaning(
        Kind.MISALIGNED, "misaligned access at byte {at} of {where}", "an access must be aligned to its own size"
    ),
    Problem.ReadOnly: _Meaning(
        Kind.READ_ONLY, "write to {where}, which is read-only", "write only to outputs, state and scratch"
    ),
    Problem.CopySize: _Meaning(Kind.OUT_OF_BOUNDS, "an asynchronous copy's source size exceeds its size", ""),
    Problem.Unwritten: _Meaning(
        Kind.UNINITIALIZED,
        "use of a value that nothing wrote",
        "write it first, or select around it: a product with zero is still NaN",
    ),
    Problem.UnwrittenRegister: _Meaning(
        Kind.UNINITIALIZED, "use of a register that nothing wrote", "give it a value on every path"
    ),
    Problem.UnwrittenLane: _Meaning(
        Kind.UNINITIALIZED,
        "use of a value shuffled from a lane that did not take part",
        "move the shuffle out of the branch",
    ),
    Problem.Deadlock: _Meaning(
        Kind.DEADLOCK,
        "deadlock: every thread that is left waits for something that cannot happen",
        "every thread that a barrier counts must reach it, and every polled value must be written",
    ),
    Problem.DeadlockResidency: _Meaning(
        Kind.DEADLOCK,
        "deadlock: the resident blocks wait for ever, while {at} more cannot start until they exit",
        "blocks that wait for each other must all fit on the GPU at once, with each cluster in one GPC",
    ),
    Problem.WarpDivergence: _Meaning(
        Kind.BARRIER_DIVERGENCE, "lanes of one warp are at different barriers", "move the barrier out of the branch"
    ),
    Problem.NotAMember: _Meaning(
        Kind.BARRIER_DIVERGENCE,
        "a lane executes a warp instruction whose mask leaves it out",
        "the mask must name every lane that executes it",
    ),
    Problem.BarrierSkipped: _Meaning(
        Kind.BARRIER_DIVERGENCE,
        "the warps of a block pass different numbers of block barriers",
        "move the barrier out of the branch, or use a named barrier with a thread count",
    ),
    Problem.BarrierMismatch: _Meaning(
        Kind.BARRIER_DIVERGENCE,
        "warps meet at different block barriers",
        "a named barrier with a thread count says that this is meant",
        Severity.ADVISORY,
    ),
    Problem.BarrierExit: _Meaning(
        Kind.BARRIER_DIVERGENCE,
        "some threads exit without reaching a block barrier",
        "their accesses are not ordered by it",
        Severity.ADVISORY,
    ),
    Problem.BarrierCounts: _Meaning(Kind.BARRIER_DIVERGENCE, "warps give one barrier different thread counts", ""),
    Problem.BarrierTwice: _Meaning(
        Kind.BARRIER_DIVERGENCE, "a warp arrives at a barrier twice before it completes", ""
    ),
    Problem.BarrierPrimed: _Meaning(
        Kind.BARRIER_DIVERGENCE,
        "a warp waits at a barrier that it has already arrived at",
        "the barrier counts both arrivals, so they may stand in for another warp's",
        Severity.ADVISORY,
    ),
    Problem.BarrierOperands: _Meaning(
        Kind.BARRIER_DIVERGENCE, "bad barrier operands", "the id is below 16, and the count a multiple of 32"
    ),
    Problem.PeerNotStarted: _Meaning(
        Kind.CLUSTER_LIFETIME,
        "access to the shared memory of a block that may not have started",
        "pass a cluster barrier first; a relaxed arrival is enough",
    ),
    Problem.PeerExited: _Meaning(
        Kind.CLUSTER_LIFETIME,
        "access to the shared memory of a block that may have exited",
        "pass a cluster barrier after the access, before any block exits",
    ),
    Problem.Trap: _Meaning(Kind.TRAP, "the kernel executed a trap", ""),
    Problem.Assertion: _Meaning(Kind.TRAP, "an assertion in the kernel failed", ""),
    Problem.InstructionBudget: _Meaning(
        Kind.BUDGET,
        "the instruction budget is spent: an endless loop, or far more work than expected",
        "check the loop's exit condition",
        Severity.INCOMPLETE,
    ),
    Problem.MemoryBudget: _Meaning(
        Kind.BUDGET,
        "checking this kernel takes more than {at} MB of memory",
        "check a smaller case",
        Severity.INCOMPLETE,
    ),
    Problem.HistoryBudget: _Meaning(
        Kind.BUDGET, "too many memory accesses to keep their history", "check a smaller case", Severity.INCOMPLETE
    ),
}


def describe(problem: Problem, sites: Sequence[Site], where: str, at: int) -> Finding:
    meaning = MEANINGS[problem]
    order = " after ".join(site.action for site in reversed(sites))
    return Finding(
        meaning.kind,
        meaning.severity,
        meaning.message.format(where=where, at=at, order=order),
        tuple(sites),
        meaning.hint,
    )
