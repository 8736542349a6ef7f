"""A warp's BF16 products on the tensor cores, by `ldmatrix` and `mma.sync`.

Fragments are plain lists of registers. `cute.gemm` takes tensors that a tiled MMA has partitioned, and the kernels here
choose their own order of K, so that a lane can load 16 bytes at a time.
"""

from typing import TypeAlias

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.helpers import load, pack, scalars
from warpsmith.kernels.ptx import asm, registers
from warpsmith.kernels.tracing import at_call_site

Fragment: TypeAlias = list[Int32]
"""A lane's part of an operand, with two BF16 values in each register."""
Accumulator: TypeAlias = list[Float32]
"""A lane's four sums. Lane 4g + c has rows g and g + 8, at columns 2c and 2c + 1."""


@at_call_site
def ldmatrix(row: Pointer, count: int = 4, transposed: bool = False) -> Fragment:
    """`count` matrices of 8 x 8 from shared memory. Lane 8i + r gives row r of matrix i."""
    form = f"x{count}{'.trans' * transposed}"
    return asm(f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {registers(0, count)}, [${count}];", [Int32] * count, row)


@at_call_site
def mma(total: Accumulator, a: Fragment, b: Fragment) -> Accumulator:
    """total + a b, as m16n8k16. `a` has four registers and `b` two."""
    operands = f"{registers(0, 4)}, {registers(4, 4)}, {registers(8, 2)}, {registers(10, 4)}"
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {operands};"
    return asm(code, [Float32] * 4, *a, *b, *total, pure=True)


@at_call_site
def sum_vectors(vectors: list[TensorSSA]) -> TensorSSA:
    """The FP32 sum of an even number of vectors, each with 8 BF16 values in a lane, in one instruction a vector.

    Each product adds two of them, against two identity matrices. A NaN or an infinity spreads to other lanes.
    """
    lane, words = cute.arch.lane_idx(), [scalars(each.bitcast(Int32)) for each in vectors]
    one = Int32(cutlass.select_(lane >> 3 == lane & 3, Int32(0x3F80) << (lane & 4) * 4, 0))
    chains = [[Float32(0)] * 4 for _ in range(4)]
    for step, (a, b) in enumerate(zip(words[::2], words[1::2], strict=True)):
        for half in range(2):
            own, chain = slice(2 * half, 2 * half + 2), 2 * (step % 2) + half
            chains[chain] = mma(chains[chain], a[own] + b[own], [one, one])
    return pack(chains[0] + chains[1]) + pack(chains[2] + chains[3])


@at_call_site
def row_fragments(row: Pointer, width: int) -> list[Fragment]:
    """Eight rows by ordinary loads, in any memory. Lane 4g + c gives row g, and takes 16 bytes in each 64."""
    start = row + cute.arch.lane_idx() % 4 * 8
    return [scalars(load(start + k, 8).bitcast(Int32)) for k in range(0, width, 32)]


@at_call_site
def fragment_product(upper: list[Fragment], lower: list[Fragment], weight: list[Fragment]) -> Accumulator:
    """Two groups of 8 rows by 8 rows of a weight, each from `row_fragments`.

    K is in another order than the MMA's own, but in the same one on both sides. Four chains hide the MMA's latency.
    """
    chains = [[Float32(0)] * 4 for _ in range(4)]
    for step, (top, bottom, b) in enumerate(zip(upper, lower, weight, strict=True)):
        for k in (0, 2):
            a = [top[k], bottom[k], top[k + 1], bottom[k + 1]]
            chains[k + step % 2] = mma(chains[k + step % 2], a, b[k : k + 2])
    return [(a + b) + (c + d) for a, b, c, d in zip(*chains, strict=True)]
