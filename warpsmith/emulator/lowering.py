"""Lowers one parsed kernel into a program for the core."""

from collections.abc import Iterable

from warpsmith.emulator import _core, flow
from warpsmith.emulator._core import Op
from warpsmith.emulator.builder import Builder, Unsupported
from warpsmith.emulator.opcodes import lower_instruction
from warpsmith.emulator.program import Program, Step, find_runs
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
    steps, runs = code.steps, find_runs(code.steps)
    flow.mark_blocking_waits(steps)
    graph = flow.successors(steps, runs)
    slots, undefined = flow.allocate(steps, runs, graph)
    kernel = _core.Kernel(
        list(code.constants),
        [slots[word] for word in undefined],
        bytes(data),
        max(slots.values(), default=-1) + 1,
        min(shared_end - _core.SHARED_BASE, 1 << 30),
        min(local_bytes, 1 << 30),
    )
    for pc, (step, position) in enumerate(zip(steps, flow.positions(runs, graph), strict=True)):
        results, sources, guard = (
            [slots.get(w, w) for w in words] for words in (step.results, step.sources, step.guard)
        )
        flags = step.flags | _core.LEADER * (pc in runs)
        kernel.append(
            step.op, results, sources, guard, step.form, flags, step.space, step.scope,
            step.width, step.count, step.offset, step.target, position,
        )  # fmt: skip
    offsets = [parameters[variable.name] for variable in entry.parameters]
    return Program(steps, runs, offsets, [variable.size for variable in entry.parameters], unsupported, kernel)


def _lay_out(variables: Iterable[Variable], start: int) -> tuple[dict[str, int], int]:
    addresses = {}
    for variable in variables:
        addresses[variable.name] = start = start + -start % variable.align
        start += variable.size
    return addresses, start


def _lower_body(code: Builder, module: Module, entry: Entry) -> list[tuple[Step, str]]:
    starts, unsupported = [], []
    for instruction in entry.instructions:
        starts.append(start := len(code.steps))
        try:
            _lower_guarded(code, entry, instruction, start)
        except Unsupported as error:
            code.steps[start:] = [Step(Op.Unknown)]
            unsupported.append((code.steps[-1], f"{instruction.opcode} {error}".strip()))
        for step in code.steps[start:]:
            step.opcode, step.file = instruction.opcode, module.files.get(instruction.file, "")
            step.line, step.lineless = instruction.line, instruction.lineless
    starts.append(len(code.steps))
    code.steps.append(Step(Op.Exit, opcode="ret"))
    for step in code.steps:
        if step.op == Op.Branch:
            step.target = starts[step.target]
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
    steps = code.steps[start:]
    del code.steps[start:]
    predicate = code.source(guard.predicate if isinstance(guard, Negated) else guard)
    if len(steps) > 1:  # one of them may overwrite the predicate
        predicate = code.compute("mov.pred", code.fresh(), predicate)
    for step in steps:
        step.guard = predicate
        step.flags |= _core.NEGATE_GUARD * isinstance(guard, Negated)
    code.steps += steps
