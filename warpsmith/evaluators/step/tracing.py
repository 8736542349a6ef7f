"""One call of a bundle, run for its tape alone. The gates have judged its kernel, or will."""

import pickle
from dataclasses import replace

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case
from warpsmith.contracts.workload import Workload
from warpsmith.emulator.findings import verdict_of
from warpsmith.emulator.machine import Machine
from warpsmith.errors import GateFailure
from warpsmith.evaluators.gates import instruction_budget
from warpsmith.evaluators.heap import trim
from warpsmith.evaluators.placing import emulate
from warpsmith.evaluators.timing.recipes import packed
from warpsmith.evaluators.timing.tape import Untimeable, tape_of
from warpsmith.hardware import Gpu


def trace(contract: Contract, case: Case, gpu: Gpu, bundle: Bundle) -> bytes:
    """Its inputs are warm, since the launch before has just written them."""
    [call] = Workload(contract, case, 0).begin_calls(1)
    budget = instruction_budget(contract.moved_bytes(case)) * case.ranks
    machine = Machine(gpu, case.ranks, budget=budget, trace=True, sources={})
    inputs = {name for name, buffer in call.buffers.items() if buffer.role == "input"}
    try:
        if verdict_of(findings := emulate(machine, bundle, [call])) != "clean":
            raise Untimeable(findings[0].message)
        warm = [number for name, number in machine.buffer_numbers.items() if name.partition(" of rank")[0] in inputs]
        return packed(pickle.dumps(replace(tape_of(machine), warm=warm, least_bytes=call.moved_bytes())))
    except Untimeable as error:
        raise GateFailure(f"{contract.path.parent.name} cannot be timed at {case.name}: {error}") from None
    finally:
        del machine
        trim()
