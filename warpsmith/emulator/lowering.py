"""Lowers one parsed kernel into a program for the core."""

from collections.abc import Iterable

from warpsmith.emulator import _core, flow
from warpsmith.emulator._core import Op
from warpsmith.emulator.builder import Builder, Unsupported
from warpsmith.emulator.opcodes import lower_instruction
from warpsmith.emulator.program import Operation, Program, find_runs
from warpsmith.emulator.ptx import Entry, Instruction, Module, Negated, Symbol, Variable


def lower(module: Module, entry: Entry) -> Program:
    variables = [*module.variables, *entry.variables]

    def in_space(*spaces: str) -> list[Variable]:
        return [variable for variable in variables if variable.space in spaces and not variable.external]

    # Variables in .global are laid out with the constants: one that outlived a launch could cache results.
    data_base = _core.CONST_WINDOW << _core.WINDOW_SHIFT
    parameters, _ = _lay_out(entry.parameters, 0)
    local, local_bytes = _lay_out(in_space("local"), 0)
    constant, data_end = _lay_out(in_space("const", "global"), data_base)
    shared, shared_end = _lay_out(in_space("shared"), _core.SHARED_BASE)
    dynamic = [variable for variable in variables if variable.external and variable.space == "shared"]
    shared_end += -shared_end % max((variable.align for variable in dynamic), default=1)
    data = bytearray(data_end - data_base)
    for variable in in_space("const", "global"):
        start = constant[variable.name] - data_base
        data[start : start + len(variable.data)] = variable.data

    code = Builder(parameters | local | constant | shared | {variable.name: shared_end for variable in dynamic})
    unsupported = _lower_body(code, module, entry)
    operations, runs = code.operations, find_runs(code.operations)
    flow.mark_blocking_waits(operations)
    graph = flow.successors(operations, runs)
    slots, undefined = flow.allocate(operations, runs, graph)
    kernel = _core.Kernel(
        list(code.constants),
        [slots[word] for word in undefined],
        bytes(data),
        max(slots.values(), default=-1) + 1,
        min(shared_end - _core.SHARED_BASE, 1 << 30),
        min(local_bytes, 1 << 30),
    )
    for pc, (operation, position) in enumerate(zip(operations, flow.positions(runs, graph), strict=True)):
        results, sources, guard = (
            [slots.get(w, w) for w in words] for words in (operation.results, operation.sources, operation.guard)
        )
        flags = operation.flags | _core.LEADER * (pc in runs)
        kernel.append(
            operation.op,
            results,
            sources,
            guard,
            operation.form,
            flags,
            operation.space,
            operation.scope,
            operation.width,
            operation.count,
            operation.offset,
            operation.target,
            position,
        )
    offsets = [parameters[variable.name] for variable in entry.parameters]
    return Program(operations, runs, offsets, [variable.size for variable in entry.parameters], unsupported, kernel)


def _lay_out(variables: Iterable[Variable], start: int) -> tuple[dict[str, int], int]:
    addresses = {}
    for variable in variables:
        addresses[variable.name] = start = start + -start % variable.align
        start += variable.size
    return addresses, start


def _lower_body(code: Builder, module: Module, entry: Entry) -> list[tuple[Operation, str]]:
    starts, unsupported = [], []
    for instruction in entry.instructions:
        starts.append(start := len(code.operations))
        try:
            _lower_guarded(code, entry, instruction, start)
        except Unsupported as error:
            code.operations[start:] = [Operation(Op.Unknown)]
            unsupported.append((code.operations[-1], f"{instruction.opcode} {error}".strip()))
        for operation in code.operations[start:]:
            operation.opcode, operation.file = instruction.opcode, module.files.get(instruction.file, "")
            operation.line, operation.lineless = instruction.line, instruction.lineless
    starts.append(len(code.operations))
    code.operations.append(Operation(Op.Exit, opcode="ret"))
    for operation in code.operations:
        if operation.op == Op.Branch:
            operation.target = starts[operation.target]
    return unsupported


def _lower_guarded(code: Builder, entry: Entry, instruction: Instruction, start: int) -> None:
    if instruction.opcode in ("bra", "bra.uni"):
        names = [operand.text for operand in instruction.operands if isinstance(operand, Symbol)]
        keys = [(scope, name) for scope in reversed(instruction.scopes) for name in names]
        if (target := next((entry.labels[key] for key in keys if key in entry.labels), None)) is None:
            raise Unsupported("to an unknown label")
        code.emit(Op.Branch, [], [], target=target)
    else:
        lower_instruction(code, instruction.opcode, list(instruction.operands))
    if (guard := instruction.guard) is None:
        return
    operations = code.operations[start:]
    del code.operations[start:]
    predicate = code.source(guard.predicate if isinstance(guard, Negated) else guard)
    if len(operations) > 1:  # one of them may overwrite the predicate
        predicate = code.compute("mov.pred", code.fresh(), predicate)
    for operation in operations:
        operation.guard = predicate
        operation.flags |= _core.NEGATE_GUARD * isinstance(guard, Negated)
    code.operations += operations
