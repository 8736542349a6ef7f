import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.targets.target import Target, find_target


def mcp(
    name: Annotated[
        str | None, typer.Argument(metavar="[TARGET]", help="Without one, the agent chooses a built-in target.")
    ] = None,
    run_dir: common.RunDirOption = None,
    trials: common.TrialsOption = 6,
    study_url: common.StudyUrlOption = None,
    gpu: common.GpuOption = None,
    estimate: common.EstimateOption = False,
    compile_seconds: common.CompileSecondsOption = 60,
    allow_unsandboxed: common.UnsandboxedOption = False,
    accept_unknown: common.AcceptUnknownOption = False,
    ray: common.RayOption = None,
) -> None:
    """Offer the agent's tools over MCP, on standard input and output."""
    target = find_target(name) if name else None
    options = common.evaluator_options(gpu, estimate, compile_seconds, allow_unsandboxed, accept_unknown, ray)

    from warpsmith.agent.mcp_server import serve
    from warpsmith.agent.workshop import Workshop
    from warpsmith.cli.terminal import Terminal
    from warpsmith.evaluators.evaluator import Evaluator
    from warpsmith.runs.store import Run, as_begun

    @contextlib.contextmanager
    def opened(target: Target) -> Iterator[Workshop]:
        folder = (run_dir or common.new_folder(target.name)).absolute()
        target = as_begun(target, folder)
        with (
            Evaluator(target, options) as evaluator,
            Run.open_or_create(folder, target, options.gpu.name, evaluator.source) as run,
        ):
            yield Workshop(run, evaluator, Terminal(as_json=True), trials, study_url)

    serve(target, opened)
