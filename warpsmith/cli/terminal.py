"""Progress and results on the terminal. Text from a kernel or a model is only ever printed as text."""

import textwrap
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.status import Status
from rich.table import Table
from rich.text import Text

from warpsmith.bundle.compiler import plain
from warpsmith.evaluators import feedback
from warpsmith.evaluators.verdict import Verdict
from warpsmith.runs.store import Entry

if TYPE_CHECKING:
    from warpsmith.search_spaces.tuner import Trial, Tuning

_COLOURS = {"pass": "green", "fail": "red", "incomplete": "yellow", "error": "magenta"}


class Terminal:
    def __init__(self, as_json: bool) -> None:
        self._console = Console(stderr=as_json, markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = 160
        self._spinner = Status("starting", console=self._console)
        self._doing = ""
        self._introduced: set[str] = set()

    def __enter__(self) -> Self:
        self._spinner.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._spinner.stop()

    def status(self, text: str) -> None:
        self._doing = plain(text)
        self._spinner.update(Text(self._doing))

    def progress(self, done: int, total: int) -> None:
        self._spinner.update(Text(f"{self._doing}, case {done + 1} of {total}"))

    def say(self, text: str, style: str = "") -> None:
        self._console.print(Text(plain(text), style), soft_wrap=True)

    def table(self, title: str, columns: list[str], rows: list[list[str]]) -> None:
        self.say(f"\n{title}", "bold")
        table = Table(*columns, box=None, pad_edge=False, header_style="dim")
        for row in rows:
            table.add_row(*(Text(plain(cell)) for cell in row))
        self._console.print(table)

    def verdict(self, verdict: Verdict, indent: str = "") -> None:
        self.say(indent + feedback.headline(verdict), _COLOURS[verdict.verdict])
        for text in [feedback.describe_failure(verdict.failure)] if verdict.failure else feedback.notes(verdict):
            self.say(textwrap.indent(text, indent))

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
