"""Progress, text and tables on the terminal. Text from a kernel, a model or a server is only ever printed as text."""

import sys
from typing import Self

from rich.console import Console
from rich.status import Status
from rich.table import Table
from rich.text import Text

from warpsmith.bundle.compiler import plain


class Screen:
    def __init__(self, as_json: bool) -> None:
        self._console = Console(stderr=as_json, markup=False, highlight=False, emoji=False)
        if not self._console.is_terminal:
            self._console.width = 160
        self._spinner = Status("starting", console=self._console)
        self._doing = ""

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

    def error(self, text: str) -> None:
        print(f"error: {plain(text)}", file=sys.stderr)

    def table(self, title: str, columns: list[str], rows: list[list[str]]) -> None:
        self.say(f"\n{title}", "bold")
        table = Table(*columns, box=None, pad_edge=False, header_style="dim")
        for row in rows:
            table.add_row(*(Text(plain(cell)) for cell in row))
        self._console.print(table)
