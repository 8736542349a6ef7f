"""Scenes that are cases of our contracts."""

from dataclasses import replace

from shared_code import with_own_lines

from scenes.stage import GPU, Stage
from warpsmith.contracts import Case
from warpsmith.contracts.spec import Role
from warpsmith.contracts.workload import Workload
from warpsmith.evaluators.placing import enqueue
from warpsmith.evaluators.requests import compile_request
from warpsmith.hardware import Gpu
from warpsmith.targets.space import parse_space
from warpsmith.targets.target import find_target
from warpsmith.targets.upstream import UpstreamKernel

UNSETTLED: dict[Role, Role] = {"settled_input": "input", "settled_state": "state"}


def play(
    stage: Stage,
    name: str,
    case: str | Case,
    upstream: bool = False,
    gpu: Gpu = GPU,
    settled: bool = True,
    **parameters: int,
) -> None:
    """On our kernel, or on upstream's. Without `settled`, the kernel before may be writing every input."""
    target = find_target(name)
    chosen = case if isinstance(case, Case) else next(each for each in target.contract.cases if each.name == case)
    candidate = target.upstream() if upstream else replace(target.candidate(), library=with_own_lines())
    assert candidate
    config = {**parse_space(candidate.space, "", []).defaults, **parameters}
    request = compile_request(gpu, target.contract, chosen, candidate, config)
    bundle = stage.compile(name if upstream else f"our_{name}", request, upstream)
    calls = Workload(target.contract, chosen, 0).begin_calls(chosen.epochs if chosen.ranks > 1 else 1)
    stage.open(chosen.ranks, gpu)
    for call in calls * (not settled):
        call.buffers = {
            key: replace(each, role=UNSETTLED.get(each.role, each.role)) for key, each in call.buffers.items()
        }
    stage.scalars |= chosen.scalars
    enqueue(stage.machine, bundle, calls, candidate.complete_at_launch if isinstance(candidate, UpstreamKernel) else ())
    stage.run()
    for result in (call.judge() for call in calls):
        stage.worst_error = max(stage.worst_error, result.worst)
        stage.problems += filter(None, [result.problem])
