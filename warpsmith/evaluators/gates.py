"""The gates that need no GPU, for one bundle on one case: synchronization, numerics, estimated time."""

import json
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from warpsmith.bundle.format import Bundle, BundleError
from warpsmith.bundle.sass import begin_disassembly
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.draws import MOVES
from warpsmith.contracts.inference import infer
from warpsmith.contracts.spec import Case
from warpsmith.contracts.workload import Workload
from warpsmith.emulator.findings import Finding, verdict_of
from warpsmith.emulator.launches import require_room
from warpsmith.emulator.machine import Machine
from warpsmith.evaluators.census import census
from warpsmith.evaluators.coverage import coverage_of
from warpsmith.evaluators.heap import trim, trimmed
from warpsmith.evaluators.placing import emulate
from warpsmith.evaluators.timing.estimate import estimate, ranges
from warpsmith.evaluators.timing.tape import Untimeable, tape_of
from warpsmith.evaluators.verdict import CaseResult, Coverage, Timing
from warpsmith.hardware import Gpu
from warpsmith.targets.candidate import KERNEL, Candidate
from warpsmith.targets.upstream import UpstreamKernel

_DRAWN_TOGETHER = 3  # calls of several ranks: enough to reuse a mailbox, and each has weights of its own
Shortcut = Callable[[Workload], tuple[Machine, list[Finding]] | None]
"""Emulates a case's only call on a machine that has run part of it already, or gives None if it cannot."""


def check_resources(gpu: Gpu, bundle: Bundle) -> None:
    """Raises BundleError for a launch that the driver would refuse."""
    for launch in bundle.launches:
        require_room(gpu, launch, bundle.resources[launch.kernel])


def instruction_budget(moved_bytes: int) -> int:
    """Warp instructions: some twenty times what a reasonable kernel needs."""
    return 10_000_000 + 2 * moved_bytes


def undeclared(contract: Contract, case: Case) -> bytes:
    return json.dumps(infer(contract, case).notes).encode()


def with_counterexample(result: CaseResult, case: Case, seed: int) -> CaseResult:
    """A listed case meets every candidate, so it need not be kept for a failure that its values play no part in."""
    any_values = result.gate == "compile" or any(each.kind == "unsupported" for each in result.findings)
    if result.outcome in ("pass", "error") or case.seed is not None or (any_values and not case.hidden):
        return result
    return result.model_copy(update={"counterexample": counterexample(case, seed)})


def counterexample(case: Case, seed: int) -> dict[str, Any]:
    return dict(json.loads(json.dumps(asdict(replace(case, seed=case.seed_from(seed), timed=False)))))


def machine_for(
    gpu: Gpu, calls: Sequence[Workload], candidate: Candidate, rng: random.Random, *, in_order: bool, brief: bool
) -> Machine:
    ranks = calls[0].case.ranks
    return Machine(
        gpu,
        ranks,
        schedule_seed=0 if in_order else rng.getrandbits(63),
        value_seed=rng.getrandbits(32),
        budget=sum(instruction_budget(_moved_bytes(call)) for call in calls) * ranks,
        trace=in_order,
        traces_first_rank=brief,
        sources=None if isinstance(candidate, UpstreamKernel) else {KERNEL: candidate.kernel},
    )


@trimmed()
def run_gates(
    contract: Contract,
    case: Case,
    gpu: Gpu,
    bundle: Bundle,
    candidate: Candidate,
    seed: int,
    shortcut: Shortcut | None = None,
    *,
    brief: bool = False,
) -> CaseResult:
    """A `brief` estimate of the time is from rank 0 and the central constants alone."""
    result = CaseResult(case=case.name, fingerprint=bundle.fingerprint(), warnings=list(bundle.warnings), worst_error=0)
    theirs = candidate if isinstance(candidate, UpstreamKernel) else None
    if case.timed:
        begin_disassembly(bundle.cubin)
    rng = random.Random(seed := case.seed_from(seed))
    workload, result.coverage = Workload(contract, case, seed), Coverage()
    # Ranks drift apart, so their calls all go into one run. One GPU's calls each get a run, at the same addresses.
    together = 1 if case.ranks == 1 else _DRAWN_TOGETHER if case.moves else case.epochs
    for epoch in range(0, case.epochs, together):
        # A counterexample of a timed case is traced too, since that decides the order of the blocks.
        in_order = bool(seed % 2 or case.timed) and epoch == 0
        traced, calls = case.timed and epoch == 0, workload.begin_calls(min(together, case.epochs - epoch))
        try:
            if shortcut and (taken := shortcut(workload)):
                machine, findings = taken
            else:
                machine = machine_for(gpu, calls, candidate, rng, in_order=in_order, brief=brief or not traced)
                findings = emulate(machine, bundle, calls, theirs.complete_at_launch if theirs else ())
        except BundleError as error:
            return result.stopped("compile", "fail", str(error))
        if traced:
            first_call = [each for each in machine.launches if each.rank == 0][: len(bundle.launches)]
            result.census = census(operation for each in first_call for operation in each.program.operations)
        result.findings = findings or result.findings
        if (verdict := verdict_of(findings)) != "clean":
            result.call = _which(case, range(epoch, epoch + len(calls)))
            return result.stopped("sync", "fail" if verdict == "unsafe" else "incomplete", findings[0].message)
        result.coverage |= coverage_of(machine)
        result.triggers_early |= machine.triggers_early
        profile, times, untimeable = None, {}, ""
        try:
            if traced:
                tape, least = tape_of(machine), 0 if contract.operator else calls[0].moved_bytes()
                profile = estimate(gpu, tape, least, None if theirs else KERNEL)
                times = {} if brief else ranges(gpu, tape, least, us=profile.us)
                del tape
        except Untimeable as error:
            untimeable = str(error)
        del machine  # the reference needs its memory
        trim()

        for number, judged in enumerate((call.judge() for call in calls), epoch):
            result.worst_error = max(result.worst_error or 0, judged.worst) if math.isfinite(judged.worst) else None
            if judged.problem:
                result.call = _which(case, range(number, number + 1))
                return result.stopped("numerics", "fail", judged.problem)

        if untimeable:
            return result.stopped("time", "incomplete", untimeable)
        if profile:
            if contract.operator:  # it cannot say which inputs a call needs, but a right kernel shows what is enough
                least = max(1, min(contract.moved_bytes(case), profile.counts.hbm_bytes))
            result.profile, floor = profile, gpu.floor_us(least)
            result.timing = Timing(
                case=case.name, us=profile.us, floor_us=floor, source="estimated", hardware=gpu.name, scenarios=times
            )
    return check_floor(result)


def _moved_bytes(call: Workload) -> int:
    """A contract may count the gaps of a drawn call's strides, which are gigabytes."""
    moved = call.contract.moved_bytes(call.case)
    return min(moved, 2 * sum(each.size_bytes for each in call.buffers.values())) if call.call.move else moved


def _which(case: Case, numbers: range) -> str:
    """In words that give no shape away."""
    if len(numbers) > 1 or not case.moves:
        return f"in call {numbers[0] + 1}" if len(numbers) == 1 and numbers[0] else ""
    [number] = numbers
    before = f"; the call before had {MOVES[case.moves[number - 1]]}" if number else ""
    return f"in call {number + 1}, which has {MOVES[case.moves[number]]}{before}"


def excuse_unknown(result: CaseResult) -> CaseResult:
    """Lets a case go on to the GPU if all that stopped it is something that the emulator does not know."""
    causes = [finding for finding in result.findings if finding.severity != "advisory"]
    if (result.gate, result.outcome) != ("sync", "incomplete") or any(each.kind != "unsupported" for each in causes):
        return result
    unchecked = [f"{each.message} (line {each.sites[0].line})" if each.sites else each.message for each in causes]
    passed = {"gate": None, "outcome": "pass", "problem": "", "unchecked": unchecked, "triggers_early": True}
    return result.model_copy(update=passed)


def check_floor(result: CaseResult) -> CaseResult:
    timing = result.timing
    if not timing or timing.us >= timing.floor_us:
        return result
    return result.stopped(
        "time",
        "error",
        f"the {timing.source} time of {timing.us:.3g} us is under the physical floor of {timing.floor_us:.3g} us, "
        "so the timer or the contract's moved_bytes() is wrong",
    )
