"""What an optimization gives back. It is also what `optimize --json` prints."""

from pathlib import Path

from pydantic import BaseModel, Field

from warpsmith.agent.budget import Budget
from warpsmith.agent.loop import Ending
from warpsmith.hardware import MODEL_ERROR
from warpsmith.runs.store import Run


class Spent(BaseModel):
    steps: int
    requests: int
    seconds: float
    tokens: int
    dollars: float | None
    """None where the model's prices are unknown."""


class CandidateRow(BaseModel):
    id: str
    verdict: str | None
    tier: str | None
    parent: str | None
    attempt: str | None
    approach: str | None
    commit: str
    reason: str


class CaseGain(BaseModel):
    case: str
    start_us: float
    best_us: float
    floor_us: float


class Result(BaseModel):
    """Times are geometric means over the full tier's timed cases, in microseconds."""

    target: str
    run_dir: Path
    proposer: str
    """model, replay, or none when the kernel is only tuned."""
    source: str
    """measured or estimated."""
    hardware: str
    start_us: float | None
    best_us: float | None
    floor_us: float | None
    inside_model_error: bool
    """The times are estimates, and the whole gain is too small for them to tell."""
    best: str | None
    """The best candidate's id. Its files are in `run_dir / "best"`."""
    cases: list[CaseGain]
    stopped: str
    stopped_by: str
    """budget, floor, done, error or interrupt."""
    spent: Spent
    candidates: list[CandidateRow]
    status: int = Field(exclude=True)
    """The command's exit status."""


def result_of(run: Run, budget: Budget, ending: Ending) -> Result:
    start, best = (entry.comparable("full") if entry else None for entry in (run.first, run.best))
    pairs = zip(start.timings, best.timings, strict=True) if start and best else ()
    spent = {what: budget.total(what) for what in Spent.model_fields}
    return Result(
        target=run.header.target,
        run_dir=run.folder.resolve(),
        proposer=ending.proposer,
        source=run.header.source,
        hardware=run.header.gpu,
        start_us=run.first.us("full") if run.first else None,
        best_us=best.us if best else None,
        floor_us=best.floor_us if best else None,
        inside_model_error=bool(
            start and best and run.header.source == "estimated" and 1 < start.us / best.us <= 1 + MODEL_ERROR
        ),
        best=run.best.id if run.best else None,
        cases=[CaseGain(case=a.case, start_us=a.us, best_us=b.us, floor_us=b.floor_us) for a, b in pairs],
        stopped=ending.reason,
        stopped_by=ending.cause,
        spent=Spent.model_validate(spent if budget.prices else spent | {"dollars": None}),
        candidates=[
            CandidateRow(
                id=entry.id,
                verdict=entry.outcome,
                tier=entry.summary.tier if entry.summary else None,
                parent=entry.parent,
                attempt=entry.attempt,
                approach=entry.approach,
                commit=entry.commit,
                reason=entry.reason,
            )
            for entry in run.listed()
        ],
        status=ending.status,
    )
