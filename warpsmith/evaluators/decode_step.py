"""One decode step of Kimi K3 as calls of the built-in targets, and what each could save of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from warpsmith.errors import ToolFault
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.targets.target import find_target

KDA_LAYERS, MLA_LAYERS = 69, 24
LAYERS = KDA_LAYERS + MLA_LAYERS
STEP = "TP16, one request with 7 drafts"


class Calls(NamedTuple):
    target: str
    case: str
    times: int


CALLS = (
    Calls("projection", "kda-tp16-8", LAYERS),  # MLA's is a tenth smaller
    Calls("kda_decode", "tp16-1x8", KDA_LAYERS),
    Calls("mla_decode", "tp16-1x8-32768", MLA_LAYERS),
    Calls("oproj_allreduce", "tp16-8", LAYERS),
    *(Calls(name, "tp16-8", LAYERS - 1) for name in ("moe_front", "moe_experts", "moe_tail")),  # layer 0 is dense
)


class Share(BaseModel):
    """Of a whole step, estimated."""

    target: str
    us: float
    floor_us: float

    @property
    def saving_us(self) -> float:
        return self.us - self.floor_us


def ranked(calls: Sequence[Calls], options: Options, status: Callable[[str], None]) -> list[Share]:
    """The target that is farthest from its floor over a whole step comes first."""
    shares = []
    for name, case_name, times in calls:
        status(f"estimating {name}")
        with Evaluator(target := find_target(name), options) as evaluator:
            shipped, cases = target.candidate(), [case for case in target.contract.cases if case.name == case_name]
            [result] = evaluator.check_on_cpu(shipped, cases, evaluator.seed_for(shipped))
        if not (timing := result.timing):
            raise ToolFault(f"the built-in {name} does not pass the {result.gate} gate: {result.problem}")
        shares.append(Share(target=name, us=times * timing.us, floor_us=times * timing.floor_us))
    return sorted(shares, key=lambda share: -share.saving_us)
