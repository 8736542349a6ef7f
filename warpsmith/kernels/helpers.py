"""Device helpers that any kernel may import. Findings and profiles show the line that calls them."""

import functools
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass._mlir_helpers.op import dsl_user_op, loc_transform


def _at_call_site(function: Callable[..., Any]) -> Callable[..., Any]:
    def located(*arguments: Any, loc: Any = None, ip: Any = None, **options: Any) -> Any:
        with loc_transform(lambda _: loc):
            return function(*arguments, **options)

    return functools.wraps(function)(dsl_user_op(located))


def _vector(pointer: cute.Pointer, count: int) -> cute.Tensor:
    size = count * pointer.dtype.width // 8
    aligned = cute.make_ptr(pointer.dtype, pointer.toint(), pointer.memspace, assumed_align=min(16, size & -size))
    return cute.make_tensor(aligned, cute.make_layout(count))


@_at_call_site
def load(pointer: cute.Pointer, count: int) -> cute.TensorSSA:
    """`count` consecutive elements, in accesses of up to 16 bytes. The address must be aligned to one."""
    fragment = cute.make_rmem_tensor(count, pointer.dtype)
    cute.autovec_copy(_vector(pointer, count), fragment)
    return fragment.load()


@_at_call_site
def store(pointer: cute.Pointer, values: Any) -> None:
    """Stores a vector, a list of scalars or one scalar, converted to the pointer's type. Aligned as `load`."""
    if not isinstance(values, cute.TensorSSA):
        values = pack(values if isinstance(values, list) else [values])
    fragment = cute.make_rmem_tensor(cute.size(values.shape), pointer.dtype)
    fragment.store(values.to(pointer.dtype))
    cute.autovec_copy(fragment, _vector(pointer, cute.size(values.shape)))


@_at_call_site
def pack(scalars: list[Any]) -> cute.TensorSSA:
    """A vector of these scalars."""
    fragment = cute.make_rmem_tensor(len(scalars), type(scalars[0]))
    for index, scalar in enumerate(scalars):
        fragment[index] = scalar
    return fragment.load()


@_at_call_site
def dot(a: cute.TensorSSA, b: cute.TensorSSA) -> cutlass.Float32:
    """The FP32 dot product of two vectors in one thread."""
    total = cutlass.Float32(a[0]) * cutlass.Float32(b[0])
    for index in range(1, cute.size(a.shape)):
        total = cute.math.fma(cutlass.Float32(a[index]), cutlass.Float32(b[index]), total)
    return total


@_at_call_site
def lane_sum(value: cutlass.Float32, lanes: int = 32) -> cutlass.Float32:
    """The sum over each aligned group of `lanes` lanes, in all of them. The whole warp must call it."""
    return cute.arch.warp_reduction_sum(value, threads_in_group=lanes)


@_at_call_site
def store_to_peer(pointer: cute.Pointer, rank: Any, value: cutlass.Float32) -> None:
    """Stores into the shared memory of block `rank` of this cluster, where `pointer` points in our own."""
    cute.make_tensor(cute.arch.map_dsmem_ptr(pointer, rank), cute.make_layout(1))[0] = value
