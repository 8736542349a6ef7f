"""One checked run: buffers and launches go in, findings and traces come out."""

import enum
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from warpsmith.bundle.format import Bundle
from warpsmith.emulator import _core
from warpsmith.emulator._core import Action, Problem, RegionKind
from warpsmith.emulator.findings import Finding, Kind, Severity, Site, distinct, source_line
from warpsmith.emulator.launches import QueuedLaunch, load_program, require_room
from warpsmith.emulator.meanings import ACTIONS, REGIONS, describe
from warpsmith.emulator.printing import formatted
from warpsmith.emulator.program import Operation
from warpsmith.emulator.streams import Order, Streams
from warpsmith.hardware import Gpu, gpc_layouts

DEFAULT_BUDGET = 2_000_000_000
MEMORY_BUDGET = 16 << 30
MAX_FINDINGS = 50
MAX_BUFFERS = int(_core.SHARED_WINDOW) - 1
_NARROW_RACES = {Problem.RaceBlock: 1, Problem.RaceWarp: 2}

Progress = Callable[[QueuedLaunch, float], None]
"""Gets a running launch, and the share of its blocks that have exited."""


class Access(enum.IntFlag):
    READ_WRITE = 0
    READ_ONLY = _core.READ_ONLY
    UNWRITTEN = _core.UNWRITTEN
    PRODUCED = _core.PRODUCED
    """The kernel before the first launch may still be using it, so a PDL launch must wait."""
    SCRATCH = _core.SCRATCH
    SETTLED = _core.SETTLED
    """With PRODUCED: that kernel does not write it, so only a write must wait."""
    NEW = _core.NEW
    """Its addresses have held nothing else, so a tensor map that the host put there needs no fence."""


class Rows(NamedTuple):
    """Stretches of one length in a buffer, in bytes."""

    start: int
    length: int
    pitch: int = 0
    number: int = 1


class Queued(NamedTuple):
    work: QueuedLaunch | Site
    stream: int
    order: Order


def buffer_address(index: int) -> int:
    return (index + 1) << _core.WINDOW_SHIFT


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def unsupported(what: str, *sites: Site) -> Finding:
    return Finding(Kind.UNSUPPORTED, Severity.INCOMPLETE, what, sites)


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
        threads: int = 1,
        standalone: bool = False,
        traces_first_rank: bool = False,
        checks_races: bool = True,
    ) -> None:
        """`standalone` is for a user's own kernels, which have no contract.

        They may print. And no buffer says what the work before a PDL launch uses, so it may be any that is written.

        `traces_first_rank` takes the other ranks to be as fast as it, and is for kernels whose speed is not on trial.
        """
        self.streams, self.queue = Streams(), list[Queued]()
        self.core = _core.Machine(
            ranks,
            gpc_layouts(gpu),
            schedule_seed,
            value_seed & 0xFFFFFFFF,
            trace,
            memory_budget,
            threads,
            traces_first_rank,
            checks_races,
        )
        self._gpu, self.ranks, self._sources, self._budget, self._standalone = gpu, ranks, sources, budget, standalone
        self._buffers: dict[int, str] = {}  # by index
        self.buffer_numbers: dict[str, int] = {}
        """Of the first buffer with each name."""
        self._stream_numbers: dict[Hashable, int] = {}
        self._unsupported: list[Finding] = []
        self._launched, self._twins = Counter[Hashable](), dict[Hashable, int]()

    def add_buffer(
        self,
        name: str,
        data: np.ndarray,
        access: Access = Access.READ_WRITE,
        home: int = -1,
        lead: int = 0,
        index: int | None = None,
    ) -> int:
        """`data` is flat uint8, and is read and written in place. Returns its device address.

        `home` is the rank whose memory it is. Only the timing model asks. `lead` is the low bits of the address, and
        `index` gives the high ones; by default buffers are numbered in order.
        """
        index = len(self._buffers) if index is None else index
        self.core.add_buffer(address := buffer_address(index) + lead, data, int(access), home)
        self.buffer_numbers.setdefault(name, index)
        self._buffers[index] = f"global memory ({name}, {data.size} bytes)"
        return address

    def set_runs(self, address: int, runs: Sequence[int], size: int) -> None:
        """Makes it a finding to write to that buffer outside the `size` bytes at each of these offsets."""
        self.core.set_runs(address, list(runs), size)

    def add_multicast(self, name: str, members: Sequence[int], size: int, index: int | None = None) -> int:
        """An address whose multimem accesses go to `size` bytes at each of `members`."""
        index = len(self._buffers) if index is None else index
        self.core.add_multicast(address := buffer_address(index), list(members), size)
        self._buffers[index] = f"multicast memory ({name}, {size} bytes)"
        return address

    def enqueue(self, bundle: Bundle, symbols: Mapping[str, float], rank: int = 0, traced: bool = True) -> None:
        for launch in (each.bind(symbols) for each in bundle.launches):
            require_room(self._gpu, launch, resources := bundle.resources[launch.kernel])
            try:
                program = load_program(bundle.ptx, launch.kernel, bundle.cubin)
            except ValueError as error:
                self.give_up(str(error))
            else:
                queued = QueuedLaunch(launch, program, resources, rank, traced)
                self.launch(queued, launch.parameters, stream=rank)

    def launch(
        self, queued: QueuedLaunch, parameters: Sequence[bytes], stream: Hashable, order: Order | None = None
    ) -> int | None:
        """Returns its number, unless it is beyond a limit of the core. By default it has its stream's order."""
        for operation, what in queued.program.unsupported:
            self.give_up(f"the emulator does not know the instruction {what}", operation)
        if not self._standalone:
            for operation in queued.program.prints:
                self.give_up("the emulator cannot time a kernel that prints", operation)
        config = queued.configure(parameters)
        order = order or self.streams.order(stream, queued.launch.pdl)
        follows_kernel = order.previous is not None and isinstance(self.queue[order.previous].work, QueuedLaunch)
        config.twin = self._twin(queued)
        config.alone = self._standalone and queued.launch.pdl and not follows_kernel
        try:
            return self._add(queued, config, stream, order, True)
        except ValueError as error:
            self.give_up(str(error))
            return None

    def add_outside(self, site: Site, stream: int, order: Order, is_kernel: bool) -> int:
        """Work that the caller does itself, such as a torch operation. Returns its number."""
        return self._add(site, _core.LaunchConfig(), stream, order, is_kernel)

    def touch(self, outside: int, address: int, rows: Rows, writes: bool) -> None:
        """Says what such work did to the buffer at `address`, once it has `finished`."""
        self.core.add_outside(outside, address, writes, *rows)

    def give_up(self, reason: str, operation: Operation | None = None) -> None:
        sites = [self._site(ACTIONS[Action.Uses], operation)] if operation else []
        self._unsupported.append(unsupported(reason, *sites))

    def advance(self, progress: Progress | None = None) -> None:
        """Runs what can run. Launches that are left may be waiting for some that are yet to come."""

        def report(number: int, blocks: int) -> None:
            if progress and isinstance(queued := self.queue[number].work, QueuedLaunch):
                progress(queued, blocks / math.prod(queued.launch.grid))

        if not self._unsupported:
            self.core.run(self._budget, report if progress else None)

    def run(self, progress: Progress | None = None) -> list[Finding]:
        """Runs every launch to its end, or reports why not."""
        self.advance(progress)
        if not self._unsupported:
            self.core.require_finished()
        return self.findings

    @property
    def findings(self) -> list[Finding]:
        # Of the races between two lines, the widest has the remedy.
        found = sorted(self.core.findings, key=lambda raw: _NARROW_RACES.get(raw.problem, 0))
        return distinct([*self._unsupported, *map(self._finding, found)])[:MAX_FINDINGS]

    @property
    def problems(self) -> int:
        """It grows whenever `findings` may have."""
        return len(self._unsupported) + int(self.core.finding_count)

    @property
    def stopped(self) -> bool:
        """Whether a finding has ended the run."""
        return bool(self._unsupported or self.core.halted)

    @property
    def launches(self) -> list[QueuedLaunch]:
        return [each.work for each in self.queue if isinstance(each.work, QueuedLaunch)]

    @property
    def instructions(self) -> int:
        """Warp instructions executed."""
        return int(self.core.instructions)

    @property
    def history_bytes(self) -> int:
        return int(self.core.history_bytes)

    @property
    def triggers_early(self) -> bool:
        """Whether a launch can let the next one start while the one before it still runs."""
        return any(each.launch.pdl and not self.core.waited_first(i) for i, each in enumerate(self.launches))

    def finished(self, number: int) -> bool:
        return bool(self.core.finished(number))

    def take_output(self) -> str:
        """What kernels have printed since the last call."""
        return "".join(formatted(*call) for call in self.core.take_output())

    def reached(self, launch: int) -> np.ndarray:
        """For each operation of its program, whether any thread executed it."""
        return np.frombuffer(self.core.reached(launch), bool)

    def _twin(self, queued: QueuedLaunch) -> int:
        """One number for each rank's nth launch of a kernel in one shape."""
        kind = queued.launch.kernel, queued.launch.grid, len(queued.program.operations)
        self._launched[queued.rank, kind] += 1
        return self._twins.setdefault((kind, self._launched[queued.rank, kind]), len(self._twins))

    def _add(
        self, work: QueuedLaunch | Site, config: "_core.LaunchConfig", stream: Hashable, order: Order, is_kernel: bool
    ) -> int:
        config.stream = self._stream_numbers.setdefault(stream, len(self._stream_numbers))
        config.after, config.previous = sorted(order.after), order.previous
        number = int(self.core.add_launch(config))
        self.queue.append(Queued(work, config.stream, order))
        self.streams.add(stream, number, order, is_kernel)
        return number

    def _site(self, action: str, operation: Operation, thread: str = "") -> Site:
        return Site(
            action, operation.file, operation.line, thread, source_line(operation.file, operation.line, self._sources)
        )

    def _finding(self, raw: "_core.Finding") -> Finding:
        sites, kernels = [], [i for i, each in enumerate(self.queue) if isinstance(each.work, QueuedLaunch)]
        for site in raw.sites:
            work, action = self.queue[site.launch].work, ACTIONS[site.action].format(*site.counts)
            if isinstance(work, Site):
                sites.append(Site(action, work.file, work.line, work.thread, source_line(work.file, work.line, None)))
                continue
            thread = f"block {site.block}, warp {site.thread // 32}, lane {site.thread % 32}"
            thread = f"launch {kernels.index(site.launch)}, {thread}" if kernels[1:] else thread
            thread = f"rank {work.rank}, {thread}" if self.ranks > 1 else thread
            sites.append(self._site(action, work.program.operations[site.pc], thread))
        where = raw.where
        memory = self._buffers[where.buffer] if where.kind == RegionKind.Buffer else REGIONS[where.kind]
        return describe(raw.problem, sites, memory, where.offset)
