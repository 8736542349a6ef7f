"""The workers of `mla_attention`: they stage the queries, turn scores into weights, and write the block's records.

Each unit of 8 query rows has four warps, in which a thread has one key of a tile, and at the end four latents.

A weight is 2^(score - base). A row's base moves only when a tile's greatest weight would leave the range in which two
E4M3 terms are exact, so the sums in tensor memory are seldom rescaled. A far smaller weight of the same tile is off by
up to 2^-14, which the latents of the greatest hide. If those are all zero, that key is `blank`: it adds to the total
weight, but has next to no say in the base.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Uint16, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels import tcgen05, tcgen05_fp8
from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.helpers import load, pack, scalars, store, transposed_sum
from warpsmith.kernels.ptx import asm
from warpsmith.kernels.tcgen05_fp8 import joined, term_values, two_terms
from warpsmith.kernels.warps import warp_index, warp_maximum
from warpsmith.models.kimi_k3.device import mla_splits
from warpsmith.models.kimi_k3.device.mla_attention import (
    CHUNK,
    CHUNKS,
    COLUMNS,
    FIRST_WORKER,
    TAIL,
    TILE,
    Shared,
    missing_rows,
    wait_for_sums,
)
from warpsmith.models.kimi_k3.device.mla_splits import NO_SCORE, UNIT, Plan, Queries, Share, fast_exp2
from warpsmith.models.kimi_k3.shapes import ENTRY, KV_RANK, NOPE, PAGE, QUERY

LOWEST, USUAL, HIGHEST = -5.0, 2.5, 8.75  # log2 of a tile's greatest weight
FARTHEST = 24.0  # a base follows the tiles this far below the greatest score so far, which FP32 sums can bear
HANDICAP = 128.0  # of a blank key's score: all that FP32 has below 1
WEIGHT_SHIFT = 64.0  # log2 of the unit of the total weight, which must have room for a blank key's


class Query(NamedTuple):
    """A lane's part of a row."""

    pairs: list[Int32]
    scale: Float32


class Softmax(NamedTuple):
    """Lane l has the base and the greatest score of row l % 8."""

    base: Float32
    highest: Float32
    weights: list[Float32]  # of the thread's own keys, for each row


def query_parts(g: Queries, row: Int32, share: Share, plan: Plan) -> Queries:
    """A lane's 16 latent values and 2 of the others. A row beyond the request's last repeats it."""
    lane = cute.arch.lane_idx()
    query = cute.arch.block_idx()[1] * plan.queries + cutlass.min(share.first_query + row, plan.queries - 1)
    gScale = g.scales + mla_splits.quotient(query, plan.heads)
    return Queries(g.absorbed + (query * KV_RANK + 16 * lane), g.q + (query * QUERY + NOPE + 2 * lane), gScale)


def load_query(g: Queries) -> Query:
    parts = load(g.absorbed, 16), load(g.q, 2)
    return Query([pair for part in parts for pair in scalars(part.bitcast(Int32))], load(g.scales, 1)[0])


def greatest_exponent(rPairs: list[Int32]) -> Int32:
    """Biased, of a warp's pairs of BF16."""
    top = rPairs[0]
    for pair in rPairs[1:]:
        [top] = asm("max.xorsign.abs.bf16x2 $0, $1, $2;", [Int32], top, pair, pure=True)
    return warp_maximum(cutlass.max(top >> 7 & 0xFF, top >> 23 & 0xFF))


def query_terms(pair: Int32, factors: Int32) -> Int32:
    [scaled] = asm("mul.bf16x2 $0, $1, $2;", [Int32], pair, factors, pure=True)
    return two_terms((scaled << 16).bitcast(Float32), (scaled & -0x10000).bitcast(Float32))


@cute.jit
def put_query(s: Shared, row: Int32, rQuery: Query, plan: Plan) -> None:
    """A power of two brings the row's greatest magnitude to between 128 and 256."""
    lane, columns = cute.arch.lane_idx(), COLUMNS * plan.most_units
    exponent = cutlass.max(greatest_exponent(rQuery.pairs), 8)
    rTerms = [query_terms(pair, (127 + 134 - exponent) * 0x800080) for pair in rQuery.pairs]
    for term in range_constexpr(2):
        column, halves = 2 * row - (row & 1) + 2 * term, 0x5410 + 0x2222 * term
        words = [
            asm("prmt.b32 $0, $1, $2, $3;", [Int32], *rTerms[i : i + 2], halves, pure=True)[0] for i in (0, 2, 4, 6)
        ]
        sChunk = s.queries + (lane // 8 * columns + column) * CHUNK + ((lane ^ column) & 7) * 16
        store(cute.recast_ptr(sChunk, dtype=Int32), words)
        sTail = s.queries + columns * KV_RANK + column * TAIL + (2 * lane ^ (column & 6) * 8)
        store(cute.recast_ptr(sTail, dtype=Uint16), Uint16(rTerms[8] >> 16 * term))
    if lane == 0:
        store(s.scales + row, rQuery.scale * (exponent - 7 << 23).bitcast(Float32))


@cute.jit
def stage_queries(g: Queries, s: Shared, share: Share, plan: Plan) -> None:
    """All the workers call it, with or without a unit. Those that have rows, at most two, pass the PDL wait.

    The loop's first turn stages zeros before that wait, so that its code has been fetched when the queries come.
    """
    first, warps, rows = warp_index() - FIRST_WORKER, 4 * plan.most_units, UNIT * share.units
    if first < rows:
        second = Int32(cutlass.select_(first + warps < rows, first + warps, first))
        gFirst, gSecond = query_parts(g, first, share, plan), query_parts(g, second, share, plan)
        rQuery = rNext = Query([Int32(0)] * 9, Float32(0))
        for row in cutlass.range(first - warps, rows, warps, unroll=1):
            put_query(s, cutlass.max(row, first), rQuery, plan)
            rQuery = rNext
            if row < 0:
                mla_splits.wait_and_trigger()
                rQuery, rNext = load_query(gFirst), load_query(gSecond)
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.mbarrier_arrive(s.staged)


def own_unit() -> Int32:
    return warp_index() - FIRST_WORKER >> 2


def own_key() -> Int32:
    """A warp can reach only the quarter of tensor memory's rows that its index gives."""
    return cute.arch.thread_idx()[0] % TILE


def own_columns(s: Shared) -> Int32:
    return load(s.tensor, 1)[0] + ((warp_index() & 3) << 21) + COLUMNS * own_unit()


def sum_addresses(first: Int32, plan: Plan) -> list[Int32]:
    """From columns of the scores to the same ones of each chunk's sums."""
    return [first + (1 + chunk) * COLUMNS * plan.most_units for chunk in range(CHUNKS)]


def own_exchange(s: Shared, step: Int32, plan: Plan) -> Pointer:
    return s.exchange + ((step & 1) * plan.most_units + own_unit()) * 4 * UNIT


def exchanged(sExchange: Pointer) -> list[Float32]:
    """Lane l gets what each of the unit's warps has left for row l % 8."""
    cute.arch.barrier(barrier_id=1 + own_unit(), number_of_threads=TILE)
    return [load(sExchange + warp * UNIT + cute.arch.lane_idx() % UNIT, 1)[0] for warp in range(4)]


def hidden_rows(tile: Int32, share: Share, plan: Plan) -> Int32:
    """How many of the unit's rows, from its first on, must not see this thread's key."""
    key = own_key()
    missing = missing_rows(2 * tile + key // PAGE, share.length)
    token = tile * TILE + key - missing - (share.length - plan.tokens)
    before = token * plan.heads - share.first_query - UNIT * own_unit() if plan.causal else Int32(0)
    return Int32(cutlass.select_(key % PAGE < missing, Int32(UNIT), before))


def has_bits(sPart: Pointer) -> Boolean:
    """Whether any of 16 values is not zero."""
    a, b, c, d = scalars(load(cute.recast_ptr(sPart, dtype=Int32), 4))
    return (a | b | c | d) & 0x7F7F7F7F != 0


@cute.jit
def is_blank(sStage: Pointer, hidden: Int32) -> Boolean:
    """Of this thread's key. Its first 16 latents nearly always settle that."""
    sKey, swizzle = sStage + own_key() * CHUNK, own_key() % 8 * 16
    blank, first = ~has_bits(sKey + swizzle) & (hidden < UNIT), Int32(16)
    while blank & (first < KV_RANK):
        blank = ~has_bits(sKey + (first & -CHUNK) * TILE + (first & CHUNK - 1 ^ swizzle))
        first += 16
    return blank


def read_scores(s: Shared, address: Int32, hidden: Int32, blank: Boolean) -> list[Float32]:
    rSums = joined(tcgen05.load_columns(address, COLUMNS))
    tcgen05.fence_before_sync()
    cute.arch.mbarrier_arrive(s.scores_read)
    rScales = scalars(load(s.scales + UNIT * own_unit(), UNIT))
    handicap = Float32(cutlass.select_(blank, HANDICAP, 0.0))
    rScores = [total * scale - handicap for total, scale in zip(rSums, rScales, strict=True)]
    return [Float32(cutlass.select_(row < hidden, -Float32.inf, score)) for row, score in enumerate(rScores)]


@cute.jit
def greatest_score(rScores: list[Float32], sExchange: Pointer) -> Float32:
    """Of the tile. Lane l gets that of row l % 8."""
    rTops = [asm("redux.sync.max.f32 $0, $1, -1;", [Float32], score)[0] for score in rScores]
    if cute.arch.lane_idx() == 0:
        store(sExchange + (warp_index() & 3) * UNIT, rTops)
    a, b, c, d = exchanged(sExchange)
    return Float32(cute.arch.fmax(cute.arch.fmax(a, b), cute.arch.fmax(c, d)))


@cute.jit
def rescale_sums(address: Int32, factor: Float32, plan: Plan) -> None:
    """Lane l has the factor of row l % 8."""
    for row in cutlass.range(0, UNIT, 2, unroll=1):
        addresses = sum_addresses(address + 2 * row, plan)
        factors = pack([cute.arch.shuffle_sync(factor, row + i) for i in range(2)] * 2)
        tcgen05_fp8.store_runs(addresses, [scalars(pack(run) * factors) for run in tcgen05_fp8.load_runs(addresses, 4)])


@cute.jit
def weigh(s: Shared, address: Int32, state: Softmax, hidden: Int32, step: Int32, plan: Plan) -> Softmax:
    """One tile of the running softmax. All four warps come to the same decision on the bases."""
    base, highest, rWeights = state
    cute.arch.mbarrier_wait(s.full + (step & 1), step >> 1 & 1)
    blank = is_blank(s.keys + (step & 1) * TILE * ENTRY, hidden)
    cute.arch.mbarrier_wait(s.scored, step & 1)
    rScores = read_scores(s, address, hidden, blank)
    top = greatest_score(rScores, own_exchange(s, step, plan))
    highest = Float32(cute.arch.fmax(highest, top))
    top = Float32(cute.arch.fmax(top, highest - FARTHEST))
    if step == 0:
        base = top - USUAL
    else:
        wait_for_sums(s, step - 1)  # which also frees the weights' place
        if cute.arch.vote_any_sync((top - base < LOWEST) | (top - base > HIGHEST)):
            factor, base = fast_exp2(base - (top - USUAL)), top - USUAL
            rescale_sums(address, factor, plan)
            rWeights = [rWeights[row] * cute.arch.shuffle_sync(factor, row) for row in range(UNIT)]
    rScores = [rScores[row] - cute.arch.shuffle_sync(base, row) for row in range(UNIT)]
    rTerms = [two_terms(fast_exp2(rScores[row]), fast_exp2(rScores[row + 1])) for row in range(0, UNIT, 2)]
    store(cute.recast_ptr(s.weights + (own_unit() * TILE + own_key()) * COLUMNS, dtype=Int32), rTerms)
    tcgen05.fence_before_sync()
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.mbarrier_arrive(s.weighed)
    rRounded = [value for terms in rTerms for value in term_values(terms)]
    if blank:
        rWeights = [rWeights[row] + fast_exp2(rScores[row] + (HANDICAP - WEIGHT_SHIFT)) for row in range(UNIT)]
    return Softmax(base, highest, [rWeights[row] + rRounded[row] * 2**-WEIGHT_SHIFT for row in range(UNIT)])


@cute.jit
def write_records(s: Shared, gRecords: Pointer, live: Int32, state: Softmax, steps: Int32, plan: Plan) -> None:
    """Of the unit's first `live` rows, which is an even number."""
    lane, address, sExchange = cute.arch.lane_idx(), own_columns(s), own_exchange(s, steps, plan)
    weight = transposed_sum(state.weights)
    if lane < UNIT:
        store(sExchange + (warp_index() & 3) * UNIT + lane, weight)
    factor, log_weight = mla_splits.summary(state.base + WEIGHT_SHIFT, tree_sum(exchanged(sExchange)))
    factor *= 2**-WEIGHT_SHIFT
    if own_key() < live:
        store(gRecords + lane * plan.query_pitch + mla_splits.LOG_WEIGHT, log_weight)
    wait_for_sums(s, steps - 1)
    for row in cutlass.range(0, live, 2, unroll=1):
        rSums = [joined(run) for run in tcgen05_fp8.load_runs(sum_addresses(address + 2 * row, plan), 4)]
        for i in range_constexpr(2):
            gMeans = mla_splits.means(gRecords + (row + i) * plan.query_pitch)
            store(gMeans + 4 * own_key(), pack([sums[i] for sums in rSums]) * cute.arch.shuffle_sync(factor, row + i))


@cute.jit
def attend_unit(s: Shared, partial: Pointer, share: Share, plan: Plan) -> None:
    """The unit's four warps call it."""
    address, first, step = own_columns(s), share.first_query + UNIT * own_unit(), Int32(0)
    state = Softmax(Float32(NO_SCORE), Float32(NO_SCORE), [Float32(0)] * UNIT)
    cute.arch.mbarrier_wait(s.staged, 0)
    for tile in cutlass.range(share.split, share.tiles, share.splits, unroll=1):
        state = weigh(s, address, state, hidden_rows(tile, share, plan), step, plan)
        step += 1
    gRecords = mla_splits.record(partial, cute.arch.block_idx()[1], share.split, first, plan)
    write_records(s, gRecords, cutlass.min(plan.queries - first, UNIT), state, step, plan)
