"""The index of the largest of many FP32 keys, across lanes, blocks and ranks.

A bid packs a key and its index into an Int64 whose order is that of the keys, and then prefers the lower index. So
any order of comparisons finds the same winner. Neither half of a bid is ever a mailbox's sentinel.
"""

from collections.abc import Sequence

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64

from warpsmith.kernels.arithmetic import ordered_bits
from warpsmith.kernels.tracing import at_call_site
from warpsmith.kernels.warps import warp_maximum

_TOP = 0x7FFFFFFF


def _joined(high: Int32, low: Int32) -> Int64:
    return Int64(high) << 32 | Int64(low)


@at_call_site
def make_bid(key: Float32, index: Int32) -> Int64:
    """NaN counts as minus infinity, and -0 as 0."""
    return _joined(ordered_bits(Float32(cute.arch.fmax(key + 0.0, -Float32.inf))), _TOP - index)


@at_call_site
def index_of(bid: Int64) -> Int32:
    """The index that it was made with."""
    return _TOP - Int32(bid)


@at_call_site
def best_of(bids: Sequence[Int64]) -> Int64:
    """In one thread."""
    while len(bids) > 1:
        bids = [*(cutlass.max(a, b) for a, b in zip(bids[::2], bids[1::2], strict=False)), *bids[len(bids) & ~1 :]]
    return bids[0]


@at_call_site
def warp_best(bid: Int64) -> Int64:
    """Over the lanes, in all of them. The whole warp must call it."""
    high = warp_maximum(Int32(bid >> 32))
    return _joined(high, warp_maximum(Int32(cutlass.select_(Int32(bid >> 32) == high, Int32(bid), Int32(0)))))
