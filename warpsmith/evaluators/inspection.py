"""What the compilers made of a kernel: its launches with their resources, and its code by source line."""

import math
import re
from collections import Counter
from dataclasses import dataclass

from warpsmith import hardware
from warpsmith.bundle.assembler import disassemble
from warpsmith.bundle.format import Bundle, Dims
from warpsmith.contracts.spec import Case
from warpsmith.emulator.launches import occupancy

Listing = list[tuple[int, str]]
"""Each instruction or label, with its line of kernel.py."""


@dataclass(frozen=True)
class LaunchFacts:
    kernel: str
    grid: Dims
    block: Dims
    cluster: Dims
    pdl: bool
    registers: int
    spill_bytes: int
    shared_bytes: int
    blocks_per_sm: int
    limited_by: str
    occupancy: float
    """The share of an SM's warps that its resident blocks can have."""
    waves: float

    def __str__(self) -> str:
        cluster = f" in clusters of {self.cluster}" * (math.prod(self.cluster) > 1)
        return (
            f"{self.kernel}: grid {self.grid}{cluster}, block {self.block}{', PDL' * self.pdl}; "
            f"{self.registers} registers, {self.spill_bytes} bytes spilled, {self.shared_bytes} bytes shared; "
            f"{self.blocks_per_sm} blocks fit on an SM, limited by {self.limited_by}: "
            f"{self.occupancy:.0%} occupancy, {self.waves:.2f} waves"
        )


def launches(gpu: hardware.Gpu, bundle: Bundle, case: Case) -> list[LaunchFacts]:
    found = []
    for unbound in bundle.launches:
        launch = unbound.bind(dict.fromkeys(unbound.symbols, 0) | dict(case.scalars))
        used, threads = bundle.resources[launch.kernel], math.prod(launch.block)
        shared, fit = launch.shared_bytes + used.static_shared_bytes, occupancy(launch, used)
        shares = zip(
            (*hardware.sm_shares(threads, used.registers, shared), 1 / 32),
            ("warps", "registers", "shared memory", "blocks"),
            strict=True,
        )
        shape = launch.kernel, launch.grid, launch.block, launch.cluster, launch.pdl
        room = fit, max(shares)[1], fit * math.ceil(threads / 32) / 64, math.prod(launch.grid) / (fit * gpu.sms)
        found.append(LaunchFacts(*shape, used.registers, used.spill_bytes, shared, *room))
    return found


def listing(bundle: Bundle, language: str) -> Listing:
    """`language` is sass or ptx."""
    if language == "sass":
        return disassemble(bundle.cubin)
    found, line = [], 0
    for text in map(str.strip, bundle.ptx.splitlines()):
        if match := re.match(r"\.loc\s+\d+\s+(\d+)", text):
            line = int(match[1])
        elif re.match(r"[@a-z].*;|\$\w+:", text):
            found.append((line, " ".join(text.split())))
    return found


def mix(code: Listing) -> str:
    opcodes = Counter(re.sub(r"^@\S+\s+", "", text).split()[0].split(".")[0] for _, text in code if text[-1] != ":")
    return f"{opcodes.total()} instructions: {', '.join(f'{count} {name}' for name, count in opcodes.most_common(14))}"
