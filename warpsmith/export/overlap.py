"""Verifies a target while the one before it ends, since the last cases of each stage would leave workers idle."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from warpsmith.export.verification import Verifier

Done = TypeVar("Done")


def overlapped(verifier: Verifier, jobs: Sequence[Callable[[Verifier], Done]]) -> list[Done]:
    """The screen shows the first unfinished job, and the first to fail in their order stops them all."""
    shown, statuses = 0, dict[int, str]()

    def status(number: int, text: str) -> None:
        statuses[number] = f"[{number + 1}/{len(jobs)}] {text}"
        if number == shown:
            verifier.status(statuses[number])

    def progress(number: int, *counts: Any) -> None:
        if number == shown:
            verifier.progress(*counts)

    results = list[Done]()
    with ThreadPoolExecutor(1 if verifier.options.measure else 2) as pool:  # a measurement gets a quiet machine
        own = [replace(verifier, status=partial(status, i), progress=partial(progress, i)) for i in range(len(jobs))]
        futures = [pool.submit(job, each) for job, each in zip(jobs, own, strict=True)]
        try:
            for shown, future in enumerate(futures):
                if shown in statuses:
                    verifier.status(statuses[shown])
                results.append(future.result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            verifier.stop()
    return results
