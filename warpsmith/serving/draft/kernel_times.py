"""What a model's decode step takes by our evaluator, and the tiles that suit its row counts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from warpsmith.buckets import DECODE_BUCKETS, bucket_of
from warpsmith.contracts.spec import Case
from warpsmith.errors import GateFailure, InputError, ToolFault
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.step.plan import Call, Plan, Setting
from warpsmith.evaluators.step.timeline import Tapes, Timeline, play
from warpsmith.evaluators.step.timer import StepTimer
from warpsmith.evaluators.timing.constants import centre
from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.selection import deployment_class
from warpsmith.search_spaces import tuner
from warpsmith.search_spaces.drafts import FAST_ROWS, Choice, Goal, Shape, best_of, judged, search
from warpsmith.serving.draft.plan import Tiles
from warpsmith.serving.draft.step_times import Drafter
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.model import Model
from warpsmith.targets.target import find_target

_ANCHORS = [rows[-1] for rows in DECODE_BUCKETS.values()]
_FINALISTS = 2


def _step(shape: Shape) -> DecodeStep:
    return DecodeStep(shape.batch, shape.drafts + 1)


class KernelSteps:
    """A step is as `warpsmith step` estimates it. With a GPU, our kernels count with their measured times."""

    def __init__(
        self,
        model: Model,
        options: Options,
        tp: int,
        context: int,
        drafter: Drafter,
        status: Callable[[str], None],
        approved: Mapping[str, Candidate],
        targets: Sequence[str] = (),
    ) -> None:
        gpu, kind = options.gpu, deployment_class(model)
        deployment = kind(gpu=gpu.name, arch=gpu.arch, tp=tp, drafts=0, rows=(), model=kind.config_class()())
        if misfits := [problem for target in kind.STEP_TARGETS for problem in deployment.misfits(target)]:
            raise InputError(f"our kernels do not fit this deployment. {misfits[0]}")
        self._options, self._setting, self._drafter, self._status = (
            options,
            Setting(tp, context=context),
            drafter,
            status,
        )
        self._timer, self._approved, self._targets = (
            StepTimer(model, options, status),
            approved,
            targets or kind.STEP_TARGETS,
        )
        self._has_all = not targets
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        how = (
            f"measured on {gpu.name} kernel by kernel, with the rest estimated"
            if options.measure
            else f"estimated on {gpu.name}"
        )
        self.origin = f"{how}, at TP{tp} and {context:,} tokens of context"
        added = f", and {drafter.ms_a_draft:g} ms for each draft" * bool(drafter.ms_a_draft)
        self.drafter_origin = f"estimated on {gpu.name}{added}" if drafter.ms is None else drafter.origin

    def choose(
        self, goal: Goal, rates: Sequence[float], storage: Path, tile_trials: int
    ) -> tuple[list[Choice], dict[int, Tiles]]:
        """A choice for each count, and the tiles of those that were timed at their own rows.

        Emulating 16 ranks is slow, so the counts are first ranked with the kernels' present tiles, by times that are
        interpolated between the ends of the row buckets. The leaders and no speculation then have their tiles tuned.
        """
        if too_large := [batch for batch in goal.batches if batch > FAST_ROWS]:
            raise InputError(
                f"batch {too_large[0]} leaves the fast path even with no drafts, and the evaluator has no time for "
                "vLLM's own kernels; use --step-ms, --measured or --live"
            )
        blocks = range(min(goal.max_drafts, len(rates)) + 1)
        fitting = [block for block in blocks if max(goal.batches) * (block + 1) <= FAST_ROWS]
        rough = self._rough({DecodeStep(batch, block + 1) for batch in goal.batches for block in fitting})
        choices = search(goal, rates, lambda s: None if s.is_off else rough.get(_step(s)))
        leaders = sorted((each for each in choices[1:] if each.tps), key=lambda each: -(each.tps or 0))[:_FINALISTS]
        finalists, tiles = [choices[0], *leaders], {}
        while finalists:
            for choice, (times, own) in zip(finalists, self._tuned(finalists, storage, tile_trials), strict=True):
                points = [
                    point.model_copy(update={"step_ms": times[_step(shape)]})
                    for point, shape in zip(choice.points, choice.shapes(), strict=True)
                ]
                choices[choice.block], tiles[choice.block] = judged(goal, choice.block, points), own
            finalists = [best] if (best := best_of(choices)) and best.block not in tiles else []
        return choices, tiles

    def _whole_plan(self, step: DecodeStep) -> Plan:
        return self._timer.plan(self._setting._replace(requests=step.requests, drafts=step.tokens - 1), self._approved)

    def _plan(self, step: DecodeStep) -> Plan:
        """For the ranking and the tuner, with vLLM's launches around the layers."""
        return self._whole_plan(step).with_calls_of(self._targets)

    def _final_plan(self, step: DecodeStep) -> Plan:
        """With our kernels around the layers too, and without the calls that a GPU has timed."""
        plan = self._plan(step).with_calls_of(() if self._options.measure else self._targets)
        pairs = zip(self._whole_plan(step).parts, plan.parts, strict=True)
        return plan._replace(parts=[whole if whole.theirs and self._has_all else own for whole, own in pairs])

    def _ms(self, step: DecodeStep, timeline: Timeline) -> float:
        """With the user's figures for the drafter."""
        given, drafts = self._drafter.ms, step.tokens - 1
        ms = timeline.us(lambda part, _: given is None or part not in timeline.plan.drafter) / 1e3
        return ms + ((given or 0) + self._drafter.ms_a_draft * drafts if drafts else 0)

    def _calls(self, target: str, step: DecodeStep) -> list[tuple[Call, int]]:
        """With how often a step makes each. Their routes are the contract's own, as the tuner's are."""
        calls = ((item, times) for item, times in self._plan(step).repeated() if isinstance(item, Call))
        return [(Call(target, replace(call.case, drawn={})), times) for call, times in calls if call.target == target]

    def _cases(self, evaluator: Evaluator, steps: Iterable[DecodeStep]) -> dict[str, Case]:
        return {call.key: call.case for step in sorted(steps) for call, _ in self._calls(evaluator.target.name, step)}

    def _times(self, evaluator: Evaluator, candidate: Candidate, steps: set[DecodeStep]) -> dict[DecodeStep, float]:
        """This target's milliseconds in each step."""
        name, cases = evaluator.target.name, self._cases(evaluator, steps)
        if not cases:
            return dict.fromkeys(steps, 0.0)
        self._status(f"Timing {name} ({self._targets.index(name) + 1} of {len(self._targets)}) at {len(cases)} shapes")
        evaluator.on_progress = self.on_progress
        results = evaluator.check(candidate, list(cases.values()), evaluator.seed_for(candidate))
        if (last := results[-1]).outcome != "pass":
            failure = ToolFault if last.outcome == "error" else GateFailure
            raise failure(f"{name} does not pass the {last.gate} gate at {last.case}: {last.problem}")
        us = {key: result.timing.us for key, result in zip(cases, results, strict=True) if result.timing}
        if len(us) < len(cases):
            raise InputError(f"{name} needs more GPUs than can be reached from here; use --estimate")
        return {step: sum(us[call.key] * count for call, count in self._calls(name, step)) / 1e3 for step in steps}

    def _candidate(self, evaluator: Evaluator) -> Candidate:
        return self._approved.get(evaluator.target.name) or evaluator.target.candidate()

    def _rough(self, steps: set[DecodeStep]) -> dict[DecodeStep, float]:
        around = {
            rows
            for step in steps
            for rows in (max(a for a in _ANCHORS if a <= step.rows), min(a for a in _ANCHORS if a >= step.rows))
        }
        anchors, scenario = sorted(around), centre(self._options.gpu)
        total = {
            step: self._ms(step, play(self._plan(step).with_calls_of(()), Tapes({}, {}), scenario)) for step in steps
        }
        for name in self._targets:
            with Evaluator(find_target(name), self._options) as evaluator:
                # Attention depends on requests and tokens, and not on their product alone.
                exact = any("requests" in call.case.dims for call, _ in self._calls(name, DecodeStep(1)))
                times = self._times(
                    evaluator, self._candidate(evaluator), steps if exact else set(map(DecodeStep, anchors))
                )
            for step in steps:
                total[step] += (
                    times[step] if exact else np.interp(step.rows, anchors, [times[DecodeStep(a)] for a in anchors])
                )
        return total

    def _tuned(
        self, choices: Sequence[Choice], storage: Path, trials: int
    ) -> list[tuple[dict[DecodeStep, float], Tiles]]:
        found = [
            (dict.fromkeys(map(_step, choice.shapes()), 0.0), Tiles(), dict[str, Candidate]()) for choice in choices
        ]
        for name in self._targets:
            with Evaluator(find_target(name), self._options) as evaluator:
                for total, tiles, candidates in found:
                    candidate, steps = self._candidate(evaluator), set(total)
                    if name not in self._approved and (cases := list(self._cases(evaluator, steps).values())):
                        self._status(f"Tuning {name} for rows {sorted({step.rows for step in steps})}")
                        evaluator.on_progress = self.on_progress
                        candidate = tuner.tune(evaluator, candidate, storage, trials, only=cases).candidate
                        used = {bucket_of(step.rows) for step in steps}
                        tuned = candidate.tuned.get(evaluator.gpu.name, {})
                        tiles[name] = {bucket: entry for bucket, entry in tuned.items() if bucket in used}
                    candidates[name] = candidate
                    for step, ms in self._times(evaluator, candidate, steps).items() if self._options.measure else ():
                        total[step] += ms
        for total, _, candidates in found:
            for step in total:
                total[step] += self._ms(step, self._timer.ours(self._final_plan(step), candidates)[0])
        return [(total, tiles) for total, tiles, _ in found]
