"""From a traced run to a time and a profile.

The time is the period of the launches replayed back to back in a CUDA graph with a cold L2, which is also
what the GPU executor measures.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from warpsmith.emulator.machine import Machine
from warpsmith.evaluators.timing.chain import Timeline
from warpsmith.evaluators.timing.launch import TracedLaunch
from warpsmith.evaluators.timing.paths import BANDWIDTH
from warpsmith.evaluators.verdict import Counts, Profile, TimeShare
from warpsmith.hardware import Gpu

_TRIP, _HOP = 10**8, 10**12  # cycles that dwarf all else, so that a time counts them


def traced_launches(machine: Machine, file: str | None = None) -> list[TracedLaunch]:
    return [TracedLaunch(machine, index, file) for index, queued in enumerate(machine.launches) if queued.traced]


def time_shares(gpu: Gpu, launches: Sequence[TracedLaunch]) -> Counter[tuple[str, int]]:
    """The period in us, by cause and source line."""
    timeline, cycles_per_us = Timeline(gpu, launches), gpu.clock_ghz * 1e3
    # The first call finds an idle GPU, and a chain of launches is steady from the second. Under PDL, a lone launch
    # can settle into alternate long and short periods.
    calls = 2 if len(launches) == 1 and launches[0].pdl else 1
    for _ in range(1 + calls):
        timeline.replay()
    shares: Counter[tuple[str, int]] = Counter()
    for before, placed in list(zip(timeline.placed, timeline.placed[1:], strict=False))[len(launches) - 1 :]:
        span, breakdown = (placed.end - before.end) / cycles_per_us, placed.outcome.breakdown()
        boundary = min(span, gpu.pdl_boundary_us if placed.launch.pdl else gpu.boundary_us)
        scale = (span - boundary) / max(breakdown.total(), 1) / calls
        shares.update({key: cycles * scale for key, cycles in breakdown.items()})
        shares["launch", 0] += boundary / calls  # type: ignore[assignment]
    # A kernel ends once its writes are in the L2, but replay after replay they must reach HBM too.
    load = sum(each.hbm_bytes + (gpu.hbm_write_cost - 1) * each.hbm_written_bytes for each in launches)
    shares[BANDWIDTH, 0] += max(0, load / (gpu.sustained_tb_s * 1e6) - shares.total())  # type: ignore[assignment]
    return shares


def counts(gpu: Gpu, launches: Sequence[TracedLaunch]) -> Counts:
    """These follow from the code alone. Round trips and hops are those on the longest path after the first wait."""
    slow = replace(gpu, l2_cycles=_TRIP, dram_cycles=_TRIP, nvlink_cycles=_HOP)
    released = 1000 * _TRIP * launches[0].pdl
    hops, rest = divmod(max(0, Timeline(slow, launches).replay(released)[-1].end - released), _HOP)
    return Counts(
        launches=len(launches),
        hbm_bytes=sum(launch.hbm_bytes for launch in launches),
        nvlink_bytes=sum(launch.nvlink_bytes for launch in launches),
        round_trips=int(rest // _TRIP),
        hops=int(hops),
    )


def estimate(gpu: Gpu, machine: Machine, file: str | None = None) -> Profile:
    """With `file`, only its lines are named."""
    launches = traced_launches(machine, file)
    shares = time_shares(gpu, launches)
    return Profile(
        us=shares.total(),
        counts=counts(gpu, launches),
        instructions=sum(launch.instructions for launch in launches),
        shares=[TimeShare(cause=cause, line=line, us=us) for (cause, line), us in shares.most_common() if us > 0],
        accesses=[profile for launch in launches for profile in launch.accesses()],
        launches=[launch.shape for launch in launches],
    )
