"""Reads the configuration of a launch, as the CUDA runtime and driver both lay it out."""

import ctypes
import struct
from dataclasses import dataclass, field

from warpsmith.bundle.format import Dims, Launch

# cudaLaunchAttributeID
_COOPERATIVE, _CLUSTER, _PDL, _PREFERRED_CLUSTER, _CARVEOUT = 2, 4, 6, 11, 14
_PROGRAMMATIC_EVENT, _LAUNCH_COMPLETION_EVENT = 7, 12
_HINTS = {0, 1, 3, 5, 8, 9, 10, 16}  # caching, scheduling and priority
ATTRIBUTE_BYTES = 72  # an id, padding, and a value of which only the bytes in use are initialised


class _Config(ctypes.Structure):  # cudaLaunchConfig_t
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_size_t),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("count", ctypes.c_uint),
    )


@dataclass(frozen=True)
class LaunchConfig:
    grid: Dims
    block: Dims
    shared_bytes: int = 0
    stream: int = 0
    cluster: Dims | None = None
    pdl: bool = False
    cooperative: bool = False
    preferred_cluster: Dims | None = None
    carveout_percent: int | None = None
    unknown_attributes: list[int] = field(default_factory=list)
    events: list[tuple[int, bool]] = field(default_factory=list)
    """Those that the launch records, each with whether it is programmatic."""

    def launch(self, kernel: str, parameters: tuple[bytes, ...]) -> Launch:
        cluster = self.cluster or (1, 1, 1)
        fixed = kernel, self.grid, self.block, cluster, self.shared_bytes, self.pdl, self.cooperative, parameters
        return Launch(*fixed, carveout_percent=self.carveout_percent)


def read_config(address: int) -> LaunchConfig:
    """Of a cudaLaunchConfig_t."""
    config = _Config.from_address(address)
    grid, block = config.grid, config.block
    shape = (grid[0], grid[1], grid[2]), (block[0], block[1], block[2])
    attributes = [config.attributes + ATTRIBUTE_BYTES * index for index in range(config.count)]
    return with_attributes(*shape, config.shared, config.stream or 0, attributes)


def with_attributes(grid: Dims, block: Dims, shared_bytes: int, stream: int, addresses: list[int]) -> LaunchConfig:
    raw = (struct.unpack("i4x3i", ctypes.string_at(address, 20)) for address in addresses)
    values = {key: (x, y, z) for key, x, y, z in raw}
    pdl, cooperative = (bool(values.pop(key, (0,))[0]) for key in (_PDL, _COOPERATIVE))
    cluster, preferred, carveout = (values.pop(key, None) for key in (_CLUSTER, _PREFERRED_CLUSTER, _CARVEOUT))
    percent = carveout[0] if carveout and carveout[0] >= 0 else None
    preferred = preferred if preferred and all(preferred) else None
    events = [
        (struct.unpack("Q", struct.pack("2i", *values.pop(key)[:2]))[0], key == _PROGRAMMATIC_EVENT)
        for key in (_PROGRAMMATIC_EVENT, _LAUNCH_COMPLETION_EVENT)
        if key in values
    ]
    unknown = sorted(set(values) - _HINTS)
    return LaunchConfig(
        grid, block, shared_bytes, stream, cluster, pdl, cooperative, preferred, percent, unknown, events
    )
