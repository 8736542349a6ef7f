"""quack's RMSNorm, or its softmax, of each row."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, const_expr
from cutlass.cute import Pointer
from quack.rmsnorm import RMSNorm
from quack.softmax import Softmax

from warpsmith.models.kimi_k3.shapes import EPS
from warpsmith.models.kimi_k3.upstream.support import view


@cute.jit
def launch(x: Pointer, weight: Pointer, out: Pointer, cfg: Constexpr, stream: CUstream) -> None:
    source, result = view(x, (cfg.rows, cfg.width)), view(out, (cfg.rows, cfg.width))
    if const_expr(cfg.softmax):
        Softmax(x.dtype, cfg.width)(source, result, stream)
    else:
        RMSNorm(x.dtype, cfg.width)(
            source, view(weight, (cfg.width,)), None, None, result, None, None, None, Float32(EPS), stream
        )
