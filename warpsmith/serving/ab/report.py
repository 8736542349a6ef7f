"""Sets two results side by side, and says where they are not like for like."""

import statistics
from collections.abc import Iterator, Sequence

import pydantic

from warpsmith.errors import InputError
from warpsmith.serving.ab import figures, quality
from warpsmith.serving.ab.figures import KINDS, Figure
from warpsmith.serving.ab.options import LoadOptions
from warpsmith.serving.ab.quality import Quality
from warpsmith.serving.ab.results import Facts, Load, Request, Result, reasons
from warpsmith.serving.ab.scrape import DraftCounts

_CONTEXT_SLACK = 0.02


class Summary(pydantic.BaseModel):
    """Of one side under one load."""

    load: Load
    runs: int
    requests: int
    failed: int
    failures: str
    input_tokens: float | None
    """The mean of a request, as the server counted."""
    figures: dict[str, Figure]
    acceptance_length: float | None
    acceptance_rates: list[float] | None
    synthetic_acceptance: bool
    pass_rate: float | None
    scored: int


class Pairing(pydantic.BaseModel):
    name: str
    headline: str = ""
    differences: dict[str, str]
    baseline: Summary
    candidate: Summary
    quality: Quality
    speedups: dict[str, Figure]
    """Above 1, the candidate is faster. There are none if its quality fails."""
    greedy_agreement: float | None
    """The share of prompts with the same reply."""


class Deployment(pydantic.BaseModel):
    name: str
    origin: str
    facts: Facts
    gpu_hours: float | None


class Report(pydantic.BaseModel):
    source: str = "measured"
    baseline: Deployment
    candidate: Deployment
    loads: list[Pairing]
    notes: list[str]

    def failures(self, allowed_share: float) -> str:
        """Empty if the quality holds, and no load on either side had more failed requests."""
        wrong = [pairing.headline for pairing in self.loads if pairing.quality.verdict == "fail"]
        return "\n".join(
            wrong
            + [
                f"{side.name}, {pairing.name}: {own.failed} of {own.requests} requests failed: {own.failures}"
                for pairing in self.loads
                for side, own in ((self.baseline, pairing.baseline), (self.candidate, pairing.candidate))
                if own.failed > allowed_share * own.requests
            ]
        )


def report(baseline: Result, candidate: Result) -> Report:
    a, b = (
        Deployment(name=each.name, origin=each.origin, facts=each.facts, gpu_hours=each.gpu_hours)
        for each in (baseline, candidate)
    )
    pairs = _pairs(baseline, candidate)
    loads = [_pairing(baseline, first, candidate, second) for first, second in pairs]
    return Report(baseline=a, candidate=b, loads=loads, notes=list(_notes((baseline, candidate), pairs)))


def _pairs(baseline: Result, candidate: Result) -> list[tuple[Load, Load]]:
    if same := [(a, b) for a in baseline.loads for b in candidate.loads if a.name == b.name]:
        return same
    if len(baseline.loads) != len(candidate.loads):
        names = (", ".join(load.name for load in each.loads) for each in (baseline, candidate))
        raise InputError("the results have no load in common: {} against {}".format(*names))
    return list(zip(baseline.loads, candidate.loads, strict=True))


def summary(result: Result, load: Load) -> Summary:
    runs, sent = result.finished(load), [request for run in result.runs_of(load) for request in run.requests]
    lengths = [request.input_tokens for request in sent if not request.error]
    scored = [request.passed for request in sent if request.passed is not None]
    counts = draft_counts(result, load)
    looks_synthetic = result.facts.acceptance is None and bool(counts and counts.looks_synthetic)
    synthetic = looks_synthetic or result.facts.acceptance == "synthetic"
    return Summary(
        load=load,
        runs=len(runs),
        requests=len(sent),
        failed=sum(bool(request.error) for request in sent),
        failures=reasons(sent),
        input_tokens=statistics.fmean(lengths) if lengths else None,
        figures={name: figures.mean(values) for name, values in figures.samples(runs).items()},
        acceptance_length=counts.length if counts else None,
        acceptance_rates=counts.rates if counts else None,
        synthetic_acceptance=synthetic,
        pass_rate=statistics.fmean(scored) if scored and not synthetic else None,
        scored=len(scored),
    )


def draft_counts(result: Result, load: Load) -> DraftCounts | None:
    if not (each := [run.counts for run in result.finished(load) if run.counts and run.counts.drafts]):
        return None
    accepted, verified = (zip(*(getattr(c, name) for c in each), strict=True) for name in ("accepted", "verified"))
    return DraftCounts(
        drafts=sum(c.drafts for c in each), accepted=list(map(sum, accepted)), verified=list(map(sum, verified))
    )


def _pairing(baseline: Result, first: Load, candidate: Result, second: Load) -> Pairing:
    a, b = summary(baseline, first), summary(candidate, second)
    old, new = figures.samples(baseline.finished(first)), figures.samples(candidate.finished(second))
    speedups = {
        name: figures.ratio(new[name], old[name]) if kind.is_rate else figures.ratio(old[name], new[name])
        for name, kind in KINDS.items()
        if name in old and name in new
    }
    comparable = first.temperature == second.temperature == 0 and first.content == second.content
    synthetic = a.synthetic_acceptance or b.synthetic_acceptance
    real = first.kind == "prompts" and comparable and not synthetic
    judged = quality.judge(baseline, first, candidate, second, synthetic)
    pairing = Pairing(
        name=first.name if first.name == second.name else f"{first.name} against {second.name}",
        differences=_differences(baseline.facts, a, candidate.facts, b),
        baseline=a,
        candidate=b,
        quality=judged,
        speedups={} if judged.verdict == "fail" else speedups,
        greedy_agreement=_agreement(_replies(baseline, first), _replies(candidate, second)) if real else None,
    )
    pairing.headline = _headline(pairing, baseline.name, candidate.name)
    return pairing


def _replies(result: Result, load: Load) -> dict[tuple[int, int], Request]:
    return {(run.repeat, each.task): each for run in result.finished(load) for each in run.requests if not each.probe}


def _agreement(old: dict[tuple[int, int], Request], new: dict[tuple[int, int], Request]) -> float | None:
    """A failed request agrees with nothing."""
    same = [
        not (old[key].error or new[key].error) and old[key].whole_text == new[key].whole_text
        for key in old.keys() & new
    ]
    return statistics.fmean(same) if same else None


def _differences(old: Facts, a: Summary, new: Facts, b: Summary) -> dict[str, str]:
    pairs: dict[str, tuple[object, object]] = {
        "GPU count": (old.gpus, new.gpus),
        "GPU": (old.gpu, new.gpu),
        "model": (old.model, new.model),
        "context limit": (old.context, new.context),
        "concurrency": (a.load.concurrency, b.load.concurrency),
        "drafts": (old.drafts, new.drafts),
        "output tokens": (a.load.output_tokens, b.load.output_tokens),
        "temperature": (a.load.temperature, b.load.temperature),
        "prompts": (f"{a.load.content} seed {a.load.seed}".strip(), f"{b.load.content} seed {b.load.seed}".strip()),
    }
    whole = a.input_tokens and b.input_tokens and not (a.failed or b.failed)
    if whole and abs(a.input_tokens / b.input_tokens - 1) > _CONTEXT_SLACK:  # type: ignore[operator]
        pairs["context"] = f"{a.input_tokens:.0f}", f"{b.input_tokens:.0f} tokens"
    return {what: f"{x} against {y}" for what, (x, y) in pairs.items() if None not in (x, y) and x != y}


def _headline(pairing: Pairing, baseline: str, candidate: str) -> str:
    a, b = pairing.baseline, pairing.candidate
    if pairing.quality.verdict == "fail":
        text = f"the QUALITY of {candidate} FAILS, so its speed means nothing: {pairing.quality.detail}."
    elif speedup := pairing.speedups.get("decode_tps"):
        low, high = speedup.interval or (0, 0)
        sure = f"95% interval {low:.2f} to {high:.2f}" + ", so within the noise" * (low <= 1 <= high)
        rates = " against ".join(f"{each.figures['decode_tps'].value:.1f}" for each in (b, a))
        text = f"{candidate} decodes {speedup.value:.2f}x as fast as {baseline} "
        text += f"({sure if speedup.interval else 'a single run, so no interval'}): {rates} tok/s per user, measured."
    else:
        text = "there is no decode rate for both sides."
    if a.synthetic_acceptance or b.synthetic_acceptance:
        text += " Acceptance is SYNTHETIC."
    if pairing.quality.verdict == "unchecked":
        text += f" Quality is NOT CHECKED: {pairing.quality.detail}."
    if pairing.differences:
        listed = "; ".join(f"{what} {how}" for what, how in pairing.differences.items())
        text += f" NOT LIKE FOR LIKE, {baseline} against {candidate}: {listed}."
    if a.failed or b.failed:
        text += (
            f" Requests FAILED: {a.failed} of {a.requests} on {baseline}, {b.failed} of {b.requests} on {candidate}."
        )
    return f"{pairing.name}: {text}"


def _notes(results: Sequence[Result], pairs: Sequence[tuple[Load, Load]]) -> Iterator[str]:
    for result in results:
        optional = ["plugin", *["acceptance"] * (not result.facts.drafts)]
        missing = [name for name, value in result.facts if value is None and name not in optional]
        if missing:
            yield f"Not recorded of {result.name}: {', '.join(missing)}. Give them with --fact."
        if "warpsmith" in (result.facts.settings.get("additional_config") or {}) and not result.facts.plugin:
            yield f"Whether our plugin was active on {result.name} is not known. The server's log says."
        sent = [request for run in result.runs for request in run.requests if not request.error]
        if neither := sum(request.warm is None for request in sent):
            yield (
                f"On {result.name}, {neither} requests count as neither warm nor cold: the server shows no hit for "
                "a repeated prompt, or one for a new prompt. A prompt shorter than a cache block never hits."
            )
        if result.format == 1 and any(request.warm for request in sent):
            yield f"The warm requests of {result.name} are repeated prompts. No cache hit was recorded."
        if alone := [load.name for load in result.loads if not any(load in pair for pair in pairs)]:
            yield f"Only {result.name} ran {', '.join(alone)}."
        for run in (run for run in result.runs if run.problem):
            yield f"{result.name}, {run.load}, run {run.repeat + 1} did not finish, and gives no times: {run.problem}"


def unmet_preset(result: Result, options: LoadOptions) -> list[str]:
    """Speculation is the server's setting, so a preset can only ask for it."""
    preset, drafts = options.defaults, result.facts.drafts
    if None in (preset.drafts, drafts):
        return []
    if drafts != preset.drafts:
        return [f"The {options.name} preset stands for {preset.drafts} drafts, and {result.name} has {drafts}."]
    lengths = [counts.length for load in result.loads if (counts := draft_counts(result, load))]
    wanted = preset.acceptance_length
    return [
        f"The {options.name} preset stands for an acceptance length of {wanted:g}, and {result.name} had {length:.2f}."
        for length in lengths
        if wanted and abs(length - wanted) > 0.1
    ]
