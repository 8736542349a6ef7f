"""How far a run has come, and where each candidate stands in it."""

from dataclasses import dataclass

from warpsmith.evaluators.verdict import Timing, mean_us
from warpsmith.runs.entries import Entry
from warpsmith.runs.store import Run


@dataclass(frozen=True)
class Gain:
    """From the start to the best, as geometric means of the same cases, timed in the same way."""

    start_us: float
    best_us: float
    floor_us: float
    how: str

    @property
    def speedup(self) -> float:
        return self.start_us / self.best_us


def own_gain(run: Run) -> Gain | None:
    """By the run's full verdicts."""
    start, best = (entry and entry.comparable("full") for entry in (run.first, run.best))
    how = f"{run.header.source} on {run.header.gpu}"
    return Gain(start.us, best.us, best.floor_us, how) if start and best else None


def kit_gain(run: Run) -> Gain | None:
    """By the latest kit that measured both in full."""
    for record in reversed(run.ledger.events("measured")) if run.first and run.best else ():
        ranked = {each["id"]: each for each in record["ranking"] if each["us"]}
        start, best = (entry and ranked.get(entry.id) for entry in (run.first, run.best))
        if start and best:
            timings = [Timing.model_validate(each) for each in best["timings"]]
            floor = mean_us(each.model_copy(update={"us": each.floor_us}) for each in timings)
            return Gain(start["us"], best["us"], floor, f"measured on {record.get('card', {}).get('name', 'a GPU')}")
    return None


def places(run: Run) -> dict[str, str]:
    """Of those that the best or the fastest descends from. While a run goes on, the two often differ."""
    fastest = next((entry for entry in run.passed() if entry.quick_us), None)
    ahead = fastest and not (run.best and run.best.quick_us and run.best.quick_us <= (fastest.quick_us or 0))
    leading = {each.id: f"in {fastest.id}, which leads" for each in run.ancestry(fastest)} if fastest and ahead else {}
    return leading | ({each.id: "in the best" for each in run.ancestry(run.best)} if run.best else {})


def state_of(entry: Entry) -> str:
    return "failed on the GPU" if entry.failed_on_gpu else entry.outcome
