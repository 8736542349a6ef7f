"""Lays launches out in time, one after another: PDL overlap, room on the SMs, and polls for each other's writes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from warpsmith.emulator._core import LAUNCH_SHIFT
from warpsmith.evaluators.timing.launch import TracedLaunch
from warpsmith.evaluators.timing.sm import Outcome, Setting
from warpsmith.hardware import Gpu

POLL_ROUNDS = 5  # the longest chain of polls inside one launch that is followed


@dataclass(frozen=True)
class Placed:
    launch: TracedLaunch
    start: float
    end: float
    """No launch completes before the one before it."""
    outcome: Outcome

    @property
    def vacated(self) -> float:
        return self.start + self.outcome.vacated


class Timeline:
    """Times are in cycles. Every rank is taken to do what rank 0 does, at the same moment."""

    def __init__(self, gpu: Gpu, launches: Sequence[TracedLaunch]) -> None:
        self._gpu, self._launches = gpu, launches
        self.placed: list[Placed] = []

    def replay(self, first_released: float = 0) -> list[Placed]:
        """Appends one call of all the launches. `first_released` holds back the very first dependency wait."""
        call: list[Placed] = []
        for launch in self._launches:
            start, setting = self._opening(launch) if self.placed else (0, Setting(released=first_released))
            outcome = self._settle(launch, start, setting, call)
            call.append(Placed(launch, start, max([start + outcome.end, *(p.end for p in self.placed[-1:])]), outcome))
            self.placed.append(call[-1])
        return call

    def _opening(self, launch: TracedLaunch) -> tuple[float, Setting]:
        gpu, previous = self._gpu, self.placed[-1]
        boundary, pdl_boundary = (us * gpu.clock_ghz * 1e3 for us in (gpu.boundary_us, gpu.pdl_boundary_us))
        if not launch.pdl:
            return previous.end + boundary, Setting()
        released = previous.end + pdl_boundary
        start = min(released, previous.start + previous.outcome.trigger + boundary)
        running = sorted((each for each in self.placed if each.vacated > start), key=lambda each: each.vacated)
        while running and not self._room(launch, running):
            start = min(released, running.pop(0).vacated + gpu.block_start_cycles)
        busy = sum(
            cycles for each in self.placed[-4:] for done, cycles in each.outcome.hbm_use if each.start + done > start
        )
        crowded_until = max(0, min(released, previous.vacated + gpu.block_start_cycles) - start)
        return start, Setting(released - start, self._room(launch, running), crowded_until, busy)

    def _room(self, launch: TracedLaunch, running: Sequence[Placed]) -> int:
        """How many blocks fit on the SM that gets the last of them, beside those that are running."""
        sms, blocks = self._gpu.sms, launch.shape.blocks
        if sum(math.ceil(p.launch.shape.blocks / p.launch.shape.blocks_per_sm) for p in running) + blocks <= sms:
            return launch.shape.blocks_per_sm
        free = [1.0] * len(launch.sm_shares)
        for other in (each.launch for each in running):
            resident = min(other.shape.blocks_per_sm, math.ceil(other.shape.blocks / sms))
            free = [left - resident * share for left, share in zip(free, other.sm_shares, strict=True)]
        return max(0, min(int(left / share + 1e-9) for left, share in zip(free, launch.sm_shares, strict=True)))

    def _settle(self, launch: TracedLaunch, start: float, setting: Setting, call: Sequence[Placed]) -> Outcome:
        """A launch that polls for its own writes is simulated again, until their times stop moving."""

        def arrivals(place: int, shift: float, outcome: Outcome) -> dict[int, float]:
            named = {(place + 1) << LAUNCH_SHIFT | pc: time + shift for pc, time in outcome.writes.items()}
            return {name: time for name, time in named.items() if name in launch.writers_seen}

        known: dict[int, float] = {}
        for place, earlier in enumerate(call):
            known |= arrivals(place, earlier.start - start, earlier.outcome)
        for _ in range(POLL_ROUNDS):
            outcome = launch.simulate(self._gpu, replace(setting, arrivals=known))
            own = arrivals(len(call), 0, outcome)
            if all(time <= known.get(name, 0) + self._gpu.l2_cycles / 10 for name, time in own.items()):
                break
            known = known | own
        return outcome
