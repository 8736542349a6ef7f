"""Upstream's output projection, all-reduce and AttnRes. cfg.two_shot overrides its choice of the all-reduce."""

from typing import Any

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.shapes import EPS, HIDDEN
from warpsmith.models.kimi_k3.upstream.support import upstream, view

COMPLETE_AT_LAUNCH = ("prefix", "blocks", "out")
"""Its consumer polls in place of a PDL wait, and reads the first two at once."""
CAPACITY = 64


def is_two_shot(cfg: Any) -> bool:
    return bool(getattr(cfg, "two_shot", cfg.rows in upstream("oproj.prepared").twoshot_batches(cfg.ranks)))


@cute.jit
def launch(
    x: Pointer,
    weight: Pointer,
    prefix: Pointer,
    blocks: Pointer,
    norm_weight: Pointer,
    qk_weight: Pointer,
    output_weight: Pointer,
    out: Pointer,
    mailbox: Pointer,
    mailbox_multicast: Pointer,
    mailbox_peers: Pointer,
    rank: Int64,
    cfg: Constexpr,
    stream: CUstream,
) -> None:
    tp, k, row, two_shot = cfg.ranks, 96 * 128 // cfg.ranks, (cfg.rows, HIDDEN), is_two_shot(cfg)
    factors, box = [view(x, (cfg.rows, k)), view(weight, (HIDDEN, k))], view(mailbox, (tp, CAPACITY, HIDDEN))
    weights = [view(each, (HIDDEN,)) for each in (norm_weight, qk_weight, output_weight)]
    residual = [view(prefix, row), view(blocks, (cfg.rows, 8, HIDDEN)), *weights, view(out, row), None, None]
    residual += [Float32(EPS), Float32(EPS)]
    consumers, producer = (
        upstream("oproj.consumer"),
        upstream("oproj.prepared").producer(k, cfg.rows, tp, False, two_shot),
    )
    if const_expr(two_shot):
        owned, gathered = (
            view(mailbox, (tp, CAPACITY, HIDDEN // tp)),
            view(mailbox + CAPACITY * HIDDEN, (1, CAPACITY, HIDDEN)),
        )
        producer(*factors, owned, view(mailbox_peers, (tp,)), Int32(rank), stream)
        everywhere = Int64((mailbox_multicast + CAPACITY * HIDDEN).toint())
        consumers.OprojConsumer(cfg.num_blocks, groups=1, twoshot=True)(
            gathered, *residual, owned, everywhere, Int32(rank), stream
        )
    elif const_expr(tp == 16 and cfg.rows <= 8):
        consumers.OprojFused(cfg.num_blocks)(
            *factors, box, Int64(mailbox_multicast.toint()), Int32(rank), *residual, stream
        )
    else:
        producer(*factors, box, Int64(mailbox_multicast.toint()), Int32(rank), stream)
        consumers.OprojConsumer(cfg.num_blocks, groups=4 if cfg.rows <= 32 else 1)(box, *residual, stream)
