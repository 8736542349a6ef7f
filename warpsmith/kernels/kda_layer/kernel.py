"""A KDA layer: the built-in kernels, each launch overlapping the one before under PDL.

The parameters are tuned together here, because what one launch leaves of an SM's shared memory decides whether the
next can fetch its weights early.
"""

import inspect
from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr

from warpsmith.kernels.kda_decode import kernel as kda
from warpsmith.kernels.moe_experts import kernel as experts
from warpsmith.kernels.moe_front import kernel as front
from warpsmith.kernels.moe_tail import kernel as tail
from warpsmith.kernels.oproj_allreduce import kernel as oproj
from warpsmith.kernels.projection import kernel as projection


@cute.jit
def launch(buffers: Any, cfg: Constexpr, stream: CUstream) -> None:
    layer(kda, buffers, cfg, stream)


def layer(attention: Any, g: Any, cfg: Any, stream: CUstream) -> None:
    def run(step: str, module: Any, cfg: Any, **links: Any) -> None:
        given = {"cfg": cfg, "stream": stream, "rank": g.rank, **links}
        names = inspect.signature(module.launch).parameters
        module.launch(*(given[name] if name in given else getattr(g, f"{step}_{name}") for name in names))

    run("projection", projection, cfg)
    run("attention", attention, cfg, projected=g.projection_out)
    run("oproj", oproj, cfg._replace(k=128 * cfg.heads), x=g.attention_out)
    run("front", front, cfg._replace(split=cfg.front_split), x=g.oproj_out)
    run("experts", experts, cfg, latent=g.front_latent, ids=g.front_ids)
    residual = {"prefix": g.oproj_prefix, "blocks": g.oproj_blocks}
    run("tail", tail, cfg, routed=g.experts_routed, shares=g.front_shares, shared=g.front_shared, **residual)
