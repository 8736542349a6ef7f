"""The proposer without a model: it replays a target's shipped series of model-written patches.

Only the proposals are replayed. Every gate, every time and the tuner run live.
"""

import subprocess
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pydantic

from warpsmith.agent.budget import Budget, Stop
from warpsmith.agent.controller import RunController
from warpsmith.errors import InputError
from warpsmith.files import read_text
from warpsmith.targets.candidate import KERNEL, SPACE, Candidate
from warpsmith.targets.target import Target

AUTHOR = "replayed model-written patch"


class Patch(pydantic.BaseModel, extra="forbid"):
    file: str
    reason: str
    dead_end: bool = False
    """The next patch applies to this one's parent."""
    planted: bool = False
    """It was written to be wrong, to show a gate at work."""
    tune: bool = False
    """Its defaults say little of it, so it is tuned whatever its time."""


@dataclass(frozen=True)
class Series:
    start: Candidate
    steps: list[tuple[Patch, Candidate]]


def load_series(target: Target) -> Series | None:
    """None if the target has none, or if its kernel.py has been edited since: the series would ignore that.

    For a target that has no kernel, the first patch applies to empty files.
    """
    folder = target.series
    if not (index := folder / "series.toml").is_file():
        return None
    try:
        patches = [Patch.model_validate(item) for item in tomllib.loads(read_text(index))["patches"]]
    except (ValueError, KeyError) as error:
        raise InputError(f"{index}: {error}") from None
    start = Candidate.from_folder(folder) if target.has_kernel else target.candidate()
    current = start if target.has_kernel else Candidate("", "")
    steps = []
    for patch in patches:
        steps.append((patch, _apply(folder / patch.file, current)))
        current = current if patch.dead_end else steps[-1][1]
    shipped = target.candidate()
    unedited = not target.has_kernel or (current.kernel, current.space) == (shipped.kernel, shipped.space)
    return Series(start, steps) if unedited else None


def _apply(patch: Path, candidate: Candidate) -> Candidate:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, KERNEL).write_text(candidate.kernel, encoding="utf-8")
        Path(folder, SPACE).write_text(candidate.space, encoding="utf-8")
        command = ["git", f"--git-dir={folder}/none", "apply", "-"]  # so that it ignores any repository around it
        done = subprocess.run(command, cwd=folder, input=read_text(patch).encode(), capture_output=True)
        if done.returncode:
            raise InputError(f"{patch} does not apply: {done.stderr.decode(errors='replace').strip()}")
        return Candidate.from_folder(Path(folder))


def replay(series: Series, controller: RunController, budget: Budget) -> Stop:
    """On a resumed run, the patches that the ledger has cost nothing."""
    parent = controller.run.start
    for patch, candidate in series.steps:
        entry = controller.run.find(candidate)
        if not entry:
            if reason := budget.exhausted():
                return Stop("budget", reason)
            entry = controller.submit(candidate, parent, AUTHOR, "[planted fault] " * patch.planted + patch.reason)
            budget.spend(steps=1)
        if entry.outcome == "pass" and not controller.run.best:  # the first kernel, which gains are counted from
            controller.judge(entry, full=True)
        if patch.tune and controller.trials and entry.outcome == "pass" and not entry.tuned:
            controller.tune(entry, controller.trials, budget.deadline)
        parent = parent if patch.dead_end else entry
    return Stop("done", "the series is replayed to its end")
