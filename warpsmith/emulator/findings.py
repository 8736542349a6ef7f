"""Findings: what the core's codes mean, and how they read."""

import linecache
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal, NamedTuple

Severity = Literal["error", "advisory", "incomplete"]


@dataclass(frozen=True)
class Site:
    """One side of a finding: what a thread did, and where."""

    action: str
    file: str
    line: int
    thread: str = ""
    code: str = ""


@dataclass(frozen=True)
class Finding:
    """One problem, however many threads have it.

    `error` makes the verdict unsafe, and `incomplete` means that checking stopped short. `advisory`
    is a formal violation that the hardware is known to tolerate.
    """

    kind: str
    severity: Severity
    message: str
    sites: tuple[Site, ...] = ()
    hint: str = ""

    @property
    def locations(self) -> list[tuple[str, int]]:
        """(file, line) of each site, the earlier access first."""
        return [(site.file, site.line) for site in self.sites]

    def __str__(self) -> str:
        rows = [
            (site.action, f"{PurePath(site.file).name}:{site.line}  {site.code}  [{site.thread}]")
            for site in self.sites
        ]
        rows += [("hint", self.hint)] * bool(self.hint)
        width = max((len(label) for label, _ in rows), default=0)
        lines = (f"  {label:<{width}}  {text.removesuffix('  []')}" for label, text in rows)
        return "\n".join([self.message, *lines])


def source_line(file: str, line: int, sources: Mapping[str, str] | None) -> str:
    """With `sources`, the file names are a candidate's word and nothing is read from disk."""
    if sources is None:
        return linecache.getline(file, line).strip()[:100]
    return "".join(sources.get(file, "").split("\n")[line - 1 : line]).strip()[:100]


class _Meaning(NamedTuple):
    kind: str
    message: str
    hint: str
    severity: Severity = "error"


# {where} is a memory space or buffer, {at} an offset in it, {order} such as "read after write".
MEANINGS = {
    "race_block": _Meaning(
        "race", "race in {where}: {order}, no barrier between",
        "add cute.arch.sync_threads() between them"),
    "race_warp": _Meaning(
        "race", "race in {where}: {order} by lanes of one warp, no warp barrier between",
        "add cute.arch.sync_warp() between them; a shuffle does not order memory"),
    "race_grid": _Meaning(
        "race", "race in {where}: {order} by different blocks, with nothing to order them",
        "give each location one owner, or order the blocks with a cluster barrier or a release and an acquire"),
    "race_ranks": _Meaning(
        "race", "race in {where}: {order} on different ranks, with nothing to order them",
        "signal with a release and wait with an acquire, both at sys scope"),
    "race_launches": _Meaning(
        "pdl_race", "race in {where}: {order} by launches that overlap under PDL",
        "call cute.arch.griddepcontrol_wait() in every thread that touches it, before it does"),
    "race_scope": _Meaning(
        "race", "race in {where}: {order}, with a scope that does not reach the other thread",
        "use gpu scope between blocks, and sys scope between ranks"),
    "race_copy": _Meaning(
        "race", "race in {where}: {order}, while an asynchronous copy may be under way",
        "wait for the copy's group or for the right phase of its mbarrier, then pass a barrier before others use it"),
    "race_tensor": _Meaning(
        "race", "race in {where}: {order}, while a tensor-core operation may be under way",
        "an MMA or copy needs tcgen05.commit and a wait on its mbarrier; a load or store needs tcgen05.wait"),
    "race_weak_barrier": _Meaning(
        "race", "race in {where}: {order}, with a barrier between that is too weak to pass writes on",
        "arrive with release and wait with acquire, at cluster scope if the two are in different blocks"),
    "loose_reuse": _Meaning(
        "race", "{where} is overwritten after a read that only a relaxed or narrow barrier orders",
        "the read has been executed; a release and an acquire of the right scope would make that formal", "advisory"),
    "relaxed_multimem": _Meaning(
        "race", "a multimem load of {where} follows relaxed polling, with no acquire",
        "NVIDIA's own kernels do this; an acquire would make it formal", "advisory"),
    "proxy": _Meaning(
        "proxy", "{order} in {where} through the async proxy, no proxy fence between",
        "add fence.proxy.async after the ordinary access, before the barrier that hands the memory on"),
    "mailbox_overwrite": _Meaning(
        "mailbox", "unordered writes to a polled location of {where}: one may wipe a message that nobody has read",
        "re-arm a slot before the writer can learn that it is free, and rotate enough buffers"),
    "mbarrier_missing": _Meaning(
        "mbarrier", "use of an mbarrier at byte {at} of {where} that is not initialised, or was overwritten",
        "initialise it, then pass a barrier; between blocks, fence.mbarrier_init and a cluster barrier"),
    "mbarrier_init_race": _Meaning(
        "mbarrier", "use of an mbarrier that may not be initialised yet",
        "pass a barrier after the init; between blocks, fence.mbarrier_init and a cluster barrier"),
    "mbarrier_count": _Meaning(
        "mbarrier", "an mbarrier gets more arrivals than it expects, or a count out of range",
        "its count must be the number of threads that arrive in each phase"),
    "mbarrier_overrun": _Meaning(
        "mbarrier", "an mbarrier is signalled for a phase while the one before may not be over",
        "check its arrival and byte counts, and wait for the stage to be free before filling it again"),
    "mbarrier_stale": _Meaning(
        "mbarrier", "a wait on an mbarrier could pass on an older phase of the same parity",
        "wait for every phase in turn, and flip the parity each time"),
    "mbarrier_elsewhere": _Meaning(
        "mbarrier", "the data and its mbarrier are in different blocks", "map both addresses to the same block"),
    "exit_before_copy": _Meaning(
        "async_lifetime", "a block may exit while an asynchronous operation still uses its shared memory",
        "wait for the operation before the block's last thread exits"),
    "tensor_unallocated": _Meaning(
        "out_of_bounds", "access to columns of {where}, from {at}, that are not allocated", "allocate more columns"),
    "tensor_rows": _Meaning(
        "out_of_bounds", "access to row {at} of {where}, which this warp or shape cannot reach",
        "warp w reaches the 32 rows from 32 * (w % 4)"),
    "tensor_allocation": _Meaning(
        "tensor_memory", "an allocation of tensor memory that cannot succeed",
        "a power of two from 32 columns, 512 in all, and before the permit is given up"),
    "tensor_leak": _Meaning("tensor_memory", "a block exits with tensor memory allocated", "call tcgen05.dealloc"),
    "bad_descriptor": _Meaning("descriptor", "a descriptor does not fit its instruction", ""),
    "unknown_operand": _Meaning(
        "unsupported", "the emulator does not know a mode that this descriptor asks for", "", "incomplete"),
    "multicast_misuse": _Meaning("multicast", "an ordinary access to {where}", "use a multimem instruction"),
    "not_multicast": _Meaning("multicast", "a multimem access to an address that is not a multicast one", ""),
    "partial_warp": _Meaning(
        "barrier_divergence", "only some lanes execute an instruction that takes the whole warp",
        "move it out of the branch"),
    "same_bytes": _Meaning(
        "race", "unordered writes of identical bytes to {where}", "let one thread write", "advisory"),
    "before_wait": _Meaning(
        "pdl_race", "{where} is used before the PDL wait, while the kernel before may still be using it",
        "before cute.arch.griddepcontrol_wait(), only read constants and settled buffers; every thread must wait"),
    "non_coherent": _Meaning(
        "pdl_race", "non-coherent load of {where}, which is written while this launch may be running",
        "the compiler may move ld.global.nc above any wait or barrier; use an ordinary load"),
    "out_of_bounds": _Meaning(
        "out_of_bounds", "out-of-bounds access at byte {at} of {where}", "check the index and its guard"),
    "stray_write": _Meaning(
        "out_of_bounds", "write at byte {at} of {where}, which belongs to no row or slot of this call",
        "compute the offset in 64 bits, from the run-time stride"),
    "wild_address": _Meaning(
        "out_of_bounds", "access to address {at:#x}, which is in no buffer", "check the pointer arithmetic"),
    "misaligned": _Meaning(
        "misaligned", "misaligned access at byte {at} of {where}", "an access must be aligned to its own size"),
    "read_only": _Meaning(
        "read_only", "write to {where}, which is read-only", "write only to outputs, state and scratch"),
    "copy_size": _Meaning("out_of_bounds", "an asynchronous copy's source size exceeds its size", ""),
    "unwritten": _Meaning(
        "uninitialized", "use of a value that nothing wrote",
        "write it first, or select around it: a product with zero is still NaN"),
    "unwritten_register": _Meaning(
        "uninitialized", "use of a register that nothing wrote", "give it a value on every path"),
    "unwritten_lane": _Meaning(
        "uninitialized", "use of a value shuffled from a lane that did not take part",
        "move the shuffle out of the branch"),
    "deadlock": _Meaning(
        "deadlock", "deadlock: every thread that is left waits for something that cannot happen",
        "every thread that a barrier counts must reach it, and every polled value must be written"),
    "deadlock_residency": _Meaning(
        "deadlock", "deadlock: the resident blocks wait for ever, while {at} more cannot start until they exit",
        "blocks that wait for each other must all fit on the GPU at once"),
    "warp_divergence": _Meaning(
        "barrier_divergence", "lanes of one warp are at different barriers", "move the barrier out of the branch"),
    "not_a_member": _Meaning(
        "barrier_divergence", "a lane executes a warp instruction whose mask leaves it out",
        "the mask must name every lane that executes it"),
    "barrier_skipped": _Meaning(
        "barrier_divergence", "the warps of a block pass different numbers of block barriers",
        "move the barrier out of the branch, or use a named barrier with a thread count"),
    "barrier_mismatch": _Meaning(
        "barrier_divergence", "warps meet at different block barriers",
        "a named barrier with a thread count says that this is meant", "advisory"),
    "barrier_exit": _Meaning(
        "barrier_divergence", "some threads exit without reaching a block barrier",
        "their accesses are not ordered by it", "advisory"),
    "barrier_counts": _Meaning("barrier_divergence", "warps give one barrier different thread counts", ""),
    "barrier_twice": _Meaning("barrier_divergence", "a warp arrives at a barrier twice before it completes", ""),
    "barrier_operands": _Meaning(
        "barrier_divergence", "bad barrier operands", "the id is below 16, and the count a multiple of 32"),
    "peer_not_started": _Meaning(
        "cluster_lifetime", "access to the shared memory of a block that may not have started",
        "pass a cluster barrier first; a relaxed arrival is enough"),
    "peer_exited": _Meaning(
        "cluster_lifetime", "access to the shared memory of a block that may have exited",
        "pass a cluster barrier after the access, before any block exits"),
    "trap": _Meaning("trap", "the kernel executed a trap", ""),
    "instruction_budget": _Meaning(
        "budget", "the instruction budget is spent: an endless loop, or far more work than expected",
        "check the loop's exit condition", "incomplete"),
    "memory_budget": _Meaning(
        "budget", "checking this kernel takes more than {at} MB of memory", "check a smaller case", "incomplete"),
    "history_budget": _Meaning(
        "budget", "too many memory accesses to keep their history", "check a smaller case", "incomplete"),
}  # fmt: skip


def describe(code: str, sites: Sequence[Site], where: str, at: int) -> Finding:
    meaning = MEANINGS[code]
    order = " after ".join(site.action for site in reversed(sites))
    return Finding(
        meaning.kind,
        meaning.severity,
        meaning.message.format(where=where, at=at, order=order),
        tuple(sites),
        meaning.hint,
    )


def verdict_of(findings: Sequence[Finding]) -> Literal["clean", "unsafe", "incomplete"]:
    severities = {finding.severity for finding in findings}
    return "unsafe" if "error" in severities else "incomplete" if "incomplete" in severities else "clean"
