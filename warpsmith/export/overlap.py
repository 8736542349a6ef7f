"""Verifies a target while the one before it ends, since the last cases of each stage would leave workers idle."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from warpsmith.export.verification import Verifier

Done = TypeVar("Done")


def overlapped(verifier: Verifier, jobs: Sequence[Callable[[Verifier], Done]]) -> list[Done]:
    """The screen shows the first unfinished job, and the first to fail in their order stops them all."""
    shown, statuses, screen = 0, dict[int, str](), threading.Lock()

    def status(number: int, text: str) -> None:
        with screen:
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
            for future in futures:
                results.append(future.result())
                with screen:
                    if (shown := shown + 1) in statuses:
                        verifier.status(statuses[shown])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            verifier.stop()
    return results
