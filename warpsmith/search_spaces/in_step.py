"""A whole decode step as the tuner's objective.

Timed alone, a kernel follows itself, with warm code and no time to prefetch. In a step another tile is often best.
"""

from warpsmith.buckets import bucket_of
from warpsmith.errors import GateFailure, InputError
from warpsmith.evaluators.step.plan import Call, Setting
from warpsmith.evaluators.step.timer import StepTimer
from warpsmith.evaluators.timing.tape import Untimeable
from warpsmith.files import digest
from warpsmith.search_spaces.tuner import Objective
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.target import find_target


def step_objective(timer: StepTimer, setting: Setting, name: str) -> Objective:
    """For the bucket in which the step calls that target most. The other kernels are the built-in ones."""
    plan = timer.plan(setting, {})
    if not any(isinstance(item, Call) and item.target == name for item, _ in plan.repeated()):
        plan = timer.plan(setting, {name: find_target(name).candidate()})  # as in an export that asks for it
    calls = [(item, times) for item, times in plan.repeated() if isinstance(item, Call)]
    if not (own := [(times, call.case.rows) for call, times in calls if call.target == name]):
        launched = ", ".join(sorted({call.target for call, _ in calls}))
        raise InputError(f"a step at {setting} never launches {name}; it launches {launched}")
    others = [find_target(other).candidate().content for other in sorted({call.target for call, _ in calls} - {name})]

    def us(candidate: Candidate) -> float:
        try:
            return timer.ours(plan, {name: candidate})[0].us()
        except Untimeable as error:
            raise GateFailure(str(error)) from None

    return Objective(f"a step at {setting}, {digest(others)[:8]}", bucket_of(max(own)[1]), us)
