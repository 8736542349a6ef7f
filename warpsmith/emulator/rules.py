"""The table of lowering rules, and what the rules share. A rule turns one PTX instruction into core instructions."""

import re
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from warpsmith.emulator import _core
from warpsmith.emulator._core import AtomicOp, Op, Scope, Space
from warpsmith.emulator.builder import Builder, Unsupported, canonical
from warpsmith.emulator.ptx import Operand, Symbol, integer

Lowering = Callable[[Builder, str, list[str], list[Operand]], None]


class Rule(NamedTuple):
    lower: Lowering
    """Gets the opcode's prefix, its other modifiers and its operands."""
    forms: str
    """For the manual: which forms it takes."""


RULES: dict[str, Rule] = {}
ATOMICS = {canonical(name): (number, *rest) for number, (name, *rest) in enumerate(_core.atomic_forms())}
SPACES = dict(Space.__members__) | {
    "shared::cta": Space.shared,
    "param::entry": Space.param,
    "param::func": Space.param,
}
SCOPES = ("cta", "cluster", "gpu", "sys")
ORDERS = {
    "relaxed": 0,
    "acquire": _core.ACQUIRE,
    "release": _core.RELEASE,
    "acq_rel": _core.ACQUIRE | _core.RELEASE,
    "sc": _core.ACQUIRE | _core.RELEASE,
}
SINK = Symbol("_")
CACHE_FLAGS = dict.fromkeys(("cg", "cv", "L1::no_allocate"), _core.PAST_L1) | {"L2::evict_last": _core.EVICT_LAST}
CACHE_FLAGS |= dict.fromkeys(("cs", "lu", "L2::evict_first"), _core.EVICT_FIRST)
_CACHE_HINT = re.compile(r"L[12]::\w+|ca|cg|cs|lu|cv|wb|wt|weak")


def rule(*prefixes: str, forms: str = "") -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        RULES.update(dict.fromkeys(prefixes, Rule(function, forms)))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise Unsupported


def take(parts: list[str], choices: Container[str]) -> str | None:
    """Removes and returns the first modifier that is among `choices`."""
    found = next((part for part in parts if part in choices), None)
    if found is not None:
        parts.remove(found)
    return found


def take_policy(code: Builder, parts: list[str], operands: list[Operand]) -> None:
    if take(parts, ("L2::cache_hint",)):
        require(operands)
        code.emit(Op.CachePolicy, [], code.source(operands.pop(), "l")[1:])


def access(code: Builder, parts: list[str], operands: list[Operand], strong: bool) -> tuple[dict[str, Any], int]:
    """Takes the modifiers that all memory accesses share. Returns their fields, and the vector length."""
    take_policy(code, parts, operands)
    hints = sum({CACHE_FLAGS.get(part, 0) for part in parts})
    parts[:] = [part for part in parts if not _CACHE_HINT.fullmatch(part)]
    order, volatile = take(parts, ORDERS), take(parts, ("volatile",))
    scope = take(parts, SCOPES) or ("sys" if volatile else "gpu" if strong else "weak")
    require(not order or scope != "weak")
    fields = {
        "space": SPACES[take(parts, SPACES) or "generic"],
        "scope": Scope[scope],
        "flags": ORDERS[order or "relaxed"] | _core.NON_COHERENT * bool(take(parts, ("nc",))) | hints,
    }
    return fields, int((take(parts, ("v2", "v4", "v8")) or "v1")[1])


def small_literal(operand: Operand) -> int:
    value = integer(operand.text) if isinstance(operand, Symbol) else None
    if value is None or not 0 <= value < 1 << 16:
        raise Unsupported
    return value


def atomic_form(parts: list[str]) -> tuple[int, int, int]:
    """Of the operation and type that are left in `parts`: the form's number, its width and its operands."""
    operation = take(parts, AtomicOp.__members__)
    key = canonical(".".join([operation or "", *parts]))
    require(key in ATOMICS)
    number, width, arity = ATOMICS[key]
    return number, width, arity
