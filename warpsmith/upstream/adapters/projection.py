"""out = x weight^T by upstream's input projection: the warp split-K to 16 rows, the cluster split-K above."""

from typing import Any

import cutlass.cute as cute
import cutlass.cute.experimental as experimental
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, const_expr
from cutlass.cute import Pointer

from warpsmith.upstream.support import upstream, view


def warp_kernel(cfg: Any) -> Any:
    tactic = upstream("gemm.decode").warp_tactic(cfg.rows, cfg.n, cfg.k, cfg.sms)
    return upstream("gemm.warp_splitk").CpAsyncWarpSplitKKernel(tactic, True, False)


def cluster_kernel(cfg: Any) -> Any:
    split = upstream("gemm.splitk")
    return split.SplitKGemm(tactic=split.SplitKTactic(*cfg.tactic))


@experimental.jit
def launch(x: Pointer, weight: Pointer, weight_map: Pointer, out: Pointer, cfg: Constexpr, stream: CUstream) -> None:
    rows, n, k = cfg.rows, cfg.n, cfg.k
    if const_expr(rows <= 16):
        shapes = ((weight, (n, k)), (x, (rows, k)), (out, (n,)), (out, (rows, n)))
        warp_kernel(cfg)(*[view(pointer, shape, align=32) for pointer, shape in shapes], stream)
    else:
        y = view(out, (n, rows, 1), (1, n, 0))
        a, b = view(weight, (n, k, 1), (k, 1, 0)), view(x, (rows, k, 1), (k, 1, 0))
        cluster_kernel(cfg)(a, b, y, y, cute.Int64(weight_map.toint()), stream)
