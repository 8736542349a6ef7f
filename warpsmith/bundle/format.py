"""A bundle: PTX, its launches, and the cubin assembled from that PTX. Bytes and JSON, never a pickle.

A bundle is untrusted input wherever it comes from. This module needs only the standard library.
"""

import io
import json
import math
import operator
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from warpsmith.bundle.formulas import OPERATIONS, Formula, evaluated
from warpsmith.files import digest

FORMAT_VERSION = 3
"""Format 2 added formulas, and format 3 carveouts. An older bundle is one that has none."""
MAX_FORMULAS = 4096
MAX_MEMBER_BYTES = 32 << 20
MAX_PTX_BYTES = 8 << 20
MAX_LAUNCHES = 256
MAX_PARAMETER_BYTES = 32764
MAX_BLOCKS = 1 << 21

Dims = tuple[int, int, int]


class BundleError(ValueError):
    pass


@dataclass(frozen=True)
class Extent:
    """A size or a stride that is known only at run time: `factor` times the product of `scalars`, plus `offset`."""

    scalars: tuple[str, ...]
    factor: int = 1
    offset: int = 0
    divisor: int = 1
    """Of every value that it takes."""

    def __str__(self) -> str:
        """As a Python expression."""
        product = " * ".join([*[str(self.factor)] * (self.factor != 1), *self.scalars])
        return product + f" {'-' if self.offset < 0 else '+'} {abs(self.offset)}" * bool(self.offset)


Layout = tuple[tuple[int | Extent, ...], tuple[int | Extent, ...]]
"""A tensor's shape, and its strides in elements."""


@dataclass(frozen=True)
class Relocation:
    """`size` bytes of a parameter hold `addend` plus a buffer's address, a run-time scalar or a formula's result."""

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
    formulas: tuple[Formula, ...] = ()
    grid_symbols: tuple[str, ...] = ()
    """Of a grid that is known only at run time: for each axis a symbol, or "". Until then it has one cluster there."""
    carveout_percent: int | None = None
    """The share of the largest carveout that it asks for. By default, enough for as many blocks as can be resident."""

    @property
    def symbols(self) -> set[str]:
        """The buffers and scalars that it uses."""
        operands = (each for formula in self.formulas for each in formula.operands if isinstance(each, str))
        named = {*operands, *self.grid_symbols, *(at.symbol for at in self.relocations)}
        return {name for name in named if name and not name.startswith("$")}

    def with_symbols_renamed(self, names: Mapping[str, str]) -> "Launch":
        return replace(
            self,
            relocations=tuple(replace(at, symbol=names.get(at.symbol, at.symbol)) for at in self.relocations),
            formulas=tuple(formula.with_symbols_renamed(names) for formula in self.formulas),
            grid_symbols=tuple(names.get(name, name) for name in self.grid_symbols),
        )

    def bind(self, symbols: Mapping[str, float]) -> "Launch":
        """With the grid and the parameters for these buffer addresses and scalar values."""
        if strangers := self.symbols - symbols.keys():
            raise BundleError(f"a launch refers to {min(strangers)!r}, which the contract does not have")
        try:
            known: Mapping[str, Any] = evaluated(self.formulas, symbols)
            grid = [
                known[name] if name else n for n, name in zip(self.grid, self.grid_symbols or [""] * 3, strict=True)
            ]
            values = [operator.index(known[at.symbol]) + at.addend for at in self.relocations]
        except (ArithmeticError, *_MALFORMED) as error:
            raise BundleError(f"the launcher's arithmetic fails on this call: {error}") from None
        parameters = [bytearray(parameter) for parameter in self.parameters]
        for at, value in zip(self.relocations, values, strict=True):
            try:
                parameters[at.parameter][at.offset : at.offset + at.size] = value.to_bytes(
                    at.size, "little", signed=True
                )
            except OverflowError:
                raise BundleError(f"{at.symbol} does not fit the {at.size} bytes that the kernel takes") from None
        bound = replace(self, grid=_grid(grid, self.cluster), parameters=tuple(map(bytes, parameters)))
        return replace(bound, relocations=(), formulas=(), grid_symbols=())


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
        return replace(self, launches=tuple(launch.with_symbols_renamed(names) for launch in self.launches))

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
            if fields["format"] not in range(1, FORMAT_VERSION + 1):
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
    unset = {"formulas": (), "grid_symbols": (), "carveout_percent": None}
    fields = {name: value for name, value in asdict(launch).items() if (name, value) not in unset.items()}
    return fields | {"parameters": [parameter.hex() for parameter in launch.parameters]}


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


def _grid(value: Any, cluster: Dims) -> Dims:
    grid = _dims(value, "grid", (MAX_BLOCKS, 65535, 65535), MAX_BLOCKS)
    if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
        raise BundleError(f"the grid {grid} is not a multiple of the cluster {cluster}")
    return grid


def _formula(item: Any) -> Formula:
    if item["operation"] not in OPERATIONS or not 1 <= len(item["operands"]) <= 3:
        raise BundleError(f"{item['operation']!r:.80} is no operation of a formula")
    operands = (
        _name(x) if isinstance(x, str) else _integer(x, "an operand", -(1 << 63), 1 << 128) for x in item["operands"]
    )
    widths = (_integer(item[key], "a formula's width", 1, 128) for key in ("operand_bits", "bits"))
    return Formula(item["operation"], tuple(operands), *widths)


def _launch(item: Any) -> Launch:
    block = _dims(item["block"], "block", (1024, 1024, 64), 1024)
    cluster = _dims(item["cluster"], "cluster", (16, 16, 16), 16)
    grid, grid_symbols = _grid(item["grid"], cluster), tuple(x and _name(x) for x in item.get("grid_symbols", ()))
    _integer(len(formulas := item.get("formulas", ())), "the number of formulas", 0, MAX_FORMULAS)
    parameters = tuple(bytes.fromhex(parameter) for parameter in item["parameters"])
    _integer(sum(map(len, parameters)), "the size of the parameters", 0, MAX_PARAMETER_BYTES)
    relocations = tuple(Relocation(**fields) for fields in item["relocations"])
    for at in relocations:
        parameter = parameters[_integer(at.parameter, "a relocation's parameter", 0, len(parameters) - 1)]
        _integer(
            at.offset, "a relocation's offset", 0, len(parameter) - _integer(at.size, "a relocation's size", 1, 16)
        )
        _integer(at.addend, "a relocation's addend", -(1 << 39), 1 << 39)
        _name(at.symbol)
    shared = _integer(item["shared_bytes"], "the dynamic shared memory in bytes", 0, 1 << 20)
    pdl, cooperative = bool(item["pdl"]), bool(item["cooperative"])
    fixed = _name(item["kernel"]), grid, block, cluster, shared, pdl, cooperative, parameters
    if (carveout := item.get("carveout_percent")) is not None:
        _integer(carveout, "the carveout in percent", 0, 100)
    return Launch(*fixed, relocations, tuple(map(_formula, formulas)), grid_symbols, carveout)
