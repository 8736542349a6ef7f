"""Device helpers that any kernel may import. Findings and profiles show the line that calls them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm, vector
from cutlass._mlir_helpers.op import dsl_user_op, loc_transform

__all__ = [
    "at_call_site", "dot", "greatest", "lane_sum", "load", "pack", "scalars", "store", "store_to_peer",
    "transposed_sum",
]  # fmt: skip


def at_call_site(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes findings and profiles name the line that calls `function`, which takes a keyword `loc`."""

    def located(*arguments: Any, loc: Any = None, ip: Any = None, **options: Any) -> Any:
        with loc_transform(lambda _: loc):
            return function(*arguments, loc=loc, **options)

    return functools.wraps(function)(dsl_user_op(located))


def power_of_two(count: int) -> int:
    """The least that is not below `count`."""
    return 1 << (count - 1).bit_length()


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
def tree_sum(terms: list[Any], *, loc: Any = None) -> Any:
    """Adds in pairs, so that n terms take log n dependent steps."""
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=False)] + terms[len(terms) & ~1 :]
    return terms[0]


@at_call_site
def fma(a: cute.TensorSSA, b: Any, c: cute.TensorSSA, *, loc: Any = None) -> cute.TensorSSA:
    """a b + c of FP32 vectors, in one instruction an element. `b` may be a scalar."""
    b = b if isinstance(b, cute.TensorSSA) else pack([b] * a.type.shape[0])
    return cute.TensorSSA(vector.fma(a, b, c, loc=loc), a.shape, a.dtype)


@at_call_site
def fused_dot(a: list[cute.TensorSSA], b: list[cute.TensorSSA], *, loc: Any = None) -> cutlass.Float32:
    """The dot product of two lists of FP32 vectors in one thread, as two chains of multiply-adds."""

    def pairs(vectors: list[cute.TensorSSA]) -> list[cute.TensorSSA]:
        flat = [x for each in vectors for x in scalars(each)]
        return [pack(flat[i : i + 2]) for i in range(0, len(flat), 2)]

    (x, y), *rest = zip(pairs(a), pairs(b), strict=True)
    total = x * y
    for x, y in rest:
        total = fma(x, y, total)
    return tree_sum(scalars(total))


@at_call_site
def fast_exp(x: Any, *, loc: Any = None) -> Any:
    """Flushing subnormal results saves the instructions that would rescale them."""
    power = x * math.log2(math.e)
    if isinstance(x, cute.TensorSSA):
        return pack([cutlass.Float32(cute.math.exp2(each, approx=True, ftz=True)) for each in scalars(power)])
    return cute.math.exp2(power, approx=True, ftz=True)


@at_call_site
def fast_rsqrt(x: Any, *, loc: Any = None) -> Any:
    """One instruction, for an `x` that is not subnormal."""
    return cute.math.rsqrt(x, approx=True, ftz=True)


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
    """Lane j gets the sum of values[j] over its group of `lanes`, and so does every lane a multiple of n further on.

    n is the number of values, rounded up to a power of two. Each step halves the values that a lane holds, so 32 sums
    take 31 shuffles and not 160.
    """
    count, lane = power_of_two(len(values)), cute.arch.lane_idx()
    while len(values) > 1:
        half = power_of_two(len(values)) // 2
        upper, pairs = (lane & half) != 0, list(zip(values, values[half:], strict=False))
        kept = [cutlass.Float32(cutlass.select_(upper, high, low)) for low, high in pairs] + values[len(pairs) : half]
        sent = [cutlass.Float32(cutlass.select_(upper, low, high)) for low, high in pairs] + values[len(pairs) : half]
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


@at_call_site
def make_inbox(barrier: cute.Pointer, size: Any, *, loc: Any = None) -> None:
    """One thread readies an mbarrier for `size` bytes of `post`s. A cluster barrier, relaxed or not, must follow."""
    cute.arch.mbarrier_init(barrier, 1)
    # As PTX, since the DSL cannot see the posts, and would warn that nothing completes these bytes.
    _run("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", "r,r", [barrier.toint(), cutlass.Int32(size)], loc)
    cute.arch.mbarrier_init_fence()


@at_call_site
def post(pointer: cute.Pointer, barrier: cute.Pointer, rank: Any, values: list[Any], *, loc: Any = None) -> None:
    """As `store_to_peer` for 1, 2 or 4 floats, counted by that block's inbox.

    It takes one trip, where a cluster barrier takes two and also waits for every global store under way.
    """
    addresses = [cutlass.Int32(cute.arch.map_dsmem_ptr(each, rank).toint()) for each in (pointer, barrier)]
    words = ", ".join(f"${2 + i}" for i in range(len(values)))
    form, words = (f"v{len(values)}.f32", f"{{{words}}}") if len(values) > 1 else ("f32", words)
    code = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{form} [$0], {words}, [$1];"
    _run(code, "r,r" + ",f" * len(values), [*addresses, *values], loc)


@at_call_site
def await_inbox(barrier: cute.Pointer, *, loc: Any = None) -> None:
    """Returns once all its bytes have come. An inbox serves once."""
    attempt = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [$0], 0;"
    _run(f"{{ .reg .pred done; AGAIN: {attempt} @!done bra AGAIN; }}", "r", [barrier.toint()], loc)


def _run(code: str, constraints: str, operands: list[Any], loc: Any) -> None:
    values = [each.ir_value() for each in operands]
    llvm.inline_asm(None, values, code, constraints + ",~{memory}", has_side_effects=True, loc=loc)
