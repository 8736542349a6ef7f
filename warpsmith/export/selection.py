"""Which candidates may be exported, and which of them is the best for each bucket of row counts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from warpsmith.errors import InputError
from warpsmith.evaluators.verdict import Timing, mean_us
from warpsmith.export.runtime.deployment import Deployment
from warpsmith.runs.reviews import Reviews
from warpsmith.runs.store import Run
from warpsmith.targets import registry
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.model import Model
from warpsmith.targets.target import Target, find_target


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
    base: Candidate | None = None
    """The start of its run, whose unreached stores it may keep. By default, the target's own kernel."""
    own_target: Target | None = None

    @property
    def problem(self) -> Target:
        """Its run's target, or the built-in one."""
        return self.own_target or find_target(self.target)


def built_in(targets: Sequence[str]) -> list[Contender]:
    return [Contender(name, find_target(name).candidate(), f"the built-in {name}") for name in targets]


def deployment_class(model: Model) -> type[Deployment]:
    if not any((model.folder / name).is_file() for name in ("deployment.py", "deployment/__init__.py")):
        raise InputError(f"{model.title} has no seams in vLLM: {model.folder} has no deployment.py")
    kind: type[Deployment] = model.module("deployment").Deployment
    return kind


def model_for(names: Iterable[str]) -> Model:
    """That these models or targets belong to. An export is for one."""
    owners = (registry.models().get(name) or registry.model_of(name) for name in names)
    found = {model.title: model for model in owners if model}
    if len(found) > 1:
        raise InputError(f"an export is for one model, and these targets are of {' and '.join(found)}")
    return next(iter(found.values()), registry.default_model())


def completed(contenders: Sequence[Contender], deployment: Deployment) -> list[Contender]:
    """With the built-in kernels that these cannot run without."""
    return [*contenders, *built_in(deployment.companions(contender.target for contender in contenders))]


def of_runs(folders: Sequence[Path], gpu: str | None, for_vllm: bool = False) -> tuple[list[Contender], str | None]:
    """Their approved candidates, and the GPU that they are for."""
    contenders: list[Contender] = []
    for folder in folders:
        with Run(folder, writable=False) as run:
            gpu, name = (gpu or run.header.gpu).strip().lower(), run.header.target
            if for_vllm and name not in (targets := deployment_class(model_for([name])).TARGETS):
                raise InputError(
                    f"{folder} is a run of {name}; vLLM has seams only for {', '.join(targets)}. "
                    "--format torch makes an operator of any target"
                )
            own = approved(run, gpu)
            start, target = run.candidate(run.start), run.target
            contenders += own if for_vllm else (replace(each, base=start, own_target=target) for each in own)
    return contenders, gpu


def approved(run: Run, gpu: str) -> list[Contender]:
    """Those that a person approved as they are, and that have failed nothing since."""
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
