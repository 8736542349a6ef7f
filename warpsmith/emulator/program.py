"""A lowered kernel: core instructions over virtual 32-bit words, with their places in the source."""

from dataclasses import dataclass, field
from itertools import pairwise

from warpsmith.emulator import _core
from warpsmith.emulator._core import Op, Scope, Space

ENDS_RUN = {
    Op.Branch, Op.Exit, Op.Barrier, Op.ClusterArrive, Op.ClusterWait, Op.GridWait, Op.GridTrigger,
    Op.CommitAsync, Op.WaitAsync, Op.Fence, Op.WaitBulk, Op.Arrive, Op.PhaseWait, Op.StoreAsync, Op.BulkCopy,
    Op.TensorCopy, Op.TensorMma, Op.TensorFill,
}  # fmt: skip


@dataclass(slots=True)
class Step:
    """One core instruction; core/program.h gives the meaning of the fields. A source below 0 is a constant."""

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


@dataclass
class Program:
    steps: list[Step]
    runs: dict[int, range]
    """The straight runs of steps by their first, cut wherever a thread can branch or wait."""
    parameter_offsets: list[int]
    parameter_sizes: list[int]
    unsupported: list[tuple[Step, str]]
    kernel: "_core.Kernel"


def find_runs(steps: list[Step]) -> dict[int, range]:
    starts = {0, len(steps)} | {step.target for step in steps if step.op == Op.Branch}
    starts |= {pc + 1 for pc, step in enumerate(steps) if step.op in ENDS_RUN}
    ordered = sorted(starts)
    return {start: range(start, end) for start, end in pairwise(ordered)}
