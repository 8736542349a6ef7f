"""Control flow of a lowered kernel: the order in which diverged lanes run, and register allocation.

PTX names thousands of registers, and thousands of warps are resident, so they must share slots.
"""

import heapq
import re
from collections.abc import Iterator

from warpsmith.emulator import _core
from warpsmith.emulator._core import Op
from warpsmith.emulator.program import ACCESSES, Operation

_COMPUTES = re.compile(r"(mul|mad)\.hi|mma|(?!mov|selp|set|shfl|ld).*\.(b?f16|f32|f64)")
_MOST_BOOKKEEPING = 128  # operations of a poll's round: its counter, and its masks of what has arrived


def mark_blocking_waits(operations: list[Operation]) -> None:
    """A phase wait whose failure leads straight back to it can sleep until the phase changes, and need not spin."""
    for start, wait in enumerate(operations):
        if wait.op != Op.PhaseWait or wait.guard:
            continue
        pc = start + 1
        for _ in range(8):
            operation = operations[pc]
            if pc == start:
                wait.flags |= _core.BLOCKS
            if operation.op == Op.Branch and operation.guard in ([], wait.results):
                taken = not operation.guard or operation.flags & _core.NEGATE_GUARD
                pc = operation.target if taken else pc + 1
            elif operation.op in (Op.Nop, Op.Sleep, Op.TensorLoadsUsed) or (
                operation.op == Op.Alu and operation.opcode == wait.opcode
            ):  # the latter adds its offset
                pc += 1
            else:
                break


def mark_pure_polls(operations: list[Operation], runs: dict[int, range]) -> None:
    """A loop of strong loads, which carries nothing from round to round, can sleep until those bytes change."""
    for start, run in runs.items():
        *body, branch = (operations[pc] for pc in run)
        loads = [each for each in body if each.op == Op.Load and each.scope != _core.Scope.weak]
        if not (loads and branch.op == Op.Branch and branch.target == start):
            continue
        pure = sum(each.op in (Op.Alu, Op.Nop) for each in body) + len(loads) == len(body)
        first_write = {word: index for index, each in reversed(list(enumerate(body))) for word in each.results}
        carries = any(first_write.get(word, -1) >= index for index, each in enumerate(body) for word in each.sources)
        if pure and not carries and not any(each.guard for each in body):
            loads[0].flags |= _core.FIRST_WATCHED
            for each in (*loads, branch):
                each.flags |= _core.WATCHED


def mark_progress(operations: list[Operation], runs: dict[int, range]) -> None:
    """Flags the runs that compute, so that none is taken for a failed poll.

    One progresses if it works on values that an earlier round of a loop has left. What a load brings is not among them.
    """
    last_write = {word: pc for pc, operation in enumerate(operations) for word in operation.results}
    carried = set[int]()
    for run in runs.values():
        onward = list[str]()
        for pc in run:
            operation = operations[pc]
            left = any(word in carried or last_write.get(word, -1) >= pc for word in operation.sources)
            if left and operation.op not in ACCESSES:
                carried.update(operation.results)
                onward.append(operation.opcode)
        operations[run.start].flags |= _core.PROGRESSES * _is_work(onward)
        operations[run.start].flags |= _core.COMPUTES * _is_work([operations[pc].opcode for pc in run])


def _is_work(opcodes: list[str]) -> bool:
    return len(opcodes) > _MOST_BOOKKEEPING or any(map(_COMPUTES.match, set(opcodes)))


def successors(operations: list[Operation], runs: dict[int, range]) -> dict[int, list[int]]:
    graph = {}
    for start, run in runs.items():
        last = operations[run[-1]]
        falls_through = last.op not in (Op.Branch, Op.Exit) or bool(last.guard)
        graph[start] = [run.stop] * falls_through + [last.target] * (last.op == Op.Branch)
    return graph


def positions(runs: dict[int, range], graph: dict[int, list[int]]) -> list[int]:
    """Numbers the operations so that only loops go backwards. Running the lowest first makes lanes reconverge."""
    forward: dict[int, list[int]] = {0: []}
    path, on_path = [(0, iter(graph[0]))], {0}
    while path:
        start, rest = path[-1]
        following = next(rest, None)
        if following is None:
            on_path.remove(path.pop()[0])
        elif following not in on_path:
            forward[start].append(following)
            if following not in forward:
                forward[following] = []
                on_path.add(following)
                path.append((following, iter(graph[following])))

    waiting_for = dict.fromkeys(forward, 0)
    for targets in forward.values():
        for target in targets:
            waiting_for[target] += 1
    numbers, count, ready = [0] * sum(map(len, runs.values())), 0, [0]
    while ready:
        start = heapq.heappop(ready)
        for pc in runs[start]:
            numbers[pc] = count = count + 1
        for target in forward[start]:
            waiting_for[target] -= 1
            if not waiting_for[target]:
                heapq.heappush(ready, target)
    return numbers


def allocate(
    operations: list[Operation], runs: dict[int, range], graph: dict[int, list[int]]
) -> tuple[dict[int, int], list[int]]:
    """A slot for each word, by linear scan; and the words that some path reads before it writes them."""
    live_in, live_out = liveness(operations, runs, graph)
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for start, run in runs.items():
        mentions = [(word, start - 1) for word in _members(live_in[start])]
        mentions += [
            (word, pc)
            for pc in run
            for word in (*operations[pc].results, *operations[pc].sources, *operations[pc].guard)
        ]
        mentions += [(word, run.stop) for word in _members(live_out[start])]
        for word, pc in mentions:
            if word >= 0:
                first.setdefault(word, pc)
                last[word] = max(pc, last.get(word, pc))
    slots: dict[int, int] = {}
    busy: list[tuple[int, int]] = []
    for word in sorted(first, key=first.__getitem__):
        slots[word] = heapq.heappop(busy)[1] if busy and busy[0][0] < first[word] else len(busy)
        heapq.heappush(busy, (last[word], slots[word]))
    return slots, list(_members(live_in[0]))


def liveness(
    operations: list[Operation], runs: dict[int, range], graph: dict[int, list[int]]
) -> tuple[dict[int, int], ...]:
    """Sets of words, as the bits of an integer."""
    live_in, killed = {}, {}
    for start, run in runs.items():
        used: set[int] = set()
        defined: set[int] = set()
        for pc in run:
            operation = operations[pc]
            used.update(word for word in (*operation.sources, *operation.guard) if word >= 0 and word not in defined)
            if not operation.guard:
                defined.update(operation.results)
        live_in[start], killed[start] = (sum(1 << word for word in words) for words in (used, defined))
    live_out = dict.fromkeys(runs, 0)
    changed = True
    while changed:
        changed = False
        for start in reversed(runs):
            for following in graph[start]:
                live_out[start] |= live_in[following]
            grown = live_in[start] | live_out[start] & ~killed[start]
            changed |= grown != live_in[start]
            live_in[start] = grown
    return live_in, live_out


def _members(bits: int) -> Iterator[int]:
    while bits:
        word = bits.bit_length() - 1
        yield word
        bits ^= 1 << word
