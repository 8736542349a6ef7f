"""FP32 arithmetic in one thread, in forms that take few instructions and make short dependent chains."""

import math
from typing import TypeAlias

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass._mlir.dialects import vector
from cutlass.cute import TensorSSA

from warpsmith.kernels.helpers import pack, scalars
from warpsmith.kernels.tracing import Location, at_call_site

Floats: TypeAlias = Float32 | TensorSSA
"""A scalar or a vector. A function of one returns the same kind."""


@at_call_site
def tree_sum(terms: list[Floats]) -> Floats:
    """Adds in pairs, so that n terms take log n dependent steps."""
    while len(terms) > 1:
        terms = [a + b for a, b in zip(terms[::2], terms[1::2], strict=False)] + terms[len(terms) & ~1 :]
    return terms[0]


@at_call_site
def fma(a: TensorSSA, b: Floats, c: TensorSSA, *, loc: Location = None) -> TensorSSA:
    """a b + c, in one instruction an element."""
    b = b if isinstance(b, TensorSSA) else pack([b] * a.type.shape[0])
    return TensorSSA(vector.fma(a, b, c, loc=loc), a.shape, a.dtype)


@at_call_site
def fused_dot(a: list[TensorSSA], b: list[TensorSSA]) -> Float32:
    """The dot product of two lists of FP32 vectors, as two chains of multiply-adds."""

    def pairs(vectors: list[TensorSSA]) -> list[TensorSSA]:
        flat = [x for each in vectors for x in scalars(each)]
        return [pack(flat[i : i + 2]) for i in range(0, len(flat), 2)]

    (x, y), *rest = zip(pairs(a), pairs(b), strict=True)
    total = x * y
    for x, y in rest:
        total = fma(x, y, total)
    return tree_sum(scalars(total))


@at_call_site
def fast_exp(x: Floats) -> Floats:
    """By ex2.approx. Flushing subnormal results saves the instructions that would rescale them."""
    power = x * math.log2(math.e)
    if isinstance(x, TensorSSA):
        return pack([Float32(cute.math.exp2(each, approx=True, ftz=True)) for each in scalars(power)])
    return cute.math.exp2(power, approx=True, ftz=True)


@at_call_site
def fast_rsqrt(x: Floats) -> Floats:
    """One instruction, for an `x` that is not subnormal."""
    return cute.math.rsqrt(x, approx=True, ftz=True)


@at_call_site
def ordered_bits(value: Float32) -> Int32:
    """These integers order as the floats do."""
    bits = value.bitcast(Int32)
    return bits ^ (bits >> 31 & 0x7FFFFFFF)
