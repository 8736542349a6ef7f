"""Limits on steps, time, tokens and dollars. What is spent is in the ledger, so a resumed run counts on."""

import time
from dataclasses import asdict
from typing import NamedTuple

from warpsmith.agent.options import Limits
from warpsmith.billing import Prices, Usage
from warpsmith.runs.store import Run


class Stop(NamedTuple):
    cause: str
    """budget, floor, or done when the proposer has nothing more."""
    reason: str


class Budget:
    def __init__(self, run: Run, limits: Limits, prices: Prices | None = None) -> None:
        self._run, self.limits, self.prices = run, limits, prices
        self._mark = time.monotonic()

    def total(self, what: str) -> float:
        return self._run.spent(what)

    @property
    def deadline(self) -> float:
        with self._run.mutex:
            return self._mark + 60 * self.limits.minutes - self.total("seconds")

    def spend(self, steps: int = 0, usage: Usage | None = None) -> None:
        """`usage` is that of one request to the model, whether or not a reply came of it."""
        requests, usage = int(usage is not None), usage or Usage()
        dollars = self.prices.dollars(usage) if self.prices else None
        tokens = sum(asdict(usage).values())
        with self._run.mutex:
            now = time.monotonic()
            spent = {"steps": steps, "requests": requests, "tokens": tokens, "dollars": dollars}
            self._run.record("spent", **spent, seconds=now - self._mark, usage=asdict(usage))
            self._mark = now

    def exhausted(self, steps_under_way: int = 0) -> str | None:
        """Checked between steps, so the last step may pass a limit. Only the time also ends a reply."""
        for what in ("steps", "tokens", "dollars"):
            if self.total(what) + steps_under_way * (what == "steps") >= (limit := self.limits.amounts()[what]):
                return f"the budget of {limit:g} {what} is spent"
        return f"the budget of {self.limits.minutes:g} minutes is spent" if time.monotonic() >= self.deadline else None
