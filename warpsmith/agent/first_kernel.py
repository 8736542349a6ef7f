"""For a target that has no kernel: attempt after attempt, until a model's first one passes the full tier."""

import itertools
import threading

from warpsmith.agent.asking import Asker
from warpsmith.agent.attempt import Attempt
from warpsmith.agent.budget import Budget, Stop
from warpsmith.agent.campaign import Search
from warpsmith.agent.controller import FINALISTS, RunController
from warpsmith.agent.models import Model
from warpsmith.agent.working_copy import WorkingCopy
from warpsmith.runs.entries import Entry
from warpsmith.runs.store import Run
from warpsmith.targets.skeleton import is_skeleton

_ENDED, _IDLE_ATTEMPTS = "first_attempt_ended", 2


def needs_first_kernel(run: Run) -> bool:
    return not run.best and is_skeleton(run.candidate(run.start).kernel)


def furthest(run: Run) -> Entry:
    """Where work on the first kernel goes on."""
    return next(iter(run.passed()), run.listed()[-1])


def write_first_kernel(model: Model, controller: RunController, budget: Budget, search: Search) -> Stop | None:
    """Returns why it has stopped without one."""
    run, idle = controller.run, 0
    asker = Asker(
        model, controller, budget, search.outage_seconds, lambda: bool(budget.exhausted(0)), threading.Event()
    )
    for number in itertools.count(len(run.ledger.events(_ENDED))):
        name, head = f"first{number}", furthest(run)
        controller.observer.say(f"\n{name}: there is no kernel yet, so the model writes one.")
        working = WorkingCopy(controller, budget, model.endpoint.model, head, run.candidate(head), name)
        try:
            ended = Attempt(name, model, working, search.examples, search.attempt_steps).run(asker.ask)
        finally:
            asker.settle_all()
        working.keep_edits()
        for entry in run.passed()[:FINALISTS]:
            if not run.best:
                controller.judge(entry, full=True)
        if ended:
            run.record(_ENDED, id=name)
        if run.best:
            break
        if not ended:
            return Stop("budget", budget.exhausted(0) or "")
        if (idle := 0 if any(each.attempt == name for each in run.listed()) else idle + 1) >= _IDLE_ATTEMPTS:
            return Stop("done", f"the model wrote nothing new in {idle} attempts")
    return None
