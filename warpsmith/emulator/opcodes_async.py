"""How mbarriers, asynchronous copies and proxy fences become core instructions."""

import re
from typing import Any

from warpsmith.emulator import _core
from warpsmith.emulator._core import Arrival, AtomicOp, MapField, Op, Scope, Space
from warpsmith.emulator.builder import Builder, flattened
from warpsmith.emulator.ptx import Operand, Register, Symbol, TensorAddress, type_bits
from warpsmith.emulator.rules import (
    ORDERS,
    SCOPES,
    SINK,
    SPACES,
    access,
    atomic_form,
    require,
    rule,
    small_literal,
    take,
    take_policy,
)

_GLOBAL, _CLUSTER = Space["global"], Space["shared::cluster"]
_COMPLETIONS = ("mbarrier::complete_tx::bytes", "bulk_group")
_REDUCTIONS = ("add", "min", "max")


def _mbarrier_fields(parts: list[str], default_order: str) -> dict[str, Any]:
    take(parts, SPACES)
    fields = {"flags": ORDERS[take(parts, ORDERS) or default_order], "scope": Scope[take(parts, SCOPES) or "cta"]}
    require(parts == ["b64"])
    return fields


def emit_arrival(
    code: Builder,
    kind: Arrival,
    barrier: Operand,
    count: Operand,
    expected: Operand,
    state: Operand = SINK,
    **fields: object,
) -> None:
    sources = code.shared_address(barrier) + code.source(count) + code.source(expected)
    code.emit(Op.Arrive, code.result(state), sources, form=kind.value, **fields)
    code.extend(state, 1, signed=False)


@rule("mbarrier.arrive", "mbarrier.arrive_drop", forms="With a count or expect_tx; local or remote; release or relaxed")
def _arrive(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    expects, _ = take(parts, ("expect_tx",)), take(parts, ("noComplete",))
    fields = _mbarrier_fields(parts, "release")
    require(len(operands) == 3 or (len(operands) == 2 and not expects))
    amount = operands[2] if len(operands) == 3 else Symbol("1")
    count, expected = (Symbol("1"), amount) if expects else (amount, Symbol("0"))
    kind = Arrival.Drop if name.endswith("drop") else Arrival.Plain
    emit_arrival(code, kind, operands[1], count, expected, operands[0], **fields)


@rule("mbarrier.expect_tx", "mbarrier.complete_tx", forms="All")
def _count_bytes(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    fields = _mbarrier_fields(parts, "relaxed")
    require(len(operands) == 2)
    kind = Arrival.Plain if "expect" in name else Arrival.CompleteBytes
    emit_arrival(code, kind, operands[0], Symbol("0"), operands[1], **fields)


@rule("mbarrier.try_wait", "mbarrier.test_wait", forms="By parity or by state; acquire or relaxed")
def _wait(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    by_parity = bool(take(parts, ("parity",)))
    fields = _mbarrier_fields(parts, "acquire")
    require(len(operands) in (3, 4))
    sources = code.shared_address(operands[1]) + code.source(operands[2])
    code.emit(Op.PhaseWait, code.result(operands[0]), sources, form=int(by_parity), **fields)


@rule("cp.async.mbarrier.arrive", forms="With or without noinc")
def _arrive_after_copies(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    kind = Arrival.AfterCopiesCounted if take(parts, ("noinc",)) else Arrival.AfterCopies
    fields = _mbarrier_fields(parts, "relaxed")
    require(len(operands) == 1)
    emit_arrival(code, kind, operands[0], Symbol("1"), Symbol("0"), **fields)


@rule("fence.proxy.async", "fence.proxy.async::generic", forms="For shared memory, global memory or both")
def _fence_proxies(code: Builder, name: str, parts: list[str], _operands: list[Operand]) -> None:
    space = Space.shared if name.endswith("generic") else SPACES[take(parts, SPACES) or "generic"]
    require(name.endswith("generic") or not parts)
    code.emit(Op.ProxyFence, [], [], space=space)


@rule(
    "cp.async.commit_group",
    "cp.async.wait_group",
    "cp.async.wait_all",
    "cp.async.bulk.commit_group",
    "cp.async.bulk.wait_group",
    forms="All",
)
def _group(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    commit, wait = (Op.CommitBulk, Op.WaitBulk) if "bulk" in name else (Op.CommitAsync, Op.WaitAsync)
    counted = name.endswith("wait_group")
    require(len(operands) == counted and parts in ([], ["read"]))
    if not counted:
        code.emit(commit, [], [])
    if "wait" in name:
        code.emit(wait, [], [], form=len(parts), offset=small_literal(operands[0]) if counted else 0)


@rule("cp.async", forms="4, 8 or 16 bytes, with a source size or ignore-src")
def _copy(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    fields, _ = access(code, parts, operands, strong=False)
    require(parts == ["global"] and fields["space"] == Space.shared and len(operands) in (3, 4))
    size = small_literal(operands[2])
    require(size in (4, 8, 16))
    (to, offset), source = code.address(operands[0]), code.whole_address(operands[1])
    read = code.source(operands[-1])
    if isinstance(operands[-1], Register) and operands[-1].bits == 1:  # "ignore the source"
        read = code.compute("selp.b32", code.fresh(), code.constant(0) + code.constant(size) + read)
    shape = {"width": 4, "count": size // 4, "offset": offset}
    code.emit(Op.CopyAsync, [], to + source + read, space=_GLOBAL, flags=fields["flags"], **shape)


@rule("st.async", "red.async", forms="To a cluster's shared memory, completing on an mbarrier")
def _store_async(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    require(take(parts, _COMPLETIONS[:1]) and len(operands) == 3)
    _, length = access(code, parts, operands, strong=False)
    require(parts and (bits := type_bits(parts[-1]) or 0) in (32, 64) and bits * length <= 128)
    kind = {"f32": "f", "f64": "d"}.get(parts[-1], "wl"[bits // 64])
    form = atomic_form(parts)[0] if name == "red.async" else 0
    values = [word for item in flattened(operands[1:2]) for word in code.source(item, kind)]
    require(len(values) == bits * length // 32)
    sources = code.shared_address(operands[0]) + code.shared_address(operands[2]) + values
    code.emit(Op.StoreAsync, [], sources, width=4, count=len(values), form=form, flags=_core.REDUCES * (name[0] == "r"))


def _bulk_modifiers(
    code: Builder, name: str, parts: list[str], operands: list[Operand]
) -> tuple[list[Space], list[int], int]:
    """Takes what bulk and tensor copies share: their two spaces, their mbarrier and block mask, and their flags."""
    take_policy(code, parts, operands)
    spaces = [SPACES[take(parts, SPACES) or "generic"] for _ in range(2)]
    signals = take(parts, _COMPLETIONS) == _COMPLETIONS[0]
    many = bool(take(parts, ("multicast::cluster",)))
    paired = take(parts, ("cta_group::1", "cta_group::2")) == "cta_group::2"
    require(len(operands) >= 2 + signals + many and signals == (spaces[0] != _GLOBAL))
    require({*spaces} <= {_GLOBAL, _CLUSTER, Space.shared})
    mask = code.source(operands.pop()) if many else code.constant(0)
    barrier = code.shared_address(operands.pop()) if signals else code.constant(0)
    return spaces, barrier + mask, _core.MANY_BLOCKS * many | _core.PAIRED * paired | _core.REDUCES * ("reduce" in name)


@rule("cp.async.bulk", "cp.reduce.async.bulk", forms="In every direction; multicast")
def _bulk_copy(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    (to, source), signal, flags = _bulk_modifiers(code, name, parts, operands)
    reduction = atomic_form(parts)[0] if flags & _core.REDUCES else 0
    require(len(operands) == 3 and (flags & _core.REDUCES or not parts))
    sources = code.whole_address(operands[0]) + code.whole_address(operands[1]) + code.source(operands[2]) + signal
    to = _GLOBAL if to == _GLOBAL else _CLUSTER
    code.emit(Op.BulkCopy, [], sources, space=to, form=source.value, target=reduction, flags=flags)


@rule(
    "cp.async.bulk.tensor",
    "cp.reduce.async.bulk.tensor",
    forms="Tiles of 1 to 5 dimensions, gather4 and scatter4; multicast; either cta_group; swizzles of 32, 64 and 128 "
    "bytes; zero or NaN fill; add, min, max",
)
def _tensor_copy(code: Builder, name: str, parts: list[str], operands: list[Operand]) -> None:
    (to, _), signal, flags = _bulk_modifiers(code, name, parts, operands)
    by_rows = take(parts, ("tile", "tile::gather4", "tile::scatter4")) not in (None, "tile")
    flags |= _core.ROWS * by_rows
    reduction = take(parts, _REDUCTIONS)
    require(len(operands) == 2 and len(parts) == 1 and re.fullmatch("[1-5]d", parts[0]))
    tensor, tile = operands if to == _GLOBAL else operands[::-1]
    require(isinstance(tensor, TensorAddress) and len(tensor.coordinates) == int(parts[0][0]) + 3 * by_rows)
    assert isinstance(tensor, TensorAddress)
    sources = code.shared_address(tile) + code.source(tensor.base, "l") + signal
    sources += [word for coordinate in tensor.coordinates for word in code.source(coordinate)]
    require(len(sources) <= 10)
    code.emit(Op.TensorCopy, [], sources, space=to, form=AtomicOp[reduction or "add"].value, flags=flags)


@rule("st.bulk", forms="All")
def _zero_fill(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    require(set(parts) <= {"weak", "shared::cta"} and len(operands) == 3)
    code.emit(Op.ZeroFill, [], code.shared_address(operands[0]) + code.source(operands[1]))


@rule("tensormap.replace.tile", forms="Every field, in global or shared memory")
def _replace_field(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    field, space = take(parts, MapField.__members__), SPACES[take(parts, SPACES) or "generic"]
    require(field and parts in (["b1024", "b32"], ["b1024", "b64"]) and len(operands) in (2, 3))
    value = code.source(operands[-1], "l") if parts[1] == "b64" else code.source(operands[-1]) + code.constant(0)
    require((dimension := small_literal(operands[1]) if len(operands) == 3 else 0) < 5)
    sources = code.whole_address(operands[0]) + value
    code.emit(Op.MapReplace, [], sources, form=MapField[str(field)].value, space=space, target=dimension)


@rule("tensormap.cp_fenceproxy", forms="Any scope")
def _publish_map(code: Builder, _name: str, _parts: list[str], operands: list[Operand]) -> None:
    require(len(operands) == 3)
    code.emit(Op.MapPublish, [], code.whole_address(operands[0]) + code.shared_address(operands[1]))


@rule("fence.proxy.tensormap::generic", forms="release and acquire, at any scope")
def _fence_map(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    require(len(operands) == 2 * ("acquire" in parts))
    code.emit(Op.MapAcquire if operands else Op.MapRelease, [], code.whole_address(operands[0]) if operands else [])


@rule("clusterlaunchcontrol.try_cancel", forms="Also multicast")
def _try_cancel(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    require(len(operands) == 2)
    sources = code.shared_address(operands[0]) + code.shared_address(operands[1])
    code.emit(Op.TryCancel, [], sources, flags=_core.MANY_BLOCKS * ("multicast::cluster::all" in parts))


@rule("clusterlaunchcontrol.query_cancel", forms="All")
def _query_cancel(code: Builder, _name: str, parts: list[str], operands: list[Operand]) -> None:
    """core/launch_control.cpp lays the response out."""
    first = {"get_first_ctaid": 0, "get_first_ctaid::x": 0, "get_first_ctaid::y": 1, "get_first_ctaid::z": 2}
    require(len(operands) == 2 and (question := take(parts, {*first, "is_canceled"})))
    response = code.source(operands[1], "q")[first.get(str(question), 3) :]
    for result, word in zip(flattened(operands[:1]), response, strict=False):
        code.compute("mov.b32", code.result(result), [word])
