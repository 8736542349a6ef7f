"""How the shapes and strides of a contract's buffers follow from its run-time scalars, as found by varying those."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from warpsmith.bundle.format import Extent, Layout
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case
from warpsmith.errors import InputError

_ALIGNMENT = 16  # elements, which are at least as many bytes: no access is wider
_Probe = tuple[Mapping[str, int], dict[str, tuple[int, ...]]]
"""Values of the scalars, and by buffer its sizes and then its strides."""


def layouts(contract: Contract, case: Case) -> dict[str, Layout]:
    """Of the buffers whose sizes and strides are all constants or Extents. A pool has all its slots."""
    domain, own = contract.domain(case), {name: value for name, value in case.scalars.items() if type(value) is int}
    ranges = contract.declared_ranges(case)
    steps = {name: ranges[name].step if name in ranges else math.gcd(value, _ALIGNMENT) for name, value in own.items()}
    divisors = {name: math.gcd(own[name], steps[name]) for name in own}

    def probe(scalars: Mapping[str, int]) -> _Probe | None:
        try:
            buffers = contract.buffers(replace(case, scalars={**case.scalars, **scalars}))
        except InputError:  # the contract has no such call
            return None
        return {**own, **scalars}, {each.name: (*each.shape, *each.strides) for each in buffers}

    base = {name: value or steps[name] for name, value in own.items()}
    ends = {name: (int(ranges[name].low), ranges[name].values[-1]) for name in own if name in ranges}
    tried = {
        name: (value + steps[name], 3 * value + 101 * steps[name], *ends.get(name, ())) for name, value in base.items()
    }
    singles = {name: [each for value in tried[name] if (each := probe(base | {name: value}))] for name in own}
    first = probe(base) or probe({})
    assert first
    probes = [first, *(each for found in singles.values() for each in found)]
    probes += filter(None, (probe({}), probe({name: values[1] for name, values in tried.items()})))

    slots, found = {name: pool.slots for pool in domain.pools for name in pool.buffers}, dict[str, Layout]()
    for name, entries in first[1].items():
        extents: list[int | Extent | None] = []
        for index, entry in enumerate(entries):
            moved = [scalar for scalar in own if any(each[name][index] != entry for _, each in singles[scalar])]
            samples = [(scalars, each[name][index]) for scalars, each in probes]
            extents.append(slots[name] if name in slots and not index else _fitted(moved, samples, divisors))
        if len(known := [each for each in extents if each is not None]) == len(extents):
            found[name] = tuple(known[: len(known) // 2]), tuple(known[len(known) // 2 :])
    return found


def _fitted(
    names: Sequence[str], samples: Sequence[tuple[Mapping[str, int], int]], divisors: Mapping[str, int]
) -> int | Extent | None:
    if len({value for _, value in samples}) == 1:
        return samples[0][1]
    points = sorted({(math.prod(scalars[name] for name in names), value) for scalars, value in samples})
    (low, at_low), (high, at_high) = points[0], points[-1]
    factor = (at_high - at_low) // ((high - low) or 1)
    offset = at_low - factor * low
    if any(factor * product + offset != value for product, value in points):
        return None
    divisor = math.gcd(factor * math.prod(divisors[name] for name in names), offset, _ALIGNMENT)
    return Extent(tuple(names), factor, offset, divisor)
