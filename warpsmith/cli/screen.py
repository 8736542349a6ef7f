"""Progress, text and tables on the terminal. Text from a kernel, a model or a server is only ever printed as text."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.status import Status
from rich.table import Table
from rich.text import Text

from warpsmith.bundle.compiler import plain

_QUIET_SECONDS = 30  # after which a log or a pipe, which has no spinner, gets a line
_BAR_WIDTH = 24


class Screen:
    def __init__(self, as_json: bool) -> None:
        self._console = Console(stderr=as_json, markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = 160
        self._spinner = Status("starting", console=self._console)
        self._doing, self._said_at = "", time.monotonic()

    def __enter__(self) -> Self:
        self._spinner.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._spinner.stop()

    def status(self, text: str) -> None:
        self._doing = plain(text)
        self._show(self._doing)

    def announce(self, text: str) -> None:
        """A status that stays on the screen."""
        self.say(text, "dim")
        self.status(text)

    def progress(self, done: int, total: int) -> None:
        self._show(f"{self._doing}, {done + 1} of {total}", ProgressBar(total, done, _BAR_WIDTH))

    def _show(self, status: str, *bar: ProgressBar) -> None:
        (line := Table.grid(padding=(0, 1))).add_row(*bar, Text(status))
        self._spinner.update(line)
        if not self._console.is_terminal and time.monotonic() > self._said_at + _QUIET_SECONDS:
            self.say(status)

    def say(self, text: str, style: str = "") -> None:
        self._said_at = time.monotonic()
        self._console.print(Text(plain(text), style), soft_wrap=True)

    def error(self, text: str) -> None:
        print(f"error: {plain(text)}", file=sys.stderr)

    def table(self, title: str, columns: list[str], rows: list[list[str]]) -> None:
        self.say(f"\n{title}", "bold")
        table = Table(*columns, box=None, pad_edge=False, header_style="dim")
        for row in rows:
            table.add_row(*(Text(plain(cell)) for cell in row))
        self._console.print(table)
