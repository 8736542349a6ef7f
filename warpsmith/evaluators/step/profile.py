"""Where the time of our launches goes within a step, where their code, weights and SMs are not as when timed alone."""

from collections import Counter

from pydantic import BaseModel

from warpsmith.errors import InputError, unknown
from warpsmith.evaluators.step.plan import Plan
from warpsmith.evaluators.step.timeline import Tapes, queue
from warpsmith.evaluators.timing.constants import Scenario
from warpsmith.evaluators.timing.replay import Replay

_LEAST_US = 0.05


class PathShare(BaseModel):
    """Of the critical path, between the end of the launch before and that of this one."""

    launch: str
    us: float
    cause: str
    calls: list[str]
    """As file:line, from the kernel down into its helpers."""


def part_named(plan: Plan, name: str) -> str:
    names = {part.name.casefold(): part.name for part in plan.parts}
    if (wanted := name.strip().casefold()) not in names:
        raise InputError(unknown("part", name, list(names.values())))
    return names[wanted]


def critical_path(plan: Plan, tapes: Tapes, scenario: Scenario, part: str) -> list[PathShare]:
    """By launch, with the longest shares first. A launch's small ones are added up by their cause."""
    replay, since, found = Replay(scenario, profiles=True), 0.0, list[PathShare]()
    for number, (own, name, _) in queue(replay, plan, tapes).items():
        if replay.nodes[number].stream or (end := replay.outcome(number).end) <= since:
            continue
        if own == part:
            shares = Counter[tuple[str, tuple[str, ...]]]()
            for (cause, calls), us in replay.critical_path(number, since).items():
                shares[cause, tuple(f"{file}:{line}" for file, line in calls if us >= _LEAST_US)] += us
            found += [
                PathShare(launch=name, us=us, cause=cause, calls=list(calls))
                for (cause, calls), us in shares.most_common()
            ]
        since = end
    return found
