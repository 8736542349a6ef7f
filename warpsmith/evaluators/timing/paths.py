"""The ways out of one SM: its link to the L2, and its shares of HBM and of NVLink. Each is a queue."""

from collections.abc import Mapping
from dataclasses import dataclass

from warpsmith.evaluators.timing.events import SECTOR
from warpsmith.hardware import Gpu

LATENCY, BANDWIDTH = "memory latency", "memory bandwidth"


@dataclass(frozen=True)
class Traffic:
    """How this SM shares the chip with the launch's other SMs, which do as it does."""

    miss_share: Mapping[int, float]
    """By instruction: the share of its L2 sectors that come from or go to HBM."""
    hbm_sharers: float
    l2_sharers: float
    nvlink_sharers: float


class Paths:
    def __init__(self, gpu: Gpu, traffic: Traffic, hbm_free: float) -> None:
        """Until `hbm_free`, HBM serves the launches before this one."""

        def cycles_per_sector(tb_s: float, sharers: float) -> float:
            return SECTOR * gpu.clock_ghz / (tb_s * 1e3) * sharers

        self._gpu, self._miss_share = gpu, traffic.miss_share
        self._link_cost = max(SECTOR / gpu.sm_bytes_per_cycle, cycles_per_sector(gpu.l2_tb_s, traffic.l2_sharers))
        self._hbm_cost = cycles_per_sector(gpu.sustained_tb_s, traffic.hbm_sharers)
        self._nvlink_cost = cycles_per_sector(gpu.nvlink_tb_s, traffic.nvlink_sharers)
        self._link, self._hbm, self._nvlink = {False: 0.0, True: 0.0}, hbm_free, 0.0
        self.hbm_use: list[tuple[float, float]] = []
        """When each request was served, and for how many cycles."""

    def to_peer(self, now: float, sectors: float, writes: bool) -> float:
        """When an access to another block's shared memory is done."""
        return self._send(now, sectors, writes) + self._gpu.peer_cycles

    def to_rank(self, now: float, sectors: float, ranks: int, writes: bool) -> float:
        """Every rank sends as much, so what limits a multicast is that each must take it in."""
        self._nvlink = max(self._nvlink, now) + sectors * ranks * self._nvlink_cost
        return max(self._nvlink, self._send(now, sectors, writes)) + self._gpu.nvlink_cycles * (1 if writes else 2)

    def to_memory(self, now: float, pc: int, sectors: float, writes: bool, first_wave: bool) -> tuple[float, str]:
        """When it is done, and what most of that time is."""
        gpu, share, sent = self._gpu, self._miss_share.get(pc, 0.0), self._send(now, sectors, writes)
        if cycles := sectors * share * self._hbm_cost * (gpu.hbm_write_cost if writes else 1):
            self._hbm = max(self._hbm, now) + cycles
            self.hbm_use.append((self._hbm, cycles))
        # In the first wave every block asks for shared data at once, so all of them miss.
        misses = not writes and share > (0 if first_wave else 0.5)
        latency, sent = (gpu.dram_cycles, max(sent, self._hbm)) if misses else (gpu.l2_cycles, sent)
        return sent + latency, BANDWIDTH if sent - now > latency else LATENCY

    def _send(self, now: float, sectors: float, writes: bool) -> float:
        self._link[writes] = max(self._link[writes], now) + sectors * self._link_cost
        return self._link[writes]
