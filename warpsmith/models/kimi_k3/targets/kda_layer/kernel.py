"""A KDA layer: the built-in kernels, each launch overlapping the one before under PDL.

Each step has its own tuned parameters. The rings can be tuned again here, because what one launch leaves of an SM's
shared memory decides whether the next can fetch its weights early.
"""

import inspect
from collections import namedtuple
from types import ModuleType
from typing import NamedTuple

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.targets.kda_decode import kernel as kda
from warpsmith.models.kimi_k3.targets.moe_experts import kernel as experts
from warpsmith.models.kimi_k3.targets.moe_front import kernel as front
from warpsmith.models.kimi_k3.targets.moe_tail import kernel as tail
from warpsmith.models.kimi_k3.targets.oproj_allreduce import kernel as oproj
from warpsmith.models.kimi_k3.targets.projection import kernel as projection


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[NamedTuple], stream: CUstream) -> None:
    layer(kda, buffers, cfg, stream)


def layer(attention: ModuleType, buffers: NamedTuple, cfg: NamedTuple, stream: CUstream) -> None:
    g = buffers._asdict()

    def run(step: str, module: ModuleType, **links: Pointer) -> None:
        given = {"cfg": step_constants(cfg, step), "stream": stream, "rank": g["rank"], **links}
        names = inspect.signature(module.launch).parameters
        module.launch(*(given[name] if name in given else g[f"{step}_{name}"] for name in names))

    run("projection", projection)
    run("attention", attention, projected=g["projection_out"])
    run("oproj", oproj, x=g["attention_out"])
    run("front", front, x=g["oproj_out"])
    run("experts", experts, latent=g["front_latent"], ids=g["front_ids"])
    residual = {"prefix": g["oproj_prefix"], "blocks": g["oproj_blocks"]}
    run("tail", tail, routed=g["experts_routed"], shares=g["front_shares"], shared=g["front_shared"], **residual)


def step_constants(cfg: NamedTuple, step: str) -> tuple[object, ...]:
    """That step's own `cfg`."""
    prefix, constants = f"{step}_", cfg._asdict()
    own = {name.removeprefix(prefix): value for name, value in constants.items() if name.startswith(prefix)}
    own |= {"sms": constants["sms"], "arch": constants["arch"]}
    return namedtuple("Config", own)(**own)
