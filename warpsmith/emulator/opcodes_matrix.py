"""How the instructions of tensor cores become core instructions: mma.sync, wgmma and tcgen05."""

import functools
import re

from warpsmith.emulator import _core
from warpsmith.emulator._core import Arrival, FillShape, MatrixForm, MmaKind, Number, Op, Scope, Sum, TensorShape
from warpsmith.emulator.builder import Builder, flattened
from warpsmith.emulator.opcodes_async import emit_arrival
from warpsmith.emulator.ptx import Address, Group, Operand, Symbol
from warpsmith.emulator.rules import SPACES, require, rule, small_literal, take

_MMA_BITS = {"tf32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8, "s8": 8, "u8": 8}
# By the instruction, its shape and whether it transposes: the forms that it takes.
_MATRIX_FORMS = {
    ("ldmatrix", "m8n16", False): ("b6x16_p32", "b4x16_p64"),
    ("ldmatrix", "m16n16", True): ("b8", "b6x16_p32", "b4x16_p64"),
    ("stmatrix", "m16n8", True): ("b8",),
}
_REGISTERS_AN_OPERATION = 8
# By kind and scale vector. The emulator has one form for each block size.
_SCALED_KINDS = {
    "mxf8f6f4": {"": "mxf8f6f4", "scale_vec::1X": "mxf8f6f4", "block32": "mxf8f6f4"},
    "mxf4": {"": "mxf4", "scale_vec::2X": "mxf4", "block32": "mxf4"},
    "mxf4nvf4": {
        "scale_vec::2X": "mxf4",
        "block32": "mxf4",
        "scale_vec::4X": "mxf4.block16",
        "block16": "mxf4.block16",
    },
}


def _without(parts: list[str], *plain: str) -> list[str]:
    return [part for part in parts if part not in ("sync", "aligned", "cta_group::1", "cta_group::2", *plain)]


def _paired(parts: list[str]) -> int:
    return int(_core.PAIRED) * ("cta_group::2" in parts)


def _operand_types(a: str, b: str) -> int:
    require(a in _MMA_BITS and _MMA_BITS[a] == _MMA_BITS.get(b))
    return int(Number[a].value + 16 * Number[b].value)


def _sum_type(name: str, saturates: object, a: str) -> Sum:
    require(name in Sum.__members__ and (name == "s32") == (a in ("s8", "u8")))
    return Sum["satfinite" if saturates and name == "s32" else name]


@rule("ldmatrix", "stmatrix", forms="Every shape and type")
def _move_matrices(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    space, transposed, count = (
        SPACES[take(parts, SPACES) or "generic"],
        take(parts, ("trans",)),
        take(parts, ("x1", "x2", "x4")),
    )
    form, shape = take(parts, MatrixForm.__members__), ".".join(_without(parts, "b8x16"))
    forms = ("b16",) if shape == "m8n8" else _MATRIX_FORMS.get((name, shape, bool(transposed)), ())
    require(form in forms and len(operands) == 2)
    fragments, where = operands if name == "ldmatrix" else operands[::-1]
    items = flattened([fragments])
    require(count and int(count[1]) * (2 if shape == "m16n16" else 1) == len(items) <= 4)
    address, offset = code.address(where)
    fields = {"space": space, "offset": offset, "width": 4, "count": 4, "flags": _core.TRANSPOSED * bool(transposed)}
    fields["form"] = MatrixForm[str(form)].value
    if name == "ldmatrix":
        code.emit(Op.LoadMatrix, [word for item in items for word in code.result(item)], address, **fields)
    else:
        code.emit(Op.StoreMatrix, [], address + [word for item in items for word in code.source(item)], **fields)


@rule("mma.sync", forms="m16n8 of f16, bf16, tf32, e4m3, e5m2, s8 or u8, summed in f32, f16 or s32")
def _mma(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    saturates, text = take(parts, ("satfinite",)), ".".join(_without(parts, "kind::f8f6f4"))
    match = re.fullmatch(r"m16n8k(\d\d?)\.row\.col\.(\w+)\.(\w+)\.(\w+)\.\2", text)
    require(match and len(operands) == 4)
    assert match
    form, total = _operand_types(match[3], match[4]), _sum_type(match[2], saturates, match[3])
    d, a, b, c = (flattened([operand]) for operand in operands)
    sums = 2 if total == Sum.f16 else 4
    require(len(b) in (1, 2) and 128 * len(b) == int(match[1]) * _MMA_BITS[match[3]])
    require((len(d), len(c), len(a)) == (sums, sums, 2 * len(b)))
    before = [word for item in c for word in code.source(item, "f" if total == Sum.f32 else "w")]
    results = [word for item in d for word in code.result(item)]
    factors = [word for item in a + b for word in code.source(item)]
    if total != Sum.f16:
        return code.emit(Op.Mma, results, before + factors, form=form, count=len(b), target=total.value)
    halves = [half for pair in before for half in code.compute("mov.unpack2.b32", code.fresh(2), [pair])]
    code.emit(Op.Mma, halves, halves + factors, form=form, count=len(b), target=total.value)
    for index, result in enumerate(results):
        code.compute("mov.pack2.b32", [result], halves[2 * index :][:2])


@rule("wgmma.mma_async", forms="Dense, of f16, bf16, tf32, e4m3, e5m2, s8 or u8; A in registers or shared memory")
def _group_mma(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    saturates = take(parts, ("satfinite",))
    match = re.fullmatch(r"m64n(\d{1,3})k(\d\d?)\.(\w+)\.(\w+)\.(\w+)", ".".join(_without(parts)))
    require(match and len(operands) >= 4)
    assert match
    n, form, total = int(match[1]), _operand_types(match[4], match[5]), _sum_type(match[3], saturates, match[4])
    d, a, b, keeps, *immediates = operands
    sums, fragments = flattened([d]), flattened([a])
    require(n in range(8, 257, 8) and len(sums) == n // (4 if total == Sum.f16 else 2) and len(fragments) in (1, 4))
    require(int(match[2]) * _MMA_BITS[match[4]] == 256 and all(isinstance(each, Symbol) for each in immediates))
    signs, transposed = (
        [each == Symbol("-1") for each in immediates[:2]],
        [each == Symbol("1") for each in immediates[2:]],
    )
    flags = (
        _core.NEGATED * (sum(signs) % 2)
        | _core.TRANSPOSED * any(transposed[-1:])
        | _core.TRANSPOSED_A * any(transposed[:-1])
    )
    sources = code.source(b, "l") + [
        word for item in fragments for word in code.source(item, "w" if fragments[1:] else "l")
    ]
    code.emit(Op.GroupMma, [], sources, form=form, count=n // 8, flags=flags)
    for first in range(0, len(sums), _REGISTERS_AN_OPERATION):
        words = [code.result(item)[0] for item in sums[first : first + _REGISTERS_AN_OPERATION]]
        code.emit(Op.GroupSum, words, code.source(keeps) + words, form=total.value, target=first)


@rule("wgmma.wait_group", forms="All")
def _group_wait(code: Builder, _name: str, _parts: list[str], operands: list[Operand]) -> None:
    require(len(operands) == 1)
    code.emit(Op.GroupWait, [], [], offset=small_literal(operands[0]))


@rule("tcgen05.alloc", "tcgen05.dealloc", "tcgen05.relinquish_alloc_permit", forms="Either cta_group")
def _allocate(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    relinquishes = name.endswith("permit")
    require(not _without(parts, "shared::cta", "b32") and len(operands) == 2 * (not relinquishes))
    if relinquishes:
        code.emit(Op.TensorRelinquish, [], [])
    elif name == "tcgen05.alloc":
        code.emit(Op.TensorAlloc, [], code.shared_address(operands[0]) + code.source(operands[1]), flags=_paired(parts))
    else:
        code.emit(Op.TensorFree, [], code.source(operands[0]) + code.source(operands[1]), flags=_paired(parts))


@rule("tcgen05.ld", "tcgen05.st", forms="Every shape; packed; with a reduction")
def _move_registers(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    shape, loads = take(parts, TensorShape.__members__), name.endswith("ld")
    split, packed = shape == "16x32bx2", take(parts, ("pack::16b", "unpack::16b"))
    reduction = (
        [part for part in parts if part in ("min", "max", "NaN", "f32", "u32", "s32")] if take(parts, ("red",)) else []
    )
    require(not reduction or (loads and len(operands) > 2))
    absolute, extreme = take(parts, ("abs",)), operands.pop(1) if reduction else None
    require(
        shape and re.fullmatch(r"x\d+", ".".join(_without(parts, "b32", *reduction))) and len(operands) == 2 + split
    )
    items = flattened([operands.pop(0 if loads else -1)])
    require(len(items) <= 128 and len(items) % {"16x128b": 2, "16x256b": 4}.get(str(shape), 1) == 0)
    address = code.compute("mov.b32", code.fresh(), code.shared_address(operands[0]))  # a result may overwrite it
    for first in range(0, len(items), _REGISTERS_AN_OPERATION):
        words = [
            (code.result if loads else code.source)(item)[0] for item in items[first : first + _REGISTERS_AN_OPERATION]
        ]
        code.emit(
            Op.TensorLoad if loads else Op.TensorStore,
            words * loads,
            address + words * (not loads),
            target=first,
            form=TensorShape[str(shape)].value,
            offset=small_literal(operands[1]) if split else 0,
            flags=_core.PACKED * bool(packed),
        )
    if extreme:
        opcode = ".".join(sorted(reduction, key=lambda part: part not in ("min", "max")))
        values = [
            code.compute("abs.f32", code.fresh(), code.source(item)) if absolute else code.source(item)
            for item in items
        ]
        best = functools.reduce(lambda a, b: code.compute(opcode, code.fresh(), a + b), values)
        code.compute("mov.b32", code.result(flattened([extreme])[0]), best)


@rule("tcgen05.wait::ld", "tcgen05.wait::st", forms="All")
def _wait(code: Builder, name: str, _parts: list[str], _operands: list[Operand]) -> None:
    code.emit(Op.TensorWait, [], [], form=int(name.endswith("::st")))


@rule("tcgen05.commit", forms="Either cta_group; multicast")
def _commit(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    many = bool(take(parts, ("multicast::cluster",)))
    require(_without(parts, "shared::cluster", "b64") == ["mbarrier::arrive::one"] and len(operands) == 1 + many)
    count = Symbol("1")
    fields = {"flags": _core.RELEASE | _core.MANY_BLOCKS * many, "scope": Scope.cluster}
    emit_arrival(code, Arrival.AfterMma, operands[0], count, operands[1] if many else Symbol("0"), **fields)


@rule("tcgen05.cp", forms="Either cta_group; every shape but 4x256b; plain, or widening FP4")
def _fill(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    flags = _paired(parts) | _core.PACKED * bool(take(parts, ("b4x16_p64",)) and take(parts, ("b8x16",)))
    require((shape := ".".join(_without(parts))) in FillShape.__members__ and len(operands) == 2)
    sources = code.shared_address(operands[0]) + code.source(operands[1], "l")
    code.emit(Op.TensorFill, [], sources, form=FillShape[shape].value, flags=flags)


@rule(
    "tcgen05.mma",
    forms="Dense, with either cta_group or ws: f16, tf32, f8f6f4, i8, and block-scaled mxf8f6f4, mxf4 and mxf4nvf4",
)
def _tensor_mma(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    # A collector is a cache: the sources must stay as they are in any case.
    flags = _paired(parts) | _core.STATIONARY * bool(stationary := take(parts, ("ws",)))
    parts = [part for part in _without(parts) if not part.startswith("collector::")]
    scaled = bool(take(parts, ("block_scale",)))
    require(parts and parts[0].startswith("kind::") and 5 <= len(operands) <= 7)
    kind, vector = parts[0].removeprefix("kind::"), ".".join(parts[1:])
    kind = (
        _SCALED_KINDS.get(kind, {}).get(vector, "")
        if scaled
        else kind * (kind in ("f16", "tf32", "f8f6f4", "i8") and not vector)
    )
    d, a, b, descriptor, *rest = operands
    require(kind and (len(rest) == 3 or not scaled))
    extras = code.constant(0, 2)
    if scaled:
        extras = code.shared_address(rest.pop(0)) + code.shared_address(rest.pop(0))
    elif stationary and rest[1:]:  # a mask of columns, which the core refuses if it is on
        extras[:1] = code.compute("or.b32", code.fresh(), code.source(rest.pop(), "l"))
    elif isinstance(rest[0], Group):
        for mask in flattened([rest.pop(0)]):
            extras[:1] = code.compute("or.b32", code.fresh(), extras[:1] + code.source(mask))
    require(len(rest) in (1, 2) and (shift := small_literal(rest[1]) if rest[1:] else 0) < 16)
    in_tensor = isinstance(a, Address)
    sources = code.shared_address(d) + (code.shared_address(a) + code.constant(0) if in_tensor else code.source(a, "l"))
    sources += code.source(b, "l") + code.source(descriptor) + code.source(rest[0]) + extras
    code.emit(
        Op.TensorMma, [], sources, form=MmaKind[kind].value, offset=shift, flags=flags | _core.TENSOR_A * in_tensor
    )
