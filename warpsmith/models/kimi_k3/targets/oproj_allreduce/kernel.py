"""Output projection, all-reduce and AttnRes, in two launches that overlap.

The GEMM sends its BF16 partial sums into mailboxes, where the data is its own flag. One-shot: it multicasts them,
and every rank adds all of them. Two-shot: it sends each column to the rank that owns it, which adds them and
multicasts the sum; that takes a second hop, and 2 / ranks of the traffic. Ranks are added in order, so all get the
same bits. A reader re-arms what it has read.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Int32, Int64, const_expr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels import gemm
from warpsmith.kernels.gemm_tiling import Tile, choose_tile, launch_options
from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.mailbox import Mailbox, mailbox_of, receive, receive_sum, send
from warpsmith.kernels.mma import sum_vectors
from warpsmith.kernels.tma import TensorMap, row_major_map
from warpsmith.models.kimi_k3.device import residual
from warpsmith.models.kimi_k3.shapes import HIDDEN, MAX_ROWS

HELD_REGISTERS = 96  # all of a TP16 weight


class Config(residual.Config, Protocol):
    ranks: int
    k: int
    sms: int
    one_shot_kb: int
    ring_kb: int


class AllReduce(NamedTuple):
    ranks: int
    two_shot: bool
    owned: int  # columns that a rank adds up in two shots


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
    how = AllReduce(cfg.ranks, cfg.ranks * cfg.rows * HIDDEN * 2 > cfg.one_shot_kb * 1024, HIDDEN // cfg.ranks)
    tile = choose_tile([HIDDEN], cfg.k, cfg.rows, cfg.sms, 1, cfg.ring_kb, HELD_REGISTERS)
    maps = row_major_map(weight, HIDDEN, cfg.k, tile.m), row_major_map(x, cfg.rows, cfg.k, tile.tokens)
    project(*maps, sums, how, tile).launch(**launch_options(tile, -(-HIDDEN // tile.m), stream))
    g = residual.Operands(prefix, prefix, blocks, norm_weight, qk_weight, output_weight, out, residual.place_of(cfg))
    add_and_mix(g, sums, how, cfg.write_index >= 0).launch(**residual.launch_options(cfg.rows, stream))


@cute.kernel
def project(weight: TensorMap, x: TensorMap, sums: Mailbox, how: Constexpr[AllReduce], tile: Constexpr[Tile]) -> None:
    s, index = gemm.set_up(tile), cute.arch.block_idx()[1]
    gemm.load_weights(s, weight, index, tile)
    if const_expr(how.two_shot):  # the peers' addresses would cost a trip to memory between the sums and the sends
        sPeers = cutlass.memory.SmemAllocator().allocate_array(Int64, how.ranks)
        thread = cute.arch.thread_idx()[0]
        if thread < how.ranks:
            store(sPeers + thread, load(sums.peers + thread, 1))
        sums = sums._replace(peers=sPeers)
    gemm.multiply(s, x, tile)
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        if index * tile.m + column < HIDDEN:
            publish(sums, token, index * tile.m + column, gemm.total(s, token, column, tile), how)


def publish(sums: Mailbox, row: Int32, column: Int32, values: TensorSSA, how: AllReduce) -> None:
    """This rank's part of 8 columns. A mailbox is [ranks, MAX_ROWS, HIDDEN], or in two shots `owned` wide."""
    if how.two_shot:
        owner = mailbox_of(sums, column // how.owned)
        send(owner + (sums.rank * MAX_ROWS + row) * how.owned + column % how.owned, values.to(BFloat16))
    else:
        send(sums.multicast + (sums.rank * MAX_ROWS + row) * HIDDEN + column, values.to(BFloat16), multicast=True)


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


@cute.jit
def collect(sums: Mailbox, row: Int32, column: Int32, how: AllReduce) -> TensorSSA:
    """The whole sum of these 8 columns. All the threads of the row's cluster call it."""
    if const_expr(not how.two_shot):
        return sum_vectors(receive(sums.own + row * HIDDEN + column, how.ranks, MAX_ROWS * HIDDEN)).to(BFloat16)
    gathered = (MAX_ROWS + row) * HIDDEN
    thread, share = cute.arch.thread_idx()[0], how.owned // residual.CLUSTER
    if thread * residual.VECTOR < share:
        mine = cute.arch.block_idx()[0] * share + thread * residual.VECTOR
        total = receive_sum(sums.own + row * how.owned + mine, how.ranks, MAX_ROWS * how.owned)
        send(sums.multicast + gathered + sums.rank * how.owned + mine, total.to(BFloat16), multicast=True)
    return receive(sums.own + gathered + column)[0]
