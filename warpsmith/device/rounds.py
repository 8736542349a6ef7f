"""Timing several contenders fairly, and saying how sure a median is."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

ROUNDS = 21
Replay = TypeVar("Replay")


def interleaved(time_us: Callable[[Replay], float], replays: Mapping[str, Replay]) -> dict[str, list[float]]:
    """Each round times every contender, starting from a different one, so drift favours none."""
    names = list(replays)
    samples: dict[str, list[float]] = {name: [] for name in names}
    for round_number in range(ROUNDS + 1):
        for index in range(len(names)):
            name = names[(index + round_number) % len(names)]
            samples[name].append(time_us(replays[name]))
    return {name: times[1:] for name, times in samples.items()}  # the first round warms the clocks


def median_interval(samples: Sequence[float]) -> tuple[float, tuple[float, float]]:
    """The median, and its 95% confidence interval from order statistics, which assume no distribution."""
    ordered, count = sorted(samples), len(samples)
    outside = 0
    while sum(math.comb(count, k) for k in range(outside + 2)) / 2**count <= 0.025:
        outside += 1
    return statistics.median(ordered), (ordered[outside], ordered[-1 - outside])
