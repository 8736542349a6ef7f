"""A serving comparison as the cases of a regression check."""

import math
from collections.abc import Iterator

from warpsmith.errors import InputError
from warpsmith.regress.compare import Comparison, Row, speed_status
from warpsmith.serving.ab.figures import KINDS
from warpsmith.serving.ab.report import Pairing, report
from warpsmith.serving.ab.results import Result

_GATED = {
    "decode_tps": "a token, per user",
    "total_decode_tps": "a token, all users",
    "p90_tps": "a token, P90",
    "cold_ttft_s": "first token, cold",
    "warm_ttft_s": "first token, warm",
    "task_s": "whole task",
}
_MAY_DIFFER = ("drafts", "model", "context limit")
"""A change of these is what is being judged."""


def compare(old: Result, new: Result, tolerance: float) -> Comparison:
    found = report(old, new)
    result = Comparison(
        old=old.name,
        new=new.name,
        source="measured",
        hardware=new.facts.gpu or "unrecorded hardware",
        seed=None,
        tolerance=tolerance,
        notes=[pairing.headline for pairing in found.loads],
    )
    for pairing in found.loads:
        unlike = [f"{what} ({how})" for what, how in pairing.differences.items() if what not in _MAY_DIFFER]
        if pairing.baseline.synthetic_acceptance != pairing.candidate.synthetic_acceptance:
            unlike.append("whether acceptance is synthetic")
        if unlike:
            raise InputError(f"{pairing.name} cannot be gated, since the sides differ in {', '.join(unlike)}")
        if not pairing.baseline.runs:
            raise InputError(f"{old.name} has no finished run of {pairing.name} to compare with")
        result.cases += _rows(pairing, tolerance)
    kept = [pairing.baseline.load for pairing in found.loads]
    for load in (load for load in old.loads if load not in kept):
        result.cases.append(Row(target=load.name, case="all", status="dropped", detail=f"{new.name} did not run it"))
    return result


def _rows(pairing: Pairing, tolerance: float) -> Iterator[Row]:
    a, b, load = pairing.baseline, pairing.candidate, pairing.name
    if b.failed * a.requests > a.failed * b.requests:
        detail = f"{b.failed} of {b.requests} failed, against {a.failed} of {a.requests}: {b.failures}"
        yield Row(target=load, case="requests", status="failed", detail=detail)
    if pairing.quality.verdict == "fail":
        yield Row(target=load, case="quality", status="failed", detail=pairing.quality.detail)
        return
    for name, case in _GATED.items():
        if speedup := pairing.speedups.get(name):
            old_us, new_us = (1e6 * each.figures[name].value ** (-1 if KINDS[name].is_rate else 1) for each in (a, b))
            status = speed_status(speedup.interval or (speedup.value, speedup.value), tolerance)
            yield Row(target=load, case=case, status=status, old_us=old_us, new_us=new_us)
        elif name in a.figures:
            yield Row(target=load, case=case, status="dropped", detail="the new side has no such figure")
    if pairing.quality.verdict == "pass":
        yield Row(target=load, case="quality", status="passed")
    if a.pass_rate is not None and b.pass_rate is None:
        yield Row(target=load, case="pass rate", status="dropped", detail="the new side was not scored")
    elif a.pass_rate is not None and b.pass_rate is not None:
        # Repeats of a prompt are not independent, so the sample is the prompts.
        noise = 1.96 * math.sqrt(sum(rate * (1 - rate) for rate in (a.pass_rate, b.pass_rate)) / a.load.tasks)
        fell = a.pass_rate - b.pass_rate > max(tolerance, noise)
        detail = f"{a.pass_rate:.1%} to {b.pass_rate:.1%}; the noise is {noise:.1%}"
        yield Row(target=load, case="pass rate", status="failed" if fell else "same", detail=detail)
