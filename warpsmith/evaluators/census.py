"""Where compiled code synchronizes, touches memory, and keeps or gives up precision. A review compares two of these."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple, Protocol

from warpsmith.targets.candidate import KERNEL

Role = Literal["guard", "access", "lossy", "exact"]
_NARROW = r"(bf16|f16|e[2-5]m[1-3])(x2)?\b"
_ROLES: dict[Role, re.Pattern[str]] = {
    "guard": re.compile(
        r"^(bar|barrier|fence|membar)\.|^griddepcontrol\.wait|^(cp|mbarrier|tcgen05)\..*(wait|fence)"
        r"|^mbarrier\.arrive|\.(acquire|release|acq_rel)\b"
    ),
    "lossy": re.compile(
        rf"\.(approx|ftz|tf32|full)\b|^cvt\.r[nzs]a?(\.\w+)*?\.{_NARROW}\.|^cvt\.r[zmp](\.\w+)*?\.b?f\d+(x2)?\."
        rf"|^(add|sub|mul|fma|red|atom)\..*\.{_NARROW}"
    ),
    # An exact exp ends in the same ex2.approx as a fast one. The fma.rm that reduces its range tells them apart.
    "exact": re.compile(r"^(div|rcp|sqrt)\.rn\.f|^fma\.rm\.f32|^(add|sub|mul|fma)\b.*\.f64"),
    "access": re.compile(r"^(ld|st|atom|red|multimem|ldmatrix|stmatrix|cp|tcgen05\.(ld|st|mma|cp))\.(?!param|local)"),
}


class Site(NamedTuple):
    """The instructions of one kind on one line of the source. A census has them in the order of the PTX."""

    opcode: str
    line: int
    """Of kernel.py. For code from another file, the last one before it."""
    elsewhere: str
    """That other file."""
    instructions: int
    """0 if they were not counted, and then the order is unknown too."""

    @property
    def role(self) -> Role | None:
        return _role(self.opcode)


class Instruction(Protocol):
    opcode: str
    file: str
    line: int


def census(instructions: Iterable[Instruction]) -> list[Site]:
    counts, near, last = Counter[tuple[str, str, int]](), dict[tuple[str, str, int], int](), 0
    for each in instructions:
        last = each.line if each.file == KERNEL else last
        if role := _role(each.opcode):
            counts[key := (_plain(each.opcode, role), each.file * (each.file != KERNEL), each.line)] += 1
            near.setdefault(key, last)
    return [Site(key[0], near[key], key[1], count) for key, count in counts.items()]


@cache
def _role(opcode: str) -> Role | None:
    return next((role for role, pattern in _ROLES.items() if pattern.search(opcode + ".")), None)


def _plain(opcode: str, role: Role) -> str:
    """Without what a change of vector width or alignment would alter."""
    if role == "access":
        return ".".join(opcode.split(".")[:2])
    return re.sub(r"\.(aligned|[bsu]\d+)\b" if role == "guard" else r"(?<=\d)x2\b", "", opcode)
