"""The arithmetic that a launcher does on addresses and run-time scalars, kept so that it can be repeated on others.

The operations are LLVM's. Every value is an integer: a floating-point one is its bits. Needs only the standard library.
"""

import ctypes
import math
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

Operand = int | str
"""A constant, or a symbol: a buffer, a scalar, or `$3` for the result of a launch's fourth formula."""
FLOAT = "float"
"""The operation that gives a floating-point scalar's bits."""


@dataclass(frozen=True)
class Formula:
    operation: str
    operands: tuple[Operand, ...]
    operand_bits: int
    bits: int

    def with_symbols_renamed(self, names: Mapping[str, str]) -> "Formula":
        return replace(self, operands=tuple(names.get(x, x) if isinstance(x, str) else x for x in self.operands))


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _ratio(a: float, b: float) -> float:
    return a / b if b else a * math.copysign(math.inf, b)


_ORDER = {"eq": operator.eq, "ne": operator.ne, "lt": operator.lt, "le": operator.le}
_ORDER |= {"gt": operator.gt, "ge": operator.ge}
_ON_UNSIGNED: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "udiv": operator.floordiv,
    "urem": operator.mod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << min(b, 128),
    "lshr": operator.rshift,
    "umin": min,
    "umax": max,
    "zext": int,
    "trunc": int,
    "uitofp": float,
    "bit_length": int.bit_length,
    "ctpop": int.bit_count,
    "select": lambda condition, a, b: a if condition & 1 else b,
    **{f"u{name}": function for name, function in _ORDER.items()},
}
_ON_SIGNED: dict[str, Callable[..., float]] = {
    "sdiv": _quotient,
    "srem": lambda a, b: a - b * _quotient(a, b),
    "ashr": operator.rshift,
    "smin": min,
    "smax": max,
    "abs": abs,
    "sext": int,
    "sitofp": float,
    **{f"s{name}": function for name, function in _ORDER.items()},
}
_ON_FLOATS: dict[str, Callable[..., float]] = {
    "fadd": operator.add,
    "fsub": operator.sub,
    "fmul": operator.mul,
    "fdiv": _ratio,
    "fneg": operator.neg,
    "fabs": abs,
    "sqrt": math.sqrt,
    "fpext": float,
    "fptrunc": float,
    "fptosi": int,
    "fptoui": int,
    **{f"f{name}": function for name, function in _ORDER.items()},
}
OPERATIONS = {FLOAT, *_ON_UNSIGNED, *_ON_SIGNED, *_ON_FLOATS}


def signed(value: int, bits: int) -> int:
    return (value + (half := 1 << bits - 1)) % (2 * half) - half


def float_bits(value: float, bits: int) -> int:
    return int.from_bytes(bytes({32: ctypes.c_float, 64: ctypes.c_double}[bits](value)), "little")


def result_of(formula: Formula, values: Sequence[float]) -> int:
    """Unsigned. Raises ArithmeticError, LookupError, TypeError or ValueError if it has none."""
    name, width = formula.operation, formula.operand_bits
    if name == FLOAT:
        return float_bits(values[0], formula.bits)
    whole = [operator.index(value) % (1 << width) for value in values]  # type: ignore[arg-type]
    if name in _ON_FLOATS:
        code = {32: "<f", 64: "<d"}[width]
        result = _ON_FLOATS[name](*(struct.unpack(code, each.to_bytes(width // 8, "little"))[0] for each in whole))
    elif name in _ON_SIGNED:
        result = _ON_SIGNED[name](*(signed(each, width) for each in whole))
    else:
        result = _ON_UNSIGNED[name](*whole)
    return result % (1 << formula.bits) if isinstance(result, int) else float_bits(result, formula.bits)


def evaluated(formulas: Sequence[Formula], symbols: Mapping[str, float]) -> dict[str, float]:
    """The symbols, with those that the formulas add."""
    known = dict(symbols)
    for index, formula in enumerate(formulas):
        result = result_of(formula, [known[each] if isinstance(each, str) else each for each in formula.operands])
        known[f"${index}"] = signed(result, formula.bits) if formula.bits > 1 else result
    return known
