"""Keeps the cases that run side by side within about 4 GB a worker, unless the machine has far more."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import psutil

from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case

_HEAVY_BYTES = 1 << 30  # moved by all the ranks together; their shadow memory and clocks take several times as much
_AMPLE_BYTES = 10 << 30  # for each core: more than any built-in case takes
_CONTAINER_LIMITS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def is_ample() -> bool:
    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # it has no such file, or no limit
            limits.append(int(path.read_text()))
    return bool(min(limits) >= _AMPLE_BYTES * len(os.sched_getaffinity(0)))


def slots_for(contract: Contract, case: Case) -> int:
    return 2 if case.ranks > 1 and case.ranks * contract.moved_bytes(case) > _HEAVY_BYTES else 1


class WorkerSlots:
    """One slot for each worker. A case that needs much memory takes two, which leaves a worker idle."""

    def __init__(self, workers: int) -> None:
        self._workers, self._free, self._queue = workers, threading.Semaphore(workers), threading.Lock()

    @contextlib.contextmanager
    def taken_for(self, contract: Contract, case: Case) -> Iterator[None]:
        count = 1 if is_ample() else min(self._workers, slots_for(contract, case))
        with self._queue:  # two cases that each held one slot would wait for ever
            for _ in range(count):
                self._free.acquire()
        try:
            yield
        finally:
            self._free.release(count)


shared_slots = functools.cache(WorkerSlots)
"""All the evaluators of a process have the same machine."""
