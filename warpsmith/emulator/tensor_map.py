"""Writes a tiled tensor map as the DSL's launcher does. core/tensor_map.h reads it."""

import struct
from collections.abc import Sequence

from warpsmith.errors import unknown

# By name: the code in the map, and the bits of an element in global memory.
TYPES = {
    "uint8": (0, 8),
    "uint16": (1, 16),
    "uint32": (2, 32),
    "int32": (3, 32),
    "uint64": (4, 64),
    "int64": (5, 64),
    "float16": (6, 16),
    "float32": (7, 32),
    "float64": (9, 64),
    "bfloat16": (10, 16),
    "tfloat32": (7, 32),
    "16u4_align8b": (11, 4),
    "16u4_align16b": (12, 4),
    "16u6_align16b": (13, 6),
}
DRIVER_TYPES = [*list(TYPES)[:10], "float32_ftz", "tfloat32", "tfloat32_ftz", *list(TYPES)[11:]]
"""By the numbers of CUtensorMapDataType."""
SWIZZLES = (0, 32, 64, 128)
"""In bytes, by the numbers of CUtensorMapSwizzle."""


def encode(
    address: int,
    dtype: str,
    dims: Sequence[int],
    strides: Sequence[int],
    box: Sequence[int],
    swizzle: int = 0,
    fill_nan: bool = False,
) -> bytes:
    """The arguments are cuTensorMapEncodeTiled's: innermost first, and strides in bytes from the second dimension."""
    if dtype not in TYPES:
        raise ValueError(unknown("element type", dtype, TYPES))
    code, bits = TYPES[dtype]
    row_bits = (box[0] if box else 0) * (8 if "align16b" in dtype else bits)
    ranks_agree = 0 < len(dims) == len(box) == len(strides) + 1 <= 5
    rules = {
        "there must be 1 to 5 dims, as many box sizes, and one stride fewer": ranks_agree,
        "the address and each stride must be multiples of 16 bytes": all(n % 16 == 0 for n in (address, *strides)),
        "each stride must be below 2**40, and each dim from 1 to 2**32": all(0 <= n < 1 << 40 for n in strides)
        and all(0 < n <= 1 << 32 for n in dims),
        "each box size must be from 1 to 256": all(0 < n <= 256 for n in box),
        "the box's innermost size must be a multiple of 16 bytes": row_bits % 128 == 0,
        f"swizzle must be one of {SWIZZLES}": swizzle in SWIZZLES,
        "the box's innermost size must not exceed the swizzle": not swizzle or row_bits <= 8 * swizzle,
        "only a floating-point type can be filled with NaN": not fill_nan or "float" in dtype,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise ValueError(f"bad tensor map: {broken[0]}")
    control = (
        2
        | len(dims) - 1 << 4
        | code << 7
        | SWIZZLES.index(swizzle) << 13
        | fill_nan << 15
        | (dtype == "tfloat32") << 16
    )
    pitches = [stride >> 4 for stride in strides] + [0] * (5 - len(dims))
    high = sum(pitch >> 32 << 4 * index for index, pitch in enumerate(pitches))
    extents, tile = ([n - 1 for n in sizes] + [0] * (5 - len(dims)) for sizes in (dims, box))
    return struct.pack("<QI4II5I3x5B68x", address, control, *(p & 0xFFFFFFFF for p in pitches), high, *extents, *tile)
