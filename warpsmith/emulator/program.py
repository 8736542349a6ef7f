"""A lowered kernel: core instructions over virtual 32-bit words, with their places in the source."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from warpsmith.bundle.call_chains import Calls
from warpsmith.emulator import _core
from warpsmith.emulator._core import Op, Scope, Space, Trait
from warpsmith.emulator.machine_code import MachineCode

ACCESSES = _core.ops_with(Trait.Accesses)
ENDS_RUN = _core.ops_with(Trait.EndsRun)


@dataclass(slots=True)
class Operation:
    """One core instruction; core/operations.inc gives the meaning of the fields. A source below 0 is a constant."""

    op: Op
    results: list[int] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    form: int = 0
    flags: int = 0
    space: Space = Space.generic
    scope: Scope = Scope.weak
    width: int = 0
    count: int = 0
    offset: int = 0
    target: int = 0
    guard: list[int] = field(default_factory=list)
    opcode: str = ""
    file: str = ""
    line: int = 0
    lineless: bool = False
    ptx_line: int = 0
    calls: Calls = ()


@dataclass(eq=False)
class Program:
    operations: list[Operation]
    runs: dict[int, range]
    """The straight runs of operations by their first, cut wherever a thread can branch or wait."""
    parameter_offsets: list[int]
    parameter_sizes: list[int]
    unsupported: list[tuple[Operation, str]]
    kernel: "_core.Kernel"
    static_shared_bytes: int
    machine_code: MachineCode
    constants: list[int]

    @cached_property
    def prints(self) -> list[Operation]:
        return [operation for operation in self.operations if operation.op == Op.Print]


def find_runs(operations: list[Operation]) -> dict[int, range]:
    starts = {0, len(operations)} | {operation.target for operation in operations if operation.op == Op.Branch}
    starts |= {pc + 1 for pc, operation in enumerate(operations) if operation.op in ENDS_RUN}
    ordered = sorted(starts)
    return {start: range(start, end) for start, end in pairwise(ordered)}
