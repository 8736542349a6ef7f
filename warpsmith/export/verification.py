"""What every export asks of a kernel: a new full verdict, a pass for each variant, and consent if it never ran."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from warpsmith.contracts.spec import Case
from warpsmith.device.jobs import CODE_DIGITS
from warpsmith.errors import GateFailure, InputError, ToolFault
from warpsmith.evaluators import feedback
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.measure import NOT_RUN
from warpsmith.evaluators.verdict import CaseResult, Verdict
from warpsmith.export import sharing
from warpsmith.export.selection import Contender
from warpsmith.export.sharing import Member
from warpsmith.runs import counterexamples
from warpsmith.targets.target import Target

_KEPT_OF_A_VERDICT = {"verdict", "gates", "tier", "seed", "gates_version", "contract", "counterexamples", "unreached"}


@dataclass(frozen=True)
class Verifier:
    options: Options
    status: Callable[[str], None]
    progress: Callable[[int, int], None]
    allow_estimated: bool
    _open: set[Evaluator] = field(default_factory=set)
    _stopped: threading.Event = field(default_factory=threading.Event)

    def stop(self) -> None:
        """Ends what other threads are doing with it, or with a copy of it."""
        self._stopped.set()
        for evaluator in [*self._open]:
            evaluator.close()

    def require_measured(self, contenders: Sequence[Contender]) -> None:
        """Of each target, before any gate runs."""
        for target in dict.fromkeys(each.target for each in contenders):
            own = [each for each in contenders if each.target == target]
            if not (self.options.measure or any(each.measured for each in own)):
                self._require_consent(f"{own[0].origin} has never run on a GPU")

    @contextlib.contextmanager
    def evaluator(self, target: Target, *, brief: bool = False) -> Iterator[Evaluator]:
        with Evaluator(target, replace(self.options, brief=brief)) as evaluator:
            evaluator.on_progress = self.progress
            self._open.add(evaluator)
            try:
                if self._stopped.is_set():
                    raise ToolFault("the export has stopped")
                yield evaluator
            finally:
                self._open.remove(evaluator)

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
        self, evaluator: Evaluator, contender: Contender, variants: Sequence[Sequence[Case]], *, share: bool = False
    ) -> list[list[CaseResult]]:
        """The results of each variant's cases, which must all compile to the code of its first.

        With `share`, a variant whose code another has too may get a result for its first case alone.
        """
        candidate, seed = contender.candidate, evaluator.seed_for(contender.candidate)
        members = self._compiled(evaluator, contender, variants)
        groups = sharing.groups_of(evaluator.contract, members) if share else []
        results = self._first_cases(evaluator, contender, groups := [group for group in groups if len(group) > 1])
        stand_ins = (sharing.representatives(group, [results[id(each.timed)] for each in group]) for group in groups)
        due = [case for each in members if id(each.timed) not in results for case in each.cases]
        due += [case for chosen in stand_ins for each in chosen for case in each.cases[1:]]
        if due:
            self.status(f"{contender.target}: checking {len(members)} variants")
            _require_pass(contender, checked := evaluator.check(candidate, due, seed))
            results |= zip(map(id, due), checked, strict=True)
        found = [[results[id(case)] for case in each.cases if id(case) in results] for each in members]
        for member, own in zip(members, found, strict=True):
            if {result.fingerprint for result in own} != {member.bundle.fingerprint()}:
                raise GateFailure(f"{contender.origin} compiled to other code for {member.timed.name} than was checked")
        return found

    def stores(self, evaluator: Evaluator, contender: Contender, results: Sequence[CaseResult]) -> None:
        """Requires that these reach every store that the kernel has added."""
        candidate, seed = contender.candidate, evaluator.seed_for(contender.candidate)
        _require_pass(
            contender, [*results, *evaluator.check_stores(candidate, results, seed, contender.base, full=False)]
        )

    def has_run(self, contender: Contender, results: Sequence[CaseResult]) -> bool:
        """Of one variant, on a GPU."""
        skipped = any(NOT_RUN in warning for result in results for warning in result.warnings)
        return (self.options.measure and not skipped) or results[0].fingerprint[:CODE_DIGITS] in contender.measured_code

    def _compiled(self, evaluator: Evaluator, contender: Contender, variants: Sequence[Sequence[Case]]) -> list[Member]:
        self.status(f"{contender.target}: compiling {len(variants)} variants")
        candidate, firsts, members = contender.candidate, [cases[0] for cases in variants], []
        for cases, bundle in zip(variants, evaluator.bundles(candidate, firsts), strict=True):
            if not bundle:
                _require_pass(contender, evaluator.check_on_cpu(candidate, cases[:1], evaluator.seed_for(candidate)))
            members.append(member := Member(cases, bundle or evaluator.bundle(candidate, cases[0])))
            if (
                evaluator.source != "measured"
                and member.bundle.fingerprint()[:CODE_DIGITS] not in contender.measured_code
            ):
                self._require_consent(f"{contender.origin} has run on a GPU, but not its variant {member.timed.name}")
        return members

    def _first_cases(
        self, evaluator: Evaluator, contender: Contender, groups: Sequence[Sequence[Member]]
    ) -> dict[int, CaseResult]:
        """The result of each member's timed case, by its identity: two variants' cases may have one name."""
        candidate, seed = contender.candidate, evaluator.seed_for(contender.candidate)
        emulated = not self.options.accept_unknown
        alike = [[each.timed for each in group] for group in groups if emulated and sharing.begin_alike(group)]
        apart = [each.timed for group in groups if not (emulated and sharing.begin_alike(group)) for each in group]
        cases, results = [*itertools.chain(*alike), *apart], list[CaseResult]()
        self.status(f"{contender.target}: running the constants of {len(cases)} variants in {len(groups)} groups")
        if alike:
            _require_pass(contender, results := evaluator.check_siblings(candidate, alike, seed))
        if apart:
            _require_pass(contender, results := results + evaluator.check_on_cpu(candidate, apart, seed))
        if cases and evaluator.source == "measured":
            _require_pass(contender, results := evaluator.measure(candidate, cases, results, seed, {}))
        return dict(zip(map(id, cases), results, strict=True))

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
