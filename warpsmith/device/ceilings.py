"""Measures what the card itself can do: the quantities behind the timing model's constants.

runs/kit_probes.py has the kernels, and evaluators/timing/calibration.py turns the results into constants.
"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from warpsmith.bundle.format import Bundle
from warpsmith.device.driver import Device
from warpsmith.device.team import Alone

REPEATS, VECTORS, BULK_STAGES, CODE_INSTRUCTIONS = 8, 4, 4, (4096, 16384)
CLUSTER_SIZES = range(2, 17)
CHAIN, CALLS, TURNS, SAMPLES = 200, 10, 256, 5
_LINE, _VECTOR, _THREADS, _MOST_SHARED, _SPIN_CYCLES = 128, 16, 256, 227 << 10, 4000
Work = Callable[[], None]
Measures = Iterator[tuple[str, float]]


class Prober:
    def __init__(self, device: Device, probes: Bundle) -> None:
        self.device, self.sms, self.l2_bytes, self._probes = device, device.card.sms, device.card.l2_bytes, probes
        self.size = 8 * self.l2_bytes
        spare = 4 * self.sms * _THREADS * VECTORS * _VECTOR  # a last turn may run over
        self.source, self.target = (device.allocate(self.size + spare) for _ in range(2))
        self.fill(self.source, torch.randint(256, (self.size,), dtype=torch.uint8))

    def fill(self, address: int, data: torch.Tensor) -> None:
        self.device.upload(address, data.view(torch.uint8).flatten())

    def bundle(self, name: str, blocks: int = 1, threads: int = 1, cluster: int = 1, **fields: Any) -> Bundle:
        [launch] = (each for each in self._probes.launches if each.kernel == name)
        launch = replace(launch, grid=(blocks, 1, 1), block=(threads, 1, 1), cluster=(cluster, 1, 1))
        bundle = replace(self._probes, launches=(replace(launch, **{"shared_bytes": _LINE, **fields}),))
        self.device.load(bundle)
        return bundle

    def symbols(self, count: int = 1, **others: int) -> dict[str, int]:
        return {"source": self.source, "target": self.target, "count": count, "span": 0, **others}

    def work(self, bundle: Bundle, count: int = 1, **symbols: int) -> Work:
        return partial(self.device.launch, bundle, self.symbols(count, **symbols))

    def us(self, *works: Work, calls: int = CALLS) -> float:
        """Of one round of `works`, in a graph of `calls` rounds. The host could not keep up with a shorter graph."""

        def rounds() -> None:
            for work in works * calls:
                work()

        replay = self.device.capture(rounds)
        return statistics.median(self.device.time_us(replay) for _ in range(SAMPLES)) / calls

    def ns_each(self, bundle: Bundle, count: int = 0, **symbols: int) -> float:
        """What one more of `count` takes, which leaves out the launch."""
        count = count or TURNS
        few, many = (self.us(self.work(bundle, count * times, **symbols)) for times in (1, 2))
        return 1e3 * (many - few) / count


def measure(device: Device, probes: Bundle) -> dict[str, float]:
    prober = Prober(device, probes)
    parts = _launches, _bandwidths, _latencies, _synchronization, _instructions
    results = {name: value for part in parts for name, value in part(prober)}
    device.release()
    return results


def measure_hop(device: Device, probes: Bundle, team: Alone) -> dict[str, float]:
    """Between two ranks: from a store on one until a poll on the other has seen it."""
    prober, flags = Prober(device, probes), team.symmetric(4 * _LINE)
    own, other = flags.peers[team.rank], flags.peers[1 - team.rank]
    prober.fill(own, torch.zeros(4 * _LINE, dtype=torch.uint8))
    team.everyones(None)
    hop = prober.ns_each(prober.bundle("rally"), source=own, target=other, span=team.rank) / 2
    device.release()
    team.release()
    return {"hop_ns": hop}


def _launches(p: Prober) -> Measures:
    plain, early = (p.bundle("spin", p.sms, 32, pdl=pdl) for pdl in (False, True))
    spin_ns, longer_ns = (p.ns_each(p.bundle("spin"), span=_SPIN_CYCLES * times) for times in (1, 11))
    yield "clock_ghz", 10 * _SPIN_CYCLES / (longer_ns - spin_ns)
    few, many = (p.us(p.work(p.bundle("spin", p.sms * waves, 32), 0)) for waves in (16, 64))
    yield "block_dispatch_ns", 1e3 * (many - few) / (48 * p.sms)
    yield "boundary_us", p.us(p.work(plain, 0), calls=CHAIN)
    yield "pdl_start_us", p.us(p.work(p.bundle("spin", pdl=True), 0), calls=CHAIN)
    busy = p.work(plain, span=_SPIN_CYCLES)
    yield "pdl_boundary_us", p.us(p.work(early, span=_SPIN_CYCLES), calls=CHAIN) - spin_ns / 1e3
    # The longer branch is on the other stream, so the way through the graph has a fork and a join.
    aside = partial(p.device.launch_aside, plain, p.symbols(span=_SPIN_CYCLES))
    forked = p.us(busy, aside, p.work(plain, 0), p.device.join, calls=CHAIN)
    yield "stream_join_us", (forked - p.us(busy, busy, calls=CHAIN)) / 2
    whole_sm = [p.bundle("spin", p.sms * waves, 32, shared_bytes=_MOST_SHARED) for waves in (2, 10)]
    few, many = (p.us(p.work(each, span=_SPIN_CYCLES)) for each in whole_sm)
    yield "block_start_ns", 1e3 * (many - few) / 8 - spin_ns
    for size in CLUSTER_SIZES:
        yield (
            f"clusters_of_{size}",
            p.device.resident_clusters(p.bundle("spin", size, 32, size, shared_bytes=_MOST_SHARED)),
        )


def _bandwidths(p: Prober) -> Measures:
    read, copy = (p.bundle(name, 4 * p.sms, _THREADS) for name in ("read", "copy"))
    yield "read_tb_s", _VECTOR / p.ns_each(read, p.size // 2 // _VECTOR) / 1e3
    yield "copy_tb_s", 2 * _VECTOR / p.ns_each(copy, p.size // 2 // _VECTOR) / 1e3
    # Each call of a graph finds in the L2 what the one before has read.
    few, many = (p.us(p.work(read, p.l2_bytes // share // _VECTOR)) for share in (16, 4))
    yield "l2_tb_s", p.l2_bytes * (1 / 4 - 1 / 16) / (many - few) / 1e6
    few, many = (_first_read_us(p, read, p.l2_bytes // share) for share in (6, 3))
    yield (
        "l2_bridge_tb_s",
        p.l2_bytes * (1 / 3 - 1 / 6) / 2 / (many - few) / 1e6,
    )  # half of the lines are in the far partition
    yield "l2_mb", p.l2_bytes / 1e6
    yield "sm_write_gb_s", _VECTOR / p.ns_each(p.bundle("write", 1, 4 * _THREADS), p.l2_bytes // 16 // _VECTOR)
    piece = min(16 << 10, p.l2_bytes // 256)
    yield "sm_read_gb_s", piece / p.ns_each(p.bundle("bulk", shared_bytes=_LINE + BULK_STAGES * piece), 32, span=piece)
    yield "bulk_latency_ns", p.ns_each(p.bundle("bulk_one", shared_bytes=2 * _LINE), 64, span=_LINE)


def _first_read_us(p: Prober, read: Bundle, size: int) -> float:
    """Of bytes that a prefetch has brought into the L2, and that no SM has read yet."""
    prefetch, pause = p.bundle("prefetch", 4 * p.sms, _THREADS), p.work(p.bundle("spin"), span=5 * _SPIN_CYCLES)
    starts, count = range(p.source, p.source + p.size - size + 1, size // _LINE * _LINE), size // _VECTOR
    rounds = [(p.work(prefetch, count, source=at), pause, p.work(read, count, source=at)) for at in starts]
    without, both = (p.us(*(work for each in rounds for work in each[:end]), calls=1) for end in (2, 3))
    return (both - without) / len(rounds)


def _latencies(p: Prober) -> Measures:
    """One thread follows a random cycle through the lines of a buffer."""
    for name, probe, size in (("l1", "l1", 32 * _LINE), ("l2", "l2", p.l2_bytes // 256), ("dram", "l2", p.size // 2)):
        lines, words = max(1, size // _LINE), _LINE // 4
        order, table = torch.randperm(lines, dtype=torch.int32), torch.zeros(lines, words, dtype=torch.int32)
        table[order, 0] = order.roll(-1) * words
        p.fill(p.source, table)
        p.fill(p.target, torch.zeros(1, dtype=torch.int32))
        yield f"{name}_latency_ns", p.ns_each(p.bundle(f"chase_{probe}")) / REPEATS
    yield "shared_latency_ns", p.ns_each(p.bundle("chase_shared")) / REPEATS
    yield "peer_latency_ns", p.ns_each(p.bundle("chase_peer", 2, cluster=2)) / REPEATS


def _synchronization(p: Prober) -> Measures:
    yield "barrier_ns", p.ns_each(p.bundle("barrier", 1, 32)) / REPEATS
    yield "cluster_barrier_ns", p.ns_each(p.bundle("relaxed_cluster_barrier", 4, 32, 4)) / REPEATS
    yield "fence_ns", p.ns_each(p.bundle("fence_gpu"))
    yield "system_fence_ns", p.ns_each(p.bundle("fence_sys"))
    yield "atomic_ns", p.ns_each(p.bundle("contend_add", p.sms, 32), TURNS // 8) / (REPEATS * p.sms * 32)
    yield "shortest_sleep_ns", p.ns_each(p.bundle("sleep"))


def _instructions(p: Prober) -> Measures:
    yield "mma_ns", p.ns_each(p.bundle("mma", 1, 512)) / (REPEATS * 4)  # four warps share a scheduler
    for name, size in zip(("near_fetch", "fetch"), CODE_INSTRUCTIONS, strict=True):
        yield f"{name}_ns", p.ns_each(p.bundle(f"code_{size}", 1, 32), TURNS // 16) / size
