"""Which sequences of drawn calls a verdict has. They reuse the shapes of other cases, so they cost no compile."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

from warpsmith.buckets import BUCKETS, bucket_of, within_bucket
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case

HIDDEN_CASES_PER_BUCKET = 2
_TOUR = ("high", "low", "mixed", "garbage", "empty", "lone", "mixed")
"""What is long shrinks and grows again, and a call that leaves NaN in scratch comes before one that needs none."""
_SHORT_TOUR = ("mixed", "garbage", "mixed")
"""For a domain with no ends to visit."""
_RANKS_TOUR = ("high", "low", "garbage", "lone")
"""For one that has, on several ranks, where a call costs ten times as much."""
_WALKS = (("high", "mixed", "low"), ("garbage", "mixed", "lone"))


def served_rows(contract: Contract) -> list[range]:
    """By bucket: the range of a run-time row count, and otherwise the buckets that the cases are in."""
    every = range(1, max(64, *(case.rows for case in contract.cases)) + 1)
    found = {bucket_of(case.rows): within_bucket(every, bucket_of(case.rows)) for case in contract.cases}
    for case in (case for case in contract.cases if case.axis in case.scalars):
        if within := contract.declared_ranges(case).get(case.axis):
            found |= {bucket: within_bucket(within.values, bucket) for bucket in BUCKETS}
    return [found[bucket] for bucket in BUCKETS if found.get(bucket)]


def hidden_cases(contract: Contract, seed: int) -> list[Case]:
    rng = random.Random(seed)
    drawn = [contract.hidden_case(rng, rows) for rows in served_rows(contract) for _ in range(HIDDEN_CASES_PER_BUCKET)]
    return [
        replace(_walk(case, _WALKS[index % len(_WALKS)], f"hidden{index}"), hidden=True)
        for index, case in enumerate(drawn)
    ]


def tours(contract: Contract) -> list[Case]:
    """Each quick shape goes through the whole domain. Then the most rows meet its far end."""
    by_shape: dict[str, list[Case]] = {}
    for case in contract.cases:
        by_shape.setdefault(f"{case.dims} {bucket_of(case.rows)}", []).extend([case] * case.quick)
    cases = [max(group, key=lambda case: case.epochs) for group in by_shape.values() if group]
    if (most := max(cases, key=lambda case: case.rows)).ranks > 1 and _has_ends(contract, most):
        found = [_drawn(most, _RANKS_TOUR, "tour")]
    else:
        found = [_drawn(case, _TOUR if _has_ends(contract, case) else _SHORT_TOUR, "tour") for case in cases]
    largest = min(contract.cases, key=lambda case: (case.ranks, -case.rows))
    if contract.has_domain and _has_ends(contract, largest):
        costly = any(each.budget for each in contract.domain(largest).ranges.values())
        if largest.ranks == 1:
            found.append(_drawn(largest, ("far" if costly else "high", "low"), "extremes"))
        elif costly:
            found.append(_drawn(largest, ("far",), "extremes"))
    return found


def variant_cases(contract: Contract, dims: Mapping[str, int], seed: int) -> list[Case]:
    """Of one exported variant, the timed one first. Its code is its own, so it gets drawn calls of its own."""
    cases = contract.cases_for(dims, seed)
    if cases[0].ranks == 1 or len(cases) == 1:
        return [*cases, _walk(cases[0], _WALKS[0], "walk")]
    longest = max(cases[1:], key=lambda case: case.epochs)  # several ranks' calls cost too much to add any
    return [_walk(case, _WALKS[0], "walk") if case is longest else case for case in cases]


def operator_cases(case: Case) -> list[Case]:
    """Of one variant of a torch operator: drawn calls at both ends of what it will accept, and between them."""
    return [_drawn(case, _WALKS[0], "ends"), _walk(case, _WALKS[1], "walk")]


def _has_ends(contract: Contract, case: Case) -> bool:
    if not contract.has_domain:
        return True
    domain = contract.domain(case)
    given = {*case.scalars, *(each.name for each in contract.buffers(case) if each.kind != "output")}
    return bool(domain.pools) or any(n in given or r.shape is not None for n, r in domain.ranges.items())


def _walk(case: Case, moves: Sequence[str], label: str) -> Case:
    """The more ranks a call has, the more it costs, and the fewer are added."""
    count = max(case.epochs, {1: 3, 2: 2}.get(case.ranks, 1))
    return _drawn(case, (*moves, *["mixed"] * count)[:count] if count > 1 else ("mixed",), label)


def _drawn(case: Case, moves: Sequence[str], label: str) -> Case:
    return replace(case, name=f"{case.name}-{label}", moves=tuple(moves), epochs=len(moves), quick=False, timed=False)
