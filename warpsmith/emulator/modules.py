"""A user's own PTX, loaded: its kernels' resources, its variables in global memory, and its launches."""

import linecache
import math
import re
import struct
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from warpsmith.bundle.assembler import OldAssembler, assemble
from warpsmith.bundle.format import BundleError, Dims, Resources, launch_to_json, launches_from_json
from warpsmith.bundle.launch_config import LaunchConfig
from warpsmith.emulator import ptx
from warpsmith.emulator.launches import QueuedLaunch, load_program, parse, require_room
from warpsmith.emulator.program import Program
from warpsmith.errors import unknown
from warpsmith.files import digest
from warpsmith.hardware import Gpu

Place = Callable[[str, np.ndarray], int]
"""Gives named bytes an address in global memory."""


class Binary(NamedTuple):
    cubin: bytes
    registers: Mapping[str, int]
    """By kernel."""


def binary_of(text: str, arch: str) -> Binary:
    """It is only read, so the older ptxas that CUDA torch brings will do."""
    try:
        bundle = assemble(text, [], arch)
    except OldAssembler:
        bundle = assemble(re.sub(r"(?m)^\.version \S+", ".version 9.0", text), [], arch)
    return Binary(bundle.cubin, {name: resources.registers for name, resources in bundle.resources.items()})


class Module:
    def __init__(self, text: str, binary: Binary, place: Place) -> None:
        """Raises ptx.PtxError for text that the emulator cannot parse."""
        if not ptx.has_line_information(text):  # its findings then name its own lines
            name = f"{digest(text)[:8]}.ptx"
            linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
            text += f'\n.file {ptx.UNMAPPED} "{name}"\n'
        parsed = parse(text)
        self.text, (self._cubin, self.registers) = text, binary
        self.parameters = {name: entry.parameters for name, entry in parsed.entries.items()}
        self._directives = {name: entry.directives for name, entry in parsed.entries.items()}
        self._queued = weakref.WeakValueDictionary[object, Program]()  # a long graph has more than the cache holds
        self.variables = {
            each.name: (
                place(each.name, np.frombuffer(bytearray(each.data.ljust(each.size, b"\0")), np.uint8)),
                each.size,
            )
            for each in parsed.variables
            if each.space == "global" and each.size and not each.external
        }

    def kernel_named(self, name: str | None) -> str:
        if name is None and len(self.parameters) != 1:
            raise ValueError(
                f"the PTX has {len(self.parameters)} kernels; name one with entry=: {', '.join(self.parameters)}"
            )
        if name is not None and name not in self.parameters:
            raise ValueError(unknown("kernel", name, self.parameters))
        return name or next(iter(self.parameters))

    def resources(self, kernel: str) -> Resources:
        return Resources(self.registers[kernel], 0, self._program(kernel).static_shared_bytes)

    def prepare(self, gpu: Gpu, kernel: str, config: LaunchConfig, rank: int = 0) -> QueuedLaunch:
        """Raises BundleError for a launch that the driver would refuse."""
        directives = self._directives[kernel]
        for name, given in (("reqntid", config.block), ("reqnctapercluster", config.cluster)):
            if name in directives and given and given != padded(directives[name]):
                raise BundleError(
                    f"the kernel declares .{name} {padded(directives[name])}, and is launched with {given}"
                )
        if math.prod(config.block) > math.prod(directives.get("maxntid", config.block)):
            raise BundleError(
                f"the kernel declares .maxntid {directives['maxntid']}, and is launched with {config.block}"
            )
        config = replace(config, cluster=config.cluster or padded(directives.get("reqnctapercluster", ())))
        [launch] = launches_from_json([launch_to_json(config.launch("kernel", ()))])
        launch, large = replace(launch, kernel=kernel), config.preferred_cluster
        if large and any(
            n % size or size % small for n, size, small in zip(launch.grid, large, launch.cluster, strict=True)
        ):
            raise BundleError(
                f"the preferred cluster {large} must divide the grid, and be a multiple of {launch.cluster}"
            )
        require_room(gpu, launch, resources := self.resources(kernel))
        return QueuedLaunch(launch, self._program(kernel), resources, rank, False, large)

    def _program(self, kernel: str) -> Program:
        placed = tuple((name, address) for name, (address, _) in self.variables.items())
        program = self._queued.get((kernel, placed)) or load_program(self.text, kernel, self._cubin, placed)
        return self._queued.setdefault((kernel, placed), program)


def padded(sizes: int | Sequence[int]) -> Dims:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    if len(given) > 3:
        raise ValueError(f"{tuple(given)} has more than three dimensions")
    x, y, z = given + [1] * (3 - len(given))
    return x, y, z


def packed(parameter: ptx.Variable, value: object) -> bytes:
    """A number in the parameter's type, or bytes as they are. Where the PTX says only .b32, the value decides."""
    kind, size = parameter.type[:1], parameter.size
    if isinstance(value, bytes) and len(value) == size:
        return value
    try:
        if isinstance(value, int | float) and (kind == "f" or (kind == "b" and isinstance(value, float))):
            return struct.pack({2: "<e", 4: "<f", 8: "<d"}[size], value)
        if isinstance(value, int) and kind:
            return value.to_bytes(size, "little", signed=value < 0)
    except (OverflowError, KeyError):
        pass
    wanted = f".{parameter.type}" if kind else f"{size} bytes"
    raise ValueError(f"{value!r:.60} does not fit the parameter {parameter.name}, which takes {wanted}")
