"""What the evaluator says of a candidate. These models are the JSON of `evaluate` and of the run ledger."""

import statistics
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from warpsmith.emulator.findings import Finding

Outcome = Literal["pass", "fail", "incomplete", "error"]
Gate = Literal["compile", "sync", "numerics", "time"]
Source = Literal["estimated", "measured"]
GATES: tuple[Gate, ...] = ("compile", "sync", "numerics")
MIN_ESTIMATED_GAIN = 1.005


class TimeShare(BaseModel):
    cause: str
    line: int
    """Of kernel.py; 0 if the time belongs to no line."""
    us: float


class AccessProfile(BaseModel):
    line: int
    kind: str
    bytes: int
    l2_bytes: int
    efficiency: float
    """The sectors or bank passes that it needs, over those that it takes."""


class LaunchProfile(BaseModel):
    blocks: int
    threads: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    blocks_per_sm: int


class Profile(BaseModel):
    """Always an estimate, also beside a measured time."""

    us: float
    hbm_bytes: int
    instructions: int
    shares: list[TimeShare]
    accesses: list[AccessProfile]
    launches: list[LaunchProfile]


class Timing(BaseModel):
    case: str
    us: float
    floor_us: float
    source: Source
    hardware: str
    interval_us: tuple[float, float] | None = None
    """The 95% confidence interval of a measured time."""
    baselines: dict[str, float] = {}
    speedup_interval: tuple[float, float] | None = None
    """Over the rival that was interleaved with it."""


class CaseResult(BaseModel):
    case: str
    hidden: bool = False
    config: dict[str, Any] = {}
    outcome: Outcome = "pass"
    gate: Gate | None = None
    """The gate that it did not pass."""
    problem: str = ""
    findings: list[Finding] = []
    warnings: list[str] = []
    worst_error: float | None = None
    """The largest numerical error as a share of its bound, if finite."""
    fingerprint: str = ""
    timing: Timing | None = None
    profile: Profile | None = None

    def stopped(self, gate: Gate, outcome: Outcome, problem: str) -> "CaseResult":
        return self.model_copy(update={"gate": gate, "outcome": outcome, "problem": problem, "timing": None})


class Verdict(BaseModel):
    target: str
    gpu: str
    tier: Literal["quick", "full"]
    seed: int
    cases: list[CaseResult]
    """Those that ran. The first one that does not pass ends the evaluation."""

    @property
    def failure(self) -> CaseResult | None:
        return next((case for case in self.cases if case.outcome != "pass"), None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Outcome:
        return self.failure.outcome if self.failure else "pass"

    @computed_field  # type: ignore[prop-decorator]
    @property
    def gates(self) -> dict[str, str]:
        failure = self.failure
        stop = GATES.index(failure.gate) if failure and failure.gate in GATES else len(GATES)
        return {gate: "pass" if i < stop else self.verdict if i == stop else "skipped" for i, gate in enumerate(GATES)}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def timings(self) -> list[Timing]:
        return [] if self.failure else [case.timing for case in self.cases if case.timing]

    @property
    def us(self) -> float:
        """The score of a candidate that passed: the geometric mean over its timed cases."""
        return mean_us(self.timings)

    @property
    def floor_us(self) -> float:
        return statistics.geometric_mean(timing.floor_us for timing in self.timings)

    def beats(self, rival: "Verdict") -> bool:
        """Both must have passed the same tier. A measured win needs the two to have been interleaved."""
        return is_faster(self.timings, rival.timings)


def mean_us(timings: Iterable[Timing]) -> float:
    return statistics.geometric_mean(timing.us for timing in timings)


def is_faster(timings: list[Timing], rival: list[Timing]) -> bool:
    if len({(timing.source, timing.hardware) for timing in (*timings, *rival)}) != 1:
        raise ValueError("times from different sources or GPUs cannot be compared")
    if timings[0].source == "estimated":
        return mean_us(timings) * MIN_ESTIMATED_GAIN < mean_us(rival)
    return statistics.geometric_mean((timing.speedup_interval or (1, 1))[0] for timing in timings) > 1
