"""What `warpsmith step` reports, and what each target could save of a step."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel

from warpsmith.evaluators.step.plan import Call, Setting
from warpsmith.evaluators.step.profile import PathShare, critical_path, part_named
from warpsmith.evaluators.step.timeline import Launch, Timeline, play
from warpsmith.evaluators.step.timer import StepTimer
from warpsmith.evaluators.timing.constants import CENTRE, centre, scenarios
from warpsmith.targets.candidate import Candidate


class Launches(BaseModel):
    """Those of one kernel in one place of the step."""

    name: str
    calls: int
    us: float
    """What each adds to its stream. Those of stream 0 add up to the step."""
    part: str
    stream: int
    assumed: bool


class Side(BaseModel):
    ms: float
    low_ms: float
    high_ms: float
    assumed_ms: float
    scenarios: dict[str, float]
    """Milliseconds under each set of constants."""
    by_experts: dict[int, float]
    launches: list[Launches]


class Report(BaseModel):
    source: Literal["estimated"] = "estimated"
    gpu: str
    setting: dict[str, int]
    experts: int
    """Distinct ones in a layer, for all but `by_experts`."""
    ours: Side
    upstream: Side | None
    """None where vLLM's kernels cannot be run."""
    floor_ms: float
    """The bytes that the step must move, at the nominal bandwidth of HBM."""
    profile: list[PathShare] = []
    """Of our side, in the part that was asked for."""


class Timed(NamedTuple):
    report: Report
    timelines: dict[str, Timeline]
    """By side."""


class Share(BaseModel):
    """Of a whole step."""

    target: str
    us: float
    floor_us: float
    source: Literal["estimated"] = "estimated"

    @property
    def saving_us(self) -> float:
        return self.us - self.floor_us


def time_step(
    timer: StepTimer,
    setting: Setting,
    candidates: Mapping[str, Candidate],
    status: Callable[[str], None],
    profiled: str | None = None,
) -> Timed:
    plans = {
        count: timer.description.plan(setting, count, candidates) for count in timer.description.expert_counts(setting)
    }
    (*_, (headline, plan)), gpu = plans.items(), timer.gpu
    part = None if profiled is None else part_named(plan, profiled)
    tapes, sides, timelines = timer.tapes(list(plans.values()), candidates, upstream=True), dict[str, Side](), {}
    for side in ["ours"] + ["upstream"] * (plan.upstream in tapes.recorded):
        status(f"timing the step: {side}")
        played = {name: play(plan, tapes, each, side != "ours") for name, each in scenarios(gpu).items()}
        times, own = {name: each.us() / 1e3 for name, each in played.items()}, played[CENTRE]
        others = {
            count: play(each, tapes, centre(gpu), side != "ours").us() / 1e3
            for count, each in plans.items()
            if each is not plan
        }
        timelines[side] = own
        sides[side] = Side(
            ms=times[CENTRE],
            low_ms=min(times.values()),
            high_ms=max(times.values()),
            assumed_ms=own.us(lambda _, launch: launch.assumed) / 1e3,
            scenarios=times,
            by_experts=others | {headline: times[CENTRE]},
            launches=_listed(own),
        )
    floor_us = gpu.floor_us(sum(times * tapes.least_bytes(item) for item, times in plan.repeated()))
    report = Report(
        gpu=gpu.name,
        setting=setting._asdict(),
        experts=headline,
        ours=sides["ours"],
        upstream=sides.get("upstream"),
        floor_ms=floor_us / 1e3,
        profile=critical_path(plan, tapes, centre(gpu), part) if part else [],
    )
    return Timed(report, timelines)


def ranked(timer: StepTimer, setting: Setting) -> list[Share]:
    """The target that is farthest from its floor comes first."""
    (timeline, tapes), moved = timer.ours(plan := timer.plan(setting, {}), {}), defaultdict[str, int](int)
    for item, times in plan.repeated():
        if isinstance(item, Call):
            moved[item.target] += times * tapes.least_bytes(item)

    def share(target: str) -> Share:
        floor = timer.gpu.floor_us(moved[target])  # it may be met with the help of the launch before, under PDL
        return Share(
            target=target, us=max(floor, timeline.us(lambda _, launch: launch.target == target)), floor_us=floor
        )

    return sorted(map(share, moved), key=lambda each: -each.saving_us)


def _listed(timeline: Timeline) -> list[Launches]:
    groups, alike = (
        {part.name: part.group or part.name for part in timeline.plan.parts},
        defaultdict[tuple[str, str, int, bool], list[Launch]](list),
    )
    for part, launch in timeline.laid_out():
        alike[groups[part], launch.name, launch.stream, launch.assumed].append(launch)
    return [
        Launches(
            name=name,
            calls=len(own),
            us=sum(each.us for each in own) / len(own),
            part=part,
            stream=stream,
            assumed=assumed,
        )
        for (part, name, stream, assumed), own in alike.items()
    ]
