"""The one place where a model is asked, and so the one retry policy. Every request is paid for from the budget."""

import threading
import time
from collections.abc import Callable

from warpsmith.agent.budget import Budget
from warpsmith.agent.controller import RunController
from warpsmith.agent.models import EndpointError, Item, Meter, Model, Reply
from warpsmith.agent.tools import schemas

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 120.0


class Asker:
    """Several threads may use one. It calls `stopping` with the run's mutex held."""

    def __init__(
        self,
        model: Model,
        controller: RunController,
        budget: Budget,
        outage_seconds: float,
        stopping: Callable[[], bool],
        halt: threading.Event,
    ) -> None:
        self._model, self._mutex, self._observer, self._budget = (
            model,
            controller.run.mutex,
            controller.observer,
            budget,
        )
        self._outage_seconds, self._stopping, self._halt = outage_seconds, stopping, halt
        self._meters: set[Meter] = set()
        self._reached = False

    @property
    def under_way(self) -> int:
        return len(self._meters)

    def ask(self, attempt: str, items: list[Item]) -> Reply | None:
        """None if the run stops first. It sits out an outage, unless nothing has ever answered at that address."""
        give_up, pause = None, _FIRST_PAUSE
        while True:
            with self._mutex:
                if self._stopping():
                    return None
                self._meters.add(meter := Meter())
            try:
                if reply := self._once(attempt, items, meter):
                    return reply
            except EndpointError as error:
                self._reached |= not error.unreachable
                give_up = give_up or time.monotonic() + self._outage_seconds
                wait = min(error.retry_after if error.retry_after > 0 else pause, give_up - time.monotonic())
                too_late = wait <= 0 or time.monotonic() + wait >= self._budget.deadline
                if error.users_fault or not self._reached or too_late:
                    raise
                self._observer.say(f"Trying again in {wait:.0f} s: {error}")
                self._halt.wait(wait)
                pause = min(2 * pause, _LONGEST_PAUSE)

    def settle_all(self) -> None:
        """Ctrl-C does not wait for the replies, but what they have cost so far counts."""
        for meter in list(self._meters):
            self._settle(meter, 0)

    def _once(self, attempt: str, items: list[Item], meter: Meter) -> Reply | None:
        reply, deadline, shown = None, self._budget.deadline, None

        def going_on() -> bool:
            nonlocal shown
            if shown != (thousands := meter.usage.output // 1000):
                so_far = f", about {thousands},000 tokens so far" * bool(shown := thousands)
                self._observer.status(f"{attempt}: asking {self._model.endpoint.model}{so_far}")
            return meter in self._meters and time.monotonic() < deadline

        try:
            if going_on() and (reply := self._model.reply(items, schemas(), meter, going_on)):
                self._reached = True
            elif meter in self._meters:
                self._observer.say("The run's time ended before the model's reply did.")
            return reply
        finally:
            self._settle(meter, int(reply is not None))

    def _settle(self, meter: Meter, steps: int) -> None:
        with self._mutex:
            if meter in self._meters:
                self._meters.remove(meter)
                self._budget.spend(steps, meter.usage)
