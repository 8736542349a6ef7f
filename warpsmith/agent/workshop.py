"""What any proposer can do to a run: submit, verify and tune. Only this code promotes a candidate."""

import math
import time
from dataclasses import asdict
from typing import Protocol

from warpsmith.evaluators.evaluator import Evaluator
from warpsmith.evaluators.verdict import Verdict, beats
from warpsmith.kernels.target import Candidate
from warpsmith.runs.store import Entry, Run
from warpsmith.search_spaces.tuner import Trial, Tuning, tune

BEST = "best"
FINALISTS = 3


class Observer(Protocol):
    def status(self, text: str) -> None: ...
    def say(self, text: str) -> None: ...
    def judged(self, entry: Entry, verdict: Verdict, promoted: bool) -> None: ...
    def tried(self, trial: Trial) -> None: ...
    def tuned(self, tuning: Tuning) -> None: ...


class Workshop:
    def __init__(self, run: Run, evaluator: Evaluator, observer: Observer, trials: int) -> None:
        self.run, self.evaluator, self.observer, self.trials = run, evaluator, observer, trials

    def submit(
        self, candidate: Candidate, parent: Entry | None, author: str, reason: str, *, full: bool = False
    ) -> Entry:
        """The candidate is committed before it is compiled, so nothing that it does can lose it."""
        entry = self.run.add(candidate, parent, author, reason)
        self.judge(entry, full=full)
        return entry

    def judge(self, entry: Entry, *, full: bool = False) -> None:
        """Gives it the verdicts that it lacks. One of `error` was our fault, and is tried again."""
        for tier in ("quick", "full")[: 1 + full]:
            verdict = entry.verdicts.get(tier)
            if not verdict or verdict.verdict == "error":
                self.observer.status(f"{entry.id}: {tier} evaluation")
                rivals = {BEST: self.run.candidate(self.run.best)} if tier == "full" and self.run.best else {}
                verdict = self.evaluator.evaluate(self.run.candidate(entry), full=tier == "full", rivals=rivals)
                promote = tier == "full" and verdict.verdict == "pass" and (not rivals or beats(verdict.timings, BEST))
                self.run.add_verdict(entry, verdict, promote)
                self.observer.judged(entry, verdict, promote)
            if verdict.verdict != "pass":
                return

    def tune(self, entry: Entry, trials: int, deadline: float = math.inf) -> tuple[Entry, Tuning]:
        """The tuned candidate gets a full verdict."""
        self.observer.status(f"{entry.id}: tuning")
        storage = self.run.folder / "studies.log"
        tuning = tune(
            self.evaluator, self.run.candidate(entry), storage, trials, deadline=deadline, on_trial=self.observer.tried
        )
        self.observer.tuned(tuning)
        result = self.submit(tuning.candidate, entry, "tuner", f"Tune {entry.id}", full=True)
        tried = [asdict(trial) | {"chosen": trial == each.best} for each in tuning.buckets for trial in each.trials]
        self.run.record("tuned", id=entry.id, result=result.id, trials=tried)
        return result, tuning

    def time_baselines(self) -> None:
        """By the quick tier, for the review to draw."""
        for name, baseline in self.evaluator.target.baselines(self.evaluator.gpu.arch).items():
            if name not in self.run.baselines() and self.run.find(baseline) is not self.run.start:
                self.observer.status(f"timing the {name} kernel")
                if timings := self.evaluator.evaluate(baseline).timings:
                    self.run.record("baseline", name=name, timings=[timing.model_dump() for timing in timings])

    def settle(self, deadline: float) -> None:
        """Ends a run: the fastest candidate by the quick tier is tuned, and gets its chance of promotion."""
        for entry in self.run.passed()[:FINALISTS]:
            if self.trials and not entry.tuned and time.monotonic() < deadline:
                self.tune(entry, self.trials, deadline)
            final = self.run.entries[entry.tuned or entry.id]
            self.judge(final, full=True)
            if final.outcome == "pass":
                return
