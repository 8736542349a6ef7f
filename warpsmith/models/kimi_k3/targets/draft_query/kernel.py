"""Two launches. The first is the skinny GEMM, with a ring so large that it fills up during the all-reduce before it.

In the second, a block takes 16 columns of the query for 8 rows, and its warps share out K. One more block takes those
rows' keys. The weights wait in registers from before the PDL wait. The norm's scale is applied after the product, so
the sum of squares and the partial sums cross the warps together, at the only barrier.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels import gemm
from warpsmith.kernels.arithmetic import fast_rsqrt, fused_dot, tree_sum
from warpsmith.kernels.gemm_tiling import Tile, choose_tile, launch_options
from warpsmith.kernels.helpers import lane_sum, load, scalars, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mma import fragment_product, row_fragments
from warpsmith.kernels.tma import TensorMap, row_major_map
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.shapes import ENTRY, EPS, HIDDEN, KV_RANK, Q_RANK

VECTOR = 8  # BF16 values in 16 bytes
LATENTS = Q_RANK + ENTRY
HELD_REGISTERS = 96  # of a thread; with the ring they hold all its weights, for up to 8 rows
COLUMNS, ROWS = 16, 8  # of a block, as of an MMA
LIFT = 512.0  # above any scale of the norm, so that nothing is rounded as a subnormal unless its normed value is one


class Config(Protocol):
    rows: int
    n: int
    sms: int
    ring_kb: int
    warps: int


class Operands(NamedTuple):
    x: Pointer
    w_latents: Pointer
    latents: Pointer
    q_norm: Pointer
    kv_norm: Pointer
    w_query: Pointer
    query: Pointer
    key: Pointer


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[Config], stream: CUstream) -> None:
    g = Operands(*(getattr(buffers, name) for name in Operands._fields))
    tile = choose_tile([LATENTS], HIDDEN, cfg.rows, cfg.sms, 2, cfg.ring_kb, HELD_REGISTERS)
    maps = row_major_map(g.w_latents, LATENTS, HIDDEN, tile.m), row_major_map(g.x, cfg.rows, HIDDEN, tile.tokens)
    project(*maps, g.latents, tile).launch(**launch_options(tile, -(-LATENTS // tile.m), stream))
    grid = cfg.n // COLUMNS + 1, -(-cfg.rows // ROWS), 1
    draft_query(g, cfg).launch(**overlapped(grid, 32 * cfg.warps, stream))


@cute.kernel
def project(weight: TensorMap, x: TensorMap, latents: Pointer, tile: Constexpr[Tile]) -> None:
    """A thread finishes single elements, which takes an eighth of the code that `gemm.write_rows` does."""
    s, (part, index, _) = gemm.set_up(tile), cute.arch.block_idx()
    gemm.load_weights(s, weight, index, tile)
    gemm.multiply(s, x, tile)
    for item in cutlass.range(cute.arch.thread_idx()[0], -(-tile.rows // tile.split) * tile.m, tile.threads, unroll=1):
        token, column = item // tile.m * tile.split + part, index * tile.m + item % tile.m
        if (token < tile.rows) & (column < LATENTS):
            sFirst = s.sums + item // tile.m * tile.sum_pitch + item % tile.m
            parts = [load(sFirst + i * tile.part_size, 1)[0] for i in range(tile.split * tile.k_warps)]
            store(latents + token * LATENTS + column, tree_sum(parts))


@cute.kernel
def draft_query(g: Operands, cfg: Constexpr[Config]) -> None:
    tile, group, _ = cute.arch.block_idx()
    smem = cutlass.memory.SmemAllocator()
    sSums = smem.allocate_array(Float32, ROWS * COLUMNS * cfg.warps, byte_alignment=16)
    sSquares = smem.allocate_array(Float32, ROWS * cfg.warps, byte_alignment=16)
    if tile < cfg.n // COLUMNS:
        multiply(g, tile * COLUMNS, group * ROWS, sSums, sSquares, cfg)
        cute.arch.sync_threads()
        finish(g, tile * COLUMNS, group * ROWS, sSums, sSquares, cfg)
    else:
        norm_key(g, group * ROWS, cfg)


@cute.jit
def multiply(
    g: Operands, first_column: Int32, first_row: Int32, sSums: Pointer, sSquares: Pointer, cfg: Constexpr[Config]
) -> None:
    """Leaves each warp's partial sums and squares in shared memory."""
    warp, lane, width = warp_index(), cute.arch.lane_idx(), Q_RANK // cfg.warps
    gWeight = g.w_query + (first_column + lane // 4) * Q_RANK + warp * width
    rUpper, rLower = (row_fragments(gWeight + half * 8 * Q_RANK, width) for half in range(2))
    own, steps = warp * width + lane % 4 * VECTOR, range(0, width, 4 * VECTOR)  # as in `row_fragments`
    rNorm = [load(g.q_norm + own + k, VECTOR).to(Float32) * LIFT for k in steps]
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    gRow = g.latents + cutlass.min(first_row + lane // 4, cfg.rows - 1) * LATENTS
    rX = [load(gRow + own + k, VECTOR).to(Float32) for k in steps]
    rWeighted = [scalars((x * norm).to(BFloat16).bitcast(Int32)) for x, norm in zip(rX, rNorm, strict=True)]
    rSums, square = fragment_product(rUpper, rLower, rWeighted), lane_sum(fused_dot(rX, rX), 4)
    for i in range_constexpr(4):
        store(sSums + (warp * ROWS + lane % 4 * 2 + i % 2) * COLUMNS + i // 2 * 8 + lane // 4, rSums[i])
    if lane % 4 == 0:
        store(sSquares + lane // 4 * cfg.warps + warp, square)


@cute.jit
def finish(
    g: Operands, first_column: Int32, first_row: Int32, sSums: Pointer, sSquares: Pointer, cfg: Constexpr[Config]
) -> None:
    thread = cute.arch.thread_idx()[0]
    row = thread // COLUMNS
    if row < cutlass.min(ROWS, cfg.rows - first_row):
        total = tree_sum([load(sSums + warp * ROWS * COLUMNS + thread, 1)[0] for warp in range(cfg.warps)])
        scale = fast_rsqrt(tree_sum(scalars(load(sSquares + row * cfg.warps, cfg.warps))) / Q_RANK + EPS)
        store(g.query + (first_row + row) * cfg.n + first_column + thread % COLUMNS, total * (scale / LIFT))


@cute.jit
def norm_key(g: Operands, first_row: Int32, cfg: Constexpr[Config]) -> None:
    """A warp takes a row."""
    warp, count = warp_index(), KV_RANK // 32
    row, column = first_row + warp, cute.arch.lane_idx() * count
    rNorm = load(g.kv_norm + column, count)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if (warp < ROWS) & (row < cfg.rows):
        rX = load(g.latents + row * LATENTS + Q_RANK + column, count).to(Float32)
        scale = fast_rsqrt(lane_sum(fused_dot([rX], [rX])) / KV_RANK + EPS)
        store(g.key + row * KV_RANK + column, rX * scale * rNorm.to(Float32))
