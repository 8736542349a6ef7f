"""The figures of one run, and their intervals over repeated runs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pydantic
from scipy import stats

from warpsmith.serving.ab.results import Request, Run


class Kind(NamedTuple):
    label: str
    is_rate: bool


KINDS = {
    "decode_tps": Kind("decode tok/s, per user", True),
    "total_decode_tps": Kind("decode tok/s, all users", True),
    "p50_tps": Kind("P50 tok/s, per user", True),
    "p90_tps": Kind("P90 tok/s, per user", True),
    "cold_ttft_s": Kind("first token, cold, s", False),
    "warm_ttft_s": Kind("first token, warm, s", False),
    "task_s": Kind("whole task, P50, s", False),
    "task_p90_s": Kind("whole task, P90, s", False),
}


class Figure(pydantic.BaseModel):
    value: float
    interval: tuple[float, float] | None
    """95%. None with a single run."""


def of_run(run: Run) -> dict[str, float]:
    """Only those that the run has requests for."""
    good = [request for request in run.requests if not request.error]
    found: dict[str, float] = {}
    # The first token comes from the prefill, and the time up to it is the prefill's.
    if decoding := [each for each in good if not each.probe and each.output_tokens > 1 and each.decode_seconds > 0]:
        tokens = sum(each.output_tokens - 1 for each in decoding)
        gaps = [each.decode_seconds / (each.output_tokens - 1) for each in decoding]
        found["decode_tps"] = tokens / sum(each.decode_seconds for each in decoding)
        found["total_decode_tps"] = tokens / _seconds_decoding(decoding)
        found |= {f"p{share}_tps": 1 / float(np.percentile(gaps, share)) for share in (50, 90)}
    for name, warm in (("cold_ttft_s", False), ("warm_ttft_s", True)):
        if waits := [each.first_token for each in good if each.warm == warm]:
            found[name] = statistics.median(waits)
    tasks = defaultdict(list)
    for request in (each for each in run.requests if not each.probe):
        tasks[request.task].append(request)
    if spans := [_seconds_in_all(task) for task in tasks.values() if not any(each.error for each in task)]:
        found |= {"task_s": statistics.median(spans), "task_p90_s": float(np.percentile(spans, 90))}
    return {name: value for name, value in found.items() if value > 0}


def _seconds_in_all(requests: Sequence[Request]) -> float:
    return max(each.start + each.latency for each in requests) - min(each.start for each in requests)


def _seconds_decoding(requests: Sequence[Request]) -> float:
    """In which at least one of them was."""
    total, reached = 0.0, -math.inf
    for begin, end in sorted((each.start + each.first_token, each.start + each.latency) for each in requests):
        total, reached = total + max(0, end - max(begin, reached)), max(reached, end)
    return total


def samples(runs: Sequence[Run]) -> dict[str, list[float]]:
    each = [of_run(run) for run in runs]
    return {name: values for name in KINDS if (values := [found[name] for found in each if name in found])}


def mean(values: Sequence[float]) -> Figure:
    """Geometric, with Student's interval."""
    value = statistics.geometric_mean(values)
    if len(values) < 2:
        return Figure(value=value, interval=None)
    return _with_interval(value, stats.ttest_1samp(_logarithms(values), 0))


def ratio(over: Sequence[float], under: Sequence[float]) -> Figure:
    """With Welch's interval, which holds for runs that were not made in pairs too."""
    value = statistics.geometric_mean(over) / statistics.geometric_mean(under)
    if min(len(over), len(under)) < 2:
        return Figure(value=value, interval=None)
    return _with_interval(value, stats.ttest_ind(_logarithms(over), _logarithms(under), equal_var=False))


def _logarithms(values: Sequence[float]) -> np.ndarray:
    """Relative to the first, which keeps their spread. scipy warns of equal values unless they are zeros."""
    return np.log(np.divide(values, values[0]))


def _with_interval(value: float, test: Any) -> Figure:
    """`test` is a t-test on logarithms. Its interval is NaN if no run differs from another."""
    low, high = test.confidence_interval(0.95)
    factor = 1.0 if math.isnan(low) else math.exp((high - low) / 2)
    return Figure(value=value, interval=(value / factor, value * factor))
