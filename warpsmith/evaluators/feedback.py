"""A verdict in words: what failed, or where the time goes and how far the floor is. For people and models."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from warpsmith.emulator.findings import source_line
from warpsmith.evaluators.verdict import CaseResult, Profile, Timing, Verdict
from warpsmith.hardware import MODEL_ERROR
from warpsmith.targets.candidate import KERNEL

SHOWN_FINDINGS = 3
UNCHECKED = "not checked for races, only on the GPU's numerics and compute-sanitizer"
RETIME = "timed by another model or other constants than the run's latest, so its time is compared with none"
OUTDATED = (
    "outdated: weaker gates or another contract gave this verdict. It is given again before a promotion or export"
)
SHOWN_LINES = 12
_HIDDEN = "a hidden case (other row counts, with calls drawn from the contract's domain)"


def headline(verdict: Verdict) -> str:
    if failure := verdict.failure:
        return f"{verdict.verdict} at the {failure.gate} gate ({verdict.tier} tier)"
    count, card = len(verdict.timings), verdict.timings[0].card
    where = verdict.gpu + f" ({card})" * bool(card)
    return (
        f"pass ({verdict.tier} tier): {verdict.us:.2f} us {verdict.timings[0].source} on {where}, "
        f"floor {verdict.floor_us:.3g} us" + f" (geometric means of {count} cases)" * (count > 1)
    ) + "".join(f"\n{UNCHECKED}: {what}" for what in verdict.unchecked[:1])


def describe_failure(failure: CaseResult, *, hide: bool = False) -> str:
    """With `hide`, the shape of a hidden case stays unsaid."""
    if failure.gate == "coverage":
        return failure.problem
    where = _HIDDEN if hide and failure.hidden else f"case {failure.case}"
    errors = [finding for finding in failure.findings if finding.severity != "advisory" and not failure.unchecked]
    more = [f"and {len(errors) - SHOWN_FINDINGS} more findings"] * (len(errors) > SHOWN_FINDINGS)
    detail = [*map(str, errors[:SHOWN_FINDINGS]), *more] or [failure.problem]
    ours = ["This is a fault of the evaluator or the machine, not of the kernel."] * (failure.outcome == "error")
    call = f", {failure.call}" * bool(failure.call)
    return "\n".join([f"in {where}{format_config(failure.config, ' with ')}{call}:", *detail, *ours])


def unreached(verdict: Verdict) -> list[str]:
    lines = ", ".join(map(str, verdict.unreached[:SHOWN_LINES]))
    more = f" and {len(verdict.unreached) - SHOWN_LINES} more" * (len(verdict.unreached) > SHOWN_LINES)
    return [f"lines of {KERNEL} that no call of the {verdict.tier} tier reached: {lines}{more}"] * bool(lines)


def notes(verdict: Verdict) -> list[str]:
    """Advisory findings and compiler warnings, each once."""
    advisories = {
        (finding.kind, *finding.locations): f"advisory: {finding}"
        for case in verdict.cases
        for finding in case.findings
        if finding.severity == "advisory"
    }
    warnings = dict.fromkeys(warning[:600] for case in verdict.cases for warning in case.warnings)
    return [*advisories.values(), *warnings][:SHOWN_FINDINGS]


def without_captured_values(verdict: Verdict, has_captures: bool) -> Verdict:
    """What a model may be told. An index, an offset or a thread can spell a value as well as the value itself."""

    def blank(text: str) -> str:
        return re.sub(r"(?<![\w.])-?(0x[\da-f]+|\d[\d.e+-]*|nan|inf)\b", "?", text)

    def private(case: CaseResult) -> CaseResult:
        findings = [
            replace(
                each,
                message=blank(each.message),
                sites=tuple(replace(s, action=blank(s.action), thread="") for s in each.sites),
            )
            for each in case.findings
        ]
        problem = case.problem and f"{blank(case.problem)} (its values are the user's, and are withheld)"
        return case.model_copy(update={"findings": findings, "problem": problem})

    unmarked = has_captures and verdict.gates_version == 1  # those gates did not note which cases were captured
    cases = [private(c) if (c.captured or unmarked) and c.gate != "compile" else c for c in verdict.cases]
    return verdict.model_copy(update={"cases": cases})


def describe(verdict: Verdict, remarks: Mapping[str, str] | None = None) -> str:
    """What the model reads after an evaluation. `remarks` are by case."""
    if verdict.failure:
        return f"{headline(verdict)}\n{describe_failure(verdict.failure, hide=True)}"
    rows = [
        _timing_row(
            case.timing, case.profile, format_config(case.config, "; with ") + (remarks or {}).get(case.case, "")
        )
        for case in verdict.cases
        if case.timing
    ]
    worst = max(case.worst_error or 0 for case in verdict.cases)
    return "\n".join(
        [headline(verdict), *rows, f"largest error: {worst:.0%} of its bound", *unreached(verdict), *notes(verdict)]
    )


def causes(profile: Profile, count: int = 3) -> str:
    by_cause: Counter[str] = Counter()
    for share in profile.shares:
        by_cause.update({share.cause: share.us})

    def main_line(cause: str) -> str:
        line = next(share.line for share in profile.shares if share.cause == cause)
        return f" (line {line})" if line else ""

    return ", ".join(f"{cause} {us / profile.us:.0%}{main_line(cause)}" for cause, us in by_cause.most_common(count))


def describe_profile(result: CaseResult, kernel: str) -> str:
    profile, timing = result.profile, result.timing
    assert profile and timing

    def at(line: int) -> str:
        return f"line {line}: {source_line(KERNEL, line, {KERNEL: kernel})}" if line else ""

    rows = [f"case {result.case}{format_config(result.config, ' with ')}"]
    rows += [
        f"{launch.blocks} blocks of {launch.threads} threads, {launch.blocks_per_sm} fit on an SM; {launch.registers} "
        f"registers, {launch.spill_bytes} bytes spilled, {launch.shared_bytes} bytes shared"
        for launch in profile.launches
    ]
    rows.append(f"{profile.instructions} warp instructions, {profile.counts}")
    rows.append(f"critical path, {profile.us:.2f} us estimated on {timing.hardware} (floor {timing.floor_us:.3g}):")
    for share in profile.shares[:14]:
        rows.append(f"  {share.us:6.2f} us  {share.cause:18} {at(share.line)}".rstrip())
        rows += [f"{'':32}via {' > '.join(share.calls)}"] * (len(share.calls) > 1)
    wasteful = sorted((a for a in profile.accesses if a.efficiency < 0.9), key=lambda a: -a.bytes / a.efficiency)
    if wasteful:
        rows.append("accesses that waste sectors or conflict in banks:")
        rows += [f"  {a.efficiency:4.0%} efficient {a.kind}, {a.bytes} bytes, {at(a.line)}" for a in wasteful[:5]]
    return "\n".join(rows)


def format_time(timing: Timing) -> str:
    return f"{timing.us:.2f}" + (" ({:.2f} to {:.2f})".format(*timing.range_us) if timing.range_us else "")


def format_baseline(timing: Timing, name: str) -> str:
    """A gap within the noise of a measurement, or the error of the model, is a tie."""
    if (us := timing.baselines.get(name)) is None:
        return ""
    margin = 1 + MODEL_ERROR
    low, high = timing.speedup_intervals.get(name, (us / timing.us / margin, us / timing.us * margin))
    return f"{us:.2f}" + " (tie)" * (low <= 1 <= high)


def format_config(config: Mapping[str, object], prefix: str = "") -> str:
    return prefix + " ".join(f"{name}={value}" for name, value in config.items()) if config else ""


def _timing_row(timing: Timing, profile: Profile | None, remark: str) -> str:
    floor = f"{timing.us - timing.floor_us:.2f} above its floor of {timing.floor_us:.3g}"
    row = f"  {timing.case}: {format_time(timing)} us, {floor}{remark}"
    if not profile:
        return row
    spills = sum(launch.spill_bytes for launch in profile.launches)
    return (
        f"{row}\n    {profile.counts}, {profile.instructions} warp instructions; estimated shares: {causes(profile)}"
        + f"; spills {spills} bytes" * (spills > 0)
    )
