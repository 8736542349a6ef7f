"""Upstream's routed experts at TP8, for up to 8 rows: MXFP4 x MXFP8 with SiTU, one output row for each route."""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32
from cutlass.cute import Pointer

from warpsmith.upstream.support import upstream, view


def engine(cfg: Any) -> Any:
    runtime, rows = upstream("moe.experts_runtime"), cfg.rows
    knobs = runtime.streamed(rows), False, False, False, False, runtime.static(rows), runtime.dynamic(rows)
    kernel = runtime.ExpertsKernel(8, 1 << (rows - 1).bit_length(), cfg.experts, cfg.blocks, False, *knobs)
    assert kernel.workspace_bytes <= cfg.workspace_bytes, kernel.workspace_bytes
    return kernel


@cute.jit
def launch(
    x: Pointer, ids: Pointer, maps: Pointer, w13_scales: Pointer, w2_scales: Pointer, workspace: Pointer, out: Pointer,
    cfg: Constexpr, stream: CUstream,
) -> None:  # fmt: skip
    kernel, routes = engine(cfg), 16 * cfg.rows
    kernel(
        view(x, (cfg.rows, 3584)), view(ids, (routes,)), view(maps, (768 if kernel.paired else 256,), align=64),
        view(w13_scales, (cfg.experts * kernel.w13_scale_bytes,)),
        view(w2_scales, (cfg.experts * kernel.w2_scale_bytes,)), view(workspace, (kernel.workspace_bytes,)),
        view(out, (routes * 3584,)), Int32(cfg.rows),
        Float32(4), Float32(25), Float32(1 / 4), Float32(1 / 25), stream,
    )  # fmt: skip
