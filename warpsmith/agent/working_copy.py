"""The files that a model is editing, and how they stand against the run's other candidates."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from warpsmith.agent import comparison
from warpsmith.agent.budget import Budget
from warpsmith.agent.controller import RunController
from warpsmith.buckets import bucket_of
from warpsmith.bundle.compiler import MAX_SOURCE_BYTES, plain
from warpsmith.contracts.spec import Case
from warpsmith.errors import InputError, unknown
from warpsmith.evaluators import feedback
from warpsmith.evaluators.verdict import MIN_ESTIMATED_GAIN, CaseResult
from warpsmith.runs.entries import Entry
from warpsmith.sources import parse
from warpsmith.targets.candidate import KERNEL, Candidate
from warpsmith.targets.space import Value

File = Literal["kernel.py", "space.toml"]


class Refused(Exception):
    """The call makes no sense; the message goes back to the model."""


@dataclass
class WorkingCopy:
    """The files that the model is editing, and the candidate that they began as."""

    controller: RunController
    budget: Budget
    author: str
    base: Entry
    candidate: Candidate
    attempt: str | None = None
    shape: str | None = None
    """The one case that it is working on."""
    finished: bool = False

    def text(self, file: File) -> str:
        return self.candidate.kernel if file == KERNEL else self.candidate.space

    def put(self, file: File, text: str) -> None:
        if len(data := text.encode(errors="replace")) > MAX_SOURCE_BYTES:
            raise Refused(f"{file} would be larger than {MAX_SOURCE_BYTES >> 10} KB")
        self.candidate = (
            replace(self.candidate, kernel=data.decode())
            if file == KERNEL
            else replace(self.candidate, space=data.decode())
        )

    def complaint(self, file: File) -> str:
        """What is wrong with that file at a glance, so that no evaluation is spent on it."""
        try:
            parse(self.candidate.kernel) if file == KERNEL else self.controller.evaluator.space(self.candidate)
        except (SyntaxError, InputError, ValueError, RecursionError, MemoryError) as error:
            return f" As it stands, it will not compile: {error}"
        return ""

    def configured(self, case: Case, parameters: Mapping[str, Value]) -> Candidate:
        """With those values of its parameters for that case."""
        evaluator = self.controller.evaluator
        try:
            space, config = evaluator.space(self.candidate), {**evaluator.config(self.candidate, case), **parameters}
        except InputError as error:
            raise Refused(str(error)) from None
        if problem := space.misfit(config, case.dims):
            raise Refused(problem)
        return self.candidate.with_config(evaluator.gpu.name, bucket_of(case.rows), config, evaluator.source)

    def check_out(self, entry: Entry) -> None:
        self.base, self.candidate = entry, self.controller.run.candidate(entry)

    def submit(self, reason: str, *, full: bool = False) -> Entry:
        reason = plain(reason).strip()[:2000] or "No reason given"
        self.base = self.controller.submit(
            self.candidate, self.base, self.author, reason, full=full, attempt=self.attempt
        )
        return self.base

    def keep_edits(self) -> None:
        if not self.controller.run.find(self.candidate):
            self.submit("Edits that the model had not yet evaluated")

    def passing(self) -> Entry:
        entry = self.controller.run.find(self.candidate)
        if not entry or entry.outcome != "pass":
            raise Refused("the working copy has not passed; call evaluate first, or profile one case with experiment")
        return entry

    def listed_case(self, name: str | None) -> Case:
        """By default, the shape that it is working on, or the first timed one."""
        cases, name = {case.name: case for case in self.controller.evaluator.contract.cases}, name or self.shape
        if name and name not in cases:
            raise Refused(unknown("case", name, cases))
        return cases[name] if name else next(case for case in cases.values() if case.timed)

    def timed_case(self, name: str | None) -> CaseResult:
        """By default, the shape that it is working on, or the one that is furthest above its floor."""
        verdict, name = self.passing().verdict, name or self.shape
        timed = {case.case: case for case in (verdict.cases if verdict else ()) if case.timing}
        if name and name not in timed:
            raise Refused(f"{unknown('timed case', name, timed)} (evaluate with full=true for the larger ones)")
        return (
            timed[name]
            if name
            else max(timed.values(), key=lambda c: c.timing.us - c.timing.floor_us if c.timing else 0)
        )

    def standing(self, entry: Entry) -> str:
        run = self.controller.run
        verdict = entry.comparable("full") or entry.comparable("quick") or entry.verdict
        assert verdict
        beside = comparison.remarks(run, run.parent(entry), verdict)
        lines = [f"{entry.id}: {feedback.describe(self.controller.for_the_model(verdict), beside)}"]
        lines += [feedback.OUTDATED] * run.outdated(entry) + [
            "Since then it has failed on the GPU."
        ] * entry.failed_on_gpu
        if entry is run.best:
            lines.append(f"{entry.id} is the best so far.")
        elif entry.comparable(verdict.tier) and run.best and (best := run.best.comparable(verdict.tier)):
            lines.append(
                f"On these cases the best, {run.best.id}, takes {best.us:.2f} us: "
                f"this is {best.us / verdict.us:.3f}x as fast."
            )
            if verdict.tier == "full" and best.us > verdict.us * MIN_ESTIMATED_GAIN:
                lines.append("It is not promoted, since that gain does not hold across the whole range of the times.")
        elif entry.outcome == "pass" and not run.best:
            lines.append("No kernel has passed the full tier yet: evaluate with full=true.")
        return "\n".join(lines)
