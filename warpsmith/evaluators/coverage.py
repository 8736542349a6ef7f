"""Which of a kernel's source lines and stores the calls of a verdict reach."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from warpsmith.emulator import flow
from warpsmith.emulator._core import Op, Space, Trait, ops_with
from warpsmith.emulator.findings import source_line
from warpsmith.emulator.machine import Machine
from warpsmith.emulator.program import Operation, Program
from warpsmith.evaluators.verdict import CaseResult, Coverage, Store
from warpsmith.targets.candidate import KERNEL

_STORES = ops_with(Trait.Stores)


def coverage_of(machine: Machine) -> Coverage:
    programs, reached = dict[int, Program](), dict[int, Any]()
    for index, launch in enumerate(machine.launches):
        programs[key := id(launch.program)] = launch.program
        reached[key] = reached.get(key, False) | machine.reached(index)
    found = Coverage()
    for key, program in programs.items():
        ran = reached[key].tolist()
        for operation, has_run in zip(program.operations, ran, strict=True):
            made_up = operation.lineless or (operation.op == Op.Branch and not operation.guard)  # by the compiler
            if operation.file == KERNEL and (has_run or not made_up):
                (found.lines_run if has_run else found.lines).add(operation.line)
        for pc, store in _stores_of(program):
            (found.stores_run if ran[pc] else found.stores).add(store)
    return found


def merged(results: Iterable[CaseResult]) -> Coverage:
    total = Coverage()
    for each in (result.coverage for result in results if result.coverage):
        total |= each
    return total


def unreached_lines(coverage: Coverage) -> list[int]:
    """A store's line counts too if all that ran of it is what the compiler moved out of the branch."""
    stored = {store.line for store in coverage.stores_run if store.file == KERNEL}
    idle = {store.line for store in coverage.unreached_stores if store.file == KERNEL} - stored
    return sorted(coverage.lines - coverage.lines_run | idle)


def counterparts(stores: Sequence[Store], kernel: str, base: str) -> dict[Store, Store]:
    """For those whose lines the base has too, their places there."""
    ours, theirs = ([line.strip() for line in each.split("\n")] for each in (kernel, base))
    blocks = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks()
    moved = {0: 0} | {i + k + 1: j + k + 1 for i, j, size in blocks for k in range(size)}
    lines = {store: moved.get(store.line) if store.file == KERNEL else store.line for store in stores}
    return {
        store: Store(store.file, line, moved[store.branch])
        for store, line in lines.items()
        if line is not None and store.branch in moved
    }


def describe(stores: Sequence[Store], kernel: str) -> str:
    def at(file: str, line: int) -> str:
        return f"{file}:{line}  {source_line(file, line, {KERNEL: kernel})}".strip()

    rows = [f"  {at(s.file, s.line)}" + f"\n    behind {at(KERNEL, s.branch)}" * bool(s.branch) for s in stores[:5]]
    advice = "Remove it or, if a deployment can get there, have the contract's domain say so."
    return "\n".join(["it adds a store that no call reaches, so nothing has checked it:", *rows, advice])


def _stores_of(program: Program) -> list[tuple[int, Store]]:
    operations = program.operations

    def own_line(operation: Operation) -> int:
        return operation.line * (operation.file == KERNEL)

    sources: dict[int, list[int]] = {}
    for start, following in flow.successors(operations, program.runs).items():
        for each in following:
            sources.setdefault(each, []).append(start)

    def branch_before(start: int) -> int:
        """The line of the branch that is the only way into this run."""
        for _ in program.runs:
            if len(sources.get(start, ())) != 1:
                break
            [start] = sources[start]
            if (last := operations[program.runs[start][-1]]).op == Op.Branch and last.guard:
                return own_line(last)
        return 0

    return [
        (pc, Store(operations[pc].file, operations[pc].line, branch_before(start)))
        for start, run in program.runs.items()
        for pc in run
        if operations[pc].op in _STORES and operations[pc].space not in (Space.local, Space.param)
    ]
