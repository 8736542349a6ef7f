"""What a contract leaves out of its domain: as much as can be inferred is added, and its author is told the rest."""

from dataclasses import replace
from typing import NamedTuple

import torch

from warpsmith.contracts.domain import Domain, Range
from warpsmith.contracts.spec import Buffer, Case, Contract
from warpsmith.errors import InputError

_SMALL_BYTES = 1 << 16  # of a value that `generate` would rather not make


class Inferred(NamedTuple):
    ranges: dict[str, Range]
    kept: list[str]
    notes: list[str]

    def added_to(self, domain: Domain | None) -> Domain:
        domain = domain or Domain(kept=self.kept)
        return replace(domain, ranges={**self.ranges, **domain.ranges})


def infer(contract: Contract, case: Case) -> Inferred:
    declared, buffers = contract.domain(case), contract.buffers(case)
    domain, ranges, notes = declared or Domain(), dict[str, Range](), list[str]()
    if not declared:
        notes.append("it has no domain(), so no row is ever padding, and only the gaps between rows are undefined")
    for name, value in case.scalars.items():
        if name in domain.ranges:
            continue
        if _is_outer_stride(contract, case, name, step := min(value & -value, 256)):
            ranges[name] = Range(value, value + 8 * step, step)
            notes.append(f"the stride {name} has no range: it gets a little padding, and no offset passes 32 bits")
        else:
            notes.append(f"the scalar {name} has no range: it takes only the values that the cases give it")

    covered = {*domain.ranges, *(name for pool in domain.pools for name in pool.indices)}
    given = [each for each in buffers if each.kind in ("constant", "input") and each.name not in covered]
    indices = [each.name for each in given if each.dtype in (torch.int16, torch.int32, torch.int64)]
    notes += [f"the integers of {name} have no range or pool: they are only what generate() gives" for name in indices]
    for name, value in _steady_values(contract, case, given).items():
        first = float(value.flatten()[0])
        if value.is_floating_point() and first and bool((value.double() == first).all()):
            ranges[name] = Range(*sorted((first / 2, first)))
            notes.append(f"{name} is {first:.6g} in every call and has no range: it is tried down to half of that")
        elif name not in indices:
            notes.append(f"{name} is the same in every call, so a kernel could have it built in")
    # A state that an index selects from belongs to requests, which come and go between calls.
    kept = [each.name for each in buffers if each.kind == "constant" or (each.kind == "state" and not indices)]
    return Inferred(ranges, kept, notes)


def _is_outer_stride(contract: Contract, case: Case, name: str, step: int) -> bool:
    """Whether all that a larger value does is to move the rows of some buffers apart."""

    def inner(buffers: list[Buffer]) -> list[object]:
        return [(each.name, each.shape, each.strides[1:]) for each in buffers]

    before = contract.buffers(case)
    try:
        after = contract.buffers(replace(case, scalars={**case.scalars, name: case.scalars[name] + step}))
    except InputError:
        return False
    outermost = all(old == new or old.strides[0] == max(old.strides) for old, new in zip(before, after, strict=False))
    return before != after and inner(before) == inner(after) and outermost


def _steady_values(contract: Contract, case: Case, buffers: list[Buffer]) -> dict[str, torch.Tensor]:
    """Those that `generate` gives alike for two seeds."""

    def made(seed: int) -> dict[str, torch.Tensor]:
        values = contract.generate(replace(case, capture=""), torch.Generator().manual_seed(seed))
        found = [(each, values.get(each.name)) for each in buffers]
        tensors = {b.name: value() if callable(value) and b.size_bytes <= _SMALL_BYTES else value for b, value in found}
        return {name: value for name, value in tensors.items() if isinstance(value, torch.Tensor) and value.numel()}

    one, other = made(1), made(2)
    return {name: value for name, value in one.items() if name in other and torch.equal(value, other[name])}
