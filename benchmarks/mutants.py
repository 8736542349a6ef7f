"""Deletes or weakens one barrier, fence, wait or scope in PTX. Unrolled copies of a source line change together."""

import re
from collections.abc import Callable, Container, Iterator
from pathlib import PurePath
from typing import NamedTuple

from shared_code import owner_of_file

_GUARDS = r"bar|fence|membar|(tcgen05|wgmma|griddepcontrol|cp\.async|cp\.async\.bulk)\.(fence|wait|commit)"
_ARRIVAL = r"(mbarrier\.arrive(?:\.expect_tx)?)(?:\.release)?(\.cta|\.cluster)?\.(?=shared)"
_PHASE_WAIT = r"(mbarrier\.try_wait\.parity)(?:\.acquire)?(\.cta|\.cluster)?\.(?=shared)"
Replacement = str | Callable[[re.Match[str]], str]
OPERATORS: list[tuple[str, str, Replacement]] = [
    ("delete", rf"({_GUARDS}|mbarrier\.arrive|cp\.async\.mbarrier).*", "mov.u32 %mutated, 0"),
    ("delete", r"mbarrier\.try_wait\S*\s+([%\w]+).*", r"setp.eq.u32 \1, 0, 0"),
    ("one warp only", r"bar(rier)?\.sync.*", "bar.warp.sync -1"),
    (
        "one group more",
        r"((?:cp\.async|cp\.async\.bulk|wgmma)\.wait_group\S*\s+)(\d+)",
        lambda m: f"{m[1]}{int(m[2]) + 1}",
    ),
    ("relax", r"barrier\.cluster\.arrive(\.release)?(?!.*relaxed)", "barrier.cluster.arrive.relaxed"),
    ("relax", _ARRIVAL, lambda m: f"{m[1]}.relaxed{m[2] or '.cta'}."),
    ("relax", _PHASE_WAIT, lambda m: f"{m[1]}.relaxed{m[2] or '.cta'}."),
    ("relax", r"((?:ld|st|atom|red)\S*?)\.(acquire|release|acq_rel)", r"\1.relaxed"),
    ("make weak", r"(ld|st|multimem\.st)\.(volatile|relaxed\.\w+)", r"\1"),
    ("narrow", r"ld\.volatile\.global", "ld.relaxed.cta.global"),
    ("narrow", r"(\S+)\.sys\b", r"\1.gpu"),
    ("narrow", r"(\S+)\.gpu\b", r"\1.cta"),
    ("narrow", r"((?!fence\.mbarrier_init)\S+\.(?:acquire|release|acq_rel))\.cluster", r"\1.cta"),
]
_STATEMENT = re.compile(r"//.*|\.loc\s+(\d+)\s+(\d+).*|(?<![\w.%$])([a-z][a-z0-9]*\.[\w.:]+)[^;]*(?=;)")


class Mutant(NamedTuple):
    kernel: str
    place: str
    after: str
    """The source line before it in the code, which tells the calls of one helper apart."""
    opcode: str
    operator: str

    def __str__(self) -> str:
        return f"{self.kernel} {self.place} {self.operator} {self.opcode} after {self.after}"


def _edits(kernel: str, ptx: str) -> Iterator[tuple[Mutant, re.Match[str], str]]:
    files = {number: PurePath(path) for number, path in re.findall(r'\.file\s+(\d+)\s+"(.*?)"', ptx)}
    place, after, borrowed = "", "", False
    for statement in _STATEMENT.finditer(ptx):
        if statement[1] and statement[2] != "0" and (here := f"{files[statement[1]].name}:{statement[2]}") != place:
            owner = owner_of_file(files[statement[1]].name) if kernel.startswith("our_") else None
            borrowed = bool(owner) and kernel != f"our_{owner}"
            place, after = here, place
        for operator, pattern, replacement in OPERATORS if statement[3] and not borrowed else ():
            if re.match(pattern, statement[0]):
                changed = re.sub(pattern, replacement, statement[0], count=1, flags=re.DOTALL)
                yield Mutant(kernel, place, after, statement[3], operator), statement, changed


def strengthened(ptx: str, lines: Container[int]) -> str:
    """The weak global stores of these source lines become relaxed ones."""
    parts = re.split(r"(\.loc\s+\d+\s+(\d+))", ptx)
    for index in (i for i in range(2, len(parts), 3) if int(parts[i]) in lines):
        parts[index + 1] = parts[index + 1].replace("st.global", "st.relaxed.gpu.global")
    return "".join(part for index, part in enumerate(parts) if index % 3 != 2)


def mutants_of(kernel: str, ptx: str) -> list[Mutant]:
    return list(dict.fromkeys(mutant for mutant, _, _ in _edits(kernel, ptx)))


def mutate(ptx: str, mutant: Mutant, trap: bool = False) -> str:
    """With `trap`, it puts one in the instruction's place, to learn whether anything gets there."""
    for found, statement, changed in reversed(list(_edits(mutant.kernel, ptx))):
        if found == mutant:
            ptx = ptx[: statement.start()] + ("trap" if trap else changed) + ptx[statement.end() :]
    # A deleted instruction may have a guard, so a move to a dead register takes its place.
    return re.sub(r"(?m)^\{$", "{ .reg .b32 %mutated;", ptx) if "%mutated" in ptx else ptx
