"""The GPUs that we compile for. Every figure is published, measured, fitted or a prior; docs/timing.md says which."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from warpsmith.errors import InputError, unknown

MAX_SHARED_PER_BLOCK = 227 * 1024
SHARED_PER_SM = 228 * 1024
REGISTERS_PER_SM = 64 * 1024
CARVEOUTS_KB = (0, 8, 16, 32, 64, 100, 132, 164, 196, 228)
"""The shares of an SM's L1 that can be made its shared memory."""
MODEL_ERROR = 0.17
"""A smaller estimated gap is a tie. The model is this close on nine in ten of the times that it was not fitted to."""


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    sms: int
    clock_ghz: float
    peak_tb_s: float
    """Nominal HBM bandwidth, which sets the floor."""
    sustained_tb_s: float
    l2_cycles: float
    dram_cycles: float
    boundary_us: float
    """From the end of one kernel in a graph to the start of the next."""
    pdl_boundary_us: float
    """From the end of one kernel to the return of the next one's dependency wait."""
    pdl_start_us: float = 0.5
    """From a kernel's last trigger to the start of the next."""
    stream_join_us: float = 0
    """What an edge between two streams takes beyond the boundary."""
    block_start_cycles: float = 330
    """From the exit of a block to the start of one that waited for its room."""
    block_dispatch_cycles: float = 2.3
    """Between the starts of two blocks, anywhere on the GPU."""
    sm_spread: float = 0.05
    """By this share, the nearest SM's way to the L2 is shorter than the average, and the farthest's longer."""
    dram_spread_cycles: float = 52
    """The standard deviation of a line's latency in HBM."""
    shared_cycles: float = 23
    l1_cycles: float = 34
    peer_cycles: float = 190
    sm_bytes_per_cycle: float = 107
    """From the L2 to one SM."""
    sm_write_bytes_per_cycle: float = 32
    l2_mb: float = 132.6
    l2_tb_s: float = 14.4
    l2_bridge_tb_s: float = 10
    """Between the L2's two partitions, both ways together."""
    evict_first_pressure: float = 0.0625
    """How much a line that is to be evicted first pushes the others out, against an ordinary one."""
    hbm_write_cost: float = 1.2
    """Of a written byte, in read bytes: the bus has to turn around."""
    hbm_queue_cycles: float = 65
    """What a read waits for others when HBM is half loaded."""
    window_kb: float = 96
    """The most that one SM has outstanding, of loads and of bulk copies each. Loads also need room in its L1."""
    bulk_copy_cycles: float = 20
    """What a bulk or tensor copy of one line takes beyond a load."""
    bulk_issue_cycles: float = 16
    """Between the starts of two such copies on one SM."""
    barrier_cycles: float = 16
    """Of a block's barrier, and two more for each warp."""
    cluster_barrier_cycles: float = 82
    """Without the fence of a release."""
    fence_cycles: float = 685
    system_fence_cycles: float = 1410
    atomic_cycles: float = 3.5
    """Between two atomics on one address."""
    shortest_sleep_cycles: float = 117
    mma_cycles: float = 8
    """For which an m16n8k16 `mma.sync` keeps its scheduler's tensor core."""
    fp64_cycles: float = 64
    """Likewise a double-precision instruction."""
    tensor_macs_per_cycle: float = 4096
    """Of one SM's wgmma or tcgen05, for 16-bit operands."""
    tensor_cycles: float = 70
    """From the end of such an MMA to word of it."""
    near_cache_kb: float = 32
    instruction_cache_kb: float = 128
    """An SM's two caches for code."""
    near_fetch_cycles: float = 2.3
    """For each instruction that comes from the larger of them."""
    fetch_cycles: float = 5.7
    """From the L2."""
    cold_fetch_cycles: float = 10.5
    """And from HBM."""
    nvlink_tb_s: float = 0.9
    """Into one GPU."""
    nvlink_cycles: float = 1620
    """From a store to its landing in another GPU's L2."""
    rank_skew_cycles: float = 500
    """How far the last rank is behind, for each doubling of the ranks."""
    gpcs: tuple[int, ...] = ()
    """The SMs of each GPC, if a kit has found them out."""
    card: str = field(default="", compare=False)
    """The product's own name, if it is one that was found in a machine."""

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(re.sub(r"\D", "", self.arch)), 10)

    def floor_us(self, moved_bytes: int) -> float:
        return moved_bytes / (self.peak_tb_s * 1e6)


_GB300 = Gpu(
    "gb300",
    "sm_103a",
    152,
    2.03,
    8.0,
    # From here on, as benchmarks/timing_model.py fits them.
    sustained_tb_s=6.76,
    l2_cycles=456,
    dram_cycles=767,
    boundary_us=0.818,
    pdl_boundary_us=0.766,
    hbm_write_cost=1.2,
    hbm_queue_cycles=114,
    bulk_copy_cycles=13.2,
    tensor_cycles=54.9,
    nvlink_tb_s=0.885,
    nvlink_cycles=2770,
)
_H100 = Gpu(
    "h100",
    "sm_90a",
    132,
    1.98,
    3.35,
    3.19,
    291,
    681,
    boundary_us=0.79,
    pdl_boundary_us=0.58,
    l2_mb=52.4,
    l2_tb_s=8.7,
    l2_bridge_tb_s=2.15,
    fp64_cycles=2,
    nvlink_tb_s=0.45,
)
GPUS = {
    gpu.name: gpu
    for gpu in (
        _GB300,
        replace(_GB300, name="b300", sms=148),
        replace(_GB300, name="b200", arch="sm_100a", sms=148, clock_ghz=1.965),
        replace(_GB300, name="gb200", arch="sm_100a", clock_ghz=1.965),
        _H100,
        replace(_H100, name="h100-pcie", sms=114, clock_ghz=1.755, peak_tb_s=2.04, sustained_tb_s=1.8),
        replace(_H100, name="h200", l2_mb=62.9, peak_tb_s=4.8, sustained_tb_s=4.3),
    )
}
_SAME_CHIP = {"b300": "gb300", "gb200": "b200", "h100-pcie": "h100"}
_OTHER_COUNT = re.compile(r"(.+)-([1-9]\d{0,2})sm")


def gpu_named(name: str) -> Gpu:
    """One of GPUS or, as in h100-78sm, the same with another number of SMs."""
    name = name.strip().lower()
    base, count = other.groups() if (other := _OTHER_COUNT.fullmatch(name)) else (name, 0)
    if base not in GPUS:
        raise InputError(unknown("GPU", base, GPUS))
    return _with_sms(GPUS[base], int(count) or GPUS[base].sms)


def relatives(name: str) -> list[str]:
    """This GPU's name, and then those whose tuned parameters suit it until it has its own."""
    base = other[1] if (other := _OTHER_COUNT.fullmatch(name)) else name
    return [name, base, _SAME_CHIP.get(base, base)]


def gpu_for_arch(arch: str) -> Gpu:
    if gpu := next((gpu for gpu in GPUS.values() if gpu.arch == arch), None):
        return gpu
    raise InputError(unknown("architecture", arch, dict.fromkeys(gpu.arch for gpu in GPUS.values())))


def gpu_for_card(card: Mapping[str, Any]) -> Gpu:
    """By its `arch`, `name` and `sms`. A grid that waits on itself hangs on fewer SMs than it was compiled for."""

    def likeness(gpu: Gpu) -> tuple[int, bool]:
        named = all(re.search(rf"{word}(?!\d)", card["name"].lower()) for word in gpu.name.split("-"))
        return len(gpu.name) * named, gpu.sms == card["sms"]

    closest = max((gpu for gpu in GPUS.values() if gpu.arch == gpu_for_arch(card["arch"]).arch), key=likeness)
    return replace(_with_sms(closest, card["sms"]), card=card["name"])


def _with_sms(gpu: Gpu, sms: int) -> Gpu:
    return gpu if sms == gpu.sms else replace(gpu, name=f"{gpu.name}-{sms}sm", sms=sms)


def sm_shares(threads: int, registers: int, shared_bytes: int) -> tuple[float, float, float]:
    """How much of an SM's warps, registers and shared memory one block takes."""
    warps = math.ceil(threads / 32)
    return (
        warps / 64,
        block_registers(threads, registers) / REGISTERS_PER_SM,
        (1024 + shared_bytes) / SHARED_PER_SM,
    )


def block_registers(threads: int, registers: int) -> int:
    return math.ceil(threads / 32) * 256 * math.ceil(max(registers, 1) / 8)


def block_shared_bytes(shared_bytes: int) -> int:
    """With the kilobyte that the system takes."""
    return 1024 + 128 * math.ceil(shared_bytes / 128)


def blocks_per_sm(threads: int, registers: int, shared_bytes: int) -> int:
    """How many blocks are resident on one SM at a time; 0 if one does not fit."""
    if shared_bytes > MAX_SHARED_PER_BLOCK:
        return 0
    warps = math.ceil(threads / 32)
    # Each of the four schedulers has a quarter of the registers, and hands them out 256 at a time.
    warps_by_registers = 4 * (REGISTERS_PER_SM // 4 // block_registers(32, registers))
    by_shared = SHARED_PER_SM // block_shared_bytes(shared_bytes)
    return min(32, min(64, warps_by_registers) // warps, by_shared)


def gpc_layouts(gpu: Gpu) -> list[tuple[int, ...]]:
    """The SMs of each GPC on the most and the least even card that is plausible. docs/emulator.md has the evidence."""

    def spread(sms: int, gpcs: int) -> tuple[int, ...]:
        pairs = [(sms // 2 + gpc) // gpcs for gpc in reversed(range(gpcs))]  # two SMs make a TPC
        return *(2 * each for each in pairs[:-1]), 2 * pairs[-1] + sms % 2

    gpcs, (small, lone) = (
        8,
        (10, (2, 2)) if gpu.capability >= (10, 0) else (8, (2,) * 4) if gpu.sms == 132 else (10, ()),
    )
    rest = gpu.sms - small - sum(lone)
    uneven = [(*spread(rest, gpcs - 1), small, *lone)] if rest > small * (gpcs - 1) else []
    return [*uneven, spread(gpu.sms, min(gpcs, math.ceil(gpu.sms / small)))]


def resident_clusters(gpu: Gpu, size: int, blocks_an_sm: int) -> int:
    """How many clusters of `size` blocks every such card holds at once. A cluster's blocks are on SMs of one GPC."""
    return min(sum(sms * blocks_an_sm // size for sms in layout if sms >= size) for layout in gpc_layouts(gpu))
