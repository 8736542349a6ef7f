"""The routed experts in one launch, with the weight as the 128-row operand of both products.

A unit is one expert with up to 8 of its tokens. A block takes whole units, one after another, so the hidden values
never leave its shared memory. Each block finds its units from the ids, so no launch is spent on sorting. With few
rows a cluster takes one unit: its blocks share out the first product's K and the second's tiles.

Twelve worker warps quantize to MXFP8, apply SiTU and write the results. On Blackwell another warp streams the weights
through a ring, straight on from one product and unit to the next, and a last one issues the block-scaled MMAs. Every
tile has tensor memory of its own, which is free again once the workers have published the product's next input.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Numeric, Uint8, const_expr, range_constexpr
from cutlass.cute import Pointer, TensorSSA
from cutlass.pipeline import PipelineState, PipelineUserType, make_pipeline_state

from warpsmith.kernels import tcgen05
from warpsmith.kernels.cluster import expect_bytes, store_async, wait_for_bytes
from warpsmith.kernels.helpers import greatest, load, pack, scalars, store
from warpsmith.kernels.mma import Accumulator, mma
from warpsmith.kernels.pipeline import advanced
from warpsmith.kernels.ptx import asm
from warpsmith.kernels.tma import TensorMap, copy_bytes, copy_tile, make_tensor_map, prefetch_map
from warpsmith.kernels.tracing import Index
from warpsmith.kernels.warps import running_sum, warp_index, warp_maximum
from warpsmith.models.kimi_k3.device.situ import situ
from warpsmith.models.kimi_k3.shapes import LATENT, TOP

UNIT, TILE = 8, 128  # a tile is 128 rows, and a chunk 128 columns
GROUPS = 3  # of 128 workers, which take tiles and tokens in turn
WORKERS, WORKER_WARPS = GROUPS * TILE, GROUPS * 4
SCALE_BYTES, TENSOR_COLUMNS = 512, 512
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


class Product(NamedTuple):
    tiles: int  # of a block
    chunks: int  # of a block
    stored_tiles: int  # of an expert, with its padding
    stored_chunks: int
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
    first: Product
    second: Product


class Operands(NamedTuple):
    ids: Pointer
    latent: Pointer
    w13: Pointer
    w13_scales: Pointer
    w2: Pointer
    w2_scales: Pointer
    routed: Pointer


class Maps(NamedTuple):
    w13: TensorMap
    w2: TensorMap
    w2_end: TensorMap  # the last 128 live columns: a tile of FP4 cannot be narrower, and this one skips the padding


class Input(NamedTuple):
    codes: Pointer  # [chunks, UNIT, 128] of E4M3, swizzled
    scales: Pointer  # [chunks, UNIT, 16]
    ready: Pointer


class Descriptors(NamedTuple):
    """Of an operand's first chunk in shared memory."""

    codes: cutlass.Int64
    scales: cutlass.Int64


class Shared(NamedTuple):
    weights: Pointer  # [stages, 128, 128]: each 16 weights take 8 bytes, then 8 of padding
    scales: Pointer  # [stages, SCALE_BYTES]
    full: Pointer  # not a PipelineTmaUmma: its serial init and its extra elections cost an estimated 1% at one row
    empty: Pointer
    done: Pointer  # for each tile of both products
    x: Input
    hidden: Input
    sums: Pointer  # [tokens, cluster, 2 width], of the first product
    summed: Pointer
    units: Pointer  # [slots, RECORD]
    tensor: Pointer  # the address of the tensor memory


def make_plan(cfg: Config) -> Plan:
    routes, across = cfg.rows * TOP, LATENT // TILE
    cluster = next((n for n in (7, 4, 2) if n <= cfg.expert_cluster and n * routes <= cfg.sms), 1)
    clusters, stages = min(routes, cfg.sms), cfg.stages * (cfg.arch != "sm_90a")
    first = Product(2 * cfg.width // TILE, across // cluster, 2 * cfg.padded // TILE, across, 0)
    second = Product(across // cluster, cfg.padded // TILE, across, cfg.padded // TILE, first.tiles)
    return Plan(
        rows=cfg.rows,
        tokens=min(cfg.rows, UNIT),
        experts=cfg.experts,
        width=cfg.width,
        cluster=cluster,
        clusters=clusters,
        slots=-(-routes // clusters),
        stages=stages,
        threads=WORKERS + 64 * (stages > 0),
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
    experts(Operands(ids, latent, w13, w13_scales, w2, w2_scales, routed), make_maps(w13, w2, plan), plan).launch(
        grid=(plan.cluster, plan.clusters, 1),
        block=(plan.threads, 1, 1),
        cluster=(plan.cluster, 1, 1) if plan.cluster > 1 else None,
        stream=stream,
        use_pdl=True,
    )


def make_maps(w13: Pointer, w2: Pointer, plan: Plan) -> Maps | None:
    def map_of(weights: Pointer, product: Product, chunks: int) -> TensorMap:
        shape = Int32(plan.experts * product.stored_tiles * TILE), chunks * TILE
        layout = cute.make_layout(shape, stride=(product.stored_chunks * TILE, 1))
        return make_tensor_map(
            cute.make_tensor(cute.recast_ptr(weights, dtype=cutlass.Float4E2M1FN), layout), TILE, Uint8
        )

    if not plan.stages:
        return None
    end = map_of(w2 + (plan.width - TILE) // 2, plan.second, 1)
    return Maps(map_of(w13, plan.first, plan.first.stored_chunks), map_of(w2, plan.second, plan.second.chunks), end)


@cute.kernel
def experts(g: Operands, maps: Maps | None, plan: Constexpr[Plan]) -> None:
    s, warp = allocate(plan), warp_index()
    set_up(s, maps, plan)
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
    return 3 + 2 * plan.stages + plan.first.tiles + plan.second.tiles


def allocate(plan: Plan) -> Shared:
    smem = cutlass.memory.SmemAllocator()

    def array(dtype: type[Numeric], count: int, alignment: int = 16) -> Pointer:
        return smem.allocate_array(dtype, count, byte_alignment=alignment)

    def make_input(chunks: int, ready: Pointer) -> Input:
        return Input(array(Uint8, chunks * UNIT * TILE, 1024), array(Uint8, chunks * UNIT * 16), ready)

    barriers = array(cutlass.Int64, barrier_count(plan))
    return Shared(
        weights=array(Uint8, max(1, plan.stages * TILE * TILE), 1024),
        x=make_input(plan.first.chunks, barriers),
        hidden=make_input(plan.second.chunks, barriers + 1),
        scales=array(Uint8, max(1, plan.stages * SCALE_BYTES), 128),
        sums=array(Float32, plan.tokens * plan.cluster * 2 * plan.width),
        summed=barriers + 2,
        full=barriers + 3,
        empty=barriers + 3 + plan.stages,
        done=barriers + 3 + 2 * plan.stages,
        units=array(Int32, plan.slots * RECORD),
        tensor=array(Int32, 1),
    )


@cute.jit
def set_up(s: Shared, maps: Maps | None, plan: Plan) -> None:
    thread = cute.arch.thread_idx()[0]
    if thread < barrier_count(plan):
        cute.arch.mbarrier_init(s.x.ready + thread, Int32(cutlass.select_(thread < 2, WORKERS, 1)))
    if const_expr(plan.stages):
        if warp_index() == WORKER_WARPS:
            prefetch_maps(maps)
        if warp_index() == WORKER_WARPS + 1:
            cute.arch.alloc_tmem(TENSOR_COLUMNS, s.tensor)
            cute.arch.relinquish_tmem_alloc_permit()
    else:  # the widened product runs over the padding too
        clear(s.hidden.codes, plan.second.chunks * UNIT * TILE, plan)
        clear(s.hidden.scales, plan.second.chunks * UNIT * 16, plan)
    if const_expr(plan.slots > 1):
        clear(s.x.codes, 8 * plan.experts, plan)
    cute.arch.mbarrier_init_fence()
    if const_expr(plan.cluster > 1):
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


def prefetch_maps(maps: Maps | None) -> None:
    for each in maps or ():
        prefetch_map(each)


@cute.jit
def clear(start: Pointer, size: int, plan: Plan) -> None:
    for word in range(4 * cute.arch.thread_idx()[0], size // 4, 4 * plan.threads):
        store(cute.recast_ptr(start, dtype=Int32) + word, [Int32(0)] * 4)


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


def origin(product: Product, expert: Int32) -> tuple[Int32, Index]:
    """This block's first tile among all the experts', and its first chunk."""
    part, tile = cute.arch.block_idx()[0], expert * product.stored_tiles
    return (tile + part * product.tiles, 0) if product.first_sum else (tile, part * product.chunks)


@cute.jit
def stream_weights(g: Operands, maps: Maps, s: Shared, units: Int32, plan: Plan) -> None:
    state = make_pipeline_state(PipelineUserType.Producer, plan.stages)
    for slot in range(units):
        expert = load(s.units + slot * RECORD + EXPERT, 1)[0]
        first_tile, first_chunk = origin(plan.first, expert)
        for tile in range(first_tile, first_tile + plan.first.tiles):
            for chunk in range(first_chunk, first_chunk + plan.first.chunks):
                gScales = g.w13_scales + (tile * plan.first.stored_chunks + chunk) * SCALE_BYTES
                fetch_chunk(maps.w13, (tile, chunk), gScales, s, state)
                state = advanced(state)
        first_tile, _ = origin(plan.second, expert)
        for tile in range(first_tile, first_tile + plan.second.tiles):
            for k in range_constexpr(plan.second.chunks):
                gScales = g.w2_scales + (tile * plan.second.chunks + k) * SCALE_BYTES
                if const_expr(k < plan.second.chunks - 1):
                    fetch_chunk(maps.w2, (tile, k), gScales, s, state)
                else:
                    fetch_chunk(maps.w2_end, (tile, 0), gScales, s, state)
                state = advanced(state)


def fetch_chunk(
    source: TensorMap,
    tile: tuple[Index, Index],
    gScales: Pointer,
    s: Shared,
    state: PipelineState,
) -> None:
    full = s.full + state.index
    cute.arch.mbarrier_wait(s.empty + state.index, state.phase)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(full, TILE * TILE // 2 + SCALE_BYTES)
        copy_bytes(s.scales + state.index * SCALE_BYTES, gScales, SCALE_BYTES, full)
    copy_tile(source, s.weights + state.index * TILE * TILE, TILE, tile, full)


def describe(codes: Pointer, scales: Pointer, scale_group_bytes: int) -> Descriptors:
    return Descriptors(
        tcgen05.smem_descriptor(codes, 1024, swizzled=True),
        tcgen05.smem_descriptor(scales, scale_group_bytes, swizzled=False),
    )


@cute.jit
def issue_mmas(s: Shared, units: Int32, plan: Plan) -> None:
    tensor, state = load(s.tensor, 1)[0], make_pipeline_state(PipelineUserType.Consumer, plan.stages)
    # With no step between groups, the 8 tokens' scales fill all 32 rows.
    x, hidden = describe(s.x.codes, s.x.scales, 0), describe(s.hidden.codes, s.hidden.scales, 0)
    weights = describe(s.weights, s.scales, 128)
    for slot in range(units):
        cute.arch.mbarrier_wait(s.x.ready, slot % 2)
        for tile in range(plan.first.tiles):
            for chunk in range(plan.first.chunks):
                multiply_chunk(s, weights, x, tensor, tile, chunk, state, TILE)
                state = advanced(state)
            with cute.arch.elect_one():
                cute.nvgpu.tcgen05.commit(s.done + tile)
        cute.arch.mbarrier_wait(s.hidden.ready, slot % 2)
        for tile in range(plan.first.tiles, plan.first.tiles + plan.second.tiles):
            for k in range_constexpr(plan.second.chunks):
                multiply_chunk(s, weights, hidden, tensor, tile, k, state, min(TILE, plan.width - k * TILE))
                state = advanced(state)
            with cute.arch.elect_one():
                cute.nvgpu.tcgen05.commit(s.done + tile)


@cute.jit
def multiply_chunk(
    s: Shared,
    weights: Descriptors,
    x: Descriptors,
    tensor: Int32,
    tile: Int32,
    chunk: Index,
    state: PipelineState,
    live: int,
) -> None:
    """The stage's last `live` columns by the first of x's chunk."""
    stage = state.index
    scales = tensor + TENSOR_COLUMNS - 8 - 8 * stage, tensor + TENSOR_COLUMNS - 4 - 8 * stage
    # Descriptors count 16 bytes. Adding to a fixed one is cheaper than making each from its address.
    a = weights.codes + (stage * (TILE * TILE // 16) + (TILE - live) // 16)
    b = x.codes + chunk * (UNIT * TILE // 16)
    cute.arch.mbarrier_wait(s.full + stage, state.phase)
    tcgen05.fence_after_sync()
    with cute.arch.elect_one():
        tcgen05.copy_scales(scales[0], weights.scales + stage * (SCALE_BYTES // 16))
        tcgen05.copy_scales(scales[1], x.scales + chunk * UNIT)
        for k in range_constexpr(live // 32):
            tcgen05.mma_fp4_fp8(tensor + UNIT * tile, a + 2 * k, b + 2 * k, scales, k, chunk + k)
        cute.nvgpu.tcgen05.commit(s.empty + stage)


@cute.jit
def work(g: Operands, s: Shared, units: Int32, plan: Plan) -> None:
    if units > 0:
        quantize_latents(g.latent, s.x, s.units, plan)
    for slot in range(units):
        sUnit = s.units + slot * RECORD
        share_sums(g, s, sUnit, slot, plan)
        activate(s, load(sUnit + COUNT, 1)[0], plan)
        if const_expr(plan.slots > 1):  # noqa: SIM102
            if slot + 1 < units:  # now, so that the MMAs need not pause between the units
                quantize_latents(g.latent, s.x, sUnit + RECORD, plan)
        write_results(g, s, sUnit, slot, plan)


def exponent_for(largest: Int32) -> Int32:
    """From the bits of a magnitude: the E8M0 of the least power of two that brings it within 448."""
    return cutlass.max(((largest + 0x1FFFFF) >> 23) - 8, 0)


def encode(values: TensorSSA, exponent: Int32) -> TensorSSA:
    return (values * ((254 - exponent) << 23).bitcast(Float32)).to(cutlass.Float8E4M3FN).bitcast(Uint8)


@cute.jit
def put(x: Input, token: Int32, column: Int32, codes: TensorSSA, exponent: Int32) -> None:
    row = column // TILE * UNIT + token
    store(x.codes + row * TILE + ((column % TILE) ^ (token * 16)), codes)
    if column % 32 == 0:
        store(x.scales + row * 16 + column % TILE // 32, Uint8(exponent))


def sync_workers() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=WORKERS)


def publish(x: Input, plan: Plan) -> None:
    if plan.stages:
        tcgen05.fence_before_sync()
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.mbarrier_arrive(x.ready)
    else:
        sync_workers()


@cute.jit
def quantize_latents(latent: Pointer, x: Input, sUnit: Pointer, plan: Plan) -> None:
    """This block's columns of the unit's tokens. Four lanes share a scale."""
    size = plan.first.chunks * TILE
    columns = [8 * (cute.arch.thread_idx()[0] % TILE) + first for first in range(0, size, 8 * TILE)]
    for token in range(warp_index() // 4, load(sUnit + COUNT, 1)[0], GROUPS):
        gRow = latent + load(sUnit + token, 1)[0] // TOP * LATENT + cute.arch.block_idx()[0] * size
        rInputs = [load(gRow + cutlass.min(column, size - 8), 8) for column in columns]
        for i in range_constexpr(len(columns)):
            values = rInputs[i].to(Float32)
            largest = cute.arch.warp_reduction_max(greatest(cute.math.absf(values)), threads_in_group=4)
            exponent = exponent_for(largest.bitcast(Int32))
            if columns[i] < size:
                put(x, token, columns[i], encode(values, exponent), exponent)
    publish(x, plan)


def own_place() -> Int32:
    """A thread has one stored row of a tile. This is that row before the loader's shuffle of each 32."""
    thread = cute.arch.thread_idx()[0]
    return thread % TILE // 32 * 32 + thread % 8 * 4 + thread % 32 // 8


def tile_sums(g: Operands, s: Shared, slot: Int32, tile: Int32, product: Product, plan: Plan) -> list[Float32]:
    """This thread's row of one of the block's tiles, for each token."""
    if plan.stages:
        cute.arch.mbarrier_wait(s.done + product.first_sum + tile, slot % 2)
        quarter = cute.arch.thread_idx()[0] % TILE // 32 << 21
        return tcgen05.load_columns(load(s.tensor, 1)[0] + quarter + UNIT * (product.first_sum + tile), UNIT)
    first_tile, first_chunk = origin(product, load(s.units + slot * RECORD + EXPERT, 1)[0])
    factors = (g.w2, g.w2_scales, s.hidden) if product.first_sum else (g.w13, g.w13_scales, s.x)
    return widened_product(*factors, first_tile + tile, first_chunk, product, plan.tokens)


@cute.jit
def share_sums(g: Operands, s: Shared, sUnit: Pointer, slot: Int32, plan: Plan) -> None:
    """Afterwards every block of the cluster has all the partial sums of the first product."""
    count, height = load(sUnit + COUNT, 1)[0], 2 * plan.width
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
        wait_for_bytes(s.summed)
    else:
        sync_workers()


@cute.jit
def activate(s: Shared, count: Int32, plan: Plan) -> None:
    """SiTU and MXFP8. A lane has one channel, so a warp shares a scale."""
    for item in range(cute.arch.thread_idx()[0], count * plan.width, WORKERS):
        token, channel = item // plan.width, item % plan.width
        sPair = s.sums + 2 * (token * plan.cluster * plan.width + channel)
        up, gate = scalars(sum(load(sPair + 2 * part * plan.width, 2) for part in range(plan.cluster)))
        value = Float32(situ(gate, up))
        exponent = exponent_for(warp_maximum(value.bitcast(Int32) & 0x7FFFFFFF))
        put(s.hidden, token, channel, pack(scalars(encode(pack([value] * 4), exponent))[:1]), exponent)
    publish(s.hidden, plan)


@cute.jit
def write_results(g: Operands, s: Shared, sUnit: Pointer, slot: Int32, plan: Plan) -> None:
    count, routes = load(sUnit + COUNT, 1)[0], scalars(load(sUnit, UNIT))
    gColumn = g.routed + cute.arch.block_idx()[0] * plan.second.tiles * TILE + own_place()
    for tile in range(warp_index() // 4, plan.second.tiles, GROUPS):
        rSums = tile_sums(g, s, slot, tile, plan.second, plan)
        for token in range_constexpr(plan.tokens):
            if token < count:
                store(gColumn + routes[token] * LATENT + tile * TILE, rSums[token])


@cute.jit
def widened_product(
    weights: Pointer, scales: Pointer, x: Input, tile: Int32, first_chunk: Index, product: Product, tokens: int
) -> list[Float32]:
    """Without tensor cores that take FP4, both operands widen to BF16. Lane 4g + c takes block c of each chunk."""
    warp, lane = warp_index() % 4, cute.arch.lane_idx()
    group, block, pitch = lane // 4, lane % 4, product.stored_chunks * TILE // 2
    gRows = weights + cutlass.Int64(tile * TILE + 32 * warp + group) * pitch + first_chunk * TILE // 2 + 16 * block
    gScales = scales + (tile * product.stored_chunks + first_chunk) * SCALE_BYTES + 16 * group + 4 * warp + block
    rSums = [[Float32(0)] * 4 for _ in range(2)]
    for chunk in cutlass.range(product.chunks, unroll=4):
        rCodes = [load(gRows + 8 * i * pitch + chunk * TILE // 2, 16).bitcast(Int32) for i in range(4)]
        rScales = [byte(gScales + chunk * SCALE_BYTES + 128 * i) * 0x800080 for i in range(4)]
        x_scale = (byte(x.scales + (chunk * UNIT + group) * 16 + block) << 23).bitcast(Float32)
        for word in range_constexpr(4):
            codes = load(x.codes + (chunk * UNIT + group) * TILE + ((32 * block + 8 * word) ^ (group * 16)), 8)
            values = scalars(codes.bitcast(cutlass.Float8E4M3FN).to(Float32) * x_scale)
            b = scalars(pack([values[j // 2 + j % 2 * 4] for j in range(8)]).to(cutlass.BFloat16).bitcast(Int32))
            for half in range_constexpr(2):
                for k in range_constexpr(2):
                    a = [
                        widened(rCodes[2 * half + j % 2][word], 2 * k + j // 2, rScales[2 * half + j % 2])
                        for j in range(4)
                    ]
                    rSums[half] = mma(rSums[half], a, b[2 * k : 2 * k + 2])
    return [own_row(rSums, token) for token in range(tokens)]


def byte(pointer: Pointer) -> Int32:
    return Int32(scalars(load(pointer, 1))[0]) & 0xFF


def widened(word: Int32, place: int, scales: Int32) -> Int32:
    """Codes `place` and `place` + 4, scaled. With its bits moved, an E2M1 code is a BF16 that is 2^126 too small."""
    bits = ((word >> 4 * place & 0x70007) << 6) | ((word >> 4 * place & 0x80008) << 12)
    return asm("mul.bf16x2 $0, $1, $2; mul.bf16x2 $0, $0, $3;", [Int32], bits, 0x7E807E80, scales, pure=True)[0]


def own_row(rSums: list[Accumulator], token: int) -> Float32:
    lane, total = cute.arch.lane_idx(), Float32(0)
    for i in range(4):
        value = cute.arch.shuffle_sync(rSums[i // 2][i % 2 * 2 + token % 2], lane % 8 * 4 + token // 2)
        total = Float32(cutlass.select_(lane // 8 == i, value, total))
    return total
