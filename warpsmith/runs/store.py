"""A run folder. The ledger is the truth: everything here is rebuilt from it, so a killed run resumes."""

import contextlib
import datetime
import math
import shutil
import threading
from collections import Counter
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Self

import filelock
import pydantic

from warpsmith.device.jobs import CODE_DIGITS
from warpsmith.errors import GateFailure, InputError, ToolFault
from warpsmith.evaluators.verdict import GATES_VERSION, Source, Timing, Verdict, mean_us
from warpsmith.files import digest, read_text, write_atomically
from warpsmith.runs import counterexamples, stored_library
from warpsmith.runs.entries import Entry, Measurement, StoredTrial, Summary
from warpsmith.runs.lineage import Lineage
from warpsmith.runs.log import Log
from warpsmith.runs.risks import Risk
from warpsmith.targets import registry
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.library import INSTALLED, Library, released_library
from warpsmith.targets.target import CONTRACT, Target

FORMAT_VERSION = 3
_FORMAT_WITHOUT_LIBRARY = 2
HEADER, LINEAGE, VERDICTS = "run.json", "candidates.git", "verdicts"
SPENT = ("steps", "requests", "seconds", "tokens", "dollars")
_BUILT_IN_CONTRACTS = (
    "517c8cabd5a8",
    "709ade25ccc2",
    "f64e8a3cbe87",
    "2214a15db75a",
    "d796ba5e7090",
    "f1e795bfad0b",
    "a4d42f75f75d",
    "673897ba2ebc",
    "872b1551c58a",
    "b327eddcedc1",
)
"""The hashes of those that runs were begun with before the ledger said whether theirs was built in."""


class Header(pydantic.BaseModel):
    format: int = FORMAT_VERSION
    id: str
    target: str
    gpu: str
    source: Source


class Run:
    """Several threads may use one. What must not change between two calls needs `mutex`."""

    def __init__(self, folder: Path, *, writable: bool = True) -> None:
        """Opens an existing run: to write, for this process alone, or to read, whoever else has it open."""
        if not (folder / HEADER).is_file():
            raise InputError(
                f"{folder} is not a run: " + (f"it has no {HEADER}" if folder.exists() else "it is missing")
            )
        self.folder = folder
        self.entries: dict[str, Entry] = {}
        self.best: Entry | None = None
        """The last one promoted that has failed nothing since."""
        self.promoted: list[Entry] = []
        self.library = INSTALLED
        """What its candidates are compiled against."""
        self._library_hashes: dict[str, str] = {}
        self._timing_model = ""
        self.mutex, self._closed = threading.RLock(), False
        self._candidates: dict[str, Candidate] = {}
        self._by_content: dict[str, Entry] = {}
        self._spent: Counter[str] = Counter()
        self._lock = (folder / "lock").open("a") if writable else None
        try:
            self._load()
        except BaseException:
            if self._lock:
                self._lock.close()
            raise

    @classmethod
    def open_or_create(cls, folder: Path, target: Target, gpu: str, source: Source) -> "Run":
        if not (folder / HEADER).exists():
            if folder.exists() and (
                not folder.is_dir() or any(not p.name.startswith(f".{HEADER}") for p in folder.iterdir())
            ):
                raise InputError(f"{folder} exists and is not a run; choose a new or empty folder")
            run_id = f"{target.name}-{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}"
            write_atomically(
                folder / HEADER, Header(id=run_id, target=target.name, gpu=gpu, source=source).model_dump_json(indent=1)
            )
        with contextlib.ExitStack() as on_error:
            run = on_error.enter_context(cls(folder))
            run._adopt(target, gpu, source)
            on_error.pop_all()
        return run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self.mutex:
            self._closed = True
            self._lineage.close()
            if self._lock:
                self._lock.close()

    def require_open(self) -> None:
        """Ctrl-C closes a run under its threads, and by then another command may have it."""
        if self._closed:
            raise ToolFault(f"the run in {self.folder} is closed")

    def listed(self) -> list[Entry]:
        with self.mutex:
            return list(self.entries.values())

    @property
    def start(self) -> Entry:
        return self.entries["c0"]

    @property
    def target(self) -> Target:
        """Today's version of a built-in contract. Of any other the run's own copy, which outlives its folder."""
        opened = self.ledger.records[0] if self.ledger.records else {}
        was_built_in = opened.get("built_in", opened.get("files", {}).get(CONTRACT, "")[:12] in _BUILT_IN_CONTRACTS)
        name = self.header.target
        if was_built_in and (model := registry.model_of(name)):
            return Target(name, model.target_folders[name])
        return Target(name, self.folder, self.library)

    @cached_property
    def contract_hash(self) -> str:
        """Of the one that verdicts are given under today."""
        return digest(read_text(self.target.folder / CONTRACT))

    @property
    def timing_model(self) -> str:
        """That of its latest verdict, until a command that will give more sets its own."""
        return self._timing_model

    @timing_model.setter
    def timing_model(self, model: str) -> None:
        for entry in self.listed() if model != self._timing_model else ():
            entry.timing_model = model
        self._timing_model = model

    @property
    def record_us(self) -> float:
        """Of the fastest that was ever the best."""
        return min((each.us("full") or math.inf for each in self.promoted if each.outcome == "pass"), default=math.inf)

    @property
    def first(self) -> Entry | None:
        """What gains are counted from: the start, unless it has failed since."""
        return next((entry for entry in self.promoted if entry.outcome == "pass"), None)

    def require_best(self) -> Entry:
        if not self.best:
            raise GateFailure(f"no kernel that the run in {self.folder} promoted passes the gates any more")
        return self.best

    def outdated(self, entry: Entry) -> bool:
        """Whether it passed weaker gates than today's, or under another contract. A failure stays one."""
        given = entry.summary
        if not given or given.outcome != "pass":
            return False
        return given.gates_version < GATES_VERSION or given.contract != self.contract_hash

    def needs_new_verdict(self, entry: Entry) -> bool:
        """It is outdated, or has not met the latest counterexamples."""
        if not entry.summary or entry.outcome != "pass":
            return False
        return self.outdated(entry) or entry.summary.counterexamples < len(counterexamples.read(self.folder))

    def candidate(self, entry: Entry) -> Candidate:
        with self.mutex:
            if entry.id not in self._candidates:
                if (candidate := self._lineage.read(entry.commit)).content != entry.content:
                    raise InputError(
                        f"{self.folder / LINEAGE} was edited: the files of {entry.id} do not match its hash"
                    )
                self._candidates[entry.id] = replace(candidate, library=self.library)
            return self._candidates[entry.id]

    def entry(self, name: str) -> Entry:
        """By its id, or `best`."""
        named = self.entries | ({"best": self.best} if self.best else {})
        if name.lower() not in named:
            raise InputError(f"the run has no candidate {name!r}; its ids go from c0 to c{len(self.entries) - 1}")
        return named[name.lower()]

    def parent(self, entry: Entry) -> Entry | None:
        return self.entries[entry.parent] if entry.parent else None

    def ancestry(self, entry: Entry) -> list[Entry]:
        """From this one back to the start."""
        line = [entry]
        while parent := self.parent(line[-1]):
            line.append(parent)
        return line

    def failure(self, entry: Entry) -> str | None:
        """What it has failed, or not passed yet, here or in a kit."""
        if entry.measurement and entry.measurement.problems:
            return f"it failed on the GPU: {entry.measurement.problems[0]}"
        if entry.summary and entry.outcome != "pass":
            return f"its verdict is {entry.outcome}, at the {entry.summary.gate} gate"
        return None if entry.summary else "it has no verdict yet"

    def measured_timings(self, entry: Entry) -> list[Timing]:
        """Empty if it has never been timed on this run's kind of GPU."""
        kit = entry.measurement.timings if entry.measurement and entry.measurement.us else []
        own = entry.verdict.timings if entry.verdict else []
        measured = ([t for t in each if (t.source, t.hardware) == ("measured", self.header.gpu)] for each in (kit, own))
        return max(measured, key=len)

    def measured_code(self, entry: Entry) -> set[str]:
        """The beginnings of the fingerprints of its bundles that were timed on this run's kind of GPU."""
        own = entry.verdict.cases if entry.verdict and self.header.source == "measured" else []
        kit = [timing.code for timing in self.measured_timings(entry)]
        return {*kit, *(case.fingerprint[:CODE_DIGITS] for case in own if case.timing)} - {""}

    def baselines(self) -> dict[str, float]:
        return {name: mean_us(timings) for name, timings in self.baseline_timings().items()}

    def baseline_timings(self) -> dict[str, list[Timing]]:
        """By the quick tier."""
        records = [each for each in self.ledger.events("baseline") if each.get("timing_model", "") == self.timing_model]
        return {record["name"]: list(map(Timing.model_validate, record["timings"])) for record in records}

    def spent(self, what: str) -> float:
        return self._spent[what]

    @property
    def priced(self) -> bool:
        """Whether the dollars that it has spent are known."""
        return all(record["dollars"] is not None for record in self.ledger.events("spent") if record["tokens"])

    def find(self, candidate: Candidate) -> Entry | None:
        return self._by_content.get(candidate.content)

    def add(
        self, candidate: Candidate, parent: Entry | None, author: str, reason: str, attempt: str | None = None
    ) -> Entry:
        """Commits a candidate, or finds it if the run has it already."""
        with self.mutex:
            if known := self.find(candidate):
                return known
            self.require_open()
            self._hold(self.library.holding(kernel=candidate.kernel))
            name = f"c{len(self.entries)}"
            commit = self._lineage.commit(name, candidate, parent.commit if parent else None, author, reason)
            self.record(
                "candidate",
                id=name,
                commit=commit,
                content=candidate.content,
                parent=parent and parent.id,
                author=author,
                reason=reason,
                attempt=attempt,
            )
            return self.entries[name]

    def add_verdict(self, entry: Entry, verdict: Verdict, promote: bool = False, **traits: Any) -> None:
        """One record for all, so that no kill can come between a win and its promotion."""
        body, summary = verdict.model_dump_json().encode(), Summary.of(verdict).model_dump()
        with self.mutex:
            self.require_open()
            best = self.best
            counterexamples.keep(self.folder, (case.counterexample for case in verdict.cases))
            write_atomically(self._verdict_path(entry, digest(body)), body)
            self.record("verdict", id=entry.id, summary=summary, body=digest(body), promoted=promote, **traits)
            if self.best is not best:
                self.export_best()

    def passed(self) -> list[Entry]:
        """Those that have failed nothing, fastest first by the quick tier, which all of them have been through."""
        entries = [entry for entry in self.listed() if entry.outcome == "pass"]
        return sorted(entries, key=lambda entry: entry.quick_us or math.inf)

    def promote(self, entry: Entry) -> None:
        self.record("promoted", id=entry.id)
        self.export_best()

    def record(self, event: str, **fields: Any) -> None:
        with self.mutex:
            self.require_open()
            self._apply(self.ledger.append(event=event, **fields))

    def _hold(self, library: Library) -> None:
        """Its files are on the disk before the ledger names them."""
        if added := stored_library.extend(self.folder, self._library_hashes, library):
            self.record("imported", library=added)
        self.library = library

    def _load_library(self) -> None:
        """Format 2 held none. It gets the one that it was written against, and keeps it from its next write on."""
        if self._library_hashes:
            self.library = stored_library.read(self.folder, self._library_hashes)
        elif self.ledger.records:
            self.library = released_library()
            if self._lock:
                self._hold(self.library)

    def _adopt(self, target: Target, gpu: str, source: Source) -> None:
        """A new run takes the target's contract, and one that has begun must have it."""
        from warpsmith.contracts import captures  # it loads torch, which a review does without

        folder, header, contract = self.folder, self.header, target.contract
        if (header.target, header.gpu, header.source) != (target.name, gpu, source):
            raise InputError(
                f"the run in {folder} is for {header.target} with {header.source} times on {header.gpu}, "
                f"not {target.name} with {source} times on {gpu}; start a new one"
            )
        if not self.ledger.records:
            captures.copy_to(folder, contract.captures)
            write_atomically(folder / CONTRACT, contract.source)
            files = {name: digest(read_text(folder / name)) for name in (HEADER, CONTRACT)}
            steps = {name for case in contract.cases for name, _ in contract.parts(case).values()}
            self.library = target.library.holding(contract=contract.source, steps=steps)
            library = stored_library.extend(folder, {}, self.library)
            self.record("opened", files=files, built_in=bool(target.model), library=library)
        kept = read_text(folder / CONTRACT), captures.hashes(captures.files_in(folder))
        newer = target.model and self.target.folder != folder
        self.contract_hash = digest(contract.source)
        if kept != (contract.source, contract.capture_hashes) and not newer:
            raise InputError(f"the run in {folder} was made with another version of {contract.path}; start a new one")

    def _load(self) -> None:
        if self._lock and not filelock.lock_descriptor(self._lock.fileno(), blocking=False):
            raise InputError(f"another warpsmith command is using the run in {self.folder}")
        try:
            self.header = Header.model_validate_json(read_text(self.folder / HEADER))
        except pydantic.ValidationError as error:
            raise InputError(f"{self.folder / HEADER} is damaged: {error.errors()[0]['msg']}") from None
        if self.header.format not in (_FORMAT_WITHOUT_LIBRARY, FORMAT_VERSION):
            other = "a newer" if self.header.format > FORMAT_VERSION else "another"
            raise InputError(f"{self.folder / HEADER} has format {self.header.format}, which needs {other} warpsmith")
        self.ledger = Log(self.folder / "ledger.jsonl", writable=bool(self._lock))
        for name, expected in self.ledger.records[0].get("files", {}).items() if self.ledger.records else ():
            if digest(read_text(self.folder / name)) != expected:
                raise InputError(f"{self.folder / name} was edited after the run began")
        for number, record in enumerate(self.ledger.records, 1):
            try:
                self._apply(record)
            except (KeyError, TypeError, pydantic.ValidationError) as error:
                raise InputError(f"{self.ledger.path}:{number}: a damaged record ({type(error).__name__})") from None
        if self.entries and not (self.folder / LINEAGE).is_dir():
            raise InputError(f"{self.folder / LINEAGE} is missing")
        self._lineage = Lineage(self.folder / LINEAGE, writable=bool(self._lock))
        self._lineage.require([entry.commit for entry in self.entries.values()])
        self._load_library()
        if self._lock:
            self.export_best()

    def _apply(self, record: dict[str, Any]) -> None:
        match record["event"]:
            case "opened" | "imported":
                self._library_hashes |= record.get("library", {})
            case "candidate":
                entry = Entry(**{key: value for key, value in record.items() if key != "event"})
                self.entries[entry.id] = self._by_content[entry.content] = entry
                entry.timing_model = self.timing_model
            case "verdict":
                self._apply_verdict(self.entries[record["id"]], record)
            case "spent":
                self._spent.update({what: record.get(what) or 0 for what in SPENT})
            case "tuned":
                if not record.get("quick"):
                    self.entries[record["id"]].tuned = self.entries[record["result"]].tuned = record["result"]
                self.entries[record["result"]].trials = list(map(StoredTrial.model_validate, record["trials"]))
            case "measured":
                for standing in record["ranking"]:
                    self.entries[standing["id"]].measurement = Measurement.model_validate(standing)
                self._choose_best()
            case "promoted":
                self.promoted.append(best := self.entries[record["id"]])
                self.best = best

    def _apply_verdict(self, entry: Entry, record: dict[str, Any]) -> None:
        read = partial(self._read_verdict, entry, record["body"])
        read()
        summary, load = Summary(**record["summary"]), cache(lambda: Verdict.model_validate_json(read()))
        entry.verdicts.put(summary, load)
        self.timing_model = summary.timing_model
        entry.approach, entry.length = record.get("approach", entry.approach), record.get("length", entry.length)
        entry.risks = [Risk(**each) for each in record["risks"]] if "risks" in record else None
        if record["promoted"]:
            self.promoted.append(entry)
        if summary.tier == "full" or entry is self.best:
            self._choose_best()

    def _choose_best(self) -> None:
        self.best = next((each for each in reversed(self.promoted) if each.outcome == "pass"), None)

    def _verdict_path(self, entry: Entry, content: str) -> Path:
        return self.folder / VERDICTS / f"{entry.id}-{content[:12]}.json"

    def _read_verdict(self, entry: Entry, content: str) -> bytes:
        path = self._verdict_path(entry, content)
        if not path.exists():
            raise InputError(f"{path} is missing")
        if digest(body := path.read_bytes()) != content:
            raise InputError(f"{path} was edited or cut short: it does not match its hash in the ledger")
        return body

    def export_best(self) -> None:
        if self.best:
            self._lineage.point("best", self.best.commit)
            for name, text in self.candidate(self.best).files().items():
                write_atomically(self.folder / "best" / name, text)
        elif self.promoted:  # it has failed since, and must not be taken for good
            shutil.rmtree(self.folder / "best", ignore_errors=True)


def as_begun(target: Target, folder: Path) -> Target:
    """A user's target for going on with the run in `folder`, if there is one. Its files import what they did then."""
    if target.model or not (folder / HEADER).is_file() or not (folder / CONTRACT).is_file():
        return target
    with Run(folder, writable=False) as run:
        return replace(target, library=run.library)
