"""From a tape to a time, its range and a profile.

The time is the period of the launches replayed back to back in a CUDA graph with a cold L2, which is also
what the GPU executor measures.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from warpsmith.bundle.call_chains import Calls
from warpsmith.evaluators.timing.constants import CENTRE, OTHER_GPCS, SLOWER_HOPS, Scenario, centre, scenarios
from warpsmith.evaluators.timing.replay import Replay
from warpsmith.evaluators.timing.tape import Node, Tape, Traced
from warpsmith.evaluators.verdict import AccessProfile, Counts, LaunchProfile, Profile, TimeShare
from warpsmith.hardware import Gpu

BANDWIDTH = "memory bandwidth"
_SECTOR = 32
_BRIEF_US = 20  # a shorter launch can settle into alternate long and short periods under PDL
Wanted = Callable[[Node], bool]


class _Counters(NamedTuple):
    """Counters of core/trace_format.h."""

    accesses: int
    bytes: int
    passes: int
    sectors: int
    poll_sleep_ns: int


class Steady:
    """The first call finds an idle GPU, and the last has none behind it, so the period is taken from those between."""

    def __init__(
        self,
        scenario: Scenario,
        tape: Tape,
        least_bytes: int = 0,
        wanted: Wanted = lambda _: True,
        profiles: bool = False,
    ) -> None:
        self.replay = replay = Replay(scenario, profiles)
        calls, gpu = [replay.add(tape, wanted, tape.warm) for _ in range(4)], scenario.gpu
        self.first = [launch for launch in calls[0] if not replay.nodes[launch].rank]
        self._since = replay.outcome(replay.last_of(calls[0])).end
        work = replay.nodes[0].work
        self._periods = 1 + (len(self.first) == 1 and isinstance(work, Traced) and work.pdl and self._since < _BRIEF_US)
        self._last = replay.last_of(calls[self._periods])
        self._simulated_us = (replay.outcome(self._last).end - self._since) / self._periods
        outcomes = [replay.outcome(launch) for launch in self.first]
        written = sum(each.hbm_written for each in outcomes)
        self.hbm_bytes = max(least_bytes, written + sum(each.hbm_read for each in outcomes))
        # A kernel ends once its writes are in the L2, but replay after replay they must reach HBM too.
        load = self.hbm_bytes + (gpu.hbm_write_cost - 1) * written
        self.us = max(self._simulated_us, load / (gpu.sustained_tb_s * 1e6))

    def shares(self) -> Counter[tuple[str, Calls]]:
        path = self.replay.critical_path(self._last, self._since)
        shares = Counter({key: us / self._periods for key, us in path.items()})
        shares[BANDWIDTH, ()] += self.us - self._simulated_us  # type: ignore[assignment]
        return shares


def ranges(
    gpu: Gpu, tape: Tape, least_bytes: int = 0, wanted: Wanted = lambda _: True, us: float = 0
) -> dict[str, float]:
    """The time under each set of constants. `us` is that at the centre, if it is known."""
    us = us or Steady(centre(gpu), tape, least_bytes, wanted).us
    clustered = any(isinstance(node.work, Traced) and node.work.cluster > 1 for node in tape.nodes)
    same = {CENTRE: True, SLOWER_HOPS: tape.ranks == 1, OTHER_GPCS: not clustered}
    return {
        name: us if same.get(name) else Steady(scenario, tape, least_bytes, wanted).us
        for name, scenario in scenarios(gpu).items()
    }


def estimate(gpu: Gpu, tape: Tape, least_bytes: int = 0, file: str | None = None) -> Profile:
    """`least_bytes` are what the contract has HBM move. With `file`, a share's line is the innermost of that file."""
    steady = Steady(centre(gpu), tape, least_bytes, profiles=True)
    outcomes = [steady.replay.outcome(launch) for launch in steady.first]
    works = {launch: work for launch in steady.first if isinstance(work := steady.replay.nodes[launch].work, Traced)}
    return Profile(
        us=steady.us,
        counts=Counts(
            launches=len(outcomes),
            hbm_bytes=steady.hbm_bytes,
            nvlink_bytes=sum(each.nvlink_bytes for each in outcomes),
            round_trips=outcomes[-1].round_trips,
            hops=outcomes[-1].hops,
        ),
        instructions=sum(tape.recording.instructions(work.number) for work in works.values()),
        shares=_by_line(steady.shares(), file),
        accesses=[
            each
            for launch, work in works.items()
            for each in _accesses(tape, work, steady.replay.l2_sectors(launch), file)
        ],
        launches=[LaunchProfile(**work.shape._asdict()) for work in works.values()],
    )


def _own(calls: Calls, file: str | None) -> Calls:
    return tuple(call for call in calls if file in (None, call[0]))


def _line(calls: Calls, file: str | None) -> int:
    return own[-1][1] if (own := _own(calls, file)) else 0


def _by_line(shares: Counter[tuple[str, Calls]], file: str | None) -> list[TimeShare]:
    """One for each way to a line of the file. Its chain goes on into the helper's line that took longest."""
    merged: dict[tuple[str, Calls], TimeShare] = {}
    for (cause, calls), us in shares.most_common():
        chain = [f"{name}:{line}" for name, line in calls]
        merged.setdefault(
            (cause, _own(calls, file)), TimeShare(cause=cause, line=_line(calls, file), us=0, calls=chain)
        ).us += us
    return sorted((share for share in merged.values() if share.us > 1e-6), key=lambda share: -share.us)


def _accesses(tape: Tape, work: Traced, l2_sectors: list[int], file: str | None) -> Iterator[AccessProfile]:
    totals = defaultdict[tuple[int, str], list[tuple[int, ...]]](list)
    for pc, values in enumerate(struct.iter_unpack("<5Q", tape.recording.counters(work.number))):
        if (counters := _Counters._make(values)).accesses:
            kind = f"{'global' if counters.sectors else 'on-chip'} {'store' if work.sites.stores[pc] else 'load'}"
            totals[_line(work.sites.calls[pc], file), kind].append((*counters, l2_sectors[pc]))
    for (line, kind), group in totals.items():
        *sums, beyond_l1 = map(sum, zip(*group, strict=True))
        total = _Counters._make(sums)
        needed, spent = (
            (total.bytes / _SECTOR, total.sectors)
            if total.sectors
            else (max(total.accesses, total.bytes / 128), total.passes)
        )
        sizes = {"bytes": total.bytes, "l2_bytes": beyond_l1 * _SECTOR}
        yield AccessProfile(line=line, kind=kind, efficiency=min(1, needed / spent), **sizes)
