"""What a contract leaves out of its domain: as much as can be inferred is added, and its author is told the rest."""

import contextlib
import math
import random
from dataclasses import replace
from typing import NamedTuple

import torch

from warpsmith.buckets import bucket_of
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.domain import Domain, Range
from warpsmith.contracts.spec import Buffer, Case
from warpsmith.errors import InputError

_SMALL_BYTES = 1 << 16  # of a value that `generate` would rather not make


class Inferred(NamedTuple):
    ranges: dict[str, Range]
    kept: list[str]
    siblings: list[Case]
    """Cases of the same shape with other values of the scalars that have no range, in rising order."""
    notes: list[str]

    def added_to(self, domain: Domain) -> Domain:
        return replace(domain, ranges={**self.ranges, **domain.ranges}, kept=[*self.kept, *domain.kept])


def infer(contract: Contract, case: Case) -> Inferred:
    domain, buffers, ranges, notes = contract.domain(case), contract.buffers(case), dict[str, Range](), list[str]()
    if contract.operator:  # each of its inputs says what it may hold
        return Inferred({}, [], [], [])
    if not contract.has_domain:
        notes.append("it has no domain(), so no row is ever padding, and only the gaps between rows are undefined")
    for name, value in case.scalars.items():
        if name in domain.ranges:
            continue
        if type(value) is float and value:
            ranges[name] = Range(min(value / 2, value), max(value / 2, value))
            notes.append(f"the scalar {name} has no range: it is tried from {value:.6g} down to half of that")
        elif type(value) is int and _is_outer_stride(contract, case, name, step := min(value & -value, 256)):
            ranges[name] = Range(value, value + 8 * step, step)
            notes.append(f"the stride {name} has no range: it gets a little padding, and no offset passes 32 bits")
        else:
            notes.append(f"the scalar {name} has no range: it takes only the values that the cases give it")

    covered = {*domain.ranges, *(name for pool in domain.pools for name in pool.indices)}
    given = [each for each in buffers if each.kind in ("constant", "input") and each.name not in covered]
    indices = [each.name for each in given if each.dtype in (torch.int16, torch.int32, torch.int64)]
    notes += [f"the integers of {name} have no range or pool: they are only what generate() gives" for name in indices]
    for name, tensor in _steady_values(contract, case, given).items():
        first = float(tensor.flatten()[0])
        if tensor.is_floating_point() and 0 < abs(first) < math.inf and bool((tensor.double() == first).all()):
            ranges[name] = Range(min(first / 2, first), max(first / 2, first))
            notes.append(f"{name} is {first:.6g} in every call and has no range: it is tried down to half of that")
        elif name not in indices:
            notes.append(f"{name} is the same in every call, so a kernel could have it built in")
    if contract.has_domain:
        return Inferred(ranges, [], [], notes)
    # A state that an index selects from belongs to requests, which come and go between calls.
    kept = [each.name for each in buffers if each.kind == "constant" or (each.kind == "state" and not indices)]
    loose = [name for name in case.scalars if name not in {**ranges, **domain.ranges}]
    return Inferred(ranges, kept, _siblings(contract, case, loose), notes)


def _siblings(contract: Contract, case: Case, scalars: list[str]) -> list[Case]:
    """One kernel serves them all, so a deployment may call it for each in turn."""
    rows, cases = case.rows, [case, *contract.cases]
    with contextlib.suppress(InputError):  # it need not be able to draw one with just these rows
        cases += [contract.hidden_case(random.Random(seed), range(rows, rows + 1)) for seed in range(8)]
    binaries = [(each.dims, each.capture, bucket_of(each.rows)) for each in cases]
    alike = [each for each, binary in zip(cases, binaries, strict=True) if binary == binaries[0]][::-1]
    by_values = {tuple(each.scalars.get(name, 0) for name in scalars): each for each in alike}
    return [by_values[values] for values in sorted(by_values)]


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
    both = [(name, value, other[name]) for name, value in one.items() if name in other]
    return {name: value for name, value, again in both if torch.equal(value.double(), again.double())}
