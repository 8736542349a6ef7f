"""Finds the edits that a reviewer must see first: a barrier, a fence or a precision removed or weakened.

The source says what was meant. The compiled code has the last word, since an alias or a dead branch
can hide an edit from a search of the text.
"""

import contextlib
import difflib
import io
import re
import tokenize
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from warpsmith.evaluators.census import is_guard
from warpsmith.evaluators.feedback import UNCHECKED
from warpsmith.evaluators.verdict import Verdict

Kind = Literal["barrier", "fence", "precision", "unchecked"]
_WORDS: dict[Kind, re.Pattern[str]] = {
    "fence": re.compile(r"\w*(fence|membar)\w*|\b(acquire|release|acq_rel)\b|(?<=[\"'.])(sys|gpu|cluster)(?=[\"'.])"),
    "barrier": re.compile(r"\b(sync_threads\w*|sync_warp|bar\.\w+|cluster_arrive|\w*barrier\w*|\w*_wait\w*)\b"),
    "precision": re.compile(r"\b(fastmath|\w*approx\w*|ftz|B?Float16|Float[468]E\w+|TFloat32)\b(?!=False)"),
}
_WEAKER = re.compile(r"relaxed|sync_warp|[\"'.](cta|cluster|gpu)[\"'.]")


@dataclass(frozen=True)
class Risk:
    kind: Kind
    what: str
    side: Literal["old", "new"]
    line: int
    code: str


def find_risks(old: str, new: str, before: Verdict | None, after: Verdict | None) -> list[Risk]:
    """`old` and `new` are two versions of kernel.py, and `before` and `after` their verdicts."""
    found = list(_in_source(old, new))
    pinned = {(risk.side, risk.line) for risk in found}
    compiled = _in_compiled_code(old, new, before, after) if before and after and old != new else ()
    found += {(r.side, r.line): r for r in compiled if (r.side, r.line) not in pinned}.values()
    return sorted(found, key=lambda risk: (risk.what.startswith("moves"), risk.kind, risk.line))


def unchecked_risks(source: str, verdict: Verdict | None) -> list[Risk]:
    """Where the emulator gave up on a kernel that was accepted all the same. Each descendant has them too."""
    cases = [case for case in verdict.cases if case.unchecked] if verdict else []
    lines = {f.sites[0].line if f.sites else 0 for case in cases for f in case.findings if f.kind == "unsupported"}
    return [Risk("unchecked", UNCHECKED, "new", n, "".join(_code_lines(source)[n - 1 : n])) for n in sorted(lines)]


@lru_cache(maxsize=64)
def _code_lines(source: str) -> list[str]:
    """Each line without its comment or docstring. Imports and definitions do nothing by themselves."""
    lines = source.split("\n")
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError, IndexError):
        for token in list(tokenize.generate_tokens(io.StringIO(source).readline)):
            (first, column), last = token.start, token.end[0]
            prose = token.type == tokenize.STRING and token.line.lstrip().startswith(('"""', "'''"))
            if token.type == tokenize.COMMENT or prose:
                lines[first - 1 : last] = [lines[first - 1][:column], *[""] * (last - first)]
    return ["" if re.match(r"\s*(from|import|def) ", line) else line.strip() for line in lines]


def _words(kind: Kind, lines: list[str]) -> Counter[str]:
    return Counter(match[0] for match in _WORDS[kind].finditer("\n".join(lines)))


@lru_cache(maxsize=4096)
def _in_source(old: str, new: str) -> tuple[Risk, ...]:
    a, b, risks = _code_lines(old), _code_lines(new), []
    for tag, i, i_end, j, j_end in difflib.SequenceMatcher(None, a, b, autojunk=False).get_opcodes():
        for kind in _WORDS if tag != "equal" else ():
            removed, added = _words(kind, a[i:i_end]), _words(kind, b[j:j_end])
            if kind == "precision":
                words = set(added - removed) & set(_words(kind, b) - _words(kind, a)) if added else set()
                for line in range(j, j_end):
                    if used := sorted(words & set(_words(kind, [b[line]]))):
                        risks.append(Risk(kind, f"adds {' and '.join(used)}", "new", line + 1, b[line]))
                continue
            for line in range(i, i_end):
                for word in set(removed - added) & set(_words(kind, [a[line]])):
                    gone = _words(kind, b)[word] < _words(kind, a)[word]
                    weaker = len(_WEAKER.findall("\n".join(b[j:j_end]))) > 0
                    verb = "moves" if not gone else "weakens" if weaker else "removes"
                    risks.append(Risk(kind, f"{verb} {word}", "old", line + 1, a[line]))
    return tuple(risks)


def _in_compiled_code(old: str, new: str, before: Verdict, after: Verdict) -> Iterator[Risk]:
    earlier = {case.case: case.census for case in before.cases}
    for case in after.cases:
        if case.census is None or (was := earlier.get(case.case)) is None:
            continue
        for opcode in was | case.census:
            had, has = was.get(opcode, []), case.census.get(opcode, [])
            if is_guard(opcode) and len(has) < len(had):
                kind: Kind = "barrier" if re.match("bar|.*wait", opcode) else "fence"
                for line, code in _unmatched(old, had, new, has):
                    yield Risk(kind, f"the compiled code loses {opcode}", "old", line, code)
            elif not is_guard(opcode) and len(has) > len(had):
                for line, code in _unmatched(new, has, old, had):
                    yield Risk("precision", f"the compiled code gains {opcode}", "new", line, code)


def _unmatched(source: str, lines: list[int], other: str, other_lines: list[int]) -> Iterator[tuple[int, str]]:
    """Those of `lines` whose counterpart in the other version, if they have one, is not among `other_lines`."""
    code = _code_lines(source)
    blocks = difflib.SequenceMatcher(None, code, _code_lines(other), autojunk=False).get_matching_blocks()
    for line in lines:
        if not any(i < line <= i + size and line - i + j in other_lines for i, j, size in blocks):
            yield line, "".join(code[line - 1 : line])
