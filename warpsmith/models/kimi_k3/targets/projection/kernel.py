"""A projection by the library's skinny GEMM: each block streams a few rows of the weight through shared memory.

The weights start to load before the PDL wait, and the first of them wait in registers. A cluster splits K.
On Blackwell they can wait in tensor memory, which holds far more.
"""

from typing import Protocol

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, const_expr
from cutlass.cute import Pointer

from warpsmith.kernels import gemm, resident_gemm
from warpsmith.kernels.gemm_tiling import SHARED_KB, Tile, choose_tile, launch_options
from warpsmith.kernels.tma import TensorMap, row_major_map
from warpsmith.kernels.warps import warp_index

HALF_SM_KB = 112  # a block within this shares its SM with the next launch's
HELD_REGISTERS = 64  # of a thread, for weights


class Config(Protocol):
    rows: int
    n: int
    k: int
    sms: int
    arch: str
    split: int
    ring_kb: int
    prefetch_kb: int
    resident: bool


def tile_for(cfg: Config) -> Tile:
    shape = [cfg.n], cfg.k, cfg.rows, cfg.sms, cfg.split
    tile = choose_tile(*shape, cfg.ring_kb, HELD_REGISTERS, cfg.prefetch_kb, cfg.arch)
    # With many tokens, x and the sums leave too little of half an SM for the weights.
    if not tile.tensor_columns and (cfg.rows > 32 or (cfg.rows > 16 and tile.shared_bytes > HALF_SM_KB * 1024)):
        return choose_tile(*shape, SHARED_KB)
    return tile


@cute.jit
def launch(x: Pointer, weight: Pointer, out: Pointer, cfg: Constexpr[Config], stream: CUstream) -> None:
    plan = resident_gemm.make_plan(cfg.rows, cfg.n, cfg.k, cfg.sms, cfg.ring_kb)
    if const_expr(cfg.resident and cfg.arch != "sm_90a" and plan.stages > 0):
        maps = row_major_map(weight, cfg.n, cfg.k, resident_gemm.M), row_major_map(x, cfg.rows, cfg.k, plan.tokens)
        resident(*maps, out, plan).launch(**resident_gemm.launch_options(plan, stream))
    else:
        tile = tile_for(cfg)
        maps = row_major_map(weight, cfg.n, cfg.k, tile.m), row_major_map(x, cfg.rows, cfg.k, tile.tokens)
        projection(*maps, out, cfg.n, tile).launch(**launch_options(tile, -(-cfg.n // tile.m), stream))


@cute.kernel
def resident(weight: TensorMap, x: TensorMap, out: Pointer, plan: Constexpr[resident_gemm.Plan]) -> None:
    resident_gemm.project(weight, x, out, plan)


@cute.kernel
def projection(weight: TensorMap, x: TensorMap, out: Pointer, n: Constexpr[int], tile: Constexpr[Tile]) -> None:
    s = gemm.set_up(tile)
    gemm.load_weights(s, weight, cute.arch.block_idx()[1], tile)
    gemm.load_x(s, x, tile)
    warp = warp_index()
    rSums = gemm.accumulate(s, warp, tile)
    gemm.reduce_sums(s, rSums, warp, tile)
    gemm.write_rows(s, out, cute.arch.block_idx()[1], n, tile)
