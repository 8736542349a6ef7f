"""MLA decode, in three launches that overlap: the queries and the new entries; attention; the merge, W_UV and the gate.

Each launch loads its weights, or the settled pages of the cache, before its PDL wait. It triggers the next one only
after that wait, so all but the results of the launch before is there when a launch starts.

The stages are in kimi_k3/device: `mla_query`; `mla_attention` and `mla_softmax`, or `mla_widened` without tcgen05 or
with a BF16 cache; and `mla_output`. `mla_splits` says how the blocks share out a request.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int64
from cutlass.cute import Pointer

from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.device import mla_attention as attention
from warpsmith.models.kimi_k3.device import mla_output as output
from warpsmith.models.kimi_k3.device import mla_query as query
from warpsmith.models.kimi_k3.device import mla_softmax as softmax
from warpsmith.models.kimi_k3.device import mla_widened as widened
from warpsmith.models.kimi_k3.device.mla_splits import (
    MOST_RECORDS,
    Cache,
    Plan,
    Queries,
    Shape,
    make_plan,
    own_share,
    wait_and_trigger,
)
from warpsmith.models.kimi_k3.shapes import ENTRY, KV_RANK, NOPE, Q_RANK, mla_projection_width


class Tuning(Protocol):
    requests: int
    rows: int
    sms: int
    arch: str
    min_tiles: int
    unit_cost: int
    query_blocks: int
    output_blocks: int


class Config(Tuning, Protocol):
    heads: int
    tokens: int
    fp8: int


class Operands(NamedTuple):
    projected: Pointer
    slots: Pointer
    q_norm: Pointer
    kv_norm: Pointer
    w_qb: Pointer
    w_uk: Pointer
    w_uv: Pointer
    out: Pointer
    gates: Pointer | None  # the drafter has none
    rope: query.Rope | None  # only the drafter has one


@cute.jit
def launch(
    projected: Pointer,
    slots: Pointer,
    table: Pointer,
    lengths: Pointer,
    q_norm: Pointer,
    kv_norm: Pointer,
    w_qb: Pointer,
    w_uk: Pointer,
    w_uv: Pointer,
    cache_scale: Pointer,
    cache: Pointer,
    out: Pointer,
    q_a: Pointer,
    q: Pointer,
    absorbed: Pointer,
    partial: Pointer,
    pages: Int64,
    cfg: Constexpr[Config],
    stream: CUstream,
) -> None:
    g = Operands(
        projected, slots, q_norm, kv_norm, w_qb, w_uk, w_uv, out, gates=projected + (Q_RANK + ENTRY), rope=None
    )
    queries = Queries(absorbed, q, scales=cute.recast_ptr(q_a, dtype=Float32))
    shape = Shape(cfg.heads, cfg.tokens, mla_projection_width(cfg.heads), bool(cfg.fp8), causal=True)
    launch_stages(g, Cache(cache, table, lengths, cache_scale, pages), queries, partial, shape, cfg, stream)


def launch_stages(
    g: Operands, kv: Cache, queries: Queries, partial: Pointer, shape: Shape, cfg: Tuning, stream: CUstream
) -> None:
    on_tcgen05, blocks = shape.fp8 and cfg.arch != "sm_90a", min(cfg.sms, MOST_RECORDS) // cfg.requests
    plan = make_plan(shape, blocks, cfg.min_tiles, cfg.unit_cost, on_tcgen05)

    first = query.choose_tile(shape, cfg.rows, cfg.query_blocks * cfg.sms)
    make_queries(g, kv, queries, first).launch(
        **overlapped((query.CLUSTER, first.clusters, first.row_groups), 32 * query.WARPS, stream, query.CLUSTER),
        min_blocks_per_mp=2,  # half of an SM's registers, to fit beside the projection
    )
    if on_tcgen05:
        attend(kv, attention.make_maps(kv.entries), queries, partial, plan).launch(
            **overlapped((plan.blocks, cfg.requests, 1), attention.threads(plan), stream)
        )
    else:
        attend_widened(kv, queries, partial, plan).launch(
            **overlapped((plan.blocks, cfg.requests, 1), 32 * widened.WARPS, stream)
        )
    last = output.choose_tile(shape.heads, cfg.rows, cfg.output_blocks * cfg.sms)
    make_outputs(g, kv, partial, last, plan).launch(
        **overlapped((output.CLUSTER, shape.heads, last.row_groups), 32 * output.WARPS, stream, output.CLUSTER),
        min_blocks_per_mp=output.blocks_an_sm(last, plan, cfg.sms),
    )


@cute.kernel
def make_queries(g: Operands, kv: Cache, queries: Queries, tile: Constexpr[query.Tile]) -> None:
    """The first clusters absorb a head each, and the last one has the scales and the entries."""
    cluster, s = cute.arch.block_idx()[1], query.allocate(tile)
    if cluster < tile.clusters - 1:
        first, absorbs = query.first_weight_row(cluster, tile), cluster < tile.heads
        query.set_up(s, tile)
        rAbsorber = query.load_absorber(g.w_uk + cutlass.min(cluster, tile.heads - 1) * KV_RANK * NOPE)
        rWeights = query.load_weights(g.w_qb + first * Q_RANK, g.q_norm)
        cute.arch.cluster_wait()
        query.project(g.projected, g.rope, rWeights, s, queries.q + first, absorbs, tile)
        if absorbs:
            query.absorb(s, rAbsorber, queries.absorbed + cluster * KV_RANK, tile)
    else:
        query.serve_rows(g.projected, g.slots, g.kv_norm, g.rope, kv, queries.scales, tile)


@cute.kernel
def attend(kv: Cache, maps: attention.Maps, queries: Queries, partial: Pointer, plan: Constexpr[Plan]) -> None:
    s, share, warp = attention.allocate(plan), own_share(kv, plan), warp_index()
    if share.is_live:
        attention.set_up(s, maps, share, plan)
        if warp == attention.STREAMER:
            attention.stream_keys(kv, maps, s, share, plan)
        elif warp == attention.SCORER:
            attention.issue_scores(s, share, plan)
        elif warp == attention.SUMMER:
            attention.issue_sums(s, share, plan)
        else:
            softmax.stage_queries(queries, s, share, plan)
            if softmax.own_unit() < share.units:
                softmax.attend_unit(s, partial, share, plan)
        attention.tear_down(s, plan)
    else:
        leave_idle()


@cute.kernel
def attend_widened(kv: Cache, queries: Queries, partial: Pointer, plan: Constexpr[Plan]) -> None:
    s, share = widened.allocate(kv, plan), own_share(kv, plan)
    if share.is_live:
        widened.fill_ring(kv, s, share, plan)
        wait_and_trigger()
        widened.stage_queries(queries, s, share, plan)
        cute.arch.sync_threads()
        widened.attend_pages(kv, s, partial, share, plan)
    else:
        leave_idle()


@cute.jit
def leave_idle() -> None:
    """A block with no work frees its SM at once. An exit counts as a trigger, so the grid's first block still waits."""
    block, request, _ = cute.arch.block_idx()
    if block + request == 0:
        cute.arch.griddepcontrol_wait()


@cute.kernel
def make_outputs(g: Operands, kv: Cache, partial: Pointer, tile: Constexpr[output.Tile], plan: Constexpr[Plan]) -> None:
    s = output.set_up()
    rWeights = output.load_weights(g.w_uv)
    gRecords, splits = output.find_records(kv, partial, tile, plan)
    gate = output.load_gate(g.gates, kv, tile, plan)
    cute.arch.cluster_wait()
    wait_and_trigger()
    output.merge_splits(s, gRecords, splits, tile, plan)
    cute.arch.sync_threads()
    output.multiply(s, rWeights)
    output.write_outputs(s, g.out, gate, tile, plan)
