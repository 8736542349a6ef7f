"""Whether what a kernel left in a call's memory is what the contract says."""

from collections.abc import Collection

import torch

from warpsmith.contracts.calls import Call
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.domain import Range
from warpsmith.contracts.numerics import Comparison, compare
from warpsmith.contracts.patches import Memory, Patches
from warpsmith.contracts.spec import BITS, SENTINEL, Buffer, Write


def judge(
    contract: Contract, call: Call, patches: Patches, before: Memory, after: Memory, unwritable: Collection[str]
) -> Comparison:
    """Of a call on garbage, only what it promises whatever comes."""
    exact, results = ([], []) if call.move == "garbage" else _compare(contract, call, patches, before, after)
    problems = [result.problem for result in results]
    for name, buffer in call.buffers.items():
        if buffer.role == "mailbox" and (unarmed := _unarmed(after[name].view(torch.int32))):
            problems.append(f"{unarmed} words of {name} do not hold the sentinel again")
        elif name in before and name not in unwritable:
            stray = call.move != "garbage" or buffer.kind in ("constant", "input")
            problem = _broken_promise(call, buffer, after[name])
            problems.append(problem or (_stray_change(buffer, before[name], after[name], exact) if stray else None))
    return Comparison(max((result.worst for result in results), default=0), "\n".join(filter(None, problems)) or None)


def _compare(
    contract: Contract, call: Call, patches: Patches, before: Memory, after: Memory
) -> tuple[list[Write], list[Comparison]]:
    buffers = call.buffers
    tensors = {name: buffers[name].tensor(data) for name, data in before.items()}
    left = {name: buffers[name].tensor(after[name]) for name in before}
    written = {name: left[name] if buffers[name].kind != "input" else tensors[name] for name in left}
    tensors |= {f"{name} after": each for name, each in written.items() if buffers[name].kind != "constant"}

    def ignored(write: Write) -> torch.Tensor | None:
        buffer, whole, padding = buffers[write.buffer], left[write.buffer], patches.padding
        if padding is not None and write.buffer in call.domain.padded and padding.any():
            return padding.view(-1, *[1] * (len(buffer.shape) - 1)).expand_as(whole)[write.index]
        if call.move and buffer.dtype.is_floating_point and not contract.has_domain:
            # Inferred values may lie outside what the contract means, and then its reference overflows.
            return ~(write.value.double().abs() <= torch.finfo(buffer.dtype).max).expand_as(whole[write.index])
        return write.unspecified

    def compared(pairs: list[tuple[Write, Write]]) -> tuple[list[Write], list[Comparison]]:
        return [each for each, _ in pairs], [compare(left[a.buffer], a, b, ignored(a)) for a, b in pairs]

    with patches.undone_in(before):
        exact, results = compared(pairs := contract.references(call.case, tensors))
        if contract.operator and any(result.problem for result in results):
            return compared(contract.call(contract.operator.reconsidered, call.case, tensors, pairs))
        return exact, results


def _unarmed(words: torch.Tensor) -> int:
    """The sentinel is the lowest int32, so the usual answer needs no copy of sixteen ranks' mailboxes."""
    return int((words != SENTINEL).count_nonzero()) if words.max() > SENTINEL else 0


def _broken_promise(call: Call, buffer: Buffer, data: torch.Tensor) -> str | None:
    first, *others = data.view(-1, buffer.size_bytes)
    if not buffer.sharded and not all(torch.equal(each, first) for each in others):
        return f"{buffer.name} does not have the same bits on every rank"
    promised = call.domain.ranges.get(buffer.name) if buffer.kind == "output" else None
    if promised and not _holds(promised, buffer.tensor(data)):
        return f"{buffer.name} must be {promised} in every row, whatever the row's inputs are"
    return None


def _holds(within: Range, tensor: torch.Tensor) -> bool:
    values = tensor.double()
    inside = (values >= within.low) & (values <= within.high) | torch.isin(values, torch.tensor(within.empty))
    return bool(inside.all()) and not (within.distinct and bool((values.sort(-1).values.diff() == 0).any()))


def _stray_change(buffer: Buffer, before: torch.Tensor, after: torch.Tensor, writes: list[Write]) -> str | None:
    bits = BITS[buffer.dtype.itemsize]
    changed = after.view(bits) != before.view(bits)
    by_rank = buffer.by_rank(changed)
    for write in (write for write in writes if write.buffer == buffer.name):
        for part in [by_rank] if buffer.sharded else by_rank:
            index = write.index if write.mask is None else _masked(write.index, write.mask)
            part[index] = False if write.kept is None else part[index] & write.kept
    if not changed.view(torch.uint8).max():
        return None
    count, first = int(changed.sum()), int(changed.view(torch.uint8).argmax())
    return f"{buffer.name} ({buffer.role}) changed where it must not: {count} elements, from element {first}"


def _masked(index: torch.Tensor | tuple[object, ...], mask: torch.Tensor) -> torch.Tensor | tuple:
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(part[mask] if isinstance(part, torch.Tensor) else part for part in parts)
