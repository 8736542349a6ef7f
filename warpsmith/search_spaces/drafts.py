"""The space of speculative settings, and the Optuna study that chooses among them from step times."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import optuna
import pydantic

optuna.logging.set_verbosity(optuna.logging.ERROR)
Backend = Literal["latency_specialized", "stock"]
MAX_DRAFTS, FAST_ROWS = 7, 64
"""Of `latency_specialized`."""
_LARGEST_GRAPH = 256


@dataclass(frozen=True)
class Goal:
    batches: Mapping[int, float]
    """Ascending, each with its share of the time."""
    objective: Literal["per-user", "total"] = "per-user"
    backend: Backend = "latency_specialized"
    max_drafts: int = MAX_DRAFTS
    max_token_ms: float = math.inf
    max_step_ms: float = math.inf


@dataclass(frozen=True)
class Shape:
    """One batch size under a choice."""

    batch: int
    drafts: int
    block: int
    """num_speculative_tokens. The drafter computes that many whatever is verified."""

    @property
    def rows(self) -> int:
        return self.batch * (self.drafts + 1)

    @property
    def is_off(self) -> bool:
        """The server speculates, but not at this batch size."""
        return bool(self.block) and not self.drafts

    def has_fast_path(self, backend: Backend) -> bool:
        """With drafts turned off for its range, vLLM takes its stock forward."""
        return backend == "latency_specialized" and self.rows <= FAST_ROWS and not self.is_off


class Point(pydantic.BaseModel):
    batch: int
    drafts: int
    rows: int
    tokens_a_step: float
    step_ms: float
    """The drafter's time included."""
    fast_path: bool

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def user_tps(self) -> float:
        return 1e3 * self.tokens_a_step / self.step_ms

    def within(self, goal: Goal) -> bool:
        return self.step_ms <= goal.max_step_ms and 1e3 / self.user_tps <= goal.max_token_ms


class Choice(pydantic.BaseModel):
    block: int
    options: dict[str, str] = {}
    points: list[Point] = []
    tps: float | None = None
    """The objective. None if it is infeasible."""
    problem: str = ""

    def shapes(self) -> list[Shape]:
        return [Shape(point.batch, point.drafts, self.block) for point in self.points]


def point_at(shape: Shape, backend: Backend, tokens: float, step_ms: float) -> Point:
    fast = shape.has_fast_path(backend)
    return Point(
        batch=shape.batch, drafts=shape.drafts, rows=shape.rows, tokens_a_step=tokens, step_ms=step_ms, fast_path=fast
    )


def judged(goal: Goal, block: int, points: Sequence[Point], options: Mapping[str, str] | None = None) -> Choice:
    choice = Choice(block=block, points=list(points), options=dict(options or {}))
    if late := next((point for point in points if not point.within(goal)), None):
        choice.problem = (
            f"at batch {late.batch} a step takes {late.step_ms:.3g} ms and a token {1e3 / late.user_tps:.3g} ms, "
            "which is over the latency bound"
        )
    else:
        users = (lambda point: point.batch) if goal.objective == "total" else (lambda point: 1)
        choice.tps = sum(goal.batches[p.batch] * users(p) * p.user_tps for p in points) / sum(goal.batches.values())
    return choice


def best_of(choices: Sequence[Choice]) -> Choice | None:
    """Of equals, the one with fewer drafts."""
    return max((each for each in choices if each.tps), key=lambda each: (each.tps, -each.block), default=None)


def search(goal: Goal, rates: Sequence[float], step_ms: Callable[[Shape], float | None]) -> list[Choice]:
    """A choice for each count up to the last position of `rates`. `step_ms` gives None where it has no time.

    Given the count, the batch sizes do not affect each other, so each simply takes its best.
    """
    counts, choices = range(min(goal.max_drafts, len(rates)) + 1), list[Choice]()

    def best_point(batch: int, block: int) -> Point | None:
        drafts = sorted({0, block}) if goal.backend == "latency_specialized" else range(block + 1)
        shapes = [Shape(batch, each, block) for each in drafts]
        points = [point_at(s, goal.backend, 1 + sum(rates[: s.drafts]), ms) for s in shapes if (ms := step_ms(s))]
        return max(points, key=lambda point: (point.within(goal), point.user_tps), default=None)

    def objective(trial: optuna.Trial) -> float:
        block = trial.suggest_int("drafts", 0, counts[-1])
        points = {batch: best_point(batch, block) for batch in goal.batches}
        if untimed := [batch for batch, point in points.items() if not point]:
            choices.append(Choice(block=block, problem=f"there is no step time at batch {untimed[0]}"))
        else:
            choices.append(judged(goal, block, list(filter(None, points.values()))))
        if choices[-1].tps and not any(point.drafts == block for point in choices[-1].points):
            choices[-1].tps, choices[-1].problem = None, "no batch size gains by it"
        trial.set_constraint("bounds", float(choices[-1].tps is None))
        return choices[-1].tps or 0

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.GridSampler({"drafts": counts}))
    study.optimize(objective, n_trials=len(counts))
    return sorted(choices, key=lambda choice: choice.block)


def schedule(shapes: Sequence[Shape]) -> list[list[int]]:
    """As num_speculative_tokens_per_batch_size. A batch size stands for those down to the one before it."""
    ranges: list[list[int]] = []
    for shape in shapes:
        if ranges and ranges[-1][2] == shape.drafts:
            ranges[-1][1] = shape.batch
        else:
            ranges.append([ranges[-1][1] + 1 if ranges else 1, shape.batch, shape.drafts])
    return ranges


def graphs(shapes: Sequence[Shape]) -> list[Shape]:
    """The batch sizes to capture: the user's, and the powers of two, each as the schedule runs it."""
    sizes = {shape.batch for shape in shapes} | {1 << bits for bits in range(_LARGEST_GRAPH.bit_length())}
    owners = {size: next((shape for shape in shapes if size <= shape.batch), shapes[-1]) for size in sorted(sizes)}
    return [Shape(size, owner.drafts, owner.block) for size, owner in owners.items()]
