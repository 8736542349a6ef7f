"""From a traced run to a time and a profile.

The time is the period of the bundle's launches replayed back to back in a CUDA graph with a cold
L2, which is also what the GPU executor measures.
"""

import math
import struct
from collections import Counter, defaultdict
from typing import NamedTuple

from warpsmith.bundle.format import Bundle
from warpsmith.emulator._core import Op, Space
from warpsmith.emulator.machine import Machine
from warpsmith.emulator.program import Step
from warpsmith.evaluators.timing.costs import reads_memory
from warpsmith.evaluators.timing.events import SECTOR, BlockEvents
from warpsmith.evaluators.timing.sm import Outcome, Sm, Traffic
from warpsmith.evaluators.timing.stages import Stages
from warpsmith.evaluators.verdict import AccessProfile, LaunchProfile, Profile, TimeShare
from warpsmith.hardware import Gpu

SIMULATED_WAVES = 3  # further waves are scaled from these


class Untimeable(Exception):
    pass


class _Counters(NamedTuple):
    """Counters of core/report.h."""

    executed: int
    accesses: int
    bytes: int
    wavefronts: int
    requested_sectors: int
    l2_sectors: int
    dram_sectors: int


def _stores(step: Step) -> bool:
    return step.space == Space["global"] if step.op in (Op.BulkCopy, Op.TensorCopy) else not reads_memory(step)


class _Launch:
    def __init__(self, gpu: Gpu, bundle: Bundle, machine: Machine, index: int) -> None:
        self.gpu, self.queued, self.trace = gpu, machine.launches[index], machine.trace(index)
        if self.trace.truncated:
            raise Untimeable("a warp runs too long for the timing model's trace; spread its work over more warps")
        self.resources = bundle.resources[self.queued.launch.kernel]
        self.blocks = math.prod(self.queued.launch.grid)
        self.counters = list(map(_Counters._make, struct.iter_unpack("<7Q", self.trace.counters)))
        self.hbm_sectors = sum(counters.dram_sectors for counters in self.counters)
        self.miss_share = {pc: c.dram_sectors / c.l2_sectors for pc, c in enumerate(self.counters) if c.l2_sectors}
        self.stages = Stages(self.queued.program)
        self.kinds = [BlockEvents(block.instructions, block.warps) for block in self.trace.blocks]
        self.cold = self.simulate(0)

    def simulate(self, released_at: float) -> Outcome:
        """The slowest of the kinds of block that the launch has."""
        return max((self._simulate(kind, released_at) for kind in self.kinds), key=lambda outcome: outcome.end)

    def _simulate(self, block: BlockEvents, released_at: float) -> Outcome:
        gpu, resident = self.gpu, self.queued.blocks_per_sm
        like_this = min(self.blocks, self.trace.instructions / block.instructions)
        on_this_sm = math.ceil(like_this / gpu.sms)
        own_sectors = on_this_sm * sum(sectors * self.miss_share.get(pc, 0) for pc, sectors in block.global_sectors())
        cycles_per_sector = SECTOR * gpu.clock_ghz / (gpu.sustained_tb_s * 1e3)
        traffic = Traffic(self.miss_share, cycles_per_sector * min(gpu.sms, self.hbm_sectors / max(own_sectors, 1)))
        simulated = min(on_this_sm, SIMULATED_WAVES * resident)
        sm = Sm(gpu, self.stages, traffic, self.resources.spill_bytes // 4, released_at)
        outcome = sm.run(block, simulated, resident)
        if not outcome.complete:
            raise Untimeable("the timing model cannot follow this kernel's barriers")
        outcome.end *= on_this_sm / simulated
        outcome.trigger *= on_this_sm / simulated
        return outcome

    def head_start(self, previous: "_Launch") -> float:
        """Cycles for which this launch runs before its dependency wait returns."""
        gpu = self.gpu
        room = sum(each.blocks / each.queued.blocks_per_sm for each in (previous, self)) <= gpu.sms
        if not (self.queued.launch.pdl and room):
            return 0
        start_up = (gpu.boundary_us - gpu.pdl_boundary_us) * gpu.clock_ghz * 1e3
        return max(0, previous.cold.end - previous.cold.trigger - start_up)

    def accesses(self) -> list[AccessProfile]:
        totals: dict[tuple[int, str], list[_Counters]] = defaultdict(list)
        for step, counters in zip(self.stages.steps, self.counters, strict=True):
            if counters.accesses:
                space = "global" if counters.requested_sectors else "on-chip"
                totals[step.line, f"{space} {'store' if _stores(step) else 'load'}"].append(counters)
        profiles = []
        for (line, kind), group in totals.items():
            total = _Counters._make(map(sum, zip(*group, strict=True)))
            needed, spent = (total.bytes / SECTOR, total.requested_sectors) if total.requested_sectors else (
                max(total.accesses, total.bytes / 128), total.wavefronts
            )  # fmt: skip
            profiles.append(
                AccessProfile(
                    line=line,
                    kind=kind,
                    bytes=total.bytes,
                    l2_bytes=total.l2_sectors * SECTOR,
                    efficiency=min(1, needed / spent),
                )
            )
        return profiles


def estimate(gpu: Gpu, bundle: Bundle, machine: Machine) -> Profile:
    launches = [_Launch(gpu, bundle, machine, index) for index in range(len(machine.launches))]
    cycles_per_us = gpu.clock_ghz * 1e3
    shares: Counter[tuple[str, int]] = Counter()
    for index, launch in enumerate(launches):
        head_start = launch.head_start(launches[index - 1])
        outcome = launch.simulate(head_start) if head_start else launch.cold
        breakdown = outcome.breakdown()
        scale = max(0, outcome.end - head_start) / max(breakdown.total(), 1) / cycles_per_us
        shares.update({key: cycles * scale for key, cycles in breakdown.items()})
        shares["launch", 0] += gpu.pdl_boundary_us if launch.queued.launch.pdl else gpu.boundary_us  # type: ignore[assignment]
    # A kernel ends once its writes are in the L2, but replay after replay they must reach HBM too.
    hbm_bytes = SECTOR * sum(launch.hbm_sectors for launch in launches)
    shares["memory bandwidth", 0] += max(0, hbm_bytes / (gpu.sustained_tb_s * 1e6) - shares.total())  # type: ignore[assignment]
    return Profile(
        us=shares.total(),
        hbm_bytes=hbm_bytes,
        instructions=machine.instructions,
        shares=[TimeShare(cause=cause, line=line, us=us) for (cause, line), us in shares.most_common() if us > 0],
        accesses=[profile for launch in launches for profile in launch.accesses()],
        launches=[
            LaunchProfile(
                blocks=launch.blocks,
                threads=math.prod(launch.queued.launch.block),
                registers=launch.resources.registers,
                spill_bytes=launch.resources.spill_bytes,
                shared_bytes=launch.queued.launch.shared_bytes + launch.resources.static_shared_bytes,
                blocks_per_sm=launch.queued.blocks_per_sm,
            )
            for launch in launches
        ],
    )
