"""Upstream's MLA value projection and output gate. `w_uv` is [heads, 128, 512]."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.upstream.support import upstream, view


@cute.jit
def launch(
    latent: Pointer,
    w_uv: Pointer,
    gate: Pointer,
    lengths: Pointer,
    out: Pointer,
    cfg: Constexpr,
    stream: CUstream,
) -> None:
    rows, heads = cfg.rows, cfg.heads
    upstream("mla.value").MlaValue(heads, rows)(
        view(latent, (rows, heads, 512)),
        view(w_uv, (heads, 512, 128), (128 * 512, 1, 512)),
        view(gate, (rows, 128 * heads)),
        view(lengths, (rows,)),
        view(out, (rows, 128 * heads)),
        stream,
    )
