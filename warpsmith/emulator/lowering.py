"""Lowers one parsed kernel into a program for the core."""

import re
from collections.abc import Iterable, Mapping, Sequence

from warpsmith.emulator import _core, flow
from warpsmith.emulator.builder import Builder
from warpsmith.emulator.control import Inliner
from warpsmith.emulator.machine_code import MachineCode
from warpsmith.emulator.pending_loads import mark_used_loads
from warpsmith.emulator.program import Operation, Program, find_runs
from warpsmith.emulator.ptx import Address, Entry, Group, Module, Variable

_FLOAT_TYPE = re.compile(r"\.(b?f16|f32|f64|tf32)")


def lower(module: Module, entry: Entry, placed: Mapping[str, int], machine_code: MachineCode) -> Program:
    """`placed` has the addresses of the variables in .global that have buffers. Any other is read-only."""
    own = [variable for function in (entry, *module.functions.values()) for variable in function.variables]
    variables = [variable for variable in (*module.variables, *own) if variable.name not in placed]

    def in_space(*spaces: str) -> list[Variable]:
        return [variable for variable in variables if variable.space in spaces and not variable.external]

    data_base = _core.CONST_WINDOW << _core.WINDOW_SHIFT
    parameters, _ = _lay_out(entry.parameters, 0)
    constant, data_end = _lay_out(in_space("const", "global"), data_base)
    shared, shared_end = _lay_out(in_space("shared"), _core.SHARED_BASE)
    dynamic = [variable for variable in variables if variable.external and variable.space == "shared"]
    shared_end += -shared_end % max((variable.align for variable in dynamic), default=1)
    shared |= {variable.name: shared_end for variable in dynamic}
    data = bytearray(data_end - data_base)
    for variable in in_space("const", "global"):
        start = constant[variable.name] - data_base
        data[start : start + len(variable.data)] = variable.data

    code = Builder(parameters | constant | shared | dict(placed), shared)
    inliner = Inliner(code, module)
    inliner.lower_kernel(entry)
    operations = mark_used_loads(code.operations, machine_code)
    for line in filter(machine_code.converts_to_integer, _float_addresses([entry, *module.functions.values()])):
        what = "with a floating-point result as its address: ptxas converts the value, where the PTX means its bits"
        found = [each for each in operations if each.ptx_line == line]
        inliner.unsupported += [(each, f"{each.opcode} {what}") for each in found[:1]]
    for operation in operations:
        if operation.op == _core.Op.SetRegisters and not machine_code.reallocates_registers():
            operation.op = _core.Op.Nop
    runs = find_runs(operations)
    flow.mark_blocking_waits(operations)
    flow.mark_pure_polls(operations, runs)
    flow.mark_progress(operations, runs)
    graph = flow.successors(operations, runs)
    slots, undefined = flow.allocate(operations, runs, graph)
    values = [value for value, _ in code.constants]
    kernel = _core.Kernel(
        values,
        [index for index, (_, is_shared) in enumerate(code.constants) if is_shared],
        [slots[word] for word in undefined],
        bytes(data),
        max(slots.values(), default=-1) + 1,
        min(shared_end - _core.SHARED_BASE, 1 << 30),
        min(inliner.local_bytes, 1 << 30),
    )
    for pc, (operation, position) in enumerate(zip(operations, flow.positions(runs, graph), strict=True)):
        _append(kernel, operation, slots, _core.LEADER * (pc in runs), position)
    offsets, sizes = [parameters[each.name] for each in entry.parameters], [each.size for each in entry.parameters]
    static_shared = shared_end - _core.SHARED_BASE
    return Program(operations, runs, offsets, sizes, inliner.unsupported, kernel, static_shared, machine_code, values)


def _float_addresses(functions: Sequence[Entry]) -> list[int]:
    """The PTX lines whose address is a register that a floating-point instruction writes."""
    instructions = [each for function in functions for each in function.instructions if each.operands]
    results = (each.operands[0] for each in instructions if _FLOAT_TYPE.search(each.opcode))
    floats = {register for each in results for register in (each.items if isinstance(each, Group) else [each])}
    return [
        each.ptx_line
        for each in instructions
        if any(isinstance(operand, Address) and operand.base in floats for operand in each.operands)
    ]


def _append(kernel: "_core.Kernel", operation: Operation, slots: dict[int, int], flags: int, position: int) -> None:
    kernel.append(
        operation.op,
        [slots[word] for word in operation.results],
        [slots.get(word, word) for word in operation.sources],
        [slots.get(word, word) for word in operation.guard],
        operation.form,
        operation.flags | flags,
        operation.space,
        operation.scope,
        operation.width,
        operation.count,
        operation.offset,
        operation.target,
        position,
    )


def _lay_out(variables: Iterable[Variable], start: int) -> tuple[dict[str, int], int]:
    addresses = {}
    for variable in variables:
        addresses[variable.name] = start = start + -start % variable.align
        start += variable.size
    return addresses, start
