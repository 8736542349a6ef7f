"""The corpus's points, and what the timing model makes of each."""

import csv
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from timing_corpus import patterns
from warpsmith.evaluators.cache import Cache, code_version
from warpsmith.evaluators.timing.constants import centre
from warpsmith.evaluators.timing.estimate import Steady
from warpsmith.evaluators.timing.recipes import TAPE_CODE, Recipe, Recorder
from warpsmith.evaluators.timing.replay import Replay
from warpsmith.evaluators.timing.tape import Tape
from warpsmith.files import cache_folder, digest
from warpsmith.hardware import GPUS
from warpsmith.models.kimi_k3.model import MODEL
from warpsmith.targets import upstream

FOLDER = Path(__file__).parent
FLUSHED = ("kda",)
"""Their authors flushed the L2 before each call, so it overlaps no other, and even its code comes from HBM."""


class Point(NamedTuple):
    family: str
    parameters: str
    us: float
    card: str

    @property
    def arguments(self) -> tuple[int | str, ...]:
        values = (each.partition("=")[2] for each in self.parameters.split())
        return tuple(int(each) if each.isdigit() else each for each in values)

    @property
    def recipe(self) -> Recipe | None:
        return (
            None if self.family in patterns.FAMILIES else Recipe("timing_corpus.launches", self.family, self.arguments)
        )


class Estimate(NamedTuple):
    us: float
    hbm_bytes: float


def points() -> list[Point]:
    with (FOLDER / "points.csv").open() as file:
        return [Point(row["family"], row["parameters"], float(row["us"]), row["card"]) for row in csv.DictReader(file)]


def recorder() -> Recorder:
    python = upstream.vllm_python()
    assert python, f"set ${upstream.VARIABLE}, or run make test-vllm once"
    sources = [FOLDER / "launches.py", *MODEL.folder.glob("upstream/step/*.py")]
    return Recorder(python, GPUS["gb300"], Cache(cache_folder()), FOLDER.parent, sources)


def estimates(point: Point, changes: Sequence[Mapping[str, float]] = ({},)) -> list[Estimate]:
    """One for each set of changes to the constants of its card."""
    gpus = [replace(GPUS[point.card], **each) for each in changes]  # type: ignore[arg-type]

    def whole(replay: Replay, tape: Tape) -> Estimate:
        outcome = replay.outcome(replay.add(tape)[-1])
        return Estimate(outcome.end + replay.scenario.gpu.boundary_us, outcome.hbm_read + outcome.hbm_written)

    if point.recipe:
        tape = recorder().tape(point.recipe)
        if point.family in FLUSHED:
            return [whole(Replay(centre(gpu)), tape) for gpu in gpus]
        return [Estimate(steady.us, steady.hbm_bytes) for steady in (Steady(centre(gpu), tape) for gpu in gpus)]

    short, long, scale = _runs(point)
    pairs = ((whole(Replay(centre(gpu)), long), whole(Replay(centre(gpu)), short)) for gpu in gpus)
    return [Estimate(scale * (more.us - less.us), scale * (more.hbm_bytes - less.hbm_bytes)) for more, less in pairs]


def _runs(point: Point) -> patterns.Runs:
    key, make = (
        digest("pattern", code_version(*TAPE_CODE), Path(patterns.__file__).read_bytes(), point),
        patterns.FAMILIES[point.family],
    )
    return patterns.Runs(
        *pickle.loads(Cache(cache_folder()).get(key, lambda: pickle.dumps(make(GPUS[point.card], *point.arguments))))
    )
