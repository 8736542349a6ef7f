"""The main job: check the start, let a proposer edit it, then tune and verify the fastest candidate."""

from collections.abc import Callable
from dataclasses import dataclass

from warpsmith.agent.budget import Budget, Stop
from warpsmith.agent.campaign import Campaign, Search
from warpsmith.agent.controller import RunController
from warpsmith.agent.first_kernel import needs_first_kernel, write_first_kernel
from warpsmith.agent.models import EndpointError, Model
from warpsmith.agent.replay import Series, load_series, replay
from warpsmith.errors import GateFailure, ToolFault
from warpsmith.runs.store import Run
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.skeleton import is_skeleton


@dataclass(frozen=True)
class Ending:
    proposer: str
    """model, replay, or none when the kernel is only tuned."""
    cause: str
    """budget, floor, done, error or interrupt."""
    reason: str
    status: int = 0
    """The exit status."""


def optimize(
    controller: RunController,
    budget: Budget,
    model: Model | None,
    start: Candidate | None,
    search: Callable[[Run], Search] = lambda run: Search(),
) -> Ending:
    """`start` replaces the target's own kernel in a new run."""
    run, target = controller.run, controller.evaluator.target
    series = None if model or start else load_series(target)
    if series and run.entries and not run.find(series.start):
        series = None
    proposer = "model" if model else "replay" if series else "none"
    if model:
        controller.observer.say(f"Proposer: {model.endpoint.model}, through the {model.api} API.")
    elif series:
        where = "on the kernel's plain first version" if target.has_kernel else "that begin with no kernel"
        controller.observer.say(
            f"No --model, so this replays {len(series.steps)} shipped, model-written patches {where}. "
            "Only the proposals are replayed: every gate and the tuner run live."
        )
    else:
        controller.observer.say("No --model, and no series of patches to replay for this kernel, so it is only tuned.")

    if run.entries:
        controller.observer.say(f"Resuming with {len(run.entries)} candidates.")
    else:
        add_start(run, start or (series.start if series else target.candidate()))
    try:
        return Ending(proposer, *_work(controller, budget, model, series, search(run)))
    except ToolFault as error:
        return Ending(proposer, "error", str(error), 3)
    except GateFailure as error:
        return Ending(proposer, "error", str(error), 1)
    except KeyboardInterrupt:
        return Ending(proposer, "interrupt", "interrupted", 130)
    finally:
        budget.spend()


def add_start(run: Run, candidate: Candidate) -> None:
    run.add(candidate, None, "start", "No kernel yet" if is_skeleton(candidate.kernel) else "The kernel to start from")


def catch_up(controller: RunController) -> bool:
    """Gives the verdicts that a new or killed run lacks. Returns whether it has a kernel to go on from."""
    run = controller.run
    controller.renew_best()
    for entry in run.listed():
        if entry is run.start and is_skeleton(run.candidate(entry).kernel):
            continue
        controller.judge(entry, full=entry is run.start, renew=entry is run.start)
    if (
        run.promoted and not run.best and controller.evaluator.target.has_kernel
    ):  # today's gates refuse all that the run had, but its target may be mended
        controller.submit(
            controller.evaluator.target.candidate(), run.start, "start", "The target's kernel of today", full=True
        )
    if controller.run.best:
        controller.retime_leaders()
        controller.time_baselines()
    return controller.run.best is not None


def _work(
    controller: RunController, budget: Budget, model: Model | None, series: Series | None, search: Search
) -> tuple[str, str, int]:
    if not catch_up(controller) and not ((model or series) and needs_first_kernel(controller.run)):
        return "error", "the start does not pass the gates", 3 if controller.run.start.outcome == "error" else 1
    stop = Stop("done", "the kernel is tuned")
    try:
        if model and not controller.run.best and (ended := write_first_kernel(model, controller, budget, search)):
            return ended.cause, f"no kernel passes the full tier yet: {ended.reason}", 1
        if model:
            stop = Campaign(model, controller, budget, search).run()
        elif series:
            stop = replay(series, controller, budget)
    except EndpointError as error:
        if controller.run.best:
            controller.settle(deadline=0)
        return "error", str(error), 2 if error.users_fault else 3
    controller.settle(budget.deadline)
    return *stop, 0
