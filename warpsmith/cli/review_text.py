"""The review in the terminal. Each function prints, and returns the same for --json."""

import shlex
from dataclasses import asdict
from typing import Any

from warpsmith.cli.terminal import Terminal
from warpsmith.evaluators import feedback
from warpsmith.runs.entries import Entry
from warpsmith.runs.patch import own_risks, patch_between, risks_between, visible
from warpsmith.runs.progress import kit_gain, own_gain, state_of
from warpsmith.runs.reviews import Reviews
from warpsmith.runs.risks import Risk
from warpsmith.runs.store import Run

_STYLES = {"+": "green", "-": "red", "error": "bold red"}


def overview(terminal: Terminal, run: Run, reviews: Reviews) -> dict[str, Any]:
    risks = {entry.id: own_risks(run, entry) for entry in run.entries.values()}
    flagged = [
        [name, state_of(run.entries[name]), ", ".join(dict.fromkeys(risk.what for risk in found))]
        for name, found in risks.items()
        if found
    ]
    if flagged:
        terminal.table(
            "Edits that touch a barrier, a fence, a precision or the bytes moved", ["id", "verdict", "edit"], flagged
        )
    rows = [
        [
            entry.id + " (best)" * (entry is run.best),
            entry.parent or "",
            state_of(entry) + " (outdated)" * run.outdated(entry),
            f"{entry.quick_us:.2f}" if entry.quick_us else "timed otherwise" * entry.has_other_times,
            ", ".join(
                [decision.word for decision in filter(None, [reviews.decision(entry)])]
                + [f"has rejected {each.candidate}" for each in reviews.rejected_ancestors(entry)[:1]]
            ),
            visible(" ".join(entry.reason.split("\n"))),
        ]
        for entry in run.entries.values()
    ]
    title = f"Candidates for {run.header.target}, in us {run.header.source} on {run.header.gpu} by the quick tier"
    terminal.table(title, ["id", "from", "verdict", "time", "decision", "reason"], rows)
    gains = list(filter(None, (kit_gain(run), own_gain(run))))
    for gain in gains:
        times = f"{gain.start_us:.2f} to {gain.best_us:.2f} us"
        terminal.say(
            f"\nBy the full tier's cases, {gain.how}, the best is {gain.speedup:.2f}x as fast as the start: {times}"
        )
    if outdated := [entry.id for entry in run.entries.values() if run.outdated(entry)]:
        terminal.say(feedback.OUTDATED, "yellow")
    spent = {"tokens": run.spent("tokens"), "dollars": run.spent("dollars") if run.priced else None}
    if spent["tokens"]:
        terminal.say(f"\nSpent: {spent['tokens']:,} tokens" + (f", ${spent['dollars']:.2f}" if run.priced else ""))
    terminal.say(f"\nNext: warpsmith review {shlex.quote(str(run.folder))} --show ID, or --web", "dim")
    return {
        "best": run.best and run.best.id,
        "source": run.header.source,
        "hardware": run.header.gpu,
        "spent": spent,
        "outdated": outdated,
        "gains": [asdict(gain) | {"speedup": gain.speedup} for gain in gains],
        "candidates": [_facts(reviews, entry, risks[entry.id]) for entry in run.entries.values()],
    }


def show(terminal: Terminal, run: Run, reviews: Reviews, base: Entry | None, entry: Entry) -> dict[str, Any]:
    patch = patch_between(run, base, entry)
    _say_risks(terminal, f"Since {base and base.id}:", patch.risks)
    terminal.say(f"{entry.id}  {visible(entry.reason)}", "bold")
    terminal.say(f"by {visible(entry.author)}, hash {entry.content[:12]}", "dim")
    _say_rejected(terminal, reviews, entry)
    if entry.failed_on_gpu:
        terminal.say(str(run.failure(entry)), "red")
    elif entry.verdict:
        terminal.verdict(entry.verdict)
    if entry.has_other_times:
        terminal.say(feedback.RETIME, "yellow")
    if run.outdated(entry):
        terminal.say(feedback.OUTDATED, "yellow")
    if entry.outcome == "pass" and entry.verdict:
        worst = max(case.worst_error or 0 for case in entry.verdict.cases)
        terminal.say(f"largest error: {worst:.0%} of its bound")
    if decision := reviews.decision(entry):
        terminal.say(f"{decision.word} by {decision.reviewer} on {decision.date}. {visible(decision.note)}")
    lines = []
    for file in patch.files:
        lines.append((f"\n{file.name}", "bold"))
        for row in file.rows:
            text = f"{row.old or '':>4} {row.new or '':>4} {row.sign} {visible(row.text)}"
            lines.append((text, _STYLES.get(row.sign, "")))
            lines += [(f"{'':10}^ {visible(pin)}", _STYLES.get(severity, "bold yellow")) for severity, pin in row.pins]
    for text, style in lines:
        terminal.say(text, style)
    if entry.trials:
        rows = [
            [t.bucket, feedback.format_config(t.config), f"{t.us:.2f}" if t.us else t.problem, "chosen" * t.chosen]
            for t in entry.trials
        ]
        terminal.table(f"Tuner's trials, in us {run.header.source}", ["rows", "configuration", "time", ""], rows)
    return _facts(reviews, entry, patch.risks) | {
        "diff": "\n".join(text for text, _ in lines).lstrip("\n"),
        "outdated": run.outdated(entry),
        "unreached": entry.verdict.unreached if entry.verdict else [],
    }


def decide(
    terminal: Terminal, run: Run, reviews: Reviews, entry: Entry, approved: bool, note: str, seen: str | None
) -> dict[str, Any]:
    decision = reviews.decide(entry, approved, note, seen)
    if approved:
        _say_risks(
            terminal, f"With its ancestors since {run.start.id}, {entry.id}:", risks_between(run, run.start, entry)
        )
        _say_rejected(terminal, reviews, entry)
    terminal.say(f"{entry.id} ({entry.content[:12]}) is {decision.word}.")
    return decision.model_dump()


def _say_rejected(terminal: Terminal, reviews: Reviews, entry: Entry) -> None:
    for each in reviews.rejected_ancestors(entry):
        terminal.say(f"It descends from {each.candidate}, which {each.reviewer} rejected. {visible(each.note)}", "red")


def _say_risks(terminal: Terminal, title: str, risks: list[Risk]) -> None:
    if risks:
        lines = [
            f"  {risk.what}" + f" ({risk.side} line {risk.line}): {visible(risk.code)}" * bool(risk.line)
            for risk in risks
        ]
        terminal.say("\n".join([title, *lines, ""]), "yellow")


def _facts(reviews: Reviews, entry: Entry, risks: list[Risk]) -> dict[str, Any]:
    decision = reviews.decision(entry)
    return {
        "id": entry.id,
        "parent": entry.parent,
        "hash": entry.content,
        "verdict": entry.outcome,
        "us": entry.quick_us,
        "reason": entry.reason,
        "decision": decision and decision.model_dump(),
        "risks": list(map(asdict, risks)),
        "rejected_ancestors": [each.candidate for each in reviews.rejected_ancestors(entry)],
    }
