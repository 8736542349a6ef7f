"""An MLA layer: kda_layer's chain, with the other attention."""

from typing import NamedTuple

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr

from warpsmith.models.kimi_k3.targets.kda_layer.kernel import layer
from warpsmith.models.kimi_k3.targets.mla_decode import kernel as mla


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[NamedTuple], stream: CUstream) -> None:
    layer(mla, buffers, cfg, stream)
