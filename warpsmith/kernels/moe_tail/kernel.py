"""The end of the MoE, in three launches that overlap, with two hops between the ranks on the path.

1. A cluster a row adds the row's 16 experts, all-reduces the latent, and normalizes it. It also sends the shared
   expert's partial sums to the ranks that own their columns, so that hop is off the path.
2. The GEMM makes this rank's columns of the up projection, adds the shared sums, and multicasts the result.
3. The next layer's AttnRes polls for it.

The mailboxes follow oproj_allreduce's protocol.
"""

from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int64, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels.attn_res.kernel import inverse_rms
from warpsmith.kernels.hardware_ops import Box, matrix_box, send
from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.oproj_allreduce import kernel as ranks
from warpsmith.kernels.oproj_allreduce.kernel import CLUSTER, HIDDEN, VECTOR, Mailbox
from warpsmith.kernels.projection import kernel as gemm

LATENT, TOP = 3584, 16


@cute.jit
def launch(
    routed: Pointer, shares: Pointer, shared: Pointer, latent_norm: Pointer, w_up: Pointer, normed: Pointer,
    prefix: Pointer, blocks: Pointer, norm_weight: Pointer, qk_weight: Pointer, output_weight: Pointer, out: Pointer,
    latents: Pointer, latents_multicast: Pointer, latents_peers: Pointer, sums: Pointer, sums_multicast: Pointer,
    sums_peers: Pointer, rank: Int64, cfg: Constexpr, stream: CUstream,
) -> None:  # fmt: skip
    latent_box, sum_box = (
        Mailbox(latents, latents_multicast, latents_peers, rank),
        Mailbox(sums, sums_multicast, sums_peers, rank),
    )
    reduce_latent(routed, shares, shared, latent_norm, normed, latent_box, sum_box, cfg).launch(
        **ranks.row_geometry(LATENT, cfg.rows, stream)
    )
    owned = HIDDEN // cfg.ranks
    tile = gemm.plan([owned], LATENT, cfg.rows, cfg.sms, cfg.split, cfg.ring_kb)
    factors = matrix_box(w_up, owned, LATENT, tile.m), matrix_box(normed, cfg.rows, LATENT, tile.tokens)
    project_up(*factors, sum_box, cfg.ranks, tile).launch(**gemm.geometry(tile, -(-owned // tile.m), stream))
    residual = ranks.Residual(prefix, blocks, norm_weight, qk_weight, output_weight, out)
    finished = Mailbox(sums + ranks.MAX_ROWS * HIDDEN, sums_multicast, sums_peers, rank)
    ranks.add_and_mix(residual, finished, ranks.Reduction(HIDDEN, 1, False), cfg).launch(
        **ranks.row_geometry(HIDDEN, cfg.rows, stream)
    )


@cute.kernel
def reduce_latent(
    routed: Pointer, shares: Pointer, shared: Pointer, weight: Pointer, normed: Pointer, latent_box: Mailbox,
    sum_box: Mailbox, cfg: Constexpr,
) -> None:  # fmt: skip
    part, row, _ = cute.arch.block_idx()
    thread = part * (LATENT // VECTOR // CLUSTER) + cute.arch.thread_idx()[0]
    column, how = thread * VECTOR, ranks.reduction(LATENT, cfg)
    sSquares = cutlass.memory.SmemAllocator().allocate_array(Float32, 16, byte_alignment=16)
    cute.arch.cluster_arrive_relaxed()  # a block's shared memory exists only once it has started
    rWeight = load(weight + column, VECTOR)
    cute.arch.cluster_wait()
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    rShared = [load(shared + row * HIDDEN + half * LATENT + column, VECTOR) for half in range(2)]
    ranks.publish(latent_box, row, column, expert_sum(routed, shares, row, column), how)
    for half in range_constexpr(2):
        ranks.send_to_owner(sum_box, row, half * LATENT + column, rShared[half], HIDDEN // cfg.ranks)
    rLatent = ranks.collect(latent_box, row, column, how).to(Float32)
    scale = inverse_rms([rLatent], sSquares, thread // 32, ranks.Row(LATENT))
    store(normed + row * LATENT + column, rLatent * scale * rWeight.to(Float32))


def expert_sum(routed: Pointer, shares: Pointer, row: Any, column: Any) -> cute.TensorSSA:
    rShares = load(shares + row * TOP, TOP)
    return sum(rShares[j] * load(routed + (row * TOP + j) * LATENT + column, VECTOR).to(Float32) for j in range(TOP))


@cute.kernel
def project_up(weight: Box, normed: Box, box: Mailbox, count: Constexpr, tile: Constexpr) -> None:
    ring, index, owned = gemm.make_ring(tile), cute.arch.block_idx()[1], HIDDEN // count
    gemm.fetch(ring, weight, index, tile, True)
    gemm.multiply(ring, normed, tile)
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        mine = index * tile.m + column
        if (token < tile.rows) & (mine < owned):
            total = gemm.total(ring, token, column, tile) + ranks.sum_of_ranks(
                box.own + token * owned + mine, count, owned
            )
            place = (ranks.MAX_ROWS + token) * HIDDEN + box.rank * owned + mine
            send(box.everyones + place, total.to(BFloat16), multicast=True)
