"""The difference between two candidates, as rows with the findings and risks pinned to their lines."""

import difflib
import re
from collections import defaultdict
from dataclasses import dataclass, field

from warpsmith.evaluators.verdict import Verdict
from warpsmith.runs.entries import Entry
from warpsmith.runs.risks import Risk, find_risks, unchecked_risks
from warpsmith.runs.store import Run
from warpsmith.targets.candidate import KERNEL

CONTEXT = 3
_HIDDEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b-\u200f\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff]")


def visible(text: str) -> str:
    """With control and direction characters spelled out, so that what is read is what runs."""
    return _HIDDEN.sub(lambda match: ascii(match[0])[1:-1], text)


@dataclass
class Row:
    sign: str
    """+, -, a space, or ~ for lines that are left out."""
    old: int | None = None
    new: int | None = None
    text: str = ""
    pins: list[tuple[str, str]] = field(default_factory=list)
    """(severity, or "risk"; message)"""


@dataclass(frozen=True)
class FileDiff:
    name: str
    old: str
    new: str
    rows: list[Row]

    def count(self, sign: str) -> int:
        return sum(row.sign == sign for row in self.rows)


@dataclass(frozen=True)
class Patch:
    base: Entry | None
    risks: list[Risk]
    files: list[FileDiff]


def own_risks(run: Run, entry: Entry) -> list[Risk]:
    """For a list of all candidates. They were stored with the verdict, since finding a thousand takes a minute."""
    return risks_between(run, run.parent(entry), entry) if entry.risks is None else entry.risks


def risks_between(run: Run, base: Entry | None, entry: Entry) -> list[Risk]:
    new, edits = run.candidate(entry).kernel, []
    if base:
        tier = (
            "full"
            if all(each.summary and each.summary.tier == "full" and each.summary.us for each in (base, entry))
            else "quick"
        )
        edits = find_risks(run.candidate(base).kernel, new, base.verdicts.get(tier), entry.verdicts.get(tier))
    return unchecked_risks(new, entry.verdict) + edits


def patch_between(run: Run, base: Entry | None, entry: Entry) -> Patch:
    """With no base, the whole of each file."""
    risks, pins = risks_between(run, base, entry), _finding_pins(entry.verdict)
    for risk in risks:
        pins[risk.side, risk.line].append(("risk", f"{risk.kind}: {risk.what}"))
    new = run.candidate(entry).files()
    old = run.candidate(base).files() if base else new
    files = [
        FileDiff(name, old[name], new[name], _rows(old[name], new[name], pins if name == KERNEL else {}, not base))
        for name in new
    ]
    return Patch(base, risks, [file for file in files if file.rows and file.old + file.new != "{}\n{}\n"])


def _finding_pins(verdict: Verdict | None) -> dict[tuple[str, int], list[tuple[str, str]]]:
    pins: dict[tuple[str, int], list[tuple[str, str]]] = defaultdict(list)
    cases = verdict.cases if verdict else []
    distinct = {(f.kind, f.severity, *sorted(f.locations)): f for case in cases for f in case.findings}
    for finding in distinct.values():
        for site in finding.sites:
            others = [f"{other.action} at line {other.line}" for other in finding.sites if other != site]
            if site.file == KERNEL:
                where = ", ".join([f"{site.action} here", *others])
                pins["new", site.line].append((finding.severity, f"{finding.message} ({where})"))
    for line in verdict.unreached if verdict else ():
        pins["new", line].append(("incomplete", "no call reached this line"))
    for case in cases:
        if case.gate in ("compile", "coverage"):
            for line in dict.fromkeys(re.findall(r"kernel\.py:(\d{1,9})", case.problem)):
                pins["new", int(line)].append(("error", case.problem.partition("\n")[0]))
    return pins


def _rows(old: str, new: str, pins: dict[tuple[str, int], list[tuple[str, str]]], whole: bool) -> list[Row]:
    a, b = (text.removesuffix("\n").split("\n") for text in (old, new))
    rows = []
    for tag, i, i_end, j, j_end in difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        if tag == "equal":
            rows += [Row(" ", i + k + 1, j + k + 1, a[i + k]) for k in range(i_end - i)]
        else:
            rows += [Row("-", k + 1, None, a[k]) for k in range(i, i_end)]
            rows += [Row("+", None, k + 1, b[k]) for k in range(j, j_end)]
    for row in rows:
        row.pins = pins.get(("old", row.old or 0), []) + pins.get(("new", row.new or 0), [])
    marked = [index for index, row in enumerate(rows) if whole or row.sign != " " or row.pins]
    shown = {index + offset for index in marked for offset in range(-CONTEXT, CONTEXT + 1)}
    kept: list[Row] = []
    for index, row in enumerate(rows if marked else ()):
        if index in shown:
            kept.append(row)
        elif kept and kept[-1].sign != "~":
            kept.append(Row("~"))
    return kept[:-1] if kept and kept[-1].sign == "~" else kept
