"""What each of a model's targets takes of one decode step, and what it could save."""

from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import BaseModel

from warpsmith.errors import ToolFault
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.targets.model import StepEntry
from warpsmith.targets.target import find_target


class Share(BaseModel):
    """Of a whole step."""

    target: str
    us: float
    floor_us: float
    source: Literal["estimated"] = "estimated"

    @property
    def saving_us(self) -> float:
        return self.us - self.floor_us


def ranked(step: Sequence[StepEntry], options: Options, status: Callable[[str], None]) -> list[Share]:
    """The target that is farthest from its floor over a whole step comes first."""
    shares = []
    for name, case_name, times in step:
        status(f"estimating {name}")
        with Evaluator(target := find_target(name), options) as evaluator:
            shipped, cases = target.candidate(), [case for case in target.contract.cases if case.name == case_name]
            [result] = evaluator.check_on_cpu(shipped, cases, evaluator.seed_for(shipped))
        if not (timing := result.timing):
            raise ToolFault(f"the built-in {name} does not pass the {result.gate} gate: {result.problem}")
        shares.append(Share(target=name, us=times * timing.us, floor_us=times * timing.floor_us))
    return sorted(shares, key=lambda share: -share.saving_us)
