"""The arithmetic of an attention residual (AttnRes): a softmax over a row's sources, their mixture, and its RMSNorm.

A group of threads holds the row. The saved blocks are mixed early, which leaves a softmax of two sources: that mixture
and the prefix. The result's square follows from their dot products, so the norm needs no exchange of its own unless
they cancel.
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


class Mixture(NamedTuple):
    """Of some sources. It is still to be divided by the softmax's denominator."""

    rMix: Row
    square: Float32  # this thread's part of that of rMix
    highest: Float32  # of the logits
    denominator: Float32


@at_call_site
def logit(dot: Float32, square: Float32, hidden: int) -> Float32:
    """From a source's dot products with the query and with itself."""
    return dot * fast_rsqrt(square * (1 / hidden) + EPS)


@at_call_site
def mix_sources(rSources: list[Row], rQuery: Row, buffer: ReductionBuffer, group: Group, hidden: int) -> Mixture:
    """In one exchange, of two sums for each source."""
    totals = cluster_sums([fused_dot(each, other) for each in rSources for other in (rQuery, each)], buffer, group)
    logits = [logit(dot, square, hidden) for dot, square in zip(totals[::2], totals[1::2], strict=True)]
    highest = functools.reduce(cute.arch.fmax, logits)
    weights = [fast_exp(x - highest) for x in logits]
    rMix = _weighted_sum(rSources, weights)
    return Mixture(rMix, fused_dot(rMix, rMix), highest, tree_sum(weights))


@at_call_site
def add_source(
    saved: Mixture, rNew: Row, rQuery: Row, buffer: ReductionBuffer, sSquares: Pointer, group: Group, hidden: int
) -> tuple[Row, Float32, Float32]:
    """The whole mixture, its square and its denominator, in one exchange of 4 sums. `sSquares` has a float a warp."""
    parts = [*(fused_dot(rNew, each) for each in (rQuery, rNew, saved.rMix)), saved.square]
    dot, square, crossed, saved_square = cluster_sums(parts, buffer, group)
    logits = saved.highest, logit(dot, square, hidden)
    old, new = (fast_exp(x - cute.arch.fmax(*logits)) for x in logits)
    rMix, positive = _weighted_sum([saved.rMix, rNew], [old, new]), old * old * saved_square + new * new * square
    total = _sound_square(old * new * (2 * crossed) + positive, positive, rMix, sSquares, group)
    return rMix, total, old * saved.denominator + new


def _weighted_sum(rSources: list[Row], weights: list[Float32]) -> Row:
    rMix = [x * weights[0] for x in rSources[0]]
    for source, weight in zip(rSources[1:], weights[1:], strict=True):
        rMix = [fma(x, weight, total) for x, total in zip(source, rMix, strict=True)]
    return rMix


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
