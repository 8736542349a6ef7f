"""What any proposer can do to a run: submit, verify and tune. Only this code promotes a candidate."""

import math
import statistics
import threading
import time
from dataclasses import asdict, replace
from typing import Any

from warpsmith.agent.archive import approach_of, by_quick_tier, length_of
from warpsmith.agent.observer import Observer
from warpsmith.contracts.spec import Case
from warpsmith.errors import ToolFault
from warpsmith.evaluators.evaluator import Evaluator, kept_cases
from warpsmith.evaluators.feedback import without_captured_values
from warpsmith.evaluators.verdict import GATES_VERSION, MIN_ESTIMATED_GAIN, Verdict, beats, worst_speedup
from warpsmith.runs import counterexamples
from warpsmith.runs.entries import Entry, StoredTrial
from warpsmith.runs.patch import risks_between
from warpsmith.runs.store import Run
from warpsmith.search_spaces.tuner import Trial, Tuning, tune
from warpsmith.targets.candidate import Candidate

BEST = "best"
FINALISTS, RETIMED = 3, 12


class RunController:
    """Several threads may use one."""

    def __init__(
        self, run: Run, evaluator: Evaluator, observer: Observer, trials: int, study_url: str | None = None
    ) -> None:
        self.run, self.evaluator, self.observer, self.trials = run, evaluator, observer, trials
        self._storage = study_url or run.folder / "studies.log"
        self._judging: dict[str, threading.Lock] = {}
        run.timing_model = evaluator.timing_model

    def for_the_model(self, verdict: Verdict) -> Verdict:
        return without_captured_values(verdict, bool(self.evaluator.contract.captures))

    def submit(
        self,
        candidate: Candidate,
        parent: Entry | None,
        author: str,
        reason: str,
        *,
        full: bool = False,
        attempt: str | None = None,
    ) -> Entry:
        """The candidate is committed before it is compiled, so nothing that it does can lose it."""
        entry = self.run.add(candidate, parent, author, reason, attempt)
        self.judge(entry, full=full)
        return entry

    def judge(self, entry: Entry, *, full: bool = False, renew: bool = True) -> None:
        """Gives it the verdicts that it lacks. One of `error` was our fault, and is tried again.

        With `renew`, so is a pass that is outdated, older than a counterexample, or timed by another model.
        """
        if full and entry is not self.run.best:
            self.renew_best()
        with self._judging.setdefault(entry.id, threading.Lock()):  # two lineages can arrive at one kernel
            for tier in (tiers := ("quick", "full")[: 1 + full]):
                known = entry.verdicts.summaries.get(tier)
                stale = renew and tier == tiers[-1] and known is entry.summary and self.run.needs_new_verdict(entry)
                stale |= renew and entry.outcome == "pass" and not entry.comparable(tier)
                if not known or known.outcome == "error" or stale:
                    self.observer.status(f"{entry.id}: {tier} evaluation")
                    verdict, promoted = self._judge_in_full(entry) if tier == "full" else self._judge_quickly(entry)
                    self.observer.judged(entry, verdict, promoted)
                if entry.verdicts.summaries[tier].outcome != "pass" or entry.failed_on_gpu:
                    return

    def experiment(self, candidate: Candidate, case: Case) -> Verdict:
        """Of one case, with nothing committed. A failure that no kept case shows is kept, as a verdict's would be."""
        evaluator = self.evaluator
        [result] = evaluator.check(candidate, [case], seed := evaluator.seed_for(candidate))
        if result.counterexample:
            kept = kept_cases(counterexamples.read(self.run.folder))
            if not kept or evaluator.check_on_cpu(candidate, kept, seed)[-1].outcome == "pass":
                counterexamples.keep(self.run.folder, [result.counterexample])
        target, gpu = evaluator.target.name, evaluator.gpu.name
        return Verdict(target=target, gpu=gpu, tier="quick", seed=seed, cases=[result], gates_version=GATES_VERSION)

    def renew_best(self) -> None:
        """If it fails now, the one promoted before it takes its place, and is judged in turn."""
        while (best := self.run.best) and (self.run.needs_new_verdict(best) or best.has_other_times):
            self.judge(best, full=True)

    def retime_leaders(self) -> None:
        """After a change of the timing model. The others' times are set aside, until a proposer comes back to them."""
        if first := self.run.first:
            self.judge(first, full=True)
        passed = sorted(self.run.passed(), key=lambda entry: entry.verdicts.summaries["quick"].us or math.inf)
        for entry in passed[:RETIMED]:
            if not entry.comparable("quick"):
                self.judge(entry)

    def keep(self, entry: Entry, verdict: Verdict, promote: bool = False, **traits: Any) -> None:
        judged = replace(entry, verdicts=entry.verdicts.including(verdict))
        risks = risks_between(self.run, self.run.parent(entry), judged)
        self.run.add_verdict(entry, verdict, promote, risks=list(map(asdict, risks)), **traits)

    def _evaluate(self, entry: Entry, **options: Any) -> Verdict:
        run = self.run
        base = None if entry is run.start else run.candidate(run.start)
        kept = counterexamples.read(run.folder)
        verdict = self.evaluator.evaluate(run.candidate(entry), counterexamples=kept, base=base, **options)
        if verdict.failure and verdict.verdict == "error" and entry in run.promoted:
            raise ToolFault(verdict.failure.problem)  # to store it would cost the run a kernel that had passed
        return verdict

    def _judge_quickly(self, entry: Entry) -> tuple[Verdict, bool]:
        evaluator, candidate = self.evaluator, self.run.candidate(entry)
        verdict, traits = self._evaluate(entry), dict[str, Any]()
        if verdict.verdict == "pass":
            case = next(case for case in evaluator.contract.cases if case.quick and case.timed)
            traits = {"approach": approach_of(evaluator.bundle(candidate, case)), "length": length_of(candidate.kernel)}
        self.keep(entry, verdict, **traits)
        return verdict, False

    def _judge_in_full(self, entry: Entry) -> tuple[Verdict, bool]:
        while True:
            best = self.run.best
            rivals = {BEST: self.run.candidate(best)} if best and best is not entry else {}
            verdict = self._evaluate(entry, full=True, rivals=rivals)
            with self.run.mutex:
                passed = verdict.verdict == "pass" and best is not entry
                promote = passed and (not best or best.outcome != "pass" or self._wins(entry, verdict, best))
                # Meanwhile another lineage may have promoted a kernel, or found a counterexample.
                current = self.run.best is best and verdict.counterexamples == len(
                    counterexamples.read(self.run.folder)
                )
                if current or not promote:
                    self.keep(entry, verdict, promote)
                    return verdict, promote

    def _wins(self, entry: Entry, verdict: Verdict, best: Entry) -> bool:
        """A tie goes to the shorter kernel. It must tie with the record too, or a chain of ties could drift."""
        theirs = statistics.geometric_mean(timing.baselines[BEST] for timing in verdict.timings)
        lag = verdict.us / theirs * best.verdicts["full"].us / self.run.record_us
        ties = lag <= MIN_ESTIMATED_GAIN and worst_speedup(verdict.timings, BEST) * MIN_ESTIMATED_GAIN >= 1
        return beats(verdict.timings, BEST) or (entry.length < best.length and ties)

    def tune(
        self, entry: Entry, trials: int, deadline: float = math.inf, *, quick: bool = False
    ) -> tuple[Entry, Tuning]:
        """The tuned candidate gets a full verdict. With `quick`, both keep to the quick cases."""
        self.observer.status(f"{entry.id}: tuning")

        def tried(trial: Trial) -> None:
            counterexamples.keep(self.run.folder, [trial.counterexample])
            self.observer.tried(trial)

        tuning = tune(
            self.evaluator,
            self.run.candidate(entry),
            self._storage,
            trials,
            deadline=deadline,
            on_trial=tried,
            only=self.evaluator.cases(False, 0) if quick else (),
            also=kept_cases(counterexamples.read(self.run.folder)),
        )
        self.observer.tuned(tuning)
        result = self.submit(tuning.candidate, entry, "tuner", f"Tune {entry.id}", full=not quick)
        stored = [
            StoredTrial(**asdict(trial), chosen=trial == each.best).model_dump()
            for each in tuning.buckets
            for trial in each.trials
        ]
        self.run.record("tuned", id=entry.id, result=result.id, trials=stored, quick=quick)
        return result, tuning

    def time_baselines(self) -> None:
        """By the quick tier, for the review to draw."""
        for name, baseline in self.evaluator.target.baselines(
            self.evaluator.gpu.arch, self.evaluator.options.measure
        ).items():
            if name not in self.run.baselines() and self.run.find(baseline) is not self.run.start:
                self.observer.status(f"timing the {name} kernel")
                if timings := self.evaluator.evaluate(baseline).timings:
                    stored = [timing.model_dump() for timing in timings]
                    self.run.record("baseline", name=name, timings=stored, timing_model=self.run.timing_model)

    def settle(self, deadline: float) -> None:
        """Ends a run: the fastest candidate by the quick tier is tuned, and gets its chance of promotion."""
        self.renew_best()
        left = self.run.passed()
        for _ in range(FINALISTS):
            if not (entry := by_quick_tier(left)):
                break
            left = [each for each in left if each is not entry]
            if self.trials and not entry.tuned and time.monotonic() < deadline:
                self.tune(entry, self.trials, deadline)
            final = self.run.entries[entry.tuned or entry.id]
            self.judge(final, full=True)
            if final.outcome == "pass":
                break
        self.renew_best()
        self.run.require_best()
