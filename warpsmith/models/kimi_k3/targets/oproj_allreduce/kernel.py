"""Output projection, all-reduce and AttnRes, in two launches that overlap.

The GEMM sends its BF16 partial sums straight into the mailboxes of the library's all-reduce. The second launch mixes
the saved blocks while they are on their way.
"""

from typing import Protocol

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Int32, Int64, const_expr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels import all_reduce, gemm
from warpsmith.kernels.all_reduce import AllReduce
from warpsmith.kernels.gemm_tiling import Tile, choose_tile, launch_options
from warpsmith.kernels.mailbox import Mailbox, receive
from warpsmith.kernels.mma import sum_vectors
from warpsmith.kernels.tma import TensorMap, row_major_map
from warpsmith.models.kimi_k3.device import residual
from warpsmith.models.kimi_k3.shapes import HIDDEN

HELD_REGISTERS = 96  # all of a TP16 weight


class Config(residual.Config, Protocol):
    ranks: int
    k: int
    sms: int
    arch: str
    one_shot_kb: int
    ring_kb: int


@cute.jit
def launch(
    x: Pointer,
    weight: Pointer,
    prefix: Pointer,
    blocks: Pointer,
    norm_weight: Pointer,
    qk_weight: Pointer,
    output_weight: Pointer,
    out: Pointer,
    mailbox: Pointer,
    mailbox_multicast: Pointer,
    mailbox_peers: Pointer,
    rank: Int64,
    cfg: Constexpr[Config],
    stream: CUstream,
) -> None:
    sums = Mailbox(mailbox, mailbox_multicast, mailbox_peers, rank)
    how = AllReduce(cfg.ranks, cfg.rows, HIDDEN, cfg.ranks * cfg.rows * HIDDEN * 2 > cfg.one_shot_kb * 1024)
    tile = choose_tile([HIDDEN], cfg.k, cfg.rows, cfg.sms, 1, cfg.ring_kb, HELD_REGISTERS, arch=cfg.arch)
    maps = row_major_map(weight, HIDDEN, cfg.k, tile.m), row_major_map(x, cfg.rows, cfg.k, tile.tokens)
    project(*maps, sums, how, tile).launch(**launch_options(tile, -(-HIDDEN // tile.m), stream))
    g = residual.Operands(prefix, prefix, blocks, norm_weight, qk_weight, output_weight, out, residual.place_of(cfg))
    add_and_mix(g, sums, how, cfg.write_index >= 0).launch(**residual.launch_options(cfg.rows, stream))


@cute.kernel
def project(weight: TensorMap, x: TensorMap, sums: Mailbox, how: Constexpr[AllReduce], tile: Constexpr[Tile]) -> None:
    s, index = gemm.set_up(tile), cute.arch.block_idx()[1]
    gemm.load_weights(s, weight, index, tile)
    sums = all_reduce.with_near_peers(sums, how)
    gemm.multiply(s, x, tile)
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        if index * tile.m + column < HIDDEN:
            all_reduce.publish(sums, token, index * tile.m + column, gemm.total(s, token, column, tile), how)


@cute.kernel
def add_and_mix(g: residual.Operands, sums: Mailbox, how: Constexpr[AllReduce], saves: Constexpr[bool]) -> None:
    """It polls in place of the PDL wait."""
    saved = residual.mix_saved(g, residual.set_up(g), cute.arch.block_idx()[1])
    rDelta = collect(sums, saved.row, saved.column, how)
    rOut, rPrefix = residual.mix_prefix(saved, rDelta)
    residual.write_results(g, saved, rOut, rPrefix)
    if const_expr(saves):
        residual.save_block(g, saved, rPrefix)
    cute.arch.griddepcontrol_wait()  # so that the end of this launch stands for the one before too


def collect(sums: Mailbox, row: Int32, column: Int32, how: AllReduce) -> TensorSSA:
    """The whole sum of these 8 columns. In one shot every lane has all the parts, so the tensor cores can add them."""
    if how.two_shot:
        return all_reduce.collect(sums, row, column, residual.VECTOR, how)
    return sum_vectors(receive(sums.own + row * HIDDEN + column, how.ranks, how.rows * HIDDEN)).to(BFloat16)
