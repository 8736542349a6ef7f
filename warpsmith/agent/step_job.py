"""Optimizes a served model's whole decode step: one run for each of its targets, within one budget."""

import math
from pathlib import Path

import pydantic

from warpsmith.agent.job import Job
from warpsmith.agent.observer import Observer
from warpsmith.agent.options import Limits, ModelOptions, SearchOptions
from warpsmith.agent.result import Result
from warpsmith.errors import InputError, unknown
from warpsmith.evaluators.options import EvaluatorOptions
from warpsmith.evaluators.step.plan import Call, Setting
from warpsmith.evaluators.step.report import Share, ranked
from warpsmith.evaluators.step.timer import StepTimer
from warpsmith.files import read_text, write_atomically
from warpsmith.targets import registry
from warpsmith.targets.model import Model
from warpsmith.targets.target import find_target

RANKING = "ranking.json"
_SHARES = pydantic.TypeAdapter(list[Share])


class StepResult(pydantic.BaseModel):
    run_dir: Path
    ranking: list[Share]
    runs: list[Result]
    """In the order of the ranking, as far as the budget reached."""

    @property
    def status(self) -> int:
        """The command's exit status."""
        return max(run.status for run in self.runs)


def optimize_step(
    name: str,
    run_dir: str | Path,
    *,
    model: ModelOptions | None = None,
    limits: Limits = Limits(),
    search: SearchOptions = SearchOptions(),
    evaluator: EvaluatorOptions = EvaluatorOptions(),
    observer: Observer | None = None,
) -> StepResult:
    """`name` is that of a served model, and the other arguments are those of `optimize`.

    Each target in turn gets the part of the remaining budget that it has of the remaining saving.
    """
    if not (served := registry.models().get(name.lower())):
        raise InputError(unknown("model", name, registry.models()))
    folder, observer = Path(run_dir), Observer() if observer is None else observer
    job = Job(model, limits, search, evaluator.resolve(), observer)
    shares = _ranking(served, folder, StepTimer(served, job.options, observer.status))
    observer.ranked(str(Setting()), job.options.gpu.name, shares)
    left, runs = limits.amounts(), []
    for index, share in enumerate(shares):
        if index and min(left["minutes"], left["tokens"], left["dollars"]) <= 0:
            observer.say(f"The budget is spent before {share.target}. To go on, raise it and give --run-dir {folder}")
            break
        part = share.saving_us / rest if (rest := sum(each.saving_us for each in shares[index:])) else 1
        steps, tokens = (math.ceil(part * max(0, left[what])) for what in ("steps", "tokens"))
        own = Limits(steps, part * left["minutes"], tokens, part * left["dollars"])
        target = find_target(share.target)
        runs.append(result := job.run(target, folder / target.name, own))
        spent = result.spent.model_dump() | {"minutes": result.spent.seconds / 60}
        left = {what: amount - (spent[what] or 0) for what, amount in left.items()}
        if result.status > 1:  # the endpoint, the machine or the user, and so the next run too
            observer.say(f"To go on with all the targets, run the command again with --run-dir {folder}")
            break
    return StepResult(run_dir=folder.resolve(), ranking=shares, runs=runs)


def _ranking(model: Model, folder: Path, timer: StepTimer) -> list[Share]:
    """It is stored, so that a resumed job shares out its budget in the same way."""
    if (folder / RANKING).exists():
        try:
            return _SHARES.validate_json(read_text(folder / RANKING))
        except pydantic.ValidationError:
            raise InputError(f"{folder / RANKING} is damaged; remove it, and it is made again") from None
    names = {Path(item.target).name for item, _ in timer.plan(Setting(), {}).repeated() if isinstance(item, Call)}
    if folder.exists() and (not folder.is_dir() or any(each.name not in names for each in folder.iterdir())):
        raise InputError(f"{folder} is not empty, and is not the folder of an `optimize {model.name}`")
    shares = ranked(timer, Setting())
    write_atomically(folder / RANKING, _SHARES.dump_json(shares, indent=1))
    return shares
