"""The routed experts of `moe_block`, with the work spread evenly over 28 clusters whatever the number of experts.

A *job* is one tile of a chosen expert's w13. The clusters take them in turn, and a cluster's blocks share out K. A
*unit* is a tile of w2. Cluster c takes tile c of every expert, and its blocks take the experts in turn. So each column
of the latent is summed over the experts within one cluster. A token keeps its column of every product, chosen or not.

One warp streams the weights of the jobs and then the units through a ring, and one issues the MMAs. Four *summers* read
the results from tensor memory, apply SiTU, and hand the hidden values to all the clusters. Four *feeders* poll for them
and quantize them, each into a slot of its own. On Hopper the summers multiply too.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, const_expr, range_constexpr
from cutlass.cute import Pointer, TensorSSA
from cutlass.pipeline import PipelineUserType, make_pipeline_state

from warpsmith.kernels import tcgen05
from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.cluster import arrive_at_peer, expect_bytes, store_async, wait_for_bytes
from warpsmith.kernels.helpers import load, pack, scalars, store
from warpsmith.kernels.mailbox import peek, send
from warpsmith.kernels.tma import prefetch_bytes
from warpsmith.kernels.tracing import Index
from warpsmith.kernels.warps import warp_index, warp_maximum
from warpsmith.models.kimi_k3.device import mxfp4
from warpsmith.models.kimi_k3.device.handoffs import CLUSTERS, SPLIT, TOKENS, Handoffs
from warpsmith.models.kimi_k3.device.mxfp4 import SCALE_BYTES, TILE, Input, Maps, Ring, Weights
from warpsmith.models.kimi_k3.device.situ import situ
from warpsmith.models.kimi_k3.shapes import EXPERTS, LATENT, TOP

CHUNKS = LATENT // TILE // SPLIT  # of a job, in a block
SLOTS = 4  # of results in tensor memory, and of hidden values in shared memory
ROUTES = TOKENS * TOP
TENSOR_COLUMNS = 128
FED = 192  # channels that a feeder polls at once


class Plan(NamedTuple):
    rows: int
    width: int
    padded: int
    stages: int  # 0 without tcgen05
    early_units: int

    @property
    def tiles(self) -> int:
        """Jobs of an expert."""
        return 2 * self.width // TILE

    @property
    def chunks(self) -> int:
        """Of a unit."""
        return self.padded // TILE


class Barriers(NamedTuple):
    """Those that a whole group of threads arrives at come first."""

    x: Pointer  # the latent is quantized
    taken: Pointer  # [SLOTS]: the summers have read a result
    fed: Pointer  # [SLOTS]
    listed: Pointer  # the chosen experts are
    tabled: Pointer  # and their routes and shares
    done: Pointer  # [SLOTS]: a result is there
    eaten: Pointer  # [SLOTS]: a feeder's slot is free
    summed: Pointer  # [2]: a turn's sums have come, and every block has read those of the turn before


class Shared(NamedTuple):
    ring: Ring
    x: Input
    hidden: Input  # SLOTS units
    sums: Pointer  # [2, SPLIT, TOKENS, 32]: this block's quarter of a tile, from each block
    places: Pointer  # [EXPERTS]: a chosen one's first route, and then its place in the list
    experts: Pointer  # [ROUTES] and their count
    routes: Pointer  # [ROUTES, TOKENS]: by place and token, or -1
    shares: Pointer  # likewise, or 0
    tensor: Pointer  # the address of the tensor memory
    mbars: Barriers


def arrivals(plan: Plan) -> list[int]:
    """Of each of the `Barriers`."""
    eaten = 1 if plan.stages else TILE
    return [*[TILE] * (1 + SLOTS), *[32] * (SLOTS + 2), *[1] * SLOTS, *[eaten] * SLOTS, *[1 + SPLIT] * 2]


def allocate(smem: cutlass.memory.SmemAllocator, mbars: Pointer, ring_mbars: Pointer, plan: Plan) -> Shared:
    firsts = 0, 1, 1 + SLOTS, 1 + 2 * SLOTS, 2 + 2 * SLOTS, 3 + 2 * SLOTS, 3 + 3 * SLOTS, 3 + 4 * SLOTS

    def array(dtype: type[cutlass.Numeric], size: int) -> Pointer:
        return smem.allocate_array(dtype, size, byte_alignment=16)

    return Shared(
        ring=mxfp4.make_ring(smem, plan.stages, ring_mbars),
        x=mxfp4.make_input(smem, CHUNKS),
        hidden=mxfp4.make_input(smem, SLOTS * plan.chunks),
        sums=array(Float32, 2 * TOKENS * TILE),
        places=array(Int32, EXPERTS),
        experts=array(Int32, ROUTES + 1),
        routes=array(Int32, ROUTES * TOKENS),
        shares=array(Float32, ROUTES * TOKENS),
        tensor=array(Int32, 1),
        mbars=Barriers(*(mbars + first for first in firsts)),
    )


@cute.jit
def clear_tables(s: Shared, threads: int, plan: Plan) -> None:
    """Every thread calls it. A barrier must follow."""
    for word in range(4 * cute.arch.thread_idx()[0], ROUTES * TOKENS, 4 * threads):
        store(s.routes + word, [Int32(-1)] * 4)
        store(s.shares + word, [Float32(0)] * 4)
        if word < EXPERTS:
            store(s.places + word, [Int32(ROUTES)] * 4)
    if const_expr(not plan.stages):
        mxfp4.clear_input(s.hidden, SLOTS * plan.chunks, threads)


def own_routes(handed: Pointer, plan: Plan) -> tuple[list[Int32], TensorSSA]:
    """Four in each lane, and their ids or shares. Lanes beyond the last row repeat its last."""
    first = cutlass.min(4 * cute.arch.lane_idx(), plan.rows * TOP - 4)
    return [first + i for i in range(4)], peek([handed + first])[0]


@cute.jit
def list_experts(g: Handoffs, s: Shared, plan: Plan) -> None:
    """One warp writes each chosen expert once."""
    routes, rIds = own_routes(g.ids, plan)
    ids, count, live = scalars(rIds), Int32(0), 4 * cute.arch.lane_idx() < plan.rows * TOP
    for i in range_constexpr(4):
        cute.arch.atomic_min(s.places + ids[i], routes[i], sem="relaxed", scope="cta")
    cute.arch.sync_warp()
    leads = [live & (load(s.places + expert, 1)[0] == route) for expert, route in zip(ids, routes, strict=True)]
    masks = [cute.arch.vote_ballot_sync(each) for each in leads]
    cute.arch.sync_warp()
    for i in range_constexpr(4):
        place = count + cute.arch.popc(masks[i] & cute.arch.lanemask_lt())
        if leads[i]:
            store(s.experts + place, ids[i])
            store(s.places + ids[i], Int32(place))
        count += Int32(cute.arch.popc(masks[i]))
    if cute.arch.lane_idx() == 0:
        store(s.experts + ROUTES, count)
    cute.arch.mbarrier_arrive(s.mbars.listed)


@cute.jit
def fill_tables(g: Handoffs, s: Shared, plan: Plan) -> None:
    """Another warp calls it."""
    cute.arch.mbarrier_wait(s.mbars.listed, 0)
    (routes, rIds), (_, rShares) = own_routes(g.ids, plan), own_routes(g.shares, plan)
    ids, shares = scalars(rIds), scalars(rShares)
    if 4 * cute.arch.lane_idx() < plan.rows * TOP:
        for i in range_constexpr(4):
            entry = load(s.places + ids[i], 1)[0] * TOKENS + routes[i] // TOP
            store(s.routes + entry, routes[i])
            store(s.shares + entry, shares[i])
    cute.arch.mbarrier_arrive(s.mbars.tabled)


def work_of(s: Shared, mbar: Pointer, plan: Plan) -> tuple[Int32, Int32]:
    """Waits for the list or the tables, and counts this block's jobs and units."""
    cute.arch.mbarrier_wait(mbar, 0)
    cute.arch.sync_warp()
    (part, cluster, _), count = cute.arch.block_idx(), uniform(s.experts + ROUTES)
    return quotient(count * plan.tiles + CLUSTERS - 1 - cluster, CLUSTERS), quotient(count + SPLIT - 1 - part, SPLIT)


def uniform(pointer: Pointer) -> Int32:
    """Loops and descriptors that follow from it stay in the uniform registers, which TMA and tcgen05 take."""
    return cute.arch.make_warp_uniform(load(pointer, 1)[0])


def slot_of(number: Int32) -> Int32:
    return number & SLOTS - 1


def parity_of(number: Int32) -> Int32:
    return quotient(number, SLOTS) & 1


def quotient(a: Int32, b: int) -> Int32:
    return Int32(cutlass.Uint32(a) // b)


def job_of(s: Shared, number: Index, plan: Plan) -> tuple[Int32, Int32, Int32]:
    """Its expert's place in the list, its tile of that expert, and its tile among all the experts'."""
    job = cute.arch.block_idx()[1] + number * CLUSTERS
    place = quotient(job, plan.tiles)
    tile = job - place * plan.tiles
    return place, tile, uniform(s.experts + place) * (2 * plan.chunks) + tile


def place_of(unit: Index) -> Int32:
    """Of its expert, in the list."""
    return cute.arch.block_idx()[0] + unit * SPLIT


def tile_of(s: Shared, unit: Index) -> Int32:
    """Among all the experts'."""
    return uniform(s.experts + place_of(unit)) * CLUSTERS + cute.arch.block_idx()[1]


@cute.jit
def stream_weights(g: Weights, maps: Maps, s: Shared, plan: Plan) -> None:
    jobs, units = work_of(s, s.mbars.listed, plan)
    state = make_pipeline_state(PipelineUserType.Producer, plan.stages)
    for job in cutlass.range(jobs, unroll=1):
        first = cute.arch.block_idx()[0] * CHUNKS
        state = mxfp4.fetch_first(g, maps, job_of(s, job, plan)[2], first, CHUNKS, s.ring, state)
        if const_expr(plan.early_units) and job == 0:
            prefetch_units(g, s, units, plan)
    for unit in cutlass.range(units, unroll=1):
        state = mxfp4.fetch_second(g, maps, tile_of(s, unit), plan.chunks, s.ring, state)


@cute.jit
def prefetch_units(g: Weights, s: Shared, units: Int32, plan: Plan) -> None:
    """They are spread out, so that the ring is never full of L2 hits while HBM idles."""
    unit = cute.arch.lane_idx() * cutlass.max(quotient(units, plan.early_units), 1)
    if (cute.arch.lane_idx() < plan.early_units) & (unit < units):
        tile, size = (
            cutlass.Int64(load(s.experts + place_of(unit), 1)[0] * CLUSTERS + cute.arch.block_idx()[1]),
            TILE * plan.padded // 2,
        )
        prefetch_bytes(g.w2 + tile * size, size)
        prefetch_bytes(g.w2_scales + tile * plan.chunks * SCALE_BYTES, plan.chunks * SCALE_BYTES)


def wait_for_slot(mbars: Pointer, number: Int32) -> None:
    """In the first round it returns at once."""
    cute.arch.mbarrier_wait(mbars + slot_of(number), parity_of(number) ^ 1)


@cute.jit
def issue_mmas(s: Shared, plan: Plan) -> None:
    jobs, units = work_of(s, s.mbars.listed, plan)
    tensor, state = uniform(s.tensor), make_pipeline_state(PipelineUserType.Consumer, plan.stages)
    m, x, hidden = mxfp4.make_mmas(s.ring, tensor + SLOTS * TOKENS), mxfp4.describe(s.x), mxfp4.describe(s.hidden)
    cute.arch.mbarrier_wait(s.mbars.x, 0)
    for job in cutlass.range(jobs, unroll=1):
        wait_for_slot(s.mbars.taken, job)
        state = mxfp4.multiply_first(m, x, CHUNKS, tensor + slot_of(job) * TOKENS, state)
        mxfp4.commit(s.mbars.done + slot_of(job))
    for unit in cutlass.range(units, unroll=1):
        result, slot = slot_of(jobs + unit), slot_of(unit)
        wait_for_slot(s.mbars.taken, jobs + unit)
        cute.arch.mbarrier_wait(s.mbars.fed + slot, parity_of(unit))
        state = mxfp4.multiply_second(m, hidden, slot * plan.chunks, plan.width, tensor + result * TOKENS, state)
        mxfp4.commit(s.mbars.done + result)
        mxfp4.commit(s.mbars.eaten + slot)


def publish(mbar: Pointer, plan: Plan) -> None:
    """This thread has written its part of an input."""
    if plan.stages:
        cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.mbarrier_arrive(mbar)


@cute.jit
def quantize_latent(gathered: Pointer, latent: Pointer, s: Shared, plan: Plan) -> None:
    """A summer warp takes the block's columns of a token at a time. One cluster also copies them out."""
    part, cluster, _ = cute.arch.block_idx()
    size = CHUNKS * TILE
    peek([gathered + part * size])  # one sector, so that the polls leave the L2 to the weights
    for token in cutlass.range(warp_index(), plan.rows, TILE // 32, unroll=1):
        first, columns = token * LATENT + part * size, [k + 8 * cute.arch.lane_idx() for k in range(0, size, 256)]
        rValues = peek([gathered + first + cutlass.min(column, size - 8) for column in columns])
        for i in range_constexpr(len(columns)):
            mxfp4.quantize(s.x, token, columns[i], rValues[i].to(Float32), columns[i] < size)
            if (cluster == CLUSTERS - 1) & (columns[i] < size):
                store(latent + first + columns[i], rValues[i])
    publish(s.mbars.x, plan)


@cute.jit
def feed_units(g: Handoffs, s: Shared, plan: Plan) -> None:
    """Lane 4t + c has 8 channels in each 32 of token t. A token that has not chosen the expert repeats one that has."""
    _, units = work_of(s, s.mbars.tabled, plan)
    slot, token, first = slot_of(warp_index()), cute.arch.lane_idx() // 4, cute.arch.lane_idx() % 4 * 8
    for unit in cutlass.range(slot, units, SLOTS, unroll=1):
        route = load(s.routes + place_of(unit) * TOKENS + token, 1)[0]
        gHidden = g.hidden + Int32(cutlass.select_(route < 0, warp_maximum(route), route)) * plan.width
        for start in cutlass.range(first, plan.width, FED, unroll=1):
            rValues = peek([gHidden + start + k + half for k in range(0, FED, 32) for half in (0, 4)])
            wait_for_slot(s.mbars.eaten, unit)
            for i in range_constexpr(FED // 32):
                values, column = pack(scalars(rValues[2 * i]) + scalars(rValues[2 * i + 1])), start + 32 * i
                mxfp4.quantize(s.hidden, token, slot * plan.padded + column, values, cutlass.Boolean(True))
        publish(s.mbars.fed + slot, plan)


def take_result(s: Shared, number: Int32) -> list[Float32]:
    slot = slot_of(number)
    cute.arch.mbarrier_wait(s.mbars.done + slot, parity_of(number))
    rSums = mxfp4.load_sums(load(s.tensor, 1)[0] + slot * TOKENS)
    tcgen05.fence_before_sync()
    cute.arch.mbarrier_arrive(s.mbars.taken + slot)
    return rSums


def job_sums(g: Weights, s: Shared, job: Int32, plan: Plan) -> list[Float32]:
    if plan.stages:
        return take_result(s, job)
    tile, first, (w13, _) = job_of(s, job, plan)[2], cute.arch.block_idx()[0] * CHUNKS, mxfp4.matrices(plan.padded)
    return mxfp4.widened_product(g.w13, g.w13_scales, s.x, tile, first, CHUNKS, w13, plan.rows)


def unit_sums(g: Weights, s: Shared, jobs: Int32, unit: Int32, plan: Plan) -> list[Float32]:
    if plan.stages:
        return take_result(s, jobs + unit)
    slot, (_, w2) = slot_of(unit), mxfp4.matrices(plan.padded)
    first = slot * plan.chunks * TOKENS
    cute.arch.mbarrier_wait(s.mbars.fed + slot, parity_of(unit))
    hidden = Input(s.hidden.codes + first * TILE, s.hidden.scales + first * 16)
    rSums = mxfp4.widened_product(g.w2, g.w2_scales, hidden, tile_of(s, unit), 0, plan.chunks, w2, plan.rows)
    cute.arch.mbarrier_arrive(s.mbars.eaten + slot)
    return rSums


def own_pair() -> tuple[Int32, Int32]:
    """A summer's token, and the first of its two rows of a tile."""
    thread = cute.arch.thread_idx()[0]
    return thread // 16, cute.arch.block_idx()[0] * 32 + thread % 16 * 2


@cute.jit
def sum_over_cluster(rSums: list[Float32], s: Shared, turn: Int32, plan: Plan) -> TensorSSA:
    """Of this summer's `own_pair`. Warp w's rows go to block w. A buffer is free once the turn between has come."""
    thread, sTurn, mbar = cute.arch.thread_idx()[0], s.sums + (turn & 1) * TOKENS * TILE, s.mbars.summed + (turn & 1)
    sOwn = sTurn + cute.arch.block_idx()[0] * TOKENS * 32 + mxfp4.own_place() % 32
    for token in range_constexpr(plan.rows):
        store_async(sOwn + token * 32, mbar, warp_index(), [rSums[token]])
    if thread == 0:
        expect_bytes(mbar, 4 * plan.rows * TILE)
    wait_for_bytes(mbar, turn >> 1 & 1)
    return tree_sum([load(sTurn + part * TOKENS * 32 + 2 * thread, 2) for part in range(SPLIT)])


@cute.jit
def open_turn(s: Shared, turn: Int32) -> None:
    """The summers have read the sums of the turn before."""
    cute.arch.barrier(barrier_id=3, number_of_threads=TILE)
    if cute.arch.thread_idx()[0] < SPLIT:
        arrive_at_peer(s.mbars.summed + (turn & 1), cute.arch.thread_idx()[0])


@cute.jit
def sum_experts(g: Weights, hidden: Pointer, s: Shared, plan: Plan) -> tuple[list[Float32], Int32]:
    """The summers' work. It gives this block's part of the latent, and the turn in which to sum that."""
    open_turn(s, Int32(0))
    jobs, units = work_of(s, s.mbars.tabled, plan)
    token, row = own_pair()
    if const_expr(not plan.stages):
        cute.arch.mbarrier_wait(s.mbars.x, 0)
    for job in cutlass.range(jobs, unroll=1):
        place, tile, _ = job_of(s, job, plan)
        route = load(s.routes + place * TOKENS + token, 1)[0]
        up, gate = scalars(sum_over_cluster(job_sums(g, s, job, plan), s, job, plan))
        if route >= 0:
            send(hidden + route * plan.width + (tile * TILE + row) // 2, pack([Float32(situ(gate, up))]))
        open_turn(s, job + 1)
    rTotals = [Float32(0)] * plan.rows
    for unit in cutlass.range(units, unroll=1):
        shares = scalars(load(s.shares + place_of(unit) * TOKENS, TOKENS))
        terms = zip(rTotals, shares, unit_sums(g, s, jobs, unit, plan), strict=False)
        rTotals = [Float32(cutlass.select_(share == 0.0, old, old + share * new)) for old, share, new in terms]
    return rTotals, jobs
