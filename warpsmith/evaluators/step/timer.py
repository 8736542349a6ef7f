"""Gathers the tapes that a step needs, from our kernels and from vLLM's."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from warpsmith.errors import CandidateError, GateFailure, InputError
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.step.baselines import recorder_for
from warpsmith.evaluators.step.plan import Call, Plan, Setting, Shared, StepModule
from warpsmith.evaluators.step.timeline import Tapes, Timeline, play
from warpsmith.evaluators.step.tracing import trace
from warpsmith.evaluators.timing.constants import centre
from warpsmith.evaluators.timing.recipes import TAPE_CODE, Recipe, unpacked
from warpsmith.evaluators.timing.tape import Tape
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.model import Model
from warpsmith.targets.target import find_target


class StepTimer:
    def __init__(self, model: Model, options: Options, status: Callable[[str], None]) -> None:
        if not model.has_step:
            raise InputError(f"{model.title} does not describe its decode step; name one of its targets")
        self.description: StepModule = model.module("step")
        self.gpu, self._options, self._status = options.gpu, options, status
        self.recorder = recorder_for(model, options.gpu, options.cache_folder)
        """None where vLLM's kernels cannot be run."""

    def plan(self, setting: Setting, candidates: Mapping[str, Candidate]) -> Plan:
        """At the headline's count of experts."""
        return self.description.plan(setting, self.description.expert_counts(setting)[-1], candidates)

    def ours(self, plan: Plan, candidates: Mapping[str, Candidate]) -> tuple[Timeline, Tapes]:
        tapes = self.tapes([plan], candidates, upstream=False)
        return play(plan, tapes, centre(self.gpu)), tapes

    def tapes(self, plans: Sequence[Plan], candidates: Mapping[str, Candidate], upstream: bool) -> Tapes:
        """`candidates` take the place of those targets' own kernels."""
        sides = [*plans, *(plan.as_upstreams() for plan in plans if upstream)]
        items = [item for plan in sides for item, _ in plan.repeated()]
        calls = {each.key: each for each in items if isinstance(each, Call)}
        shared = [each.recipe for each in items if isinstance(each, Shared) and each.recipe]
        layers = [plan.upstream for plan in plans if upstream and plan.upstream]
        ours: dict[str, Tape] = {}

        def record(what: str, recipes: list[Recipe]) -> None:
            if self.recorder and recipes:
                self._status(f"running {what} on the emulator")
                self.recorder.prepare(recipes)

        def run(target: str) -> None:
            self._status(f"running {target} on the emulator")
            with Evaluator(find_target(target), self._options) as evaluator:
                candidate = candidates.get(target) or evaluator.target.candidate()
                ours.update(
                    {key: _tape(evaluator, candidate, each) for key, each in calls.items() if each.target == target}
                )

        jobs = [partial(record, "upstream's layers", layers), partial(record, "what lies around the layers", shared)]
        jobs += [partial(run, target) for target in dict.fromkeys(each.target for each in calls.values())]
        pool = ThreadPoolExecutor(min(self._options.workers, 4))
        try:
            list(pool.map(lambda job: job(), jobs))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return Tapes(ours, {each: self.recorder.tape(each) for each in {*layers, *shared}} if self.recorder else {})


def _tape(evaluator: Evaluator, candidate: Candidate, call: Call) -> Tape:
    try:
        code = (*TAPE_CODE, "contracts", "evaluators/placing.py", "evaluators/step/tracing.py")
        return unpacked(evaluator.run_bundle(trace, code, candidate, call.case))
    except CandidateError as error:
        raise GateFailure(f"{call.target} does not compile for {call.case.name}: {error}") from None
