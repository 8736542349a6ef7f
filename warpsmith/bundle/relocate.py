"""Turns two recordings of a launcher, on different fake arguments, into launches with relocations."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from warpsmith.bundle.format import Launch, Relocation
from warpsmith.errors import CandidateError

_SPACING = 1 << 40
_RULE = (
    "A bundle is replayed with other addresses and strides, so the launcher may only pass them on "
    "(a pointer may be moved by a constant). Compute with them inside the kernel."
)


def fake_values(buffers: Sequence[str], scalars: Sequence[str], attempt: int) -> dict[str, int]:
    """Addresses far apart, and scalars that satisfy any assumed divisibility and fit 32 bits."""
    addresses = {name: (1 + index + 1024 * attempt) * _SPACING for index, name in enumerate(buffers)}
    return addresses | {name: 0x1357_9000 + 0x1010_3000 * attempt + 0x7_1000 * i for i, name in enumerate(scalars)}


def relocated(recordings: Sequence[Sequence[Launch]], values: Sequence[Mapping[str, int]]) -> list[Launch]:
    first, second = ([replace(launch, parameters=()) for launch in launches] for launches in recordings)
    if first != second:
        raise CandidateError(f"the launches or their grids depend on an address or a run-time scalar. {_RULE}")
    return [_relocate(a, b, values) for a, b in zip(*recordings, strict=True)]


def _relocate(a: Launch, b: Launch, values: Sequence[Mapping[str, int]]) -> Launch:
    parameters, relocations = [], []
    for index, (x, y) in enumerate(zip(a.parameters, b.parameters, strict=True)):
        kept = bytearray(x)
        offset = 0
        while offset < len(x):
            found = _symbol_at(index, offset, x, y, values)
            if found:
                relocations.append(found)
                kept[offset : offset + found.size] = bytes(found.size)
            elif x[offset : offset + 4] != y[offset : offset + 4]:
                raise CandidateError(
                    f"kernel argument {index} is computed from an address or a run-time scalar. {_RULE}"
                )
            offset += found.size if found else 4
        parameters.append(bytes(kept))
    return replace(a, parameters=tuple(parameters), relocations=tuple(relocations))


def _symbol_at(index: int, offset: int, x: bytes, y: bytes, values: Sequence[Mapping[str, int]]) -> Relocation | None:
    for size in (8, 4):
        if offset % size or offset + size > len(x):
            continue
        first, second = (int.from_bytes(data[offset : offset + size], "little") for data in (x, y))
        for name, value in values[0].items():
            reach = _SPACING // 2 if value >= _SPACING else 1
            if abs(first - value) < reach and second - values[1][name] == first - value:
                return Relocation(index, offset, size, name, first - value)
    return None
