"""Keeps the cases that run side by side within about 4 GB a worker."""

import contextlib
import threading
from collections.abc import Iterator

from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case

_HEAVY_BYTES = 1 << 30  # moved by all the ranks together; their shadow memory and clocks take several times as much


def slots_for(contract: Contract, case: Case) -> int:
    return 2 if case.ranks > 1 and case.ranks * contract.moved_bytes(case) > _HEAVY_BYTES else 1


class WorkerSlots:
    """One slot for each worker. A case that needs much memory takes two, which leaves a worker idle."""

    def __init__(self, workers: int) -> None:
        self._workers, self._free, self._queue = workers, threading.Semaphore(workers), threading.Lock()

    @contextlib.contextmanager
    def taken_for(self, contract: Contract, case: Case) -> Iterator[None]:
        count = min(self._workers, slots_for(contract, case))
        with self._queue:  # two cases that each held one slot would wait for ever
            for _ in range(count):
                self._free.acquire()
        try:
            yield
        finally:
            self._free.release(count)
