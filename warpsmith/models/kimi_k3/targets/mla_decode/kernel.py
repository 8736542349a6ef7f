"""MLA decode, in six launches that overlap: norms and cache insert; q_b; W_UK; attention; merge; W_UV and gate.

Attention splits a request's pages over the SMs. A block keeps up to 48 query rows (tokens times heads) in shared
memory. The copy engine brings the next pages while this one is widened to BF16 for the tensor cores. Each warp scores
8 of the page's keys, and later sums 64 of the 512 value columns.
"""

import math
from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Boolean, Constexpr, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass._mlir.dialects import nvvm
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels import gemm
from warpsmith.kernels.activations import sigmoid
from warpsmith.kernels.gemm_tiling import SLAB, Tile, choose_tile, launch_options
from warpsmith.kernels.helpers import dot, lane_sum, load, pack, scalars, store
from warpsmith.kernels.mma import Accumulator, ldmatrix, mma
from warpsmith.kernels.tma import TensorMap, row_major_map
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.shapes import ENTRY, EPS, KV_RANK, NOPE, PAGE, Q_RANK, QUERY, VALUE, mla_projection_width

WARPS = 8
PITCH, SCORE_PITCH = ENTRY + 8, PAGE + 8  # the padding spreads ldmatrix's rows over the banks
SCORE_SCALE = QUERY**-0.5 * math.log2(math.e)  # for exp2


class Config(Protocol):
    heads: int
    requests: int
    tokens: int
    rows: int
    fp8: int
    sms: int
    min_pages: int
    ring_kb: int


class Cache(NamedTuple):
    entries: Pointer
    table: Pointer
    lengths: Pointer
    scale: Pointer
    pages: Int64


class Work(NamedTuple):
    """The scratch buffers, in the order in which they are filled."""

    q_a: Pointer
    q: Pointer
    absorbed: Pointer
    partial: Pointer  # [requests, splits, tokens * heads, KV_RANK + 4]: sums, their greatest score, and their weight
    merged: Pointer


def splits(cfg: Config) -> int:
    return max(1, min(128, cfg.sms // (cfg.requests * groups(cfg))))


def groups(cfg: Config) -> int:
    return -(-cfg.tokens * cfg.heads // 48)


def pages_a_split(length: Int32, cfg: Config) -> Int32:
    return cutlass.max((length + PAGE * splits(cfg) - 1) // (PAGE * splits(cfg)), cfg.min_pages)


@cute.jit
def launch(
    projected: Pointer,
    slots: Pointer,
    table: Pointer,
    lengths: Pointer,
    q_norm: Pointer,
    kv_norm: Pointer,
    w_qb: Pointer,
    w_uk: Pointer,
    w_uv: Pointer,
    cache_scale: Pointer,
    cache: Pointer,
    out: Pointer,
    q_a: Pointer,
    q: Pointer,
    absorbed: Pointer,
    partial: Pointer,
    merged: Pointer,
    pages: Int64,
    cfg: Constexpr[Config],
    stream: CUstream,
) -> None:
    kv = Cache(cache, table, lengths, cache_scale, pages)
    work = Work(q_a, q, absorbed, partial, merged)
    rows, heads = cfg.rows, cfg.heads
    overlap = {"stream": stream, "use_pdl": True}
    normalize(projected, slots, q_norm, kv_norm, kv, q_a, cfg).launch(grid=(rows, 1, 1), block=(288, 1, 1), **overlap)
    tile = choose_tile([heads * QUERY], Q_RANK, rows, cfg.sms, 1, cfg.ring_kb)
    maps = row_major_map(w_qb, heads * QUERY, Q_RANK, tile.m), row_major_map(q_a, rows, Q_RANK, tile.tokens)
    project_queries(*maps, q, heads * QUERY, tile).launch(**launch_options(tile, -(-heads * QUERY // tile.m), stream))
    by_head(w_uk, q, absorbed, None, (KV_RANK, NOPE, QUERY), cfg, stream)
    attend(kv, work, cfg).launch(grid=(splits(cfg), groups(cfg), cfg.requests), block=(32 * WARPS, 1, 1), **overlap)
    merge(kv, work, cfg).launch(
        grid=(KV_RANK // 128, heads, rows), block=(32 * min(WARPS, splits(cfg)), 1, 1), **overlap
    )
    by_head(w_uv, merged, out, projected + Q_RANK + ENTRY, (VALUE, KV_RANK, KV_RANK), cfg, stream)


@cute.kernel
def normalize(
    projected: Pointer,
    slots: Pointer,
    q_norm: Pointer,
    kv_norm: Pointer,
    kv: Cache,
    q_a: Pointer,
    cfg: Constexpr[Config],
) -> None:
    """Warps 0 to 5 have the query, 6 and 7 the latent, and 8 lanes of the last the 64 values that are not normed."""
    row, thread = cute.arch.block_idx()[0], cute.arch.thread_idx()[0]
    column = cutlass.min(8 * thread, Q_RANK + ENTRY - 8)
    sSquares = cutlass.memory.SmemAllocator().allocate_array(Float32, 12, byte_alignment=16)
    rQueryWeight = load(q_norm + column % Q_RANK, 8).to(Float32)
    rLatentWeight, inverse_scale = load(kv_norm + column % KV_RANK, 8).to(Float32), 1.0 / load(kv.scale, 1)[0]
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    values, slot = (
        load(projected + row * mla_projection_width(cfg.heads) + column, 8).to(Float32),
        load(slots + row, 1)[0],
    )
    square = lane_sum(dot(values, values))
    if thread % 32 == 0:
        store(sSquares + thread // 32, square)
    cute.arch.sync_threads()
    squares = scalars(load(sSquares, 8))
    if column < Q_RANK:
        scale = cute.math.rsqrt(sum(squares[:6]) / Q_RANK + EPS)
        store(q_a + row * Q_RANK + column, values * scale * rQueryWeight)
    elif (slot >= 0) & (8 * thread == column):
        if column < Q_RANK + KV_RANK:
            values = values * cute.math.rsqrt((squares[6] + squares[7]) / KV_RANK + EPS) * rLatentWeight
        entry = (values * inverse_scale).to(kv.entries.dtype).bitcast(cutlass.Uint8)
        store(cute.recast_ptr(kv.entries + slot * ENTRY + (column - Q_RANK), dtype=cutlass.Uint8), entry)


@cute.kernel
def project_queries(weight: TensorMap, x: TensorMap, q: Pointer, n: Constexpr[int], tile: Constexpr[Tile]) -> None:
    s = gemm.set_up(tile)
    gemm.load_weights(s, weight, cute.arch.block_idx()[1], tile)
    gemm.multiply(s, x, tile)
    gemm.write_rows(s, q, cute.arch.block_idx()[1], n, tile)


def masked_product(mask: TensorSSA, values: TensorSSA) -> TensorSSA:
    """Zero where `mask` is. A padding row's gate and its stale partial sums may be NaN, which a product would keep."""
    return cute.where(mask == 0.0, mask, mask * values)


def by_head(
    weight: Pointer,
    x: Pointer,
    out: Pointer,
    gate: Pointer | None,
    shape: tuple[int, int, int],
    cfg: Config,
    stream: CUstream,
) -> None:
    """Each head has a matrix of n rows by k, and its input is the first k of its `pitch` columns of x."""
    n, k, pitch = shape
    tile = choose_tile([n], k, cfg.rows, 8, 1, cfg.ring_kb)
    maps = row_major_map(weight, cfg.heads * n, k, tile.m), row_major_map(x, cfg.rows, cfg.heads * pitch, tile.tokens)
    project_heads(*maps, out, gate, n, pitch, tile, cfg).launch(**launch_options(tile, cfg.heads * n // tile.m, stream))


@cute.kernel
def project_heads(
    weight: TensorMap,
    x: TensorMap,
    out: Pointer,
    gate: Pointer | None,
    n: Constexpr[int],
    pitch: Constexpr[int],
    tile: Constexpr[Tile],
    cfg: Constexpr[Config],
) -> None:
    s, index = gemm.set_up(tile), cute.arch.block_idx()[1]
    gemm.load_weights(s, weight, index, tile)
    gemm.multiply(s, x, tile, index * tile.m // n * (pitch // SLAB))
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        total = gemm.total(s, token, column, tile)
        if const_expr(gate is not None):
            z = load(gate + token * mla_projection_width(cfg.heads) + index * tile.m + column, 8).to(Float32)
            total = masked_product(total, sigmoid(z))
        store(out + token * cfg.heads * n + index * tile.m + column, total)


@cute.kernel
def attend(kv: Cache, work: Work, cfg: Constexpr[Config]) -> None:
    split, group, request = cute.arch.block_idx()
    thread, count = cute.arch.thread_idx()[0], cfg.tokens * cfg.heads
    own = -(-count // groups(cfg))
    tiles, smem = -(-own // 16), cutlass.memory.SmemAllocator()
    sizes = [(BFloat16, 16 * tiles * PITCH), (BFloat16, PAGE * PITCH), (BFloat16, 16 * tiles * SCORE_PITCH)]
    sizes += [(Float32, 16 * tiles * SCORE_PITCH), (Float32, 16 * tiles)]
    sQ, sPage, sWeights, sScores, sFactors = (smem.allocate_array(*size, byte_alignment=16) for size in sizes)
    stages = 2 if const_expr(cfg.fp8) else 1  # all that fits beside 48 query rows
    sRing = smem.allocate_array(Int32, stages * page_words(kv), byte_alignment=128)
    sFull = smem.allocate_array(Int64, stages)
    # The launch before triggers after its wait, so all but its own results is there: the cache too.
    length = load(kv.lengths + request, 1)[0]
    first = split * pages_a_split(length, cfg)
    end = cutlass.min(first + pages_a_split(length, cfg), (length + PAGE - 1) // PAGE)
    if first < end:
        gTable, scale = kv.table + request * kv.pages, load(kv.scale, 1)[0] * SCORE_SCALE
        if thread < stages:
            cute.arch.mbarrier_init(sFull + thread, 1)
            cute.arch.mbarrier_init_fence()
        cute.arch.sync_warp()  # without it, racecheck reports each copy against its mbarrier's initialisation
        if (thread < stages) & (first + thread < end):
            fetch_page(kv, load(gTable + first + thread, 1)[0], sRing, sFull, thread)
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        stage_queries(work, sQ, request * count, group * own, tiles, cfg)
        cute.arch.sync_threads()
        rSums = [[Float32(0)] * 4 for _ in range(8 * tiles)]
        rHighest, rWeight = [Float32(-1e30)] * (2 * tiles), [Float32(0)] * (2 * tiles)
        for page in range(first, end):
            stage, following = (page - first) % stages, load(gTable + cutlass.min(page + stages, end - 1), 1)[0]
            cute.arch.mbarrier_wait(sFull + stage, (page - first) // stages % 2)
            widen_page(sRing + stage * page_words(kv), sPage, length - page * PAGE, kv)
            cute.arch.fence_proxy("async.shared", space="cta")  # the refill must not overtake these reads
            cute.arch.sync_threads()
            if (thread == 0) & (page + stages < end):
                fetch_page(kv, following, sRing, sFull, stage)
            score(sQ, sPage, sScores, scale, tiles)
            cute.arch.sync_threads()
            seen = length - cfg.tokens + 1 - page * PAGE  # of this page's keys, by the request's first token
            rHighest, rWeight = weigh(sScores, sWeights, sFactors, rHighest, rWeight, seen, group * own, cfg)
            cute.arch.sync_threads()
            rSums = add_values(rSums, sWeights, sFactors, sPage)
            cute.arch.sync_threads()
        gPartial = work.partial + ((request * splits(cfg) + split) * count + group * own) * (KV_RANK + 4)
        write_partial(gPartial, rSums, rHighest, rWeight, cutlass.min(own, count - group * own))
    else:
        cute.arch.griddepcontrol_wait()


def page_words(kv: Cache) -> int:
    return PAGE * ENTRY * kv.entries.dtype.width // 32


def fetch_page(kv: Cache, page: Int32, sRing: Pointer, sFull: Pointer, stage: Int32) -> None:
    """One thread calls it."""
    words = page_words(kv)
    source, target = cute.recast_ptr(kv.entries, dtype=Int32) + Int64(page) * words, sRing + stage * words
    cute.arch.mbarrier_arrive_and_expect_tx(sFull + stage, 4 * words)
    nvvm.cp_async_bulk_shared_cluster_global(
        cute.arch.map_dsmem_ptr(target, 0).llvm_ptr,
        source.llvm_ptr,
        (sFull + stage).llvm_ptr,
        Int32(4 * words).ir_value(),
    )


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


@cute.jit
def stage_queries(work: Work, sQ: Pointer, start: Int32, first: Int32, tiles: int, cfg: Config) -> None:
    """Sixteen threads a row. Rows beyond the request's last repeat it."""
    thread = cute.arch.thread_idx()[0]
    for tile in range_constexpr(tiles):
        row, column = 16 * tile + thread // 16, thread % 16 * 8
        source = start + cutlass.min(first + row, cfg.tokens * cfg.heads - 1)
        rQ = [load(work.absorbed + source * KV_RANK + column + 128 * i, 8) for i in range(4)]
        rUnrotated = load(work.q + source * QUERY + NOPE + column // 2, 4)
        for i in range_constexpr(4):
            store(sQ + row * PITCH + column + 128 * i, rQ[i])
        store(sQ + row * PITCH + KV_RANK + column // 2, rUnrotated)


def score(sQ: Pointer, sPage: Pointer, sScores: Pointer, scale: Float32, tiles: int) -> None:
    warp, lane = warp_index(), cute.arch.lane_idx()
    rScores = [[[Float32(0)] * 4 for _ in range(2)] for _ in range(tiles)]  # two chains each, to hide the MMA's latency
    for k in range(0, ENTRY, 32):
        b = ldmatrix(sPage + (8 * warp + lane % 8) * PITCH + k + lane // 8 * 8)
        for tile, half in ((tile, half) for tile in range(tiles) for half in range(2)):
            a = ldmatrix(sQ + (16 * tile + lane % 16) * PITCH + k + 16 * half + lane // 16 * 8)
            rScores[tile][half] = mma(rScores[tile][half], a, b[2 * half : 2 * half + 2])
    for i in range(2 * tiles):
        pair = sum(pack(chain[i % 2 * 2 : i % 2 * 2 + 2]) for chain in rScores[i // 2])
        store(sScores + (8 * i + lane // 4) * SCORE_PITCH + 8 * warp + lane % 4 * 2, pair * scale)


@cute.jit
def weigh(
    sScores: Pointer,
    sWeights: Pointer,
    sFactors: Pointer,
    rHighest: list[Float32],
    rWeight: list[Float32],
    seen: Int32,
    first: Int32,
    cfg: Config,
) -> tuple[list[Float32], list[Float32]]:
    """The running softmax. Warp w has rows w, w + 8, ..., and each lane the weight of its own two keys."""
    lane, highest, weight = cute.arch.lane_idx(), [], []
    for i in range_constexpr(len(rHighest)):
        row = 8 * i + warp_index()
        pair, visible = load(sScores + row * SCORE_PITCH + 2 * lane, 2), seen + (first + row) // cfg.heads
        scores = [Float32(cutlass.select_(2 * lane + j < visible, pair[j], -Float32.inf)) for j in range(2)]
        highest.append(cute.arch.fmax(rHighest[i], cute.arch.warp_reduction_max(cute.arch.fmax(*scores))))
        factor = cute.math.exp2(rHighest[i] - highest[i], fastmath=True)
        weights = cute.math.exp2(pack(scores) - highest[i], fastmath=True).to(BFloat16)
        weight.append(rWeight[i] * factor + Float32(weights[0]) + Float32(weights[1]))
        store(sWeights + row * SCORE_PITCH + 2 * lane, weights)
        if lane == 0:
            store(sFactors + row, Float32(factor))
    return highest, weight


def add_values(rSums: list[Accumulator], sWeights: Pointer, sFactors: Pointer, sPage: Pointer) -> list[Accumulator]:
    warp, lane, tiles = warp_index(), cute.arch.lane_idx(), len(rSums) // 8
    factors = [load(sFactors + 8 * i + lane // 4, 1)[0] for i in range(2 * tiles)]
    rSums = [[x * factors[i // 8 * 2 + j // 2] for j, x in enumerate(four)] for i, four in enumerate(rSums)]
    for k in range(0, PAGE, 16):
        a = [ldmatrix(sWeights + (16 * tile + lane % 16) * SCORE_PITCH + k + lane // 16 * 8) for tile in range(tiles)]
        for n in range(0, 8, 2):
            b = ldmatrix(sPage + (k + lane % 16) * PITCH + 64 * warp + 8 * (n + lane // 16), transposed=True)
            for tile, half in ((tile, half) for tile in range(tiles) for half in range(2)):
                rSums[8 * tile + n + half] = mma(rSums[8 * tile + n + half], a[tile], b[2 * half : 2 * half + 2])
    return rSums


@cute.jit
def write_partial(
    gPartial: Pointer, rSums: list[Accumulator], rHighest: list[Float32], rWeight: list[Float32], live: Int32
) -> None:
    warp, lane = warp_index(), cute.arch.lane_idx()
    for i in range_constexpr(len(rHighest)):
        weight = lane_sum(rWeight[i])
        if (8 * i + warp < live) & (lane == 0):
            store(gPartial + (8 * i + warp) * (KV_RANK + 4) + KV_RANK, [rHighest[i], weight])
        if 8 * i + lane // 4 < live:
            for n in range_constexpr(8):
                place = (8 * i + lane // 4) * (KV_RANK + 4) + 64 * warp + 8 * n + lane % 4 * 2
                store(gPartial + place, rSums[i // 2 * 8 + n][i % 2 * 2 : i % 2 * 2 + 2])


@cute.kernel
def merge(kv: Cache, work: Work, cfg: Constexpr[Config]) -> None:
    """A block has 128 columns of one head, and its warps share out the splits. A request of no length gives zeros."""
    quarter, head, row = cute.arch.block_idx()
    warp, lane, warps = warp_index(), cute.arch.lane_idx(), min(WARPS, splits(cfg))
    sParts = cutlass.memory.SmemAllocator().allocate_array(Float32, warps * 132, byte_alignment=16)
    scale, pitch = load(kv.scale, 1)[0], cfg.tokens * cfg.heads * (KV_RANK + 4)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    length = load(kv.lengths + row // cfg.tokens, 1)[0]
    used = (length + PAGE * pages_a_split(length, cfg) - 1) // (PAGE * pages_a_split(length, cfg))
    gFirst = (
        work.partial + row // cfg.tokens * splits(cfg) * pitch + (row % cfg.tokens * cfg.heads + head) * (KV_RANK + 4)
    )
    # All of a warp's loads go out together. One beyond the last split repeats it, and gets no weight.
    chosen = [warp + first for first in range(0, splits(cfg), warps)]
    gParts = [gFirst + cutlass.max(cutlass.min(split, used - 1), 0) * pitch for split in chosen]
    parts = [
        (load(at + KV_RANK, 2), load(at + 128 * quarter + 4 * lane, 4), split < used)
        for at, split in zip(gParts, chosen, strict=True)
    ]
    highest, weight, sums = combined(parts)
    store(sParts + warp * 132 + 4 * lane, sums)
    if lane == 0:
        store(sParts + warp * 132 + 128, [highest, weight])
    cute.arch.sync_threads()
    if warp == 0:
        _, weight, sums = combined(
            [(load(sParts + w * 132 + 128, 2), load(sParts + w * 132 + 4 * lane, 4), w < used) for w in range(warps)]
        )
        scale = Float32(cutlass.select_(used > 0, scale / weight, 0.0))
        gMerged = work.merged + (row * cfg.heads + head) * KV_RANK
        store(gMerged + 128 * quarter + 4 * lane, masked_product(pack([scale] * 4), sums))


def combined(parts: list[tuple[TensorSSA, TensorSSA, Boolean]]) -> tuple[Float32, Float32, TensorSSA]:
    """Of (greatest score and weight, sums, whether it counts)."""
    scores = [Float32(cutlass.select_(counts, facts[0], -1e30)) for facts, _, counts in parts]
    highest = scores[0]
    for other in scores[1:]:
        highest = cute.arch.fmax(highest, other)
    factors = [
        cute.math.exp2(x - highest, fastmath=True) * Float32(part[2]) for x, part in zip(scores, parts, strict=True)
    ]
    weight, sums = (
        sum(f * (part[1] if i else part[0][1]) for f, part in zip(factors, parts, strict=True)) for i in range(2)
    )
    return highest, Float32(weight), sums
