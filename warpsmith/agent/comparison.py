"""What stands beside each case's time: the change against another candidate, and the gap to upstream's kernel."""

from warpsmith.evaluators.verdict import CaseResult, Verdict
from warpsmith.runs.entries import Entry
from warpsmith.runs.store import Run
from warpsmith.targets.target import UPSTREAM


def remarks(run: Run, parent: Entry | None, verdict: Verdict) -> dict[str, str]:
    """By case. If `parent` has no times, its nearest ancestor that has some stands in."""
    older = next((each for each in run.ancestry(parent) if each.comparable("quick")), None) if parent else None
    tiers = (older.comparable(tier) for tier in ("quick", "full")) if older else ()
    before = {case.case: case for each in tiers if each for case in each.cases if case.timing}
    upstream = {timing.case: timing.us for timing in run.baseline_timings().get(UPSTREAM, ())}
    found = {}
    for case in (case for case in verdict.cases if case.timing):
        assert case.timing
        found[case.case] = _change(case, before[case.case], older.id) if older and case.case in before else ""
        if theirs := upstream.get(case.case):
            found[case.case] += f"; {case.timing.us / theirs:.2f}x upstream's {theirs:.2f} us"
    return found


def _change(now: CaseResult, then: CaseResult, name: str) -> str:
    assert now.timing and then.timing
    new, old = _counts(now), _counts(then)
    changed = ", ".join(f"{what} {new[what] - old[what]:+}" for what in new if old.get(what, new[what]) != new[what])
    return f"; {now.timing.us / then.timing.us - 1:+.1%} against {name}" + f" ({changed})" * bool(changed)


def _counts(case: CaseResult) -> dict[str, int]:
    if not (profile := case.profile):
        return {}
    counts, registers = profile.counts, max(launch.registers for launch in profile.launches)
    found = {"launches": counts.launches, "KB": counts.hbm_bytes // 1000, "round trips": counts.round_trips}
    return found | {"hops": counts.hops, "instructions": profile.instructions, "registers": registers}
