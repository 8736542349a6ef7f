"""Output projection, all-reduce and AttnRes, in two launches that overlap.

The GEMM sends its BF16 partial sums into mailboxes, where the data is its own flag. One-shot: it multicasts them,
and every rank adds all of them. Two-shot: it sends each column to the rank that owns it, which adds them and
multicasts the sum; that takes a second hop, and 2 / ranks of the traffic. Ranks are added in order, so all get the
same bits. A reader re-arms what it has read. Two mailboxes take turns: no rank can send into this one again before
it has heard from everyone in the call between, and so before they have all re-armed it.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int64, const_expr
from cutlass.cute import Pointer

from warpsmith.kernels.hardware_ops import Box, matrix_box, receive, send
from warpsmith.kernels.helpers import fast_exp, fused_dot, load, store, tree_sum
from warpsmith.models.kimi_k3.targets.attn_res import kernel as residual
from warpsmith.models.kimi_k3.targets.projection import kernel as gemm

HIDDEN, MAX_ROWS, SAVED_BLOCKS, VECTOR = 7168, 64, 8, 8
CLUSTER = 7  # blocks that share a row
HELD_REGISTERS = 96  # all of a TP16 weight


class Mailbox(NamedTuple):
    own: Pointer
    everyones: Pointer
    peers: Pointer
    rank: Int64


class Residual(NamedTuple):
    prefix: Pointer
    blocks: Pointer
    norm_weight: Pointer
    qk_weight: Pointer
    output_weight: Pointer
    out: Pointer


class Row(NamedTuple):
    """How a cluster holds a row, in the terms of attn_res."""

    hidden: int
    vectors: int = 1
    cluster: int = CLUSTER


class Reduction(NamedTuple):
    """Of rows `width` wide. With one rank, the mailbox holds the finished sum."""

    width: int
    ranks: int
    two_shot: bool


def reduction(width: int, cfg: Any) -> Reduction:
    return Reduction(width, cfg.ranks, cfg.ranks * cfg.rows * width * 2 > cfg.one_shot_kb * 1024)


@cute.jit
def launch(
    x: Pointer, weight: Pointer, prefix: Pointer, blocks: Pointer, norm_weight: Pointer, qk_weight: Pointer,
    output_weight: Pointer, out: Pointer, mailbox: Pointer, mailbox_multicast: Pointer, mailbox_peers: Pointer,
    rank: Int64, cfg: Constexpr, stream: CUstream,
) -> None:  # fmt: skip
    box, how = Mailbox(mailbox, mailbox_multicast, mailbox_peers, rank), reduction(HIDDEN, cfg)
    tile = gemm.plan([HIDDEN], cfg.k, cfg.rows, cfg.sms, 1, cfg.ring_kb, HELD_REGISTERS)
    factors = matrix_box(weight, HIDDEN, cfg.k, tile.m), matrix_box(x, cfg.rows, cfg.k, tile.tokens)
    project(*factors, box, how, tile).launch(**gemm.geometry(tile, -(-HIDDEN // tile.m), stream))
    buffers = Residual(prefix, blocks, norm_weight, qk_weight, output_weight, out)
    add_and_mix(buffers, box, how, cfg).launch(**row_geometry(HIDDEN, cfg.rows, stream))


def row_geometry(width: int, rows: int, stream: CUstream) -> dict[str, Any]:
    shape = {"grid": (CLUSTER, rows, 1), "block": (width // VECTOR // CLUSTER, 1, 1), "cluster": (CLUSTER, 1, 1)}
    return {**shape, "stream": stream, "use_pdl": True}


@cute.kernel
def project(weight: Box, x: Box, box: Mailbox, how: Constexpr, tile: Constexpr) -> None:
    ring, index = gemm.make_ring(tile), cute.arch.block_idx()[1]
    gemm.fetch(ring, weight, index, tile, True)
    if const_expr(how.two_shot):  # the peers' addresses would cost a trip to memory between the sums and the sends
        sPeers = cutlass.memory.SmemAllocator().allocate_array(Int64, how.ranks)
        thread = cute.arch.thread_idx()[0]
        if thread < how.ranks:
            store(sPeers + thread, load(box.peers + thread, 1))
        box = box._replace(peers=sPeers)
    gemm.multiply(ring, x, tile)
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        if index * tile.m + column < HIDDEN:
            publish(box, token, index * tile.m + column, gemm.total(ring, token, column, tile), how)


def publish(box: Mailbox, row: Any, column: Any, values: cute.TensorSSA, how: Reduction) -> None:
    """This rank's part of 8 columns."""
    if how.two_shot:
        send_to_owner(box, row, column, values, how.width // how.ranks)
    else:
        send(box.everyones + (box.rank * MAX_ROWS + row) * how.width + column, values.to(BFloat16), multicast=True)


def mailbox_of(box: Mailbox, rank: Any) -> Pointer:
    return cute.make_ptr(BFloat16, load(box.peers + rank, 1)[0], cutlass.AddressSpace.gmem, assumed_align=16)


def send_to_owner(box: Mailbox, row: Any, column: Any, values: cute.TensorSSA, owned: int) -> None:
    """Its mailbox is [ranks, MAX_ROWS, owned]."""
    theirs = mailbox_of(box, column // owned)
    send(theirs + (box.rank * MAX_ROWS + row) * owned + column % owned, values.to(BFloat16))


def sum_of_ranks(first: Pointer, ranks: int, width: int) -> cute.TensorSSA:
    return sum(part.to(Float32) for part in receive(first, ranks, MAX_ROWS * width))


@cute.jit
def collect(box: Mailbox, row: Any, column: Any, how: Constexpr) -> cute.TensorSSA:
    """The whole sum of these 8 columns. All the threads of the row's cluster call it."""
    if const_expr(not how.two_shot):
        return sum_of_ranks(box.own + row * how.width + column, how.ranks, how.width).to(BFloat16)
    owned, gathered = how.width // how.ranks, (MAX_ROWS + row) * how.width
    thread, share = cute.arch.thread_idx()[0], owned // CLUSTER
    if thread * VECTOR < share:
        mine = cute.arch.block_idx()[0] * share + thread * VECTOR
        total = sum_of_ranks(box.own + row * owned + mine, how.ranks, owned)
        send(box.everyones + gathered + box.rank * owned + mine, total.to(BFloat16), multicast=True)
    return receive(box.own + gathered + column)[0]


@cute.kernel
def add_and_mix(g: Residual, box: Mailbox, how: Constexpr, cfg: Constexpr) -> None:
    """It polls in place of the PDL wait. The launch before triggers after its own wait, so all older data is there."""
    part, row, _ = cute.arch.block_idx()
    thread = part * (HIDDEN // VECTOR // CLUSTER) + cute.arch.thread_idx()[0]
    column, warp, shape = thread * VECTOR, thread // 32, Row(HIDDEN)
    smem = cutlass.memory.SmemAllocator()
    saved_board = residual.make_board(smem, 2 * cfg.num_blocks, shape)
    new_board = residual.make_board(smem, 4, shape)
    sSquares = smem.allocate_array(Float32, residual.warps_per_row(shape), byte_alignment=16)
    cute.arch.cluster_arrive_relaxed()
    cute.arch.griddepcontrol_launch_dependents()
    gBlocks, gPrefix = g.blocks + row * SAVED_BLOCKS * HIDDEN + column, g.prefix + row * HIDDEN + column
    rDirection = [load(g.norm_weight + column, VECTOR).to(Float32) * load(g.qk_weight + column, VECTOR).to(Float32)]
    rWeight = load(g.output_weight + column, VECTOR)
    rBlocks = [[load(gBlocks + j * HIDDEN, VECTOR).to(Float32)] for j in range(cfg.num_blocks)]
    rOld = load(gPrefix, VECTOR).to(Float32) if const_expr(cfg.has_prefix) else 0.0
    cute.arch.cluster_wait()

    # The saved blocks are mixed while the sums are on their way. That leaves a softmax of two sources.
    pairs = residual.products(cfg.num_blocks, False)
    saved_weights, _, saved_logit = residual.weigh(rBlocks, rDirection, pairs, saved_board, warp, shape)
    rSaved = residual.mix(rBlocks, saved_weights)

    rPrefix = (collect(box, row, column, how).to(Float32) + rOld).to(BFloat16)
    rNew = [rPrefix.to(Float32)]
    factors = [(rNew, rDirection), (rNew, rNew), (rNew, rSaved), (rSaved, rSaved)]
    dot, square, crossed, saved_square = residual.row_sums(
        [fused_dot(*each) for each in factors], new_board, warp, shape
    )
    new_logit = residual.logit(dot, square, shape)
    weights = [fast_exp(x - cute.arch.fmax(saved_logit, new_logit)) for x in (saved_logit, new_logit)]
    rMix = residual.mix([rSaved, rNew], weights)
    gram = {(0, 0): saved_square, (0, 1): crossed, (1, 1): square}
    denominator = weights[0] * tree_sum(saved_weights) + weights[1]
    scale = residual.norm_scale(residual.mix_square(rMix, weights, gram, sSquares, warp, shape), denominator, shape)
    store(g.out + row * HIDDEN + column, rMix[0] * rWeight.to(Float32) * scale)
    store(gPrefix, rPrefix)
    if const_expr(cfg.write_index >= 0):
        store(gBlocks + cfg.write_index * HIDDEN, rPrefix)
    cute.arch.griddepcontrol_wait()  # so that the end of this launch stands for the one before too
