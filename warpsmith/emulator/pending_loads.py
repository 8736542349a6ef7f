"""Finds where a warp's tcgen05.ld instructions must be complete, though no tcgen05.wait::ld has said so.

A load writes its registers late, and the first instruction that needs one waits for it. But ptxas moves arithmetic
freely, also past the barrier that frees the tensor memory. It does not move a store there. So a load can do no harm
once a value from it has been stored, or once nothing more will use the values that the kernel wanted from it. Any
other use counts only in a kernel whose machine code shows that ptxas has left each wait in front of the barriers.
"""

from dataclasses import dataclass, replace

from warpsmith.emulator import flow
from warpsmith.emulator._core import Op, Space
from warpsmith.emulator.machine_code import MachineCode
from warpsmith.emulator.program import Operation, find_runs

_STORES = {Op.Store, Op.StoreMatrix, Op.StoreAsync, Op.Atomic, Op.TensorStore}
_HANDING_ON = {Op.Arrive, Op.Barrier, Op.ClusterArrive, Op.Fence, Op.TensorFree, Op.TensorMma, Op.TensorFill, Op.Branch}
_OLDEST = 64  # the core remembers this many loads


@dataclass(frozen=True)
class _Load:
    may: int
    """The words that come from it on some path, as the bits of an integer."""
    must: int
    """Those that do on every path."""
    age: int
    """The most load operations that there can have been since it began."""
    read: bool = False
    """Whether an instruction takes a value from it, on any path."""


_Pending = dict[int, _Load] | None
"""By the load's first operation. None if every load has been waited for."""


def mark_used_loads(operations: list[Operation], machine_code: MachineCode) -> list[Operation]:
    """The same code, with a TensorLoadsUsed wherever that may tell the race check something."""
    if not any(operation.op == Op.TensorLoad for operation in operations):
        return operations
    runs = find_runs(operations)
    ages, hopeful = (_pending_ages(operations, runs, uses) for uses in (_STORES, {*_STORES, Op.Alu}))
    if hopeful != ages and machine_code.awaits_tensor_loads():
        ages = hopeful

    marked, moved = list[Operation](), {}
    for start, run in runs.items():
        moved[start], last = len(marked), operations[run[-1]]
        marked += operations[start : run[-1]]
        if start in ages:
            marked.append(
                Operation(Op.TensorLoadsUsed, offset=ages[start], file=last.file, line=last.line, lineless=True)
            )
        marked.append(last)
    for operation in marked:
        if operation.op == Op.Branch:
            operation.target = moved[operation.target]
    return marked


def _pending_ages(operations: list[Operation], runs: dict[int, range], uses: set[Op]) -> dict[int, int]:
    """By each run that ends in handing something on with loads not waited for: how many of the last may be pending."""
    graph = flow.successors(operations, runs)
    _, live_out = flow.liveness(operations, runs, graph)
    before: dict[int, _Pending] = dict.fromkeys(runs)
    after: dict[int, _Pending] = {}
    stale = set(runs)
    while stale:
        stale.remove(start := min(stale))
        after[start] = _through(operations, runs[start], before[start], live_out[start], uses)
        for following in graph[start]:
            if (merged := _merged(before[following], after[start])) != before[following]:
                before[following] = merged
                stale.add(following)
    return {
        start: max((load.age for load in pending.values()), default=0)
        for start, pending in after.items()
        if pending is not None and operations[runs[start][-1]].op in _HANDING_ON
    }


def _merged(a: _Pending, b: _Pending) -> _Pending:
    if a is None or b is None:
        return b if a is None else a
    return a | b | {pc: _either(a[pc], b[pc]) for pc in a.keys() & b}


def _either(a: _Load, b: _Load) -> _Load:
    return _Load(a.may | b.may, a.must & b.must, max(a.age, b.age), a.read and b.read)


def _through(operations: list[Operation], run: range, pending: _Pending, live: int, uses: set[Op]) -> _Pending:
    for pc in run:
        operation = operations[pc]
        if operation.op == Op.TensorWait and not operation.form and not operation.guard:
            pending = None
        if pending:
            pending = _after(operation, pending, uses)
        if operation.op == Op.TensorLoad:
            pending = {key: replace(load, age=min(load.age + 1, _OLDEST)) for key, load in (pending or {}).items()}
            first = pc - operation.target // len(operations[pc - bool(operation.target)].results)
            results = _bits(operation.results)
            old = pending.get(first, _Load(0, 0, 1))
            pending[first] = _Load(old.may | results, old.must * (first != pc) | results, old.age)
    if pending is None:
        return None
    # The newest load stays pending if nothing reads it, since then nothing waits for it.
    newest = min((load.age for load in pending.values()), default=0)
    return {
        key: replace(load, may=load.may & live, must=load.must & live, read=load.read or bool(load.may & live))
        for key, load in pending.items()
        if load.may & live or (not load.read and load.age == newest)
    }


def _after(operation: Operation, pending: dict[int, _Load], uses: set[Op]) -> dict[int, _Load]:
    sources, results = _bits(operation.sources), _bits(operation.results)
    kept, changed = ~results if not operation.guard else -1, {}
    for key, load in pending.items():
        if operation.op == Op.Store and operation.space == Space.local and load.may & sources:
            changed[key] = replace(load, may=-1, read=True)  # ptxas may keep that array in registers
        elif operation.op not in uses or operation.guard or not load.must & sources:
            may = load.may & kept | (results if load.may & (sources | _bits(operation.guard)) else 0)
            must = load.must & ~results | (results if load.must & sources and not operation.guard else 0)
            changed[key] = _Load(may, must, load.age, load.read or bool(load.may & sources))
    return changed


def _bits(words: list[int]) -> int:
    return sum(1 << word for word in set(words) if word >= 0)
