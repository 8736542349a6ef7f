"""A kernel's machine code, and what is in it that the PTX leaves to ptxas and that decides whether it is safe."""

import contextlib
import re
from functools import cached_property

from warpsmith.bundle.sass import Instruction, read_sass
from warpsmith.errors import ToolFault

# These can tell another warp that tensor memory is free, or use it themselves. The last three hide what runs next.
_HANDS_ON = re.compile(r"SYNCS\.ARRIVE|BAR|UCGABAR_ARV|UTC|ATOM|RED|MEMBAR|ST\w*\..*STRONG|STAS|CALL|RET|BRX")
_UNCOUNTED = 1 << 6  # stands for a load that has no scoreboard. Loads complete in order, so the next one's covers it.


class MachineCode:
    """It is disassembled only if it is asked. With no binary, or no disassembler, every answer is False."""

    def __init__(self, cubin: bytes, kernel: str) -> None:
        self._cubin, self._kernel = cubin, kernel

    @cached_property
    def instructions(self) -> list[Instruction]:
        with contextlib.suppress(ToolFault):
            return read_sass(self._cubin).get(self._kernel, []) if self._cubin else []
        return []

    def reallocates_registers(self) -> bool:
        """ptxas drops `setmaxnreg` where the kernel does not fix its count of registers."""
        return any(each.opcode.startswith("USETMAXREG") for each in self.instructions)

    def converts_to_integer(self, ptx_line: int) -> bool:
        return any(each.opcode.startswith("F2I") and each.ptx_line == ptx_line for each in self.instructions)

    def awaits_tensor_loads(self) -> bool:
        """Whether on every path each `tcgen05.ld` is complete before the warp next synchronizes."""
        code = self.instructions
        places = {label: place for place, each in enumerate(code) for label in each.labels}
        stale = [(place, 0) for place, each in enumerate(code) if each.opcode.startswith("LDTM")]
        seen = set(stale)
        while stale:
            place, pending = stale.pop()
            each = code[place]
            pending &= ~each.awaits
            if pending and _HANDS_ON.match(each.opcode):
                return False
            if each.opcode.startswith("LDTM"):
                pending = (pending if each.guarded else pending & ~_UNCOUNTED) | (each.sets or _UNCOUNTED)
            branches = each.opcode.startswith("BRA")
            ends = each.opcode in ("BRA", "BRA.U", "EXIT") and not each.guarded
            following = [places[label] for label in each.targets if branches] + [place + 1] * (not ends)
            stale += (fresh := {(at, pending) for at in following if pending and at < len(code)} - seen)
            seen |= fresh
        return bool(code)
