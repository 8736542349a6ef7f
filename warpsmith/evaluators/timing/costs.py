"""What a PTX instruction costs once ptxas has turned it into machine instructions. Priors, not measurements."""

import enum
from functools import cache
from typing import NamedTuple

from warpsmith.emulator._core import Op, Space, Trait, ops_with
from warpsmith.emulator.program import Operation


class Unit(enum.IntEnum):
    """Each of an SM's four schedulers has its own, except the load-store unit."""

    ISSUE = 0
    INTEGER = 1
    SPECIAL = 2
    LOAD_STORE = 3
    TENSOR = 4


class Cost(NamedTuple):
    issue: int
    """Machine instructions."""
    latency: int
    unit: Unit = Unit.ISSUE
    busy: int = 0
    """Cycles for which it occupies `unit`."""


FREE = Cost(0, 0)
_FLOAT, _INTEGER = Cost(1, 4), Cost(1, 4, Unit.INTEGER, 2)
_SPECIAL = Cost(1, 20, Unit.SPECIAL, 8)
_ACCESSES = ops_with(Trait.Accesses)


def moves_data(operation: Operation) -> bool:
    """Whether the trace has an entry for it. Parameters and constants are operands of other instructions."""
    return operation.op in _ACCESSES and operation.space not in (Space.param, Space.const)


def reads_memory(operation: Operation) -> bool:
    """Of an access: whether something comes back."""
    return bool(operation.results) or operation.op == Op.CopyAsync


def cost_of(operation: Operation) -> Cost:
    if operation.op == Op.Alu:
        return _arithmetic(operation.opcode)
    if operation.op == Op.Collective:
        return _FLOAT if operation.opcode.startswith(("bar", "vote", "elect")) else Cost(1, 24, Unit.LOAD_STORE, 1)
    if operation.op == Op.Mma:
        return Cost(1, 16 * operation.count, Unit.TENSOR, 2 * operation.count)
    if operation.op in (Op.MoveMatrix, Op.TensorLoad, Op.PhaseWait):
        return Cost(1, 24, Unit.LOAD_STORE, 1)
    if operation.op in (Op.TensorLoadsUsed, Op.GroupSum):  # neither is an instruction of its own
        return FREE
    if operation.op == Op.Special:
        return Cost(1, 20)
    if operation.op == Op.Branch:
        return Cost(1, 10)
    return FREE if operation.op == Op.Load and not moves_data(operation) else Cost(1, 0)


@cache
def _arithmetic(opcode: str) -> Cost:
    name, *parts = opcode.split(".")
    floats = [part for part in parts if part.startswith(("f1", "f3", "f6", "bf", "tf"))]
    if (
        name in ("mov", "cvta", "ld", "st", "cp")
        or (name in ("neg", "abs") and floats)
        or (name == "cvt" and not floats)
    ):
        return FREE  # a choice of register, or an operand modifier
    if "f64" in parts:
        return Cost(1, 64, Unit.SPECIAL, 64)
    if "approx" in parts or "full" in parts:
        return _SPECIAL if "ftz" in parts and name != "div" else Cost(3, 30, Unit.SPECIAL, 8)
    if name in ("div", "rem", "sqrt", "rcp"):
        return Cost(9, 60, Unit.SPECIAL, 8) if floats else Cost(20, 120, Unit.SPECIAL, 24)
    if name in ("popc", "clz", "bfind", "brev") or (name == "cvt" and len(floats) == 1):
        return _SPECIAL
    if "f32x2" in parts:
        return Cost(2, 4)  # one instruction, but two passes through the pipe
    if floats and name in ("add", "sub", "mul", "fma", "mad"):
        return _FLOAT
    if parts[-1:] in (["s64"], ["u64"], ["b64"]):
        return Cost(3, 12, Unit.INTEGER, 2) if name in ("mul", "mad") else Cost(2, 8, Unit.INTEGER, 4)
    return _FLOAT if name in ("mul", "mad", "add", "sub") else _INTEGER
