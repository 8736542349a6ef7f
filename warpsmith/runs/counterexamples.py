"""The calls that any candidate of a run has failed. All later ones must pass them, and so must an export.

They have a log of their own, since an export adds to it while the run may be going on.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from warpsmith.runs.log import Log, append_shared

FILE = "counterexamples.jsonl"


def read(folder: Path) -> list[dict[str, Any]]:
    """Each is the fields of a Case."""
    return [record["case"] for record in Log(folder / FILE, writable=False).records]


def keep(folder: Path, cases: Iterable[Mapping[str, Any] | None]) -> None:
    for case in filter(None, cases):
        if case not in read(folder):
            append_shared(folder / FILE, case=case)
