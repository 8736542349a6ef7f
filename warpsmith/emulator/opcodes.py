"""How scalar, memory and barrier opcodes become core instructions. One with no rule is looked up in core/alu*.cpp."""

from warpsmith.emulator import _core, opcodes_async, opcodes_hints, opcodes_matrix  # noqa: F401  (they add rules)
from warpsmith.emulator._core import BarrierMode, Collective, Op, Scope, Space, Special
from warpsmith.emulator.builder import Builder, canonical, find_form, flattened
from warpsmith.emulator.ptx import Address, Group, Operand, Register, Symbol, type_bits
from warpsmith.emulator.rules import (
    ORDERS,
    RULES,
    SINK,
    SPACES,
    access,
    atomic_form,
    require,
    rule,
    small_literal,
    take,
)
from warpsmith.emulator.syntaxes import SYNTAXES

_WINDOWS = {"shared": _core.SHARED_WINDOW, "local": _core.LOCAL_WINDOW, "param": _core.PARAM_WINDOW}
# For each of prmt's modes, its four selectors, the first at the bottom.
_PERMUTATIONS = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}
_COLLECTIVES = {canonical(name): member.value for name, member in Collective.__members__.items()}
_CARRY = Register("carry", -1, 32)


def lower_instruction(code: Builder, opcode: str, operands: list[Operand]) -> None:
    """By its row in the core's table of operations, or else by the rule with the longest prefix."""
    if syntax := SYNTAXES.get(canonical(opcode)):
        return syntax.lower(code, operands)
    parts = opcode.split(".")
    for count in range(min(len(parts), 5), 0, -1):
        if found := RULES.get(prefix := ".".join(parts[:count])):
            return found.lower(code, prefix, parts[count:], operands)
    _lane_wise(code, parts[0], parts[1:], operands)


def _lane_wise(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    opcode = ".".join([name, *parts])
    form, _ = find_form(opcode)
    flat = flattened(operands)
    require(len(flat) == len(form.results) + len(form.sources))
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


@rule("mov")
def _move(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    require(len(operands) == 2)
    to, source = operands
    if parts == ["b128"]:
        values = [word for item in flattened([source]) for word in code.source(item, "l" if item != source else "q")]
        words = [word for item in flattened([to]) for word in code.result(item, 2 if item != to else 4)]
        require(len(values) == len(words))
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


@rule("add", "sub", "mad", "addc", "subc", "madc")
def _sum(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    carries_in, carries_out = name.endswith("c"), take(parts, ("cc",))
    if carries_in or carries_out:
        name = name[:3] + "c"
        operands = [
            *operands[:1],
            _CARRY if carries_out else SINK,
            *operands[1:],
            _CARRY if carries_in else Symbol("0"),
        ]
    _lane_wise(code, name, parts, operands)


@rule("min", "max")
def _extreme(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    if len(operands) != 4 or parts[-1:] != ["f32"]:
        return _lane_wise(code, name, parts, operands)
    a, b, c = (code.source(operand, "f") for operand in operands[1:])
    if take(parts, ("abs",)):
        a, b, c = (code.compute("abs.f32", code.fresh(), each) for each in (a, b, c))
    opcode = ".".join([name, *parts])
    code.compute(opcode, code.result(operands[0]), code.compute(opcode, code.fresh(), a + b) + c)


@rule("setp")
def _compare(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    parts = [{"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(part, part) for part in parts]
    logic = take(parts, ("and", "or", "xor"))
    require(len(operands) == (4 if logic else 3))
    if parts and parts[-1].endswith("x2"):
        return _compare_pairs(code, [*parts[:-1], *filter(None, [logic]), parts[-1].removesuffix("x2")], operands)
    if not logic and not isinstance(operands[0], Group):
        return _lane_wise(code, name, parts, operands)
    holds = Register("comparison", -1, 1)
    _lane_wise(code, name, parts, [holds, *operands[1:3]])
    other = code.compute("mov.pred", code.fresh(), code.source(operands[3]) if logic else code.constant(1))
    outcomes = code.words(holds), code.compute("not.pred", code.fresh(), code.words(holds))
    for result, outcome in zip(flattened(operands[:1]), outcomes, strict=False):
        code.compute(f"{logic or 'and'}.pred", code.result(result), outcome + other)


def _compare_pairs(code: Builder, parts: list[str], operands: list[Operand]) -> None:
    """The first predicate is of the lower halves, and the second of the upper."""
    require(len(results := flattened(operands[:1])) == 2)
    halves, outcomes = (
        [Register(f"{name}{index}", -1, bits) for index in range(2)] for name, bits in (("half", 32), ("pair", 1))
    )
    for shift, outcome in zip((0, 16), outcomes, strict=True):
        for half, operand in zip(halves, operands[1:3], strict=True):
            code.compute("shr.u32", code.words(half), code.source(operand) + code.constant(shift))
        _compare(code, "setp", parts, [outcome, *halves, *operands[3:]])
    for result, outcome in zip(results, outcomes, strict=True):
        code.compute("mov.pred", code.result(result), code.words(outcome))


@rule("set", forms="To u32, s32 or f32; pairs of f16 or bf16")
def _set(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    require(len(parts) >= 3 and len(operands) >= 3)
    *how, to, source = parts
    truth = {"u32": -1, "s32": -1, "f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}.get(to.removesuffix("x2"), 0)
    require(truth)
    halves, results = [Register(f"half{index}", -1, 32) for index in range(2)], []
    for shift in (0, 16) if source.endswith("x2") else (None,):
        for half, operand in zip(halves, operands[1:3] * (shift is not None), strict=False):
            code.compute("shr.u32", code.words(half), code.source(operand) + code.constant(shift or 0))
        holds, compared = Register("set", -1, 1), operands[1:3] if shift is None else halves
        _compare(code, "setp", [*how, source.removesuffix("x2")], [holds, *compared, *operands[3:]])
        results += code.compute("selp.b32", code.fresh(), code.constant(truth) + code.constant(0) + code.words(holds))
    code.compute("mov.pack2.b32" if results[1:] else "mov.b32", code.result(operands[0]), results)


@rule("slct", forms="All")
def _select_by_sign(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    require(len(parts) >= 2 and len(operands) == 4)
    holds = Register("sign", -1, 1)
    _lane_wise(code, "setp", ["ge", *parts[:-2], parts[-1]], [holds, operands[3], Symbol("0")])
    _lane_wise(code, "selp", [parts[-2]], [*operands[:3], holds])


@rule("prmt")
def _permute(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    if mode := take(parts, _PERMUTATIONS):
        require(len(operands) == 4)
        choice = code.compute("and.b32", code.fresh(), code.source(operands[3]) + code.constant(3))
        shift = code.compute("shl.b32", code.fresh(), choice + code.constant(4))
        selectors = Register("selectors", -1, 64)
        code.compute("shr.u64", code.words(selectors), code.constant(_PERMUTATIONS[mode], 2) + shift)
        operands[3] = selectors
    _lane_wise(code, name, parts, operands)


@rule("isspacep", forms="global, shared, local, const and param")
def _is_in_space(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    require(len(parts) == 1 and parts[0] in SPACES and len(operands) == 2)
    low, high = code.source(operands[1], "l")
    window = code.compute("shr.u32", code.fresh(), [high, *code.constant(_core.WINDOW_SHIFT - 32)])
    wanted = (_WINDOWS | {"const": _core.CONST_WINDOW}).get(parts[0].split("::")[0])
    if SPACES[parts[0]] == Space.shared:  # of this block alone
        code.emit(Op.Special, rank := code.fresh(), [], form=Special.cluster_ctarank.value)
        other = code.compute("xor.b32", code.fresh(), code.compute("getctarank.u32", code.fresh(), [low]) + rank)
        window = code.compute("mad.lo.u32", code.fresh(), other + code.constant(1 << 24) + window)
    test = "setp.eq.u32" if wanted else "setp.lt.u32"
    code.compute(test, code.result(operands[0]), window + code.constant(wanted or _core.SHARED_WINDOW))


@rule("cvta", forms="64 bits")
def _convert_address(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    to_space, space = take(parts, ("to",)), take(parts, SPACES)
    require(space and parts == ["u64"] and len(operands) == 2)
    low, high = code.source(operands[1], "l")
    if window := _WINDOWS.get(str(space).split("::")[0]):
        [high] = code.constant(0 if to_space else window << _core.WINDOW_SHIFT - 32)
    code.compute("mov.b64", code.result(operands[0], 2), [low, high])


@rule("mapa", "getctarank", forms="32 and 64 bits")
def _map_address(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    _lane_wise(code, name, [part for part in parts if part != "shared::cluster"], operands)


@rule("ld", "ldu", "st", "multimem.st", forms="Up to 32 bytes in any space, order and scope; volatile, nc, cache hints")
def _load_or_store(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    fields, length = access(code, parts, operands, strong=False)
    name = name.replace("ldu", "ld")
    fields["flags"] |= _core.MULTIMEM * name.startswith("multimem")
    bits = type_bits(parts[0]) or 0 if len(parts) == 1 else 0
    require(8 <= bits * length <= 256 and bits >= 8 and len(operands) == 2)
    values, where = operands if name == "ld" else operands[::-1]
    items, words = flattened([values]), max(1, bits // 32)
    require(len(items) == length)
    address, offset = code.address(where)
    if isinstance(where, Address) and isinstance(where.base, Symbol) and where.base.text in code.call_parameters:
        fields["space"] = Space.local
    fields |= {"width": min(4, bits // 8), "count": length * words, "offset": offset}
    if name != "ld":
        kind = {"f32": "f", "f64": "d"}.get(parts[0], {1: "w", 2: "l", 4: "q"}[words])
        return code.emit(Op.Store, [], address + [word for item in items for word in code.source(item, kind)], **fields)
    signed = parts[0].startswith("s")
    fields["flags"] |= _core.SIGNED * signed
    code.emit(Op.Load, [word for item in items for word in code.result(item, words)], address, **fields)
    for item in items:
        code.extend(item, words, signed)


@rule("atom", "red", "multimem.red", forms="Integers, f16, bf16, f32 and f64; vectors; any order and scope")
def _atomic(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    fields, length = access(code, parts, operands, strong=True)
    fields["flags"] |= _core.MULTIMEM * name.startswith("multimem")
    form, width, arity = atomic_form(parts)
    returns, words = name == "atom", 1 + (width == 8)
    olds, values = flattened(operands[:returns]), flattened(operands[returns + 1 :])
    require(len(operands) == returns + 1 + arity and len(values) == arity * length and len(olds) == returns * length)
    require(width * length <= 16)
    address, offset = code.address(operands[returns])
    kind = {"f32": "f", "f64": "d"}.get(parts[-1], "wl"[words - 1])
    sources = address + [word for value in values for word in code.source(value, kind)]
    results = [word for old in olds for word in code.result(old, words)]
    code.emit(Op.Atomic, results, sources, form=form, width=width, count=length, offset=offset, **fields)


@rule("multimem.ld_reduce", forms="Integers, f16x2, bf16x2 (also acc::f32), f32 and f64")
def _load_and_reduce(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    fields, length = access(code, parts, operands, strong=False)
    fields["flags"] |= _core.WIDE_SUM * bool(take(parts, ("acc::f32",)))
    form, width, _ = atomic_form(parts + ["noftz"] * bool({"f16x2", "bf16x2"} & set(parts)))
    require(len(operands) == 2 and len(items := flattened(operands[:1])) == length and 4 <= width <= 16 // length)
    address, offset = code.address(operands[1])
    results = [word for item in items for word in code.result(item, width // 4)]
    code.emit(Op.LoadReduce, results, address, form=form, width=width, count=length, offset=offset, **fields)


@rule("fence", "membar", forms="Any order and scope; sync_restrict counts as a whole fence")
def _fence(code: Builder, _name: str, parts: list[str], _operands: list[Operand]) -> None:
    take(parts, ("sync_restrict::shared::cta", "sync_restrict::shared::cluster"))
    order = take(parts, ORDERS) or "acq_rel"
    require(len(parts) == 1 and parts[0] in ("cta", "cluster", "gpu", "gl", "sys"))
    code.emit(Op.Fence, [], [], scope=Scope[parts[0].replace("gl", "gpu")], flags=ORDERS[order])


@rule("shfl", "vote", "match", "redux", "elect", forms="sync forms, with any member mask")
def _collective(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    absolute = name == "redux" and take(parts, ("abs",))
    key = canonical(".".join([name, *(part for part in parts if part != "sync")]).replace("add.s32", "add.u32"))
    require("sync" in parts and key in _COLLECTIVES and 2 <= len(operands) <= 5)
    value, predicate = [*flattened(operands[:1]), SINK][:2]
    sources = [word for operand in (operands[-1], *operands[1:-1]) for word in code.source(operand)]
    sources += code.constant(0, 4 - len(sources))
    if absolute:
        sources[1:2] = code.compute("abs.f32", code.fresh(), sources[1:2])
    code.emit(Op.Collective, code.result(value) + code.result(predicate), sources, form=_COLLECTIVES[key])


@rule("bar", "barrier", forms="sync, arrive and red, whole or counted; warp; cluster arrive and wait")
def _barrier(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    aligned = take(parts, ("aligned",)) or name == "bar"
    if parts == ["warp", "sync"] and len(operands) == 1:
        sources = code.source(operands[0]) + code.constant(0, 3)
        return code.emit(Op.Collective, code.fresh(2), sources, form=Collective["bar.warp"].value)
    if parts in (["cluster", "wait"], ["cluster", "wait", "acquire"]):
        return code.emit(Op.ClusterWait, [], [])
    if parts[:2] == ["cluster", "arrive"] and parts[2:] in ([], ["release"], ["relaxed"]):
        return code.emit(Op.ClusterArrive, [], [], flags=_core.RELEASE * ("relaxed" not in parts))
    reduces, mode = take(parts, ("red",)), take(parts, BarrierMode.__members__)
    require(mode and set(parts) <= {"cta", "u32", "pred"})
    result, *inputs, vote = operands if reduces and len(operands) > 2 else [SINK, *operands, Symbol("0")]
    require(len(inputs) in (1, 2))
    sources = [word for operand in (*[*inputs, Symbol("0")][:2], vote) for word in code.source(operand)]
    flags = _core.ALIGNED * bool(aligned)
    code.emit(Op.Barrier, code.result(result), sources, form=BarrierMode[str(mode)].value, flags=flags)


@rule("activemask", forms="b32")
def _active_mask(code: Builder, _name: str, _parts: list[str], operands: list[Operand]) -> None:
    require(len(operands) == 1)
    code.emit(Op.Special, code.result(operands[0]), [], form=Special.activemask.value)


@rule("setmaxnreg", forms="inc and dec")
def _set_registers(code: Builder, _name: str, _parts: list[str], operands: list[Operand]) -> None:
    require(len(operands) == 1 and small_literal(operands[0]))
    code.emit(Op.SetRegisters, [], [], offset=small_literal(operands[0]))


@rule("ret", "exit", "trap", forms="All")
def _end(code: Builder, name: str, _parts: list[str], _operands: list[Operand]) -> None:
    code.emit(Op.Trap if name == "trap" else Op.Exit, [], [])
