"""Keeps the cases that run side by side within about 4 GB a worker."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

from warpsmith.contracts.spec import Case, Contract

_HEAVY_BYTES = 1 << 30  # moved by all the ranks together; their shadow memory and clocks take several times as much


class Seats:
    """One for each worker. A heavy case takes two."""

    def __init__(self, workers: int) -> None:
        self._workers, self._free, self._queue = workers, threading.Semaphore(workers), threading.Lock()

    @contextlib.contextmanager
    def taken_for(self, contract: Contract, case: Case) -> Iterator[None]:
        heavy = case.ranks > 1 and case.ranks * contract.moved_bytes(case) > _HEAVY_BYTES
        count = min(self._workers, 1 + heavy)
        with self._queue:  # two cases that each held one seat would wait for ever
            for _ in range(count):
                self._free.acquire()
        try:
            yield
        finally:
            trim(case)
            self._free.release(count)


def trim(case: Case) -> None:
    """glibc keeps what a thread has freed for that thread, and the clocks of many ranks are gigabytes of it."""
    if case.ranks > 2:
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)
