"""How a search tells its caller what it is doing."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warpsmith.agent.result import Result
    from warpsmith.evaluators.step.report import Share
    from warpsmith.evaluators.verdict import Verdict
    from warpsmith.runs.entries import Entry
    from warpsmith.search_spaces.tuner import Trial, Tuning


class Observer:
    """It ignores everything; override what you want to hear of. Calls come from several threads."""

    def say(self, text: str, style: str = "") -> None:
        """A line that is worth keeping. `style` is one of rich's."""

    def status(self, text: str) -> None:
        """What is going on now."""

    def progress(self, done: int, total: int) -> None:
        """Of the cases of one verdict."""

    def judged(self, entry: "Entry", verdict: "Verdict", promoted: bool) -> None: ...

    def tried(self, trial: "Trial") -> None: ...

    def tuned(self, tuning: "Tuning") -> None: ...

    def ranked(self, setting: str, gpu: str, shares: Sequence["Share"]) -> None:
        """Before a whole decode step is optimized."""

    def ended(self, result: "Result", folder: Path) -> None:
        """After each run, with its folder as it was given."""
