"""The stages of a skinny BF16 GEMM, x weight^T: each block streams a few rows of the weight through shared memory.

Every thread calls `set_up`, `load_weights` and `multiply`, and then `write_rows` or an epilogue of its own.

One warp copies weights, and starts before the PDL wait. A second copies x after it. The others multiply on the
tensor cores, with the weight as the 16-row operand, so one token costs no more than eight. A cluster splits K,
which keeps x's traffic below the weight's when there are many tokens. Block t % split gets every partial sum of
token t in its shared memory.

The weights of the first steps may be held in registers while x is awaited. That frees their stages, so HBM has more to
do between two launches, and leaves less to read once x is there.

On tcgen05, x is the 64-row operand. The first warp issues the MMAs, and four read the sums from tensor memory.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels import tcgen05
from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.cluster import init_mbarrier, store_async, wait_for_bytes
from warpsmith.kernels.gemm_tiling import SLAB, Tile
from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.mma import Accumulator, Fragment, ldmatrix, mma
from warpsmith.kernels.pipeline import Pipeline, consumer_release, consumer_wait, init_pipeline, producer_acquire
from warpsmith.kernels.tma import TensorMap, copy_tile, prefetch_tile
from warpsmith.kernels.tracing import Index, at_call_site
from warpsmith.kernels.warps import warp_index

VECTOR = 8  # BF16 values in 16 bytes


class Shared(NamedTuple):
    slabs: Pointer  # [stages, k_warps, m + tokens, SLAB]
    ring: Pipeline
    sums: Pointer  # [split * k_warps, own tokens, sum_pitch]
    sums_mbar: Pointer
    held_x: Pointer  # [held, k_warps, tokens, SLAB]
    held_mbar: Pointer  # on tcgen05: the MMAs have ended
    tensor: Pointer  # the address of the tensor memory


@at_call_site
@cute.jit
def set_up(tile: Tile) -> Shared:
    """Allocates shared memory, and initialises its mbarriers."""
    smem, thread = cutlass.memory.SmemAllocator(), cute.arch.thread_idx()[0]
    slabs = smem.allocate_array(BFloat16, tile.stages * tile.stage_size, byte_alignment=1024)
    held_x = slabs
    if const_expr(tile.held):
        held_x = smem.allocate_array(BFloat16, tile.held_x_size, byte_alignment=1024)
    sums = smem.allocate_array(Float32, tile.split * tile.k_warps * tile.part_size, byte_alignment=16)
    mbars = smem.allocate_array(Int64, 2 * tile.stages + 3)
    sums_mbar, held_mbar = mbars + 2 * tile.stages, mbars + 2 * tile.stages + 1
    tensor = cute.recast_ptr(held_mbar + 1, dtype=Int32)
    if const_expr(tile.tensor_columns):
        _allocate_columns(tensor, tile.tensor_columns)
    if const_expr(tile.held > 0 or tile.tensor_columns > 0) and thread == 0:
        cute.arch.mbarrier_init(held_mbar, 1)
    if const_expr(tile.split > 1) and thread == 0:
        own_tokens = (tile.rows + tile.split - 1 - cute.arch.block_idx()[0]) // tile.split
        init_mbarrier(sums_mbar, tile.split * tile.k_warps * own_tokens * tile.m * 4)
    ring = Pipeline(mbars, mbars + tile.stages, tile.stages)
    init_pipeline(ring, 2, 1 if tile.tensor_columns else tile.m_warps * tile.k_warps)
    cute.arch.sync_threads()
    if const_expr(tile.split > 1):
        cute.arch.cluster_arrive_relaxed()  # a block's shared memory exists only once it has started
    return Shared(slabs, ring, sums, sums_mbar, held_x, held_mbar, tensor)


@cute.jit
def _allocate_columns(sAddress: Pointer, columns: int) -> None:
    if warp_index() == 0:
        tcgen05.allocate_columns(sAddress, columns)


@at_call_site
def tear_down(s: Shared, tile: Tile) -> None:
    """For a block that has called `set_up`, and does not multiply."""
    if tile.tensor_columns:
        _free_columns(s.tensor, tile.tensor_columns)


@cute.jit
def _free_columns(sAddress: Pointer, columns: int) -> None:
    if warp_index() == 0:
        tcgen05.free_columns(load(sAddress, 1)[0], columns)


@at_call_site
@cute.jit
def load_weights(s: Shared, weight: TensorMap, index: Index, tile: Tile) -> None:
    """The last warp streams tile `index` of the weight."""
    first = cute.arch.block_idx()[0] * tile.steps * tile.k_warps
    if warp_index() == tile.m_warps * tile.k_warps + 1:
        for step in cutlass.range(tile.steps, unroll=1):
            if const_expr(tile.prefetched > 0) and step == tile.stages:
                for slab in cutlass.range(tile.prefetched * tile.k_warps, unroll=1):
                    prefetch_tile(weight, s.slabs, tile.m, (index, first + tile.stages * tile.k_warps + slab))
            _fill_stage(s, weight, index, first, step, tile, is_weight=True)


@at_call_site
def multiply(s: Shared, x: TensorMap, tile: Tile, first_slab: Index = 0) -> None:
    """`load_x`, `accumulate` and `reduce_sums`. Then every thread is behind the PDL wait, and may ask for a `total`."""
    load_x(s, x, tile, first_slab)
    warp = warp_index()
    reduce_sums(s, accumulate(s, warp, tile), warp, tile)


@at_call_site
@cute.jit
def load_x(s: Shared, x: TensorMap, tile: Tile, first_slab: Index = 0) -> None:
    """One warp passes the PDL wait, triggers the next launch, and streams x from column SLAB * first_slab on."""
    first = first_slab + cute.arch.block_idx()[0] * tile.steps * tile.k_warps
    if warp_index() == tile.m_warps * tile.k_warps:
        if const_expr(tile.held):
            with cute.arch.elect_one():
                for stage in range_constexpr(tile.held):
                    cute.arch.mbarrier_arrive(s.ring.full + stage)
                cute.arch.mbarrier_arrive_and_expect_tx(s.held_mbar, 2 * tile.held_x_size)
        cute.arch.griddepcontrol_wait()
        # Not before the wait: the launch after may rely on all but this one having ended.
        cute.arch.griddepcontrol_launch_dependents()
        for slab in range_constexpr(tile.held * tile.k_warps):
            copy_tile(x, s.held_x + slab * tile.tokens * SLAB, tile.tokens, (0, first + slab), s.held_mbar)
        for step in cutlass.range(tile.held, tile.steps, unroll=1):
            _fill_stage(s, x, 0, first, step, tile, is_weight=False)


def _fill_stage(
    s: Shared, source: TensorMap, index: Index, first: Index, step: Index, tile: Tile, is_weight: bool
) -> None:
    height, first_row = (tile.m, 0) if is_weight else (tile.tokens, tile.m)
    stage = producer_acquire(s.ring, step, tile.k_warps * height * SLAB * 2)
    for slab in range(tile.k_warps):
        to = s.slabs + stage * tile.stage_size + (slab * (tile.m + tile.tokens) + first_row) * SLAB
        copy_tile(source, to, height, (index, first + step * tile.k_warps + slab), s.ring.full + stage, once=is_weight)


def _corner(warp: Int32, tile: Tile) -> tuple[Int32, Int32]:
    """The warp's first row of the tile, and its slab of each stage. A warp that copies gets a slab beyond the last."""
    return warp % tile.m_warps * (tile.m // 16 // tile.m_warps) * 16, warp // tile.m_warps


@at_call_site
def accumulate(s: Shared, warp: Int32, tile: Tile) -> list[Accumulator]:
    """The main loop. It gives the warp's partial sums, by 16 rows of the weight and then by 8 tokens.

    On tcgen05 it gives none, and they are in tensor memory.
    """
    if not tile.tensor_columns:
        return _sums_in_registers(s, warp, tile)
    _issue_mmas(s, warp, tile)
    return []


@cute.jit
def _issue_mmas(s: Shared, warp: Int32, tile: Tile) -> None:
    if warp == 0:
        total = cute.arch.make_warp_uniform(load(s.tensor, 1)[0])
        first = tcgen05.smem_descriptor(s.slabs, 8 * 2 * SLAB, swizzled=True)
        for step in cutlass.range(tile.steps, unroll=1):
            stage = consumer_wait(s.ring, step)
            tcgen05.fence_after_sync()
            weight = first + stage * (tile.stage_size // VECTOR)  # a descriptor counts 16 bytes
            x = weight + tile.m * SLAB // VECTOR
            with cute.arch.elect_one():
                for k in range_constexpr(SLAB // 16):
                    tcgen05.mma_bf16(total, x + 2 * k, weight + 2 * k, tile.m, 1 if const_expr(k) else step)
                cute.nvgpu.tcgen05.commit(s.ring.empty + stage)
        with cute.arch.elect_one():
            cute.nvgpu.tcgen05.commit(s.held_mbar)


@cute.jit
def _sums_in_registers(s: Shared, warp: Int32, tile: Tile) -> list[Accumulator]:
    m_tiles, n_tiles = tile.m // 16 // tile.m_warps, tile.tokens // 8
    first_row, k_warp = _corner(warp, tile)
    rSums = [[Float32(0)] * 4 for _ in range(m_tiles * n_tiles)]
    if k_warp < tile.k_warps:
        slabs = s.slabs + k_warp * (tile.m + tile.tokens) * SLAB
        rHeld = []
        for early in range_constexpr(tile.held):
            consumer_wait(s.ring, early)
            rHeld.append(_weight_fragments(slabs + early * tile.stage_size + first_row * SLAB, m_tiles))
            _release(s, early, early, tile)
        if const_expr(tile.held):
            cute.arch.mbarrier_wait(s.held_mbar, 0)
        for early in range_constexpr(tile.held):
            sX = s.held_x + (early * tile.k_warps + k_warp) * tile.tokens * SLAB
            rSums = _multiply_slab(rSums, rHeld[early], _x_fragments(sX, n_tiles))
        for step in cutlass.range(tile.held, tile.steps, unroll=1):
            stage = consumer_wait(s.ring, step)
            slab = slabs + stage * tile.stage_size
            rX = _x_fragments(slab + tile.m * SLAB, n_tiles)
            rWeight = _weight_fragments(slab + first_row * SLAB, m_tiles)
            _release(s, step, stage, tile)
            rSums = _multiply_slab(rSums, rWeight, rX)
    return rSums


@cute.jit
def _release(s: Shared, step: Index, stage: Index, tile: Tile) -> None:
    if const_expr(tile.steps > tile.stages) and step + tile.stages < tile.steps:  # or it is not filled again
        consumer_release(s.ring, stage)


def _swizzled(start: Pointer, row: Int32, chunk: Int32) -> Pointer:
    """For a row whose low three bits are the lane's."""
    return start + row * SLAB + (chunk ^ cute.arch.lane_idx() & 7) * VECTOR


def _weight_fragments(sWeight: Pointer, m_tiles: int) -> list[list[Fragment]]:
    """By 16 columns, then by 16 rows."""
    lane = cute.arch.lane_idx()
    starts = [_swizzled(sWeight, lane & 15, 2 * k + (lane >> 4)) for k in range(4)]
    return [[ldmatrix(start + 16 * i * SLAB) for i in range(m_tiles)] for start in starts]


def _x_fragments(sX: Pointer, n_tiles: int) -> list[list[Fragment]]:
    """By 32 columns, then by 8 tokens."""
    lane = cute.arch.lane_idx()
    starts = [_swizzled(sX, lane & 7, 4 * half + (lane >> 3)) for half in range(2)]
    return [[ldmatrix(start + 8 * j * SLAB) for j in range(n_tiles)] for start in starts]


def _multiply_slab(
    rSums: list[Accumulator], rWeight: list[list[Fragment]], rX: list[list[Fragment]]
) -> list[Accumulator]:
    for k, column in enumerate(rWeight):
        factors = [(a, b[k % 2 * 2 : k % 2 * 2 + 2]) for a in column for b in rX[k // 2]]
        rSums = [mma(total, a, b) for total, (a, b) in zip(rSums, factors, strict=True)]
    return rSums


@at_call_site
@cute.jit
def reduce_sums(s: Shared, rSums: list[Accumulator], warp: Int32, tile: Tile) -> None:
    """Sends each partial sum to the block that finishes its token, and waits for this block's."""
    first_row, k_warp = _corner(warp, tile)
    if const_expr(tile.split > 1):
        cute.arch.cluster_wait()
    if k_warp < tile.k_warps:
        sPart = s.sums + (cute.arch.block_idx()[0] * tile.k_warps + k_warp) * tile.part_size
        if const_expr(tile.tensor_columns):
            _send_from_tensor_memory(s, sPart, warp, tile)
        else:
            _send_sums(rSums, sPart + first_row, s.sums_mbar, tile)
    cute.arch.sync_threads()
    tear_down(s, tile)
    if const_expr(tile.split > 1):
        wait_for_bytes(s.sums_mbar)


@cute.jit
def _send_from_tensor_memory(s: Shared, sPart: Pointer, warp: Int32, tile: Tile) -> None:
    token, quarter = 16 * warp + cute.arch.lane_idx(), load(s.tensor, 1)[0] + (32 * warp << 16)
    cute.arch.mbarrier_wait(s.held_mbar, 0)
    for column in cutlass.range(0, tile.m, 16, unroll=1):
        rRun, sRun = tcgen05.load_columns(quarter + column, 16), sPart + token // tile.split * tile.sum_pitch + column
        if (cute.arch.lane_idx() < 16) & (token < tile.rows):
            for i in range_constexpr(0, 16, 4):
                if const_expr(tile.split > 1):
                    store_async(sRun + i, s.sums_mbar, token % tile.split, rRun[i : i + 4])
                else:
                    store(sRun + i, rRun[i : i + 4])
    tcgen05.fence_before_sync()


@cute.jit
def _send_sums(rSums: list[Accumulator], sPart: Pointer, mbar: Pointer, tile: Tile) -> None:
    lane, n_tiles = cute.arch.lane_idx(), tile.tokens // 8
    for index in range_constexpr(2 * n_tiles):
        token = index // 2 * 8 + lane % 4 * 2 + index % 2
        if token < tile.rows:
            for i in range_constexpr(2 * len(rSums) // n_tiles):
                place = sPart + token // tile.split * tile.sum_pitch + 8 * i + lane // 4
                value = rSums[i // 2 * n_tiles + index // 2][i % 2 * 2 + index % 2]
                if const_expr(tile.split > 1):
                    store_async(place, mbar, token % tile.split, [value])
                else:
                    store(place, value)


def items(tile: Tile) -> int:
    """A block finishes this many runs of 8 columns. The last may be of a token that is not there."""
    return -(-tile.rows // tile.split) * tile.m // VECTOR


@at_call_site
def locate(item: Int32, tile: Tile) -> tuple[Int32, Int32]:
    """An item's token, and its first column in the tile."""
    return item // (tile.m // VECTOR) * tile.split + cute.arch.block_idx()[0], item % (tile.m // VECTOR) * VECTOR


@at_call_site
def total(s: Shared, token: Int32, column: Int32, tile: Tile) -> TensorSSA:
    """The FP32 results of one item."""
    first = s.sums + token // tile.split * tile.sum_pitch + column
    return tree_sum([load(first + part * tile.part_size, VECTOR) for part in range(tile.split * tile.k_warps)])


@at_call_site
@cute.jit
def write_rows(s: Shared, out: Pointer, index: Index, n: int, tile: Tile) -> None:
    """The plain epilogue: tile `index` of a dense result with `n` columns."""
    for item in range(cute.arch.thread_idx()[0], items(tile), tile.threads):
        token, column = locate(item, tile)
        if (token < tile.rows) & (index * tile.m + column < n):
            store(out + token * n + index * tile.m + column, total(s, token, column, tile))
