"""Turns decode rates into time and money, and sets self-hosting beside the APIs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import pydantic

from warpsmith.billing import PriceList, Usage


@dataclass(frozen=True)
class Rig:
    """One deployment. Rates are decode tokens a second."""

    name: str
    tps: float
    user_tps: float
    gpus: int | None
    gpu_hour_price: float | None = None
    pass_rate: float | None = None


@dataclass(frozen=True)
class Operation:
    prefill_share: float = 0
    """Of the baseline's busy time. Faster decoding does not shorten it."""
    utilisation: float = 1
    retries: float = 0
    """Further attempts for each that is kept."""
    hourly_cost: float = 0
    prefill_tps: float | None = None
    success_rate: float | None = None


class PerMillion(pydantic.BaseModel):
    """Of output tokens that are kept."""

    name: str
    tps: float
    gpus: int | None
    minutes: float
    gpu_hours: float | None
    dollars: float | None


class PerTask(pydantic.BaseModel):
    """Of a task that succeeds, its failed attempts included."""

    name: str
    dollars: float | None
    seconds: float | None
    success_rate: float
    lower_bound: bool = False


class Costs(pydantic.BaseModel):
    speedup: float
    decode_speedup: float
    cost_saving: float
    """A fraction of the baseline's cost. Negative when the candidate is dearer."""
    summary: str
    baseline: PerMillion
    candidate: PerMillion
    source: str = ""
    tasks: list[PerTask] = []
    prices_date: str | None = None
    notes: list[str] = []


def costs(baseline: Rig, candidate: Rig, operation: Operation) -> Costs:
    """Both sides or neither must have a GPU count, and so with a price. Without them they count as equal."""
    prefill = _prefill_seconds(baseline, operation)

    def per_million(rig: Rig) -> PerMillion:
        hours, hourly = 1e6 * (1 / rig.tps + prefill) * (1 + operation.retries) / 3600, _hourly(rig, operation)
        return PerMillion(
            name=rig.name,
            tps=rig.tps,
            gpus=rig.gpus,
            minutes=60 * hours,
            gpu_hours=rig.gpus and rig.gpus * hours / operation.utilisation,
            dollars=None if hourly is None else hourly * hours,
        )

    old, new = per_million(baseline), per_million(candidate)
    a, b = (_hourly(rig, operation) or (rig.gpus or 1) * (rig.gpu_hour_price or 1) for rig in (baseline, candidate))
    speedup, saving = old.minutes / new.minutes, 1 - b * new.minutes / (a * old.minutes)
    return Costs(
        speedup=speedup,
        decode_speedup=candidate.tps / baseline.tps,
        cost_saving=saving,
        baseline=old,
        candidate=new,
        summary=_summary(old, new, speedup, saving),
    )


def _prefill_seconds(baseline: Rig, operation: Operation) -> float:
    """For each output token."""
    return operation.prefill_share / (1 - operation.prefill_share) / baseline.tps


def _hourly(rig: Rig, operation: Operation) -> float | None:
    """What a busy hour costs, its share of the idle ones included."""
    if rig.gpus is None or rig.gpu_hour_price is None:
        return None
    return (rig.gpus * rig.gpu_hour_price + operation.hourly_cost) / operation.utilisation


def _summary(old: PerMillion, new: PerMillion, speedup: float, saving: float) -> str:
    pace = "as fast" if f"{speedup:.2f}" == "1.00" else "faster" if speedup > 1 else "slower"
    price = "no cheaper" if abs(saving) < 0.005 else "cheaper" if saving > 0 else "dearer"
    money = "the same cost" if price == "no cheaper" else f"{abs(saving):.0%} {'less' if saving > 0 else 'more'}"
    counts = f", on {new.gpus} GPUs against {old.gpus}" * (old.gpus != new.gpus)
    return (
        f"{new.name} is {pace} and {price}: {speedup:.2f}x, {money} for each token{counts}. "
        f"A million tokens take {old.minutes:.1f} minutes on {old.name}, against {new.minutes:.1f}."
    )


def per_task(
    rigs: tuple[Rig, Rig], operation: Operation, mix: Usage, prices: PriceList, api_tps: Mapping[str, float]
) -> Iterator[PerTask]:
    """An API runs the same weights, so it is taken to succeed as often as the baseline."""

    def successes(rig: Rig) -> float:
        return operation.success_rate or (1 if rig.pass_rate is None else rig.pass_rate)

    def task(name: str, dollars: float | None, seconds: float | None, success: float, low: bool = False) -> PerTask:
        attempts = (1 + operation.retries) / success if success else None
        dollars, seconds = (None if None in (each, attempts) else each * attempts for each in (dollars, seconds))  # type: ignore[operator]
        return PerTask(name=name, dollars=dollars, seconds=seconds, success_rate=success, lower_bound=low)

    uncached = mix.input + mix.cache_write + mix.cache_write_1h
    by_share = mix.output * _prefill_seconds(rigs[0], operation)
    prefill = uncached / operation.prefill_tps if operation.prefill_tps else by_share
    for rig in rigs:
        hourly, busy = _hourly(rig, operation), prefill + mix.output / rig.tps
        dollars = None if hourly is None else hourly * busy / 3600
        yield task(
            rig.name, dollars, prefill + mix.output / rig.user_tps, successes(rig), bool(uncached and not prefill)
        )
    for name, api in prices.apis.items():
        rate = api_tps.get(name, api.tokens_per_second)
        seconds = api.first_token_seconds + mix.output / rate if rate else None
        yield task(name, api.dollars(mix), seconds, successes(rigs[0]), bool(api.unpriced(mix)))
