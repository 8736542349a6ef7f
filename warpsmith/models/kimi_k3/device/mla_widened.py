"""The stages of MLA's attention by `mma.sync`, for a GPU without tcgen05 or a BF16 cache.

A block keeps up to 48 query rows in shared memory, and a tile is one page. The copy engine brings the next pages while
this one is widened to BF16. Each warp scores 8 of the page's keys, and later sums 16 of each 128 latents.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass._mlir.dialects import nvvm
from cutlass.cute import Pointer

from warpsmith.kernels.helpers import lane_sum, load, pack, store
from warpsmith.kernels.mma import Accumulator, ldmatrix, mma
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.device import mla_splits
from warpsmith.models.kimi_k3.device.mla_splits import NO_SCORE, UNIT, Cache, Plan, Queries, Share
from warpsmith.models.kimi_k3.shapes import ENTRY, KV_RANK, NOPE, PAGE, QUERY

WARPS = 8
PITCH, SCORE_PITCH = ENTRY + 8, PAGE + 8  # the padding spreads ldmatrix's rows over the banks


class Shared(NamedTuple):
    queries: Pointer  # [rows, PITCH]
    page: Pointer  # [PAGE, PITCH]
    weights: Pointer  # [rows, SCORE_PITCH]
    scores: Pointer  # [rows, SCORE_PITCH]
    scales: Pointer  # [rows]
    factors: Pointer  # [rows]
    ring: Pointer  # [stages, page_words]
    full: Pointer


def row_tiles(plan: Plan) -> int:
    """Of 16 query rows."""
    return -(-plan.most_units * UNIT // 16)


def page_words(kv: Cache) -> int:
    return PAGE * ENTRY * kv.entries.dtype.width // 32


def stages(kv: Cache) -> int:
    """All that fit beside 48 query rows."""
    return 16 // kv.entries.dtype.width


def allocate(kv: Cache, plan: Plan) -> Shared:
    smem, rows = cutlass.memory.SmemAllocator(), 16 * row_tiles(plan)
    sizes = [(BFloat16, rows * PITCH), (BFloat16, PAGE * PITCH), (BFloat16, rows * SCORE_PITCH)]
    sizes += [(Float32, rows * SCORE_PITCH), (Float32, rows), (Float32, rows)]
    sizes += [(Int32, stages(kv) * page_words(kv)), (Int64, stages(kv))]
    return Shared(*(smem.allocate_array(*size, byte_alignment=128) for size in sizes))


def page_number(kv: Cache, page: Int32, share: Share) -> Int32:
    return load(kv.table + cute.arch.block_idx()[1] * kv.pages + cutlass.min(page, share.tiles - 1), 1)[0]


@cute.jit
def fetch_page(kv: Cache, s: Shared, page: Int32, number: Int32, stage: Int32, share: Share, plan: Plan) -> None:
    """One thread calls it. A page with new entries waits for the launch before."""
    if page < share.tiles:
        if (page + 1) * PAGE > share.length - plan.tokens:
            cute.arch.griddepcontrol_wait()
        words = page_words(kv)
        gPage = cute.recast_ptr(kv.entries, dtype=Int32) + Int64(number) * words
        cute.arch.mbarrier_arrive_and_expect_tx(s.full + stage, 4 * words)
        # Not `copy_bytes`: the DSL cannot see that PTX, and would warn that nothing completes the mbarrier.
        sStage, full = cute.arch.map_dsmem_ptr(s.ring + stage * words, 0), s.full + stage
        nvvm.cp_async_bulk_shared_cluster_global(
            sStage.llvm_ptr, gPage.llvm_ptr, full.llvm_ptr, Int32(4 * words).ir_value()
        )


@cute.jit
def fill_ring(kv: Cache, s: Shared, share: Share, plan: Plan) -> None:
    """Each stage has a warp of its own, so that one's wait does not hold up the other."""
    warp = warp_index()
    if warp < stages(kv):
        if cute.arch.lane_idx() == 0:
            cute.arch.mbarrier_init(s.full + warp, 1)
            cute.arch.mbarrier_init_fence()
        cute.arch.sync_warp()  # without it, racecheck reports each copy against its mbarrier's initialisation
        if cute.arch.lane_idx() == 0:
            page = share.split + warp * share.splits
            fetch_page(kv, s, page, page_number(kv, page, share), warp, share, plan)


@cute.jit
def stage_queries(g: Queries, s: Shared, share: Share, plan: Plan) -> None:
    """Sixteen threads a row. Rows beyond the request's last repeat it."""
    thread = cute.arch.thread_idx()[0]
    for tile in range_constexpr(row_tiles(plan)):
        row, column = 16 * tile + thread // 16, thread % 16 * 8
        query = cute.arch.block_idx()[1] * plan.queries + cutlass.min(share.first_query + row, plan.queries - 1)
        rQ = [load(g.absorbed + query * KV_RANK + column + 128 * i, 8) for i in range(4)]
        rUnrotated = load(g.q + query * QUERY + NOPE + column // 2, 4)
        scale = load(g.scales + query // plan.heads, 1)[0]
        for i in range_constexpr(4):
            store(s.queries + row * PITCH + column + 128 * i, rQ[i])
        store(s.queries + row * PITCH + KV_RANK + column // 2, rUnrotated)
        if column == 0:
            store(s.scales + row, scale)


@cute.jit
def widen_page(sRaw: Pointer, sPage: Pointer, live: Int32, kv: Cache) -> None:
    """Four threads a token. What lies beyond the last token may be anything, and becomes zero."""
    token, part = cute.arch.thread_idx()[0] // 4, cute.arch.thread_idx()[0] % 4
    dtype, words = kv.entries.dtype, page_words(kv) // PAGE
    sTo, run = sPage + token * PITCH + part * (128 // dtype.width), 512 // dtype.width
    if token < live:
        rRaw = [load(sRaw + token * words + first + 4 * part, 4).bitcast(dtype) for first in range(0, words, 16)]
        for i in range_constexpr(len(rRaw)):
            store(sTo + i * run, rRaw[i] if const_expr(dtype is BFloat16) else rRaw[i].to(Float32))
    else:
        for i in range_constexpr(ENTRY // run):
            store(sTo + i * run, [BFloat16(0)] * (run // 4))


def score(s: Shared, tiles: int) -> None:
    warp, lane = warp_index(), cute.arch.lane_idx()
    rScores = [[[Float32(0)] * 4 for _ in range(2)] for _ in range(tiles)]  # two chains each, to hide the MMA's latency
    for k in range(0, ENTRY, 32):
        b = ldmatrix(s.page + (8 * warp + lane % 8) * PITCH + k + lane // 8 * 8)
        for tile, half in ((tile, half) for tile in range(tiles) for half in range(2)):
            a = ldmatrix(s.queries + (16 * tile + lane % 16) * PITCH + k + 16 * half + lane // 16 * 8)
            rScores[tile][half] = mma(rScores[tile][half], a, b[2 * half : 2 * half + 2])
    for i in range(2 * tiles):
        pair = sum(pack(chain[i % 2 * 2 : i % 2 * 2 + 2]) for chain in rScores[i // 2])
        scale = load(s.scales + 8 * i + lane // 4, 1)[0]
        store(s.scores + (8 * i + lane // 4) * SCORE_PITCH + 8 * warp + lane % 4 * 2, pair * scale)


@cute.jit
def weigh(
    s: Shared, rHighest: list[Float32], rWeight: list[Float32], seen: Int32, first: Int32, plan: Plan
) -> tuple[list[Float32], list[Float32]]:
    """The running softmax. Warp w has rows w, w + 8, ..., and each lane the weight of its own two keys."""
    lane, highest, weight = cute.arch.lane_idx(), [], []
    for i in range_constexpr(len(rHighest)):
        row = 8 * i + warp_index()
        visible = seen + ((first + row) // plan.heads if const_expr(plan.causal) else plan.tokens - 1)
        pair = load(s.scores + row * SCORE_PITCH + 2 * lane, 2)
        scores = [Float32(cutlass.select_(2 * lane + j < visible, pair[j], -Float32.inf)) for j in range(2)]
        highest.append(cute.arch.fmax(rHighest[i], cute.arch.warp_reduction_max(cute.arch.fmax(*scores))))
        factor = cute.math.exp2(rHighest[i] - highest[i], fastmath=True)
        weights = cute.math.exp2(pack(scores) - highest[i], fastmath=True).to(BFloat16)
        weight.append(rWeight[i] * factor + Float32(weights[0]) + Float32(weights[1]))
        store(s.weights + row * SCORE_PITCH + 2 * lane, weights)
        if lane == 0:
            store(s.factors + row, Float32(factor))
    return highest, weight


def rescaled(rSums: list[Accumulator], s: Shared) -> list[Accumulator]:
    factors = [load(s.factors + 8 * i + cute.arch.lane_idx() // 4, 1)[0] for i in range(len(rSums) // 4)]
    return [[x * factors[i // 8 * 2 + j // 2] for j, x in enumerate(four)] for i, four in enumerate(rSums)]


def add_values(rSums: list[Accumulator], s: Shared) -> list[Accumulator]:
    """The sums are by 16 query rows, then by 128 latents, and then by the warp's two runs of 8."""
    warp, lane, tiles, rSums = warp_index(), cute.arch.lane_idx(), len(rSums) // 8, rescaled(rSums, s)
    for k in range(0, PAGE, 16):
        a = [ldmatrix(s.weights + (16 * tile + lane % 16) * SCORE_PITCH + k + lane // 16 * 8) for tile in range(tiles)]
        for m in range(4):
            b = ldmatrix(s.page + (k + lane % 16) * PITCH + 128 * m + 16 * warp + lane // 16 * 8, transposed=True)
            for tile, half in ((tile, half) for tile in range(tiles) for half in range(2)):
                i = 8 * tile + 2 * m + half
                rSums[i] = mma(rSums[i], a[tile], b[2 * half : 2 * half + 2])
    return rSums


@cute.jit
def write_records(
    s: Shared,
    gRecords: Pointer,
    live: Int32,
    rSums: list[Accumulator],
    rHighest: list[Float32],
    rWeight: list[Float32],
    plan: Plan,
) -> None:
    warp, lane = warp_index(), cute.arch.lane_idx()
    for i in range_constexpr(len(rHighest)):
        factor, log_weight = mla_splits.summary(rHighest[i], lane_sum(rWeight[i]))
        if lane == 0:
            store(s.factors + 8 * i + warp, factor)
            if 8 * i + warp < live:
                store(gRecords + (8 * i + warp) * plan.query_pitch + mla_splits.LOG_WEIGHT, log_weight)
    cute.arch.sync_threads()
    rMeans = rescaled(rSums, s)
    for i in range_constexpr(len(rHighest)):
        if 8 * i + lane // 4 < live:
            gMeans = mla_splits.means(gRecords + (8 * i + lane // 4) * plan.query_pitch) + 4 * (
                16 * warp + lane % 4 * 2
            )
            for half in range_constexpr(2):
                own = [rMeans[i // 2 * 8 + 2 * m + half][i % 2 * 2 + j] for j in range(2) for m in range(4)]
                store(gMeans + 4 * 8 * half, own)


@cute.jit
def attend_pages(kv: Cache, s: Shared, partial: Pointer, share: Share, plan: Plan) -> None:
    """Every thread calls it, once the queries are staged."""
    tiles, step = row_tiles(plan), Int32(0)
    rSums = [[Float32(0)] * 4 for _ in range(8 * tiles)]
    rHighest, rWeight = [Float32(NO_SCORE)] * (2 * tiles), [Float32(0)] * (2 * tiles)
    for page in cutlass.range(share.split, share.tiles, share.splits, unroll=1):
        stage, following = step % stages(kv), page + stages(kv) * share.splits
        number = page_number(kv, following, share)
        cute.arch.mbarrier_wait(s.full + stage, step // stages(kv) % 2)
        widen_page(s.ring + stage * page_words(kv), s.page, share.length - page * PAGE, kv)
        cute.arch.fence_proxy("async.shared", space="cta")  # the refill must not overtake these reads
        cute.arch.sync_threads()
        if cute.arch.thread_idx()[0] == 0:
            fetch_page(kv, s, following, number, stage, share, plan)
        score(s, tiles)
        cute.arch.sync_threads()
        seen = share.length - plan.tokens + 1 - page * PAGE  # of this page's keys, up to the first new one
        rHighest, rWeight = weigh(s, rHighest, rWeight, seen, share.first_query, plan)
        cute.arch.sync_threads()
        rSums = add_values(rSums, s)
        cute.arch.sync_threads()
        step += 1
    gRecords = mla_splits.record(partial, cute.arch.block_idx()[1], share.split, share.first_query, plan)
    live = cutlass.min(UNIT * share.units, plan.queries - share.first_query)
    write_records(s, gRecords, live, rSums, rHighest, rWeight, plan)
