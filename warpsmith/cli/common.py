"""Options that several commands share."""

import contextlib
import datetime
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer

from warpsmith.errors import NEEDS_LINUX, InputError
from warpsmith.hardware import GPUS, gpu_named

if TYPE_CHECKING:
    from warpsmith.evaluators.evaluator import Options

TargetArgument = Annotated[
    str, typer.Argument(metavar="TARGET", help="A name from `warpsmith targets`, or a target's folder.")
]
KernelOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Use this file in place of the target's kernel.py.")
]
GpuOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=f"{', '.join(GPUS)}; or with an SM count, as h100-78sm. Default: the GPU that is present, else gb300.",
    ),
]
EstimateOption = Annotated[bool, typer.Option("--estimate", help="Estimate times even if that GPU is present.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON value; progress goes to standard error.")]
CompileSecondsOption = Annotated[float, typer.Option(min=0.1, help="Time limit for one run of a kernel's Python.")]
UnsandboxedOption = Annotated[
    bool,
    typer.Option(
        "--allow-unsandboxed", help="Run kernels' Python with your own rights where the system has no sandbox."
    ),
]
AcceptUnknownOption = Annotated[
    bool,
    typer.Option(
        "--accept-unknown",
        help="With a GPU: judge a kernel that the emulator cannot run by its numerics and compute-sanitizer alone.",
    ),
]
RunDirOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="An existing run resumes. Default: a new one in runs/.")
]
TrialsOption = Annotated[int, typer.Option(min=0, help="Configurations in each row bucket of a tuning.")]
RayOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Do the work on this Ray cluster: HOST:PORT, or auto.")
]
StudyUrlOption = Annotated[
    str | None, typer.Option(metavar="URL", help="Share Optuna's studies through this database.")
]
PriceFileOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="API prices. Default: the dated list that warpsmith ships.")
]
EXIT_STATUS = {"pass": 0, "fail": 1, "incomplete": 1, "error": 3}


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


def require_numbers(**options: object) -> None:
    """The ranges of older versions of typer let NaN through, and no limit of NaN is ever reached."""
    require_finite(**{name: value for name, value in options.items() if value != math.inf})


def require_finite(**options: object) -> None:
    """A range with no upper end lets inf through."""
    for name, value in options.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"--{name.replace('_', '-')} cannot be {value}")


def new_folder(kind: str) -> Path:
    return Path("runs", f"{kind}-{datetime.datetime.now():%Y%m%d-%H%M%S}")


def evaluator_options(
    gpu: str | None,
    estimate: bool,
    compile_seconds: float,
    allow_unsandboxed: bool,
    accept_unknown: bool = False,
    ray: str | None = None,
) -> "Options":
    chosen = gpu_named(gpu) if gpu is not None else None
    if sys.platform != "linux":
        raise InputError(NEEDS_LINUX)

    from warpsmith.bundle.compiler import Limits
    from warpsmith.device.jobs import find_sanitizer
    from warpsmith.evaluators.evaluator import Options
    from warpsmith.evaluators.measure import present_gpu
    from warpsmith.evaluators.timing import calibration

    fleet: dict[str, Any] = {}
    if ray:
        from warpsmith.evaluators.fleet import connect

        cluster = connect(ray)
        fleet, present_gpu = {"ray": ray, "workers": cluster.cpus}, cluster.gpu
    present = None if chosen and estimate else present_gpu()
    if chosen and present and chosen != present and chosen.arch == present.arch:
        print(f"The GPU here is a {present.name}, so times on a {chosen.name} are estimated.", file=sys.stderr)
    chosen = present if present and chosen in (None, present) else chosen or GPUS["gb300"]
    measure = chosen == present and not estimate
    chosen = chosen if measure else replace(chosen, card="")  # an estimate is the same on any machine
    if accept_unknown and not (measure and (ray or find_sanitizer())):
        lacking = "compute-sanitizer on the PATH" if measure else f"a {chosen.name} in this machine, and no --estimate"
        raise InputError(f"--accept-unknown needs {lacking}")
    if (path := calibration.path_of(chosen)).exists():
        print(f"Estimates use the constants in {path}.", file=sys.stderr)
    return Options(
        calibration.calibrated(chosen),
        measure,
        allow_unsandboxed,
        Limits(seconds=compile_seconds),
        accept_unknown,
        **fleet,
    )
