"""Upstream's MoE tail at TP8 from 5 rows: all-reduce, norm, up projection and shared sum.

The experts have summed their results and multicast them, and a side stream has sent the shared expert's.
"""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.shapes import EPS, HIDDEN, LATENT
from warpsmith.models.kimi_k3.upstream.support import upstream, view

TP, CAPACITY = 8, 64


@cute.jit
def launch(
    latents: Pointer,
    shards: Pointer,
    weight: Pointer,
    norm_weight: Pointer,
    shares: Pointer,
    peers: Pointer,
    out: Pointer,
    reduced: Pointer,
    latents_multicast: Pointer,
    out_multicast: Pointer,
    rank: Int64,
    cfg: Constexpr,
    stream: CUstream,
) -> None:
    """Above 8 rows `weight` is a tensor map. It reads the first third of the mailboxes, and re-arms the last."""
    runtime, rows = upstream("moe.tail_runtime"), cfg.rows
    kernel = runtime.WaveMoeTail(rows, TP, False, rows in runtime.early_batches(TP), rows in runtime.umma_batches(TP))
    unused = view(shares, (rows * 16,))
    kernel(
        view(latents, (3 * TP * CAPACITY * LATENT,)),
        view(shards, (3 * CAPACITY * HIDDEN,)),
        view(weight, (128 if kernel.umma else HIDDEN // TP * LATENT,), align=64),
        view(norm_weight, (LATENT,)),
        unused,
        unused,
        unused,
        view(peers, (TP,)),
        view(out, (CAPACITY * HIDDEN,)),
        Int64(latents_multicast.toint()),
        Int64(out_multicast.toint()),
        Int32(0),
        Int32(rank),
        Int32(CAPACITY),
        Float32(EPS),
        Int32(2),
        Int32(rows),
        *[view(reduced, (3 * CAPACITY * LATENT,))] * kernel.reduce,
        stream,
    )
