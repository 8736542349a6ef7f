"""What a checked run has found, and how that reads."""

import enum
import linecache
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal


class Kind(enum.StrEnum):
    """docs/emulator.md says what each means."""

    ASYNC_LIFETIME = enum.auto()
    BARRIER_DIVERGENCE = enum.auto()
    BUDGET = enum.auto()
    CLUSTER_LIFETIME = enum.auto()
    DEADLOCK = enum.auto()
    DESCRIPTOR = enum.auto()
    MAILBOX = enum.auto()
    MBARRIER = enum.auto()
    MISALIGNED = enum.auto()
    MULTICAST = enum.auto()
    OUT_OF_BOUNDS = enum.auto()
    PDL_RACE = enum.auto()
    PROXY = enum.auto()
    RACE = enum.auto()
    READ_ONLY = enum.auto()
    TENSOR_MAP = enum.auto()
    TENSOR_MEMORY = enum.auto()
    TRAP = enum.auto()
    UNINITIALIZED = enum.auto()
    UNSUPPORTED = enum.auto()
    WGMMA = enum.auto()


class Severity(enum.StrEnum):
    ERROR = enum.auto()
    """It makes the verdict unsafe."""
    ADVISORY = enum.auto()
    """A formal violation that the hardware is known to tolerate."""
    INCOMPLETE = enum.auto()
    """Checking stopped short."""


@dataclass(frozen=True)
class Site:
    """One side of a finding: what a thread did, and where."""

    action: str
    file: str
    line: int
    thread: str = ""
    code: str = ""


@dataclass(frozen=True)
class Finding:
    """One problem, however many threads have it."""

    kind: Kind
    severity: Severity
    message: str
    sites: tuple[Site, ...] = ()
    hint: str = ""

    @property
    def locations(self) -> list[tuple[str, int]]:
        """(file, line) of each site, the earlier access first."""
        return [(site.file, site.line) for site in self.sites]

    def __str__(self) -> str:
        rows = [
            (site.action, f"{PurePath(site.file).name}:{site.line}  {site.code}  [{site.thread}]")
            for site in self.sites
        ]
        rows += [("hint", self.hint)] * bool(self.hint)
        width = max((len(label) for label, _ in rows), default=0)
        lines = (f"  {label:<{width}}  {text.removesuffix('  []')}" for label, text in rows)
        return "\n".join([self.message, *lines])


def source_line(file: str, line: int, sources: Mapping[str, str] | None) -> str:
    """With `sources`, the file names are a candidate's word and nothing is read from disk."""
    if sources is None:
        return linecache.getline(file, line).strip()[:100]
    return "".join(sources.get(file, "").split("\n")[line - 1 : line]).strip()[:100]


def distinct(findings: Iterable[Finding]) -> list[Finding]:
    """The first of each kind and severity between the same lines. One line of source is often many instructions."""
    unique: dict[tuple[object, ...], Finding] = {}
    for each in findings:
        named = each.message * (each.kind == Kind.UNSUPPORTED or not each.sites)
        unique.setdefault((each.kind, each.severity, named, *sorted(each.locations)), each)
    # A race explains the unwritten value that it lets a thread read, so it goes first.
    return sorted(unique.values(), key=lambda f: (f.severity == Severity.ADVISORY, f.kind == Kind.UNINITIALIZED))


def verdict_of(findings: Sequence[Finding]) -> Literal["clean", "unsafe", "incomplete"]:
    severities = {finding.severity for finding in findings}
    if Severity.ERROR in severities:
        return "unsafe"
    return "incomplete" if Severity.INCOMPLETE in severities else "clean"
