"""Which candidates may be exported, and which of them is the best for each bucket of row counts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warpsmith.errors import InputError
from warpsmith.evaluators.verdict import Timing, mean_us
from warpsmith.targets.target import Candidate, find_target
from warpsmith.runs.reviews import Reviews
from warpsmith.runs.store import Run
from warpsmith.models.kimi_k3.deployment import (
    ATTN_RES,
    LAYER_STEPS,
    LAYERS,
    OPROJ,
    STOCK_TARGETS,
    TARGETS,
    Deployment,
    seams_of,
)


@dataclass
class Contender:
    target: str
    candidate: Candidate
    origin: str
    approval: dict[str, Any] | None = None
    measured: list[Timing] = field(default_factory=list)
    """Its times on a GPU, if it has run on one."""
    estimated: list[Timing] = field(default_factory=list)
    run: Path | None = None
    """The folder that has its counterexamples."""
    measured_code: set[str] = field(default_factory=set)
    """The beginnings of the fingerprints of those of its bundles that have run on a GPU."""


def built_in(targets: Sequence[str]) -> list[Contender]:
    return [Contender(name, find_target(name).candidate(), f"the built-in {name}") for name in targets]


def default_targets(deployment: Deployment) -> list[str]:
    """A whole layer's built-in kernel only launches these one after another, as the plugin does."""
    return list(STOCK_TARGETS if deployment.misfits(OPROJ) else (ATTN_RES, *LAYER_STEPS))


def completed(contenders: Sequence[Contender]) -> list[Contender]:
    """A kernel that runs only as part of our layers takes the built-in ones of the other steps with it."""
    targets = [contender.target for contender in contenders]
    return [
        *contenders,
        *built_in([name for name in LAYER_STEPS if name not in targets and LAYERS in seams_of(targets)]),
    ]


def approved(run: Run, gpu: str) -> list[Contender]:
    """Those that a person approved as they are, and that have failed nothing since."""
    if run.header.target not in TARGETS:
        raise InputError(f"{run.folder} is a run of {run.header.target}; vLLM has seams only for {', '.join(TARGETS)}")
    if run.header.gpu != gpu:
        raise InputError(f"{run.folder} is a run for {run.header.gpu}, and this export is for {gpu}")
    reviews, contenders, refusals = Reviews(run), [], []
    for entry in run.entries.values():
        if not (decision := reviews.decision(entry)) or not decision.approved:
            continue
        if failure := run.failure(entry):
            refusals.append(f"; {entry.id} is approved, but {failure}")
            continue
        origin, measured = f"{entry.id} of run {run.header.id}", run.measured_timings(entry)
        contender = Contender(run.header.target, run.candidate(entry), origin, decision.model_dump(), measured)
        contenders.append(replace(contender, run=run.folder, measured_code=run.measured_code(entry)))
    if not contenders:
        advice = "".join(refusals) or f"; approve one with `warpsmith review {run.folder} --approve ID`"
        raise InputError(f"{run.folder} has no approved candidate that passes{advice}")
    return contenders


def fastest(contenders: Sequence[Contender], cases: set[str]) -> Contender:
    """On those of `cases` that all were timed on. A measured time is never set against an estimate."""
    pool = [contender for contender in contenders if contender.measured] or contenders
    times = [{timing.case: timing for timing in each.measured or each.estimated} for each in pool]
    common = set.intersection(*map(set, times))
    if not (compared := common & cases or common):
        raise InputError(f"{' and '.join(each.origin for each in pool)} were measured on no common case")
    return min(zip(pool, times, strict=True), key=lambda pair: mean_us(pair[1][case] for case in compared))[0]
