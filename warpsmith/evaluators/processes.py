"""Calls functions in worker processes of this machine. Run as a module, it is such a worker.

Threads would share the interpreter's lock, and a crash or the system's memory killer would end the whole run.
"""

import contextlib
import gc
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

from warpsmith.device.jobs import python_module
from warpsmith.errors import CandidateError, InputError, ToolFault, describe

RETRIES = 2
Outcome = tuple[Any, Exception | None]


def guarded(function: Callable[..., Any], *arguments: Any) -> Outcome:
    """An error of ours goes back as it is. Another may not survive the journey."""
    try:
        return function(*arguments), None
    except (CandidateError, InputError, ToolFault) as error:
        return None, error
    except Exception as error:
        return None, ToolFault(traceback.format_exc() if os.environ.get("WARPSMITH_DEBUG") else describe(error))


def unwrapped(outcome: Outcome) -> Any:
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


class _Worker:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            python_module(__name__), stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}, start_new_session=True,
        )  # fmt: skip

    def call(self, *call: Any) -> Outcome | None:
        """None if it died."""
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            self.process.stdin.write(pickle.dumps(call))
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        return None

    def bury(self) -> str:
        with contextlib.suppress(OSError), self.process:
            self.process.kill()
        with self._log:
            self._log.seek(0)
            return f"status {self.process.wait()}. {self._log.read()[-1000:].decode(errors='replace')}".strip()


_idle: list[_Worker] = []
"""Shared by all pools, since a worker takes seconds to start. Each ends when this process does."""


class Pool:
    """Each calling thread gets a worker of its own."""

    def __init__(self) -> None:
        self._busy: set[_Worker] = set()
        self._closed = False

    def warm_up(self, count: int) -> None:
        while len(_idle) + len(self._busy) < count:
            _idle.append(_Worker())

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        problem, deaths = "its pool is closed", 0
        while deaths <= RETRIES and not self._closed:
            try:
                worker = _idle.pop()
            except IndexError:
                worker = _Worker()
            was_alive = worker.process.poll() is None
            self._busy.add(worker)
            outcome = worker.call(function, *arguments)
            self._busy.discard(worker)
            if outcome:
                _idle.append(worker)
                return unwrapped(outcome)
            problem, deaths = worker.bury(), deaths + was_alive
        raise ToolFault(f"the emulator's worker died {deaths} times, perhaps for want of memory: {problem}")

    def close(self) -> None:
        self._closed = True
        for worker in list(self._busy):
            worker.process.kill()


def _serve() -> None:
    def end_with(parent: int) -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=end_with, args=(os.getppid(),), daemon=True).start()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a contract may print
    import warpsmith.evaluators.gates  # noqa: F401  while the first kernel compiles

    gc.freeze()  # or each collection would walk all of torch
    with contextlib.suppress(EOFError):
        while call := pickle.load(sys.stdin.buffer):
            replies.write(pickle.dumps(guarded(*call)))
            replies.flush()


if __name__ == "__main__":
    _serve()
