"""Upstream's experts at TP8 and one row: a cluster of 6 blocks for each route. It polls its inputs and re-arms them."""

from typing import Any
from unittest import mock

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32
from cutlass._mlir.dialects import llvm
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.shapes import LATENT
from warpsmith.models.kimi_k3.upstream.support import upstream, view


def run(*arguments: Any) -> None:
    """Its inline PTX breaks lines inside an instruction, where line information would put a directive."""
    original = llvm.inline_asm

    def joined(*given: Any, **options: Any) -> Any:
        return original(*(each.replace(",\n", ", ") if isinstance(each, str) else each for each in given), **options)

    with mock.patch.object(llvm, "inline_asm", joined):
        upstream("moe.small_batch.experts").ClusterExpertsTP8()(*arguments)


@cute.jit
def launch(
    x: Pointer,
    ids: Pointer,
    maps: Pointer,
    w13_scales: Pointer,
    w2_scales: Pointer,
    counter: Pointer,
    out: Pointer,
    cfg: Constexpr,
    stream: CUstream,
) -> None:
    run(
        view(x, (LATENT,)),
        view(ids, (16,)),
        view(maps + 256, (3, 128), align=64),
        view(w13_scales, (cfg.experts * 768 * 112,)),
        view(w2_scales, (cfg.experts * LATENT * 12,)),
        view(out, (16, LATENT)),
        view(counter, (1,)),
        Float32(4),
        Float32(25),
        Float32(1 / 4),
        Float32(1 / 25),
        stream,
    )
