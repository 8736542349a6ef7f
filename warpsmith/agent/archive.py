"""The kernels that a search can go on from: the best, and the best of each distinct approach."""

import io
import math
import re
import tokenize
from collections import Counter
from collections.abc import Iterable

from warpsmith.bundle.format import Bundle
from warpsmith.evaluators.verdict import MIN_ESTIMATED_GAIN
from warpsmith.runs.entries import Entry
from warpsmith.runs.store import Run

_MECHANISMS = {
    "tcgen05": r"tcgen05\.mma",
    "mma": r"mma\.sync",
    "bulk copies": r"cp\.async\.bulk",
    "cp.async": r"cp\.async\.c[ag]",
    "block barriers": r"bar(rier)?\.(sync|cta|red)",
    "mbarriers": r"mbarrier\.init",
    "shuffles": r"(shfl|redux)\.",
    "atomics": r"(atom|red)\.",
    "multicast": r"multimem\.",
    "a PDL trigger": r"griddepcontrol\.launch_dependents",
}
_NOT_CODE = (tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.STRING)


def approach_of(bundle: Bundle) -> str:
    """By what the compiled code uses, and not by what its author calls it."""
    used = [name for name, pattern in _MECHANISMS.items() if re.search(rf"(?m)(^|[\s{{;]){pattern}", bundle.ptx)]
    clusters = ["clusters"] * any(math.prod(launch.cluster) > 1 for launch in bundle.launches)
    return ", ".join([f"{len(bundle.launches)} launch{'es' * (len(bundle.launches) > 1)}", *clusters, *used])


def length_of(kernel: str) -> int:
    """In Python tokens, so that neither fewer comments nor shorter names make a kernel shorter."""
    try:
        return sum(token.type not in _NOT_CODE for token in tokenize.generate_tokens(io.StringIO(kernel).readline))
    except (tokenize.TokenError, SyntaxError):
        return len(kernel)


def leader(timed: Iterable[tuple[Entry, float]]) -> Entry | None:
    """The fastest or, of those that tie with it, the shortest."""
    pairs = sorted((pair for pair in timed if pair[1] < math.inf), key=lambda pair: pair[1])
    tied = [entry for entry, us in pairs if us <= pairs[0][1] * MIN_ESTIMATED_GAIN]
    return min(tied, key=lambda entry: entry.length, default=None)


def by_quick_tier(entries: Iterable[Entry]) -> Entry | None:
    return leader((entry, entry.quick_us or math.inf) for entry in entries)


def archive(run: Run) -> list[Entry]:
    """The best first, then the others by their time."""
    groups: dict[str, list[Entry]] = {}
    for entry in run.passed():
        groups.setdefault(entry.approach, []).append(entry)
    best = run.require_best()
    others = (by_quick_tier(group) for approach, group in groups.items() if approach != best.approach)
    return [best, *filter(None, others)]


def next_founder(run: Run, founders: Iterable[Entry]) -> Entry:
    """The approach that has had the fewest lineages. The best's gets twice the share of any other."""
    had = Counter(entry.approach for entry in founders)
    return min(archive(run), key=lambda entry: had[entry.approach] / (1 + (entry is run.best)))
