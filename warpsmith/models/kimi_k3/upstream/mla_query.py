"""Upstream's MLA query kernel: both norms, q_b, W_UK and the FP8 cache insert."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.shapes import EPS
from warpsmith.models.kimi_k3.upstream.support import upstream, view


@cute.jit
def launch(
    projected: Pointer,
    q_norm: Pointer,
    kv_norm: Pointer,
    w_qb: Pointer,
    w_uk: Pointer,
    cache: Pointer,
    slots: Pointer,
    q_scale: Pointer,
    k_scale: Pointer,
    query: Pointer,
    cfg: Constexpr,
    stream: CUstream,
) -> None:
    """The two scales are given as their inverses."""
    rows, heads = cfg.rows, cfg.heads
    kernel = upstream("mla.query").MlaQuery(heads, rows, q_b_cp_async=heads == 12 and rows == 1, dcp=0)
    kernel(
        view(projected, (rows, 2112), (cfg.row_stride, 1)),
        view(q_norm, (1536,)),
        view(kv_norm, (512,)),
        view(w_qb, (192 * heads, 1536)),
        view(w_uk, (heads, 128, 512)),
        view(cache, (cfg.pages, 64, 576)),
        view(slots, (rows,)),
        view(q_scale, (1,)),
        view(k_scale, (1,)),
        Float32(EPS),
        view(query, (rows, heads, 576)),
        stream,
    )
