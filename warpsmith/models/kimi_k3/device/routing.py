"""A row's choice of 16 experts from its 896 logits, by the first seven warps of a block."""

from functools import reduce

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels.arithmetic import ordered_bits
from warpsmith.kernels.helpers import lane_sum, load, pack, scalars, store
from warpsmith.kernels.mailbox import receive
from warpsmith.kernels.warps import warp_maximum
from warpsmith.models.kimi_k3.shapes import EXPERTS, TOP

THREADS = EXPERTS // 4  # with 16 bytes of logits each
WARPS = THREADS // 32
SHARED_WORDS = 3 * EXPERTS + TOP + THREADS + 1


def sync_choosers() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=THREADS)


@cute.jit
def choose(logits: Pointer, bias: Pointer, smem: Pointer) -> tuple[Int32, Float32]:
    """Receives the row's logits from a mailbox. Lane j gets the expert of rank j % 16, and its score.

    A bound that 16 keys reach leaves about 26 rivals. They are ranked by counting; a tie goes to the lower id.
    """
    thread = cute.arch.thread_idx()[0]
    sRivals = cute.recast_ptr(smem, dtype=Int64)  # of each: its key, then its id inverted
    sScores, sChosen = smem + 2 * EXPERTS, cute.recast_ptr(smem + 3 * EXPERTS, dtype=Int32)
    sMaxima = sChosen + TOP
    sCount = sMaxima + THREADS
    store(sRivals + 4 * thread, [Int64(-1 << 63)] * 4)
    if thread == 0:
        store(sCount, Int32(0))
    rBias = load(bias + 4 * thread, 4)
    [rLogits] = receive(logits + 4 * thread, dtype=Float32)
    # Approximations would put the shares out of bounds.
    rScores = pack([1.0 / each for each in scalars(1.0 + cute.math.exp(-rLogits))])
    rKeys = rScores + rBias
    keys = [ordered_bits(key) for key in scalars(rKeys)]
    store(sMaxima + thread, reduce(cutlass.max, keys))
    store(sScores + 4 * thread, rScores)
    sync_choosers()
    enter_rivals(keys, lower_bound(sMaxima), sRivals, sCount)
    sync_choosers()
    rank_rivals(sRivals, load(sCount, 1)[0], sChosen)
    sync_choosers()
    expert = load(sChosen + thread % TOP, 1)[0]
    return expert, load(sScores + expert, 1)[0]


def share_of(score: Float32) -> Float32:
    return score / lane_sum(score, TOP)


def lower_bound(sMaxima: Pointer) -> Int32:
    """Each lane has the maximum of 28 keys. Eight lanes in each half of the warp reach the result."""
    own = reduce(cutlass.max, [load(sMaxima + cute.arch.lane_idx() + 32 * i, 1)[0] for i in range(WARPS)])
    above = sum(Int32(cute.arch.shuffle_sync_bfly(own, distance) > own) for distance in range(1, 16))
    return ~warp_maximum(Int32(cutlass.select_(above < TOP // 2, ~own, Int32(-1 << 31))))


@cute.jit
def enter_rivals(keys: list[Int32], least: Int32, sRivals: Pointer, sCount: Pointer) -> None:
    entries = sum(Int32(key >= least) for key in keys)
    if entries > 0:
        slot = cute.arch.atomic_add(sCount, entries, sem="relaxed", scope="cta")
        for i in range_constexpr(4):
            if keys[i] >= least:
                store(cute.recast_ptr(sRivals + slot, dtype=Int32), [~(4 * cute.arch.thread_idx()[0] + i), keys[i]])
            slot += Int32(keys[i] >= least)


@cute.jit
def rank_rivals(sRivals: Pointer, count: Int32, sChosen: Pointer) -> None:
    """Four lanes share the comparisons of one rival. The slots beyond `count` lose to all."""
    thread = cute.arch.thread_idx()[0]
    for first in cutlass.range(0, count, THREADS // 4, unroll=1):
        own, place = load(sRivals + first + thread // 4, 1)[0], Int32(0)
        for others in cutlass.range(0, count, 32, unroll=1):
            place += sum(Int32(other > own) for other in scalars(load(sRivals + others + thread % 4 * 8, 8)))
        place = cute.arch.warp_reduction_sum(place, threads_in_group=4)
        if (place < TOP) & (thread % 4 == 0):
            store(sChosen + place, ~Int32(own))
