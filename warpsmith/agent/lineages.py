"""The state of a campaign, which is rebuilt from the ledger, and the rules by which a lineage goes on."""

import math
from dataclasses import dataclass, field
from typing import Any

from warpsmith.agent import archive
from warpsmith.runs.entries import Entry
from warpsmith.runs.store import Run

NARROW_ATTEMPTS, STALLS = 3, 3
"""The most attempts on one shape, and how many without a gain end a lineage."""


@dataclass
class Lineage:
    id: str
    founder: Entry
    head: Entry
    shape: str | None
    """The one case that it works on. None once it has widened to all."""
    attempts: list[str] = field(default_factory=list)
    open: bool = False
    """Its last attempt has not ended."""
    stalls: int = 0
    dropped: bool = False

    def score(self, entry: Entry) -> float:
        if not (verdict := entry.comparable("quick" if self.shape else "full")):
            return math.inf
        return next((each.us for each in verdict.timings if each.case == self.shape), verdict.us)


class Lineages:
    """Callers hold the run's mutex."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.all: dict[str, Lineage] = {}
        for record in run.ledger.events("lineage", "attempt", "attempt_ended"):
            self._apply(record)

    def living(self) -> list[Lineage]:
        return [each for each in self.all.values() if not each.dropped]

    def found(self) -> Lineage:
        """Lineages take the quick shapes in turn, from the one that is furthest above its floor."""
        founder = archive.next_founder(self._run, (each.founder for each in self.all.values()))
        shapes = sorted(founder.verdicts["quick"].timings, key=lambda timing: timing.floor_us - timing.us)
        name = f"l{len(self.all)}"
        self._record("lineage", id=name, founder=founder.id, shape=shapes[len(self.all) % len(shapes)].case)
        return self.all[name]

    def begin_attempt(self, lineage: Lineage) -> str:
        if not lineage.open:
            self._record("attempt", id=f"a{sum(len(each.attempts) for each in self.all.values())}", lineage=lineage.id)
        return lineage.attempts[-1]

    def end_attempt(self, lineage: Lineage, head: Entry, gained: bool, idle: bool) -> None:
        """An attempt that submits nothing has no idea for this kernel, and ends the lineage at once."""
        stalls = 0 if gained else lineage.stalls + 1
        narrow = lineage.shape and gained and len(lineage.attempts) < NARROW_ATTEMPTS
        dropped = idle or stalls >= STALLS or head.outcome != "pass"
        state = {"head": head.id, "shape": lineage.shape if narrow else None, "stalls": stalls, "dropped": dropped}
        self._record("attempt_ended", id=lineage.attempts[-1], lineage=lineage.id, **state)

    def _record(self, event: str, **fields: Any) -> None:
        self._run.record(event, **fields)
        self._apply({"event": event, **fields})

    def _apply(self, record: dict[str, Any]) -> None:
        if record["event"] == "lineage":
            founder = self._run.entries[record["founder"]]
            self.all[record["id"]] = Lineage(record["id"], founder, founder, record["shape"])
            return
        lineage = self.all[record["lineage"]]
        lineage.open = record["event"] == "attempt"
        if lineage.open:
            lineage.attempts.append(record["id"])
        else:
            lineage.head, lineage.shape = self._run.entries[record["head"]], record["shape"]
            lineage.stalls, lineage.dropped = record["stalls"], record["dropped"]
