"""The result of tuning drafts: vLLM's settings, how they were chosen, and what an export takes from them."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import pydantic

from warpsmith.errors import InputError
from warpsmith.schema import read_stored
from warpsmith.search_spaces.drafts import (
    FAST_ROWS,
    MAX_DRAFTS,
    Backend,
    Choice,
    Goal,
    Shape,
    best_of,
    graphs,
    schedule,
)
from warpsmith.targets.candidate import Candidate

FORMAT_VERSION, FILE = 1, "draft.json"
Tiles = dict[str, dict[str, dict[str, Any]]]
"""By target and row bucket, as in tuned.json."""
_OURS_TO_SET = (
    "num_speculative_tokens",
    "num_speculative_tokens_per_batch_size",
    "synthetic_acceptance_length",
    "synthetic_acceptance_rates",
)


class Plan(pydantic.BaseModel):
    format: int = FORMAT_VERSION
    summary: str
    source: Literal["estimated", "measured", "predicted"]
    """`predicted` joins measured step times with acceptance from elsewhere."""
    synthetic_acceptance: bool
    inputs: dict[str, str]
    """Where each came from."""
    objective: str
    backend: Backend
    gpu: str | None = None
    tp: int | None = None
    drafts: int
    speculative_config: dict[str, Any] | None
    """None if no speculation is best."""
    compilation_config: dict[str, Any]
    rows: list[int]
    """Of the captured steps that our kernels can take."""
    tps: float
    speedup: float | None
    """Over no speculation."""
    best: Choice
    trials: list[Choice]
    tiles: Tiles = {}
    notes: list[str] = []
    gpu_hours: float | None = None

    @pydantic.computed_field  # type: ignore[prop-decorator]
    @property
    def arguments(self) -> str:
        flags = {"--speculative-config": self.speculative_config, "--compilation-config": self.compilation_config}
        return " ".join(f"{flag} {shlex.quote(json.dumps(value))}" for flag, value in flags.items() if value)

    @property
    def label(self) -> str:
        return f"{self.drafts} drafts, {self.source}" + ", with SYNTHETIC acceptance" * self.synthetic_acceptance

    def entry(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"trials", "tiles"})

    def require_fit(self, **given: object) -> None:
        for name, value in given.items():
            if None not in (value, own := getattr(self, name)) and value != own:
                raise InputError(f"the draft plan is for {name} = {own}, and --{name} is {value}")
        if self.drafts > MAX_DRAFTS or not self.rows:
            raise InputError(f"our kernels take at most {MAX_DRAFTS} drafts and {FAST_ROWS} rows; the plan has more")

    def tiled(self, target: str, candidate: Candidate) -> Candidate:
        for bucket, entry in self.tiles.get(target, {}).items():
            candidate = candidate.with_config(str(self.gpu), bucket, entry["config"], entry["source"])
        return candidate


def read_plan(path: Path) -> Plan:
    return read_stored(path / FILE if path.is_dir() else path, Plan, "a result of `warpsmith draft`")


def speculative_config(
    base: Mapping[str, Any], shapes: Sequence[Shape], options: Mapping[str, str]
) -> dict[str, Any] | None:
    """Never with the synthetic sampler, whose output is not the model's."""
    if not (block := shapes[0].block):
        return None
    config = {key: value for key, value in base.items() if key not in _OURS_TO_SET and value != "synthetic"}
    config |= {"num_speculative_tokens": block, **options}
    if any(shape.drafts != block for shape in shapes):
        config["num_speculative_tokens_per_batch_size"] = schedule(shapes)
    return config


def compilation_config(shapes: Sequence[Shape]) -> dict[str, Any]:
    return {"decode_cudagraph_capture_request_sizes": sorted({each.batch for each in graphs(shapes)})}


def make_plan(goal: Goal, base: Mapping[str, Any], trials: Sequence[Choice], best: Choice, **fields: Any) -> Plan:
    shapes, plain = best.shapes(), next((each.tps for each in trials if not each.block), None)
    rows = sorted({each.rows for each in graphs(shapes) if goal.backend == "stock" or not each.is_off})
    assert best.tps and best is best_of(trials)
    plan = Plan(
        summary="",
        objective=goal.objective,
        backend=goal.backend,
        drafts=best.block,
        tps=best.tps,
        best=best,
        speedup=plain and best.tps / plain,
        trials=list(trials),
        rows=[each for each in rows if each <= FAST_ROWS],
        speculative_config=speculative_config(base, shapes, best.options),
        compilation_config=compilation_config(shapes),
        **fields,
    )
    rate = f"{best.tps:.1f} tok/s {'in total' if goal.objective == 'total' else 'per user'}, {plan.source}"
    gain = f", {plan.speedup:.2f}x no speculation" if plan.speedup else ""
    count = f"{best.block} drafts are" if best.block > 1 else "1 draft is"
    plan.summary = f"{count} best: {rate}{gain}." if best.block else f"No speculation is best: {rate}."
    if sum(bool(each.points) for each in trials) == 1:
        plan.summary = f"Only {best.block} drafts could be timed, so nothing was compared: {rate}."
    plan.summary += " Acceptance is SYNTHETIC." * plan.synthetic_acceptance
    if slow := [str(p.batch) for p in best.points if goal.backend == "latency_specialized" and not p.fast_path]:
        plan.notes.append(
            f"Batch {', '.join(slow)} leaves the fast path: its drafts are off, or it has over {FAST_ROWS} rows."
        )
    return plan
