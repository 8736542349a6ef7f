import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warpsmith.cli import common
from warpsmith.cli import serving_options as shared
from warpsmith.errors import GateFailure, InputError, unknown

if TYPE_CHECKING:
    from warpsmith.billing import PriceList
    from warpsmith.serving.cost import Costs, Rig

_TASK = "Of one task. Any of these sets self-hosting beside the APIs."
Tokens = Annotated[int, typer.Option(min=0, help=_TASK)]
Rate = Annotated[float | None, typer.Option(min=1e-9, help="Decode tokens a second, of all users.")]


def cost(
    comparison: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="The folder of a `compare`.")] = None,
    load: Annotated[str | None, typer.Option(help="Which of its loads. Default: the first.")] = None,
    baseline_tps: Rate = None,
    candidate_tps: Rate = None,
    baseline_gpus: shared.GpusOption = None,
    candidate_gpus: shared.GpusOption = None,
    gpu_hour_price: Annotated[float | None, typer.Option(min=1e-9, help="US dollars.")] = None,
    candidate_gpu_hour_price: Annotated[float | None, typer.Option(min=1e-9, help="If its GPUs differ.")] = None,
    prefill_share: Annotated[float, typer.Option(min=0, max=0.999, help="Of the baseline's busy time.")] = 0,
    utilisation: Annotated[
        float, typer.Option("--utilisation", "--utilization", min=1e-6, max=1, help="The busy share of paid time.")
    ] = 1,
    retries: Annotated[float, typer.Option(min=0, help="Further attempts for each that is kept, such as 0.1.")] = 0,
    operating_cost: Annotated[float, typer.Option(min=0, help="Dollars an hour for a deployment, beside GPUs.")] = 0,
    input_tokens: Tokens = 0,
    cache_read_tokens: Tokens = 0,
    cache_write_tokens: Tokens = 0,
    cache_write_1h_tokens: Tokens = 0,
    output_tokens: Tokens = 0,
    success_rate: Annotated[
        float | None, typer.Option(min=1e-6, max=1, help="Of a task. Default: the comparison's pass rates, or 1.")
    ] = None,
    prefill_tps: Annotated[float | None, typer.Option(min=1e-9, help="Prompt tokens a second, self-hosted.")] = None,
    users: Annotated[int, typer.Option(min=1, help="That share the rates given as flags.")] = 1,
    api_tps: Annotated[list[str] | None, typer.Option(metavar="API=RATE", help="An API's speed; repeatable.")] = None,
    price_file: common.PriceFileOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Turn two decode rates into time and money."""
    common.require_finite(**locals())

    from warpsmith.billing import Usage, read_prices
    from warpsmith.serving.cost import Operation, Rig, costs, per_task

    if comparison and (baseline_tps or candidate_tps):
        raise InputError("the rates come either from a comparison or from --baseline-tps and --candidate-tps")
    sides: list[dict[str, Any]]
    if comparison:
        sides, source, notes = _compared(comparison, load)
    elif baseline_tps and candidate_tps:
        rates = {"baseline": baseline_tps, "candidate": candidate_tps}
        sides = [{"name": name, "tps": tps, "user_tps": tps / users, "gpus": None} for name, tps in rates.items()]
        source, notes = "the rates that you gave", []
    else:
        raise InputError("give the folder of a comparison, or both --baseline-tps and --candidate-tps")
    given = (baseline_gpus, gpu_hour_price), (candidate_gpus, candidate_gpu_hour_price or gpu_hour_price)
    old, new = (
        replace(Rig(**side), gpus=gpus or side["gpus"], gpu_hour_price=price)
        for side, (gpus, price) in zip(sides, given, strict=True)
    )
    notes += _require_both(old, new, operating_cost)
    operation = Operation(prefill_share, utilisation, retries, operating_cost, prefill_tps, success_rate)
    result, prices = costs(old, new, operation), read_prices(price_file)
    result.source, result.notes = source, notes
    mix = Usage(input_tokens, cache_read_tokens, cache_write_tokens, output_tokens, cache_write_1h_tokens)
    if mix != Usage():
        result.tasks = list(per_task((old, new), operation, mix, prices, _speeds(api_tps or [], prices)))
        result.prices_date = prices.date.isoformat()
        if any(task.lower_bound for task in result.tasks[:2]):
            notes.append("Self-hosting counts no prefill; give --prefill-tps or --prefill-share.")
        for name, api in prices.apis.items():
            notes += [f"{name} has no {kind} price, so its input price stands in." for kind in api.unpriced(mix)]
        if any(task.seconds is None for task in result.tasks[2:]):
            notes.append("An API's seconds need its speed: give --api-tps, or tokens_per_second in the price file.")
    _show(result, as_json)


def _compared(folder: Path, load: str | None) -> tuple[list[dict[str, Any]], str, list[str]]:
    from warpsmith.serving.ab.report import report
    from warpsmith.serving.ab.saved import read_pair

    found = report(*read_pair(folder))
    loads = {each.name: each for each in found.loads}
    if not (pairing := loads.get(load.lower()) if load else found.loads[0]):
        raise InputError(unknown("load", load, loads))
    if wrong := next((each for each in found.loads if each.quality.verdict == "fail"), None):
        raise GateFailure(wrong.headline)
    if "decode_tps" not in pairing.speedups:
        raise InputError(f"{folder} has no decode rate for both sides under {pairing.name}")
    sides = [
        {
            "name": side.name,
            "gpus": side.facts.gpus,
            "pass_rate": own.pass_rate,
            "tps": own.figures["total_decode_tps"].value,
            "user_tps": own.figures["decode_tps"].value,
        }
        for side, own in ((found.baseline, pairing.baseline), (found.candidate, pairing.candidate))
    ]
    others = [f"--load chooses among {', '.join(loads)}."] * (len(loads) > 1 and not load)
    return sides, f"the rates measured under {pairing.name}", [pairing.headline, *others]


def _require_both(old: "Rig", new: "Rig", operating_cost: float) -> list[str]:
    if (old.gpus is None) != (new.gpus is None):
        raise InputError(f"give --{'baseline' if old.gpus is None else 'candidate'}-gpus too")
    if new.gpu_hour_price and not old.gpu_hour_price:
        raise InputError("--candidate-gpu-hour-price needs --gpu-hour-price, for the baseline")
    if operating_cost and not (old.gpus and old.gpu_hour_price):
        raise InputError("--operating-cost needs --gpu-hour-price, --baseline-gpus and --candidate-gpus")
    if not old.gpus:
        return ["The GPU counts are taken to be equal. Dollars need --baseline-gpus and --candidate-gpus."]
    return [] if old.gpu_hour_price else ["Dollars need --gpu-hour-price."]


def _speeds(given: list[str], prices: "PriceList") -> dict[str, float]:
    speeds = {}
    for text in given:
        name, _, number = (part.strip() for part in text.lower().partition("="))
        if name not in prices.apis:
            raise InputError(unknown("API", name, prices.apis))
        try:
            speeds[name] = float(number)
        except ValueError:
            speeds[name] = 0
        if not 0 < speeds[name] < math.inf:
            raise InputError(f"--api-tps {text!r} must be a name and tokens a second, such as {name}=60")
    return speeds


def _show(result: "Costs", as_json: bool) -> None:
    from warpsmith.cli.screen import Screen

    def number(value: float | None, form: str) -> str:
        return "" if value is None else format(value, form)

    screen = Screen(as_json)
    rows = [
        [
            s.name,
            f"{s.tps:.1f}",
            number(s.gpus, "d"),
            f"{s.minutes:.1f}",
            number(s.gpu_hours, ".2f"),
            number(s.dollars, ".2f"),
        ]
        for s in (result.baseline, result.candidate)
    ]
    columns = ["", "tok/s", "GPUs", "minutes", "GPU-hours", "dollars"]
    screen.table(f"A million output tokens, from {result.source}", columns, rows)
    if result.tasks:
        rows = [
            [
                t.name,
                "at least " * bool(t.lower_bound and t.dollars) + number(t.dollars, ".4f"),
                number(t.seconds, ".1f"),
                f"{t.success_rate:.0%}",
            ]
            for t in result.tasks
        ]
        title = f"A successful task, by the price file of {result.prices_date}"
        screen.table(title, ["", "dollars", "seconds", "success rate"], rows)
    screen.say(f"\n{result.summary}", "bold")
    for note in result.notes:
        screen.say(note, "yellow")
    if as_json:
        common.emit(result.model_dump_json())
