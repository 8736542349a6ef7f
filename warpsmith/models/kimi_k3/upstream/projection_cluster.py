"""Upstream's cluster split-K projection, which it uses from 17 rows. It takes a tensor map of the weight."""

from typing import Any

import cutlass.cute.experimental as experimental
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.upstream.support import upstream, view


def kernel(cfg: Any) -> Any:
    policies = upstream("..runtime.providers").projection_policies(cfg.tp, cfg.n, [cfg.rows])
    assert policies[cfg.rows][0] == cfg.box_rows, policies
    split = upstream("gemm.splitk")
    return split.SplitKGemm(tactic=split.SplitKTactic(*policies[cfg.rows]))


@experimental.jit
def launch(x: Pointer, weight: Pointer, weight_map: Pointer, out: Pointer, cfg: Constexpr, stream: CUstream) -> None:
    rows, n, k = Int32(cfg.rows), cfg.n, cfg.k  # a static 1 would get a copy of another rank than its tensor map
    y = view(out, (n, rows, 1), (1, n, 0))
    a, b = view(weight, (n, k, 1), (k, 1, 0)), view(x, (rows, k, 1), (k, 1, 0))
    kernel(cfg)(a, b, y, y, Int64(weight_map.toint()), stream)
