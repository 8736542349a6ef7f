"""Upstream's AttnRes under our contract, for the calls that add a delta. With cfg.mailbox, the delta is polled for."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.shapes import EPS
from warpsmith.models.kimi_k3.upstream.support import upstream, view


@cute.jit
def launch(
    prefix: Pointer,
    delta: Pointer,
    blocks: Pointer,
    norm_weight: Pointer,
    qk_weight: Pointer,
    output_weight: Pointer,
    out: Pointer,
    cfg: Constexpr,
    stream: CUstream,
) -> None:
    slots, row = int(getattr(cfg, "mailbox", 0)), (cfg.rows, cfg.hidden)
    kernel = upstream("attn_res.kernel").ClusterAttnRes(cfg.num_blocks, slots=slots, write=cfg.write_index)
    source = view(delta, (1, 64, cfg.hidden)) if slots else view(delta, row, (cfg.delta_stride, 1))
    saved = view(blocks, (cfg.rows, 8, cfg.hidden), (cfg.blocks_stride, cfg.block_stride, 1))
    weights = [view(weight, (cfg.hidden,)) for weight in (norm_weight, qk_weight, output_weight)]
    running, eps = view(prefix, row, (cfg.prefix_stride, 1)), Float32(EPS)
    kernel(source, running, saved, *weights, view(out, row), eps, eps, stream)
