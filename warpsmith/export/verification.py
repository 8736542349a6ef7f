"""What every export asks of a kernel: a new full verdict, a pass for each variant, and consent if it never ran."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from warpsmith.contracts.spec import Case
from warpsmith.device.jobs import CODE_DIGITS
from warpsmith.errors import GateFailure, InputError, ToolFault
from warpsmith.evaluators import feedback
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.measure import NOT_RUN
from warpsmith.evaluators.verdict import CaseResult, Verdict
from warpsmith.export.selection import Contender
from warpsmith.runs import counterexamples
from warpsmith.targets.target import Target

_KEPT_OF_A_VERDICT = {"verdict", "gates", "tier", "seed", "gates_version", "contract", "counterexamples", "unreached"}


@dataclass(frozen=True)
class Verifier:
    options: Options
    status: Callable[[str], None]
    progress: Callable[[int, int], None]
    allow_estimated: bool

    def require_measured(self, contenders: Sequence[Contender]) -> None:
        """Of each target, before any gate runs."""
        for target in dict.fromkeys(each.target for each in contenders):
            own = [each for each in contenders if each.target == target]
            if not (self.options.measure or any(each.measured for each in own)):
                self._require_consent(f"{own[0].origin} has never run on a GPU")

    @contextlib.contextmanager
    def evaluator(self, target: Target) -> Iterator[Evaluator]:
        with Evaluator(target, self.options) as evaluator:
            evaluator.on_progress = self.progress
            yield evaluator

    def verdicts(self, evaluator: Evaluator, contenders: Sequence[Contender]) -> dict[str, Verdict]:
        """By origin. Each meets the counterexamples of all their runs, and gets its times."""
        runs, found = dict.fromkeys(contender.run for contender in contenders), {}
        kept = [case for folder in runs if folder for case in counterexamples.read(folder)]
        for contender in contenders:
            self.status(f"{contender.origin}: full evaluation")
            verdict = evaluator.evaluate(contender.candidate, full=True, counterexamples=kept, base=contender.base)
            _require_pass(contender, verdict.cases)
            if evaluator.source == "measured":
                contender.measured = verdict.timings
            else:
                contender.estimated = verdict.timings
            found[contender.origin] = verdict
        return found

    def variants(
        self, evaluator: Evaluator, contender: Contender, groups: Sequence[Sequence[Case]], stores_too: bool = False
    ) -> list[list[CaseResult]]:
        """The results of each group of cases, which must all compile to the code of its first."""
        candidate, seed = contender.candidate, evaluator.seed_for(contender.candidate)
        if evaluator.source != "measured" and not self.allow_estimated:  # before the gates, which take long
            for first, *_ in groups:
                if evaluator.bundle(candidate, first).fingerprint()[:CODE_DIGITS] not in contender.measured_code:
                    self._require_consent(f"{contender.origin} has run on a GPU, but not its variant {first.name}")
        results = evaluator.check(candidate, [case for group in groups for case in group], seed)
        _require_pass(contender, results)
        if stores_too:
            _require_pass(
                contender, [*results, *evaluator.check_stores(candidate, results, seed, contender.base, full=False)]
            )
        remaining = iter(results)
        found = [[next(remaining) for _ in cases] for cases in groups]
        for (first, *_), own in zip(groups, found, strict=True):
            if {result.fingerprint for result in own} != {evaluator.bundle(candidate, first).fingerprint()}:
                raise GateFailure(f"{contender.origin} compiled to other code for {first.name} than was checked")
        return found

    def has_run(self, contender: Contender, results: Sequence[CaseResult]) -> bool:
        """Of one variant, on a GPU."""
        skipped = any(NOT_RUN in warning for result in results for warning in result.warnings)
        return (self.options.measure and not skipped) or results[0].fingerprint[:CODE_DIGITS] in contender.measured_code

    def _require_consent(self, problem: str) -> None:
        if not self.allow_estimated:
            raise InputError(f"{problem}. Export on a machine that has the GPU, or pass --allow-estimated")


def summary_of(verdict: Verdict, contender: Contender) -> dict[str, Any]:
    summary = verdict.model_dump(mode="json", include=_KEPT_OF_A_VERDICT)
    summary["timings"] = [timing.model_dump() for timing in contender.measured or contender.estimated]
    return summary | {"notes": feedback.notes(verdict)}


def _require_pass(contender: Contender, results: Sequence[CaseResult]) -> None:
    if (last := results[-1]).outcome != "pass":
        with contextlib.suppress(OSError):  # a run that is read-only can be exported too
            if contender.run:
                counterexamples.keep(contender.run, [last.counterexample])
        message = f"{contender.origin} stops at the {last.gate} gate {feedback.describe_failure(last)}"
        raise ToolFault(message) if last.outcome == "error" else GateFailure(message)
