"""Which machine instructions ptxas made of each PTX instruction, and how long a warp spends on each.

The emulator runs PTX, so the trace names PTX instructions. The binary's line table ties the two together.
"""

import bisect
import itertools
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable

from warpsmith.emulator._core import Op, Space, Trait, ops_with
from warpsmith.emulator.program import ACCESSES, Operation, Program
from warpsmith.errors import ToolFault
from warpsmith.evaluators.timing.pipes import MEMORY, SIGNALLING, TAKEN_BRANCH, cost_of

_WITH_ENTRIES = ACCESSES | ops_with(Trait.Syncs) | ops_with(Trait.Records)
# Each of these becomes one machine instruction.
_SINGLE = re.compile(
    r"(fma|mul|add|sub)(\.rn)?(\.ftz)?\.(f32|f32x2|b?f16x2)|(add|sub|mul\.lo)\.[su]32|mma\..*m16n8k16.*\.f32\.b?f16\..*"
)


def has_entries(operation: Operation) -> bool:
    """In the trace. Parameters and constants are operands of other instructions."""
    return operation.op in _WITH_ENTRIES and operation.space not in (Space.param, Space.const)


class Attribution:
    """A machine instruction is known by its place in `code`."""

    def __init__(self, program: Program) -> None:
        self._operations, self.code = program.operations, program.machine_code.instructions
        if not any(each.ptx_line for each in self.code):
            raise ToolFault("the timing model needs nvdisasm, and a binary that was assembled with line information")
        self.loops = self._loops()
        """By pc: the innermost loop around it, or an empty range."""
        ends = (each.opcode.startswith(("BRA", "EXIT", "RET", "BRX")) for each in self.code)
        starts = (bool(each.labels) or ended for each, ended in zip(self.code, (False, *ends), strict=False))
        self._blocks = list(itertools.accumulate(starts))
        self.made = self._made()
        """By pc."""
        self.cycles = self._cycles()
        self._latest_entry = self._latest_entries()

    def is_main(self, place: int, pc: int) -> bool:
        """Whether it is the one that does what the operation's entry records."""
        each, operation = self.code[place], self._operations[pc]
        pattern = MEMORY if operation.op in (*ACCESSES, Op.StoreAsync) else SIGNALLING
        return has_entries(operation) and not each.spills and bool(pattern.match(each.opcode))

    def copies(self, run: range) -> int:
        """How often the binary has a run, as after unrolling. Its accesses and plain arithmetic vote."""

        def fewest(places: Iterable[int]) -> list[int]:  # one that expands has parts of different kinds
            return sorted(Counter(self.code[place].opcode.partition(".")[0] for place in places).values())[:1]

        votes = list[int]()
        for pc in (pc for pc in run if pc in self.made):
            operation, places = self._operations[pc], self.made[pc]
            if has_entries(operation) and (self.loops[pc] or operation.op in ACCESSES):
                votes += fewest(place for place in places if self.is_main(place, pc))
            elif self.loops[pc] and _SINGLE.fullmatch(operation.opcode):
                votes += [len(places)]
        return statistics.median_low(votes) if votes else 1

    def sinks_past(self, place: int, run: range) -> bool:
        """Whether ptxas has moved it behind the run's last entry, or behind one of a later run."""
        return self._latest_entry[place] >= run.stop - has_entries(self._operations[run[-1]])

    def _loops(self) -> list[range]:
        loops = [range(0)] * len(self._operations)
        back = [(each.target, pc + 1) for pc, each in enumerate(self._operations) if each.op == Op.Branch]
        ends = {start: stop for start, stop in back if start < stop}
        for loop in sorted(itertools.starmap(range, ends.items()), key=len, reverse=True):
            loops[loop.start : loop.stop] = [loop] * len(loop)
        return loops

    def _made(self) -> dict[int, list[int]]:
        statements = defaultdict[int, list[list[int]]](list)  # a function's line has one for each call
        for line, pcs in itertools.groupby(range(len(self._operations)), lambda pc: self._operations[pc].ptx_line):
            statements[line].append(list(pcs))
        last_exit = max(
            (place for place, each in enumerate(self.code) if each.opcode == "EXIT"), default=len(self.code)
        )
        # What follows the last exit are slow paths, unless it is all that there is of a line.
        early = {each.ptx_line for each in self.code[: last_exit + 1]}
        made, turns, pcs_of = defaultdict[int, list[int]](list), Counter[int](), dict[int, list[int]]()
        owners = [0]
        for place, each in enumerate(self.code):
            if place > last_exit and (each.ptx_line in early or each.ptx_line not in statements):
                continue
            if each.ptx_line and each.ptx_line in statements:
                owners = [self._owner(place, pcs, turns) for pcs in statements[each.ptx_line]]
            pcs_of[place] = owners
        for _, block in itertools.groupby(pcs_of, self._blocks.__getitem__):
            # Spills and hoisted code run as often as their neighbours, whatever line they are for.
            places = list(block)
            [(loop, _)] = Counter(self.loops[pcs_of[place][0]] for place in places).most_common(1)
            usual = [place for place in places if self.loops[pcs_of[place][0]] == loop]
            for place in places:
                near = usual[max(0, bisect.bisect(usual, place) - 1)]
                for pc in pcs_of[place if self.is_main(place, pcs_of[place][0]) else near]:
                    made[pc].append(place)
        return dict(made)

    def _owner(self, place: int, pcs: list[int], turns: Counter[int]) -> int:
        """Among the operations of one line."""
        if mains := [pc for pc in pcs if self.is_main(place, pc)]:
            turns[pcs[0]] += 1
            return mains[(turns[pcs[0]] - 1) % len(mains)]
        entries = [pc for pc in pcs if has_entries(self._operations[pc])]
        return (
            entries[0]
            if len(entries) == 1 and self._operations[pcs[0]].opcode == self._operations[pcs[-1]].opcode
            else pcs[-1]
        )

    def _cycles(self) -> list[int]:
        """Its stall count, and its waits for the results of fixed latency. The simulation times the others."""
        timed = {place for pc, places in self.made.items() for place in places if self.is_main(place, pc)}
        cycles, now, released = list[int](), 0, dict[int, int]()
        for place, each in enumerate(self.code):
            start = max([now, *(time for bit, time in released.items() if bit & each.awaits)]) if each.awaits else now
            if each.sets and (place not in timed or each.opcode.startswith("SYNCS")):
                released[each.sets] = start + cost_of(each.opcode).latency
            end = start + max(each.stall, 1) + TAKEN_BRANCH * each.opcode.startswith("BRA")
            cycles.append(end - now)
            now = end
        return cycles

    def _latest_entries(self) -> list[int]:
        """By place: the highest pc with an entry that its basic block has before it."""
        mains = {place: pc for pc, places in self.made.items() for place in places if self.is_main(place, pc)}
        latest = [-1] * len(self.code)
        for place in range(1, len(latest)):
            if self._blocks[place] == self._blocks[place - 1]:
                latest[place] = max(latest[place - 1], mains.get(place - 1, -1))
        return latest
