"""The routed experts in one launch, with the weight as the 128-row operand of both products.

A unit is one expert with up to 8 of its tokens. A block takes whole units, one after another, so the hidden values
never leave its shared memory. Each block finds its units from the ids, so no launch is spent on sorting. With few
rows a cluster takes one unit: its blocks share out the first product's K and the second's tiles.

Twelve worker warps quantize to MXFP8, apply SiTU and write the results. On Blackwell another warp streams the weights
through a ring, straight on from one product and unit to the next, and a last one issues the block-scaled MMAs. Every
tile has tensor memory of its own, which is free again once the workers have published the product's next input.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Uint8, const_expr, range_constexpr
from cutlass.cute import Pointer
from cutlass.cute.nvgpu import tcgen05

from warpsmith.kernels import hardware_ops as ops
from warpsmith.kernels.helpers import await_inbox, greatest, load, pack, post, scalars, store
from warpsmith.models.kimi_k3.targets.moe_front.kernel import situ
from warpsmith.models.kimi_k3.targets.projection.kernel import warp_index

LATENT, TOP, UNIT, TILE = 3584, 16, 8, 128  # a tile is 128 rows, and a chunk 128 columns
GROUPS = 3  # of 128 workers, which take tiles and tokens in turn
WORKERS, WORKER_WARPS = GROUPS * TILE, GROUPS * 4
SCALE_BYTES, TENSOR_COLUMNS = 512, 512
COUNT, EXPERT, RECORD = UNIT, UNIT + 1, 12  # a unit's record has its routes, their count and the expert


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


class Boxes(NamedTuple):
    w13: ops.Box
    w2: ops.Box
    w2_end: ops.Box  # the last 128 live columns: a box of FP4 cannot be narrower, and this one skips the padding


class Input(NamedTuple):
    codes: Pointer  # [chunks, UNIT, 128] of E4M3, swizzled
    scales: Pointer  # [chunks, UNIT, 16]
    ready: Pointer


class Shared(NamedTuple):
    ring: Pointer  # [stages, 128, 128]: each 16 weights take 8 bytes, then 8 of padding
    scales: Pointer  # [stages, SCALE_BYTES]
    full: Pointer
    empty: Pointer
    done: Pointer  # for each tile of both products
    x: Input
    hidden: Input
    sums: Pointer  # [tokens, cluster, 2 width], of the first product
    summed: Pointer
    units: Pointer  # [slots, RECORD]
    tensor: Pointer  # the address of the tensor memory


def make_plan(cfg: Any) -> Plan:
    routes, across = cfg.rows * TOP, LATENT // TILE
    cluster = next((n for n in (7, 4, 2) if n <= cfg.expert_cluster and n * routes <= cfg.sms), 1)
    clusters, stages = min(routes, cfg.sms), cfg.stages * (cfg.arch != "sm_90a")
    first = Product(2 * cfg.width // TILE, across // cluster, 2 * cfg.padded // TILE, across, 0)
    second = Product(across // cluster, cfg.padded // TILE, across, cfg.padded // TILE, first.tiles)
    return Plan(
        rows=cfg.rows, tokens=min(cfg.rows, UNIT), experts=cfg.experts, width=cfg.width, cluster=cluster,
        clusters=clusters, slots=-(-routes // clusters), stages=stages, threads=WORKERS + 64 * (stages > 0),
        first=first, second=second,
    )  # fmt: skip


@cute.jit
def launch(
    latent: Pointer, ids: Pointer, w13: Pointer, w13_scales: Pointer, w2: Pointer, w2_scales: Pointer, hidden: Pointer,
    routed: Pointer, cfg: Constexpr, stream: CUstream,
) -> None:  # fmt: skip
    plan = make_plan(cfg)
    experts(Operands(ids, latent, w13, w13_scales, w2, w2_scales, routed), make_boxes(w13, w2, plan), plan).launch(
        grid=(plan.cluster, plan.clusters, 1),
        block=(plan.threads, 1, 1),
        cluster=(plan.cluster, 1, 1) if plan.cluster > 1 else None,
        stream=stream,
        use_pdl=True,
    )


def make_boxes(w13: Pointer, w2: Pointer, plan: Plan) -> Boxes | None:
    def box(weights: Pointer, product: Product, chunks: int) -> ops.Box:
        shape = Int32(plan.experts * product.stored_tiles * TILE), chunks * TILE
        layout = cute.make_layout(shape, stride=(product.stored_chunks * TILE, 1))
        return ops.make_box(cute.recast_ptr(weights, dtype=cutlass.Float4E2M1FN), layout, TILE, Uint8)

    if not plan.stages:
        return None
    end = box(w2 + (plan.width - TILE) // 2, plan.second, 1)
    return Boxes(box(w13, plan.first, plan.first.stored_chunks), box(w2, plan.second, plan.second.chunks), end)


@cute.kernel
def experts(g: Operands, boxes: Any, plan: Constexpr) -> None:
    s, warp = allocate(plan), warp_index()
    set_up(s, boxes, plan)
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    units = list_units(g.ids, s, plan)
    if warp < WORKER_WARPS:
        work(g, s, units, plan)
    if const_expr(plan.stages):
        if warp == WORKER_WARPS:
            stream_weights(g, boxes, s, units, plan)
        elif warp == WORKER_WARPS + 1:
            issue_mmas(s, units, plan)
        cute.arch.sync_threads()
        if warp == WORKER_WARPS + 1:
            ops.asm(f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {TENSOR_COLUMNS};", [], load(s.tensor, 1)[0])


def barrier_count(plan: Plan) -> int:
    return 3 + 2 * plan.stages + plan.first.tiles + plan.second.tiles


def allocate(plan: Plan) -> Shared:
    smem = cutlass.memory.SmemAllocator()

    def array(dtype: Any, count: int, alignment: int = 16) -> Pointer:
        return smem.allocate_array(dtype, count, byte_alignment=alignment)

    def make_input(chunks: int, ready: Pointer) -> Input:
        return Input(array(Uint8, chunks * UNIT * TILE, 1024), array(Uint8, chunks * UNIT * 16), ready)

    barriers = array(cutlass.Int64, barrier_count(plan))
    return Shared(
        ring=array(Uint8, max(1, plan.stages * TILE * TILE), 1024),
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
def set_up(s: Shared, boxes: Any, plan: Constexpr) -> None:
    thread = cute.arch.thread_idx()[0]
    if thread < barrier_count(plan):
        cute.arch.mbarrier_init(s.x.ready + thread, Int32(cutlass.select_(thread < 2, WORKERS, 1)))
    if const_expr(plan.stages):
        if warp_index() == WORKER_WARPS:
            for i in range_constexpr(len(boxes)):
                ops.prefetch_box(boxes[i])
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


@cute.jit
def clear(start: Pointer, size: Constexpr, plan: Constexpr) -> None:
    for word in range(4 * cute.arch.thread_idx()[0], size // 4, 4 * plan.threads):
        store(cute.recast_ptr(start, dtype=Int32) + word, [Int32(0)] * 4)


@cute.jit
def list_units(ids: Pointer, s: Shared, plan: Constexpr) -> Int32:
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
def find_leaders(ids: Pointer, sRows: Pointer, plan: Constexpr) -> Int32:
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


def ceiling(a: Any, b: Any) -> Int32:
    return Int32(cutlass.Uint32(a + b - 1) // cutlass.Uint32(b))


def running_sum(value: Int32) -> Int32:
    """Over the lanes up to and with this one."""
    for distance in (1, 2, 4, 8, 16):
        value += cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0) * Int32(cute.arch.lane_idx() >= distance)
    return value


def nth_bit(words: Int32, through: Int32, n: Any) -> Int32:
    """The place of set bit `n` in the warp's words. `through` is the running sum of their set bits."""
    lane = Int32(cute.arch.popc(cute.arch.vote_ballot_sync(through <= n)))
    later = cute.arch.popc(cute.arch.shuffle_sync(words, lane) & Int32(cute.arch.lanemask_gt()))
    bit = cute.arch.popc(cute.arch.vote_ballot_sync(cute.arch.shuffle_sync(through, lane) - later <= n))
    return 32 * lane + Int32(bit)


@cute.jit
def describe_unit(ids: Pointer, route: Any, sUnit: Pointer, plan: Constexpr) -> None:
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


def origin(product: Product, expert: Any) -> tuple[Any, Any]:
    """This block's first tile among all the experts', and its first chunk."""
    part, tile = cute.arch.block_idx()[0], expert * product.stored_tiles
    return (tile + part * product.tiles, 0) if product.first_sum else (tile, part * product.chunks)


def advance(place: tuple[Any, Any], plan: Plan) -> tuple[Any, Any]:
    """The ring's next stage, and the parity of its round."""
    stage, parity = place
    wraps = stage == plan.stages - 1
    return Int32(cutlass.select_(wraps, Int32(0), stage + 1)), parity ^ Int32(wraps)


@cute.jit
def stream_weights(g: Operands, boxes: Boxes, s: Shared, units: Any, plan: Constexpr) -> None:
    place = Int32(0), Int32(0)
    for slot in range(units):
        expert = load(s.units + slot * RECORD + EXPERT, 1)[0]
        first_tile, first_chunk = origin(plan.first, expert)
        for tile in range(first_tile, first_tile + plan.first.tiles):
            for chunk in range(first_chunk, first_chunk + plan.first.chunks):
                gScales = g.w13_scales + (tile * plan.first.stored_chunks + chunk) * SCALE_BYTES
                fetch_chunk(boxes.w13, (tile, chunk), gScales, s, place)
                place = advance(place, plan)
        first_tile, _ = origin(plan.second, expert)
        for tile in range(first_tile, first_tile + plan.second.tiles):
            for k in range_constexpr(plan.second.chunks):
                gScales = g.w2_scales + (tile * plan.second.chunks + k) * SCALE_BYTES
                if const_expr(k < plan.second.chunks - 1):
                    fetch_chunk(boxes.w2, (tile, k), gScales, s, place)
                else:
                    fetch_chunk(boxes.w2_end, (tile, 0), gScales, s, place)
                place = advance(place, plan)


@cute.jit
def fetch_chunk(box: ops.Box, tile: Any, gScales: Pointer, s: Shared, place: Any) -> None:
    stage, parity = place
    cute.arch.mbarrier_wait(s.empty + stage, parity ^ 1)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(s.full + stage, TILE * TILE // 2 + SCALE_BYTES)
        ops.copy_bytes(s.scales + stage * SCALE_BYTES, gScales, SCALE_BYTES, s.full + stage)
    ops.copy_tile(box, s.ring + stage * TILE * TILE, TILE, tile, s.full + stage)


@cute.jit
def issue_mmas(s: Shared, units: Any, plan: Constexpr) -> None:
    tensor, place = load(s.tensor, 1)[0], (Int32(0), Int32(0))
    for slot in range(units):
        cute.arch.mbarrier_wait(s.x.ready, slot % 2)
        for tile in range(plan.first.tiles):
            for chunk in range(plan.first.chunks):
                multiply_chunk(s, s.x, tensor, tile, chunk, place, TILE)
                place = advance(place, plan)
            with cute.arch.elect_one():
                tcgen05.commit(s.done + tile)
        cute.arch.mbarrier_wait(s.hidden.ready, slot % 2)
        for tile in range(plan.first.tiles, plan.first.tiles + plan.second.tiles):
            for k in range_constexpr(plan.second.chunks):
                multiply_chunk(s, s.hidden, tensor, tile, k, place, min(TILE, plan.width - k * TILE))
                place = advance(place, plan)
            with cute.arch.elect_one():
                tcgen05.commit(s.done + tile)


@cute.jit
def multiply_chunk(s: Shared, x: Input, tensor: Any, tile: Any, chunk: Any, place: Any, live: Constexpr) -> None:
    """The stage's last `live` columns by the first of x's chunk."""
    stage, parity = place
    scales = tensor + TENSOR_COLUMNS - 8 - 8 * stage, tensor + TENSOR_COLUMNS - 4 - 8 * stage
    # Descriptors count 16 bytes. Adding to a fixed one is cheaper than making each from its address.
    a = ops.matrix_descriptor(s.ring + (TILE - live), 1024, True) + stage * (TILE * TILE // 16)
    b = ops.matrix_descriptor(x.codes, 1024, True) + chunk * (UNIT * TILE // 16)
    cute.arch.mbarrier_wait(s.full + stage, parity)
    ops.asm("tcgen05.fence::after_thread_sync;", [])
    with cute.arch.elect_one():
        ops.copy_scales(scales[0], ops.matrix_descriptor(s.scales, 128, False) + stage * (SCALE_BYTES // 16))
        # With no step between groups, the 8 tokens' scales fill all 32 rows.
        ops.copy_scales(scales[1], ops.matrix_descriptor(x.scales, 0, False) + chunk * UNIT)
        for k in range_constexpr(live // 32):
            ops.mma_fp4_fp8(tensor + UNIT * tile, a + 2 * k, b + 2 * k, scales, k, chunk + k)
        tcgen05.commit(s.empty + stage)


@cute.jit
def work(g: Operands, s: Shared, units: Any, plan: Constexpr) -> None:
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


def encode(values: cute.TensorSSA, exponent: Int32) -> cute.TensorSSA:
    return (values * ((254 - exponent) << 23).bitcast(Float32)).to(cutlass.Float8E4M3FN).bitcast(Uint8)


@cute.jit
def put(x: Input, token: Any, column: Any, codes: cute.TensorSSA, exponent: Int32) -> None:
    row = column // TILE * UNIT + token
    store(x.codes + row * TILE + ((column % TILE) ^ (token * 16)), codes)
    if column % 32 == 0:
        store(x.scales + row * 16 + column % TILE // 32, Uint8(exponent))


def sync_workers() -> None:
    cute.arch.barrier(barrier_id=1, number_of_threads=WORKERS)


def publish(x: Input, plan: Plan) -> None:
    if plan.stages:
        ops.asm("tcgen05.fence::before_thread_sync;", [])
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.mbarrier_arrive(x.ready)
    else:
        sync_workers()


@cute.jit
def quantize_latents(latent: Pointer, x: Input, sUnit: Pointer, plan: Constexpr) -> None:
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


def own_place() -> Any:
    """A thread has one stored row of a tile. This is that row before the loader's shuffle of each 32."""
    thread = cute.arch.thread_idx()[0]
    return thread % TILE // 32 * 32 + thread % 8 * 4 + thread % 32 // 8


def tile_sums(g: Operands, s: Shared, slot: Any, tile: Any, product: Product, plan: Plan) -> list[Float32]:
    """This thread's row of one of the block's tiles, for each token."""
    if plan.stages:
        cute.arch.mbarrier_wait(s.done + product.first_sum + tile, slot % 2)
        quarter = cute.arch.thread_idx()[0] % TILE // 32 << 21
        return ops.load_columns(load(s.tensor, 1)[0] + quarter + UNIT * (product.first_sum + tile), UNIT)
    first_tile, first_chunk = origin(product, load(s.units + slot * RECORD + EXPERT, 1)[0])
    factors = (g.w2, g.w2_scales, s.hidden) if product.first_sum else (g.w13, g.w13_scales, s.x)
    return widened_product(*factors, first_tile + tile, first_chunk, product, plan.tokens)


@cute.jit
def share_sums(g: Operands, s: Shared, sUnit: Pointer, slot: Any, plan: Constexpr) -> None:
    """Afterwards every block of the cluster has all the partial sums of the first product."""
    count, height = load(sUnit + COUNT, 1)[0], 2 * plan.width
    for tile in range(warp_index() // 4, plan.first.tiles, GROUPS):
        rSums = tile_sums(g, s, slot, tile, plan.first, plan)
        for token in range_constexpr(plan.tokens):
            sSum = s.sums + (token * plan.cluster + cute.arch.block_idx()[0]) * height + tile * TILE + own_place()
            if token < count:
                if const_expr(plan.cluster > 1):
                    for block in range_constexpr(plan.cluster):
                        post(sSum, s.summed, block, [rSums[token]])
                else:
                    store(sSum, rSums[token])
    if const_expr(plan.cluster > 1):
        if cute.arch.thread_idx()[0] == 0:
            size = count * plan.cluster * height * 4
            ops.asm("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", [], s.summed, size)
        await_inbox(s.summed)
    else:
        sync_workers()


@cute.jit
def activate(s: Shared, count: Any, plan: Constexpr) -> None:
    """SiTU and MXFP8. A lane has one channel, so a warp shares a scale."""
    for item in range(cute.arch.thread_idx()[0], count * plan.width, WORKERS):
        token, channel = item // plan.width, item % plan.width
        sPair = s.sums + 2 * (token * plan.cluster * plan.width + channel)
        up, gate = scalars(sum(load(sPair + 2 * part * plan.width, 2) for part in range(plan.cluster)))
        value = Float32(situ(gate, up))
        exponent = exponent_for(ops.warp_maximum(value.bitcast(Int32) & 0x7FFFFFFF))
        put(s.hidden, token, channel, pack(scalars(encode(pack([value] * 4), exponent))[:1]), exponent)
    publish(s.hidden, plan)


@cute.jit
def write_results(g: Operands, s: Shared, sUnit: Pointer, slot: Any, plan: Constexpr) -> None:
    count, routes = load(sUnit + COUNT, 1)[0], scalars(load(sUnit, UNIT))
    gColumn = g.routed + cute.arch.block_idx()[0] * plan.second.tiles * TILE + own_place()
    for tile in range(warp_index() // 4, plan.second.tiles, GROUPS):
        rSums = tile_sums(g, s, slot, tile, plan.second, plan)
        for token in range_constexpr(plan.tokens):
            if token < count:
                store(gColumn + routes[token] * LATENT + tile * TILE, rSums[token])


@cute.jit
def widened_product(
    weights: Pointer, scales: Pointer, x: Input, tile: Any, first_chunk: Any, product: Constexpr, tokens: Constexpr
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
                    rSums[half] = ops.mma(rSums[half], a, b[2 * k : 2 * k + 2])
    return [own_row(rSums, token) for token in range(tokens)]


def byte(pointer: Pointer) -> Int32:
    return Int32(scalars(load(pointer, 1))[0]) & 0xFF


def widened(word: Int32, place: int, scales: Int32) -> Int32:
    """Codes `place` and `place` + 4, scaled. With its bits moved, an E2M1 code is a BF16 that is 2^126 too small."""
    bits = ((word >> 4 * place & 0x70007) << 6) | ((word >> 4 * place & 0x80008) << 12)
    return ops.asm("mul.bf16x2 $0, $1, $2; mul.bf16x2 $0, $0, $3;", [Int32], bits, 0x7E807E80, scales, pure=True)[0]


def own_row(rSums: list[Any], token: int) -> Float32:
    lane, total = cute.arch.lane_idx(), Float32(0)
    for i in range(4):
        value = cute.arch.shuffle_sync(rSums[i // 2][i % 2 * 2 + token % 2], lane % 8 * 4 + token // 2)
        total = Float32(cutlass.select_(lane // 8 == i, value, total))
    return total
