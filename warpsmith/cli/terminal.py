"""Verdicts and tunings on the terminal."""

import textwrap
from typing import TYPE_CHECKING

from warpsmith.cli.screen import Screen
from warpsmith.evaluators import feedback
from warpsmith.evaluators.verdict import Verdict
from warpsmith.runs.entries import Entry

if TYPE_CHECKING:
    from warpsmith.search_spaces.tuner import Trial, Tuning

_COLOURS = {"pass": "green", "fail": "red", "incomplete": "yellow", "error": "magenta"}


class Terminal(Screen):
    def __init__(self, as_json: bool) -> None:
        super().__init__(as_json)
        self._introduced: set[str] = set()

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
        if entry.id not in self._introduced:
            self._introduced.add(entry.id)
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
