"""People's decisions on a run's candidates. They have a log of their own, so a run can be reviewed while it goes on."""

import datetime
import getpass

import pydantic

from warpsmith.errors import InputError
from warpsmith.runs.entries import Entry
from warpsmith.runs.log import Log, append_shared
from warpsmith.runs.store import Run


class Decision(pydantic.BaseModel):
    candidate: str
    content: str
    """The hash of the source and parameters that were seen. The decision holds for nothing else."""
    approved: bool
    note: str
    reviewer: str
    date: str

    @property
    def word(self) -> str:
        return "approved" if self.approved else "rejected"


class Reviews:
    def __init__(self, run: Run) -> None:
        self._run, self._path = run, run.folder / "reviews.jsonl"
        decisions = map(Decision.model_validate, Log(self._path, writable=False).records)
        self._latest = {decision.content: decision for decision in decisions}
        self._any_rejected = not all(decision.approved for decision in self._latest.values())

    def decision(self, entry: Entry) -> Decision | None:
        return self._latest.get(entry.content)

    def rejected_ancestors(self, entry: Entry) -> list[Decision]:
        """It has their edits too, unless a later one undid them."""
        decisions = map(self.decision, self._run.ancestry(entry)[1:] if self._any_rejected else ())
        return [decision for decision in decisions if decision and not decision.approved]

    def decide(self, entry: Entry, approved: bool, note: str, seen: str | None = None) -> Decision:
        """`seen` is the hash that the reviewer was shown, or its beginning. To repeat a decision adds none."""
        if seen is not None and (len(seen) < 8 or not entry.content.startswith(seen)):
            raise InputError(f"{entry.id} has the hash {entry.content[:12]}, and the decision is for {seen[:12]}")
        self._run.candidate(entry)  # checks the files against the hash
        if approved and (failure := self._run.failure(entry)):
            raise InputError(f"{entry.id} cannot be approved: {failure}")
        last = self.decision(entry)
        if last and (last.approved, last.reviewer) == (approved, _user()) and note in ("", last.note):
            return last
        decision = Decision(
            candidate=entry.id,
            content=entry.content,
            approved=approved,
            note=note,
            reviewer=_user(),
            date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        )
        append_shared(self._path, **decision.model_dump())
        self._latest[entry.content], self._any_rejected = decision, self._any_rejected or not approved
        return decision


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
