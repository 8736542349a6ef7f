"""What lasts from one attempt to the next: the model's notes, and what was tried with how it ended."""

from warpsmith.agent.controller import RunController
from warpsmith.bundle.compiler import plain
from warpsmith.evaluators import feedback
from warpsmith.evaluators.verdict import CaseResult, Verdict
from warpsmith.runs.entries import Entry
from warpsmith.runs.store import Run

NOTE_CHARACTERS, NOTES_SHOWN, TRIED_SHOWN, HISTORY_SHOWN = 1000, 16, 12, 60


def add_note(run: Run, text: str, author: str) -> None:
    run.record("note", text=" ".join(plain(text).split()), author=author)


def notes(run: Run, most: int = NOTES_SHOWN) -> list[str]:
    return list(dict.fromkeys(record["text"] for record in run.ledger.events("note")))[-most:]


def record_experiment(controller: RunController, base: Entry, verdict: Verdict) -> None:
    """`verdict` is as the model may see it."""
    [case] = verdict.cases
    result = _why(case) if verdict.failure else f"{case.timing.us:.2f} us" if case.timing else "pass"
    controller.run.record(
        "experiment", base=base.id, case=case.case + feedback.format_config(case.config, " with "), result=result
    )


def lessons(controller: RunController, base: Entry) -> list[str]:
    """Of edits to this kernel and to its nearest ancestors first, then of the latest of the whole run."""
    near, edits = {entry.id for entry in controller.run.ancestry(base)[:3]}, _edits(controller.run)
    own = [entry for entry in edits if entry.parent in near][-(2 * TRIED_SHOWN // 3) :]
    chosen = {entry.id for entry in own}
    others = [entry for entry in edits if entry.id not in chosen][len(own) - TRIED_SHOWN :]
    return [_lesson(controller, entry) for entry in (*others, *own)]


def history(controller: RunController) -> str:
    run = controller.run
    experiments = run.ledger.events("experiment")[-TRIED_SHOWN:]
    parts = {
        "Notes": notes(run, HISTORY_SHOWN),
        "Candidates": [_lesson(controller, entry) for entry in _edits(run)[-HISTORY_SHOWN:]],
        "Experiments": [f"after {each['base']}, case {each['case']} -> {each['result']}" for each in experiments],
    }
    return "\n".join(f"{title}:\n- " + "\n- ".join(lines) for title, lines in parts.items() if lines) or "Nothing yet."


def _edits(run: Run) -> list[Entry]:
    return [entry for entry in run.listed() if entry.parent and entry.summary and entry.author != "tuner"]


def _why(failure: CaseResult) -> str:
    return f"{failure.outcome} at the {failure.gate} gate: {' '.join(failure.problem.split())[:240]}"


def _lesson(controller: RunController, entry: Entry) -> str:
    parent, failure = controller.run.parent(entry), entry.verdict and controller.for_the_model(entry.verdict).failure
    if entry.failed_on_gpu:
        result = "fail on the GPU"
    elif failure:
        result = _why(failure)
    elif parent and parent.quick_us and entry.quick_us:
        result = f"pass, {parent.quick_us / entry.quick_us:.3f}x as fast as {parent.id}"
    else:
        result = "pass"
    return f"{entry.id}: {' '.join(entry.reason.split())[:200]} -> {result}"
