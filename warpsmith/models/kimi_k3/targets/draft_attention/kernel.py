"""Four launches: the skinny GEMM, and then the three of `mla_decode`, with RoPE and with no mask or gate.

The GEMM's ring is so large that it fills up during the all-reduce before it. It triggers the next launch only after its
own PDL wait, so that one may read the positions, the slots and the table before its wait.
"""

from typing import Any, NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int64
from cutlass.cute import Pointer

from warpsmith.kernels import gemm
from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.gemm_tiling import Tile, choose_tile, launch_options
from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.tma import TensorMap, row_major_map
from warpsmith.models.kimi_k3.device.mla_query import Rope
from warpsmith.models.kimi_k3.device.mla_splits import Cache, Queries, Shape
from warpsmith.models.kimi_k3.shapes import ENTRY, HIDDEN, Q_RANK
from warpsmith.models.kimi_k3.targets.mla_decode import kernel as mla

LATENTS = Q_RANK + ENTRY
HELD_REGISTERS = 96  # of a thread; with the ring they hold all its weights, for up to 8 rows


class Config(mla.Tuning, Protocol):
    heads: int
    drafts: int
    ring_kb: int


@cute.jit
def launch(buffers: NamedTuple, pages: Int64, cfg: Constexpr[Config], stream: CUstream) -> None:
    b: Any = buffers
    tile = choose_tile([LATENTS], HIDDEN, cfg.rows, cfg.sms, 2, cfg.ring_kb, HELD_REGISTERS)
    maps = row_major_map(b.w_latents, LATENTS, HIDDEN, tile.m), row_major_map(b.x, cfg.rows, HIDDEN, tile.tokens)
    project(*maps, b.projected, tile).launch(**launch_options(tile, -(-LATENTS // tile.m), stream))

    weights = b.q_norm, b.kv_norm, b.w_qb, b.w_uk, b.w_uv
    g = mla.Operands(b.projected, b.slots, *weights, b.out, gates=None, rope=Rope(b.positions, b.rotations))
    kv, queries = Cache(b.cache, b.table, b.lengths, b.cache_scale, pages), Queries(b.absorbed, b.q, b.scales)
    shape = Shape(cfg.heads, cfg.drafts, LATENTS, fp8=True, causal=False)
    mla.launch_stages(g, kv, queries, b.partial, shape, cfg, stream)


@cute.kernel
def project(weight: TensorMap, x: TensorMap, latents: Pointer, tile: Constexpr[Tile]) -> None:
    """A thread finishes single elements, which takes an eighth of the code that `gemm.write_rows` does."""
    s, (part, index, _) = gemm.set_up(tile), cute.arch.block_idx()
    gemm.load_weights(s, weight, index, tile)
    gemm.multiply(s, x, tile)
    for item in cutlass.range(cute.arch.thread_idx()[0], -(-tile.rows // tile.split) * tile.m, tile.threads, unroll=1):
        token, column = item // tile.m * tile.split + part, index * tile.m + item % tile.m
        if (token < tile.rows) & (column < LATENTS):
            sFirst = s.sums + item // tile.m * tile.sum_pitch + item % tile.m
            parts = [load(sFirst + i * tile.part_size, 1)[0] for i in range(tile.split * tile.k_warps)]
            store(latents + token * LATENTS + column, tree_sum(parts))
