"""What a run knows of each candidate."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import pydantic

from warpsmith.evaluators.verdict import Gate, Outcome, Timing, Verdict
from warpsmith.runs.risks import Risk


class StoredTrial(pydantic.BaseModel):
    bucket: str
    config: dict[str, Any]
    us: float | None
    problem: str
    chosen: bool


class Measurement(pydantic.BaseModel):
    """What a kit found of one candidate. `us` is None unless it passed every case."""

    us: float | None
    problems: list[str]
    timings: list[Timing]


class Summary(pydantic.BaseModel):
    """As much of a verdict as a list of all candidates needs."""

    tier: str
    outcome: Outcome
    gate: Gate | None
    us: float | None
    gates_version: int = 1
    contract: str = ""
    counterexamples: int = 0
    timing_model: str = ""

    @classmethod
    def of(cls, verdict: Verdict) -> "Summary":
        gate, us = verdict.failure.gate if verdict.failure else None, verdict.us if verdict.timings else None
        given = verdict.model_dump(include={"tier", "gates_version", "contract", "counterexamples", "timing_model"})
        return cls(outcome=verdict.verdict, gate=gate, us=us, **given)


class Verdicts(Mapping[str, Verdict]):
    """The latest of each tier. One is parsed only when it is asked for: a long run has 100 MB of them."""

    def __init__(self) -> None:
        self.summaries: dict[str, Summary] = {}
        self._loaders: dict[str, Callable[[], Verdict]] = {}

    def put(self, summary: Summary, load: Callable[[], Verdict]) -> None:
        if summary.outcome != "pass" and summary.tier == "quick":  # an earlier full pass must not hide it
            self._loaders, self.summaries = {}, {}
        self._loaders[summary.tier], self.summaries[summary.tier] = load, summary

    def including(self, verdict: Verdict) -> "Verdicts":
        more = Verdicts()
        more.summaries, more._loaders = dict(self.summaries), dict(self._loaders)
        more.put(Summary.of(verdict), lambda: verdict)
        return more

    def __getitem__(self, tier: str) -> Verdict:
        return self._loaders[tier]()

    def __contains__(self, tier: object) -> bool:
        return tier in self.summaries

    def __iter__(self) -> Iterator[str]:
        return iter(self.summaries)

    def __len__(self) -> int:
        return len(self.summaries)


@dataclass
class Entry:
    """A candidate in the ledger."""

    id: str
    commit: str
    content: str
    parent: str | None
    author: str
    reason: str
    attempt: str | None = None
    approach: str = ""
    """Of one that passed: the mechanisms that its code uses."""
    length: int = 0
    risks: list[Risk] | None = None
    """Against its parent, as of its last verdict."""
    verdicts: Verdicts = field(default_factory=Verdicts, compare=False)
    tuned: str | None = None
    """The candidate that tuning this one gave, which may be itself."""
    trials: list[StoredTrial] = field(default_factory=list)
    """Of the tuning that gave this one."""
    measurement: Measurement | None = None
    timing_model: str = ""
    """Its run's."""

    @property
    def verdict(self) -> Verdict | None:
        return self.verdicts[self.summary.tier] if self.summary else None

    @property
    def summary(self) -> Summary | None:
        return self.verdicts.summaries.get("full") or self.verdicts.summaries.get("quick")

    @property
    def failed_on_gpu(self) -> bool:
        """In the latest kit that had it."""
        return bool(self.measurement and self.measurement.problems)

    @property
    def outcome(self) -> str:
        return "fail" if self.failed_on_gpu else self.summary.outcome if self.summary else "incomplete"

    def us(self, tier: str) -> float | None:
        """Only a time that can be compared with the run's others."""
        summary = self.verdicts.summaries.get(tier)
        return summary.us if summary and summary.timing_model == self.timing_model else None

    def comparable(self, tier: str) -> Verdict | None:
        """That verdict, if it has such times and the candidate has failed nothing."""
        return self.verdicts[tier] if self.outcome == "pass" and self.us(tier) else None

    @property
    def has_other_times(self) -> bool:
        return any(each.us and not self.us(tier) for tier, each in self.verdicts.summaries.items())

    @property
    def quick_us(self) -> float | None:
        """By the quick tier, which every candidate goes through."""
        return self.us("quick")
