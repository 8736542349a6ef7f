"""Options that several commands share."""

import contextlib
import datetime
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TextIO

import typer

from warpsmith.cli.groups import Group
from warpsmith.errors import InputError
from warpsmith.evaluators.options import EvaluatorOptions
from warpsmith.hardware import GPUS

TargetArgument = Annotated[
    str, typer.Argument(metavar="TARGET", help="A name from `warpsmith targets`, or a target's folder.")
]
KernelOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use this file in place of the target's kernel.py.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value; progress goes to standard error.")]
RunDirOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="An existing run resumes. Default: a new one in runs/.")
]
TrialsOption = Annotated[int, typer.Option(min=0, help="Configurations in each row bucket of a tuning.")]
StudyUrlOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Share Optuna's studies through this database.")
]
PriceFileOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="API prices. Default: the dated list that warpsmith ships.")
]
EXIT_STATUS = {"pass": 0, "fail": 1, "incomplete": 1, "error": 3}


def _evaluator(
    gpu: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help=f"{', '.join(GPUS)}; or with an SM count, as h100-78sm. Default: the GPU that is present, else gb300.",
        ),
    ] = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Estimate times even if that GPU is present.")] = False,
    compile_seconds: Annotated[
        float, typer.Option(min=0.1, help="Time limit for one run of a kernel's Python.")
    ] = EvaluatorOptions.compile_seconds,
    allow_unsandboxed: Annotated[
        bool,
        typer.Option(
            "--allow-unsandboxed", help="Run kernels' Python with your own rights where the system has no sandbox."
        ),
    ] = False,
    accept_unknown: Annotated[
        bool,
        typer.Option(
            "--accept-unknown",
            help="With a GPU: judge a kernel that the emulator cannot run by its numerics and compute-sanitizer alone.",
        ),
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Do the work on this Ray cluster: HOST:PORT, or auto.")
    ] = None,
) -> EvaluatorOptions:
    return EvaluatorOptions(gpu, estimate, compile_seconds, allow_unsandboxed, accept_unknown, ray)


EvaluatorGroup = Annotated[EvaluatorOptions, Group(_evaluator)]
TimerGroup = Annotated[EvaluatorOptions, Group(_evaluator, without=("accept_unknown",))]
CompilerGroup = Annotated[EvaluatorOptions, Group(_evaluator, without=("estimate", "accept_unknown", "ray"))]

_result_stream: list[TextIO] = []


@contextlib.contextmanager
def only_results_on_stdout() -> Iterator[None]:
    """A contract may print, and Ray does when a worker dies."""
    _result_stream.append(sys.stdout)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        _result_stream.pop()


def emit(result: str) -> None:
    print(result, file=_result_stream[-1] if _result_stream else sys.stdout, flush=True)


def whole_numbers(option: str, text: str, most: int) -> tuple[int, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 1 <= int(part) <= most for part in parts):
        raise InputError(f"{option} {text!r} must be whole numbers from 1 to {most}, such as 1,2,8")
    return tuple(sorted({int(part) for part in parts}))


def require_finite(**options: object) -> None:
    """A range with no upper end lets inf through."""
    for name, value in options.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"--{name.replace('_', '-')} cannot be {value}")


def new_folder(kind: str) -> Path:
    return Path("runs", f"{kind}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
