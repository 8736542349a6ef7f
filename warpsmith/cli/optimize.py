import json
import math
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from warpsmith.cli import common
from warpsmith.errors import InputError
from warpsmith.targets import registry
from warpsmith.targets.target import Target, find_target

if TYPE_CHECKING:
    from warpsmith.agent.budget import Budget
    from warpsmith.agent.loop import Ending
    from warpsmith.agent.models import Endpoint
    from warpsmith.billing import Prices
    from warpsmith.cli.terminal import Terminal
    from warpsmith.runs.store import Run


def optimize(
    name: Annotated[
        str,
        typer.Argument(
            metavar="TARGET",
            help="A name from `warpsmith targets`, a target's folder, or a model for its whole decode step.",
        ),
    ],
    run_dir: common.RunDirOption = None,
    kernel: common.KernelOption = None,
    model: Annotated[str | None, typer.Option(help="Without one, a shipped series of patches is replayed.")] = None,
    base_url: Annotated[
        str | None, typer.Option(envvar="OPENAI_BASE_URL", help="Of an OpenAI-compatible endpoint.")
    ] = None,
    api: Annotated[
        Literal["chat", "responses"] | None,
        typer.Option(case_sensitive=False, help="Default: chat with a base URL, else responses."),
    ] = None,
    api_key_env: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The variable that holds the endpoint's key. Default: OPENAI_API_KEY for OpenAI or $OPENAI_BASE_URL, "
            "and no key for any other.",
        ),
    ] = None,
    reasoning_effort: Annotated[str | None, typer.Option(help="Passed to the model as it is.")] = None,
    prices: Annotated[
        str | None,
        typer.Option(
            metavar="IN,READ,WRITE,OUT", help="USD per million input, cache read, cache write and output tokens."
        ),
    ] = None,
    price_file: common.PriceFileOption = None,
    max_steps: Annotated[int, typer.Option(min=0, help="Replies of the model, or patches replayed.")] = 40,
    max_minutes: Annotated[float, typer.Option(min=0)] = 30,
    max_tokens: Annotated[int, typer.Option(min=0, help="Sent and received, over all steps.")] = 2_000_000,
    max_dollars: Annotated[float | None, typer.Option(min=0, help="Needs the model's prices. Default: 5.")] = None,
    no_dollar_cap: Annotated[bool, typer.Option("--no-dollar-cap", help="Run with no budget of dollars.")] = False,
    hint: Annotated[list[str] | None, typer.Option(help="For the model; repeatable. Later: `warpsmith hint`.")] = None,
    lineages: Annotated[
        int | None, typer.Option(min=1, max=64, help="That run side by side. Default: one for each 40 steps, up to 4.")
    ] = None,
    attempt_steps: Annotated[int, typer.Option(min=1, help="Replies before the context starts afresh.")] = 15,
    near_floor: Annotated[float, typer.Option(min=1, help="Stop at this multiple of the floor.")] = 1.15,
    example: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="RUN", help="Show its best kernel. Default: this target's two latest runs beside this one."
        ),
    ] = None,
    no_examples: Annotated[bool, typer.Option("--no-examples")] = False,
    model_timeout: Annotated[float, typer.Option(min=0.1, help="Seconds that a reply may go without a token.")] = 600,
    outage_minutes: Annotated[
        float | None, typer.Option(min=0, help="How long to wait for the endpoint. Default: 1/30 of --max-minutes.")
    ] = None,
    trials: common.TrialsOption = 6,
    study_url: common.StudyUrlOption = None,
    gpu: common.GpuOption = None,
    estimate: common.EstimateOption = False,
    compile_seconds: common.CompileSecondsOption = 60,
    allow_unsandboxed: common.UnsandboxedOption = False,
    accept_unknown: common.AcceptUnknownOption = False,
    ray: common.RayOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """The main job: edit a kernel, check and time each edit, and tune the best."""
    common.require_numbers(**locals())
    whole = registry.models().get(name.lower())
    target = None if whole else find_target(name)
    if kernel and not target:
        raise InputError(f"--kernel replaces one target's kernel, so it cannot go with {name.lower()}")
    options = common.evaluator_options(gpu, estimate, compile_seconds, allow_unsandboxed, accept_unknown, ray)

    from warpsmith.agent import briefing, loop
    from warpsmith.agent.budget import Budget, Limits
    from warpsmith.agent.campaign import Search
    from warpsmith.agent.models import MODELS, Endpoint
    from warpsmith.agent.workshop import Workshop
    from warpsmith.cli.optimize_step import Outcome, optimize_step
    from warpsmith.cli.terminal import Terminal
    from warpsmith.evaluators.evaluator import Evaluator
    from warpsmith.runs import hints
    from warpsmith.runs.store import Run, as_begun

    given_hints = list(map(hints.checked, hint or ()))
    if given_hints and not model:
        raise InputError("--hint needs --model")
    if no_dollar_cap and max_dollars is not None:
        raise InputError("--max-dollars sets the budget that --no-dollar-cap waives; give one")
    max_dollars = math.inf if no_dollar_cap else max_dollars
    endpoint = Endpoint(model, base_url, api_key_env, reasoning_effort, model_timeout) if model else None
    client = MODELS[api or ("chat" if base_url else "responses")](endpoint) if endpoint else None
    rates, price_note = _prices(endpoint, prices, price_file, max_dollars) if endpoint else (None, "")
    limits = Limits(max_steps, max_minutes, max_tokens, 5 if max_dollars is None else max_dollars)
    folder = run_dir or common.new_folder(target.name if target else name.lower())

    def run_one(target: Target, folder: Path, limits: Limits) -> Outcome:
        def search(run: Run) -> Search:
            shown = briefing.examples(run, example) if client and not no_examples else []
            outage = max_minutes / 30 if outage_minutes is None else outage_minutes
            return Search(lineages or max(1, min(4, limits.steps // 40)), attempt_steps, near_floor, 60 * outage, shown)

        target = as_begun(target, folder)
        start = target.candidate(kernel)
        with (
            Evaluator(target, options) as evaluator,
            Run.open_or_create(folder, target, options.gpu.name, evaluator.source) as run,
            Terminal(as_json) as terminal,
        ):
            if kernel and run.entries and not run.find(start):
                raise InputError(f"the run in {folder} started from another kernel than {kernel}; start a new one")
            evaluator.on_progress = terminal.progress
            terminal.say(f"Optimizing {target.name} for {options.gpu.name} ({options.gpu.arch}) in {folder}", "bold")
            terminal.say(
                "Times are measured on this machine's GPU."
                if options.measure
                else "No GPU is used: times are estimated by a model."
            )
            if price_note:
                terminal.say(price_note)
            for text in (text for text in given_hints if text not in hints.read(folder)):
                hints.add(folder, text)
            budget, shop = Budget(run, limits, rates), Workshop(run, evaluator, terminal, trials, study_url)
            ending = loop.optimize(shop, budget, client, start if kernel else None, search)
            _summarize(terminal, run, budget, ending)
            return _as_json(run, budget, ending), ending.status

    if whole:
        result, status = optimize_step(whole, folder, options, limits, as_json, run_one)
    else:
        result, status = run_one(find_target(name), folder, limits)
    if as_json:
        common.emit(json.dumps(result))
    raise typer.Exit(status)


def _prices(
    endpoint: "Endpoint", text: str | None, file: Path | None, max_dollars: float | None
) -> "tuple[Prices | None, str]":
    """With what the user should know of them."""
    from warpsmith.billing import Prices, read_prices

    if known := read_prices(file).of(endpoint.model) if text is None else _parse_prices(text):
        return known, ""
    if max_dollars == math.inf:
        return None, f"The prices of {endpoint.model} are unknown, so its dollars are not counted."
    if endpoint.is_local and max_dollars is None:
        free = Prices(input=0, cache_read=0, output=0)
        return free, "The endpoint is on this machine, so it counts as free. If it leads to a paid one, give --prices."
    raise InputError(
        f"the dollar budget needs the prices of {endpoint.model}; give --prices or --price-file, "
        "or run with no such budget by --no-dollar-cap"
    )


def _parse_prices(text: str) -> "Prices":
    from warpsmith.billing import Prices

    try:
        rates = [float(part) for part in text.split(",")]
    except ValueError:
        rates = []
    if len(rates) != 4 or not all(0 <= rate < math.inf for rate in rates):
        raise InputError(
            f"--prices {text!r} must be four numbers, such as 3,0.3,3,15: input, cache read, cache write, output"
        )
    return Prices(input=rates[0], cache_read=rates[1], cache_write=rates[2], output=rates[3])


def _summarize(terminal: "Terminal", run: "Run", budget: "Budget", ending: "Ending") -> None:
    terminal.say(f"\nStopped: {ending.reason}.", "red" if ending.status else "")
    if run.best and run.first and (start := run.first.comparable("full")) and (best := run.best.comparable("full")):
        pairs = [(a.case, a.us, b.us, b.floor_us) for a, b in zip(start.timings, best.timings, strict=True)]
        rows = [
            [case, f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}x", f"{floor:.2f}"]
            for case, before, after, floor in [*pairs, ("geometric mean", start.us, best.us, best.floor_us)]
        ]
        title = f"The best kernel, {run.best.id}, in us {run.header.source} on {run.header.gpu}"
        terminal.table(title, ["case", "start", "best", "speed-up", "floor"], rows)
        terminal.say(
            f"\nIts files are in {run.folder / 'best'}; each candidate is a branch of {run.folder / 'candidates.git'}."
        )
    if ending.proposer == "model":
        dollars = f", ${budget.total('dollars'):.2f}" if budget.prices else ""
        failed = budget.total("requests") - budget.total("steps")
        steps = f"{budget.total('steps'):g} steps" + f" and {failed:g} requests with no reply" * (failed > 0)
        terminal.say(f"Spent: {steps}, {budget.total('tokens'):,} tokens{dollars}.")
    if ending.status > 1 or ending.cause == "budget":
        terminal.say(f"Nothing is lost. To go on, run the command again with --run-dir {shlex.quote(str(run.folder))}")


def _as_json(run: "Run", budget: "Budget", ending: "Ending") -> dict[str, Any]:
    best = run.best.comparable("full") if run.best else None
    return {
        "run_dir": str(run.folder.resolve()),
        "proposer": ending.proposer,
        "source": run.header.source,
        "hardware": run.header.gpu,
        "start_us": run.first and run.first.us("full"),
        "best_us": best and best.us,
        "floor_us": best and best.floor_us,
        "best": run.best and run.best.id,
        "stopped": ending.reason,
        "stopped_by": ending.cause,
        "spent": {what: budget.total(what) for what in ("steps", "requests", "seconds", "tokens")}
        | {"dollars": budget.total("dollars") if budget.prices else None},
        "candidates": [
            {
                "id": e.id,
                "verdict": e.outcome,
                "tier": e.summary and e.summary.tier,
                "parent": e.parent,
                "attempt": e.attempt,
                "approach": e.approach,
                "commit": e.commit,
                "reason": e.reason,
            }
            for e in run.listed()
        ],
    }
