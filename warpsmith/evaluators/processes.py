"""Calls functions in worker processes of this machine, which loky runs.

Threads would share the interpreter's lock, and a crash or the system's memory killer would end the whole run.
The standard library's pool would run the user's script again in each worker.
"""

import contextlib
import functools
import gc
import multiprocessing.resource_tracker
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import loky
import loky.backend.resource_tracker

from warpsmith.errors import CandidateError, InputError, ToolFault, describe
from warpsmith.evaluators import heap

RETRIES = 2
Outcome = tuple[Any, Exception | None]
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}  # or a random.py in the user's folder would replace Python's
_WORKER_ENVIRONMENT = _SAFE_PATH | {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # loky would restart a worker that has grown by 300 MB
    **heap.ENVIRONMENT,
}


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
    """An executor of one process, since a death fails every job of its executor."""

    def __init__(self) -> None:
        _start_resource_trackers()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        log = Connection(os.dup(self._log.fileno()))  # the form in which a descriptor can go to a new process
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_prepare_worker, initargs=(os.getpid(), log), env=_WORKER_ENVIRONMENT
        )
        with _ctrl_c_blocked():
            self.started = self._executor.submit(os.getpid)  # the first job starts the process
        # Both are private to loky. With our copy of the writing end open, it would wait for ever on half a reply.
        [self.process] = self._executor._processes.values()
        self._executor._result_queue._writer.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Outcome | None:
        """None if it died."""
        try:
            return self._executor.submit(guarded, _run_job, cloudpickle.dumps((function, arguments))).result()
        except loky.BrokenProcessPool:
            return None
        except SystemExit as error:  # of a contract, which loky raises again here
            return None, ToolFault(f"the emulator's worker was told to exit, with {error.code!r}")

    def bury(self) -> str:
        """Its exit status and last output."""
        self._executor.shutdown(kill_workers=True)
        with self._log:
            self._log.seek(0)
            return f"status {self.process.exitcode}. {self._log.read()[-1000:].decode(errors='replace')}".strip()


_idle: list[_Worker] = []
"""Shared by all pools, since a worker takes seconds to start. Each ends when this process does."""
_busy: dict[_Worker, "Pool"] = {}


class Pool:
    """Each calling thread gets a worker of its own."""

    def __init__(self) -> None:
        self._closed = False

    def warm_up(self, count: int) -> None:
        while len(_idle) + len(_busy) < count and not self._closed:
            _idle.append(_Worker())

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        problem, deaths = "its pool is closed", 0
        while deaths <= RETRIES and not self._closed:
            try:
                worker = _idle.pop()
            except IndexError:
                worker = _Worker()
            was_alive = worker.process.is_alive()
            _busy[worker] = self
            outcome = worker.call(function, *arguments)
            del _busy[worker]
            if outcome:
                _idle.append(worker)
                return unwrapped(outcome)
            problem, deaths = worker.bury(), deaths + was_alive
        raise ToolFault(f"the emulator's worker died {deaths} times, perhaps for want of memory: {problem}")

    def close(self) -> None:
        """Ends the workers that the exit would wait for: those at work, and those that are still starting."""
        self._closed = True
        own = [worker for worker, pool in _busy.copy().items() if pool is self]
        for worker in [*own, *(each for each in _idle if not each.started.done())]:
            worker.process.terminate()


@functools.cache
def _start_resource_trackers() -> None:
    """Two processes that remove loky's semaphores if we are killed. Starting one unblocks Ctrl-C, so they go first."""
    wanted = _SAFE_PATH | {"PYTHONWARNINGS": "ignore"}  # they take no environment but ours
    before = {name: os.environ.get(name, "") for name in wanted}  # to Python, an empty one is not set
    os.environ.update(wanted)
    try:
        multiprocessing.resource_tracker.ensure_running()
        loky.backend.resource_tracker.ensure_running()
    finally:
        os.environ.update(before)


@contextlib.contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A process that starts meanwhile keeps the mask, so the terminal's Ctrl-C never gives a traceback there."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _prepare_worker(parent: int, log: Connection) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    os.dup2(log.fileno(), 1)  # a contract may print
    os.dup2(log.fileno(), 2)
    gc.disable()
    import warpsmith.evaluators.gates  # noqa: F401  while the first kernel compiles

    gc.freeze()  # or each collection would walk all of torch
    gc.enable()


def _run_job(job: bytes) -> Any:
    """Unpickling runs a contract's code. An error there must be the job's, and not a death of the worker."""
    with heap.kept_for_next_job():
        function, arguments = cloudpickle.loads(job)
        return function(*arguments)
