"""Upstream's MoE tail at TP8, for up to 4 rows: expert sum, all-reduce, norm, up projection and shared sum."""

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
    weight_map: Pointer,
    norm_weight: Pointer,
    routed: Pointer,
    shares: Pointer,
    shared: Pointer,
    peers: Pointer,
    out: Pointer,
    latents_multicast: Pointer,
    out_multicast: Pointer,
    third: Int64,
    rank: Int64,
    last_third: Int64,
    cfg: Constexpr,
    stream: CUstream,
) -> None:
    """It publishes into one third of the two mailboxes, and re-arms the third that the layer before used."""
    rows = cfg.rows
    upstream("moe.tail").MoeTail(TP, rows)(
        view(latents, (3 * TP * CAPACITY * LATENT,)),
        view(shards, (3 * CAPACITY * HIDDEN,)),
        view(weight_map, (128,), align=64),
        view(norm_weight, (LATENT,)),
        view(routed, (rows * 16 * LATENT,)),
        view(shares, (rows * 16,)),
        view(shared, (rows * HIDDEN,)),
        view(peers, (TP,)),
        view(out, (CAPACITY * HIDDEN,)),
        Int64(latents_multicast.toint()),
        Int64(out_multicast.toint()),
        Int32(third),
        Int32(rank),
        Int32(CAPACITY),
        Float32(EPS),
        Int32(last_third),
        Int32(rows),
        stream,
    )
