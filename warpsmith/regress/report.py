"""A comparison as Markdown and as JUnit XML."""

import re
from collections import Counter
from xml.etree import ElementTree

from warpsmith.regress.compare import REGRESSIONS, Comparison, Row
from warpsmith.runs.patch import visible

COLUMNS = ["target", "case", "old", "new", "change", "status"]


def summary(comparison: Comparison) -> str:
    counts = ", ".join(f"{count} {status}" for status, count in Counter(r.status for r in comparison.cases).items())
    return f"{'No regression' if comparison.verdict == 'pass' else 'REGRESSION'}: {counts}"


def method(comparison: Comparison) -> str:
    seed = "" if comparison.seed is None else f"; --seed {comparison.seed}"
    return f"Times in us, {comparison.source} on {comparison.hardware}; tolerance {100 * comparison.tolerance:g}%{seed}"


def table(comparison: Comparison) -> list[list[str]]:
    """Regressions first. An untimed case that passed is only counted, and a target's unchanged ones share a line."""
    rows = sorted(comparison.cases, key=lambda row: row.status not in REGRESSIONS)
    unchanged = Counter(row.target for row in rows if row.status == "unchanged")
    judged = [
        [
            row.target,
            row.case,
            *(f"{us:.2f}" if us else "" for us in (row.old_us, row.new_us)),
            _change(row),
            row.status,
        ]
        for row in rows
        if row.status not in ("passed", "unchanged")
    ]
    counts = (
        [target, f"{count} case{'s' * (count > 1)}", "", "", "", "unchanged"] for target, count in unchanged.items()
    )
    return [*judged, *counts]


def markdown(comparison: Comparison) -> str:
    def text(value: str) -> str:
        return re.sub(r"([\\`*\[\]<>|&#])", r"\\\1", visible(value).replace("\n", " "))

    lines = [
        f"# {summary(comparison)}",
        "",
        f"{text(comparison.new)} against {text(comparison.old)}. {method(comparison)}.",
    ]
    lines += [f"\n> {text(note)}" for note in comparison.notes]
    lines += ["", f"| {' | '.join(COLUMNS)} |", "|---|---|--:|--:|--:|---|"]
    lines += [f"| {' | '.join(map(text, cells))} |" for cells in table(comparison)]
    for row in comparison.cases:
        if row.detail:  # an indented block, which no text of a kernel's can end
            block = [f"    {line}" for line in visible(row.detail).split("\n")]
            lines += ["", f"## {text(row.target)}, {text(row.case)}", "", *block]
    return "\n".join(lines) + "\n"


def junit(comparison: Comparison) -> bytes:
    suites = ElementTree.Element("testsuites", name="warpsmith regress")
    for target in dict.fromkeys(row.target for row in comparison.cases):
        rows = [row for row in comparison.cases if row.target == target]
        failures = sum(row.status in REGRESSIONS for row in rows)
        suite = ElementTree.SubElement(suites, "testsuite", name=target, tests=str(len(rows)), failures=str(failures))
        for row in rows:
            case = ElementTree.SubElement(suite, "testcase", classname=target, name=visible(row.case))
            times = (
                f"{row.old_us:.2f} to {row.new_us:.2f} ({_change(row)}). {method(comparison)}" if _change(row) else ""
            )
            if row.status in REGRESSIONS:
                failure = ElementTree.SubElement(
                    case, "failure", type=row.status, message=f"{row.status} {times}".strip()
                )
                failure.text = re.sub("[\ufffe\uffff]", "", visible(row.detail))
            elif row.status == "unchanged":
                ElementTree.SubElement(case, "skipped", message="unchanged")
            elif times:
                ElementTree.SubElement(case, "system-out").text = times
    ElementTree.indent(suites)
    return bytes(ElementTree.tostring(suites, encoding="utf-8", xml_declaration=True))


def _change(row: Row) -> str:
    return f"{row.new_us / row.old_us - 1:+.1%}" if row.old_us and row.new_us else ""
