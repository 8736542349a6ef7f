"""The routed experts in one launch, with the weight as the 128-row operand of both products.

A unit is one expert with up to 8 of its tokens. A cluster takes whole units, one after another, so the hidden values
never leave its shared memory. Its blocks share out the first product's K and the second's tiles. Each block finds its
units from the ids, so no launch is spent on sorting.

Twelve worker warps quantize to MXFP8, apply SiTU and write the results. On Blackwell another warp streams the weights
through a ring, straight on from one product and unit to the next, and a last one issues the block-scaled MMAs. Every
tile has tensor memory of its own, which is free again once the workers have published the product's next input.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Numeric, const_expr, range_constexpr
from cutlass.cute import Pointer
from cutlass.pipeline import PipelineUserType, make_pipeline_state

from warpsmith.kernels import tcgen05
from warpsmith.kernels.cluster import arrive_at_peer, expect_bytes, store_async, wait_for_bytes
from warpsmith.kernels.helpers import load, pack, scalars, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.tma import prefetch_bytes
from warpsmith.kernels.tracing import Index
from warpsmith.kernels.warps import running_sum, warp_index, warp_maximum
from warpsmith.models.kimi_k3.device import mxfp4
from warpsmith.models.kimi_k3.device.mxfp4 import TILE, UNIT, Input, Maps, Matrix, Ring, Weights, own_place
from warpsmith.models.kimi_k3.device.situ import situ
from warpsmith.models.kimi_k3.shapes import LATENT, TOP

GROUPS = 3  # of 128 workers, which take tiles and tokens in turn
WORKERS, WORKER_WARPS = GROUPS * TILE, GROUPS * 4
TENSOR_COLUMNS = 512
SHARED_KB, STAGE_KB = 224, 16.5  # for the ring, the inputs and the sums
COUNT, EXPERT, RECORD = UNIT, UNIT + 1, 12  # a unit's record has its routes, their count and the expert


class Config(Protocol):
    rows: int
    experts: int
    width: int
    padded: int
    sms: int
    arch: str
    stages: int
    expert_cluster: int
    least_cluster: int
    guessed_halves: int


class Product(NamedTuple):
    tiles: int  # the most of a block
    chunks: int  # likewise
    stored: Matrix
    first_sum: int  # where its tiles come among those of both products


class Plan(NamedTuple):
    rows: int
    tokens: int  # the most in a unit
    experts: int
    width: int
    cluster: int
    clusters: int
    slots: int  # the most units in a cluster
    stages: int  # 0 without tcgen05
    threads: int
    guessed_halves: int
    first: Product
    second: Product


class Operands(NamedTuple):
    ids: Pointer
    latent: Pointer
    weights: Weights
    routed: Pointer


class Shared(NamedTuple):
    ring: Ring
    ready: Pointer  # two mbarriers, for x and for hidden
    done: Pointer  # for each tile of both products
    x: Input
    hidden: Input
    sums: Pointer  # [tokens, cluster, 2 width], of the first product
    summed: Pointer  # two mbarriers: the sums have come, and every block has read its own
    units: Pointer  # [slots, RECORD]
    tensor: Pointer  # the address of the tensor memory


def make_plan(cfg: Config) -> Plan:
    routes, across = cfg.rows * TOP, LATENT // TILE
    cluster = next((n for n in (7, 6, 4, 2) if n <= cfg.expert_cluster and n * routes <= cfg.sms), cfg.least_cluster)
    clusters, tokens = min(routes, cfg.sms // cluster), min(cfg.rows, UNIT)
    share = -(-across // cluster)
    inputs_kb = (share + cfg.padded // TILE) * 9 / 8 + tokens * cluster * cfg.width / 128
    stages = min(cfg.stages, int((SHARED_KB - inputs_kb) / STAGE_KB)) * (cfg.arch != "sm_90a")
    w13, w2 = mxfp4.matrices(cfg.padded)
    first = Product(2 * cfg.width // TILE, share, w13, 0)
    second = Product(share, w2.chunks, w2, first.tiles)
    return Plan(
        rows=cfg.rows,
        tokens=tokens,
        experts=cfg.experts,
        width=cfg.width,
        cluster=cluster,
        clusters=clusters,
        slots=-(-routes // clusters),
        stages=stages,
        threads=WORKERS + 64 * (stages > 0),
        guessed_halves=cfg.guessed_halves,
        first=first,
        second=second,
    )


@cute.jit
def launch(
    latent: Pointer,
    ids: Pointer,
    w13: Pointer,
    w13_scales: Pointer,
    w2: Pointer,
    w2_scales: Pointer,
    routed: Pointer,
    cfg: Constexpr[Config],
    stream: CUstream,
) -> None:
    plan = make_plan(cfg)
    maps = mxfp4.make_maps(w13, w2, cfg.experts, cfg.width, cfg.padded) if const_expr(plan.stages) else None
    experts(Operands(ids, latent, Weights(w13, w13_scales, w2, w2_scales), routed), maps, plan).launch(
        **overlapped((plan.cluster, plan.clusters, 1), plan.threads, stream, plan.cluster)
    )


@cute.kernel
def experts(g: Operands, maps: Maps | None, plan: Constexpr[Plan]) -> None:
    s, warp = allocate(plan), warp_index()
    set_up(s, maps, plan)
    if const_expr(plan.guessed_halves) and cute.arch.thread_idx()[0] < plan.guessed_halves:
        prefetch_guess(g.weights, plan)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    units = list_units(g.ids, s, plan)
    if warp < WORKER_WARPS:
        work(g, s, units, plan)
    if const_expr(plan.stages):
        if warp == WORKER_WARPS:
            stream_weights(g, maps, s, units, plan)
        elif warp == WORKER_WARPS + 1:
            issue_mmas(s, units, plan)
        cute.arch.sync_threads()
        if warp == WORKER_WARPS + 1:
            tcgen05.free_columns(load(s.tensor, 1)[0], TENSOR_COLUMNS)


def barrier_count(plan: Plan) -> int:
    return 4 + 2 * plan.stages + plan.first.tiles + plan.second.tiles


def allocate(plan: Plan) -> Shared:
    smem = cutlass.memory.SmemAllocator()

    def array(dtype: type[Numeric], count: int, alignment: int = 16) -> Pointer:
        return smem.allocate_array(dtype, count, byte_alignment=alignment)

    barriers = array(cutlass.Int64, barrier_count(plan))
    return Shared(
        ring=mxfp4.make_ring(smem, plan.stages, barriers + 4),
        ready=barriers,
        x=mxfp4.make_input(smem, plan.first.chunks),
        hidden=mxfp4.make_input(smem, plan.second.chunks),
        sums=array(Float32, plan.tokens * plan.cluster * 2 * plan.width),
        summed=barriers + 2,
        done=barriers + 4 + 2 * plan.stages,
        units=array(Int32, plan.slots * RECORD),
        tensor=array(Int32, 1),
    )


@cute.jit
def set_up(s: Shared, maps: Maps | None, plan: Plan) -> None:
    thread = cute.arch.thread_idx()[0]
    if thread < barrier_count(plan):
        arrivals = cutlass.select_(thread < 2, WORKERS, cutlass.select_(thread == 3, plan.cluster, 1))
        cute.arch.mbarrier_init(s.ready + thread, Int32(arrivals))
    if const_expr(plan.stages):
        if warp_index() == WORKER_WARPS:
            mxfp4.prefetch_maps(maps)
        if warp_index() == WORKER_WARPS + 1:
            tcgen05.allocate_columns(s.tensor, TENSOR_COLUMNS)
    else:
        mxfp4.clear_input(s.hidden, plan.second.chunks, plan.threads)
    if const_expr(plan.slots > 1):
        mxfp4.clear(s.x.codes, 8 * plan.experts, plan.threads)
    cute.arch.mbarrier_init_fence()
    if const_expr(plan.cluster > 1):
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


def prefetch_guess(g: Weights, plan: Plan) -> None:
    """Half a tile of the first experts. HBM idles while the router works, and the more rows, the likelier a hit."""
    (part, cluster, _), size = cute.arch.block_idx(), TILE * LATENT // 4
    half = (cluster * plan.cluster + part) * plan.guessed_halves + cute.arch.thread_idx()[0]
    expert, halves = half // (2 * plan.first.tiles) % plan.experts, 2 * plan.first.tiles
    prefetch_bytes(g.w13 + (expert * 2 * plan.first.stored.tiles + half % halves) * size, size)


@cute.jit
def list_units(ids: Pointer, s: Shared, plan: Plan) -> Int32:
    """Writes the records of this cluster's units, and counts them. A unit's first route is its leader."""
    index, warp = cute.arch.block_idx()[1], warp_index()
    if const_expr(plan.slots == 1):
        if warp == 0:
            describe_unit(ids, index, s.units, plan)
        cute.arch.sync_threads()
        return Int32(load(s.units + COUNT, 1)[0] > 0)
    leaders = find_leaders(ids, cute.recast_ptr(s.x.codes, dtype=Int32), plan)
    through = running_sum(cute.arch.popc(leaders))
    total = cute.arch.shuffle_sync(through, 31)
    # As few blocks as need no more rounds. They end together, where a last round of a few could not keep HBM busy.
    active = ceiling(total, sum(Int32(total > slot * plan.clusters) for slot in range(plan.slots)))
    units = sum(Int32((index < active) & (index + slot * active < total)) for slot in range(plan.slots))
    for slot in range(warp, units, plan.threads // 32):
        describe_unit(ids, nth_bit(leaders, through, index + slot * active), s.units + slot * RECORD, plan)
    cute.arch.sync_threads()
    return units


@cute.jit
def find_leaders(ids: Pointer, sRows: Pointer, plan: Plan) -> Int32:
    """A bit for each route, 32 to a lane. `sRows` starts as zeros, and gets a bit for each expert's every row."""
    lane, sLeaders, routes = cute.arch.lane_idx(), sRows + 2 * plan.experts, plan.rows * TOP
    own = [first + cute.arch.thread_idx()[0] for first in range(0, routes, plan.threads)]
    rIds = [load(ids + cutlass.min(route, routes - 1), 1)[0] for route in own]
    for i in range_constexpr(len(own)):
        if own[i] < routes:
            row = own[i] // TOP
            cute.arch.atomic_add(sRows + 2 * rIds[i] + row // 32, Int32(1) << row % 32, sem="relaxed", scope="cta")
    cute.arch.sync_threads()
    for i in range_constexpr(len(own)):
        rows = load(sRows + 2 * rIds[i], 2).bitcast(cutlass.Int64)[0]
        before = Int32(cute.arch.popc(rows & ((cutlass.Int64(1) << cutlass.Int64(own[i] // TOP % 64)) - 1)))
        word = cute.arch.vote_ballot_sync((own[i] < routes) & (before % UNIT == 0))
        if lane == 0:
            store(sLeaders + own[i] // 32, Int32(word))
    cute.arch.sync_threads()
    words = -(-routes // 32)
    return load(sLeaders + cutlass.min(lane, words - 1), 1)[0] * Int32(lane < words)


def ceiling(a: Int32, b: Int32) -> Int32:
    return Int32(cutlass.Uint32(a + b - 1) // cutlass.Uint32(b))


def nth_bit(words: Int32, through: Int32, n: Int32) -> Int32:
    """The place of set bit `n` in the warp's words. `through` is the running sum of their set bits."""
    lane = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(through <= n)))
    later = cute.arch.popc(cute.arch.shuffle_sync(words, lane) & Int32(cute.arch.lanemask_gt()))
    bit = cute.arch.popc(cute.arch.vote_ballot_sync(cute.arch.shuffle_sync(through, lane) - later <= n))
    return 32 * lane + Int32(bit)


@cute.jit
def describe_unit(ids: Pointer, route: Int32, sUnit: Pointer, plan: Plan) -> None:
    """A warp writes the record of the unit that `route` leads. The count is 0 if it leads none."""
    lane, expert = cute.arch.lane_idx(), load(ids + route, 1)[0]
    before, matches, found = Int32(0), Int32(0), []
    for first in range_constexpr(0, plan.rows, 32):
        rIds = load(ids + cutlass.min(first + lane, plan.rows - 1) * TOP, TOP)
        own = (first + lane) * TOP + sum(Int32(rIds[j] == expert) * (j + 1) for j in range(TOP)) - 1
        has = (first + lane < plan.rows) & (own >= (first + lane) * TOP)
        mask = cute.arch.vote_ballot_sync(has)
        found.append((has, own, matches + cute.arch.popc(mask & cute.arch.lanemask_lt())))
        before += cute.arch.popc(cute.arch.vote_ballot_sync(has & (own < route)))
        matches += cute.arch.popc(mask)
    for i in range_constexpr(len(found)):
        has, own, place = found[i]
        if has & (place >= before) & (place < before + UNIT):
            store(sUnit + (place - before), Int32(own))
    if lane == 0:
        count = cutlass.select_(before % UNIT == 0, cutlass.min(matches - before, UNIT), 0)
        store(sUnit + COUNT, [Int32(count), expert])


def own_share(plan: Plan) -> Index:
    """This block's chunks of the first product, and its tiles of the second. A cluster's last may have fewer."""
    most, across = plan.first.chunks, LATENT // TILE
    return cutlass.min(most, across - most * cute.arch.block_idx()[0]) if across % most else most


def origin(product: Product, expert: Int32) -> tuple[Int32, Index]:
    """This block's first tile among all the experts', and its first chunk."""
    part, tile = cute.arch.block_idx()[0], expert * product.stored.tiles
    return (tile + part * product.tiles, 0) if product.first_sum else (tile, part * product.chunks)


@cute.jit
def stream_weights(g: Operands, maps: Maps, s: Shared, units: Int32, plan: Plan) -> None:
    state = make_pipeline_state(PipelineUserType.Producer, plan.stages)
    for slot in range(units):
        expert = load(s.units + slot * RECORD + EXPERT, 1)[0]
        first_tile, first_chunk = origin(plan.first, expert)
        for tile in range(first_tile, first_tile + plan.first.tiles):
            state = mxfp4.fetch_first(g.weights, maps, tile, first_chunk, own_share(plan), s.ring, state)
        first_tile, _ = origin(plan.second, expert)
        for tile in range(first_tile, first_tile + own_share(plan)):
            state = mxfp4.fetch_second(g.weights, maps, tile, plan.second.chunks, s.ring, state)


@cute.jit
def issue_mmas(s: Shared, units: Int32, plan: Plan) -> None:
    tensor, state = load(s.tensor, 1)[0], make_pipeline_state(PipelineUserType.Consumer, plan.stages)
    m = mxfp4.make_mmas(s.ring, tensor + TENSOR_COLUMNS - mxfp4.SCALE_COLUMNS * plan.stages)
    x, hidden = mxfp4.describe(s.x), mxfp4.describe(s.hidden)
    for slot in range(units):
        cute.arch.mbarrier_wait(s.ready, slot % 2)
        for tile in range(plan.first.tiles):
            state = mxfp4.multiply_first(m, x, own_share(plan), tensor + UNIT * tile, state)
            mxfp4.commit(s.done + tile)
        cute.arch.mbarrier_wait(s.ready + 1, slot % 2)
        for tile in range(plan.first.tiles, plan.first.tiles + own_share(plan)):
            state = mxfp4.multiply_second(m, hidden, 0, plan.width, tensor + UNIT * tile, state)
            mxfp4.commit(s.done + tile)


@cute.jit
def work(g: Operands, s: Shared, units: Int32, plan: Plan) -> None:
    if units > 0:
        quantize_latents(g.latent, s, s.units, plan)
    for slot in range(units):
        sUnit = s.units + slot * RECORD
        share_sums(g, s, sUnit, slot, plan)
        activate(s, load(sUnit + COUNT, 1)[0], plan)
        if const_expr(plan.slots > 1):  # noqa: SIM102
            if slot + 1 < units:  # now, so that the MMAs need not pause between the units
                release_sums(s, plan)
                quantize_latents(g.latent, s, sUnit + RECORD, plan)
        write_results(g, s, sUnit, slot, plan)


def sync_workers() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=WORKERS)


def publish(ready: Pointer, plan: Plan) -> None:
    if plan.stages:
        tcgen05.fence_before_sync()
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.mbarrier_arrive(ready)
    else:
        sync_workers()


@cute.jit
def quantize_latents(latent: Pointer, s: Shared, sUnit: Pointer, plan: Plan) -> None:
    """This block's columns of the unit's tokens."""
    most, size = plan.first.chunks * TILE, own_share(plan) * TILE
    columns = [8 * (cute.arch.thread_idx()[0] % TILE) + first for first in range(0, most, 8 * TILE)]
    for token in range(warp_index() // 4, load(sUnit + COUNT, 1)[0], GROUPS):
        gRow = latent + load(sUnit + token, 1)[0] // TOP * LATENT + cute.arch.block_idx()[0] * most
        rInputs = [load(gRow + cutlass.min(column, size - 8), 8) for column in columns]
        for i in range_constexpr(len(columns)):
            mxfp4.quantize(s.x, token, columns[i], rInputs[i].to(Float32), columns[i] < size)
    publish(s.ready, plan)


def tile_sums(g: Operands, s: Shared, slot: Int32, tile: Int32, product: Product, plan: Plan) -> list[Float32]:
    """This thread's row of one of the block's tiles, for each token."""
    if plan.stages:
        cute.arch.mbarrier_wait(s.done + product.first_sum + tile, slot % 2)
        return mxfp4.load_sums(load(s.tensor, 1)[0] + UNIT * (product.first_sum + tile))
    first_tile, first_chunk = origin(product, load(s.units + slot * RECORD + EXPERT, 1)[0])
    w = g.weights
    factors = (w.w2, w.w2_scales, s.hidden) if product.first_sum else (w.w13, w.w13_scales, s.x)
    chunks = product.chunks if product.first_sum else own_share(plan)
    return mxfp4.widened_product(*factors, first_tile + tile, first_chunk, chunks, product.stored, plan.tokens)


@cute.jit
def share_sums(g: Operands, s: Shared, sUnit: Pointer, slot: Int32, plan: Plan) -> None:
    """Afterwards every block of the cluster has all the partial sums of the first product."""
    count, height = load(sUnit + COUNT, 1)[0], 2 * plan.width
    if const_expr(plan.cluster > 1 and plan.slots > 1):
        wait_for_bytes(s.summed + 1, slot % 2 ^ 1)  # for the first unit it returns at once
    for tile in range(warp_index() // 4, plan.first.tiles, GROUPS):
        rSums = tile_sums(g, s, slot, tile, plan.first, plan)
        for token in range_constexpr(plan.tokens):
            sSum = s.sums + (token * plan.cluster + cute.arch.block_idx()[0]) * height + tile * TILE + own_place()
            if token < count:
                if const_expr(plan.cluster > 1):
                    for block in range_constexpr(plan.cluster):
                        store_async(sSum, s.summed, block, [rSums[token]])
                else:
                    store(sSum, rSums[token])
    if const_expr(plan.cluster > 1):
        if cute.arch.thread_idx()[0] == 0:
            expect_bytes(s.summed, count * plan.cluster * height * 4)
        wait_for_bytes(s.summed, slot % 2)
    else:
        sync_workers()


@cute.jit
def release_sums(s: Shared, plan: Plan) -> None:
    """The cluster's blocks may send those of the next unit."""
    if const_expr(plan.cluster > 1):
        sync_workers()
        if cute.arch.thread_idx()[0] < plan.cluster:
            arrive_at_peer(s.summed + 1, cute.arch.thread_idx()[0])


@cute.jit
def activate(s: Shared, count: Int32, plan: Plan) -> None:
    """SiTU and MXFP8. A lane has one channel, so a warp shares a scale."""
    for item in range(cute.arch.thread_idx()[0], count * plan.width, WORKERS):
        token, channel = item // plan.width, item % plan.width
        sPair = s.sums + 2 * (token * plan.cluster * plan.width + channel)
        up, gate = scalars(sum(load(sPair + 2 * part * plan.width, 2) for part in range(plan.cluster)))
        value = Float32(situ(gate, up))
        exponent = mxfp4.exponent_for(warp_maximum(value.bitcast(Int32) & 0x7FFFFFFF))
        mxfp4.put(s.hidden, token, channel, pack(scalars(mxfp4.encode(pack([value] * 4), exponent))[:1]), exponent)
    publish(s.ready + 1, plan)


@cute.jit
def write_results(g: Operands, s: Shared, sUnit: Pointer, slot: Int32, plan: Plan) -> None:
    count, routes = load(sUnit + COUNT, 1)[0], scalars(load(sUnit, UNIT))
    gColumn = g.routed + cute.arch.block_idx()[0] * plan.second.tiles * TILE + own_place()
    for tile in range(warp_index() // 4, own_share(plan), GROUPS):
        rSums = tile_sums(g, s, slot, tile, plan.second, plan)
        for token in range_constexpr(plan.tokens):
            if token < count:
                store(gColumn + routes[token] * LATENT + tile * TILE, rSums[token])
