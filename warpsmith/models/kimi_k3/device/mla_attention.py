"""The stages of MLA's attention on tcgen05, over an E4M3 cache.

A tile of 128 keys is the first operand of both products, just as TMA left it: scores = keys queries^T, and then
sums += latents^T weights. The queries and the weights are the columns, two E4M3 terms for each. One warp streams the
tiles, one issues the first product and one the second. Each unit of 8 query rows has four warps for its softmax, in
which a thread has one key, and at the end four latents.

A weight is 2^(score - base). A row's base moves only when a tile's greatest weight would leave the range in which
two terms are exact, so the sums in tensor memory are seldom rescaled. A far smaller weight of the same tile is off by
up to 2^-14, which the greatest one's latents hide. If they are all zero, that key is `blank`: it adds to the total
weight, but hardly has a say in the base.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32, Int32, Int64, Uint8, Uint16, range_constexpr
from cutlass.cute import Pointer
from cutlass.cute.nvgpu import cpasync

from warpsmith.kernels import tcgen05, tcgen05_fp8
from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.helpers import load, pack, scalars, store, transposed_sum
from warpsmith.kernels.ptx import asm
from warpsmith.kernels.tcgen05_fp8 import DEPTH, joined, matrix_descriptor, mma_e4m3, term_values, two_terms
from warpsmith.kernels.tma import TensorMap, prefetch_map
from warpsmith.kernels.warps import warp_index, warp_maximum
from warpsmith.models.kimi_k3.device import mla_splits
from warpsmith.models.kimi_k3.device.mla_splits import NO_SCORE, UNIT, Cache, Plan, Queries, Share, fast_exp2
from warpsmith.models.kimi_k3.shapes import ENTRY, KV_RANK, NOPE, PAGE, QUERY

TILE, STAGES = 2 * PAGE, 2
CHUNK, TAIL = 128, ENTRY - KV_RANK  # bytes of a row in shared memory: four chunks of latents, then the other values
CHUNKS, COLUMNS = KV_RANK // CHUNK, 2 * UNIT  # a unit's columns
CACHE_PAGES = 1 << 18  # at most
LOWEST, USUAL, HIGHEST = -5.0, 2.5, 8.75  # log2 of a tile's greatest weight
FARTHEST = 24.0  # a base follows the tiles this far below the greatest score so far, which FP32 sums can bear
HANDICAP = 128.0  # of a blank key's score: all that FP32 has below 1
WEIGHT_SHIFT = 64.0  # log2 of the unit of the total weight, which must have room for a blank key's
EVICT_FIRST = 0x12F0000000000000  # what `createpolicy.fractional.L2::evict_first` gives
STREAMER, SCORER, SUMMER, FIRST_WORKER = range(4)  # warps


class Maps(NamedTuple):
    chunk: TensorMap
    tail: TensorMap


class Shared(NamedTuple):
    keys: Pointer  # [STAGES], each [CHUNKS, TILE, CHUNK] and [TILE, TAIL], swizzled
    queries: Pointer  # likewise, with a row for each column
    weights: Pointer  # [units, TILE, COLUMNS]
    scales: Pointer  # [units, UNIT]: from a query row's sums to its scores
    exchange: Pointer  # [2, units, 4 warps, UNIT]
    tensor: Pointer  # the address of the tensor memory: the scores' columns, then those of each chunk's sums
    full: Pointer  # the mbarriers; this and the next for each stage
    summed: Pointer
    scored: Pointer
    scores_read: Pointer
    weighed: Pointer
    staged: Pointer


class Query(NamedTuple):
    """A lane's part of a row."""

    pairs: list[Int32]
    scale: Float32


class Softmax(NamedTuple):
    """Lane l has the base and the greatest score of row l % 8."""

    base: Float32
    highest: Float32
    weights: list[Float32]  # of the thread's own keys, for each row


def threads(plan: Plan) -> int:
    return 32 * (FIRST_WORKER + 4 * plan.most_units)


def tensor_columns(plan: Plan) -> int:
    return 1 << ((1 + CHUNKS) * COLUMNS * plan.most_units - 1).bit_length()


def page_layout(width: int) -> cute.ComposedLayout:
    swizzle = cute.make_swizzle((width // 16).bit_length() - 1, 4, 3)
    return cute.make_composed_layout(swizzle, 0, cute.make_layout((PAGE, width), stride=(width, 1)))


def make_maps(entries: Pointer) -> Maps:
    """In the launcher. The pages are a dimension of their own, so a row outside its page reads as zero."""
    layout = cute.make_layout((PAGE, ENTRY, CACHE_PAGES), stride=(ENTRY, 1, PAGE * ENTRY))
    mCache, copy = cute.make_tensor(cute.recast_ptr(entries, dtype=Uint8), layout), cpasync.CopyBulkTensorTileG2SOp()
    return Maps(
        *(TensorMap(*cpasync.make_tiled_tma_atom(copy, mCache, page_layout(w), (PAGE, w))) for w in (CHUNK, TAIL))
    )


def allocate(plan: Plan) -> Shared:
    smem, units = cutlass.memory.SmemAllocator(), plan.most_units
    sizes = STAGES * TILE * ENTRY, units * COLUMNS * ENTRY, units * TILE * COLUMNS
    operands = [smem.allocate_array(Uint8, size, byte_alignment=1024) for size in sizes]
    floats = [smem.allocate_array(Float32, count * units * UNIT, byte_alignment=16) for count in (1, 2 * 4)]
    mbars = smem.allocate_array(Int64, 2 * STAGES + 4)
    singles = [mbars + 2 * STAGES + i for i in range(4)]
    return Shared(*operands, *floats, smem.allocate_array(Int32, 1), mbars, mbars + STAGES, *singles)


@cute.jit
def set_up(s: Shared, maps: Maps, share: Share, plan: Plan) -> None:
    """Every thread calls it."""
    warp, lane = warp_index(), cute.arch.lane_idx()
    if warp == STREAMER:
        prefetch_map(maps.chunk)
        prefetch_map(maps.tail)
        if lane < 2 * STAGES + 4:
            workers = cutlass.select_(lane == 2 * STAGES + 3, Int32(TILE * plan.most_units), TILE * share.units)
            cute.arch.mbarrier_init(s.full + lane, Int32(cutlass.select_(lane <= 2 * STAGES, Int32(1), workers)))
        cute.arch.mbarrier_init_fence()
    if warp == SCORER:
        cute.arch.alloc_tmem(tensor_columns(plan), s.tensor)
        cute.arch.relinquish_tmem_alloc_permit()
    tcgen05.fence_before_sync()
    cute.arch.sync_threads()
    tcgen05.fence_after_sync()


@cute.jit
def tear_down(s: Shared, plan: Plan) -> None:
    """Every thread calls it."""
    tcgen05.fence_before_sync()
    cute.arch.sync_threads()
    if warp_index() == SCORER:
        tcgen05.fence_after_sync()
        tcgen05.free_columns(load(s.tensor, 1)[0], tensor_columns(plan))


def missing_rows(page: Int32, length: Int32) -> Int32:
    """Of a request's page. They come first in shared memory, as zeros, since the cache beyond a length may hold NaN."""
    return cutlass.min(cutlass.max((page + 1) * PAGE - length, 0), PAGE)


def copy_box(source: TensorMap, to: Pointer, width: int, corner: tuple[Int32, int, Int32], mbar: Pointer) -> None:
    """A whole warp calls it. The corner is a row, a column and a page."""
    layout = page_layout(width)
    aligned = cute.make_ptr(Uint8, to.toint(), cutlass.AddressSpace.smem, assumed_align=1024)
    sBox = cute.make_tensor(cute.recast_ptr(aligned, layout.inner), layout.outer)
    gBox = cute.local_tile(cute.domain_offset(corner, source.coordinates)[None, None, 0], (PAGE, width), (0, 0))
    grouped = [cute.group_modes(each, 0, 2) for each in (sBox, gBox)]
    tXsBox, tXgBox = cpasync.tma_partition(source.atom, 0, cute.make_layout(1), *grouped)
    cute.copy(source.atom, tXgBox, tXsBox, tma_bar_ptr=mbar, cache_policy=Int64(EVICT_FIRST))


def copy_page(maps: Maps, sStage: Pointer, half: Int32, number: Int32, missing: Int32, mbar: Pointer) -> None:
    for first in range(0, KV_RANK, CHUNK):
        copy_box(maps.chunk, sStage + first * TILE + half * PAGE * CHUNK, CHUNK, (-missing, first, number), mbar)
    copy_box(maps.tail, sStage + KV_RANK * TILE + half * PAGE * TAIL, TAIL, (-missing, KV_RANK, number), mbar)


def page_numbers(kv: Cache, tile: Int32, share: Share) -> Int32:
    """Of the block's 16 tiles from this one on, a page for each lane. Beyond the request's last page they repeat it."""
    lane = cute.arch.lane_idx()
    page = cutlass.min(2 * (tile + lane // 2 * share.splits) + lane % 2, mla_splits.quotient(share.length - 1, PAGE))
    return load(kv.table + cute.arch.block_idx()[1] * kv.pages + page, 1)[0]


@cute.jit
def prefetch_tile(kv: Cache, numbers: Int32, place: Int32) -> None:
    """One of those of `page_numbers`, into the L2."""
    if cute.arch.lane_idx() // 2 == place:
        operands = kv.entries + Int64(numbers) * (PAGE * ENTRY), PAGE * ENTRY, Int64(EVICT_FIRST)
        asm("cp.async.bulk.prefetch.L2.global.L2::cache_hint [$0], $1, $2;", [], *operands)


@cute.jit
def stream_keys(kv: Cache, maps: Maps, s: Shared, share: Share, plan: Plan) -> None:
    """A tile that must wait, for a stage or for the new entries of the launch before, comes as far as the L2."""
    step, numbers = Int32(0), Int32(0)
    for tile in cutlass.range(share.split, share.tiles, share.splits, unroll=1):
        stage, place, is_new = step & 1, step & 15, (tile + 1) * TILE > share.length - plan.tokens
        if place == 0:
            numbers = page_numbers(kv, tile, share)
        if is_new | (step >= STAGES):
            prefetch_tile(kv, numbers, place)
        if is_new:
            cute.arch.griddepcontrol_wait()
        if step >= STAGES:
            wait_for_sums(s, step - STAGES)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(s.full + stage, TILE * ENTRY)
        for half in cutlass.range(2, unroll=1):
            number = cute.arch.shuffle_sync(numbers, 2 * place + half)
            missing = missing_rows(2 * tile + half, share.length)
            copy_page(maps, s.keys + stage * TILE * ENTRY, half, number, missing, s.full + stage)
        step += 1


@cute.jit
def issue_scores(s: Shared, share: Share, plan: Plan) -> None:
    tensor, columns, step = load(s.tensor, 1)[0], COLUMNS * plan.most_units, Int32(0)
    instruction = tcgen05_fp8.instruction_descriptor(COLUMNS * share.units, transposed=False)
    keys, queries = matrix_descriptor(s.keys, CHUNK, 8 * CHUNK), matrix_descriptor(s.queries, CHUNK, 8 * CHUNK)
    key_tails = matrix_descriptor(s.keys + TILE * KV_RANK, TAIL, 8 * TAIL)
    query_tails = matrix_descriptor(s.queries + columns * KV_RANK, TAIL, 8 * TAIL)
    cute.arch.mbarrier_wait(s.staged, 0)
    for _ in cutlass.range(share.split, share.tiles, share.splits, unroll=1):
        offset = (step & 1) * (TILE * ENTRY // 16)
        cute.arch.mbarrier_wait(s.full + (step & 1), step >> 1 & 1)
        if step > 0:
            cute.arch.mbarrier_wait(s.scores_read, step + 1 & 1)
        tcgen05.fence_after_sync()
        for chunk in cutlass.range(CHUNKS, unroll=1):
            a, b = keys + (offset + chunk * (TILE * CHUNK // 16)), queries + chunk * (columns * CHUNK // 16)
            with cute.arch.elect_one():
                for k in range_constexpr(CHUNK // DEPTH):
                    mma_e4m3(tensor, a + 2 * k, b + 2 * k, instruction, 1 if k else chunk)
        with cute.arch.elect_one():
            for k in range_constexpr(TAIL // DEPTH):
                mma_e4m3(tensor, key_tails + offset + 2 * k, query_tails + 2 * k, instruction, 1)
            cute.nvgpu.tcgen05.commit(s.scored)
        step += 1


@cute.jit
def issue_sums(s: Shared, share: Share, plan: Plan) -> None:
    tensor, columns, step = load(s.tensor, 1)[0], COLUMNS * plan.most_units, Int32(0)
    instruction = tcgen05_fp8.instruction_descriptor(COLUMNS * share.units, transposed=True)
    latents = matrix_descriptor(s.keys, CHUNK, 8 * CHUNK)
    weights = matrix_descriptor(s.weights, COLUMNS, TILE * COLUMNS, leading_bytes=8 * COLUMNS)
    for _ in cutlass.range(share.split, share.tiles, share.splits, unroll=1):
        cute.arch.mbarrier_wait(s.weighed, step & 1)
        tcgen05.fence_after_sync()
        for chunk in cutlass.range(CHUNKS, unroll=1):
            a = latents + ((step & 1) * (TILE * ENTRY // 16) + chunk * (TILE * CHUNK // 16))
            with cute.arch.elect_one():
                for k in range_constexpr(TILE // DEPTH):
                    operands = a + k * (DEPTH * CHUNK // 16), weights + k * (DEPTH * COLUMNS // 16)
                    mma_e4m3(tensor + (1 + chunk) * columns, *operands, instruction, 1 if k else step)
        with cute.arch.elect_one():
            cute.nvgpu.tcgen05.commit(s.summed + (step & 1))
        step += 1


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
    before = token * plan.heads - share.first_query - UNIT * own_unit()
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


def wait_for_sums(s: Shared, step: Int32) -> None:
    cute.arch.mbarrier_wait(s.summed + (step & 1), step >> 1 & 1)
    tcgen05.fence_after_sync()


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
