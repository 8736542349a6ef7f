"""The instructions that need no rule, because their rows in core/operations.inc spell them."""

import itertools
import re
from typing import NamedTuple

from warpsmith.emulator import _core
from warpsmith.emulator._core import Op
from warpsmith.emulator.builder import Builder, canonical, flattened
from warpsmith.emulator.ptx import Operand
from warpsmith.emulator.rules import require


class Syntax(NamedTuple):
    """Syntax of core/operations.h."""

    op: Op
    opcode: str
    results: str
    sources: str

    def spellings(self) -> list[str]:
        """With and without each modifier that is in braces."""
        pieces = re.split("[{}]", self.opcode)
        choices = [(piece, "") if index % 2 else (piece,) for index, piece in enumerate(pieces)]
        return ["".join(choice) for choice in itertools.product(*choices)]

    def lower(self, code: Builder, operands: list[Operand]) -> None:
        flat, count = flattened(operands), len(self.results)
        require(len(flat) == count + len(self.sources))
        written = zip(flat[:count], self.results, strict=True)
        results = [word for item, kind in written for word in code.result(item, 1 + (kind in "lFd"))]
        read = zip(flat[count:], self.sources, strict=True)
        code.emit(self.op, results, [word for item, kind in read for word in _source(code, item, kind)])


def _source(code: Builder, operand: Operand, kind: str) -> list[int]:
    return code.shared_address(operand) if kind == "s" else code.source(operand, kind)


SYNTAXES = {
    canonical(spelling): syntax for syntax in map(Syntax._make, _core.syntaxes()) for spelling in syntax.spellings()
}
