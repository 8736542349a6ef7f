"""The routed experts: two launches of one grouped GEMM, with the weight as the 128-row operand.

A unit is one expert with up to 8 of its tokens. There is a row of blocks for every route, and those whose route is
not the first of a unit leave at once, so no launch is spent on sorting. Four warps quantize the unit's inputs to
MXFP8 and finish the results. On Blackwell a fifth streams the weights through a ring, and a sixth issues the
block-scaled MMAs. The second launch needs only the ids for its weights, so it fetches them during the first.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Uint8, const_expr, range_constexpr
from cutlass.cute import Pointer
from cutlass.cute.nvgpu import tcgen05

from warpsmith.kernels import hardware_ops as ops
from warpsmith.kernels.helpers import greatest, load, pack, scalars, store
from warpsmith.kernels.moe_front.kernel import situ
from warpsmith.kernels.projection.kernel import warp_index

LATENT, TOP, UNIT, TILE = 3584, 16, 8, 128  # a tile is 128 rows, and a chunk 128 columns
SCALE_BYTES, TENSOR_COLUMNS, FIRST_SCALE_COLUMN = 512, 128, 64


class Layer(NamedTuple):
    """One of the two products."""

    is_first: bool
    rows: int
    inputs: int
    outputs: int
    chunks: int
    stored_tiles: int  # of an expert, with its padding
    tiles: int  # of a block
    stages: int  # 0 without tcgen05


class Operands(NamedTuple):
    ids: Pointer
    source: Pointer
    weights: Pointer
    scales: Pointer
    result: Pointer


class Shared(NamedTuple):
    ring: Pointer  # [stages, 128, 128]: each 16 weights take 8 bytes, then 8 of padding
    x: Pointer  # [chunks, UNIT, 128] of E4M3, swizzled
    x_scales: Pointer  # [chunks, UNIT, 16]
    scales: Pointer  # [stages, SCALE_BYTES]
    barriers: Pointer  # full and empty for each stage, one for x, one for each tile
    routes: Pointer  # [UNIT], then the address of the tensor memory


@cute.jit
def launch(
    latent: Pointer, ids: Pointer, w13: Pointer, w13_scales: Pointer, w2: Pointer, w2_scales: Pointer, hidden: Pointer,
    routed: Pointer, cfg: Constexpr, stream: CUstream,
) -> None:  # fmt: skip
    stages = cfg.stages * (cfg.arch != "sm_90a")
    first = Layer(True, cfg.rows, LATENT, cfg.width, LATENT // TILE, 2 * cfg.padded // TILE, 1, stages)
    second = Layer(False, cfg.rows, cfg.width, LATENT, cfg.padded // TILE, LATENT // TILE, cfg.tiles, stages)
    start(Operands(ids, latent, w13, w13_scales, hidden), first, 2 * cfg.width // TILE, cfg.experts, stream)
    start(Operands(ids, hidden, w2, w2_scales, routed), second, LATENT // TILE // cfg.tiles, cfg.experts, stream)


def start(g: Operands, layer: Layer, blocks: int, experts: int, stream: CUstream) -> None:
    codes, height = cute.recast_ptr(g.weights, dtype=cutlass.Float4E2M1FN), experts * layer.stored_tiles * TILE
    box = ops.matrix_box(codes, height, layer.chunks * TILE, TILE, Uint8) if layer.stages else None
    threads = 192 if layer.stages else 128
    grouped(g, box, layer).launch(
        grid=(blocks, layer.rows * TOP, 1), block=(threads, 1, 1), stream=stream, use_pdl=True
    )


@cute.kernel
def grouped(g: Operands, box: Any, layer: Constexpr) -> None:
    part, route, _ = cute.arch.block_idx()
    s, warp = allocate(layer), warp_index()
    if const_expr(layer.is_first):
        cute.arch.griddepcontrol_wait()
    # The first launch triggers after its wait, so the second may read the ids at once.
    cute.arch.griddepcontrol_launch_dependents()
    expert = load(g.ids + route, 1)[0]
    count, first_tile = (
        find_unit(g.ids, expert, route, s.routes, layer),
        expert * layer.stored_tiles + part * layer.tiles,
    )
    if count > 0:
        if const_expr(layer.stages):
            set_up(s, layer)
        cute.arch.sync_threads()
        if warp < 4:
            if const_expr(not layer.is_first):
                cute.arch.griddepcontrol_wait()
            for token in range(count):
                quantize(g.source, s, token, layer)
            finish_tiles(g, s, count, first_tile, layer)
        if const_expr(layer.stages):
            if warp == 4:
                stream_weights(box, g.scales, s, first_tile, layer)
            elif warp == 5:
                issue_mmas(s, layer)
            cute.arch.sync_threads()
            if warp == 5:
                ops.asm(
                    f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {TENSOR_COLUMNS};",
                    [],
                    load(s.routes + UNIT, 1)[0],
                )


def allocate(layer: Layer) -> Shared:
    smem, stages = cutlass.memory.SmemAllocator(), max(1, layer.stages)
    sizes = (stages * TILE * TILE, layer.chunks * UNIT * TILE, layer.chunks * UNIT * 16, stages * SCALE_BYTES)
    arrays = [smem.allocate_array(Uint8, size, byte_alignment=1024 if i < 2 else 128) for i, size in enumerate(sizes)]
    barriers = smem.allocate_array(cutlass.Int64, 2 * stages + 1 + layer.tiles)
    return Shared._make([*arrays, barriers, smem.allocate_array(Int32, UNIT + 1)])


@cute.jit
def find_unit(ids: Pointer, expert: Any, route: Any, sRoutes: Pointer, layer: Constexpr) -> Int32:
    """Lists the unit's routes, and counts them: 0 unless `route` is the first. Every warp does this for itself."""
    lane, before, matches, found = cute.arch.lane_idx(), Int32(0), Int32(0), []
    for first in range_constexpr(0, layer.rows, 32):
        rIds = load(ids + cutlass.min(first + lane, layer.rows - 1) * TOP, TOP)
        own = (first + lane) * TOP + sum(Int32(rIds[j] == expert) * (j + 1) for j in range(TOP)) - 1
        has = (first + lane < layer.rows) & (own >= (first + lane) * TOP)
        mask = cute.arch.vote_ballot_sync(has)
        found.append((has, own, matches + cute.arch.popc(mask & cute.arch.lanemask_lt())))
        before += cute.arch.popc(cute.arch.vote_ballot_sync(has & (own < route)))
        matches += cute.arch.popc(mask)
    for i in range_constexpr(len(found)):
        has, own, place = found[i]
        if (cute.arch.thread_idx()[0] < 32) & has & (place >= before) & (place < before + UNIT):
            store(sRoutes + (place - before), Int32(own))
    return Int32(cutlass.select_(before % UNIT == 0, cutlass.min(matches - before, UNIT), 0))


@cute.jit
def set_up(s: Shared, layer: Constexpr) -> None:
    thread = cute.arch.thread_idx()[0]
    if thread < 2 * layer.stages + 1 + layer.tiles:
        cute.arch.mbarrier_init(s.barriers + thread, Int32(cutlass.select_(thread == 2 * layer.stages, 128, 1)))
    cute.arch.mbarrier_init_fence()
    if warp_index() == 5:
        cute.arch.alloc_tmem(TENSOR_COLUMNS, s.routes + UNIT)
        cute.arch.relinquish_tmem_alloc_permit()


@cute.jit
def quantize(source: Pointer, s: Shared, token: Any, layer: Constexpr) -> None:
    """Four lanes share a scale: the least power of two that brings their 32 values within 448."""
    thread, route = cute.arch.thread_idx()[0], load(s.routes + token, 1)[0]
    gRow = source + (route // TOP if const_expr(layer.is_first) else route) * layer.inputs
    columns = [8 * thread + first for first in range(0, layer.chunks * TILE, 1024)]
    rInputs = [load(gRow + cutlass.min(column, layer.inputs - 8), 8) for column in columns]
    for i in range_constexpr(len(columns)):
        column, values = columns[i], rInputs[i].to(Float32) * Float32(columns[i] < layer.inputs)
        largest = cute.arch.warp_reduction_max(cute.arch.fmax(greatest(values), greatest(-values)), threads_in_group=4)
        exponent = cutlass.max(((largest.bitcast(Int32) + 0x1FFFFF) >> 23) - 8, 0)
        codes = (values * ((254 - exponent) << 23).bitcast(Float32)).to(cutlass.Float8E4M3FN).bitcast(Uint8)
        if column < layer.chunks * TILE:
            row = column // TILE * UNIT + token
            store(s.x + row * TILE + ((column % TILE) ^ (token * 16)), codes)
            if thread % 4 == 0:
                store(s.x_scales + row * 16 + column % TILE // 32, Uint8(exponent))


@cute.jit
def stream_weights(box: ops.Box, scales: Pointer, s: Shared, first_tile: Any, layer: Constexpr) -> None:
    for step in range(layer.tiles * layer.chunks):
        stage, full = step % layer.stages, s.barriers + step % layer.stages
        if step >= layer.stages:
            cute.arch.mbarrier_wait(full + layer.stages, (step // layer.stages - 1) % 2)
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(full, TILE * TILE // 2 + SCALE_BYTES)
            gScales = scales + (first_tile * layer.chunks + step) * SCALE_BYTES
            ops.copy_bytes(s.scales + stage * SCALE_BYTES, gScales, SCALE_BYTES, full)
        ops.copy_tile(
            box, s.ring + stage * TILE * TILE, TILE, (first_tile + step // layer.chunks, step % layer.chunks), full
        )


@cute.jit
def issue_mmas(s: Shared, layer: Constexpr) -> None:
    tensor, x_ready = load(s.routes + UNIT, 1)[0], s.barriers + 2 * layer.stages
    cute.arch.mbarrier_wait(x_ready, 0)
    for step in range(layer.tiles * layer.chunks):
        stage, tile, chunk = step % layer.stages, step // layer.chunks, step % layer.chunks
        cute.arch.mbarrier_wait(s.barriers + stage, step // layer.stages % 2)
        ops.asm("tcgen05.fence::after_thread_sync;", [])
        with cute.arch.elect_one():
            scales = tensor + FIRST_SCALE_COLUMN + 8 * stage, tensor + FIRST_SCALE_COLUMN + 8 * stage + 4
            ops.copy_scales(scales[0], ops.matrix_descriptor(s.scales + stage * SCALE_BYTES, 128, False))
            # With no step between groups, the 8 tokens' scales fill all 32 rows.
            ops.copy_scales(scales[1], ops.matrix_descriptor(s.x_scales + chunk * UNIT * 16, 0, False))
            a = ops.matrix_descriptor(s.ring + stage * TILE * TILE, 1024, True)
            b = ops.matrix_descriptor(s.x + chunk * UNIT * TILE, 1024, True)
            for k in range_constexpr(4):
                ops.mma_fp4_fp8(tensor + UNIT * tile, a + 2 * k, b + 2 * k, scales, k, chunk + k)
            tcgen05.commit(s.barriers + layer.stages + stage)
            if chunk == layer.chunks - 1:
                tcgen05.commit(x_ready + 1 + tile)


@cute.jit
def finish_tiles(g: Operands, s: Shared, count: Any, first_tile: Any, layer: Constexpr) -> None:
    """A thread has one stored row of a tile."""
    x_ready, thread = s.barriers + 2 * layer.stages, cute.arch.thread_idx()[0]
    if const_expr(layer.stages):
        cute.arch.fence_proxy("async.shared", space="cta")
        cute.arch.mbarrier_arrive(x_ready)
    else:
        cute.arch.sync_threads()
    for tile in range(layer.tiles):
        index = cute.arch.block_idx()[0] * layer.tiles + tile
        if const_expr(layer.stages):
            cute.arch.mbarrier_wait(x_ready + 1 + tile, 0)
            rSums = ops.load_columns(load(s.routes + UNIT, 1)[0] + (thread // 32 << 21) + UNIT * tile, UNIT)
        else:
            rSums = widened_product(g, s, first_tile + tile, layer)
        for token in range_constexpr(min(UNIT, layer.rows)):
            if token < count:
                write(g.result, load(s.routes + token, 1)[0], index, rSums[token], layer)


@cute.jit
def write(result: Pointer, route: Any, tile: Any, total: Float32, layer: Constexpr) -> None:
    """Undoes the loader's shuffle of each 32 rows. In the first product, they are up and gate in turn."""
    thread = cute.arch.thread_idx()[0]
    row = tile * TILE + thread // 32 * 32 + thread % 8 * 4 + thread % 32 // 8
    if const_expr(layer.is_first):
        gate = cute.arch.shuffle_sync_bfly(total, 8)
        if row % 2 == 0:
            store(result + route * layer.outputs + row // 2, Float32(situ(gate, total)))
    else:
        store(result + route * layer.outputs + row, total)


@cute.jit
def widened_product(g: Operands, s: Shared, tile: Any, layer: Constexpr) -> list[Float32]:
    """Without tensor cores that take FP4, both operands widen to BF16. Lane 4g + c takes block c of each chunk."""
    warp, lane = warp_index(), cute.arch.lane_idx()
    group, block, pitch = lane // 4, lane % 4, layer.chunks * TILE // 2
    gRows = g.weights + cutlass.Int64(tile * TILE + 32 * warp + group) * pitch + 16 * block
    gScales = g.scales + tile * layer.chunks * SCALE_BYTES + 16 * group + 4 * warp + block
    rSums = [[Float32(0)] * 4 for _ in range(2)]
    for chunk in cutlass.range(layer.chunks, unroll=4):
        rCodes = [load(gRows + 8 * i * pitch + chunk * TILE // 2, 16).bitcast(Int32) for i in range(4)]
        rScales = [byte(gScales + chunk * SCALE_BYTES + 128 * i) * 0x800080 for i in range(4)]
        x_scale = (byte(s.x_scales + (chunk * UNIT + group) * 16 + block) << 23).bitcast(Float32)
        for word in range_constexpr(4):
            codes = load(s.x + (chunk * UNIT + group) * TILE + ((32 * block + 8 * word) ^ (group * 16)), 8)
            x = scalars(codes.bitcast(cutlass.Float8E4M3FN).to(Float32) * x_scale)
            b = scalars(pack([x[j // 2 + j % 2 * 4] for j in range(8)]).to(cutlass.BFloat16).bitcast(Int32))
            for half in range_constexpr(2):
                for k in range_constexpr(2):
                    a = [
                        widened(rCodes[2 * half + j % 2][word], 2 * k + j // 2, rScales[2 * half + j % 2])
                        for j in range(4)
                    ]
                    rSums[half] = ops.mma(rSums[half], a, b[2 * k : 2 * k + 2])
    return [own_row(rSums, token) for token in range(min(UNIT, layer.rows))]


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
