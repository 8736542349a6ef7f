"""Upstream's output projection, one-shot all-reduce and AttnRes, for one rank and one half of the mailbox."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr
from cutlass.cute import Pointer

from warpsmith.upstream.support import upstream, view

HIDDEN = 7168


@cute.jit
def launch(
    x: Pointer, weight: Pointer, mailbox: Pointer, multicast: Pointer, prefix: Pointer, blocks: Pointer,
    norm_weight: Pointer, qk_weight: Pointer, output_weight: Pointer, out: Pointer, rank: Int64, cfg: Constexpr,
    stream: CUstream,
) -> None:  # fmt: skip
    k, row = 96 * 128 // cfg.tp, (cfg.rows, HIDDEN)
    box = view(mailbox, (cfg.tp, 64, HIDDEN))
    product = [view(x, (cfg.rows, k)), view(weight, (HIDDEN, k)), box, Int64(multicast.toint()), Int32(rank)]
    weights = [view(each, (HIDDEN,)) for each in (norm_weight, qk_weight, output_weight)]
    residual = [view(prefix, row), view(blocks, (cfg.rows, 8, HIDDEN)), *weights, view(out, row), None, None]
    residual += [Float32(1e-5), Float32(1e-5)]
    consumers = upstream("oproj.consumer")
    if const_expr(cfg.tp == 16 and cfg.rows <= 8):
        consumers.OprojFused(cfg.num_blocks)(*product, *residual, stream)
    else:
        upstream("oproj.prepared").producer(k, cfg.rows, cfg.tp, False)(*product, stream)
        consumers.OprojConsumer(cfg.num_blocks, groups=4 if cfg.rows <= 32 else 1)(box, *residual, stream)
