"""The gates that need no GPU, for one bundle on one case: synchronization, numerics, estimated time."""

import math
import random
from collections.abc import Collection

from warpsmith.bundle.format import Bundle, BundleError
from warpsmith.contracts.spec import Buffer, Case, Contract
from warpsmith.contracts.workload import Workload
from warpsmith.emulator.findings import Finding, verdict_of
from warpsmith.emulator.machine import Access, Machine, occupancy
from warpsmith.evaluators.census import census
from warpsmith.evaluators.timing.estimate import Untimeable, estimate
from warpsmith.evaluators.verdict import CaseResult, Timing
from warpsmith.hardware import Gpu
from warpsmith.kernels.target import KERNEL, Candidate

_ACCESS = {
    "constant": Access.READ_ONLY,
    "input": Access.READ_ONLY | Access.PRODUCED,
    "output": Access.UNWRITTEN | Access.PRODUCED,
    "state": Access.PRODUCED,
    "scratch": Access.SCRATCH | Access.PRODUCED,
}


def access_of(buffer: Buffer, complete_at_launch: Collection[str] = ()) -> Access:
    return _ACCESS[buffer.role] & ~Access.PRODUCED if buffer.name in complete_at_launch else _ACCESS[buffer.role]


def check_resources(gpu: Gpu, bundle: Bundle) -> None:
    """Raises BundleError for a launch that the driver would refuse."""
    for launch in bundle.launches:
        room = occupancy(bundle, launch) * gpu.sms
        if launch.cooperative and math.prod(launch.grid) > room:
            raise BundleError(f"a cooperative launch of {math.prod(launch.grid)} blocks does not fit; {room} do")


def instruction_budget(moved_bytes: int) -> int:
    """Warp instructions: some twenty times what a reasonable kernel needs."""
    return 10_000_000 + 2 * moved_bytes


def run_gates(gpu: Gpu, contract: Contract, case: Case, bundle: Bundle, candidate: Candidate, seed: int) -> CaseResult:
    result = CaseResult(case=case.name, fingerprint=bundle.fingerprint(), warnings=list(bundle.warnings), worst_error=0)
    rng = random.Random(f"{seed} {case.name}")
    workload = Workload(contract, case, rng.getrandbits(63))
    moved_bytes = contract.moved_bytes(case)
    for epoch in range(case.epochs):
        traced = case.timed and epoch == 0
        machine = Machine(
            gpu,
            schedule_seed=0 if traced else rng.getrandbits(63),
            value_seed=rng.getrandbits(32),
            budget=instruction_budget(moved_bytes),
            trace=traced,
            sources=None if candidate.upstream else {KERNEL: candidate.kernel},
        )
        workload.begin_epoch()
        try:
            findings = emulate(machine, bundle, workload, candidate.complete_at_launch)
        except BundleError as error:
            return result.stopped("compile", "fail", str(error))
        if traced and case.quick:
            result.census = census((step.opcode, step.line) for each in machine.launches for step in each.program.steps)
        result.findings = findings or result.findings
        if (verdict := verdict_of(findings)) != "clean":
            return result.stopped("sync", "fail" if verdict == "unsafe" else "incomplete", findings[0].message)
        result.triggers_early |= machine.triggers_early

        comparison = workload.judge()
        result.worst_error = max(result.worst_error or 0, comparison.worst) if math.isfinite(comparison.worst) else None
        if comparison.problem:
            return result.stopped("numerics", "fail", f"in call {epoch + 1}: " * (epoch > 0) + comparison.problem)

        if traced:
            try:
                result.profile = estimate(gpu, bundle, machine)
            except Untimeable as error:
                return result.stopped("time", "incomplete", str(error))
            floor = gpu.floor_us(moved_bytes)
            result.timing = Timing(
                case=case.name, us=result.profile.us, floor_us=floor, source="estimated", hardware=gpu.name
            )
    return check_floor(result)


def emulate(
    machine: Machine, bundle: Bundle, workload: Workload, complete_at_launch: Collection[str] = ()
) -> list[Finding]:
    addresses = {
        name: machine.add_buffer(name, workload.memory[name].numpy(), access_of(buffer, complete_at_launch))
        for name, buffer in workload.buffers.items()
    }
    machine.enqueue(bundle, {**addresses, **workload.case.scalars})
    return machine.run()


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
