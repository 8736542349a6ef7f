"""The main job: check the start, let a proposer edit it, then tune and verify the fastest candidate."""

from dataclasses import dataclass

from warpsmith.agent.budget import Budget
from warpsmith.agent.conversation import Conversation
from warpsmith.agent.models import EndpointError, Model
from warpsmith.agent.replay import Series, load_series, replay
from warpsmith.agent.workshop import Workshop
from warpsmith.errors import ToolFault
from warpsmith.kernels.target import Candidate


@dataclass(frozen=True)
class Ending:
    proposer: str
    """model, replay, or none when the kernel is only tuned."""
    reason: str
    status: int = 0
    """The exit status."""


def optimize(shop: Workshop, budget: Budget, model: Model | None, start: Candidate | None) -> Ending:
    """`start` replaces the target's own kernel in a new run."""
    run, target = shop.run, shop.evaluator.target
    series = None if model or start else load_series(target)
    if series and run.entries and not run.find(series.start):
        series = None
    proposer = "model" if model else "replay" if series else "none"
    if model:
        shop.observer.say(f"Proposer: {model.endpoint.model}, through the {model.api} API.")
    elif series:
        shop.observer.say(
            f"No --model, so this replays {len(series.steps)} shipped, model-written patches on the kernel's plain "
            "first version. Only the proposals are replayed: every gate and the tuner run live."
        )
    else:
        shop.observer.say("No --model, and no series of patches to replay for this kernel, so it is only tuned.")

    if run.entries:
        shop.observer.say(f"Resuming with {len(run.entries)} candidates.")
    else:
        run.add(start or (series.start if series else target.candidate()), None, "start", "The kernel to start from")
    try:
        return Ending(proposer, *_work(shop, budget, model, series))
    except ToolFault as error:
        return Ending(proposer, str(error), 3)
    except KeyboardInterrupt:
        return Ending(proposer, "interrupted", 130)
    finally:
        budget.spend()


def _work(shop: Workshop, budget: Budget, model: Model | None, series: Series | None) -> tuple[str, int]:
    run, reason = shop.run, "the kernel is tuned"
    for entry in list(run.entries.values()):
        shop.judge(entry, full=entry is run.start)
    if not run.best:
        return "the start does not pass the gates", 3 if run.start.outcome == "error" else 1
    shop.time_baselines()
    try:
        if model:
            reason = Conversation(model, shop, budget).run()
        elif series:
            reason = replay(series, shop, budget)
    except EndpointError as error:
        shop.settle(deadline=0)
        return str(error), 2 if error.users_fault else 3
    shop.settle(budget.deadline)
    return reason, 0
