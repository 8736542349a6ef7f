"""Cuts each straight run of a kernel into stages, in the order and at the cost of its machine code.

A stage waits for some loads, computes for a fixed time, and may end in an instruction that has an entry in the trace.
All that does not depend on memory is worked out here, once.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from warpsmith.bundle.call_chains import Calls
from warpsmith.emulator import _core
from warpsmith.emulator._core import Op, Scope, Unit
from warpsmith.emulator.program import ACCESSES, ENDS_RUN, Operation, Program
from warpsmith.evaluators.timing.attribution import Attribution, has_entries
from warpsmith.evaluators.timing.pipes import cost_of, spilled_words

_LONGEST = 32  # instructions: a scheduler serves a stage as a whole, so others must not wait long behind one
_SLOTS = 1024
_REGISTER_BANKS = 2  # each gives one operand a cycle
_SLOW_PATH = 150  # instructions in the subroutine of a 64-bit division or root
_WAIT, _ISSUE, _ENTRY = range(3)
_FENCES = {"CTA": Scope.cta, "SYS": Scope.sys}
INSTRUCTIONS, SPILLS = "instructions", "register spills"


class Sites(NamedTuple):
    """Where in the source a kernel's time can go."""

    calls: list[Calls]
    """By pc."""
    stages: list[dict[tuple[str, Calls], float]]
    """The cycles of each, by cause."""
    stores: list[bool]
    """By pc: whether it writes."""


@dataclass
class _Stage:
    waits: list[int] = field(default_factory=list)
    demand: list[float] = field(default_factory=lambda: [0.0] * len(Unit))
    cycles: Counter[tuple[str, Calls]] = field(default_factory=Counter)
    entry: int | None = None


@lru_cache(maxsize=16)
def code_of(program: Program) -> tuple["_core.Code", Sites]:
    return _Cutter(program).cut()


def _reads(operation: Operation) -> bool:
    return operation.op in ACCESSES and (bool(operation.results) or operation.op == Op.CopyAsync)


def _calls(program: Program) -> list[Calls]:
    """What the compiler made up has no chain of its own, and takes that of the next instruction, which it serves."""
    operations = program.operations
    if not any(each.calls for each in operations):
        return [((PurePath(each.file).name, each.line),) for each in operations]
    calls, known = [each.calls for each in operations], Calls()
    for run in program.runs.values():
        known = following = next((calls[pc] for pc in reversed(run) if calls[pc]), known)
        for pc in reversed(run):
            calls[pc] = following = calls[pc] or following
    return calls


class _Cutter:
    def __init__(self, program: Program) -> None:
        self._program, self._operations, self._sass = program, program.operations, Attribution(program)
        self._calls = _calls(program)
        loads = [pc for pc, each in enumerate(self._operations) if has_entries(each) and _reads(each) and each.results]
        self._slots = {pc: number % _SLOTS for number, pc in enumerate(loads)}
        self._copies = {start: self._sass.copies(run) for start, run in program.runs.items()}
        self._places = {pc: place for run in program.runs.values() for pc in run if (place := self._place(pc, run))}
        self._writers = defaultdict[int, list[int]](list)
        for pc, operation in enumerate(self._operations):
            for word in operation.results:
                self._writers[word].append(pc)
        self._behind: dict[int, set[int]] = {}

    def cut(self) -> tuple["_core.Code", Sites]:
        code, cycles = _core.Code(len(self._operations)), list[dict[tuple[str, Calls], float]]()
        for run in self._program.runs.values():
            stages = self._stages(run)
            code.add_run(run.start, run.stop, [(s.cycles.total(), s.demand, s.waits, s.entry) for s in stages])
            cycles += [dict(stage.cycles) for stage in stages]
        for pc, operation in enumerate(self._operations):
            if has_entries(operation):
                code.set_deed(pc, self._deed(pc))
        stores = [
            each.space == _core.Space["global"] if each.op in (Op.BulkCopy, Op.TensorCopy) else not _reads(each)
            for each in self._operations
        ]
        return code, Sites(self._calls, cycles, stores)

    def _first_copy(self, pc: int, run: range) -> list[int]:
        places = self._sass.made.get(pc, [])
        return places[: math.ceil(len(places) / self._copies[run.start])]

    def _place(self, pc: int, run: range) -> float:
        """Where it needs its operands. 0 if ptxas has folded it into another, or put it off until a later run."""
        sass, places = self._sass, self._first_copy(pc, run)
        if has_entries(self._operations[pc]):
            return 1 + next((at for at in sass.made.get(pc, ()) if sass.is_main(at, pc)), places[-1] if places else -1)
        place = next((at for at in places if sass.code[at].awaits), places[-1] if places else -1)
        return 0 if place < 0 or (sass.sinks_past(place, run) and self._operations[pc].results) else 1 + place

    def _loads_behind(self, word: int) -> set[int]:
        """Those that produce it, directly or through operations that have no place."""
        if word not in self._behind:
            found, seen, stack = set[int](), {word}, [word]
            while stack:
                if (known := self._behind.get(at := stack.pop())) is not None:
                    found |= known
                    continue
                for pc in self._writers.get(at, ()):
                    if pc in self._slots:
                        found.add(pc)
                    elif pc not in self._places:
                        stack += (fresh := {*self._operations[pc].sources, *self._operations[pc].guard} - seen)
                        seen |= fresh
            self._behind[word] = found
        return self._behind[word]

    def _items(self, run: range) -> Iterator[tuple[float, int, int, int]]:
        """Each has its place, its operation, its kind, and a load's pc or a machine instruction's place."""
        latest, touched = 0.0, dict[int, float]()  # by load: where it was last made or waited for
        for pc in run:
            operation, first = self._operations[pc], self._first_copy(pc, run)
            for number, at in enumerate(self._sass.made.get(pc, ())):
                yield 1 + first[number % len(first)], pc, _ISSUE, at
            if pc not in self._places and not has_entries(operation):
                continue
            loads = {load for word in (*operation.sources, *operation.guard) for load in self._loads_behind(word)}
            made_here = (touched[load] for load in loads if run.start <= load < pc)
            place = max(self._places.get(pc, latest), touched.get(pc, 0), *made_here)
            place = math.inf if operation.op in ENDS_RUN else place
            latest = max(latest, place)
            for load in sorted(loads):
                yield place, pc, _WAIT, load
                touched[load] = max(place, touched.get(load, 0)) if load > pc else touched.get(load, 0)
            if has_entries(operation):
                touched[pc] = place
                yield place, pc, _ENTRY, pc

    def _stages(self, run: range) -> list[_Stage]:
        stages, waited, weight = [_Stage()], set[int](), 1 / self._copies[run.start]
        for _, pc, kind, item in sorted(self._items(run)):
            if kind == _WAIT and item in waited:
                continue
            stage = stages[-1]
            full = stage.demand[Unit.Issue] >= _LONGEST and kind == _ISSUE
            if stage.entry is not None or full or (kind == _WAIT and stage.cycles):
                stages.append(stage := _Stage())
            if kind == _WAIT:
                stage.waits.append(self._slots[item])
                waited.add(item)
            elif kind == _ENTRY:
                stage.entry = pc
                waited.discard(pc)
            else:
                self._issue(stage, pc, item, weight)
        return stages

    def _issue(self, stage: _Stage, pc: int, place: int, weight: float) -> None:
        each, cycles = self._sass.code[place], self._sass.cycles[place]
        cost, count = cost_of(each.opcode), 1
        if each.opcode.startswith("CALL") and "64" in self._operations[pc].opcode:
            count, cycles = _SLOW_PATH, 4 * _SLOW_PATH
        stage.demand[Unit.Issue] += count * weight
        stage.demand[Unit.Registers] += each.reads / _REGISTER_BANKS * weight
        stage.demand[cost.unit] += cost.busy * weight
        if each.spills:
            stage.demand[Unit.LoadStore] += spilled_words(each.opcode) * weight
            stage.demand[Unit.Spill] += 4 * spilled_words(each.opcode) * weight * each.opcode.startswith("STL")
        refilled = any(
            other.spills and other.sets & each.awaits for other in self._sass.code[max(0, place - 8) : place]
        )
        stage.cycles[SPILLS if each.spills or refilled else INSTRUCTIONS, self._calls[pc]] += cycles * weight  # type: ignore[assignment]

    def _deed(self, pc: int) -> "_core.Deed":
        operation, deed = self._operations[pc], _core.Deed()
        opcodes = [self._sass.code[place].opcode for place in self._sass.made.get(pc, ())]
        fences = (_FENCES.get(each.rpartition(".")[2], Scope.gpu) for each in opcodes if each.startswith("MEMBAR"))
        deed.op, deed.fence = (
            operation.op,
            max(
                fences,
                default=operation.scope if operation.op == Op.Fence and operation.flags & _core.RELEASE else Scope.weak,
            ),
        )
        deed.reads, deed.strong = _reads(operation), operation.scope != Scope.weak
        deed.acquires = any(each.startswith("CCTL.IVALL") for each in opcodes)
        deed.past_l1, deed.paired = bool(operation.flags & _core.PAST_L1), "cta_group::2" in operation.opcode
        if operation.op == Op.Atomic:
            deed.retries = any("CAS" in each for each in opcodes)
            deed.counts = not {"cas", "exch"} & set(operation.opcode.split("."))
        if operation.op in (Op.WaitAsync, Op.WaitBulk, Op.GroupWait):
            deed.pending, deed.reads_only = min(operation.offset, 1 << 16), bool(operation.form)
        if operation.op == Op.PhaseWait or (deed.strong and deed.reads):
            deed.poll_sleep_ns = self._sleep_between_tries(pc)
        deed.slot = self._slots.get(pc, 0)
        return deed

    def _sleep_between_tries(self, pc: int) -> int:
        """If its loop does nothing but poll. The trace adds the sleeps whose length is known only at run time."""
        loop = [self._operations[at] for at in self._sass.loops[pc]]
        entries = [each for each in loop if has_entries(each)]
        if any(each.op not in (Op.Load, Op.Atomic, Op.PhaseWait, Op.Sleep, Op.Fence) for each in entries):
            return 0
        return sum(
            self._program.constants[~each.sources[0]] for each in loop if each.op == Op.Sleep and each.sources[0] < 0
        )
