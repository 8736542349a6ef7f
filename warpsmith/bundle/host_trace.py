"""Turns a compiled launcher into launches that hold for any addresses and any values of its run-time scalars."""

import ctypes
import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from warpsmith.bundle.format import MAX_LAUNCHES, Extent, Launch, Relocation
from warpsmith.bundle.formulas import FLOAT, Formula, Operand, evaluated
from warpsmith.bundle.launch_config import ATTRIBUTE_BYTES, with_attributes
from warpsmith.bundle.llvm_types import Scalar, leaves
from warpsmith.bundle.recorder import Compiled, UnknownCall, require_plain
from warpsmith.bundle.symbolic import Interpreter, assembled
from warpsmith.errors import CandidateError

_CONFIG = struct.Struct("6I3QI")  # cudaLaunchConfig_t
_ADDRESSES = 0x7F12_3456_7890, 0x0100_0000_0000


def traced_launches(compiled: Compiled, inputs: Sequence[str | Extent | int], buffers: Collection[str]) -> list[Launch]:
    """`inputs` are the scalars that the host function's arguments are made of, in their order."""
    with compiled.module.context:
        return _Trace(compiled, buffers).run(inputs)


class _Trace:
    def __init__(self, compiled: Compiled, buffers: Collection[str]) -> None:
        self._compiled, self._buffers, self._launches = compiled, buffers, list[Launch]()
        self._host = Interpreter(compiled.module, self._call)

    def run(self, inputs: Sequence[str | Extent | int]) -> list[Launch]:
        types = self._host.parameter_types(function := self._compiled.function_name)
        if len(scalars := [leaf for kind in types for _, leaf in leaves(kind)]) != len(inputs):
            raise CandidateError("a buffer or a run-time scalar of `launch` cannot be a Constexpr")
        values = map(self._input, inputs, scalars)
        if status := self._host.run(function, [assembled(kind, values) for kind in types]):
            raise CandidateError(f"the launcher's host code failed with CUDA error {status}")
        if not self._launches:
            raise CandidateError("the launcher launches no kernel")
        return self._launches

    def _input(self, given: str | Extent | int, kind: Scalar) -> Operand:
        compute = self._host.compute
        if not isinstance(given, Extent):
            if kind.is_float and kind.bits < 32:
                raise CandidateError(f"the run-time scalar {given} must be a Float32 or a Float64")
            return compute(FLOAT, [given], 64, kind.bits) if kind.is_float else given
        value: Operand = given.scalars[0]
        factors: list[Operand] = [*given.scalars[1:], given.factor]
        for factor in (each for each in factors if each != 1):
            value = compute("mul", (value, factor), 64, 64)
        return compute("add", (value, given.offset), 64, 64) if given.offset else value

    def _call(self, function: str, arguments: list[Any]) -> int:
        if function == "_cudaLaunchKernelEx":
            self._launch(*arguments)
        elif function in ("_cudaGetDevice", "_cuKernelGetAttribute", "_cudaDeviceGetAttribute"):
            answer = self._compiled.device_attributes.get(arguments[1], 0) if "DeviceGet" in function else 0
            self._host.store(arguments[0], answer, 4)
        elif "SetAttribute" not in function and function != "printf":
            raise UnknownCall(f"the launcher calls {function.lstrip('_')}; it may only launch kernels")
        return 0

    def _launch(self, config_address: int, handle: int, table: int) -> None:
        if len(self._launches) == MAX_LAUNCHES:
            raise CandidateError(f"the launcher makes more than {MAX_LAUNCHES} launches")
        data, symbols = self._host.read(config_address, _CONFIG.size)
        *sizes, shared, stream, first, count = _CONFIG.unpack(data)
        attributes = [self._host.read(first + ATTRIBUTE_BYTES * index, 20) for index in range(count)]
        if symbols.keys() - {0, 4, 8} or any(found for _, found in attributes):
            raise CandidateError("of a launch, only the grid and the arguments may depend on run-time values")
        grid = [symbols[4 * axis][0] if 4 * axis in symbols else "" for axis in range(3)]
        if any(name in self._buffers for each in grid for name in self._needs([each])):
            raise CandidateError("a grid may depend on run-time scalars, but not on an address")
        held = [ctypes.create_string_buffer(raw) for raw, _ in attributes]
        shape = (sizes[0], sizes[1], sizes[2]), (sizes[3], sizes[4], sizes[5])
        require_plain(config := with_attributes(*shape, shared, stream, list(map(ctypes.addressof, held))))

        kernel = self._compiled.kernel_names[self._host.globals[handle].removeprefix("kernels_")]
        parameters, relocations = [], list[Relocation]()
        for index, used in enumerate(self._compiled.used_parameter_bytes(kernel)):
            data, symbols = self._host.read(int(self._host.load(table + 8 * index, 8)), len(used))
            parameters.append(bytes(byte * wanted for byte, wanted in zip(data, used, strict=True)))
            found = (Relocation(index, at, size, symbol) for at, (symbol, size) in symbols.items())
            relocations += (self._simplified(at) for at in found if any(used[at.offset : at.offset + at.size]))
        config = replace(config, carveout_percent=self._compiled.carveouts.get(kernel, config.carveout_percent))
        launch = config.launch(kernel, tuple(parameters))
        x, y, z = (least if name else n for name, least, n in zip(grid, launch.cluster, launch.grid, strict=True))
        launch = replace(launch, grid=(x, y, z), relocations=tuple(relocations), grid_symbols=tuple(grid) * any(grid))
        self._launches.append(self._with_formulas(launch))

    def _simplified(self, at: Relocation) -> Relocation:
        """Most arguments are a scalar or an address as it is, whatever the host code did to get them."""
        if not at.symbol.startswith("$"):
            return at
        formula, sources = self._formula(at.symbol), [name for name in self._needs([at.symbol]) if name[0] != "$"]
        if formula.operation == "trunc" and formula.bits == 32 and formula.operands == tuple(sources):
            return replace(at, symbol=sources[0])
        if len(sources) == 1 and sources[0] in self._buffers and at.size == 8:
            formulas, names = self._renumbered([at.symbol])
            addends = {int(evaluated(formulas, {sources[0]: each})[names[at.symbol]]) - each for each in _ADDRESSES}
            if len(addends) == 1:
                return replace(at, symbol=sources[0], addend=addends.pop())
        return at

    def _with_formulas(self, launch: Launch) -> Launch:
        formulas, names = self._renumbered([*launch.grid_symbols, *(at.symbol for at in launch.relocations)])
        return replace(launch.with_symbols_renamed(names), formulas=formulas)

    def _formula(self, symbol: str) -> Formula:
        return self._host.formulas[int(symbol[1:])]

    def _needs(self, symbols: Sequence[str]) -> set[str]:
        """With all that they are computed from."""
        found, pending = set(), list(symbols)
        while pending:
            if (symbol := pending.pop()) not in found:
                found.add(symbol)
                pending += _symbols_of(self._formula(symbol)) if symbol.startswith("$") else ()
        return found

    def _renumbered(self, symbols: Sequence[str]) -> tuple[tuple[Formula, ...], dict[str, str]]:
        """The formulas that these need, and their new names."""
        kept = sorted((name for name in self._needs(symbols) if name.startswith("$")), key=lambda name: int(name[1:]))
        names = {name: f"${index}" for index, name in enumerate(kept)}
        return tuple(self._formula(name).with_symbols_renamed(names) for name in kept), names


def _symbols_of(formula: Formula) -> Iterator[str]:
    return (each for each in formula.operands if isinstance(each, str))
