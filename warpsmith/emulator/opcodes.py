"""How each PTX opcode becomes core instructions. An opcode with no rule here is looked up in core/alu*.cpp."""

import re
from collections.abc import Callable, Container
from typing import Any

from warpsmith.emulator import _core
from warpsmith.emulator._core import BarrierMode, Collective, Op, Scope, Space, Special
from warpsmith.emulator.builder import Builder, Unsupported, canonical, find_form, flattened
from warpsmith.emulator.ptx import Group, Operand, Register, Symbol, type_bits

Rule = Callable[[Builder, str, list[str], list[Operand]], None]
RULES: dict[str, Rule] = {}

_ATOMICS = {canonical(name): (number, *rest) for number, (name, *rest) in enumerate(_core.atomic_forms())}
_SPACES = dict(Space.__members__) | {"shared::cta": Space.shared, "param::entry": Space.param}
_WINDOWS = {"shared": _core.SHARED_WINDOW, "local": _core.LOCAL_WINDOW, "param": _core.PARAM_WINDOW}
_ORDERS = {
    "relaxed": 0,
    "acquire": _core.ACQUIRE,
    "release": _core.RELEASE,
    "acq_rel": _core.ACQUIRE | _core.RELEASE,
    "sc": _core.ACQUIRE | _core.RELEASE,
}
_CACHE_HINT = re.compile(r"L[12]::\w+|ca|cg|cs|lu|cv|wb|wt|weak")
_SINK, _CARRY = Symbol("_"), Register("carry", -1, 32)


def lower_instruction(code: Builder, opcode: str, operands: list[Operand]) -> None:
    name, *parts = opcode.split(".")
    RULES.get(name, _lane_wise)(code, name, parts, operands)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _require(condition: object) -> None:
    if not condition:
        raise Unsupported


def _take(parts: list[str], choices: Container[str]) -> str | None:
    """Removes and returns the first modifier that is among `choices`."""
    found = next((part for part in parts if part in choices), None)
    if found is not None:
        parts.remove(found)
    return found


def _lane_wise(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    opcode = ".".join([name, *parts])
    form, _ = find_form(opcode)
    flat = flattened(operands)
    _require(len(flat) == len(form.results) + len(form.sources))
    kinds = form.sources
    if name in ("mov", "selp") and parts[-1] in ("f32", "f64"):  # these move bits, but take decimal literals
        kinds = kinds.replace("w", "f").replace("l", "d")
    sources = [
        word for item, kind in zip(flat[len(form.results) :], kinds, strict=True) for word in code.source(item, kind)
    ]
    results = [
        word for item, kind in zip(flat, form.results, strict=False) for word in code.result(item, 1 + (kind in "lFd"))
    ]
    code.compute(opcode, results, sources)
    if name == "cvt":
        code.extend(flat[0], len(results), signed=canonical(opcode)[-2].startswith("s"))


@_rule("mov")
def _move(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    _require(len(operands) == 2)
    to, source = operands
    if parts == ["b128"]:
        values = [word for item in flattened([source]) for word in code.source(item, "l" if item != source else "q")]
        words = [word for item in flattened([to]) for word in code.result(item, 2 if item != to else 4)]
        _require(len(values) == len(words))
        for word, value in zip(words, values, strict=True):
            code.compute("mov.b32", [word], [value])
    elif isinstance(source, Group) and parts == ["b64"] and len(source.items) in (2, 4):
        values = [word for item in source.items for word in code.source(item)]
        code.compute(f"mov.pack{len(values)}.b64", code.result(to, 2), values)
    elif isinstance(source, Group) and len(source.items) > 1:
        _lane_wise(code, name, [f"pack{len(source.items)}", *parts], operands)
    elif isinstance(to, Group) and len(to.items) > 1:
        _lane_wise(code, name, [f"unpack{len(to.items)}", *parts], operands)
    else:
        _lane_wise(code, name, parts, operands)


@_rule("add", "sub", "mad", "addc", "subc", "madc")
def _sum(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    carries_in, carries_out = name.endswith("c"), _take(parts, ("cc",))
    if carries_in or carries_out:
        name = name[:3] + "c"
        operands = [
            *operands[:1],
            _CARRY if carries_out else _SINK,
            *operands[1:],
            _CARRY if carries_in else Symbol("0"),
        ]
    _lane_wise(code, name, parts, operands)


@_rule("min", "max")
def _extreme(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    if len(operands) != 4 or parts[-1:] != ["f32"]:
        return _lane_wise(code, name, parts, operands)
    opcode = ".".join([name, *parts])
    a, b, c = (code.source(operand, "f") for operand in operands[1:])
    code.compute(opcode, code.result(operands[0]), code.compute(opcode, code.fresh(), a + b) + c)


@_rule("setp")
def _compare(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    parts = [{"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(part, part) for part in parts]
    logic = _take(parts, ("and", "or", "xor"))
    _require(len(operands) == (4 if logic else 3))
    if not logic and not isinstance(operands[0], Group):
        return _lane_wise(code, name, parts, operands)
    holds = Register("comparison", -1, 1)
    _lane_wise(code, name, parts, [holds, *operands[1:3]])
    other = code.compute("mov.pred", code.fresh(), code.source(operands[3]) if logic else code.constant(1))
    outcomes = code.words(holds), code.compute("not.pred", code.fresh(), code.words(holds))
    for result, outcome in zip(flattened(operands[:1]), outcomes, strict=False):
        code.compute(f"{logic or 'and'}.pred", code.result(result), outcome + other)


@_rule("cvta")
def _convert_address(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    to_space, space = _take(parts, ("to",)), _take(parts, _SPACES)
    _require(space and parts == ["u64"] and len(operands) == 2)
    low, high = code.source(operands[1], "l")
    if window := _WINDOWS.get(str(space).split("::")[0]):
        [high] = code.constant(0 if to_space else window << _core.WINDOW_SHIFT - 32)
    code.compute("mov.b64", code.result(operands[0], 2), [low, high])


@_rule("mapa")
def _map_address(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    _lane_wise(code, name, [part for part in parts if part != "shared::cluster"], operands)


def _access(parts: list[str], operands: list[Operand], strong: bool) -> tuple[dict[str, Any], int]:
    """Takes the modifiers that all memory accesses share. Returns their fields, and the vector length."""
    if "L2::cache_hint" in parts:
        del operands[-1:]
    parts[:] = [part for part in parts if not _CACHE_HINT.fullmatch(part)]
    order, volatile = _take(parts, _ORDERS), _take(parts, ("volatile",))
    scope = _take(parts, ("cta", "cluster", "gpu", "sys")) or ("sys" if volatile else "gpu" if strong else "weak")
    _require(not order or scope != "weak")
    fields = {
        "space": _SPACES[_take(parts, _SPACES) or "generic"],
        "scope": Scope[scope],
        "flags": _ORDERS[order or "relaxed"] | _core.NON_COHERENT * bool(_take(parts, ("nc",))),
    }
    return fields, int((_take(parts, ("v2", "v4", "v8")) or "v1")[1])


@_rule("ld", "st")
def _load_or_store(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    fields, length = _access(parts, operands, strong=False)
    bits = type_bits(parts[0]) or 0 if len(parts) == 1 else 0
    _require(8 <= bits * length <= 256 and bits >= 8 and len(operands) == 2)
    values, where = operands if name == "ld" else operands[::-1]
    items, words = flattened([values]), max(1, bits // 32)
    _require(len(items) == length)
    address, offset = code.address(where)
    fields |= {"width": min(4, bits // 8), "count": length * words, "offset": offset}
    if name == "st":
        kind = {"f32": "f", "f64": "d"}.get(parts[0], {1: "w", 2: "l", 4: "q"}[words])
        return code.emit(Op.Store, [], address + [word for item in items for word in code.source(item, kind)], **fields)
    signed = parts[0].startswith("s")
    fields["flags"] |= _core.SIGNED * signed
    code.emit(Op.Load, [word for item in items for word in code.result(item, words)], address, **fields)
    for item in items:
        code.extend(item, words, signed)


@_rule("atom", "red")
def _atomic(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    fields, length = _access(parts, operands, strong=True)
    operation = _take(parts, ("add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"))
    key = canonical(".".join([operation or "", *parts]))
    _require(key in _ATOMICS)
    form, width, arity = _ATOMICS[key]
    returns, words = name == "atom", 1 + (width == 8)
    olds, values = flattened(operands[:returns]), flattened(operands[returns + 1 :])
    _require(len(operands) == returns + 1 + arity and len(values) == arity * length and len(olds) == returns * length)
    _require(width * length <= 16)
    address, offset = code.address(operands[returns])
    kind = {"f32": "f", "f64": "d"}.get(key[-1], "wl"[words - 1])
    sources = address + [word for value in values for word in code.source(value, kind)]
    results = [word for old in olds for word in code.result(old, words)]
    code.emit(Op.Atomic, results, sources, form=form, width=width, count=length, offset=offset, **fields)


@_rule("cp")
def _copy(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    if parts in (["async", "commit_group"], ["async", "wait_all"]):
        code.emit(Op.CommitAsync, [], [])
        return code.emit(Op.WaitAsync, [], []) if parts[1] == "wait_all" else None
    if parts == ["async", "wait_group"] and len(operands) == 1:
        return code.emit(Op.WaitAsync, [], [], offset=_small_literal(operands[0]))
    fields, _ = _access(parts, operands, strong=False)
    _require(parts == ["async", "global"] and fields["space"] == Space.shared and len(operands) in (3, 4))
    size = _small_literal(operands[2])
    _require(size in (4, 8, 16))
    (to, offset), (source, source_offset) = code.address(operands[0]), code.address(operands[1])
    source = code.compute("add.s64", code.fresh(2), source + code.constant(source_offset, 2))
    read = code.source(operands[-1])
    if isinstance(operands[-1], Register) and operands[-1].bits == 1:  # "ignore the source"
        read = code.compute("selp.b32", code.fresh(), code.constant(0) + code.constant(size) + read)
    code.emit(Op.CopyAsync, [], to + source + read, space=Space["global"], width=4, count=size // 4, offset=offset)


def _small_literal(operand: Operand) -> int:
    if not isinstance(operand, Symbol) or not re.fullmatch(r"[0-9]{1,4}", operand.text):
        raise Unsupported
    return int(operand.text)


@_rule("fence", "membar")
def _fence(code: Builder, _name: str, parts: list[str], _operands: list[Operand]) -> None:
    order = _take(parts, _ORDERS) or "acq_rel"
    _require(len(parts) == 1 and parts[0] in ("cta", "cluster", "gpu", "gl", "sys"))
    code.emit(Op.Fence, [], [], scope=Scope[parts[0].replace("gl", "gpu")], flags=_ORDERS[order])


@_rule("shfl", "vote", "match", "redux", "elect")
def _collective(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    key = ".".join([name, *(part for part in parts if part != "sync")]).replace("add.s32", "add.u32")
    _require("sync" in parts and key in Collective.__members__ and 2 <= len(operands) <= 5)
    value, predicate = [*flattened(operands[:1]), _SINK][:2]
    sources = [word for operand in (operands[-1], *operands[1:-1]) for word in code.source(operand)]
    sources += code.constant(0, 4 - len(sources))
    code.emit(Op.Collective, code.result(value) + code.result(predicate), sources, form=Collective[key].value)


@_rule("bar", "barrier")
def _barrier(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    aligned = _take(parts, ("aligned",)) or name == "bar"
    if parts == ["warp", "sync"] and len(operands) == 1:
        sources = code.source(operands[0]) + code.constant(0, 3)
        return code.emit(Op.Collective, code.fresh(2), sources, form=Collective["bar.warp"].value)
    if parts in (["cluster", "wait"], ["cluster", "wait", "acquire"]):
        return code.emit(Op.ClusterWait, [], [])
    if parts[:2] == ["cluster", "arrive"] and parts[2:] in ([], ["release"], ["relaxed"]):
        return code.emit(Op.ClusterArrive, [], [], flags=_core.RELEASE * ("relaxed" not in parts))
    reduces, mode = _take(parts, ("red",)), _take(parts, BarrierMode.__members__)
    _require(mode and set(parts) <= {"cta", "u32", "pred"})
    result, *inputs, vote = operands if reduces and len(operands) > 2 else [_SINK, *operands, Symbol("0")]
    _require(len(inputs) in (1, 2))
    sources = [word for operand in (*[*inputs, Symbol("0")][:2], vote) for word in code.source(operand)]
    flags = _core.ALIGNED * bool(aligned)
    code.emit(Op.Barrier, code.result(result), sources, form=BarrierMode[str(mode)].value, flags=flags)


@_rule("griddepcontrol")
def _dependency(code: Builder, _name: str, parts: list[str], _operands: list[Operand]) -> None:
    _require(parts in (["wait"], ["launch_dependents"]))
    code.emit(Op.GridWait if parts == ["wait"] else Op.GridTrigger, [], [])


@_rule("activemask")
def _active_mask(code: Builder, _name: str, _parts: list[str], operands: list[Operand]) -> None:
    _require(len(operands) == 1)
    code.emit(Op.Special, code.result(operands[0]), [], form=Special.activemask.value)


@_rule("ret", "exit", "trap", "nanosleep", "prefetch", "prefetchu")
def _plain(code: Builder, name: str, _parts: list[str], _operands: list[Operand]) -> None:
    code.emit({"ret": Op.Exit, "exit": Op.Exit, "trap": Op.Trap}.get(name, Op.Nop), [], [])
