"""What the evaluator says of a candidate. These models are the JSON of `evaluate` and of the run ledger."""

import statistics
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, computed_field, field_validator

from warpsmith.emulator.findings import Finding
from warpsmith.evaluators.census import Site

Outcome = Literal["pass", "fail", "incomplete", "error"]
Gate = Literal["compile", "sync", "numerics", "coverage", "time"]
Source = Literal["estimated", "measured"]
GATES: tuple[Gate, ...] = ("compile", "sync", "numerics")
MIN_ESTIMATED_GAIN = 1.005
GATES_VERSION = 2
"""It rises whenever the gates begin to refuse a kernel that they passed. Older passes are then outdated."""


class TimeShare(BaseModel):
    cause: str
    line: int
    """Of kernel.py; 0 if the time belongs to no line."""
    us: float
    calls: list[str] = []
    """The way to it, as file:line from the kernel's own body down through its helpers."""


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


class Counts(BaseModel):
    """Of one rank. No constant of the timing model enters them."""

    launches: int
    hbm_bytes: int
    nvlink_bytes: int
    round_trips: int
    """To global memory, each waiting for the last."""
    hops: int
    """From rank to rank, likewise."""

    def __str__(self) -> str:
        launches = f"{self.launches} launch{'es' * (self.launches != 1)}"
        trips = f"{self.round_trips} round trip{'s' * (self.round_trips != 1)}"
        hops = f", {self.hops} hop{'s' * (self.hops != 1)} with {self.nvlink_bytes / 1e6:.2f} MB" * bool(self.hops)
        return f"{launches}, {self.hbm_bytes / 1e6:.2f} MB of HBM, {trips}{hops}"


class Profile(BaseModel):
    """Always an estimate, also beside a measured time."""

    us: float
    counts: Counts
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
    card: str = ""
    """Of a measured time: the product's own name."""
    code: str = ""
    """Of a measured time: the beginning of the bundle's fingerprint."""
    interval_us: tuple[float, float] | None = None
    """The 95% confidence interval of a measured time."""
    baselines: dict[str, float] = {}
    speedup_intervals: dict[str, tuple[float, float]] = {}
    """Of the measured speed-up over each baseline, from their interleaved rounds."""
    scenarios: dict[str, float] = {}
    """Of an estimate: the time under each plausible set of constants."""
    baseline_scenarios: dict[str, dict[str, float]] = {}

    @property
    def range_us(self) -> tuple[float, float] | None:
        return (min(times), max(times)) if (times := self.scenarios.values()) else self.interval_us

    def add_baseline(self, name: str, other: "Timing") -> None:
        """Of estimates."""
        self.baselines[name], self.baseline_scenarios[name] = other.us, other.scenarios


class Store(NamedTuple):
    """The instructions of one line that write to memory, behind one branch."""

    file: str
    line: int
    branch: int
    """Its line in kernel.py, or 0. It tells the calls of one helper apart."""


class Coverage(BaseModel):
    """Lines of kernel.py, and stores: those with an instruction that ran, and those with one that did not."""

    lines_run: set[int] = set()
    lines: set[int] = set()
    stores_run: set[Store] = set()
    stores: set[Store] = set()

    def __or__(self, other: "Coverage") -> "Coverage":
        return Coverage.model_construct(**{name: value | getattr(other, name) for name, value in self})

    @property
    def unreached_stores(self) -> list[Store]:
        return sorted(self.stores - self.stores_run)


class CaseResult(BaseModel):
    case: str
    hidden: bool = False
    captured: bool = False
    """Its values come from the user's model, and what is said of a failure may show them."""
    config: dict[str, Any] = {}
    outcome: Outcome = "pass"
    gate: Gate | None = None
    """The gate that it did not pass."""
    problem: str = ""
    call: str = ""
    """Which of its calls that was, in words."""
    findings: list[Finding] = []
    warnings: list[str] = []
    worst_error: float | None = None
    """The largest numerical error as a share of its bound, if finite."""
    fingerprint: str = ""
    triggers_early: bool = False
    """It triggers before its PDL wait. That is legal, but a foreign kernel after it may not expect it."""
    unchecked: list[str] = []
    """What the emulator could not run. The user accepted the case on the GPU's numerics and compute-sanitizer."""
    census: list[Site] | None = None
    """Of a timed case."""
    timing: Timing | None = None
    profile: Profile | None = None
    coverage: Coverage | None = None
    """Only until the verdict has merged it."""
    counterexample: dict[str, Any] | None = None
    """If it did not pass, and another seed might have: the fields of a Case that repeats its calls."""

    @field_validator("census", mode="before")
    @classmethod
    def _from_lines(cls, stored: Any) -> Any:
        """The first gates kept only the lines of each guard and approximation."""
        if not isinstance(stored, dict):
            return stored
        return [Site(opcode, line, "" if line else "?", 0) for opcode, lines in stored.items() for line in lines]

    def stopped(self, gate: Gate, outcome: Outcome, problem: str) -> "CaseResult":
        return self.model_copy(update={"gate": gate, "outcome": outcome, "problem": problem, "timing": None})


class Verdict(BaseModel):
    target: str
    gpu: str
    tier: Literal["quick", "full"]
    seed: int
    cases: list[CaseResult]
    """Those that ran. The first one that does not pass ends the evaluation."""
    gates_version: int = 1
    contract: str = ""
    """The hash of the source that it was given under."""
    timing_model: str = ""
    """The hash of all but the kernel that its times depend on. Only times with the same one can be compared."""
    counterexamples: int = 0
    """How many of its run's it had to pass."""
    unreached: list[int] = []
    """The lines of kernel.py whose instructions no call reached."""
    undeclared: list[str] = []
    """What the contract leaves out of its domain."""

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
        gates: dict[str, str] = {
            gate: "pass" if i < stop else self.verdict if i == stop else "skipped" for i, gate in enumerate(GATES)
        }
        return {**gates, "sync": "skipped"} if self.unchecked and gates["sync"] == "pass" else gates

    @property
    def unchecked(self) -> list[str]:
        return list(dict.fromkeys(what for case in self.cases for what in case.unchecked))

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


def mean_us(timings: Iterable[Timing]) -> float:
    return statistics.geometric_mean(timing.us for timing in timings)


def worst_speedup(timings: list[Timing], baseline: str) -> float:
    """Of estimates: the least, over the sets of constants, of the geometric mean over the cases."""

    def speedup(timing: Timing, scenario: str | None) -> float:
        theirs = timing.baseline_scenarios.get(baseline, {})
        if scenario in theirs and scenario in timing.scenarios:
            return theirs[scenario] / timing.scenarios[scenario]
        return timing.baselines[baseline] / timing.us

    scenarios = (None, *timings[0].scenarios)
    return min(statistics.geometric_mean(speedup(timing, each) for timing in timings) for each in scenarios)


def beats(timings: list[Timing], baseline: str) -> bool:
    """Baselines are timed beside the candidate, so the two always have one source and one GPU."""
    if timings[0].source == "measured":  # a win within the noise is no win
        return statistics.geometric_mean(timing.speedup_intervals[baseline][0] for timing in timings) > 1
    gain = statistics.geometric_mean(timing.baselines[baseline] / timing.us for timing in timings)
    return gain > MIN_ESTIMATED_GAIN and worst_speedup(timings, baseline) >= 1 - 1e-9
