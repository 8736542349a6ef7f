"""Finds the edits that a reviewer must see first: a barrier, a fence or a precision removed or weakened.

The compiled code shows them whatever the source calls them. A search of the source adds what no timed case compiled.
"""

import contextlib
import difflib
import io
import re
import tokenize
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from warpsmith.evaluators.feedback import UNCHECKED
from warpsmith.evaluators.verdict import Verdict
from warpsmith.runs.compiled_changes import Kind, changes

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
    """`old` and `new` are two versions of kernel.py, and `before` and `after` their verdicts of one tier."""
    found, code = list(_in_source(old, new)), {"old": _code_lines(old), "new": _code_lines(new)}
    said = {(risk.kind, risk.side, risk.line) for risk in found if not risk.what.startswith("moves")}
    for change in changes(code["old"], code["new"], before, after) if before and after else ():
        if (change.kind, change.side, change.line) not in said:
            found.append(Risk(*change, "".join(code[change.side][change.line - 1 : change.line])))
    return sorted(found, key=lambda risk: (bool(re.search(r"\bmoves", risk.what)), risk.kind, risk.line))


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
