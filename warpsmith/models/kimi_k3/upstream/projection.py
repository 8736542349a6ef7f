"""Upstream's warp split-K projection, which it uses up to 16 rows."""

from typing import Any

import cutlass.cute as cute
import cutlass.cute.experimental as experimental
from cuda.bindings.driver import CUstream
from cutlass import Constexpr

from warpsmith.models.kimi_k3.upstream.support import upstream, view

SERVES = "rows <= 16"


def kernel(cfg: Any) -> Any:
    tactic = upstream("gemm.decode").warp_tactic(cfg.rows, cfg.n, cfg.k, cfg.sms)
    return upstream("gemm.warp_splitk").CpAsyncWarpSplitKKernel(tactic, True, False)


@experimental.jit
def launch(x: cute.Pointer, weight: cute.Pointer, out: cute.Pointer, cfg: Constexpr, stream: CUstream) -> None:
    shapes = ((weight, (cfg.n, cfg.k)), (x, (cfg.rows, cfg.k)), (out, (cfg.n,)), (out, (cfg.rows, cfg.n)))
    kernel(cfg)(*[view(pointer, shape, align=32) for pointer, shape in shapes], stream)
