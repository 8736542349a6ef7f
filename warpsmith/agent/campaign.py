"""The live proposer: lineages run side by side, attempt after attempt, to the budget or the floor."""

import math
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

from warpsmith.agent import archive
from warpsmith.agent.asking import Asker
from warpsmith.agent.attempt import Attempt
from warpsmith.agent.briefing import Example
from warpsmith.agent.budget import Budget, Stop
from warpsmith.agent.controller import RunController
from warpsmith.agent.lineages import Lineage, Lineages
from warpsmith.agent.models import EndpointError, Model
from warpsmith.agent.options import SearchOptions
from warpsmith.agent.working_copy import WorkingCopy
from warpsmith.evaluators.verdict import MIN_ESTIMATED_GAIN
from warpsmith.runs.entries import Entry

_IDLE_ATTEMPTS = 2  # in a row, for each lineage that runs


@dataclass(frozen=True)
class Search:
    """SearchOptions, with nothing left open."""

    lineages: int = 1
    attempt_steps: int = SearchOptions.attempt_steps
    near_floor: float = SearchOptions.near_floor
    outage_seconds: float = 60
    examples: Sequence[Example] = ()


class Campaign:
    def __init__(self, model: Model, controller: RunController, budget: Budget, search: Search) -> None:
        self._model, self._controller, self._run, self._budget, self._search = (
            model,
            controller,
            controller.run,
            budget,
            search,
        )
        self._lineages, self._taken = Lineages(controller.run), set[str]()
        self._stop: Stop | None = None
        self._halt = threading.Event()
        self._idle = 0
        self._asker = Asker(model, controller, budget, search.outage_seconds, self._stopping, self._halt)

    def run(self) -> Stop:
        """Raises the first error of any lineage, once the others have ended their step. Ctrl-C does not wait."""
        ended: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

        def work() -> None:
            try:
                while lineage := self._take():
                    self._attempt(lineage)
                ended.put(None)
            except BaseException as error:
                self._halt.set()
                ended.put(error)

        try:
            for _ in range(self._search.lineages):
                threading.Thread(target=work, daemon=True).start()
            errors = [ended.get() for _ in range(self._search.lineages)]
        finally:
            self._halt.set()
            self._asker.settle_all()
        if error := next(filter(None, errors), None):
            raise error
        assert self._stop
        return self._stop

    def _stopping(self) -> bool:
        """The caller holds the mutex."""
        best, near = self._run.require_best().verdicts["full"], self._search.near_floor
        if not self._stop:
            if best.us <= near * best.floor_us:
                self._stop = Stop(
                    "floor", f"the best kernel is near the floor, at {best.us / best.floor_us:.2f}x of it"
                )
            elif reason := self._budget.exhausted(self._asker.under_way):
                self._stop = Stop("budget", reason)
            elif self._idle >= _IDLE_ATTEMPTS * self._search.lineages:
                self._stop = Stop(
                    "done", f"the model has no idea left: {self._idle} attempts in a row tried nothing new"
                )
        return bool(self._stop) or self._halt.is_set()

    def _take(self) -> Lineage | None:
        with self._run.mutex:
            free = [each for each in self._lineages.living() if each.id not in self._taken]
            # A killed attempt may still have tool calls that are paid for, so it is taken even with no budget left.
            unfinished = [each for each in free if each.open and not self._halt.is_set()]
            if not unfinished and self._stopping():
                return None
            lineage = min(unfinished or free, key=lambda each: len(each.attempts), default=None)
            lineage = lineage or self._lineages.found()
            self._taken.add(lineage.id)
            return lineage

    def _attempt(self, lineage: Lineage) -> None:
        with self._run.mutex:
            name = self._lineages.begin_attempt(lineage)
        controller, head, search = self._controller, lineage.head, self._search
        controller.observer.say(
            f"\n{name}: lineage {lineage.id} goes on from {head.id}, for {lineage.shape or 'all shapes'}."
        )
        controller.judge(head, full=not lineage.shape)
        working = WorkingCopy(
            controller, self._budget, self._model.endpoint.model, head, self._run.candidate(head), name, lineage.shape
        )
        try:
            ended = head.outcome != "pass" or Attempt(
                name, self._model, working, search.examples, search.attempt_steps
            ).run(self._asker.ask)
        except EndpointError:
            working.keep_edits()
            raise
        working.keep_edits()
        if ended:
            self._conclude(lineage, [entry for entry in self._run.listed() if entry.attempt == name])

    def _conclude(self, lineage: Lineage, made: list[Entry]) -> None:
        controller, head = self._controller, lineage.head
        passed = [entry for entry in made if entry.outcome == "pass"]
        passed += self._tune_new_structures(lineage, passed)
        hopeful, best = archive.by_quick_tier(passed), self._run.require_best()
        assert best.quick_us
        if hopeful and (not lineage.shape or (hopeful.quick_us or math.inf) <= best.quick_us * MIN_ESTIMATED_GAIN):
            controller.judge(hopeful, full=True)
        winner = archive.leader((entry, lineage.score(entry)) for entry in (head, *passed)) or head
        gained = lineage.score(winner) * MIN_ESTIMATED_GAIN < lineage.score(head)
        with self._run.mutex:
            self._lineages.end_attempt(lineage, winner, gained, idle=not made)
            self._idle = 0 if made else self._idle + (head.outcome == "pass")
            self._taken.discard(lineage.id)
        if lineage.dropped:
            controller.observer.say(f"Lineage {lineage.id} has stalled at {winner.id}, and is dropped.")

    def _tune_new_structures(self, lineage: Lineage, passed: list[Entry]) -> list[Entry]:
        """Its parent's parameters say nothing of another approach or another space, so it is judged only when tuned."""
        controller, run, head = self._controller, self._run, lineage.head
        structures: dict[tuple[str, str], list[Entry]] = {}
        for entry in passed:
            structures.setdefault((entry.approach, run.candidate(entry).space), []).append(entry)
        structures.pop((head.approach, run.candidate(head).space), None)
        tuned = []
        for entry in filter(None, map(archive.by_quick_tier, structures.values())):
            if controller.trials and not entry.tuned and time.monotonic() < self._budget.deadline:
                tuned.append(
                    controller.tune(entry, controller.trials, self._budget.deadline, quick=bool(lineage.shape))[0]
                )
        return tuned
