"""What ptxas really made of a kernel: its machine instructions, with the control bits that make a warp wait."""

import re
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

from warpsmith.bundle.assembler import nvdisasm

_NO_SCOREBOARD = 7
_LINE = re.compile(
    r"^\.text\.(?P<kernel>\S+):|^(?P<label>\S+):$|//## File \S+, line (?P<line>\d+)"
    r"|/\*[0-9a-f]{4,}\*/\s+(?P<guard>@\S+\s+)?(?P<opcode>[^\s;]+)(?P<operands>[^;]*);.*\n\s*/\* 0x(?P<high>\w+) \*/",
    re.MULTILINE,
)
_SOURCE = re.compile(r"\b(R\d+)\S*")


class Instruction(NamedTuple):
    opcode: str
    guarded: bool
    labels: tuple[str, ...]
    """Those that stand before it."""
    targets: tuple[str, ...]
    """The labels that it names."""
    sets: int
    """The scoreboard that counts it until its result has been written, as a bit. 0 if it has none."""
    awaits: int
    """The scoreboards that must be at zero before it issues, whatever its guard, as bits."""
    stall: int
    """The cycles before its warp may issue the next."""
    ptx_line: int
    spills: bool
    reads: int
    """Source registers that the instruction before has not kept for it."""


@lru_cache(maxsize=1)
def begin_disassembly(cubin: bytes) -> Future[str]:
    """nvdisasm takes a fifth of a second to start, which other work can hide."""
    pool = ThreadPoolExecutor(1)
    listing = pool.submit(nvdisasm, cubin, "--print-instruction-encoding", "--print-line-info-ptx")
    pool.shutdown(wait=False)
    return listing


@lru_cache(maxsize=1)  # the kernels of one binary are asked for one after another
def read_sass(cubin: bytes) -> dict[str, list[Instruction]]:
    """By kernel, each with the functions that it calls."""
    try:
        listing = begin_disassembly(cubin).result()
    except Exception:
        begin_disassembly.cache_clear()  # the next try may succeed
        raise
    kernels: dict[str, list[Instruction]] = {}
    code, labels = list[Instruction](), list[str]()
    line, kept = 0, set[tuple[int, str]]()
    for match in _LINE.finditer(listing):
        if match["kernel"]:
            code, labels = kernels.setdefault(match["kernel"], []), []
        elif match["line"]:
            line = int(match["line"])
        elif match["label"]:
            labels.append(match["label"])
        else:
            high, operands = int(match["high"], 16), match["operands"]
            scoreboard, targets = high >> 46 & 7, tuple(re.findall(r"`\((\S+?)\)", operands))
            guarded = bool(match["guard"] or (targets and re.search(r"\bU?P\d", operands)))
            sets = 0 if scoreboard == _NO_SCOREBOARD else 1 << scoreboard
            control = sets, high >> 52 & 63, high >> 41 & 15, line, "SpillRefill" in operands
            sources = [
                (slot, found) for slot, each in enumerate(operands.split(",")[1:]) if (found := _SOURCE.search(each))
            ]
            reads = sum(
                {each[1]: 1 + ("F32x2" in each[0]) for slot, each in sources if (slot, each[1]) not in kept}.values()
            )
            code.append(Instruction(match["opcode"], guarded, tuple(labels), targets, *control, reads))
            labels, kept = [], {(slot, each[1]) for slot, each in sources if ".reuse" in each[0]}
    return kernels
