import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from warpsmith.cli import common
from warpsmith.cli import serving_options as shared
from warpsmith.errors import GateFailure, InputError
from warpsmith.files import write_atomically
from warpsmith.serving.ab.options import LoadOptions
from warpsmith.targets.registry import default_model

if TYPE_CHECKING:
    from warpsmith.search_spaces.drafts import Choice
    from warpsmith.targets.candidate import Candidate

Milliseconds = Annotated[float | None, typer.Option(min=1e-6, help="A latency bound, at every batch size.")]


def draft(
    batch_sizes: Annotated[str, typer.Option(metavar="1,8:0.3", help="Each may have its share of the time.")] = "1",
    objective: Annotated[Literal["per-user", "total"], typer.Option(case_sensitive=False)] = "per-user",
    max_token_ms: Milliseconds = None,
    max_step_ms: Milliseconds = None,
    backend: Annotated[
        Literal["latency_specialized", "stock"], typer.Option(case_sensitive=False, help="Ours runs under the first.")
    ] = "latency_specialized",
    max_drafts: Annotated[int, typer.Option(min=1, max=32)] = 7,
    speculative_config: Annotated[
        str | None, typer.Option(metavar="JSON", help="The drafter's other settings. Default: the model's own drafter.")
    ] = None,
    metrics: Annotated[str | None, typer.Option(metavar="URL|FILE", help="Acceptance: vLLM's /metrics.")] = None,
    since: Annotated[Path | None, typer.Option(metavar="FILE", help="Count only from this earlier scrape.")] = None,
    window: Annotated[float, typer.Option(min=0, help="Count only the next seconds.")] = 0,
    acceptance_length: Annotated[float | None, typer.Option(help="Acceptance: a synthetic one.")] = None,
    measured: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Step times: results of `compare`; repeatable.")
    ] = None,
    step_ms: Annotated[
        str | None,
        typer.Option(metavar="7.1|0=5.2,7=7.1", help="Step times that you know, the drafter's included; by drafts."),
    ] = None,
    drafter_ms: Annotated[float | None, typer.Option(min=0, help="The drafter's time in a step.")] = None,
    drafter_ms_per_draft: Annotated[float, typer.Option(min=0, help="What each draft adds to it.")] = 0,
    tp: Annotated[int, typer.Option(help="For the evaluator.")] = 16,
    context: Annotated[int, typer.Option(min=64, max=1 << 20, help="For the evaluator: tokens a request.")] = 8192,
    tile_trials: Annotated[int, typer.Option(min=1, help="Configurations of each kernel and row bucket.")] = 2,
    run: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Time this run's approved kernel; repeatable.")
    ] = None,
    live: Annotated[str | None, typer.Option(metavar="COMMAND", help="Start this server for each trial.")] = None,
    gpu_hours: Annotated[float | None, typer.Option(min=0, help="The budget of --live.")] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="That the server holds. Default: by its flags.")] = None,
    trials: Annotated[int, typer.Option(min=2, help="Of --live, stored ones included.")] = 16,
    prompts: shared.PromptsOption = None,
    output_tokens: shared.OutputTokensOption = None,
    tasks: shared.TasksOption = None,
    temperature: Annotated[float | None, typer.Option(min=0, help="Default: the server's.")] = None,
    *,
    server: shared.ServerGroup,
    out: shared.OutOption = None,
    judging: common.TimerGroup,
    as_json: common.JsonOption = False,
) -> None:
    """Tune speculative decoding, together with the tile parameters of the rows that it gives."""
    common.require_finite(**locals())

    from warpsmith.cli.draft_text import show
    from warpsmith.cli.screen import Screen
    from warpsmith.connections import read_key
    from warpsmith.locks import held
    from warpsmith.search_spaces.drafts import MAX_DRAFTS, Goal, best_of, search
    from warpsmith.serving.ab import facts
    from warpsmith.serving.ab.endpoint import Endpoint
    from warpsmith.serving.ab.launcher import BACKENDS, Command, Launch
    from warpsmith.serving.ab.loads import workloads
    from warpsmith.serving.ab.runner import Side
    from warpsmith.serving.draft import acceptance, plot
    from warpsmith.serving.draft.plan import FILE, make_plan
    from warpsmith.serving.draft.step_times import Drafter, GivenSteps, MeasuredSteps

    if backend == "latency_specialized" and max_drafts > MAX_DRAFTS:
        raise InputError(f"latency_specialized takes at most {MAX_DRAFTS} drafts")
    if len([each for each in (metrics, acceptance_length, prompts) if each is not None]) != 1:
        raise InputError("acceptance comes from one of --metrics, --acceptance-length and, with --live, --prompts")
    if (live and (metrics or measured)) or (prompts and not live):
        raise InputError("--live measures for itself: it goes with --prompts, and not with --metrics or --measured")
    if step_ms is not None and (live or measured or run or drafter_ms is not None or drafter_ms_per_draft):
        raise InputError(
            "--step-ms gives whole steps, so it cannot go with --live, --measured, --run or the drafter's time"
        )
    if (since or window) and not metrics:
        raise InputError("--since and --window need --metrics")
    bounds = max_token_ms or math.inf, max_step_ms or math.inf
    goal = Goal(_batches(batch_sizes), objective, backend, max_drafts, *bounds)
    base, drafter = _base(speculative_config, backend), Drafter(drafter_ms, drafter_ms_per_draft)
    accepted = acceptance.from_metrics(metrics, since, window, read_key(server.key_env)) if metrics else None
    accepted = accepted if acceptance_length is None else acceptance.synthetic(acceptance_length, max_drafts)
    fields: dict[str, Any] = {"synthetic_acceptance": bool(accepted and accepted.synthetic), "notes": []}
    inputs = {"acceptance": accepted.origin if accepted else f"measured on {prompts}"}
    folder, stopped = out or common.new_folder("draft"), ""

    with Screen(as_json) as screen:
        if live:
            from warpsmith.serving.draft.live import LiveSearch

            command = Command(live)
            if command.flag(*facts.SPECULATIVE):
                raise InputError(
                    "--live sets --speculative-config itself; give its other keys to our flag of that name"
                )
            if not gpu_hours or not (gpus := gpus or facts.gpu_count(command)):
                raise InputError("--live needs --gpu-hours, and --gpus unless its command is a plain `vllm serve`")
            launch = Launch(command.merged(BACKENDS[backend], "--additional-config"), server.host, server.start_timeout)
            endpoint = Endpoint("", read_key(server.key_env), server.model, server.timeout)
            load_options = LoadOptions(
                prompts=prompts,
                concurrency=list(goal.batches),
                output_tokens=output_tokens,
                tasks=tasks,
                temperature=temperature,
            )
            side = Side("", endpoint, launch, {"gpus": gpus}, tuple(server.bench_arguments))
            trying = LiveSearch(
                goal, side, workloads(load_options), base, gpus, folder, screen.say, screen.status, acceptance_length
            )
            with held(folder):
                choices, stopped = trying.run(gpu_hours, trials)
            inputs |= {"step time": f"measured on {launch.command}", "drafter": "in the measured steps"}
            fields |= {"source": "measured", "gpu_hours": trying.spent()}
            fields["notes"] += [
                f"Stopped: {stopped}.",
                "Each trial is one run; confirm the gain with `warpsmith compare`.",
            ]
        elif accepted and step_ms is not None:
            choices = search(goal, accepted.rates, given := GivenSteps(step_ms, list(goal.batches), backend))
            inputs |= {"step time": given.origin, "drafter": "in the given steps"}
            fields["source"] = "predicted"
        elif accepted and measured:
            steps = MeasuredSteps(measured, drafter, backend)
            choices = search(goal, accepted.rates, steps)
            inputs["step time"] = steps.origin
            inputs["drafter"] = f"in the measured steps; where a batch size turns it off, {drafter.origin}"
            fields["source"] = "predicted"
        elif accepted:
            if backend == "stock":
                raise InputError(
                    "the evaluator times our kernels and not vLLM's; stock needs --step-ms, --measured or --live"
                )
            from warpsmith.export.selection import deployment_class
            from warpsmith.serving.draft.kernel_times import KernelSteps

            options = judging.resolve()
            kind = deployment_class(default_model())
            approved = _approved(run or [], options.gpu.name, kind.STEP_TARGETS)
            kernels = KernelSteps(default_model(), options, tp, context, drafter, screen.announce, approved)
            kernels.on_progress = screen.progress
            screen.say("Timing the kernels one by one takes minutes. With --step-ms, none is timed.")
            with held(folder):
                choices, tiles = kernels.choose(goal, accepted.rates, folder / "studies.log", tile_trials)
            inputs |= {"step time": kernels.origin, "drafter": kernels.drafter_origin}
            fields |= {"source": "predicted" if options.measure else "estimated", "gpu": options.gpu.name, "tp": tp}
            fields["tiles"] = tiles[best.block] if (best := best_of(choices)) else {}
            fields["notes"].append(_KERNEL_NOTE.format(", ".join(map(str, sorted(tiles)))))
    if not (best := best_of(choices)):
        raise GateFailure("\n  ".join([f"no setting can be used. {stopped}".strip(), *map(_problem, choices)]))
    if accepted and not live and (covered := len(accepted.rates)) < max_drafts:
        fields["notes"].append(f"The data covers {covered} positions, so no more drafts than that were considered.")
    plan = make_plan(goal, base, choices, best, inputs=inputs, **fields)
    write_atomically(folder / FILE, plan.model_dump_json(indent=1))
    write_atomically(folder / "draft.html", plot.page(plan))
    show(screen, plan, folder)
    if as_json:
        common.emit(json.dumps({**plan.model_dump(mode="json"), "folder": str(folder.resolve())}))
    raise typer.Exit(1 if stopped == "interrupted" else 0)


_KERNEL_NOTE = (
    "The counts {} were timed at their own rows with tuned tiles, and the others by interpolation. "
    "Steps above 64 rows, or with the drafts turned off, run vLLM's own kernels. They have no time here."
)


def _problem(choice: "Choice") -> str:
    return f"{choice.block} drafts: {choice.problem}"


def _batches(text: str) -> dict[int, float]:
    try:
        parts = [part.partition(":") for part in text.split(",")]
        shares = {int(size): float(share) if colon else 1.0 for size, colon, share in parts}
    except ValueError:
        shares = {}
    if len(shares) != text.count(",") + 1 or not all(0 < n <= 1000 and 0 < s < math.inf for n, s in shares.items()):
        raise InputError(f"--batch-sizes {text!r} must be different sizes from 1 to 1000, as in 1,4,8 or 1:0.7,8:0.3")
    return dict(sorted(shares.items()))


def _base(text: str | None, backend: str) -> dict[str, Any]:
    own = dict(default_model().speculative_config)
    try:
        given = dict(json.loads(text or "{}"))
    except (ValueError, TypeError):
        raise InputError(f"--speculative-config {text!r} is not a JSON object") from None
    base = own | given if given.get("method", own["method"]) == own["method"] else given
    if backend == "latency_specialized" and (
        base["method"] != own["method"] or base.get("enable_adaptive_verification")
    ):
        raise InputError(
            f"latency_specialized takes only {own['method']}, without adaptive verification; try --backend stock"
        )
    return base


def _approved(folders: list[Path], gpu: str, targets: Sequence[str]) -> dict[str, "Candidate"]:
    """Of each run, its best if that is approved, else the latest that is."""
    from warpsmith.export import selection
    from warpsmith.runs.store import Run

    found = {}
    for folder in folders:
        with Run(folder, writable=False) as run:
            if run.header.target not in targets:
                raise InputError(f"{folder} is a run of {run.header.target}; a step is timed by {', '.join(targets)}")
            candidates, best = [each.candidate for each in selection.approved(run, gpu)], run.best
            found[run.header.target] = own if best and (own := run.candidate(best)) in candidates else candidates[-1]
    return found
