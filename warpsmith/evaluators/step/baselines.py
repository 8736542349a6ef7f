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
from warpsmith.evaluators.timing.tape import Tape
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
    """A role's launches are timed as a target's are: back to back, and cold. A layer's are timed between two others."""
    tape = recorder.tape(baseline.recipe)
    if baseline.role:
        times = ranges(gpu, replace(tape, warm=()), moved_bytes, lambda node: (node.part, node.role) == baseline[1:])
    else:
        times = {name: _part_us(scenario, tape, baseline.part) for name, scenario in scenarios(gpu).items()}
    floor = gpu.floor_us(moved_bytes)
    return Timing(
        case=case.name, us=times[CENTRE], floor_us=floor, source="estimated", hardware=gpu.name, scenarios=times
    )


def _part_us(scenario: Scenario, tape: Tape, part: str) -> float:
    replay = Replay(scenario)
    places = {number: (replay.nodes[number].part, "", "") for number in replay.add(tape)}
    return sum(each.us for each in launches_by_part(replay, places)[part] if not each.stream)
