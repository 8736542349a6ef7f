"""One traced launch, and the simulation of its slowest kind of block."""

import math
import struct
from collections import defaultdict
from typing import NamedTuple

from warpsmith.emulator._core import Op, Space
from warpsmith.emulator.machine import Machine
from warpsmith.emulator.program import Operation
from warpsmith.evaluators.timing.costs import reads_memory
from warpsmith.evaluators.timing.events import SECTOR, BlockEvents
from warpsmith.evaluators.timing.paths import Traffic
from warpsmith.evaluators.timing.sm import Outcome, Setting, Sm
from warpsmith.evaluators.timing.stages import Stages
from warpsmith.evaluators.verdict import AccessProfile, LaunchProfile
from warpsmith.hardware import Gpu, sm_shares

SIMULATED_WAVES = 3  # further waves are scaled from these


class Untimeable(Exception):
    pass


class _Counters(NamedTuple):
    """Counters of core/trace_format.h."""

    executed: int
    accesses: int
    bytes: int
    wavefronts: int
    requested_sectors: int
    l2_sectors: int
    dram_sectors: int
    remote_sectors: int


def _stores(operation: Operation) -> bool:
    return (
        operation.space == Space["global"]
        if operation.op in (Op.BulkCopy, Op.TensorCopy)
        else not reads_memory(operation)
    )


class TracedLaunch:
    """It holds nothing of the machine, and no constant of the hardware."""

    def __init__(self, machine: Machine, index: int, file: str | None) -> None:
        queued, trace = machine.launches[index], machine.trace(index)
        if trace.truncated:
            raise Untimeable(
                "a warp's trace for the timing model is over 131,072 entries; spread its work over more warps"
            )
        launch, resources = queued.launch, queued.resources
        self.pdl, self.instructions, self._stages = launch.pdl, int(trace.instructions), Stages(queued.program, file)
        self.shape = LaunchProfile(
            blocks=math.prod(launch.grid),
            threads=math.prod(launch.block),
            registers=resources.registers,
            spill_bytes=resources.spill_bytes,
            shared_bytes=launch.shared_bytes + resources.static_shared_bytes,
            blocks_per_sm=queued.blocks_per_sm,
        )
        self.sm_shares = sm_shares(self.shape.threads, self.shape.registers, self.shape.shared_bytes)
        self._counters = list(map(_Counters._make, struct.iter_unpack("<8Q", trace.counters)))
        self._totals = _Counters._make(map(sum, zip(*self._counters, strict=True)))
        self.hbm_bytes, self.nvlink_bytes = SECTOR * self._totals.dram_sectors, SECTOR * self._totals.remote_sectors
        pairs = zip(self._stages.operations, self._counters, strict=True)
        self.hbm_written_bytes = SECTOR * sum(each.dram_sectors for operation, each in pairs if _stores(operation))
        self._miss_share = {pc: c.dram_sectors / c.l2_sectors for pc, c in enumerate(self._counters) if c.l2_sectors}
        self._kinds = [BlockEvents(block.instructions, block.warps) for block in trace.blocks]
        self.writers_seen = {writer for kind in self._kinds for writer in kind.writers_seen()}

    def simulate(self, gpu: Gpu, setting: Setting) -> Outcome:
        outcomes = [self._simulate(gpu, kind, setting) for kind in self._kinds]
        slowest = max(outcomes, key=lambda outcome: outcome.end)
        for outcome in outcomes:
            slowest.trigger, slowest.vacated = (
                max(slowest.trigger, outcome.trigger),
                max(slowest.vacated, outcome.vacated),
            )
            slowest.writes |= {pc: max(time, slowest.writes.get(pc, 0)) for pc, time in outcome.writes.items()}
        return slowest

    def _simulate(self, gpu: Gpu, block: BlockEvents, setting: Setting) -> Outcome:
        like_this = min(self.shape.blocks, self.instructions / block.instructions)
        on_this_sm, resident = math.ceil(like_this / gpu.sms), self.shape.blocks_per_sm

        def sharers(total: int, own: float) -> float:
            return min(gpu.sms, total / max(on_this_sm * own, 1))

        moved = list(block.global_sectors())
        traffic = Traffic(
            self._miss_share,
            sharers(self._totals.dram_sectors, sum(sectors * self._miss_share.get(pc, 0) for pc, sectors in moved)),
            sharers(self._totals.l2_sectors, sum(sectors for _, sectors in moved)),
            sharers(self._totals.remote_sectors, block.remote_sectors()),
        )
        simulated = min(on_this_sm, SIMULATED_WAVES * resident)
        outcome = Sm(gpu, self._stages, traffic, self.shape.spill_bytes // 4, setting).run(block, simulated, resident)
        if not outcome.complete:
            raise Untimeable("the timing model cannot follow this kernel's barriers")
        further = max(0, outcome.end - setting.released) * (on_this_sm / simulated - 1)
        outcome.end += further
        outcome.trigger += further
        outcome.vacated += further
        outcome.writes = {pc: time + further for pc, time in outcome.writes.items()}
        return outcome

    def accesses(self) -> list[AccessProfile]:
        totals: dict[tuple[int, str], list[_Counters]] = defaultdict(list)
        for operation, counters in zip(self._stages.operations, self._counters, strict=True):
            if counters.accesses:
                space = "global" if counters.requested_sectors else "on-chip"
                totals[operation.line, f"{space} {'store' if _stores(operation) else 'load'}"].append(counters)
        profiles = []
        for (line, kind), group in totals.items():
            total = _Counters._make(map(sum, zip(*group, strict=True)))
            if total.requested_sectors:
                needed, spent = total.bytes / SECTOR, total.requested_sectors
            else:
                needed, spent = max(total.accesses, total.bytes / 128), total.wavefronts
            sizes = {"bytes": total.bytes, "l2_bytes": total.l2_sectors * SECTOR}
            profiles.append(AccessProfile(line=line, kind=kind, efficiency=min(1, needed / spent), **sizes))
        return profiles
