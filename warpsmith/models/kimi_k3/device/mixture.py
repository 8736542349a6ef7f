"""The arithmetic of an attention residual (AttnRes): a softmax over a row's sources, their mixture, and its RMSNorm.

A group of threads holds the row. The mixture's square follows from the sources' dot products with each other, their
Gram matrix, so the norm needs no exchange of its own unless the sources cancel.
"""

import functools
from typing import NamedTuple, TypeAlias

import cutlass.cute as cute
from cutlass import Float32
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.arithmetic import fast_exp, fast_rsqrt, fma, fused_dot, tree_sum
from warpsmith.kernels.reduction import Group, ReductionBuffer, barrier_sum, cluster_sums
from warpsmith.kernels.tracing import at_call_site
from warpsmith.models.kimi_k3.shapes import EPS

CANCELLATION = 64  # a square this far below its positive terms has lost too many bits
Row: TypeAlias = list[TensorSSA]
"""One thread's vectors of a row."""
Pair: TypeAlias = tuple[int, int]


class Softmax(NamedTuple):
    weights: list[Float32]  # the numerators
    gram: dict[Pair, Float32]
    highest: Float32  # of the logits


def source_pairs(count: int, crossed: bool) -> list[Pair]:
    """Each source with itself, and if `crossed` with every other."""
    return [(i, j) for i in range(count) for j in range(i, count) if crossed or i == j]


@at_call_site
def logit(dot: Float32, square: Float32, hidden: int) -> Float32:
    """From a source's dot products with the query and with itself."""
    return dot * fast_rsqrt(square * (1 / hidden) + EPS)


@at_call_site
def weigh(
    rSources: list[Row], rQuery: Row, pairs: list[Pair], buffer: ReductionBuffer, group: Group, hidden: int
) -> Softmax:
    """In one exchange, of a sum for each source and for each pair."""
    parts = [fused_dot(source, rQuery) for source in rSources]
    totals = cluster_sums(parts + [fused_dot(rSources[i], rSources[j]) for i, j in pairs], buffer, group)
    gram = dict(zip(pairs, totals[len(rSources) :], strict=True))
    logits = [logit(totals[j], gram[j, j], hidden) for j in range(len(rSources))]
    highest = functools.reduce(cute.arch.fmax, logits)
    return Softmax([fast_exp(x - highest) for x in logits], gram, highest)


@at_call_site
def mix(rSources: list[Row], weights: list[Float32]) -> Row:
    """The weighted sum."""
    rMix = [x * weights[0] for x in rSources[0]]
    for source, weight in zip(rSources[1:], weights[1:], strict=True):
        rMix = [fma(x, weight, total) for x, total in zip(source, rMix, strict=True)]
    return rMix


@at_call_site
def mix_square(
    rMix: Row, weights: list[Float32], gram: dict[Pair, Float32], sSquares: Pointer, group: Group
) -> Float32:
    """The mixture's sum of squares, from a crossed Gram matrix. `sSquares` has room for a float for each warp."""
    terms = {(i, j): weights[i] * weights[j] * (total if i == j else 2 * total) for (i, j), total in gram.items()}
    positive = tree_sum([term for (i, j), term in terms.items() if i == j])
    square = tree_sum([term for (i, j), term in terms.items() if i != j] + [positive])
    return _sound_square(square, positive, rMix, sSquares, group)


@cute.jit
def _sound_square(square: Float32, positive: Float32, rMix: Row, sSquares: Pointer, group: Group) -> Float32:
    """The row's threads all have the same bits, so they take the same branch."""
    if square * CANCELLATION < positive:
        square = barrier_sum(fused_dot(rMix, rMix), sSquares, group)
    return square


@at_call_site
def norm_scale(square: Float32, denominator: Float32, hidden: int) -> Float32:
    """Takes a mixture with this square, which is still to be divided by `denominator`, to unit RMS."""
    return fast_rsqrt(square * (1 / hidden) + EPS * denominator * denominator)
