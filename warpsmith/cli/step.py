import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warpsmith.cli import common
from warpsmith.errors import InputError
from warpsmith.files import require_writable, write_atomically
from warpsmith.hardware import MODEL_ERROR
from warpsmith.targets import upstream

if TYPE_CHECKING:
    from warpsmith.cli.screen import Screen
    from warpsmith.evaluators.step.report import Launches, Report
    from warpsmith.targets.candidate import Candidate

PAGE, TRACE, REPORT = "timeline.html", "trace.json", "step.json"


def step(
    runs: Annotated[
        list[Path] | None, typer.Argument(metavar="[RUN]...", help="Time these runs' best kernels.")
    ] = None,
    tp: Annotated[int, typer.Option(min=1, help="Tensor-parallel ranks.")] = 16,
    drafts: Annotated[int, typer.Option(min=0, help="Speculative tokens; 0 for no drafter.")] = 7,
    requests: Annotated[int, typer.Option(min=1)] = 1,
    context: Annotated[int, typer.Option(min=1, help="Tokens a request.")] = 1024,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: a new one in runs/.")] = None,
    profile: Annotated[
        str | None, typer.Option(metavar="PART", help="Show our critical path in a part, such as 'KDA layer'.")
    ] = None,
    *,
    judging: common.CompilerGroup,
    as_json: common.JsonOption = False,
) -> None:
    """Estimate every launch from one token to the next, ours beside upstream's."""
    from warpsmith.cli.screen import Screen
    from warpsmith.evaluators.step import pictures
    from warpsmith.evaluators.step.plan import Setting
    from warpsmith.evaluators.step.report import time_step
    from warpsmith.evaluators.step.timer import StepTimer
    from warpsmith.export.selection import model_for

    (candidates, gpus), setting = _best_kernels(runs or []), Setting(tp, drafts, requests, context)
    if len(gpus) > 1 and not judging.gpu:
        raise InputError(f"these runs are for {' and '.join(sorted(gpus))}; choose one with --gpu")
    options = replace(judging, gpu=judging.gpu or min(gpus, default=None), estimate=True).resolve()
    if options.gpu.arch in upstream.ARCHITECTURES and (python := upstream.vllm_python()):
        upstream.versions(python)  # so that a broken vLLM is an error
    require_writable(folder := out or common.new_folder("step"))
    with Screen(as_json) as screen:
        timer = StepTimer(model_for(candidates), options, screen.announce)
        _require_used(
            candidates, {getattr(item, "target", "") for item, _ in timer.plan(setting, candidates).repeated()}
        )
        report, timelines = time_step(timer, setting, candidates, screen.announce, profile)
    title = f"{setting}, estimated on {report.gpu}"
    files = {
        REPORT: report.model_dump_json(indent=1),
        PAGE: pictures.page(timelines, title),
        TRACE: pictures.trace(timelines, title),
    }
    for name, text in files.items():
        write_atomically(folder / name, text)
    _show(screen, report, title)
    screen.say(f"\nThe timeline is {folder / PAGE}. Perfetto opens {folder / TRACE}.")
    if as_json:
        paths = {"timeline": str((folder / PAGE).resolve()), "trace": str((folder / TRACE).resolve())}
        common.emit(json.dumps(report.model_dump(mode="json") | paths))


def _best_kernels(folders: list[Path]) -> tuple[dict[str, "Candidate"], set[str]]:
    """By target; and the GPUs that they were made for. A folder of `optimize k3` stands for the runs in it."""
    from warpsmith.agent.step_job import RANKING
    from warpsmith.runs.store import HEADER, Run

    found, gpus = {}, set()
    for given in folders:
        for folder in (
            sorted(each.parent for each in given.glob(f"*/{HEADER}")) if (given / RANKING).exists() else [given]
        ):
            with Run(folder, writable=False) as run:
                if not run.best:
                    raise InputError(f"no candidate of the run in {folder} has passed the gates")
                if run.header.target in found:
                    raise InputError(f"two of these runs are of {run.header.target}; give one for each target")
                found[run.header.target] = run.candidate(run.best)
                gpus.add(run.header.gpu)
    return found, gpus


def _require_used(candidates: dict[str, "Candidate"], used: set[str]) -> None:
    if unused := sorted(set(candidates) - used):
        raise InputError(f"this step never launches {unused[0]}; it launches {', '.join(sorted(used - {''}))}")


def _remark(launches: "Launches") -> str:
    return ", ".join(["assumed"] * launches.assumed + [f"beside, on stream {launches.stream}"] * bool(launches.stream))


def _show(screen: "Screen", report: "Report", title: str) -> None:
    sides = {name: side for name, side in (("ours", report.ours), ("upstream", report.upstream)) if side}
    for name, side in sides.items():
        rows = [
            [each.part, each.name, str(each.calls), f"{each.us:.2f}", f"{each.calls * each.us:.0f}", _remark(each)]
            for each in side.launches
        ]
        screen.table(f"Launches in us: {name}", ["part", "launch", "calls", "each", "in all", ""], rows)
    if report.profile:
        rows = [[each.launch, f"{each.us:.2f}", each.cause, " > ".join(each.calls)] for each in report.profile]
        screen.table("Our critical path in us", ["launch", "time", "cause", "where"], rows)
    own = report.ours
    figures = {
        f"{count} distinct experts": [each.by_experts[count] for each in sides.values()]
        for count in own.by_experts
        if count
    }
    figures |= {name: [each.scenarios[name] for each in sides.values()] for name in own.scenarios}
    rows = [
        [name, *(f"{ms:.2f}" for ms in times), *(f"{ms / times[0]:.2f}x" for ms in times[1:])]
        for name, times in figures.items()
    ]
    screen.table(f"One step in ms: {title}", ["", *sides, *["speed-up"] * (len(sides) - 1)], rows)
    screen.say("")
    for name, side in sides.items():
        spread = f"{side.low_ms:.2f} to {side.high_ms:.2f}"
        screen.say(f"{name}: {side.ms:.2f} ms ({spread}), of which {side.assumed_ms:.2f} are assumed", "bold")
    screen.say(
        f"floor: {report.floor_ms:.2f} ms" + f", all at {report.experts} distinct experts" * bool(report.experts)
    )
    if not report.upstream:
        why = upstream.problem() or "its kernels need Blackwell"
        screen.say(f"There is no upstream side, and all that is vLLM's on ours is assumed: {why}.", "yellow")
    elif max(ratio := report.upstream.ms / own.ms, 1 / ratio) <= 1 + MODEL_ERROR:
        screen.say(f"That is a tie: the gap is inside the timing model's error of {MODEL_ERROR:.0%}.", "yellow")
