"""Compares two kernel sets case by case: for what has changed, the full gates on fresh seeds, and both times."""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

from pydantic import BaseModel, computed_field

from warpsmith.buckets import BUCKETS, bucket_of
from warpsmith.contracts.search import variant_cases
from warpsmith.contracts.spec import Case
from warpsmith.errors import InputError, ToolFault
from warpsmith.evaluators import feedback
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.verdict import CaseResult, Source
from warpsmith.regress.kernel_sets import EARLIER_GATES, KernelSet, Member
from warpsmith.targets.candidate import Candidate

Status = Literal["failed", "dropped", "slower", "faster", "same", "added", "passed", "unchanged"]
REGRESSIONS = ("failed", "dropped", "slower")


class Row(BaseModel):
    target: str
    case: str
    status: Status
    old_us: float | None = None
    new_us: float | None = None
    detail: str = ""


class Comparison(BaseModel):
    old: str
    new: str
    source: Source
    hardware: str
    seed: int | None
    tolerance: float
    notes: list[str] = []
    cases: list[Row] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Literal["pass", "fail"]:
        return "fail" if any(row.status in REGRESSIONS for row in self.cases) else "pass"


def common_gpu(old: KernelSet, new: KernelSet, asked: str | None) -> str | None:
    claims = {f"{each.name} is for": each.gpu for each in (old, new)} | {"--gpu is": asked and asked.strip().lower()}
    if len(gpus := {gpu for gpu in claims.values() if gpu}) > 1:
        which = ", and ".join(f"{who} {gpu}" for who, gpu in claims.items() if gpu)
        raise InputError(f"one GPU cannot be compared with another: {which}")
    return min(gpus, default=None)


def require_one_source(old: KernelSet, new: KernelSet, options: Options, estimate: bool) -> None:
    if len(old.sources | new.sources) > 1:
        which = ", and ".join(f"{s.name} has {' and '.join(sorted(s.sources))} ones" for s in (old, new) if s.sources)
        raise InputError(f"measured times cannot be compared with estimated times: {which}")
    if "measured" in old.sources | new.sources and not (options.measure or estimate):
        raise InputError(f"the times were measured, and no {options.gpu.name} is here; --estimate compares estimates")


def compare(
    old: KernelSet,
    new: KernelSet,
    options: Options,
    seed: int,
    tolerance: float,
    status: Callable[[str], None],
    progress: Callable[[int, int], None],
    *,
    everything: bool = False,
) -> Comparison:
    """Unless `everything` is asked for, a case is judged only if its code, contract or gates differ."""
    source: Source = "measured" if options.measure else "estimated"
    result = Comparison(
        old=old.name, new=new.name, source=source, hardware=options.gpu.name, seed=seed, tolerance=tolerance
    )
    usual = old.usual_targets | new.usual_targets
    for name in new.members if new.is_run else old.members | new.members:  # a run speaks of one target
        before, after = old.members.get(name), new.members.get(name)
        if usual and name not in usual and not any(m and m.shapes for m in (before, after)):
            continue  # no export need carry it
        if after is None:
            result.cases.append(Row(target=name, case="all", status="dropped", detail=f"{new.name} has no {name}"))
            continue
        same_contract = before and before.target.contract.content == after.target.contract.content
        same_gates = before and before.gates == after.gates != EARLIER_GATES
        if before and not same_contract:
            result.notes.append(f"The contract of {name} changed. Both sides ran under the new one; read its diff.")
        with Evaluator(after.target, options) as evaluator:
            evaluator.on_progress = progress
            may_skip = bool(same_contract and same_gates and not everything)
            result.cases += _target_rows(evaluator, before, after, seed, tolerance, may_skip, status)
    return result


def _target_rows(
    evaluator: Evaluator,
    old: Member | None,
    new: Member,
    seed: int,
    tolerance: float,
    may_skip: bool,
    status: Callable[[str], None],
) -> Iterator[Row]:
    name, (cases, dropped) = evaluator.target.name, _cases(evaluator, old, new, seed)
    yield from (Row(target=name, case=case, status="dropped", detail=why) for case, why in dropped.items())
    for bucket in BUCKETS:
        if own := [case for case in cases if bucket_of(case.rows) == bucket]:
            status(f"{name}, rows {bucket}")
            known = [case for case in own if old and (not old.shapes or case.dims in old.shapes)]
            rival, candidate = old.by_bucket.get(bucket) if old else None, new.by_bucket[bucket]
            same = evaluator.with_same_code(rival, candidate, known) if rival and may_skip else []
            yield from (Row(target=name, case=case.name, status="unchanged") for case in same)
            if own := [case for case in own if case not in same]:
                yield from _rows(
                    evaluator, rival, [case for case in known if case in own], candidate, own, seed, tolerance
                )


def _cases(evaluator: Evaluator, old: Member | None, new: Member, seed: int) -> tuple[list[Case], dict[str, str]]:
    """What to run, and what the old set had that the new one lacks."""
    contract, dropped = evaluator.contract, {}
    if old and old.shapes and new.shapes:
        lost = [dims for dims in old.shapes if dims not in new.shapes]
        dropped = {contract.cases_for(dims, seed)[0].name: "the new export has no such variant" for dims in lost}
    elif old and not old.shapes and not new.shapes:
        kept = {case.name: case for case in contract.cases}
        for case in old.target.contract.cases:
            if not (now := kept.get(case.name)):
                dropped[case.name] = "the new contract has no such case"
            elif (
                (now.dims, now.family) != (case.dims, case.family) or now.timed < case.timed or now.epochs < case.epochs
            ):
                dropped[case.name] = "the new contract's case of this name has another shape, or checks less"
    if shapes := new.shapes or (old and old.shapes):
        cases = [case for dims in shapes for case in variant_cases(contract, dims, seed)]
        if not new.shapes:
            cases += [case for case in evaluator.cases(True, seed) if case.name not in {each.name for each in cases}]
        return cases, dropped
    return evaluator.cases(True, seed), dropped


def _rows(
    evaluator: Evaluator,
    old: Candidate | None,
    known: Sequence[Case],
    new: Candidate,
    cases: Sequence[Case],
    seed: int,
    tolerance: float,
) -> Iterator[Row]:
    """`known` are the cases that the old kernel has code for."""
    target = evaluator.target.name
    timed = [case for case in known if case.timed]
    before = {result.case: result for result in evaluator.check_each(old, timed, seed)} if old and timed else {}
    for case, result in zip(cases, evaluator.check_each(new, cases, seed), strict=True):
        was = before.get(case.name)
        rivals = {"old": old} if old and was and was.outcome == "pass" else {}
        if evaluator.source == "measured" and result.outcome == "pass":
            [result] = evaluator.measure(new, [case], [result], seed, rivals)
        elif rivals and was and was.timing and result.timing:
            result.timing.add_baseline("old", was.timing)
        if fault := next((each for each in (result, was) if each and each.outcome == "error"), None):
            raise ToolFault(f"{target}, {case.name}: {fault.problem}")
        yield _row(target, result, was, tolerance)


def _row(target: str, result: CaseResult, was: CaseResult | None, tolerance: float) -> Row:
    row, timing = Row(target=target, case=result.case, status="passed"), result.timing
    if result.outcome != "pass":
        row.status, row.detail = (
            "failed",
            f"{result.outcome} at the {result.gate} gate {feedback.describe_failure(result)}",
        )
    elif timing and "old" not in timing.baselines:
        row.status, row.new_us = "added", timing.us
        row.detail = f"the old kernel does not pass the {was.gate} gate" if was else ""
    elif timing:
        row.old_us, row.new_us = timing.baselines["old"], timing.us
        row.status = speed_status(timing.speedup_intervals.get("old", (row.old_us / row.new_us,) * 2), tolerance)
    return row


def speed_status(speedup_interval: tuple[float, float], tolerance: float) -> Status:
    low, high = speedup_interval
    return "slower" if high < 1 / (1 + tolerance) else "faster" if low > 1 + tolerance else "same"
