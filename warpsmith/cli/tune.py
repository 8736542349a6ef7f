import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.errors import InputError
from warpsmith.files import require_writable, write_atomically
from warpsmith.targets.candidate import TUNED
from warpsmith.targets.target import find_target


def tune(
    name: common.TargetArgument,
    kernel: common.KernelOption = None,
    trials: Annotated[int, typer.Option(min=1, help="Configurations in each row bucket, stored ones included.")] = 12,
    storage: Annotated[Path, typer.Option(metavar="FILE", help="The Optuna journal.")] = Path("runs/studies.log"),
    study_url: common.StudyUrlOption = None,
    save: Annotated[
        bool, typer.Option("--save", help="Write the result to tuned.json in the target's folder.")
    ] = False,
    in_step: Annotated[
        bool, typer.Option("--in-step", help="Minimize the estimate of a whole decode step, in its bucket alone.")
    ] = False,
    tp: Annotated[int | None, typer.Option(min=1, help="With --in-step. Default: 16.")] = None,
    drafts: Annotated[int | None, typer.Option(min=0, help="With --in-step. Default: 7.")] = None,
    requests: Annotated[int | None, typer.Option(min=1, help="With --in-step. Default: 1.")] = None,
    context: Annotated[int | None, typer.Option(min=1, help="With --in-step. Default: 1024.")] = None,
    *,
    judging: common.EvaluatorGroup,
    as_json: common.JsonOption = False,
) -> None:
    """Find the best tile parameters for each bucket of row counts."""
    target = find_target(name)
    if not kernel:
        target.require_kernel()
    if save and kernel:
        raise InputError("--save stores parameters for the target's own kernel.py, so it cannot go with --kernel")
    if save:
        require_writable(target.folder)
    step = {"tp": tp, "drafts": drafts, "requests": requests, "context": context}
    given = {option: value for option, value in step.items() if value is not None}
    if given and not in_step:
        raise InputError(f"--{next(iter(given))} goes with --in-step")
    if in_step and not target.model:
        raise InputError(f"{target.name} is of no served model, so it has no step")
    options = (replace(judging, estimate=True) if in_step else judging).resolve()

    from warpsmith.cli.terminal import Terminal
    from warpsmith.evaluators.evaluator import Evaluator
    from warpsmith.evaluators.step.plan import Setting
    from warpsmith.evaluators.step.timer import StepTimer
    from warpsmith.search_spaces import tuner
    from warpsmith.search_spaces.in_step import step_objective

    with Terminal(as_json) as terminal, Evaluator(target, options) as evaluator:
        terminal.status(f"tuning {target.name}")
        candidate, objective = target.candidate(kernel), None
        if in_step and target.model:
            objective = step_objective(StepTimer(target.model, options, lambda _: None), Setting(**given), target.name)
        studies = study_url or storage
        tuning = tuner.tune(evaluator, candidate, studies, trials, on_trial=terminal.tried, objective=objective)
    terminal.tuned(tuning)
    passed = all(bucket.best for bucket in tuning.buckets)
    if save and passed:
        write_atomically(target.folder / TUNED, tuning.candidate.files()[TUNED])
        terminal.say(f"Saved to {target.folder / TUNED}")
    if as_json:
        buckets = [asdict(bucket) for bucket in tuning.buckets]
        common.emit(
            json.dumps(
                {
                    "source": tuning.source,
                    "hardware": tuning.gpu,
                    "storage": None if study_url else str(storage),
                    "buckets": buckets,
                }
            )
        )
    raise typer.Exit(0 if passed else 1)
