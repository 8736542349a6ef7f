"""Measures what the card itself can do: the quantities that the timing model takes as priors."""

import statistics
from collections.abc import Mapping

import torch

from warpsmith.bundle.format import Bundle
from warpsmith.device.driver import Device

CHAIN, LINE_BYTES = 200, 128


def measure(device: Device, probes: Mapping[str, Bundle]) -> dict[str, float]:
    """`probes` are the bundles that runs/kit_probes.py compiles to."""
    for bundle in probes.values():
        device.load(bundle)

    def time_us(probe: str, calls: int = 1, **symbols: int) -> float:
        def work() -> None:
            for _ in range(calls):
                device.launch(probes[probe], symbols)

        replay = device.capture(work)
        return statistics.median(device.time_us(replay) for _ in range(5)) / calls

    l2 = device.card.l2_bytes
    size = 8 * l2 // 4096 * 4096
    source, target = device.allocate(size), device.allocate(size)
    device.upload(source, torch.randint(256, (size,), dtype=torch.uint8))
    results = {
        "boundary_us": time_us("empty", CHAIN),
        "pdl_boundary_us": time_us("empty_pdl", CHAIN),
        "copy_tb_s": 2 * size / time_us("copy", source=source, target=target, count=size // 16) / 1e6,
        "read_tb_s": size / time_us("read", source=source, target=target, count=size // 16) / 1e6,
    }
    # One thread follows a random cycle through the lines of a buffer, and each call goes on from the last.
    for name, span in (("l2_latency_ns", l2 // 64), ("dram_latency_ns", size // 2)):
        lines, words = span // LINE_BYTES, LINE_BYTES // 4
        order, table = torch.randperm(lines, dtype=torch.int32), torch.zeros(lines, words, dtype=torch.int32)
        table[order, 0] = order.roll(-1) * words
        device.upload(source, table.view(torch.uint8).flatten())
        device.upload(target, torch.zeros(4, dtype=torch.uint8))
        hops = min(lines, 1 << 14)
        results[name] = 1e3 * time_us("chase", source=source, target=target, count=hops) / hops
    device.release()
    return results
