"""A KDA layer: the built-in kernels, each launch overlapping the one before under PDL.

Each step has its own tuned parameters. The rings can be tuned again here, because what one launch leaves of an SM's
shared memory decides whether the next can fetch its weights early.
"""

from types import ModuleType
from typing import Any, NamedTuple

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr
from cutlass.cute import Pointer

from warpsmith.kernels.chaining import launch_step
from warpsmith.models.kimi_k3.targets.kda_decode import kernel as kda
from warpsmith.models.kimi_k3.targets.moe_experts import kernel as experts
from warpsmith.models.kimi_k3.targets.moe_front import kernel as front
from warpsmith.models.kimi_k3.targets.moe_tail import kernel as tail
from warpsmith.models.kimi_k3.targets.oproj_allreduce import kernel as oproj
from warpsmith.models.kimi_k3.targets.projection import kernel as projection


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[NamedTuple], stream: CUstream) -> None:
    layer(kda, buffers, cfg, stream)


def layer(attention: ModuleType, b: Any, cfg: NamedTuple, stream: CUstream) -> None:
    def run(step: str, kernel: ModuleType, **links: Pointer) -> None:
        launch_step(step, kernel, b, cfg, stream, **links)

    run("projection", projection)
    run("attention", attention, projected=b.projection_out)
    run("oproj", oproj, x=b.attention_out)
    run("front", front, x=b.oproj_out)
    run("experts", experts, latent=b.front_latent, ids=b.front_ids)
    residual = {"prefix": b.oproj_prefix, "blocks": b.oproj_blocks}
    run("tail", tail, routed=b.experts_routed, shares=b.front_shares, shared=b.front_shared, **residual)
