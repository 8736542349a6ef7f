"""A warm evaluator on a kernel that it has not seen.

Goals: quick 2 s if it is small and else 5 s, full 60 s, under 4 GB in all.

With targets as arguments: one full verdict of each, from an empty cache. Goals: 10 minutes and 8 GB.
"""

import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.targets.target import Target, find_target

REPEATS = 3
peak = peak_once = 0


def watch_memory() -> None:
    """Resident memory, summed over this process and all below it. `peak_once` counts a page that they share once."""
    global peak, peak_once
    while True:
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        try:
            resident = sum(process.memory_info().rss for process in processes)
            peak = max(peak, resident)
            if resident > peak_once:  # this one is slow to read
                peak_once = max(peak_once, sum(process.memory_full_info().pss for process in processes))
        except psutil.Error:
            continue
        time.sleep(0.1)


@contextmanager
def fresh_evaluator(target: Target) -> Iterator[Evaluator]:
    with (
        tempfile.TemporaryDirectory() as cache,
        Evaluator(target, Options(GPUS["gb300"], cache_folder=Path(cache), workers=2)) as evaluator,
    ):
        yield evaluator


def cold(name: str) -> None:
    global peak, peak_once
    target, start, peak, peak_once = find_target(name), time.perf_counter(), 0, 0
    with fresh_evaluator(target) as evaluator:
        verdict = evaluator.evaluate(target.candidate(), full=True)
    seconds = time.perf_counter() - start
    memory = f"peak memory {peak / 2**30:.1f} GB, or {peak_once / 2**30:.1f} GB with shared pages counted once"
    print(f"{name:16} {len(verdict.cases)} cases {seconds:5.0f} s, {memory}", flush=True)
    assert verdict.verdict == "pass", (verdict.seed, verdict.failure)


def warm() -> None:
    for target in map(find_target, (str(Path(__file__).parents[1] / "examples/add_rmsnorm"), "attn_res", "kda_decode")):
        shipped = target.candidate()
        with fresh_evaluator(target) as evaluator:
            evaluator.evaluate(shipped)
            for full in (False, True):
                times = []
                for repeat in range(REPEATS):
                    # A new first line changes every key of every cache, and every line number in the PTX.
                    edited = replace(shipped, kernel="#\n" * (1 + repeat + REPEATS * full) + shipped.kernel)
                    start = time.perf_counter()
                    verdict = evaluator.evaluate(edited, full=full)
                    times.append(time.perf_counter() - start)
                    assert verdict.verdict == "pass", verdict.failure
                median = sorted(times)[REPEATS // 2]
                print(f"{target.name:12} {verdict.tier:6} {median:5.1f} s, peak memory so far {peak / 2**30:.2f} GB")


if __name__ == "__main__":
    threading.Thread(target=watch_memory, daemon=True).start()
    for argument in sys.argv[1:]:
        cold(argument)
    if not sys.argv[1:]:
        warm()
