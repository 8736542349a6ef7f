"""How the instructions of tensor cores become core instructions: mma.sync and tcgen05."""

import re

from warpsmith.emulator import _core
from warpsmith.emulator._core import Arrival, FillShape, MmaKind, Number, Op, Scope, TensorShape
from warpsmith.emulator.builder import Builder, flattened
from warpsmith.emulator.opcodes_async import emit_arrival
from warpsmith.emulator.ptx import Address, Group, Operand, Symbol
from warpsmith.emulator.rules import SPACES, require, rule, small_literal, take

_MMA_BITS = {"tf32": 32, "f16": 16, "bf16": 16, "e4m3": 8, "e5m2": 8}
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
    return [part for part in parts if part not in ("sync", "aligned", "cta_group::1", *plain)]


@rule("ldmatrix", "stmatrix", forms="m8n8.b16, plain or transposed")
def _move_matrices(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    space, transposed, count = (
        SPACES[take(parts, SPACES) or "generic"],
        take(parts, ("trans",)),
        take(parts, ("x1", "x2", "x4")),
    )
    require(_without(parts) == ["m8n8", "b16"] and len(operands) == 2)
    fragments, where = operands if name == "ldmatrix" else operands[::-1]
    require(count == f"x{len(items := flattened([fragments]))}")
    address, offset = code.address(where)
    fields = {"space": space, "offset": offset, "width": 4, "count": 4, "flags": _core.TRANSPOSED * bool(transposed)}
    if name == "ldmatrix":
        code.emit(Op.LoadMatrix, [word for item in items for word in code.result(item)], address, **fields)
    else:
        code.emit(Op.StoreMatrix, [], address + [word for item in items for word in code.source(item)], **fields)


@rule("mma.sync", forms="m16n8 of f16, bf16, tf32, e4m3 or e5m2, summed in f32")
def _mma(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    match = re.fullmatch(r"m16n8k(\d\d?)\.row\.col\.f32\.(\w+)\.(\w+)\.f32", ".".join(_without(parts, "kind::f8f6f4")))
    require(match and match[2] in _MMA_BITS and _MMA_BITS[match[2]] == _MMA_BITS.get(match[3]) and len(operands) == 4)
    assert match
    d, a, b, c = (flattened([operand]) for operand in operands)
    require(
        len(b) in (1, 2)
        and (len(d), len(c), len(a), 128 * len(b)) == (4, 4, 2 * len(b), int(match[1]) * _MMA_BITS[match[2]])
    )
    sources = [word for item in c for word in code.source(item, "f")] + [
        word for item in a + b for word in code.source(item)
    ]
    form = Number[match[2]].value + 8 * Number[match[3]].value
    code.emit(Op.Mma, [word for item in d for word in code.result(item)], sources, form=form, count=len(b))


@rule("tcgen05.alloc", "tcgen05.dealloc", "tcgen05.relinquish_alloc_permit", forms="cta_group::1")
def _allocate(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    relinquishes = name.endswith("permit")
    require(not _without(parts, "shared::cta", "b32") and len(operands) == 2 * (not relinquishes))
    if relinquishes:
        code.emit(Op.TensorRelinquish, [], [])
    elif name == "tcgen05.alloc":
        code.emit(Op.TensorAlloc, [], code.shared_address(operands[0]) + code.source(operands[1]))
    else:
        code.emit(Op.TensorFree, [], code.source(operands[0]) + code.source(operands[1]))


@rule("tcgen05.ld", "tcgen05.st", forms="Every shape, without packing or reduction")
def _move_registers(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    shape, loads = take(parts, TensorShape.__members__), name.endswith("ld")
    split = shape == "16x32bx2"
    require(shape and re.fullmatch(r"x\d+", ".".join(_without(parts, "b32"))) and len(operands) == 2 + split)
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
        )


@rule("tcgen05.wait::ld", "tcgen05.wait::st", forms="All")
def _wait(code: Builder, name: str, _parts: list[str], _operands: list[Operand]) -> None:
    code.emit(Op.TensorWait, [], [], form=int(name.endswith("::st")))


@rule("tcgen05.commit", forms="cta_group::1; multicast")
def _commit(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    many = bool(take(parts, ("multicast::cluster",)))
    require(_without(parts, "shared::cluster", "b64") == ["mbarrier::arrive::one"] and len(operands) == 1 + many)
    count = Symbol("1")
    fields = {"flags": _core.RELEASE | _core.MANY_BLOCKS * many, "scope": Scope.cluster}
    emit_arrival(code, Arrival.AfterMma, operands[0], count, operands[1] if many else Symbol("0"), **fields)


@rule("tcgen05.cp", forms="cta_group::1; every shape but 4x256b, without decompression")
def _fill(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    require((shape := ".".join(_without(parts))) in FillShape.__members__ and len(operands) == 2)
    sources = code.shared_address(operands[0]) + code.source(operands[1], "l")
    code.emit(Op.TensorFill, [], sources, form=FillShape[shape].value)


@rule(
    "tcgen05.mma",
    forms="cta_group::1, dense, summed in f32: f16, tf32, f8f6f4, and block-scaled mxf8f6f4, mxf4 and mxf4nvf4",
)
def _tensor_mma(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    parts = _without(parts, "collector::a::discard")
    scaled = bool(take(parts, ("block_scale",)))
    require(parts and parts[0].startswith("kind::") and 5 <= len(operands) <= 7)
    kind, vector = parts[0].removeprefix("kind::"), ".".join(parts[1:])
    kind = (
        _SCALED_KINDS.get(kind, {}).get(vector, "")
        if scaled
        else kind * (kind in ("f16", "tf32", "f8f6f4") and not vector)
    )
    d, a, b, descriptor, *rest = operands
    require(kind and (len(rest) == 3 or not scaled))
    extras = code.constant(0, 2)
    if scaled:
        extras = code.shared_address(rest.pop(0)) + code.shared_address(rest.pop(0))
    elif isinstance(rest[0], Group):
        for mask in flattened([rest.pop(0)]):
            extras[:1] = code.compute("or.b32", code.fresh(), extras[:1] + code.source(mask))
    require(len(rest) in (1, 2) and (shift := small_literal(rest[1]) if rest[1:] else 0) < 16)
    in_tensor = isinstance(a, Address)
    sources = code.shared_address(d) + (code.shared_address(a) + code.constant(0) if in_tensor else code.source(a, "l"))
    sources += code.source(b, "l") + code.source(descriptor) + code.source(rest[0]) + extras
    code.emit(Op.TensorMma, [], sources, form=MmaKind[kind].value, offset=shift, flags=_core.TENSOR_A * in_tensor)
