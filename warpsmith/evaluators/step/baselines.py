"""Upstream's time for a case that no adapter serves: that of its own launches, out of a recording of its layer."""

from dataclasses import replace
from pathlib import Path

from warpsmith.contracts.spec import Case
from warpsmith.evaluators.cache import Cache
from warpsmith.evaluators.step.plan import Baseline
from warpsmith.evaluators.step.timeline import launches_by_part
from warpsmith.evaluators.timing.constants import CENTRE, Scenario, scenarios
from warpsmith.evaluators.timing.estimate import ranges
from warpsmith.evaluators.timing.recipes import Recorder
from warpsmith.evaluators.timing.replay import Replay
from warpsmith.evaluators.timing.tape import Node, Tape
from warpsmith.evaluators.verdict import Timing
from warpsmith.hardware import Gpu
from warpsmith.targets import upstream
from warpsmith.targets.model import Model


def recorder_for(model: Model, gpu: Gpu, cache_folder: Path) -> Recorder | None:
    if not (upstream.can_compile_for(gpu.arch) and (python := upstream.vllm_python())):
        return None
    sources = [*model.folder.glob("*.py"), *model.folder.glob("upstream/step/*.py")]
    return Recorder(python, gpu, Cache(cache_folder), model.root, sources)


def recorded_timing(recorder: Recorder, baseline: Baseline, gpu: Gpu, case: Case, moved_bytes: int) -> Timing:
    """A layer is timed between two others. Roles get the better of their time there and their time alone, as a target.

    Alone, a launch that is made to run beside another would seem slow. In its layer, one finds its code cold.
    """
    tape, times = recorder.tape(baseline.recipe), list[dict[str, float]]()

    def is_its(node: Node) -> bool:
        return node.part == baseline.part and node.role in baseline.roles

    if baseline.roles:
        times += [ranges(gpu, replace(tape, warm=()), moved_bytes, is_its)]
    if baseline.part:
        times += [{name: _in_layer(scenario, tape, baseline) for name, scenario in scenarios(gpu).items()}]
    best = min(times, key=lambda each: each[CENTRE])
    floor = gpu.floor_us(moved_bytes)
    return Timing(
        case=case.name, us=best[CENTRE], floor_us=floor, source="estimated", hardware=gpu.name, scenarios=best
    )


def _in_layer(scenario: Scenario, tape: Tape, baseline: Baseline) -> float:
    replay = Replay(scenario)
    places = {number: (replay.nodes[number].part, "", replay.nodes[number].role) for number in replay.add(tape)}
    own = launches_by_part(replay, places)[baseline.part]
    return sum(each.us for each in own if not each.stream and (each.target in baseline.roles or not baseline.roles))
