"""What an edit did to the PTX: guards lost, weakened or moved, precision given up, and bytes moved."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Literal, NamedTuple

from warpsmith.evaluators.census import Site
from warpsmith.evaluators.verdict import CaseResult, Verdict

Kind = Literal["barrier", "fence", "precision", "traffic", "unchecked"]
SAME_TRAFFIC = 1.02


class Change(NamedTuple):
    kind: Kind
    what: str
    side: Literal["old", "new"]
    line: int


class _Version:
    """A site is known by its opcode and the text of its line, so it is found again wherever that line has gone."""

    def __init__(self, sites: Sequence[Site], code: Sequence[str]) -> None:
        seen = Counter[tuple[str, str]]()
        self.sites: dict[tuple[str, str, int], Site] = {}
        for site in sorted(sites, key=lambda site: site.line):
            text = site.elsewhere or "".join(code[site.line - 1 : site.line])
            self.sites[site.opcode, text, seen[site.opcode, text]] = site
            seen[site.opcode, text] += 1
        self.place = {site: index for index, site in enumerate(sites)}

    def lacking_in(self, other: "_Version") -> list[Site]:
        return [site for key, site in self.sites.items() if key not in other.sites]


def changes(old: Sequence[str], new: Sequence[str], before: Verdict, after: Verdict) -> list[Change]:
    """`old` and `new` are the lines of the two versions of kernel.py."""
    earlier = {case.case: case for case in before.cases}
    pairs = [(earlier[case.case], case) for case in after.cases if case.case in earlier]
    found = [change for was, now in pairs for change in _in_one_case(old, new, was, now)]
    traffic = [change for was, now in pairs for change in _traffic(was, now)]
    return [*dict.fromkeys(found), *(change for _, change in sorted(traffic, reverse=True)[:1])]


def _in_one_case(old: Sequence[str], new: Sequence[str], was: CaseResult, now: CaseResult) -> Iterator[Change]:
    if was.census is None or now.census is None or was.fingerprint == now.fingerprint:
        return
    # Verdicts in runs of format 2 spell ex2 as e.
    censuses = [
        [site._replace(opcode=re.sub(r"^e\.", "ex2.", site.opcode)) for site in each]
        for each in (was.census, now.census)
    ]
    if not (whole := all(site.instructions for census in censuses for site in census)):
        known = [[s for s in each if s.role in ("guard", "lossy") and not s.elsewhere] for each in censuses]
        censuses = [[site for site in each if not site.opcode.startswith("mbarrier.arrive")] for each in known]
    a, b = _Version(censuses[0], old), _Version(censuses[1], new)
    kept = [(site, b.sites[key]) for key, site in a.sites.items() if key in b.sites]
    lost, gained, edited = a.lacking_in(b), b.lacking_in(a), []
    for site in list(lost):  # the same instruction, on a line that reads otherwise
        if alike := [each for each in gained if each.opcode == site.opcode]:
            edited.append((site, nearest := min(alike, key=lambda each: abs(each.line - site.line))))
            lost.remove(site)
            gained.remove(nearest)
    # A helper's line stands for all its calls, so the number of instructions tells too.
    for first, second in kept if whole and was.config == now.config else ():
        if first.elsewhere or first.role == "guard":
            lost += [first] * (second.instructions < first.instructions)
            gained += [second] * (second.instructions > first.instructions)

    for site in lost:
        if site.role == "exact":
            yield Change("precision", f"the compiled code loses the exact {_operation(site)}", "old", site.line)
        elif site.role == "guard" and (other := _stand_in(site, gained)):
            edited.append((site, other))
            yield Change(_kind(site), f"the compiled code changes {site.opcode} to {other.opcode}", "new", other.line)
        elif site.role == "guard":
            yield Change(_kind(site), f"the compiled code loses {site.opcode}", "old", site.line)
    for site in (site for site in gained if site.role == "lossy"):
        yield Change("precision", f"the compiled code gains {site.opcode}", "new", site.line)
    accesses = [pair for pair in kept if pair[0].role == "access"] if whole else []
    for first, second in (pair for pair in (*kept, *edited) if pair[0].role == "guard"):
        crossed = (y for x, y in accesses if (a.place[x] < a.place[first]) != (b.place[y] < b.place[second]))
        if access := next(crossed, None):
            what = f"the compiled code moves {second.opcode} past the {access.opcode} of line {access.line}"
            yield Change(_kind(second), what, "new", second.line)


def _stand_in(lost: Site, gained: Sequence[Site]) -> Site | None:
    """The new instruction that is most like it, such as its relaxed form."""

    def shared_parts(site: Site) -> int:
        pairs = zip(site.opcode.split("."), lost.opcode.split("."), strict=False)
        return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

    alike = [site for site in gained if site.role == "guard" and site.opcode != lost.opcode and shared_parts(site)]
    return max(alike, key=lambda site: (shared_parts(site), -abs(site.line - lost.line)), default=None)


def _kind(guard: Site) -> Kind:
    return "barrier" if re.match("m?bar|.*wait", guard.opcode) else "fence"


def _operation(site: Site) -> str:
    return "exp" if site.opcode.startswith("fma.rm") else site.opcode


def _traffic(was: CaseResult, now: CaseResult) -> Iterator[tuple[float, Change]]:
    for name, label in (("hbm_bytes", "HBM"), ("nvlink_bytes", "NVLink")) if was.profile and now.profile else ():
        old, new = (getattr(each.profile and each.profile.counts, name) for each in (was, now))
        if (ratio := (max(old, new) + 1) / (min(old, new) + 1)) > SAME_TRAFFIC:
            what = f"the bytes of {label} go from {old / 1e6:.3g} to {new / 1e6:.3g} MB, in case {now.case}"
            yield ratio, Change("traffic", what, "new", 0)
