"""How the instructions that change no value become core instructions. Only the timing model sees what they do."""

from warpsmith.emulator._core import Op
from warpsmith.emulator.builder import Builder
from warpsmith.emulator.ptx import Operand, TensorAddress
from warpsmith.emulator.rules import CACHE_FLAGS, require, rule, take, take_policy

_POLICIES = {"L2::evict_first": 0x12F0 << 48, "L2::evict_last": 0x14F0 << 48}  # as CUTLASS's CacheHintSm90 has them
_NORMAL_POLICY = 0x1000 << 48
_LINE_BYTES = 128


@rule("nanosleep", forms="All")
def _sleep(code: Builder, _name: str, _parts: list[str], operands: list[Operand]) -> None:
    require(len(operands) == 1)
    code.emit(Op.Sleep, [], code.source(operands[0]))


@rule("createpolicy", forms="The primary priority counts, for all of the access")
def _create_policy(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    require(operands)
    primary = next((part for part in parts if part.startswith("L2::evict")), "")
    code.compute("mov.b64", code.result(operands[0], 2), code.constant(_POLICIES.get(primary, _NORMAL_POLICY), 2))


@rule("prefetch", "cp.async.bulk.prefetch", forms="Into the L2, from any address")
def _prefetch(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    if take(parts, ("tensormap", "local")):
        return code.emit(Op.Nop, [], [])
    take_policy(code, parts, operands)
    is_bulk = name != "prefetch"
    require(len(operands) == 1 + is_bulk)
    size = code.source(operands[1]) if is_bulk else code.constant(_LINE_BYTES)
    flags = sum({CACHE_FLAGS.get(part, 0) for part in parts})
    code.emit(Op.Prefetch, [], code.whole_address(operands[0]) + size, form=int(is_bulk), flags=flags)


@rule("cp.async.bulk.prefetch.tensor", forms="Tiles, and gather4")
def _prefetch_box(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    take_policy(code, parts, operands)
    require(len(operands) == 1 and isinstance(tensor := operands[0], TensorAddress))
    assert isinstance(tensor, TensorAddress)
    require(1 <= len(tensor.coordinates) <= 5)
    coordinates = [word for each in tensor.coordinates for word in code.source(each)]
    code.emit(Op.TensorPrefetch, [], code.source(tensor.base, "l") + coordinates)


@rule("prefetchu", "applypriority", "fence.proxy.alias", forms="Accepted, with no effect")
def _ignore(code: Builder, _name: str, _parts: list[str], _operands: list[Operand]) -> None:
    code.emit(Op.Nop, [], [])
