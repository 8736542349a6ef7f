"""A launch as the emulator takes it: a kernel's program, its shape, and what a block of it needs of an SM."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from warpsmith import hardware
from warpsmith.bundle.format import BundleError, Dims, Launch, Resources
from warpsmith.emulator import _core, lowering, ptx
from warpsmith.emulator.machine_code import MachineCode
from warpsmith.emulator.program import Program

parse = lru_cache(maxsize=1)(ptx.parse)  # the kernels of one module are loaded one after another


class CooperativeLaunchTooLarge(BundleError):
    """The driver has an error code of its own for this."""


@lru_cache(maxsize=16)
def load_program(text: str, kernel: str, cubin: bytes = b"", placed: tuple[tuple[str, int], ...] = ()) -> Program:
    """`cubin` is what ptxas made of the text. `placed` has the addresses of the module's variables in global memory."""
    module = parse(text)
    if kernel not in module.entries:
        raise ptx.PtxError(f"the PTX has no kernel {kernel}")
    return lowering.lower(module, module.entries[kernel], dict(placed), MachineCode(cubin, kernel))


def occupancy(launch: Launch, resources: Resources) -> int:
    """Blocks an SM. Raises BundleError if none fits."""
    threads, shared = math.prod(launch.block), launch.shared_bytes + resources.static_shared_bytes
    if blocks := hardware.blocks_per_sm(threads, resources.registers, shared):
        return blocks
    raise BundleError(
        f"a block of {threads} threads with {resources.registers} registers each and {shared} bytes "
        "of shared memory does not fit on an SM"
    )


def require_room(gpu: hardware.Gpu, launch: Launch, resources: Resources) -> None:
    """Raises BundleError for a launch that the driver would refuse on some card of this model."""
    size, blocks = math.prod(launch.cluster), math.prod(launch.grid)
    room = size * hardware.resident_clusters(gpu, size, occupancy(launch, resources))
    if not room:
        raise BundleError(f"a cluster of {size} blocks does not fit in a GPC of {gpu.name}")
    if launch.cooperative and blocks > room:
        raise CooperativeLaunchTooLarge(f"a cooperative launch of {blocks} blocks does not fit; {room} do")


@dataclass(frozen=True)
class QueuedLaunch:
    launch: Launch
    program: Program
    resources: Resources
    rank: int = 0
    traced: bool = False
    preferred_cluster: Dims | None = None

    @property
    def blocks_per_sm(self) -> int:
        return occupancy(self.launch, self.resources)

    def configure(self, parameters: Sequence[bytes]) -> "_core.LaunchConfig":
        launch, program = self.launch, self.program
        if [len(value) for value in parameters] != program.parameter_sizes:
            raise BundleError(f"the parameters of a launch do not match those of {launch.kernel}")
        packed = bytearray()
        for offset, value in zip(program.parameter_offsets, parameters, strict=True):
            packed += bytes(offset - len(packed)) + value
        shape = launch.grid, launch.block, launch.cluster, self.preferred_cluster or launch.cluster
        config = _core.LaunchConfig(program.kernel, *shape, launch.shared_bytes, self._footprint(), bytes(packed))
        config.rank, config.traced, config.pdl = self.rank, self.traced, launch.pdl
        config.thread_registers = self.resources.registers
        return config

    def _footprint(self) -> "_core.Footprint":
        blocks = self.blocks_per_sm
        registers = hardware.block_registers(math.prod(self.launch.block), self.resources.registers)
        shared = hardware.block_shared_bytes(self.launch.shared_bytes + self.resources.static_shared_bytes)
        if hardware.blocks_per_sm(math.prod(self.launch.block), 1, shared - 1024) > blocks:
            # Registers are what limits it. Each scheduler has its own quarter, so some of them go unused.
            registers = max(registers, hardware.REGISTERS_PER_SM // (blocks + 1) + 1)
        asked = self.launch.carveout_percent
        wanted = blocks * shared if asked is None else max(shared, min(asked, 100) * hardware.SHARED_PER_SM // 100)
        return _core.Footprint(registers, shared, next(kb << 10 for kb in hardware.CARVEOUTS_KB if kb << 10 >= wanted))
