import json
from dataclasses import asdict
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
    options = judging.resolve()

    from warpsmith.cli.terminal import Terminal
    from warpsmith.evaluators.evaluator import Evaluator
    from warpsmith.search_spaces import tuner

    with Terminal(as_json) as terminal, Evaluator(target, options) as evaluator:
        terminal.status(f"tuning {target.name}")
        tuning = tuner.tune(evaluator, target.candidate(kernel), study_url or storage, trials, on_trial=terminal.tried)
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
