"""Vectors in registers, and sums over a warp. These names are stable. Findings and profiles show the calling line."""

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Numeric
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, vector
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.ptx import asm
from warpsmith.kernels.tracing import Index, Location, at_call_site

__all__ = [
    "at_call_site",
    "dot",
    "greatest",
    "lane_sum",
    "load",
    "pack",
    "scalars",
    "store",
    "store_to_peer",
    "transposed_sum",
]


def _power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << (count - 1).bit_length()


def _alignment(pointer: Pointer, count: int) -> int:
    size = count * pointer.dtype.width // 8
    return min(16, size & -size)


# These build one vector operation each. Going through fragments and copies takes ten times as long to trace.


@at_call_site
def load(pointer: Pointer, count: int, *, loc: Location = None) -> TensorSSA:
    """`count` consecutive elements, in accesses of up to 16 bytes. The address must be aligned to one."""
    kind = ir.VectorType.get([count], pointer.dtype.mlir_type)
    value = llvm.load(kind, pointer.llvm_ptr, alignment=_alignment(pointer, count), loc=loc)
    return TensorSSA(value, (count,), pointer.dtype)


@at_call_site
def store(pointer: Pointer, values: TensorSSA | list[Numeric] | Numeric, *, loc: Location = None) -> None:
    """Stores a vector, a list of scalars or one scalar, converted to the pointer's type. Aligned as `load`."""
    packed = values if isinstance(values, TensorSSA) else pack(values if isinstance(values, list) else [values])
    alignment = _alignment(pointer, packed.type.shape[0])
    llvm.store(packed.to(pointer.dtype), pointer.llvm_ptr, alignment=alignment, loc=loc)


@at_call_site
def pack(scalars: list[Numeric], *, loc: Location = None) -> TensorSSA:
    """A vector of these scalars."""
    dtype = type(scalars[0])
    kind = ir.VectorType.get([len(scalars)], dtype.mlir_type)
    value = vector.from_elements(kind, [scalar.ir_value() for scalar in scalars], loc=loc)
    return TensorSSA(value, (len(scalars),), dtype)


@at_call_site
def scalars(values: TensorSSA, *, loc: Location = None) -> list[Numeric]:
    """A vector's elements. Unlike `values[i]`, they can be taken in one branch and again in another."""
    return [values.dtype(vector.extract(values, [], [i], loc=loc)) for i in range(values.type.shape[0])]


@at_call_site
def dot(a: TensorSSA, b: TensorSSA) -> Float32:
    """The FP32 dot product of two vectors in one thread."""
    return (a.to(Float32) * b.to(Float32)).reduce(cute.ReductionOp.ADD, -0.0, 0)


@at_call_site
def greatest(values: TensorSSA) -> Float32:
    """The largest element of an FP32 vector in one thread."""
    return Float32(values.reduce(cute.ReductionOp.MAX, -Float32.inf, 0))


@at_call_site
def lane_sum(value: Float32, lanes: int = 32) -> Float32:
    """The sum over each aligned group of `lanes` lanes, in all of them. The whole warp must call it."""
    return cute.arch.warp_reduction_sum(value, threads_in_group=lanes)


@at_call_site
def transposed_sum(values: list[Float32], lanes: int = 32) -> Float32:
    """Lane j gets the sum of values[j] over its group of `lanes`, and so does every lane a multiple of n further on.

    n is the number of values, rounded up to a power of two. Each step halves the values that a lane holds, so 32 sums
    take 31 shuffles and not 160.
    """
    count, lane = _power_of_two(len(values)), cute.arch.lane_idx()
    while len(values) > 1:
        half = _power_of_two(len(values)) // 2
        upper, pairs = (lane & half) != 0, list(zip(values, values[half:], strict=False))
        kept = [Float32(cutlass.select_(upper, high, low)) for low, high in pairs] + values[len(pairs) : half]
        sent = [Float32(cutlass.select_(upper, low, high)) for low, high in pairs] + values[len(pairs) : half]
        values = [mine + cute.arch.shuffle_sync_bfly(theirs, half) for mine, theirs in zip(kept, sent, strict=True)]
    [total] = values
    while count < lanes:
        total += cute.arch.shuffle_sync_bfly(total, count)
        count *= 2
    return total


@at_call_site
def store_to_peer(pointer: Pointer, rank: Index, value: Float32) -> None:
    """Stores into the shared memory of block `rank` of this cluster, where `pointer` points in our own."""
    address = Int32(cute.arch.map_dsmem_ptr(pointer, rank).toint())
    asm("st.shared::cluster.f32 [$0], $1;", [], address, cutlass.as_numeric(value))
