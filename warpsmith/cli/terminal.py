"""Verdicts, tunings and the results of runs on the terminal."""

import shlex
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from warpsmith.agent.observer import Observer
from warpsmith.cli.screen import Screen
from warpsmith.evaluators import feedback
from warpsmith.evaluators.verdict import Verdict
from warpsmith.hardware import MODEL_ERROR
from warpsmith.runs.entries import Entry

if TYPE_CHECKING:
    from warpsmith.agent.result import Result
    from warpsmith.evaluators.step.report import Share
    from warpsmith.search_spaces.tuner import Trial, Tuning

_COLOURS = {"pass": "green", "fail": "red", "incomplete": "yellow", "error": "magenta"}


class Terminal(Screen, Observer):
    def __init__(self, as_json: bool) -> None:
        super().__init__(as_json)
        self._introduced: set[str] = set()
        self._last_judged: Entry | None = None

    def verdict(self, verdict: Verdict, indent: str = "") -> None:
        self.say(indent + feedback.headline(verdict), _COLOURS[verdict.verdict])
        for text in [feedback.describe_failure(verdict.failure)] if verdict.failure else feedback.notes(verdict):
            self.say(textwrap.indent(text, indent))
        for text in feedback.unreached(verdict) if not verdict.failure else ():
            self.say(indent + text, "dim")
        if verdict.undeclared and verdict.contract not in self._introduced:
            self._introduced.add(verdict.contract)
            lines = ["The contract leaves some of its domain undeclared:", *(f"  {n}" for n in verdict.undeclared)]
            self.say(textwrap.indent("\n".join(lines), indent), "yellow")

    def judged(self, entry: Entry, verdict: Verdict, promoted: bool) -> None:
        if entry is not self._last_judged:  # each run of a job has its own c0
            self._last_judged = entry
            self.say(f"\n{entry.id:4}{entry.reason}", "bold")
        self.verdict(verdict, "    ")
        if promoted and entry.parent:
            self.say(f"    {entry.id} is the new best", "bold green")

    def tried(self, trial: "Trial") -> None:
        self.status(f"tuning rows {trial.bucket}, after {feedback.format_config(trial.config)}")
        if trial.problem:
            self.say(
                f"    rows {trial.bucket}: {feedback.format_config(trial.config)} is infeasible: {trial.problem}", "dim"
            )

    def tuned(self, tuning: "Tuning") -> None:
        def time(trial: "Trial | None") -> str:
            return f"{trial.us:.2f}" if trial and trial.us else "fails"

        rows = [
            [
                b.bucket,
                str(len(b.trials)),
                time(b.before),
                time(b.best),
                feedback.format_config(b.best.config) if b.best else "",
            ]
            for b in tuning.buckets
        ]
        self.table(
            f"Tuning, in us {tuning.source} on {tuning.gpu}",
            ["rows", "trials", "before", "best", "configuration"],
            rows,
        )

    def ranked(self, setting: str, gpu: str, shares: Sequence["Share"]) -> None:
        rows = [[each.target, *(f"{us:.0f}" for us in (each.us, each.floor_us, each.saving_us))] for each in shares]
        title = f"One decode step at {setting}, in us estimated on {gpu}"
        self.table(title, ["target", "time", "floor", "could save"], rows)

    def ended(self, result: "Result", folder: Path) -> None:
        self.say(f"\nStopped: {result.stopped}.", "red" if result.status else "")
        if result.cases and result.start_us and result.best_us:
            times = [(each.case, each.start_us, each.best_us, each.floor_us) for each in result.cases]
            mean = ("geometric mean", result.start_us, result.best_us, result.floor_us)
            rows = [
                [case, f"{before:.2f}", f"{after:.2f}", f"{before / after:.2f}x", f"{floor:.2f}"]
                for case, before, after, floor in [*times, mean]
            ]
            title = f"The best kernel, {result.best}, in us {result.source} on {result.hardware}"
            self.table(title, ["case", "start", "best", "speed-up", "floor"], rows)
            if result.inside_model_error:
                self.say(
                    f"The whole gain is inside the timing model's error of {MODEL_ERROR:.0%}. "
                    f"Measure it before you rely on it: warpsmith kit {shlex.quote(str(folder))}",
                    "yellow",
                )
            self.say(
                f"\nIts files are in {folder / 'best'}; each candidate is a branch of {folder / 'candidates.git'}."
            )
        if result.proposer == "model":
            spent = result.spent
            dollars = "" if spent.dollars is None else f", ${spent.dollars:.2f}"
            failed = spent.requests - spent.steps
            steps = f"{spent.steps} steps" + f" and {failed} requests with no reply" * (failed > 0)
            self.say(f"Spent: {steps}, {spent.tokens:,} tokens{dollars}.")
        if result.status > 1 or result.stopped_by == "budget":
            self.say(f"Nothing is lost. To go on, run the command again with --run-dir {shlex.quote(str(folder))}")
