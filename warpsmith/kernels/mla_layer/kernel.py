"""An MLA layer: kda_layer's chain, with the other attention."""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr

from warpsmith.kernels.kda_layer.kernel import layer
from warpsmith.kernels.mla_decode import kernel as mla


@cute.jit
def launch(buffers: Any, cfg: Constexpr, stream: CUstream) -> None:
    layer(mla, buffers, cfg, stream)
