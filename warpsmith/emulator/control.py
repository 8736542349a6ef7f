"""Lowers a kernel's statements in order, with their guards and branches. A call becomes the body of its function."""

import re
from dataclasses import dataclass, field

from warpsmith.emulator import _core
from warpsmith.emulator._core import Op, Space
from warpsmith.emulator.builder import Builder, Unsupported
from warpsmith.emulator.opcodes import lower_instruction
from warpsmith.emulator.program import Operation
from warpsmith.emulator.ptx import Entry, Instruction, Module, Negated, Symbol
from warpsmith.emulator.rules import require

_MAX_OPERATIONS = 1 << 20  # calls within calls can multiply a short text
_MAX_CALL_DEPTH = 32


@dataclass
class _Frame:
    function: Entry
    callers: tuple[str, ...]
    branches: list[Operation] = field(default_factory=list)
    """Until the function ends, their targets count its instructions, and not the kernel's operations."""


class Inliner:
    def __init__(self, code: Builder, module: Module) -> None:
        self._code, self._module = code, module
        self._passed: dict[str, dict[str, int]] = {}  # by function: the parameters of the calls that it makes
        self.unsupported: list[tuple[Operation, str]] = []
        self.local_bytes = 0

    def lower_kernel(self, entry: Entry) -> None:
        self._lower_function(_Frame(entry, ()), {})
        self._code.operations.append(Operation(Op.Exit, opcode="ret"))

    def _allocate(self, function: Entry) -> dict[str, int]:
        """No function calls itself, so each needs one frame."""
        if function.name not in self._passed:
            passed = self._passed[function.name] = {}
            for variable in sorted(function.variables, key=lambda variable: variable.size):
                if variable.space in ("local", "param"):
                    self.local_bytes += -self.local_bytes % variable.align
                    (passed if variable.space == "param" else self._code.symbols)[variable.name] = self.local_bytes
                    self.local_bytes += variable.size
        return self._passed[function.name]

    def _lower_function(self, frame: _Frame, arguments: dict[str, int]) -> None:
        code, starts = self._code, []
        parameters = self._allocate(frame.function) | arguments
        for instruction in frame.function.instructions:
            starts.append(start := len(code.operations))
            code.call_parameters = parameters
            try:
                self._lower_guarded(frame, instruction)
            except Unsupported as error:
                code.operations[start:] = [Operation(Op.Unknown)]
                self.unsupported.append((code.operations[-1], f"{instruction.opcode} {error}".strip()))
            for operation in code.operations[start:]:
                if not operation.opcode:
                    operation.opcode, operation.file = instruction.opcode, self._module.files.get(instruction.file, "")
                    operation.line, operation.lineless = instruction.line, instruction.lineless
                    operation.ptx_line, operation.calls = instruction.ptx_line, instruction.calls
        starts.append(len(code.operations))
        for branch in frame.branches:
            branch.target = starts[branch.target]

    def _lower_guarded(self, frame: _Frame, instruction: Instruction) -> None:
        code, guard, name = self._code, instruction.guard, instruction.opcode.split(".")[0]
        predicate = [] if guard is None else code.source(guard.predicate if isinstance(guard, Negated) else guard)
        start, negated = len(code.operations), _core.NEGATE_GUARD * isinstance(guard, Negated)
        if name in ("call", "brx"):  # these have guards of their own, so the lanes that skip them branch past
            skip = Operation(Op.Branch, guard=predicate, flags=negated ^ _core.NEGATE_GUARD)
            code.operations += [skip] * bool(predicate)
            (self._call if name == "call" else self._branch_by_index)(frame, instruction)
            skip.target = len(code.operations)
            return
        if instruction.opcode in ("bra", "bra.uni"):
            labels = [operand.text for operand in instruction.operands if isinstance(operand, Symbol)]
            self._branch(frame, self._find_label(frame, instruction, " ".join(labels)))
        elif name == "ret" and frame.callers:
            self._branch(frame, len(frame.function.instructions))
        else:
            lower_instruction(code, instruction.opcode, list(instruction.operands))
        if not predicate:
            return
        operations = code.operations[start:]
        del code.operations[start:]
        if len(operations) > 1:  # one of them may overwrite the predicate
            predicate = code.compute("mov.pred", code.fresh(), predicate)
        for operation in operations:
            operation.guard = predicate
            operation.flags |= negated
        code.operations += operations

    def _find_label(self, frame: _Frame, instruction: Instruction, name: str) -> int:
        labels = frame.function.labels
        for scope in reversed(instruction.scopes):
            if (scope, name) in labels:
                return labels[scope, name]
        raise Unsupported("to an unknown label")

    def _branch(self, frame: _Frame, target: int, guard: list[int] | None = None) -> None:
        self._code.emit(Op.Branch, [], [], target=target, guard=guard or [])
        frame.branches.append(self._code.operations[-1])

    def _branch_by_index(self, frame: _Frame, instruction: Instruction) -> None:
        code, operands = self._code, instruction.operands
        require(len(operands) == 2 and getattr(operands[1], "text", "") in frame.function.branch_targets)
        for index, label in enumerate(frame.function.branch_targets[getattr(operands[1], "text", "")]):
            chosen = code.compute("setp.eq.u32", code.fresh(), code.source(operands[0]) + code.constant(index))
            self._branch(frame, self._find_label(frame, instruction, label), chosen)
        code.emit(Op.Trap, [], [])

    def _call(self, frame: _Frame, instruction: Instruction) -> None:
        code = self._code
        text = ", ".join(operand.text if isinstance(operand, Symbol) else "?" for operand in instruction.operands)
        match = re.fullmatch(r"(?:\(([^()]*)\), )?([\w$]+)(?:, \(([^()]*)\))?", text)
        if not match:
            raise Unsupported("through a pointer")
        results, name, arguments = (
            re.findall(r"[\w$%]+", match[1] or ""),
            match[2],
            re.findall(r"[\w$%]+", match[3] or ""),
        )
        require({*results, *arguments} <= set(code.call_parameters))
        addresses = [code.call_parameters[each] for each in (*results, *arguments)]
        if name == "__assertfail":
            return code.emit(Op.Trap, [], [], form=1)
        if name == "vprintf" and (len(results), len(arguments)) == (1, 2):
            return self._print(*addresses)
        callee, callers = self._module.functions.get(name), (*frame.callers, frame.function.name)
        if not callee or name in callers or len(callers) > _MAX_CALL_DEPTH or len(code.operations) > _MAX_OPERATIONS:
            raise Unsupported(f"of {name[:80]}, which {'is recursive or too large' if callee else 'is external'}")
        require((len(results), len(arguments)) == (len(callee.results), len(callee.parameters)))
        names = [variable.name for variable in (*callee.results, *callee.parameters)]
        self._lower_function(_Frame(callee, callers), dict(zip(names, addresses, strict=True)))

    def _print(self, result: int, *arguments: int) -> None:
        code, words = self._code, self._code.fresh(4)
        for index, address in enumerate(arguments):
            code.emit(Op.Load, words[2 * index :][:2], code.constant(address, 2), space=Space.local, width=4, count=2)
        code.emit(Op.Print, [], words)
        code.emit(Op.Store, [], code.constant(result, 2) + code.constant(0), space=Space.local, width=4, count=1)
