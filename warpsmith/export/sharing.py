"""Variants that differ only in constant arguments are one group, and share the gates that are about their code.

Every member runs its own timed case. Its other cases run only if it stands for the members that take its path.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from warpsmith.bundle.format import Bundle, Launch
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case
from warpsmith.evaluators.siblings import common_launches
from warpsmith.evaluators.verdict import CaseResult, Coverage


class Member(NamedTuple):
    cases: Sequence[Case]
    """That it would need alone, the timed one first."""
    bundle: Bundle

    @property
    def timed(self) -> Case:
        return self.cases[0]


def groups_of(contract: Contract, members: Sequence[Member]) -> list[list[Member]]:
    """By their PTX, the shapes of their launches, and their buffers. The most rows come first, as they take longest."""
    groups: dict[object, list[Member]] = {}
    for member in members:
        code = replace(member.bundle, launches=tuple(map(_without_constants, member.bundle.launches))).fingerprint()
        groups.setdefault((code, member.timed.ranks, *contract.buffers(member.timed)), []).append(member)
    return sorted(groups.values(), key=lambda group: -group[0].timed.rows)


def begin_alike(group: Sequence[Member]) -> bool:
    """Whether their timed cases can share the emulation of their first launches."""
    single_calls = all(each.timed.timed and each.timed.epochs == 1 and not each.timed.moves for each in group)
    return single_calls and bool(common_launches([each.bundle for each in group]))


def representatives(group: Sequence[Member], results: Sequence[CaseResult]) -> list[Member]:
    """Of the members whose timed `results` ran the same lines and stores, the one that executed most."""
    busiest: dict[object, Member] = {}
    for member, result in sorted(zip(group, results, strict=True), key=lambda pair: _instructions(pair[1])):
        reached = result.coverage or Coverage()
        path = result.case if result.unchecked else (frozenset(reached.lines_run), frozenset(reached.stores_run))
        busiest[path] = member
    return list(busiest.values())


def _instructions(result: CaseResult) -> int:
    return result.profile.instructions if result.profile else 0


def _without_constants(launch: Launch) -> Launch:
    blank = tuple(bytes(len(each)) for each in launch.parameters)
    return replace(launch, parameters=blank, relocations=tuple(replace(at, addend=0) for at in launch.relocations))
