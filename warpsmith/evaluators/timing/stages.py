"""Stands in for ptxas's scheduler: orders each straight run of PTX, and cuts it into stages.

A stage waits for some loads, computes for a fixed time, then may access memory. All that does not
depend on memory is worked out here, once, so the simulation has few events.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from warpsmith.emulator._core import Op, Scope, Space
from warpsmith.emulator.program import ENDS_RUN, Operation, Program
from warpsmith.evaluators.timing.costs import FREE, Cost, Unit, cost_of, moves_data

_NOMINAL_GLOBAL, _NOMINAL_SHARED = 800, 30  # cycles that the ordering assumes


@dataclass
class Stage:
    waits: list[int] = field(default_factory=list)
    """The loads whose results it needs."""
    cycles: int = 0
    """With a scheduler to itself."""
    demand: dict[Unit, int] = field(default_factory=lambda: defaultdict(int))
    access: int | None = None
    lines: Counter[int] = field(default_factory=Counter)
    """Its cycles, by source line."""


class Stages:
    def __init__(self, program: Program, file: str | None) -> None:
        self.operations = [
            operation if file in (None, operation.file) else replace(operation, line=0)
            for operation in program.operations
        ]
        self._runs = program.runs
        self._writers: dict[int, list[int]] = defaultdict(list)
        for pc, operation in enumerate(self.operations):
            for word in operation.results:
                self._writers[word].append(pc)
        self.costs = [self._cost(operation) for operation in self.operations]
        self._stages: dict[int, list[Stage]] = {}
        self._loads: dict[int, list[int]] = {}

    def __getitem__(self, start: int) -> list[Stage]:
        if start not in self._stages:
            self._stages[start] = self._cut(self._ordered(self._runs[start]))
        return self._stages[start]

    def _cost(self, operation: Operation) -> Cost:
        cost = cost_of(operation)
        # A move into a register that has several writers, as at the top of a loop, is a real move.
        return Cost(1, 4) if cost == FREE and any(len(self._writers[word]) > 1 for word in operation.results) else cost

    def _loads_behind(self, word: int) -> list[int]:
        """The memory accesses that produce this word, directly or through free moves."""
        if word not in self._loads:
            found = self._loads[word] = []
            for pc in self._writers.get(word, ()):
                if moves_data(self.operations[pc]):
                    found.append(pc)
                elif self.costs[pc] == FREE:
                    found += [load for source in self.operations[pc].sources for load in self._loads_behind(source)]
        return self._loads[word]

    def _nominal_latency(self, pc: int) -> int:
        if not moves_data(self.operations[pc]):
            return self.costs[pc].latency
        return _NOMINAL_GLOBAL if self.operations[pc].space in (Space["global"], Space.generic) else _NOMINAL_SHARED

    def _ordered(self, run: range) -> list[int]:
        """As soon as possible, but no access passes a write to the same space, which may alias it."""
        ready: dict[int, int] = {}
        last_access: dict[Space, int] = defaultdict(int)
        last_write: dict[Space, int] = defaultdict(int)
        times = {}
        for pc in run:
            operation, time = self.operations[pc], 0
            for word in (*operation.sources, *operation.guard):
                time = max(
                    time,
                    ready[word]
                    if word in ready
                    else max(map(self._nominal_latency, self._loads_behind(word)), default=0) // 2,
                )
            if moves_data(operation):
                space = Space.shared if operation.space == Space["shared::cluster"] else operation.space
                spaces = (Space.shared, Space["global"]) if space == Space.generic else (space,)
                writes = operation.op in (Op.Store, Op.StoreMatrix, Op.Atomic) or operation.scope != Scope.weak
                time = max(time, *((last_access if writes else last_write)[each] for each in spaces))
                for each in spaces:
                    last_access[each] = max(last_access[each], time)
                    last_write[each] = time if writes else last_write[each]
            times[pc] = time
            ready.update(dict.fromkeys(operation.results, time + self._nominal_latency(pc)))
        return sorted(run, key=lambda pc: (self.operations[pc].op in ENDS_RUN, times[pc]))

    def _cut(self, order: list[int]) -> list[Stage]:
        stages, now = [Stage()], 0
        ready: dict[int, int] = defaultdict(int)
        unit_free: dict[Unit, int] = defaultdict(int)
        waited: set[int] = set()
        for pc in order:
            operation, cost = self.operations[pc], self.costs[pc]
            sources = (*operation.sources, *operation.guard)
            operands = max((ready[word] for word in sources), default=0)
            if cost == FREE:
                ready.update(dict.fromkeys(operation.results, operands))
                continue
            loads = {load for word in sources for load in self._loads_behind(word)} - waited
            if stages[-1].access is not None or (loads and stages[-1].cycles):
                stages.append(Stage())
            stage = stages[-1]
            stage.waits += sorted(loads)
            waited |= loads
            start = max(now, operands, unit_free[cost.unit])
            end = start + (cost.latency if operation.op == Op.Branch else cost.issue)
            unit_free[cost.unit] = start + cost.busy
            ready.update(dict.fromkeys(operation.results, start + cost.latency))
            stage.cycles += end - now
            stage.lines[operation.line] += end - now
            stage.demand[Unit.ISSUE] += cost.issue
            if cost.busy:
                stage.demand[cost.unit] += cost.busy
            if moves_data(operation):
                stage.access = pc
                waited.discard(pc)
            now = end
        return stages
