"""Shows on standard error how far a long launch has come."""

import math
import sys
import time

from warpsmith.emulator.launches import QueuedLaunch

_QUIET_S, _TERMINAL_PERIOD_S, _LOG_PERIOD_S = 2, 0.25, 15


class ProgressLine:
    """A terminal gets one line that is rewritten, and a log a new one now and then."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._due, self._shown = self._start + _QUIET_S, False

    def __call__(self, running: QueuedLaunch, done: float) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._shown, blocks = sys.stderr.isatty(), math.prod(running.launch.grid)
        self._due = now + (_TERMINAL_PERIOD_S if self._shown else _LOG_PERIOD_S)
        name = running.launch.kernel.removeprefix("kernel_cutlass_")[:32]
        text = f"warpsmith: {name}: {done:.0%} of {blocks} blocks after {now - self._start:.0f} s"
        print(f"\r{text}\x1b[K" if self._shown else f"{text}\n", end="", file=sys.stderr, flush=True)

    def __enter__(self) -> "ProgressLine":
        return self

    def __exit__(self, *_: object) -> None:
        print("\r\x1b[K" * self._shown, end="", file=sys.stderr, flush=True)
