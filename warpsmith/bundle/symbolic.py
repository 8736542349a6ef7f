"""Runs a function of MLIR's LLVM dialect on symbols, and notes what it computes from them as formulas."""

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from warpsmith.bundle.formulas import OPERATIONS, Formula, Operand, float_bits, result_of
from warpsmith.bundle.llvm_types import Aggregate, Scalar, Type, leaves, parse_type
from warpsmith.errors import CandidateError

Value = Operand | list["Value"]
_DYNAMIC_INDEX = -(1 << 31)
_PREDICATES = {
    "icmp": ("ueq", "une", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"),
    "fcmp": ("", "feq", "fgt", "fge", "flt", "fle", "fne", "", "feq", "fgt", "fge", "flt", "fle", "fne", "", ""),
}
_IN_THE_KERNEL = "do that in the kernel, or on compile-time constants"


def assembled(kind: Type, values: Iterator[Operand]) -> Value:
    return next(values) if isinstance(kind, Scalar) else [assembled(member, values) for member in kind.members]


def _flat(value: Value) -> list[Operand]:
    return [leaf for member in value for leaf in _flat(member)] if isinstance(value, list) else [value]


def _with_member(whole: Any, position: Sequence[int], member: Value) -> Value:
    if not position:
        return member
    at, *deeper = position
    return [*whole[:at], _with_member(whole[at], deeper, member), *whole[at + 1 :]]


class Interpreter:
    """Its stack has addresses of its own. Calls of functions that have no body go to `call`."""

    def __init__(self, module: Any, call: Callable[[str, list[Any]], int]) -> None:
        named = (each for each in module.body.operations if "sym_name" in each.attributes)
        self._definitions, self._call = {each.attributes["sym_name"].value: each for each in named}, call
        self.formulas: list[Formula] = []
        self.globals: dict[int, str] = {}
        """By address. Each holds its own address."""
        self._memory: dict[int, int | tuple[str, int, int]] = {}
        """A byte, or a part of a symbol: its name, which of its bytes, and how many it has."""
        self._top = 1 << 20

    def parameter_types(self, function: str) -> list[Type]:
        return [parse_type(str(each.type)) for each in self._definitions[function].regions[0].blocks[0].arguments]

    def run(self, function: str, arguments: Sequence[Value]) -> Value:
        regions = self._definitions[function].regions
        if not len(regions[0].blocks):
            return self._call(function, list(arguments))
        block, values = regions[0].blocks[0], dict[Any, Value]()
        while True:
            values.update(zip(block.arguments, arguments, strict=True))
            *body, last = (each.operation for each in block.operations)
            for operation in body:
                result = self._step(operation, [values[each] for each in operation.operands])
                values.update((each, result) for each in operation.results)
            arguments, taken = [values[each] for each in last.operands], 0
            if last.name == "llvm.return":
                return arguments[0] if arguments else 0
            if last.name == "llvm.cond_br":
                if isinstance(arguments[0], str):
                    raise CandidateError(f"the launcher branches or loops on a run-time value; {_IN_THE_KERNEL}")
                split, taken = 1 + last.attributes["operandSegmentSizes"][1], int(not arguments[0])
                arguments = arguments[split:] if taken else arguments[1:split]
            elif last.name != "llvm.br":
                raise CandidateError(f"the launcher's host code ends in {last.name}")
            block = last.successors[taken]

    def compute(self, operation: str, operands: Sequence[Operand], operand_bits: int, bits: int) -> Operand:
        formula = Formula(operation, tuple(operands), operand_bits, bits)
        if all(isinstance(each, int) for each in operands):
            return result_of(formula, list(map(int, operands)))
        self.formulas.append(formula)
        return f"${len(self.formulas) - 1}"

    def store(self, address: int, value: Operand, size: int) -> None:
        for index in range(size):
            self._memory[address + index] = (value, index, size) if isinstance(value, str) else value >> 8 * index & 255

    def load(self, address: int, size: int) -> Operand:
        data, symbols = self.read(address, size)
        if symbols and symbols.get(0, ("", 0))[1] != size:
            raise CandidateError(f"the launcher takes a run-time value apart; {_IN_THE_KERNEL}")
        return symbols[0][0] if symbols else int.from_bytes(data, "little")

    def read(self, address: int, size: int) -> tuple[bytes, dict[int, tuple[str, int]]]:
        """The bytes, with zeros for symbols and where nothing was stored. By offset, each symbol with its size."""
        cells = [self._memory.get(address + offset, 0) for offset in range(size)]
        symbols = {at - cell[1]: (cell[0], cell[2]) for at, cell in enumerate(cells) if not isinstance(cell, int)}
        return bytes(cell if isinstance(cell, int) else 0 for cell in cells), symbols

    def _allocate(self, size: int) -> int:
        address, self._top = self._top, self._top + size + -size % 128 + 128
        return address

    def _step(self, operation: Any, operands: list[Any]) -> Value:
        name, attributes = operation.name.removeprefix("llvm.").removeprefix("intr."), operation.attributes
        kind = parse_type(str(operation.results[0].type)) if len(operation.results) else Aggregate(())
        if name in ("load", "store") and isinstance(operands[-1], str):
            raise CandidateError(f"the launcher reads or writes a buffer; {_IN_THE_KERNEL}")
        match name:
            case "mlir.constant":
                return _constant(attributes["value"], kind)
            case "mlir.zero" | "mlir.undef" | "mlir.poison" | "assume" | "lifetime.start" | "lifetime.end":
                return assembled(kind, iter(int, 1))
            case "mlir.addressof":
                self.globals[address := self._allocate(8)] = attributes["global_name"].value
                self.store(address, address, 8)
                return address
            case "alloca":
                return self._allocate(operands[0] * parse_type(str(attributes["elem_type"])).size)
            case "load":
                return assembled(kind, (self.load(operands[0] + at, leaf.size) for at, leaf in leaves(kind)))
            case "store":
                stored = leaves(parse_type(str(operation.operands[0].type)))
                for (at, leaf), value in zip(stored, _flat(operands[0]), strict=True):
                    self.store(operands[1] + at, value, leaf.size)
                return []
            case "memcpy" | "memset" if all(isinstance(each, int) for each in operands):
                to, source, size = operands
                cells = [self._memory.get(source + at, 0) if name == "memcpy" else source for at in range(size)]
                self._memory.update(enumerate(cells, to))
                return []
            case "getelementptr":
                return self._element_address(operation, operands)
            case "extractvalue":
                for index in attributes["position"]:
                    operands[0] = operands[0][index]
                return operands[0]
            case "insertvalue":
                return _with_member(operands[0], list(attributes["position"]), operands[1])
            case "call":
                return self.run(attributes["callee"].value, operands)
            case "select" if isinstance(operands[0], int):
                return operands[1 if operands[0] else 2]
        return self._arithmetic(name, operation, operands, kind)

    def _arithmetic(self, name: str, operation: Any, operands: list[Any], kind: Type) -> Value:
        source = parse_type(str(operation.operands[-1].type)) if operands else kind
        if name in _PREDICATES:
            name = _PREDICATES[name][operation.attributes["predicate"].value]
        if isinstance(source, Scalar) and isinstance(kind, Scalar):
            if name in ("bitcast", "addrspacecast", "freeze", "ptrtoint", "inttoptr"):
                return (
                    operands[0] if source.bits == kind.bits else self.compute("zext", operands, source.bits, kind.bits)
                )
            if name == "ctlz":
                length = self.compute("bit_length", operands, kind.bits, kind.bits)
                return self.compute("sub", (kind.bits, length), kind.bits, kind.bits)
            if name in OPERATIONS and not any(each.is_float and each.bits < 32 for each in (source, kind)):
                return self.compute(name, operands, source.bits, kind.bits)
        raise CandidateError(f"a bundle cannot repeat the launcher's {operation.name}; {_IN_THE_KERNEL}")

    def _element_address(self, operation: Any, operands: list[Any]) -> Operand:
        address, kind = operands[0], parse_type(str(operation.attributes["elem_type"]))
        dynamic = zip(operands[1:], list(operation.operands)[1:], strict=True)
        for depth, index in enumerate(operation.attributes["rawConstantIndices"]):
            if index == _DYNAMIC_INDEX:
                value, operand = next(dynamic)
                index = self.compute("sext", [value], 8 * parse_type(str(operand.type)).size, 64)
            if depth and isinstance(kind, Aggregate):
                offset: Operand = kind.offsets[index]
                kind = kind.members[index]
            else:
                offset = self.compute("mul", (index, kind.size), 64, 64)
            address = self.compute("add", (address, offset), 64, 64) if offset else address
        return address


def _constant(attribute: Any, kind: Type) -> Value:
    if isinstance(kind, Aggregate):
        return [int(each) for each in attribute]
    if not kind.is_float:
        return int(attribute.value) % (1 << kind.bits)
    if kind.bits > 16:
        return float_bits(attribute.value, kind.bits)
    if "bf16" in str(attribute):
        return float_bits(attribute.value, 32) >> 16
    return int.from_bytes(struct.pack("<e", attribute.value), "little")
