"""The stages of MLA's attention on tcgen05, over an E4M3 cache.

A tile of 128 keys is the first operand of both products, just as TMA left it: scores = keys queries^T, and then
sums += latents^T weights. The queries and the weights are the columns, two E4M3 terms for each. One warp streams the
tiles, one issues the first product and one the second. The others are the workers of `mla_softmax`.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8, range_constexpr
from cutlass.cute import Pointer
from cutlass.cute.nvgpu import cpasync

from warpsmith.kernels import tcgen05, tcgen05_fp8
from warpsmith.kernels.helpers import load
from warpsmith.kernels.tcgen05_fp8 import DEPTH, matrix_descriptor, mma_e4m3
from warpsmith.kernels.tma import EVICT_FIRST, TensorMap, prefetch_bytes, prefetch_map
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.device import mla_splits
from warpsmith.models.kimi_k3.device.mla_splits import UNIT, Cache, Plan, Share
from warpsmith.models.kimi_k3.shapes import ENTRY, KV_RANK, PAGE

TILE, STAGES = 2 * PAGE, 2
CHUNK, TAIL = 128, ENTRY - KV_RANK  # bytes of a row in shared memory: four chunks of latents, then the other values
CHUNKS, COLUMNS = KV_RANK // CHUNK, 2 * UNIT  # a unit's columns
CACHE_PAGES = 1 << 18  # at most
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
    full: Pointer  # an mbarrier for each stage: its tile has come
    summed: Pointer  # likewise: the second product is done, which frees the stage and the weights
    scored: Pointer  # the first product is done
    scores_read: Pointer  # every thread of the block's units arrives at this and the next
    weighed: Pointer
    staged: Pointer  # every worker arrives, once the queries are in place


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
    barriers = [mbars + first for first in (0, STAGES, *range(2 * STAGES, 2 * STAGES + 4))]
    return Shared(*operands, *floats, *[smem.allocate_array(Int32, 1), *barriers])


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
        tcgen05.allocate_columns(s.tensor, tensor_columns(plan))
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
        prefetch_bytes(kv.entries + Int64(numbers) * (PAGE * ENTRY), PAGE * ENTRY, once=True)


def wait_for_sums(s: Shared, step: Int32) -> None:
    cute.arch.mbarrier_wait(s.summed + (step & 1), step >> 1 & 1)
    tcgen05.fence_after_sync()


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
