"""The library's skinny GEMM, with SiTU as its epilogue. A block has both the gates and the ups of its channels."""

from typing import Protocol

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr
from cutlass.cute import Pointer

from warpsmith.kernels import gemm
from warpsmith.kernels.gemm_tiling import Tile, choose_tile, launch_options
from warpsmith.kernels.helpers import store
from warpsmith.kernels.tma import TensorMap, paired_rows_map, row_major_map
from warpsmith.models.kimi_k3.device.situ import situ
from warpsmith.models.kimi_k3.shapes import HIDDEN


class Config(Protocol):
    rows: int
    width: int
    sms: int
    arch: str
    split: int
    ring_kb: int


def tile_for(cfg: Config, sms: int) -> Tile:
    """The tiles must divide the weight."""
    tile = choose_tile([2 * cfg.width], HIDDEN, cfg.rows, sms, cfg.split, cfg.ring_kb, arch=cfg.arch)
    return tile_for(cfg, sms - 1) if 2 * cfg.width % tile.m else tile


@cute.jit
def launch(x: Pointer, w_gate_up: Pointer, hidden: Pointer, cfg: Constexpr[Config], stream: CUstream) -> None:
    tile = tile_for(cfg, cfg.sms)
    maps = paired_rows_map(w_gate_up, cfg.width, HIDDEN, tile.m), row_major_map(x, cfg.rows, HIDDEN, tile.tokens)
    dense_up(*maps, hidden, cfg.width, tile).launch(**launch_options(tile, 2 * cfg.width // tile.m, stream))


@cute.kernel
def dense_up(weight: TensorMap, x: TensorMap, hidden: Pointer, width: Constexpr[int], tile: Constexpr[Tile]) -> None:
    s, index, half = gemm.set_up(tile), cute.arch.block_idx()[1], tile.m // 2
    gemm.load_weights(s, weight, index, tile)
    gemm.multiply(s, x, tile)
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        if (token < tile.rows) & (column < half):
            rHidden = situ(gemm.total(s, token, column, tile), gemm.total(s, token, column + half, tile))
            store(hidden + token * width + index * half + column, rHidden)
