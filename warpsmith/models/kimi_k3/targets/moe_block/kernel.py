"""The rest of a layer after its attention, in four launches. Only the first has the PDL wait ahead of its work.

1. `project` multiplies by the output projection, and multicasts its partial sums.
2. `add_and_mix` adds them up and applies AttnRes. The hop before it hides the loads of the MoE's dense weights.
3. `moe` is the MoE up to this rank's part of the latent. Every rank runs the whole router, so the experts' weights are
   on their way while the latent crosses NVLink. Two more clusters choose the experts, a block for each row.
4. `finish` has the stages of device/tail.py. It starts as `moe` ends, and leaves room for the next layer's weights.

All of `moe`'s blocks must be resident at once. Its first eight warps do the dense products, and then become the summers
and feeders of device/expert_stream.py.
"""

from typing import Any, NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, const_expr
from cutlass.cute import Pointer

from warpsmith.kernels import gemm, tcgen05
from warpsmith.kernels.activations import sigmoid
from warpsmith.kernels.arithmetic import ordered_bits
from warpsmith.kernels.cluster import expect_bytes, store_async, wait_for_bytes
from warpsmith.kernels.gemm_tiling import Tile, choose_tile, launch_options
from warpsmith.kernels.helpers import load, pack, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mailbox import Mailbox, peek, poll, rearm, send
from warpsmith.kernels.mma import Fragment, sum_vectors
from warpsmith.kernels.tma import TensorMap, copy_bytes, prefetch_bytes, prefetch_share, row_major_map
from warpsmith.kernels.warps import warp_index, warp_maximum
from warpsmith.models.kimi_k3.device import dense, expert_stream, handoffs, mxfp4, residual, routing, tail
from warpsmith.models.kimi_k3.device.handoffs import CLUSTERS, SPLIT, TOKENS, Handoffs
from warpsmith.models.kimi_k3.device.situ import situ
from warpsmith.models.kimi_k3.shapes import EXPERTS, HIDDEN, LATENT, TOP

STREAMER, ISSUER = dense.WARPS, dense.WARPS + 1  # warps
THREADS = 32 * (dense.WARPS + 2)
HELD_REGISTERS = 96  # all of a TP16 output projection


class Config(Protocol):
    ranks: int
    rows: int
    k: int
    shared_width: int
    width: int
    padded: int
    sms: int
    arch: str
    stages: int
    early_units: int
    likely_tiles: int
    ring_kb: int
    mix_cluster: int


class Plan(NamedTuple):
    rows: int
    shared_width: int
    down_rows: int  # of a cluster
    down_tiles: int
    shared_tiles: int  # the most of a cluster, each with 16 channels
    likely_tiles: int
    handed_words: int
    experts: expert_stream.Plan
    tail: tail.Plan


class Operands(NamedTuple):
    w_router: Pointer
    bias: Pointer
    w_down: Pointer
    w_gate_up: Pointer
    w_shared: Pointer
    w_up: Pointer
    weights: mxfp4.Weights
    ids: Pointer
    shares: Pointer
    latent: Pointer
    shared: Pointer
    mixed: Pointer
    handoffs: Handoffs
    gathered: Mailbox
    latents: Mailbox
    sums: Mailbox


class Shared(NamedTuple):
    experts: expert_stream.Shared
    exchange: dense.Exchange
    router_full: Pointer  # its weights are in the experts' ring
    router_read: Pointer
    favourites: Pointer  # [TOKENS]: each one's best key among the cluster's experts, and which that is
    favoured: Pointer  # counts their bytes


def make_plan(cfg: Config, borrowed: int) -> Plan:
    down_rows = LATENT // cfg.ranks // CLUSTERS
    tiles = -(-down_rows // dense.ROWS), -(-cfg.shared_width // 16 // CLUSTERS)
    experts = expert_stream.Plan(cfg.rows, cfg.width, cfg.padded, cfg.stages * (cfg.arch != "sm_90a"), cfg.early_units)
    likely, last = min(cfg.likely_tiles, experts.tiles), tail.make_plan(cfg.rows, cfg.ranks, False)
    words = handoffs.words_of(cfg.rows, cfg.width, cfg.shared_width) + borrowed
    return Plan(cfg.rows, cfg.shared_width, down_rows, *tiles, likely, words, experts, last)


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[Config], stream: CUstream) -> None:
    b: Any = buffers
    tile = choose_tile([HIDDEN], cfg.k, cfg.rows, cfg.sms, 1, cfg.ring_kb, HELD_REGISTERS)
    factors = row_major_map(b.w_o, HIDDEN, cfg.k, tile.m), row_major_map(b.x, cfg.rows, cfg.k, tile.tokens)
    project(*factors, mailbox_named(b, "mailbox"), tile).launch(**launch_options(tile, -(-HIDDEN // tile.m), stream))
    launch_after_projection(b, cfg, stream)


def launch_after_projection(b: Any, cfg: Config, stream: CUstream, borrowed: int = 0) -> None:
    """The launch before them may have used `borrowed` words behind the handoffs. They are re-armed with those."""
    plan = make_plan(cfg, borrowed)
    handed = handoffs.lay_out(b.handoffs, cfg.rows, cfg.width, cfg.shared_width)
    gathered, latents, sums = [mailbox_named(b, name) for name in ("gathered", "latents", "sums")]

    place = residual.Place(Int32(b.num_blocks), Int32(b.has_prefix), Int32(-1))
    weights = b.mlp_norm_weight, b.mlp_qk_weight, b.mlp_output_weight
    first = residual.Operands(b.prefix, b.middle, b.blocks, *weights, b.attended, place)
    add_and_mix(first, b.mailbox, handed, cfg).launch(**residual.launch_options(cfg.rows, stream, cfg.mix_cluster))

    matrices = b.w_router, b.bias, b.w_down, b.w_gate_up, b.w_shared, b.w_up
    experts = mxfp4.Weights(b.w13, b.w13_scales, b.w2, b.w2_scales)
    g = Operands(*matrices, experts, b.ids, b.shares, b.latent, b.shared, b.mixed, handed, gathered, latents, sums)
    maps = mxfp4.make_maps(b.w13, b.w2, EXPERTS, cfg.width, cfg.padded) if plan.experts.stages else None
    grid = SPLIT, CLUSTERS + -(-cfg.rows // SPLIT), 1
    sharing = 1 if plan.experts.stages else 2  # a small Hopper has fewer SMs than the grid has blocks
    moe(g, maps, plan).launch(**overlapped(grid, THREADS, stream, SPLIT), min_blocks_per_mp=sharing)

    last = tail.Operands(b.latent_norm, b.w_up, b.counters, latents, sums)
    place = residual.Place(place.num_blocks, Int32(1), Int32(b.saves * (b.num_blocks + 1) - 1))
    weights = b.next_norm_weight, b.next_qk_weight, b.next_output_weight
    after = residual.Operands(b.middle, b.prefix, b.blocks, *weights, b.out, place)
    finish(last, after, handed, b.gathered, plan).launch(**tail.launch_options(stream, cfg.rows))


def mailbox_named(buffers: NamedTuple, name: str) -> Mailbox:
    return Mailbox(*(getattr(buffers, each) for each in (name, f"{name}_multicast", f"{name}_peers", "rank")))


@cute.kernel
def project(weight: TensorMap, x: TensorMap, partials: Mailbox, tile: Constexpr[Tile]) -> None:
    s, index = gemm.set_up(tile), cute.arch.block_idx()[1]
    gemm.load_weights(s, weight, index, tile)
    gemm.multiply(s, x, tile)
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        if index * tile.m + column < HIDDEN:
            gSlot = partials.multicast + (Int32(partials.rank) * tile.rows + token) * HIDDEN + index * tile.m + column
            send(gSlot, gemm.total(s, token, column, tile).to(BFloat16), multicast=True)


@cute.kernel
def add_and_mix(g: residual.Operands, partials: Pointer, handed: Handoffs, cfg: Constexpr[Config]) -> None:
    saved = residual.mix_saved(g, residual.set_up(g, cfg.mix_cluster), cute.arch.block_idx()[1])
    place = saved.row * HIDDEN + saved.column
    rParts = poll(partials + place, cfg.ranks, cfg.rows * HIDDEN)
    if place == 0:
        send(handed.soon, pack([Int32(1)] * 4))
    rOut, rPrefix = residual.mix_prefix(saved, sum_vectors(rParts).to(BFloat16))
    send(handed.x + place, rOut)
    residual.write_results(g, saved, rOut, rPrefix)
    rearm(partials + place, cfg.ranks, cfg.rows * HIDDEN)
    cute.arch.griddepcontrol_wait()  # so that the end of this launch stands for the one before too


@cute.kernel
def moe(g: Operands, maps: mxfp4.Maps | None, plan: Constexpr[Plan]) -> None:
    s, warp = set_up(plan), warp_index()
    part, cluster, _ = cute.arch.block_idx()
    if cluster >= CLUSTERS:
        row = (cluster - CLUSTERS) * SPLIT + part
        if (row < plan.rows) & (warp < routing.WARPS):
            route(g, row, cute.recast_ptr(s.experts.ring.weights, dtype=Float32))
    elif warp < dense.WARPS:
        multiply_dense(g, s, plan)
        if warp < dense.WARPS // 2:
            expert_stream.quantize_latent(g.gathered.own, g.latent, s.experts, plan.experts)
            send_latent(g, s.experts, plan)
        else:
            send_shared(g, plan)
            expert_stream.feed_units(g.handoffs, s.experts, plan.experts)
    elif warp == STREAMER:
        fetch_dense(g, maps, s, plan)
        if const_expr(plan.likely_tiles):
            prefetch_likely(g.weights, s, plan)
        cute.arch.mbarrier_wait(s.router_read, 0)
        expert_stream.list_experts(g.handoffs, s.experts, plan.experts)
        if const_expr(plan.experts.stages):
            expert_stream.stream_weights(g.weights, maps, s.experts, plan.experts)
    else:
        cute.arch.griddepcontrol_wait()  # the launch after this one relies on the two before it having ended
        expert_stream.fill_tables(g.handoffs, s.experts, plan.experts)
        if const_expr(plan.experts.stages):
            expert_stream.issue_mmas(s.experts, plan.experts)
    cute.arch.sync_threads()
    if const_expr(plan.experts.stages) and warp == ISSUER:
        tcgen05.free_columns(load(s.experts.tensor, 1)[0], expert_stream.TENSOR_COLUMNS)


@cute.jit
def set_up(plan: Plan) -> Shared:
    smem, thread, stages = cutlass.memory.SmemAllocator(), cute.arch.thread_idx()[0], plan.experts.stages
    tiles, counts = 1 + plan.down_tiles + plan.shared_tiles, [32 * dense.WARPS, *expert_stream.arrivals(plan.experts)]
    total = len(counts) + 2 * stages + 2 + tiles
    mbars = smem.allocate_array(Int64, total)
    s = Shared(
        experts=expert_stream.allocate(smem, mbars + 1, mbars + len(counts), plan.experts),
        exchange=dense.make_exchange(smem, tiles, mbars + total - tiles),
        router_full=mbars + total - tiles - 2,
        router_read=mbars,
        favourites=smem.allocate_array(Int32, TOKENS),
        favoured=mbars + total - tiles - 1,
    )
    if thread < total:
        count = sum(Int32(thread == i) * (each - 1) for i, each in enumerate(counts) if each > 1)
        cute.arch.mbarrier_init(mbars + thread, 1 + count)
        if thread >= total - tiles - 1:
            expect_bytes(mbars + thread, 4 * cutlass.select_(thread < total - tiles, TOKENS, dense.TILE_SUMS))
    expert_stream.clear_tables(s.experts, THREADS, plan.experts)
    if const_expr(stages) and warp_index() == ISSUER:
        tcgen05.allocate_columns(s.experts.tensor, expert_stream.TENSOR_COLUMNS)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
    return s


def own_slice(weight: Pointer, row: Int32) -> Pointer:
    return weight + row * HIDDEN + cute.arch.block_idx()[0] * dense.SLICE


def router_in_ring(s: Shared) -> Pointer:
    return cute.recast_ptr(s.experts.ring.weights, dtype=BFloat16)


@cute.jit
def fetch_dense(g: Operands, maps: mxfp4.Maps | None, s: Shared, plan: Plan) -> None:
    """The router's weights go to shared memory if there is a ring. The others wait in the L2."""
    cluster, lane = cute.arch.block_idx()[1], cute.arch.lane_idx()
    gRow = own_slice(g.w_router, cluster * dense.ROWS + lane)
    if const_expr(plan.experts.stages):
        if lane == 0:
            cute.arch.mbarrier_arrive_and_expect_tx(s.router_full, 2 * dense.ROWS * dense.SLICE)
        cute.arch.sync_warp()
        copy_bytes(router_in_ring(s) + lane * dense.PITCH, gRow, 2 * dense.SLICE, s.router_full, once=True)
    else:
        prefetch_bytes(gRow, 2 * dense.SLICE)
    with cute.arch.elect_one():
        prefetch_share(g.w_down, CLUSTERS * plan.down_rows * HIDDEN, CLUSTERS, SPLIT)
        prefetch_share(g.w_gate_up, 2 * plan.shared_width * HIDDEN, CLUSTERS, SPLIT)
        prefetch_share(g.w_shared, plan.shared_width * HIDDEN, CLUSTERS, SPLIT)
        prefetch_share(g.w_up, plan.tail.owned * LATENT, CLUSTERS, SPLIT)
    mxfp4.prefetch_maps(maps)


@cute.jit
def multiply_dense(g: Operands, s: Shared, plan: Plan) -> None:
    cluster, token, lane = cute.arch.block_idx()[1], warp_index(), cute.arch.lane_idx()
    if const_expr(plan.experts.stages):
        router, pitch = router_in_ring(s), dense.PITCH
        cute.arch.mbarrier_wait(s.router_full, 0)
    else:
        router, pitch = own_slice(g.w_router, cluster * dense.ROWS), HIDDEN
    rHeld, bias = dense.load_half(router, pitch), load(g.bias + cluster * dense.ROWS + lane, 1)[0]
    peek([g.handoffs.soon])
    rX = dense.receive_x(g.handoffs.x, plan.rows)
    rSums = [dense.multiply(rHeld, rX), dense.multiply(dense.load_half(router + 16 * pitch, pitch), rX)]
    dense.send_sums(rSums, s.exchange, 0)
    if dense.has_token():
        logit = dense.receive_sum(s.exchange, 0)
        if token < plan.rows:
            send(g.handoffs.logits + token * EXPERTS + cluster * dense.ROWS + lane, pack([logit]))
        if const_expr(plan.likely_tiles):
            send_favourite(sigmoid(logit) + bias, s)
    expert_stream.publish(s.router_read, plan.experts)
    for tile in cutlass.range(plan.down_tiles, unroll=1):
        project_down(g, rX, s.exchange, tile, plan)
    for first in cutlass.range(16 * cluster, plan.shared_width, 16 * CLUSTERS, unroll=1):
        activate_shared(g, rX, s.exchange, first, plan)


@cute.jit
def send_favourite(key: Float32, s: Shared) -> None:
    lane = cute.arch.lane_idx()
    best = warp_maximum(ordered_bits(key) & -32 | lane)
    if lane < SPLIT:
        store_async(s.favourites + warp_index(), s.favoured, lane, [best.bitcast(Float32)])


@cute.jit
def prefetch_likely(g: mxfp4.Weights, s: Shared, plan: Plan) -> None:
    """HBM would idle while the experts are chosen. One key in 56 wins, so the best of 256 nearly always does."""
    (part, cluster, _), size = cute.arch.block_idx(), plan.likely_tiles * mxfp4.TILE * LATENT // 2 // SPLIT
    wait_for_bytes(s.favoured)
    expert = cluster * dense.ROWS + (warp_maximum(load(s.favourites + cute.arch.lane_idx() % TOKENS, 1)[0]) & 31)
    first = Int64(expert) * (plan.experts.padded * LATENT) + part * size
    with cute.arch.elect_one():
        prefetch_bytes(g.w13_scales + (first >> 4), size // 16)
        prefetch_bytes(g.w13 + first, size)


@cute.jit
def project_down(g: Operands, rX: list[Fragment], s: dense.Exchange, tile: Int32, plan: Plan) -> None:
    """This rank's columns of the latent go to every rank."""
    token, lane, rows = warp_index(), cute.arch.lane_idx(), min(plan.down_rows, dense.ROWS)
    first = cute.arch.block_idx()[1] * plan.down_rows + tile * dense.ROWS
    halves = [dense.load_half(own_slice(g.w_down, first + row), HIDDEN, rows) for row in range(0, rows, 16)]
    rSums = [dense.multiply(half, rX) for half in halves]
    dense.sync_warps()
    dense.send_sums(rSums, s, 1 + tile)
    if dense.has_token():
        word = dense.paired(dense.receive_sum(s, 1 + tile))
        if (token < plan.rows) & (lane < rows) & (lane % 2 == 0):
            column = Int32(g.gathered.rank) * CLUSTERS * plan.down_rows + first + lane
            send(g.gathered.multicast + token * LATENT + column, word, multicast=True)


@cute.jit
def activate_shared(g: Operands, rX: list[Fragment], s: dense.Exchange, first: Int32, plan: Plan) -> None:
    """Sixteen channels of the shared expert: their gates are one half of a tile, and their ups the other."""
    token, lane, tile = warp_index(), cute.arch.lane_idx(), 1 + plan.down_tiles + first // (16 * CLUSTERS)
    rGate = rUp = [Float32(0)] * 4
    for row in cutlass.range(first, 2 * plan.shared_width, plan.shared_width, unroll=1):
        rGate, rUp = rUp, dense.multiply(dense.load_half(own_slice(g.w_gate_up, row), HIDDEN), rX)
    dense.sync_warps()
    dense.send_sums([rGate, rUp], s, tile)
    if dense.has_token():
        gate = dense.receive_sum(s, tile)
        word = dense.paired(Float32(situ(gate, cute.arch.shuffle_sync_down(gate, 16))))
        if (token < plan.rows) & (lane < 16) & (lane % 2 == 0):
            send(g.handoffs.shared_hidden + token * plan.shared_width + first + lane, word)


@cute.jit
def route(g: Operands, row: Int32, smem: Pointer) -> None:
    peek([g.handoffs.soon])
    expert, score = routing.choose(g.handoffs.logits + row * EXPERTS, g.bias, smem)
    place = row * TOP + cute.arch.thread_idx()[0]
    if cute.arch.thread_idx()[0] < TOP:
        send(g.handoffs.ids + place, pack([expert]))
    share = routing.share_of(score)
    if cute.arch.thread_idx()[0] < TOP:
        send(g.handoffs.shares + place, pack([share]))
        store(g.ids + place, expert)
        store(g.shares + place, share)


@cute.jit
def send_shared(g: Operands, plan: Plan) -> None:
    """Each of the four warps makes 16 columns, and sends them to the rank that owns them."""
    (part, cluster, _), lane = cute.arch.block_idx(), cute.arch.lane_idx()
    first = ((cluster * SPLIT + part) * 4 + warp_index() % 4) * 16
    gWeight = g.w_shared + first * plan.shared_width
    token, column = lane // 4, first + lane % 4 * 4
    gSum = tail.owners_slot(g.sums, token, column, plan.tail.owned, plan.tail)
    rSums = pack(dense.project_hidden(gWeight, g.handoffs.shared_hidden, plan.rows, plan.shared_width)).to(BFloat16)
    if token < plan.rows:
        send(gSum, rSums)
        store(g.shared + token * HIDDEN + column, rSums)


@cute.jit
def send_latent(g: Operands, s: expert_stream.Shared, plan: Plan) -> None:
    """The summers' whole work, and then this rank's part of the latent goes to every rank."""
    rTotals, turn = expert_stream.sum_experts(g.weights, g.handoffs.hidden, s, plan.experts)
    cute.arch.griddepcontrol_launch_dependents()  # any earlier, its blocks would crowd onto the SMs that are idle
    rPair = expert_stream.sum_over_cluster(rTotals, s, turn, plan.experts).to(BFloat16)
    token, row = expert_stream.own_pair()
    place = token * LATENT + cute.arch.block_idx()[1] * mxfp4.TILE + row
    if token < plan.rows:
        send(g.latents.multicast + Int32(g.latents.rank) * plan.rows * LATENT + place, rPair, multicast=True)
        store(g.mixed + place, rPair)


@cute.kernel
def finish(
    g: tail.Operands, after: residual.Operands, handed: Handoffs, gathered: Pointer, plan: Constexpr[Plan]
) -> None:
    part, cluster, _ = cute.arch.block_idx()
    if cluster >= tail.CLUSTERS:
        s = residual.set_up(after)
        if warp_index() < residual.WARPS // residual.CLUSTER:
            tail.add_and_mix(after, s, g.sums.own, cluster - tail.CLUSTERS, plan.tail)
    else:
        cute.arch.griddepcontrol_launch_dependents()
        tail.project_up(g, tail.set_up(plan.tail), plan.tail)
        cute.arch.griddepcontrol_wait()
        rearm_handoffs(handed, gathered, part, cluster, plan)


@cute.jit
def rearm_handoffs(handed: Handoffs, gathered: Pointer, part: Int32, cluster: Int32, plan: Plan) -> None:
    word = 4 * ((warp_index() * tail.CLUSTERS + cluster) * tail.SPLIT + part) * 32 + 4 * cute.arch.lane_idx()
    if word < plan.handed_words:
        rearm(handed.soon + word)
    if word < plan.rows * LATENT // 2:
        rearm(gathered + 2 * word)
