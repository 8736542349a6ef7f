"""Upstream's persistent experts at TP8: MXFP4 x MXFP8 with SiTU, one output row for each route.

Above 8 rows they read the latent as MXFP8, which upstream's own standalone kernel writes here. From 9 to 32 rows they
also need a table of units, which is left out.
"""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, const_expr
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.shapes import LATENT
from warpsmith.models.kimi_k3.upstream.support import upstream, view


def engine(cfg: Any) -> Any:
    runtime, rows = upstream("moe.experts_runtime"), cfg.rows
    assert not runtime.pregrouped(8, rows)
    kernel = runtime.ExpertsKernel(
        8,
        1 << (rows - 1).bit_length(),
        cfg.experts,
        cfg.blocks,
        False,
        runtime.streamed(rows),
        static=runtime.static(rows),
        steal=runtime.stealing(rows),
        dynamic=runtime.dynamic(rows),
    )
    assert kernel.workspace_bytes <= cfg.workspace_bytes, kernel.workspace_bytes
    return kernel


@cute.jit
def launch(
    x: Pointer,
    ids: Pointer,
    maps: Pointer,
    w13_scales: Pointer,
    w2_scales: Pointer,
    workspace: Pointer,
    plan: Pointer,
    out: Pointer,
    cfg: Constexpr,
    stream: CUstream,
) -> None:
    kernel, routes, source = engine(cfg), 16 * cfg.rows, view(x, (cfg.rows, LATENT))
    if const_expr(kernel.grouped):
        quantized = view(plan, (upstream("moe.experts").PLAN_BYTES,))
        upstream("moe.experts").ExpertsPlanKernel(cfg.rows)(source, quantized, stream)
        source = quantized
    kernel(
        source,
        view(ids, (routes,)),
        view(maps, (768 if kernel.paired else 256,), align=64),
        view(w13_scales, (cfg.experts * kernel.w13_scale_bytes,)),
        view(w2_scales, (cfg.experts * kernel.w2_scale_bytes,)),
        view(workspace, (kernel.workspace_bytes,)),
        view(out, (routes * LATENT,)),
        Int32(cfg.rows),
        Float32(4),
        Float32(25),
        Float32(1 / 4),
        Float32(1 / 25),
        stream,
    )
