"""One checked run: buffers and bundles go in, findings and traces come out."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from warpsmith.bundle.format import Bundle, BundleError, Launch, Resources
from warpsmith.emulator import _core, lowering, ptx
from warpsmith.emulator._core import Action, Problem, RegionKind
from warpsmith.emulator.findings import Finding, Kind, Severity, Site, source_line
from warpsmith.emulator.meanings import ACTIONS, REGIONS, describe
from warpsmith.emulator.program import Operation, Program
from warpsmith.hardware import Gpu, blocks_per_sm

DEFAULT_BUDGET = 2_000_000_000
MEMORY_BUDGET = 16 << 30
MAX_FINDINGS = 50
_NARROW_RACES = {Problem.RaceBlock: 1, Problem.RaceWarp: 2}


class Access(enum.IntFlag):
    READ_WRITE = 0
    READ_ONLY = _core.READ_ONLY
    UNWRITTEN = _core.UNWRITTEN
    PRODUCED = _core.PRODUCED
    """The kernel before the first launch may still be using it, so a PDL launch must wait."""
    SCRATCH = _core.SCRATCH
    SETTLED = _core.SETTLED
    """With PRODUCED: that kernel does not write it, so only a write must wait."""


@dataclass(frozen=True)
class QueuedLaunch:
    launch: Launch
    rank: int
    program: Program
    blocks_per_sm: int
    resources: Resources
    traced: bool


_parse = lru_cache(maxsize=1)(ptx.parse)  # the kernels of one module are loaded one after another


@lru_cache(maxsize=16)
def load_program(text: str, kernel: str) -> Program:
    module = _parse(text)
    if kernel not in module.entries:
        raise ptx.PtxError(f"the PTX has no kernel {kernel}")
    return lowering.lower(module, module.entries[kernel])


def occupancy(bundle: Bundle, launch: Launch) -> int:
    resources = bundle.resources[launch.kernel]
    threads, shared = math.prod(launch.block), launch.shared_bytes + resources.static_shared_bytes
    if blocks := blocks_per_sm(threads, resources.registers, shared):
        return blocks
    raise BundleError(
        f"a block of {threads} threads with {resources.registers} registers each and {shared} bytes "
        "of shared memory does not fit on an SM"
    )


def buffer_address(index: int) -> int:
    return (index + 1) << _core.WINDOW_SHIFT


class Machine:
    def __init__(
        self,
        gpu: Gpu,
        ranks: int = 1,
        *,
        schedule_seed: int = 0,
        value_seed: int = 0,
        budget: int = DEFAULT_BUDGET,
        memory_budget: int = MEMORY_BUDGET,
        trace: bool = False,
        sources: Mapping[str, str] | None = None,
    ) -> None:
        self.launches: list[QueuedLaunch] = []
        self._core = _core.Machine(ranks, gpu.sms, schedule_seed, value_seed & 0xFFFFFFFF, budget, trace, memory_budget)
        self._ranks, self._sources = ranks, sources
        self._buffers: list[str] = []
        self._unsupported: list[Finding] = []

    def add_buffer(
        self, name: str, data: np.ndarray, access: Access = Access.READ_WRITE, home: int = -1, lead: int = 0
    ) -> int:
        """`data` is flat uint8, and is read and written in place. Returns its device address.

        `home` is the rank whose memory it is. Only the timing model asks. `lead` is the low bits of the address.
        """
        self._buffers.append(f"global memory ({name}, {data.size} bytes)")
        return int(self._core.add_buffer(data, int(access), home, lead))

    def set_runs(self, address: int, runs: Sequence[int], size: int) -> None:
        """Makes it a finding to write to that buffer outside the `size` bytes at each of these offsets."""
        self._core.set_runs(address, list(runs), size)

    def add_multicast(self, name: str, members: Sequence[int], size: int) -> int:
        """An address whose multimem accesses go to `size` bytes at each of `members`."""
        self._buffers.append(f"multicast memory ({name}, {size} bytes)")
        return int(self._core.add_multicast(list(members), size))

    def enqueue(self, bundle: Bundle, symbols: Mapping[str, int], rank: int = 0, traced: bool = True) -> None:
        """Only rank 0 is ever traced: the others do the same."""
        for launch in bundle.launches:
            resident = occupancy(bundle, launch)
            try:
                program, resources = load_program(bundle.ptx, launch.kernel), bundle.resources[launch.kernel]
                self._enqueue(QueuedLaunch(launch, rank, program, resident, resources, traced and not rank), symbols)
            except BundleError:
                raise
            except ValueError as error:  # from the parser, or a limit of the core
                self._unsupported.append(Finding(Kind.UNSUPPORTED, Severity.INCOMPLETE, str(error)))

    def run(self) -> list[Finding]:
        if self._unsupported:
            return list(dict.fromkeys(self._unsupported))[:MAX_FINDINGS]
        self._core.run()
        # One line of source is often many instructions. Of the races between two lines, the widest has the remedy.
        unique: dict[tuple[object, ...], Finding] = {}
        for raw in sorted(self._core.findings, key=lambda raw: _NARROW_RACES.get(raw.problem, 0)):
            finding = self._finding(raw)
            unique.setdefault((finding.kind, finding.severity, *sorted(finding.locations)), finding)
        # A race explains the unwritten value that it lets a thread read, so it goes first.
        ordered = sorted(unique.values(), key=lambda f: (f.severity == Severity.ADVISORY, f.kind == Kind.UNINITIALIZED))
        return ordered[:MAX_FINDINGS]

    @property
    def instructions(self) -> int:
        """Warp instructions executed."""
        return int(self._core.instructions)

    @property
    def triggers_early(self) -> bool:
        """Whether a launch can let the next one start while the one before it still runs."""
        return any(each.launch.pdl and not self._core.waited_first(i) for i, each in enumerate(self.launches))

    def reached(self, launch: int) -> np.ndarray:
        """For each operation of its program, whether any thread executed it."""
        return np.frombuffer(self._core.reached(launch), bool)

    def trace(self, launch: int) -> "_core.LaunchTrace":
        return self._core.trace(launch)

    def _enqueue(self, queued: QueuedLaunch, symbols: Mapping[str, int]) -> None:
        launch, program = queued.launch, queued.program
        values = launch.bind(symbols)
        if [len(value) for value in values] != program.parameter_sizes:
            raise BundleError(f"the parameters of a launch do not match those of {launch.kernel}")
        packed = bytearray()
        for offset, value in zip(program.parameter_offsets, values, strict=True):
            packed += bytes(offset - len(packed)) + value
        self._core.add_launch(
            queued.rank,
            program.kernel,
            launch.grid,
            launch.block,
            launch.cluster,
            launch.shared_bytes,
            launch.pdl,
            queued.traced,
            queued.blocks_per_sm,
            bytes(packed),
        )
        self.launches.append(queued)
        for operation, what in program.unsupported:
            site = self._site(ACTIONS[Action.Uses], operation)
            message = f"the emulator does not know the instruction {what}"
            self._unsupported.append(Finding(Kind.UNSUPPORTED, Severity.INCOMPLETE, message, (site,)))

    def _site(self, action: str, operation: Operation, thread: str = "") -> Site:
        return Site(
            action, operation.file, operation.line, thread, source_line(operation.file, operation.line, self._sources)
        )

    def _finding(self, raw: "_core.Finding") -> Finding:
        sites = []
        for site in raw.sites:
            queued = self.launches[site.launch]
            thread = f"block {site.block}, warp {site.thread // 32}, lane {site.thread % 32}"
            thread = f"launch {site.launch}, {thread}" if len(self.launches) > 1 else thread
            thread = f"rank {queued.rank}, {thread}" if self._ranks > 1 else thread
            action = ACTIONS[site.action].format(*site.counts)
            sites.append(self._site(action, queued.program.operations[site.pc], thread))
        where = raw.where
        memory = self._buffers[where.buffer] if where.kind == RegionKind.Buffer else REGIONS[where.kind]
        return describe(raw.problem, sites, memory, where.offset)
