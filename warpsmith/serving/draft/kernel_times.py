"""What a model's decode step takes by our evaluator, and the tiles that suit its row counts."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from warpsmith.contracts.spec import Case
from warpsmith.errors import GateFailure, InputError, ToolFault
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.export.runtime.deployment import DecodeStep, Deployment, Dims
from warpsmith.search_spaces import tuner
from warpsmith.search_spaces.drafts import FAST_ROWS, Choice, Goal, Shape, best_of, judged, search
from warpsmith.serving.draft.plan import Tiles
from warpsmith.serving.draft.step_times import Drafter
from warpsmith.targets.candidate import Candidate, dims_key
from warpsmith.targets.space import BUCKETS, bucket_of
from warpsmith.targets.target import find_target

_ANCHORS = [rows[-1] for rows in BUCKETS.values()]
_FINALISTS = 2


def _step(shape: Shape) -> DecodeStep:
    return DecodeStep(shape.batch, shape.drafts + 1)


class KernelSteps:
    """A step is the sum of its kernels, each timed alone, and of the head. Sampling is left out."""

    def __init__(
        self,
        kind: type[Deployment],
        options: Options,
        tp: int,
        context: int,
        drafter: Drafter,
        status: Callable[[str], None],
        approved: Mapping[str, Candidate],
        targets: Sequence[str] = (),
    ) -> None:
        gpu, targets = options.gpu, targets or kind.STEP_TARGETS
        self._deployment = kind(gpu=gpu.name, arch=gpu.arch, tp=tp, drafts=0, rows=(), model=kind.config_class()())
        if misfits := [problem for target in kind.STEP_TARGETS for problem in self._deployment.misfits(target)]:
            raise InputError(f"our kernels do not fit this deployment. {misfits[0]}")
        self._options, self._context, self._drafter, self._status = options, context, drafter, status
        self._approved, self._targets = approved, targets
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        source = "measured" if options.measure else "estimated"
        self.origin = f"{source} on {gpu.name}, kernel by kernel, at TP{tp} and {context:,} tokens of context"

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
        choices = search(goal, rates, lambda s: None if s.is_off else self._with_drafter(s, rough.get(_step(s))))
        leaders = sorted((each for each in choices[1:] if each.tps), key=lambda each: -(each.tps or 0))[:_FINALISTS]
        finalists, tiles = [choices[0], *leaders], {}
        while finalists:
            for choice, (times, own) in zip(finalists, self._tuned(finalists, storage, tile_trials), strict=True):
                points = [
                    point.model_copy(update={"step_ms": self._with_drafter(shape, times[_step(shape)])})
                    for point, shape in zip(choice.points, choice.shapes(), strict=True)
                ]
                choices[choice.block], tiles[choice.block] = judged(goal, choice.block, points), own
            finalists = [best] if (best := best_of(choices)) and best.block not in tiles else []
        return choices, tiles

    def _with_drafter(self, shape: Shape, target_ms: float | None) -> float | None:
        return target_ms and target_ms + self._drafter.cost(shape, target_ms)

    def _calls(self, target: str, step: DecodeStep) -> list[tuple[Dims, int]]:
        """With how often a step makes each."""
        calls = self._deployment.step_calls(target, step)
        times = Counter(map(dims_key, calls))
        return [(dims, times[key]) for key, dims in {dims_key(dims): dims for dims in calls}.items()]

    def _cases(self, evaluator: Evaluator, steps: Iterable[DecodeStep]) -> dict[str, Case]:
        cases = {}
        for dims, _ in (call for step in sorted(steps) for call in self._calls(evaluator.target.name, step)):
            case = evaluator.contract.cases_for(dims, 0)[0]
            if scalars := self._deployment.context_scalars(evaluator.target.name, self._context):
                name = f"{case.name.rpartition('-')[0]}-{self._context}"
                case = replace(case, name=name, scalars=scalars)
            cases[dims_key(dims)] = case
        return cases

    def _times(self, evaluator: Evaluator, candidate: Candidate, steps: set[DecodeStep]) -> dict[DecodeStep, float]:
        """This target's milliseconds in each step."""
        name, cases = evaluator.target.name, self._cases(evaluator, steps)
        self._status(f"Timing {name} ({self._targets.index(name) + 1} of {len(self._targets)}) at {len(cases)} shapes")
        evaluator.on_progress = self.on_progress
        results = evaluator.check(candidate, list(cases.values()), evaluator.seed_for(candidate))
        if (last := results[-1]).outcome != "pass":
            failure = ToolFault if last.outcome == "error" else GateFailure
            raise failure(f"{name} does not pass the {last.gate} gate at {last.case}: {last.problem}")
        us = {key: result.timing.us for key, result in zip(cases, results, strict=True) if result.timing}
        if len(us) < len(cases):
            raise InputError(f"{name} needs more GPUs than can be reached from here; use --estimate")
        return {
            step: sum(us[dims_key(dims)] * count for dims, count in self._calls(name, step)) / 1e3 for step in steps
        }

    def _candidate(self, evaluator: Evaluator) -> Candidate:
        return self._approved.get(evaluator.target.name) or evaluator.target.candidate()

    def _rough(self, steps: set[DecodeStep]) -> dict[DecodeStep, float]:
        around = {
            rows
            for step in steps
            for rows in (max(a for a in _ANCHORS if a <= step.rows), min(a for a in _ANCHORS if a >= step.rows))
        }
        total, anchors = dict.fromkeys(steps, 0.0), sorted(around)
        for name in self._targets:
            with Evaluator(find_target(name), self._options) as evaluator:
                # Attention depends on requests and tokens, and not on their product alone.
                exact = any("requests" in dims for dims, _ in self._calls(name, DecodeStep(1)))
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
        found = [(dict.fromkeys(map(_step, choice.shapes()), 0.0), Tiles()) for choice in choices]
        for name in self._targets:
            with Evaluator(find_target(name), self._options) as evaluator:
                for total, tiles in found:
                    candidate, steps = self._candidate(evaluator), set(total)
                    if name not in self._approved:
                        self._status(f"Tuning {name} for rows {sorted({step.rows for step in steps})}")
                        cases = list(self._cases(evaluator, steps).values())
                        evaluator.on_progress = self.on_progress
                        candidate = tuner.tune(evaluator, candidate, storage, trials, only=cases).candidate
                        used = {bucket_of(step.rows) for step in steps}
                        tuned = candidate.tuned.get(evaluator.gpu.name, {})
                        tiles[name] = {bucket: entry for bucket, entry in tuned.items() if bucket in used}
                    for step, ms in self._times(evaluator, candidate, steps).items():
                        total[step] += ms
        return found
