"""The files that a model may read. It names one of a fixed list, so no path of its own ever reaches the disk.

A contract that is written in full is not among them: it holds the hidden cases.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from warpsmith.agent.dsl_search import dsl_folder
from warpsmith.agent.working_copy import Refused, WorkingCopy
from warpsmith.errors import unknown
from warpsmith.files import read_text
from warpsmith.sources import path_of
from warpsmith.targets.candidate import KERNEL, SPACE
from warpsmith.targets.library import installed_device_code
from warpsmith.targets.target import CONTRACT

SHOWN_LINES, SHOWN_MATCHES = 400, 40


def numbered(text: str, first: int = 1, last: int | None = None) -> str:
    return "\n".join(f"{number:4} {line}" for number, line in enumerate(text.split("\n")[first - 1 : last], first))


@cache
def _dsl_files() -> dict[str, Path]:
    """Without the generated bindings of MLIR."""
    root = dsl_folder()
    files = {file.relative_to(root.parent).as_posix(): file for file in sorted(root.rglob("*.py"))}
    return {name: file for name, file in files.items() if not name.startswith("cutlass/_mlir/")}


class Shelf:
    def __init__(self, working: WorkingCopy) -> None:
        run, contract = working.controller.run, working.controller.evaluator.contract
        self.modules = {**installed_device_code(), **run.library.device}
        texts = {KERNEL: working.candidate.kernel, SPACE: working.candidate.space}
        texts |= {CONTRACT: contract.source} if contract.operator else {}
        texts |= {path_of(name): text for name, text in self.modules.items()}
        self._files: dict[str, Callable[[], str]] = {name: partial(str, text) for name, text in texts.items()}
        self._files |= {name: partial(read_text, file) for name, file in _dsl_files().items()}
        self._earlier = {
            f"{entry.id}/{name}": partial(lambda entry, name: run.candidate(entry).files()[name], entry, name)
            for entry in run.listed()
            for name in (KERNEL, SPACE)
        }

    def read(self, name: str, first: int, last: int) -> str:
        name, files = name.strip().removeprefix("./"), self._files | self._earlier
        if text_of := files.get(name) or files.get(path_of(name)):
            count = (text := text_of()).count("\n") + 1
            end = min(last, count if name in (KERNEL, SPACE) else first + SHOWN_LINES - 1)
            return numbered(text, first, max(end, 0)) + f"\nIt has {count} lines." * (end < count or first > count)
        folder = f"{name.strip('/')}/".lstrip("/")
        inside = [each.removeprefix(folder) for each in self._files if each.startswith(folder)]
        if not inside:
            raise Refused(unknown("file", name, files).partition("; choose")[0] + '. Read "/" for a list')
        listed = (each if folder.startswith("warpsmith") else "".join(each.partition("/")[:2]) for each in inside)
        return "\n".join(folder + each for each in dict.fromkeys(listed))

    def grep(self, text: str, under: str) -> str:
        wanted = text.lower()
        texts = ((name, text_of()) for name, text_of in self._files.items() if name.startswith(under.lstrip("/")))
        found = [
            f"{name}:{number}: {line.strip()[:200]}"
            for name, whole in texts
            if wanted in whole.lower()
            for number, line in enumerate(whole.split("\n"), 1)
            if wanted in line.lower()
        ]
        more = [f"and {len(found) - SHOWN_MATCHES} more; narrow the text or `under`"] * (len(found) > SHOWN_MATCHES)
        return "\n".join([*found[:SHOWN_MATCHES], *more]) or "Nothing matches. The text is taken literally."
