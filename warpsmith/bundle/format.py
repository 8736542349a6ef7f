"""A bundle: PTX, its launches, and the cubin assembled from that PTX. Bytes and JSON, never a pickle.

A bundle is untrusted input wherever it comes from. This module needs only the standard library.
"""

import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from warpsmith.files import digest

FORMAT_VERSION = 1
MAX_MEMBER_BYTES = 32 << 20
MAX_PTX_BYTES = 8 << 20
MAX_LAUNCHES = 256
MAX_PARAMETER_BYTES = 32764
MAX_BLOCKS = 1 << 21

Dims = tuple[int, int, int]


class BundleError(ValueError):
    pass


@dataclass(frozen=True)
class Relocation:
    """`size` bytes of a parameter hold `addend` plus a buffer's address or a run-time scalar."""

    parameter: int
    offset: int
    size: int
    symbol: str
    addend: int = 0


@dataclass(frozen=True)
class Launch:
    kernel: str
    grid: Dims
    block: Dims
    cluster: Dims
    shared_bytes: int
    pdl: bool
    cooperative: bool
    parameters: tuple[bytes, ...]
    relocations: tuple[Relocation, ...] = ()

    def bind(self, symbols: Mapping[str, int]) -> list[bytes]:
        """The parameters for these buffer addresses and scalar values."""
        parameters = [bytearray(parameter) for parameter in self.parameters]
        for at in self.relocations:
            if at.symbol not in symbols:
                raise BundleError(f"a launch refers to {at.symbol!r}, which the contract does not have")
            try:
                value = (symbols[at.symbol] + at.addend).to_bytes(at.size, "little", signed=True)
            except OverflowError:
                raise BundleError(f"{at.symbol} does not fit the {at.size} bytes that the kernel takes") from None
            parameters[at.parameter][at.offset : at.offset + at.size] = value
        return [bytes(parameter) for parameter in parameters]


@dataclass(frozen=True)
class Resources:
    """What ptxas reports for one kernel."""

    registers: int
    spill_bytes: int
    static_shared_bytes: int


@dataclass(frozen=True)
class Bundle:
    arch: str
    ptx: str
    launches: tuple[Launch, ...]
    cubin: bytes
    resources: Mapping[str, Resources]
    warnings: tuple[str, ...] = ()

    def fingerprint(self) -> str:
        """Equal for bundles that run the same code the same way, wherever its lines are in the source."""
        code = re.sub(r"//.*|\.loc\s+\d+\s+\d+\s+\d+|\.file\s+\d+\s+\".*\"", "", self.ptx).split()
        return digest(self.arch, code, [launch_to_json(launch) for launch in self.launches])

    def with_symbols_renamed(self, names: Mapping[str, str]) -> "Bundle":
        def renamed(launch: Launch) -> Launch:
            relocations = (replace(at, symbol=names.get(at.symbol, at.symbol)) for at in launch.relocations)
            return replace(launch, relocations=tuple(relocations))

        return replace(self, launches=tuple(map(renamed, self.launches)))

    def to_bytes(self) -> bytes:
        manifest = {
            "format": FORMAT_VERSION,
            "arch": self.arch,
            "launches": [launch_to_json(launch) for launch in self.launches],
            "resources": {name: asdict(resources) for name, resources in self.resources.items()},
            "warnings": self.warnings,
        }
        members = {
            "bundle.json": json.dumps(manifest).encode(),
            "code.ptx": self.ptx.encode(),
            "code.cubin": self.cubin,
        }
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Bundle":
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                manifest, ptx, cubin = (_member(archive, name) for name in ("bundle.json", "code.ptx", "code.cubin"))
            fields = json.loads(manifest)
            if fields["format"] != FORMAT_VERSION:
                raise BundleError(f"bundle format {fields['format']!r} needs another version of warpsmith")
            launches = launches_from_json(fields["launches"])
            resources = {
                launch.kernel: Resources(
                    **{
                        key: _integer(value, key, 0, 1 << 24)
                        for key, value in fields["resources"][launch.kernel].items()
                    }
                )
                for launch in launches
            }
            warnings = tuple(str(warning) for warning in fields["warnings"])
            return cls(_name(fields["arch"]), ptx.decode(), launches, cubin, resources, warnings)
        except BundleError:
            raise
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, *_MALFORMED) as error:
            raise BundleError(f"not a whole bundle: {error!r}") from error


_MALFORMED = (AttributeError, LookupError, TypeError, ValueError)


def launch_to_json(launch: Launch) -> dict[str, Any]:
    return asdict(launch) | {"parameters": [parameter.hex() for parameter in launch.parameters]}


def launches_from_json(items: Any) -> tuple[Launch, ...]:
    try:
        _integer(len(items), "the number of launches", 1, MAX_LAUNCHES)
        return tuple(_launch(item) for item in items)
    except BundleError:
        raise
    except _MALFORMED as error:
        raise BundleError(f"malformed launch record: {error!r}") from error


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    info, limit = archive.getinfo(name), MAX_PTX_BYTES if name == "code.ptx" else MAX_MEMBER_BYTES
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise BundleError(f"not a whole bundle: {name} is not deflated")  # the others unpack without a bound
    _integer(info.file_size, f"the size of {name}", 0, limit)
    with archive.open(name) as member:
        return member.read(limit + 1)


def _integer(value: Any, what: str, low: int, high: int) -> int:
    if type(value) is not int or not low <= value <= high:
        raise BundleError(f"{what} is {value!r}; it must be from {low} to {high}")
    return value


def _name(value: Any) -> str:
    if not re.fullmatch(r"[A-Za-z_$][\w$]{0,4000}", value):
        raise BundleError(f"{value[:80]!r} is not a name")
    return str(value)


def _dims(value: Any, what: str, limits: Dims, volume: int) -> Dims:
    x, y, z = (_integer(n, f"{what}.{axis}", 1, limit) for n, axis, limit in zip(value, "xyz", limits, strict=True))
    _integer(math.prod(value), f"the size of the {what}", 1, volume)
    return x, y, z


def _launch(item: Any) -> Launch:
    grid = _dims(item["grid"], "grid", (MAX_BLOCKS, 65535, 65535), MAX_BLOCKS)
    block = _dims(item["block"], "block", (1024, 1024, 64), 1024)
    cluster = _dims(item["cluster"], "cluster", (16, 16, 16), 16)
    if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
        raise BundleError(f"the grid {grid} is not a multiple of the cluster {cluster}")
    parameters = tuple(bytes.fromhex(parameter) for parameter in item["parameters"])
    _integer(sum(map(len, parameters)), "the size of the parameters", 0, MAX_PARAMETER_BYTES)
    relocations = tuple(Relocation(**fields) for fields in item["relocations"])
    for at in relocations:
        parameter = parameters[_integer(at.parameter, "a relocation's parameter", 0, len(parameters) - 1)]
        _integer(at.offset, "a relocation's offset", 0, len(parameter) - _integer(at.size, "a relocation's size", 4, 8))
        _integer(at.addend, "a relocation's addend", -(1 << 39), 1 << 39)
        _name(at.symbol)
    shared = _integer(item["shared_bytes"], "the dynamic shared memory in bytes", 0, 1 << 20)
    pdl, cooperative = bool(item["pdl"]), bool(item["cooperative"])
    return Launch(_name(item["kernel"]), grid, block, cluster, shared, pdl, cooperative, parameters, relocations)
