"""Where compiled code synchronizes, and where it gives up precision. A review compares two of these."""

import re
from collections import defaultdict
from collections.abc import Iterable

_GUARD = re.compile(
    r"^(bar|barrier|fence|membar)\.|^griddepcontrol\.wait|^(cp|mbarrier|tcgen05)\..*(wait|fence)|\.(acquire|release|acq_rel)\b"
)
_NARROW = r"(bf16|f16|e[2-5]m[1-3])(x2)?\b"
_LOSSY = re.compile(
    rf"\.(approx|ftz|tf32)\b|^cvt\.r[nzs]a?(\.\w+)*?\.{_NARROW}\.|^(add|sub|mul|fma|red|atom)\..*\.{_NARROW}"
)


def is_guard(opcode: str) -> bool:
    return bool(_GUARD.search(opcode))


def census(instructions: Iterable[tuple[str, int]]) -> dict[str, list[int]]:
    """The source lines of each such opcode. Lines, unlike instructions, do not multiply with unrolling."""
    lines: dict[str, set[int]] = defaultdict(set)
    for opcode, line in set(instructions):
        if is_guard(opcode):
            lines[re.sub(r"\.(aligned|[bsu]\d+)\b", "", opcode)].add(line)
        elif _LOSSY.search(opcode):
            lines[opcode.replace("x2", "")].add(line)
    return {opcode: sorted(found) for opcode, found in sorted(lines.items())}
