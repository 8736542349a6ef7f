"""Simulates the busiest SM: its warps issue in order, queue for its units, and wait for memory and each other."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from warpsmith.emulator._core import BarrierMode, Op, Scope
from warpsmith.evaluators.timing import events
from warpsmith.evaluators.timing.costs import Unit, reads_memory
from warpsmith.evaluators.timing.events import GLOBAL, LOCAL, PEER, REMOTE, SECTOR, SHARED, BlockEvents, Entry, Event
from warpsmith.evaluators.timing.paths import LATENCY, Paths, Traffic
from warpsmith.evaluators.timing.stages import Stage, Stages
from warpsmith.hardware import Gpu

_CLUSTER_BARRIER = 16


class Delay(NamedTuple):
    """A link of a warp's critical path. A barrier hands the path of its last warp to all of them."""

    earlier: "Delay | None"
    cycles: float
    cause: str
    where: int | Stage


@dataclass(frozen=True)
class Setting:
    """What the launches around this one decide, in cycles from its start."""

    released: float = 0
    """When the dependency wait returns."""
    early_blocks: int = 1 << 30
    crowded_until: float = 0
    """Until then, only `early_blocks` find room on the SM."""
    hbm_free: float = 0
    arrivals: Mapping[int, float] = field(default_factory=dict)
    """When each write that it polls for lands, by the trace's name for the write."""


@dataclass
class Outcome:
    end: float = 0
    trigger: float = 0
    """When the last block let the next launch start."""
    vacated: float = 0
    """When the last block left its SM. Its stores may still be on their way."""
    path: Delay | None = None
    writes: dict[int, float] = field(default_factory=dict)
    """By instruction: when its last write to global memory has landed, here or on another rank."""
    hbm_use: list[tuple[float, float]] = field(default_factory=list)
    complete: bool = False
    """False if warps were left at a barrier: the kernel orders them by something that the model lacks."""

    def breakdown(self) -> Counter[tuple[str, int]]:
        """Cycles on the critical path since the dependency wait, by cause and source line."""
        total: Counter[tuple[str, int]] = Counter()
        delay = self.path
        while delay:
            lines = delay.where.lines if isinstance(delay.where, Stage) else {delay.where: 1}
            for line, weight in lines.items():
                total[delay.cause, line] += delay.cycles * weight / sum(lines.values())  # type: ignore[assignment]
            delay = delay.earlier
        return total


@dataclass
class _Barrier:
    warps: int = 0
    arrived: int = 0
    time: float = 0
    path: Delay | None = None
    done: bool = False
    waiting: list["_Warp"] = field(default_factory=list)


@dataclass
class _Block:
    live: int
    first_wave: bool
    barriers: dict[int, _Barrier] = field(default_factory=lambda: defaultdict(_Barrier))
    phases: dict[int, _Barrier] = field(default_factory=dict)
    trigger: float | None = None
    end: float = 0


@dataclass
class _Warp:
    block: _Block
    units: list[float]
    time: float
    path: Delay | None
    loads: dict[int, tuple[float, str]] = field(default_factory=dict)
    stores_done: float = 0
    copies: list[float] = field(default_factory=lambda: [0.0])
    """When each group of cp.async lands. The last is still open."""
    bulk_done: float = 0
    cluster_barrier: _Barrier | None = None
    process: Iterator[bool] = field(init=False)

    def wait(self, until: float, cause: str, where: int | Stage) -> None:
        if until > self.time:
            self.path = Delay(self.path, until - self.time, cause, where)
            self.time = until


class Sm:
    def __init__(self, gpu: Gpu, stages: Stages, traffic: Traffic, spilled_words: int, setting: Setting) -> None:
        self._gpu, self._stages, self._operations = gpu, stages, stages.operations
        self._spilled_words, self._setting, self._paths = spilled_words, setting, Paths(gpu, traffic, setting.hbm_free)
        self._outcome = Outcome(hbm_use=self._paths.hbm_use)
        self._schedulers = itertools.cycle([[0.0] * len(Unit) for _ in range(4)])
        self._load_store = self._tensor = self._copier = 0.0
        self._queue: list[tuple[float, int, _Warp]] = []
        self._order = itertools.count()
        self._phases: list[_Barrier] = []

    def run(self, warps: BlockEvents, blocks: int, resident: int) -> Outcome:
        """Runs `blocks` copies of one block, `resident` at a time."""
        outcome, started, finished = self._outcome, min(blocks, resident), 0
        for index in range(started):
            self._start(warps, 0 if index < self._setting.early_blocks else self._setting.crowded_until, None)
        while self._queue or self._excuse_peers():
            warp = heapq.heappop(self._queue)[2]
            ready = next(warp.process, None)
            if ready:
                self._schedule(warp)
            if ready is not None:
                continue
            block, exit_time, path = warp.block, warp.time, warp.path
            block.live -= 1
            block.end = max(block.end, exit_time)
            for number in list(block.barriers):
                self._try_release(block, number)
            warp.wait(warp.stores_done, "stores draining", 0)
            if warp.time > outcome.end:
                outcome.end, outcome.path = warp.time, warp.path
            if not block.live:
                finished += 1
                outcome.vacated = max(outcome.vacated, block.end)
                outcome.trigger = max(outcome.trigger, block.end if block.trigger is None else block.trigger)
                if started < blocks:
                    started += 1
                    delay = self._gpu.block_start_cycles
                    self._start(warps, block.end + delay, Delay(path, delay, "next wave", 0))
        outcome.complete = finished == blocks
        return outcome

    def _excuse_peers(self) -> bool:
        """When blocks have different roles, a phase may count signals that its own waiters send later. Lets one go."""
        stuck = [phase for phase in self._phases if phase.waiting and not phase.done]
        if stuck:
            self._release(min(stuck, key=lambda phase: phase.waiting[0].time))
        return bool(stuck)

    def _start(self, warps: BlockEvents, time: float, path: Delay | None) -> None:
        block = _Block(len(warps.warps), first_wave=path is None)
        block.phases = {phase: _Barrier(count) for phase, count in warps.signals.items()}
        self._phases += block.phases.values()
        for own in warps.warps:
            warp = _Warp(block, next(self._schedulers), time, path)
            warp.process = self._execute(warp, own)
            self._schedule(warp)

    def _schedule(self, warp: _Warp) -> None:
        heapq.heappush(self._queue, (warp.time, next(self._order), warp))

    def _execute(self, warp: _Warp, own: list[Event]) -> Iterator[bool]:
        """Yields True to let earlier warps go first, and False when a barrier will wake it."""
        queue = self._queue
        for start, accesses, sync in own:
            if sync:
                yield True
                yield self._synchronize(warp, sync)
                continue
            for stage in self._stages[start]:
                for load in stage.waits:
                    if load in warp.loads:
                        warp.wait(*warp.loads.pop(load), self._operations[load].line)
                if queue and queue[0][0] < warp.time:
                    yield True
                self._compute(warp, stage)
                if stage.access in accesses:
                    if queue and queue[0][0] < warp.time:
                        yield True
                    self._access(warp, accesses[stage.access])
        # ptxas does not say where it spills, so each spilled word costs one store and one load here.
        self._load_store = max(self._load_store, warp.time) + 2 * self._spilled_words
        if self._spilled_words:
            warp.wait(self._load_store + self._spilled_words * self._gpu.l1_cycles / 4, "register spills", 0)

    def _compute(self, warp: _Warp, stage: Stage) -> None:
        now, end, units = warp.time, warp.time + stage.cycles, warp.units
        for unit, cycles in stage.demand.items():
            if unit == Unit.LOAD_STORE:
                free = self._load_store = max(self._load_store, now) + cycles
            else:
                free = units[unit] = max(units[unit], now) + cycles
            end = max(end, free)
        warp.wait(end, "instructions", stage)

    def _access(self, warp: _Warp, entry: Entry) -> None:
        gpu, operation = self._gpu, self._operations[entry.pc]
        writes = not reads_memory(operation)
        sent = self._load_store = max(self._load_store, warp.time) + entry.wavefronts
        if entry.kind == SHARED:
            done, cause = sent + gpu.shared_cycles * (not writes), "shared memory"
        elif entry.kind == LOCAL or entry.hit:
            done, cause = sent + gpu.l1_cycles * (not writes), "L1 hit"
        elif entry.kind == PEER:
            done, cause = self._paths.to_peer(sent, entry.sectors, writes), "peer memory"
        elif entry.kind == REMOTE:
            done, cause = self._paths.to_rank(sent, entry.sectors, entry.amount, writes), "NVLink"
        else:
            done, cause = self._paths.to_memory(sent, entry.pc, entry.sectors, writes, warp.block.first_wave)
            if (seen := self._setting.arrivals.get(entry.phase, -math.inf) + gpu.l2_cycles) > done:
                done, cause = seen, "polling"
        if entry.kind in (GLOBAL, REMOTE) and operation.op in (Op.Store, Op.Atomic):
            self._outcome.writes[entry.pc] = max(done, self._outcome.writes.get(entry.pc, 0))
        if writes:
            warp.stores_done = max(warp.stores_done, done)
        elif operation.op == Op.CopyAsync:
            warp.copies[-1] = max(warp.copies[-1], done)
        else:
            warp.loads[entry.pc] = (done, cause)

    def _synchronize(self, warp: _Warp, entry: Entry) -> bool:
        """Returns False if the warp has to wait for others."""
        operation, block = self._operations[entry.pc], warp.block
        if entry.kind == events.AWAIT:
            return entry.phase not in block.phases or self._await(warp, block.phases[entry.phase])
        if entry.kind == events.SIGNAL:
            self._signal(warp, entry)
        elif entry.kind == events.TENSOR:  # bound by its multiplies, or by reading its operands
            busy = max(entry.amount / self._gpu.tensor_macs_per_cycle, entry.phase / self._gpu.shared_bytes_per_cycle)
            self._tensor = max(self._tensor, warp.time) + busy
        elif operation.op == Op.CommitAsync:
            warp.copies.append(0)
        elif operation.op == Op.WaitBulk and not operation.offset:
            warp.wait(warp.bulk_done - operation.form * self._gpu.l2_cycles, "stores draining", operation.line)
        elif operation.op == Op.GridWait and warp.time < self._setting.released:
            warp.time, warp.path = self._setting.released, None
        elif operation.op == Op.GridTrigger and block.trigger is None:
            block.trigger = warp.time
        elif operation.op == Op.WaitAsync:
            count = max(0, len(warp.copies) - 1 - operation.offset)
            warp.wait(max(warp.copies[:count], default=0), LATENCY, operation.line)
            del warp.copies[:count]
        elif operation.op == Op.Fence:
            trip = self._gpu.shared_cycles if operation.scope == Scope.cta else self._gpu.l2_cycles
            warp.wait(max(warp.stores_done, warp.time + trip), "fence", operation.line)
        elif operation.op == Op.ClusterArrive:
            gpu, releases = self._gpu, bool(operation.flags)
            if releases:
                warp.wait(warp.stores_done - gpu.peer_cycles, "stores before a release", operation.line)
            delay = gpu.cluster_barrier_cycles if releases else gpu.relaxed_cluster_barrier_cycles
            warp.cluster_barrier = self._arrive(warp, _CLUSTER_BARRIER, 0, delay, operation.line)
        elif operation.op == Op.ClusterWait and warp.cluster_barrier:
            return self._await(warp, warp.cluster_barrier)
        elif operation.op == Op.Barrier:
            barrier = self._arrive(
                warp, entry.wavefronts, entry.sectors, 22 + 2 * (entry.sectors or block.live), operation.line
            )
            return operation.form == BarrierMode.arrive.value or self._await(warp, barrier)
        return True

    def _signal(self, warp: _Warp, entry: Entry) -> None:
        gpu, sectors, line = self._gpu, entry.amount / SECTOR, self._operations[entry.pc].line
        if entry.hit in (events.GLOBAL_LOAD, events.GLOBAL_STORE):
            self._copier = max(self._copier, warp.time) + gpu.bulk_issue_cycles
        if entry.hit == events.GLOBAL_STORE:
            warp.bulk_done = (
                self._paths.to_memory(self._copier, entry.pc, sectors, True, False)[0] + gpu.bulk_copy_cycles
            )
            warp.stores_done = max(warp.stores_done, warp.bulk_done)
            return
        if entry.hit == events.GLOBAL_LOAD:
            time, cause = self._paths.to_memory(self._copier, entry.pc, sectors, False, warp.block.first_wave)
            time += gpu.bulk_copy_cycles
        elif entry.hit == events.PEER_TRIP:
            time, cause = self._paths.to_peer(warp.time, sectors, True), "peer memory"
        elif entry.hit == events.COPIES:
            time, cause = max(warp.time, *warp.copies), LATENCY
        elif entry.hit == events.MMAS:
            time, cause = max(warp.time, self._tensor) + gpu.tensor_cycles, "tensor cores"
        else:
            time, cause = warp.time, "barrier"
        phase, time = warp.block.phases[entry.phase], time + gpu.shared_cycles
        phase.arrived += 1
        if time > phase.time and not phase.done:
            phase.time, phase.path = time, Delay(warp.path, time - warp.time, cause, line)
        if phase.arrived == phase.warps:
            self._release(phase)

    def _arrive(self, warp: _Warp, number: int, warps: int, delay: int, line: int) -> _Barrier:
        barrier = warp.block.barriers[number]
        barrier.warps = warps
        barrier.arrived += 1
        if warp.time + delay > barrier.time:
            barrier.time, barrier.path = warp.time + delay, Delay(warp.path, delay, "barrier", line)
        self._try_release(warp.block, number)
        return barrier

    def _try_release(self, block: _Block, number: int) -> None:
        barrier = block.barriers[number]
        if barrier.arrived >= (barrier.warps or block.live):
            del block.barriers[number]
            self._release(barrier)

    def _release(self, barrier: _Barrier) -> None:
        barrier.done = True
        while barrier.waiting:
            self._await(warp := barrier.waiting.pop(0), barrier)
            self._schedule(warp)

    def _await(self, warp: _Warp, barrier: _Barrier) -> bool:
        if not barrier.done:
            barrier.waiting.append(warp)
        elif barrier.time > warp.time:
            warp.time, warp.path = barrier.time, barrier.path
        return barrier.done
