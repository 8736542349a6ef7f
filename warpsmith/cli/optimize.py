from typing import TYPE_CHECKING, Annotated

import typer

from warpsmith.cli import common, search_options
from warpsmith.errors import InputError
from warpsmith.targets import registry
from warpsmith.targets.target import find_target

if TYPE_CHECKING:
    from warpsmith.agent.result import Result
    from warpsmith.agent.step_job import StepResult

_TARGET = "A name from `warpsmith targets`, a target's folder, or a model for its whole decode step."


def optimize(
    name: Annotated[str, typer.Argument(metavar="TARGET", help=_TARGET)],
    *,
    run_dir: common.RunDirOption = None,
    kernel: common.KernelOption = None,
    model: search_options.ModelGroup,
    limits: search_options.LimitsGroup,
    search: search_options.SearchGroup,
    judging: common.EvaluatorGroup,
    as_json: common.JsonOption = False,
) -> None:
    """The main job: edit a kernel, check and time each edit, and tune the best."""
    whole_step = name.lower() in registry.models()
    if whole_step and kernel:
        raise InputError(f"--kernel replaces one target's kernel, so it cannot go with {name.lower()}")
    folder = run_dir or common.new_folder(name.lower() if whole_step else find_target(name).name)

    from warpsmith.agent import job, step_job
    from warpsmith.cli.terminal import Terminal

    result: Result | StepResult
    with Terminal(as_json) as terminal:
        if whole_step:
            result = step_job.optimize_step(
                name, folder, model=model, limits=limits, search=search, evaluator=judging, observer=terminal
            )
        else:
            result = job.optimize(
                name,
                folder,
                kernel=kernel,
                model=model,
                limits=limits,
                search=search,
                evaluator=judging,
                observer=terminal,
            )
    if as_json:
        common.emit(result.model_dump_json())
    raise typer.Exit(result.status)
