"""A worker keeps the memory that a case has freed. To fault it in again would take a fifth of the next one's time."""

import contextlib
import ctypes
import threading
from collections.abc import Iterator

import psutil

from warpsmith.evaluators.memory import is_ample

ENVIRONMENT = {
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={1 << 40}:glibc.malloc.hugetlb=1"
}
"""glibc then takes everything from its heap, on huge pages, and shrinks that only when it is told to."""
_IDLE_S = 10  # longer than most compiles
_timers: list[threading.Timer] = []


def trim(*, wholly: bool = False) -> None:
    """Gives freed memory back to the system, if this process holds more than its share."""
    if wholly or psutil.Process().memory_info().rss > (8 if is_ample() else 4) << 30:
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def trimmed() -> Iterator[None]:
    """As a decorator, it trims once the function's own variables are gone."""
    try:
        yield
    finally:
        trim()


@contextlib.contextmanager
def kept_for_next_job() -> Iterator[None]:
    """If none follows soon, all goes back."""
    while _timers:
        _timers.pop().cancel()
    try:
        yield
    finally:
        _timers.append(timer := threading.Timer(_IDLE_S, trim, kwargs={"wholly": True}))
        timer.daemon = True
        timer.start()
