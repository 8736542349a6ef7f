import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from warpsmith.cli import common
from warpsmith.hardware import GPUS, gpu_named


def check(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python program that launches CUDA kernels.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's own.")] = None,
    gpu: Annotated[
        str, typer.Option(metavar="NAME", help=f"{', '.join(GPUS)}; or with an SM count, as h100-78sm.")
    ] = "gb300",
    schedule_seed: Annotated[int, typer.Option(min=0, max=2**64 - 1, help="Any but 0 shuffles blocks and warps.")] = 0,
    max_instructions: Annotated[
        int, typer.Option(min=1, max=2**63, help="Warp instructions after which a kernel counts as endless.")
    ] = 20_000_000_000,
    threads: Annotated[int | None, typer.Option(min=1, max=64, help="Cores for a long launch. Default: all.")] = None,
    python: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", exists=True, dir_okay=False, help="Run it in another environment, such as vLLM's."
        ),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON value; the script's output goes to standard error.")
    ] = False,
) -> None:
    """Run a program of yours with no GPU, and check every kernel that it launches."""
    from warpsmith.emulator.check.script import check_script

    options: dict[str, Any] = {"schedule_seed": schedule_seed, "max_instructions": max_instructions, "threads": threads}
    outcome = check_script(script, arguments or [], gpu_named(gpu), quiet=as_json, python=python, **options)
    launches = f"{outcome.launches} launch{'es' * (outcome.launches != 1)}"
    summary = f"{outcome.verdict}: {launches}" + f"; the script ended with status {outcome.status}" * bool(
        outcome.status
    )
    common.emit(json.dumps(outcome.to_json()) if as_json else "\n".join([*map(str, outcome.findings), summary]))
    sys.exit(0 if outcome.verdict == "clean" and not outcome.status else 1)
