import contextlib
from typing import Annotated

import typer

from warpsmith.agent.options import SearchOptions
from warpsmith.cli import common
from warpsmith.targets.target import Target, find_target


def mcp(
    name: Annotated[
        str | None, typer.Argument(metavar="[TARGET]", help="Without one, the agent chooses a built-in target.")
    ] = None,
    run_dir: common.RunDirOption = None,
    trials: common.TrialsOption = SearchOptions.trials,
    study_url: common.StudyUrlOption = None,
    *,
    judging: common.EvaluatorGroup,
) -> None:
    """Offer the agent's tools over MCP, on standard input and output."""
    target = find_target(name) if name else None
    options = judging.resolve()

    from warpsmith.agent.controller import RunController
    from warpsmith.agent.job import opened
    from warpsmith.agent.mcp_server import serve
    from warpsmith.agent.observer import Observer
    from warpsmith.cli.terminal import Terminal

    def open_run(target: Target, observer: Observer) -> contextlib.AbstractContextManager[RunController]:
        folder = (run_dir or common.new_folder(target.name)).absolute()
        return opened(target, folder, options, observer, trials, study_url)

    serve(target, open_run, Terminal(as_json=True))
