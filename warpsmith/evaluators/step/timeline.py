"""Plays a step's parts on the simulated GPU, and adds them up as often as the step has them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from warpsmith.evaluators.step.plan import Call, Part, Plan, Shared
from warpsmith.evaluators.timing.constants import Scenario
from warpsmith.evaluators.timing.recipes import Recipe
from warpsmith.evaluators.timing.replay import Replay
from warpsmith.evaluators.timing.tape import Assumed, Node, Tape


class Launch(NamedTuple):
    """Times are in us, from the end of the part before."""

    name: str
    target: str
    stream: int
    start: float
    end: float
    us: float
    """What it adds to its stream. Under PDL that is less than it is resident."""
    assumed: bool


@dataclass(frozen=True)
class Tapes:
    ours: Mapping[str, Tape]
    """By a call's key."""
    recorded: Mapping[Recipe, Tape]
    """What is not here is assumed."""

    def least_bytes(self, item: Call | Shared) -> int:
        return self.ours[item.key].least_bytes if isinstance(item, Call) else item.assumed.moved_bytes


@dataclass(frozen=True)
class Timeline:
    plan: Plan
    parts: Mapping[str, list[Launch]]

    def us(self, counts: Callable[[str, Launch], bool] = lambda part, launch: True) -> float:
        """Of the whole step."""
        return sum(
            each.us for part in self.plan.order for each in self.parts[part] if not each.stream and counts(part, each)
        )

    def laid_out(self) -> Iterator[tuple[str, Launch]]:
        """Every launch of the step and its part, with times from the step's start."""
        now = 0.0
        for part in self.plan.order:
            yield from ((part, each._replace(start=now + each.start, end=now + each.end)) for each in self.parts[part])
            now += sum(each.us for each in self.parts[part] if not each.stream)


def play(plan: Plan, tapes: Tapes, scenario: Scenario, upstream: bool = False) -> Timeline:
    plan = plan.as_upstreams() if upstream else plan
    layers, replay = tapes.recorded[plan.upstream] if upstream and plan.upstream else None, Replay(scenario)
    parts = launches_by_part(replay, queue(replay, plan, tapes, layers))
    if layers and plan.lender:
        parts = {name: _with_end_of(parts[plan.lender], own, plan.lent) for name, own in parts.items()}
    return Timeline(
        plan, {part.name: _no_faster_than_hbm(part, parts.get(part.name, []), tapes, scenario) for part in plan.parts}
    )


def queue(replay: Replay, plan: Plan, tapes: Tapes, layers: Tape | None = None) -> dict[int, tuple[str, str, str]]:
    """Adds every part, and gives each launch's part, name and target. `layers` replaces the parts that it has.

    A launch that does not count has no part.
    """
    return {
        number: (part * (part in counted), name, target)
        for parts, counted in plan.rounds()
        for number, part, name, target in _add_parts(replay, parts, tapes, layers)
    }


def _add_parts(
    replay: Replay, parts: Sequence[Part], tapes: Tapes, layers: Tape | None
) -> Iterator[tuple[int, str, str, str]]:
    known = {node.part for node in layers.nodes} if layers else set()
    recorded = [part.name for part in parts if part.name in known]
    for part in parts:
        if part.after_graph:
            replay.end_graph()
        if layers and part.name in recorded[:1]:
            for number in replay.add(layers, lambda node: node.part in recorded):
                node = replay.nodes[number]
                yield number, node.part, ": ".join(filter(None, (node.role, node.name))), node.role
        for item in () if part.name in recorded else part.items:
            yield from ((number, part.name, name, target) for number, name, target in _add(replay, item, tapes))


def launches_by_part(replay: Replay, places: Mapping[int, tuple[str, str, str]]) -> dict[str, list[Launch]]:
    """`places` has each launch's part, name and target."""
    parts, ends, origins = dict[str, list[Launch]](), {0: 0.0}, dict[str, float]()
    for number, (part, name, target) in places.items():
        node, outcome, origin = replay.nodes[number], replay.outcome(number), origins.setdefault(part, ends[0])
        since = max(ends.get(node.stream, 0), outcome.start) if node.stream else ends[0]
        ends[node.stream] = max(since, outcome.end)
        times = outcome.start - origin, outcome.end - origin, ends[node.stream] - since
        parts.setdefault(part, []).append(Launch(name, target, node.stream, *times, isinstance(node.work, Assumed)))
    return parts


def _with_end_of(lender: list[Launch], own: list[Launch], targets: Collection[str]) -> list[Launch]:
    """`own`, with the lender's launches from the first of `targets` on."""
    mine, theirs = (list(takewhile(lambda each: each.target not in targets, both)) for both in (own, lender))
    if len(mine) == len(own):
        return own
    shift = sum(each.us for each in mine if not each.stream) - sum(each.us for each in theirs if not each.stream)
    return mine + [each._replace(start=each.start + shift, end=each.end + shift) for each in lender[len(theirs) :]]


def _add(replay: Replay, item: Call | Shared, tapes: Tapes) -> Iterator[tuple[int, str, str]]:
    """Rank 0's launches, each with its name and target."""
    if isinstance(item, Call):
        tape = tapes.ours[item.key]
        numbers = [each for each in replay.add_between_ranks(tape) if not replay.nodes[each].rank]
        for place, number in enumerate(numbers, 1):
            yield number, item.target + f", {place} of {len(numbers)}" * (len(numbers) > 1), item.target
    elif item.recipe and item.recipe in tapes.recorded:
        tape = tapes.recorded[item.recipe]
        for number in replay.add(tape, warm=tape.warm):
            yield number, item.name + f": {replay.nodes[number].name}" * (len(tape.nodes) > 1), ""
    else:
        for place in range(item.launches):
            yield len(replay.nodes), item.name, ""
            replay.add_node(Node(Assumed(0) if place else item.assumed))


def _no_faster_than_hbm(part: Part, launches: list[Launch], tapes: Tapes, scenario: Scenario) -> list[Launch]:
    least = sum(map(tapes.least_bytes, part.items)) / (scenario.gpu.sustained_tb_s * 1e6)
    stretch = max(1, least / (sum(each.us for each in launches if not each.stream) or 1))
    return [
        each._replace(start=each.start * stretch, end=each.end * stretch, us=each.us * stretch) for each in launches
    ]
