"""Operands and lane-wise instructions, as the lowering of any opcode needs them."""

import re
import struct
from collections.abc import Container
from functools import cache
from typing import Any, NamedTuple

from warpsmith.emulator import _core
from warpsmith.emulator._core import Op, Special
from warpsmith.emulator.program import Operation
from warpsmith.emulator.ptx import Address, Group, Negated, Operand, Register, Symbol, literal_bits, type_bits

_SPECIAL_ALIASES = {"clock64": "clock", "globaltimer": "clock", "globaltimer_lo": "clock"}
_CONSTANT_SPECIALS = {"WARP_SZ": 32, "%nwarpid": 64, "%clock_hi": 0, "%globaltimer_hi": 0}


class Unsupported(Exception):
    """The instruction is outside what the emulator knows. The message, if any, says which part."""


class Form(NamedTuple):
    number: int
    results: str
    sources: str


@cache
def canonical(opcode: str) -> tuple[str, ...]:
    """PTX takes modifiers in any order, and .rn is the default rounding."""
    name, *parts = opcode.split(".")
    types = [part for part in parts if type_bits(part) or re.fullmatch(r"u?e\dm\dx2|s2f6x2|[su]4", part)]
    return name, *sorted(part for part in parts if part not in types and part != "rn"), *types


FORMS = {canonical(name): Form(number, *rest) for number, (name, *rest) in enumerate(_core.alu_forms())}


@cache
def find_form(opcode: str) -> tuple[Form, int]:
    """The form, and flags for an .ftz or .sat that is applied around it."""
    key = canonical(opcode)
    if key in FORMS:
        return FORMS[key], 0
    form = FORMS.get(tuple(part for part in key if part not in ("ftz", "sat")))
    if not form or "f" not in (form.results + form.sources).lower():
        raise Unsupported
    if "sat" in key and form.results not in ("f", "F") and not {"rni", "rzi", "rmi", "rpi"} & set(key):
        raise Unsupported
    flushes = "ftz" in key and (key[0], key[-2]) != ("cvt", "f16")  # an H100 rounds a subnormal up to f16's smallest
    return form, _core.FLUSH * flushes | _core.SATURATE * ("sat" in key)


class Builder:
    def __init__(self, symbols: dict[str, int], shared: Container[str]) -> None:
        """`shared` names the symbols that are in shared memory."""
        self.operations: list[Operation] = []
        self.constants: dict[tuple[int, bool], int] = {}
        """By their value, and whether that is an address in shared memory."""
        self.symbols = symbols
        self.call_parameters: dict[str, int] = {}
        """Those that the function being lowered takes, returns or passes on. They are kept in local memory."""
        self._shared = shared
        self._registers: dict[Register, list[int]] = {}
        self._words = 0

    def emit(self, op: Op, results: list[int], sources: list[int], **fields: Any) -> None:
        self.operations.append(Operation(op, results, sources, **fields))

    def compute(self, opcode: str, results: list[int], sources: list[int]) -> list[int]:
        form, flags = find_form(opcode)
        self.emit(Op.Alu, results, sources, form=form.number, flags=flags)
        return results

    def fresh(self, count: int = 1) -> list[int]:
        self._words += count
        return list(range(self._words - count, self._words))

    def constant(self, value: int, words: int = 1) -> list[int]:
        parts = (value >> 32 * index & 0xFFFFFFFF for index in range(words))
        return [self.constants.setdefault((part, False), ~len(self.constants)) for part in parts]

    def words(self, register: Register) -> list[int]:
        if register not in self._registers:
            self._registers[register] = self.fresh(max(1, register.bits // 32))
        return self._registers[register]

    def result(self, operand: Operand, words: int = 1) -> list[int]:
        if isinstance(operand, Register) and len(self.words(operand)) >= words:
            return self.words(operand)[:words]
        if operand == Symbol("_"):
            return self.fresh(words)
        raise Unsupported("with this destination")

    def extend(self, operand: Operand, written: int, signed: bool) -> None:
        """Fills the top of a 64-bit register that has received a narrower value."""
        if isinstance(operand, Register) and written == 1 and operand.bits == 64:
            low, high = self.words(operand)
            self.compute("shr.s32" if signed else "shr.u32", [high], [low, *self.constant(32)])

    def source(self, operand: Operand, kind: str = "w") -> list[int]:
        """`kind` is an operand letter of core/forms.h, or q for 128 bits."""
        words = {"l": 2, "d": 2, "F": 2, "q": 4}.get(kind, 1)
        if isinstance(operand, Register) and len(self.words(operand)) >= words:
            return self.words(operand)[:words]
        if isinstance(operand, Negated):
            return self.compute("not.pred", self.fresh(), self.source(operand.predicate))
        if not isinstance(operand, Symbol):
            raise Unsupported("with this operand")
        name = _SPECIAL_ALIASES.get(operand.text[1:], operand.text[1:])
        if operand.text.startswith("%") and name in Special.__members__:
            self.emit(Op.Special, value := self.fresh(), [], form=Special[name].value)
            return value + self.constant(0, words - 1)
        if operand.text in self._shared:
            address = self.constants.setdefault((self.symbols[operand.text], True), ~len(self.constants))
            return [address, *self.constant(0, words - 1)]
        return self.constant(self._value(operand.text, kind), words)

    def address(self, operand: Operand) -> tuple[list[int], int]:
        if not isinstance(operand, Address) or abs(operand.offset) >= 1 << 62:
            raise Unsupported("with this address")
        if isinstance(operand.base, Register) and operand.base.bits < 64:
            return self.source(operand.base) + self.constant(0), operand.offset
        return self.source(operand.base, "l"), operand.offset

    def whole_address(self, operand: Operand) -> list[int]:
        """With its offset added in."""
        base, offset = self.address(operand)
        return self.compute("add.s64", self.fresh(2), base + self.constant(offset, 2)) if offset else base

    def shared_address(self, operand: Operand) -> list[int]:
        """One word, which is also enough for a generic address of shared memory, and for tensor memory."""
        return self.whole_address(operand)[:1]

    def _value(self, text: str, kind: str) -> int:
        for known in (self.call_parameters, self.symbols, _CONSTANT_SPECIALS):
            if text in known:
                return known[text]
        bits = literal_bits(text, 64)
        if bits is not None and not (kind in "fd" and text[:2].lower() != "0" + kind):
            return bits
        if bits is not None and text[:2].lower() in ("0f", "0d"):
            number = struct.unpack("<" + text[1].lower(), bytes.fromhex(text[2:])[::-1])[0]
        elif kind in "fd" and re.fullmatch(r"-?\d+\.?\d*([eE][-+]?\d+)?", text):
            number = float(text)
        else:
            raise Unsupported(f"with the operand {text[:40]}")
        try:
            return int.from_bytes(struct.pack("<" + kind, number), "little")
        except OverflowError:
            raise Unsupported(f"with the operand {text[:40]}") from None


def flattened(operands: list[Operand]) -> list[Operand]:
    return [item for operand in operands for item in (operand.items if isinstance(operand, Group) else (operand,))]
