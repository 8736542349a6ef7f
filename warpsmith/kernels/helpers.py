"""Device helpers that any kernel may import. Findings and profiles show the line that calls them."""

import functools
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, vector
from cutlass._mlir_helpers.op import dsl_user_op, loc_transform


def at_call_site(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes findings and profiles name the line that calls `function`, which takes a keyword `loc`."""

    def located(*arguments: Any, loc: Any = None, ip: Any = None, **options: Any) -> Any:
        with loc_transform(lambda _: loc):
            return function(*arguments, loc=loc, **options)

    return functools.wraps(function)(dsl_user_op(located))


def _alignment(pointer: cute.Pointer, count: int) -> int:
    size = count * pointer.dtype.width // 8
    return min(16, size & -size)


# These build one vector operation each. Going through fragments and copies takes ten times as long to trace.


@at_call_site
def load(pointer: cute.Pointer, count: int, *, loc: Any = None) -> cute.TensorSSA:
    """`count` consecutive elements, in accesses of up to 16 bytes. The address must be aligned to one."""
    kind = ir.VectorType.get([count], pointer.dtype.mlir_type)
    value = llvm.load(kind, pointer.llvm_ptr, alignment=_alignment(pointer, count), loc=loc)
    return cute.TensorSSA(value, (count,), pointer.dtype)


@at_call_site
def store(pointer: cute.Pointer, values: Any, *, loc: Any = None) -> None:
    """Stores a vector, a list of scalars or one scalar, converted to the pointer's type. Aligned as `load`."""
    if not isinstance(values, cute.TensorSSA):
        values = pack(values if isinstance(values, list) else [values])
    alignment = _alignment(pointer, values.type.shape[0])
    llvm.store(values.to(pointer.dtype), pointer.llvm_ptr, alignment=alignment, loc=loc)


@at_call_site
def pack(scalars: list[Any], *, loc: Any = None) -> cute.TensorSSA:
    """A vector of these scalars."""
    dtype = type(scalars[0])
    kind = ir.VectorType.get([len(scalars)], dtype.mlir_type)
    value = vector.from_elements(kind, [scalar.ir_value() for scalar in scalars], loc=loc)
    return cute.TensorSSA(value, (len(scalars),), dtype)


@at_call_site
def scalars(values: cute.TensorSSA, *, loc: Any = None) -> list[Any]:
    """A vector's elements. Unlike `values[i]`, they can be taken in one branch and again in another."""
    return [values.dtype(vector.extract(values, [], [i], loc=loc)) for i in range(values.type.shape[0])]


@at_call_site
def dot(a: cute.TensorSSA, b: cute.TensorSSA, *, loc: Any = None) -> cutlass.Float32:
    """The FP32 dot product of two vectors in one thread."""
    return (a.to(cutlass.Float32) * b.to(cutlass.Float32)).reduce(cute.ReductionOp.ADD, -0.0, 0)


@at_call_site
def greatest(values: cute.TensorSSA, *, loc: Any = None) -> cutlass.Float32:
    """The largest element of an FP32 vector in one thread."""
    return cutlass.Float32(values.reduce(cute.ReductionOp.MAX, -cutlass.Float32.inf, 0))


@at_call_site
def lane_sum(value: cutlass.Float32, lanes: int = 32, *, loc: Any = None) -> cutlass.Float32:
    """The sum over each aligned group of `lanes` lanes, in all of them. The whole warp must call it."""
    return cute.arch.warp_reduction_sum(value, threads_in_group=lanes)


@at_call_site
def transposed_sum(values: list[cutlass.Float32], lanes: int = 32, *, loc: Any = None) -> cutlass.Float32:
    """Lane j gets the sum of values[j % len(values)] over its group of `lanes`. Both are powers of two.

    Each step halves the values that a lane holds, so 32 sums take 31 shuffles and not 160.
    """
    count, lane = len(values), cute.arch.lane_idx()
    while len(values) > 1:
        half = len(values) // 2
        upper = (lane & half) != 0
        kept = [cutlass.Float32(cutlass.select_(upper, values[half + j], values[j])) for j in range(half)]
        sent = [cutlass.Float32(cutlass.select_(upper, values[j], values[half + j])) for j in range(half)]
        values = [mine + cute.arch.shuffle_sync_bfly(theirs, half) for mine, theirs in zip(kept, sent, strict=True)]
    [total] = values
    while count < lanes:
        total += cute.arch.shuffle_sync_bfly(total, count)
        count *= 2
    return total


@at_call_site
def store_to_peer(pointer: cute.Pointer, rank: Any, value: cutlass.Float32, *, loc: Any = None) -> None:
    """Stores into the shared memory of block `rank` of this cluster, where `pointer` points in our own."""
    address = cutlass.Int32(cute.arch.map_dsmem_ptr(pointer, rank).toint())
    cute.arch.inline_ptx("st.shared::cluster.f32 [{$r0}], {$r1};", read_only_args=[address, value])
