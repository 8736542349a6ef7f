"""A skinny BF16 GEMM: each block streams a few rows of the weight through a ring in shared memory.

One warp copies weights, and starts before the PDL wait. A second copies x after it. The others multiply on the
tensor cores, with the weight as the 16-row operand, so one token costs no more than eight. A cluster splits K,
which keeps x's traffic below the weight's when there are many tokens. Block t % split gets every partial sum of
token t in its shared memory. The other GEMMs of the layer are built from these stages.

The weights of the first steps may be held in registers while x is awaited. That frees their stages, so HBM has more to
do between two launches, and leaves less to read once x is there.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, const_expr, range_constexpr

from warpsmith.kernels.hardware_ops import Box, copy_tile, load_fragments, matrix_box, mma
from warpsmith.kernels.helpers import await_inbox, load, make_inbox, post, store, tree_sum

SLAB = 64  # columns in the 128 bytes of a swizzled row
VECTOR = 8
SHARED_KB = 216  # at most, which leaves room for small blocks of other launches
HALF_SM_KB, HALF_SM_REGISTERS = 112, 32768  # a block within these shares its SM with the next launch's
SUM_REGISTERS, HELD_REGISTERS = 96, 64  # of a thread


class Tile(NamedTuple):
    rows: int
    tokens: int  # the rows, padded to the tensor cores' 8
    m: int  # rows of the weight in a block
    split: int
    m_warps: int
    k_warps: int  # each takes one slab of a stage
    steps: int
    stages: int
    threads: int
    held: int = 0  # steps whose weights wait in registers


class Ring(NamedTuple):
    slabs: cute.Pointer  # [stages, k_warps, m + tokens, SLAB]
    full: cute.Pointer
    empty: cute.Pointer
    sums: cute.Pointer  # [split * k_warps, own tokens, m + 4]
    inbox: cute.Pointer
    held_x: cute.Pointer  # [held, k_warps, tokens, SLAB]
    held_full: cute.Pointer


def plan(heights: list[int], k: int, rows: int, sms: int, split: int, ring_kb: int, held_registers: int = 0) -> Tile:
    """The smallest tile that covers matrices of these heights with one block to an SM. `split` is an upper limit."""
    while k % (SLAB * split):
        split //= 2
    m = next((m for m in range(16, 256, 16) if split * sum(-(-n // m) for n in heights) <= sms), 256)
    tokens, slabs = rows + -rows % 8, k // SLAB // split
    room = ring_kb * 8 // (m + tokens)  # in slabs
    m_warps, k_warps = share_out(m // 16, tokens, slabs, room)
    steps = slabs // k_warps
    tile = Tile(rows, tokens, m, split, m_warps, k_warps, steps, 0, 32 * (m_warps * k_warps + 2))
    # With many tokens, a held step's x would take the room that its weights leave.
    held = held_registers * m_warps // m if 2 * tokens < m else 0
    if slabs > 2 * room:  # a long stream overlaps the next launch's; the rest of a thread takes 32 registers
        held = min(held, max(0, HALF_SM_REGISTERS // tile.threads - 32) * m_warps // m)
    left = SHARED_KB * 1024 - shared_bytes(tile._replace(held=held))
    stages = min(steps, max(2, min(room // k_warps, left // (2 * stage_size(tile)))))
    return tile._replace(stages=stages, held=min(held, stages))


def share_out(m_tiles: int, tokens: int, slabs: int, room: int) -> tuple[int, int]:
    """Warps along the weight's rows and along K. The first each read all of x, and the second need larger stages."""
    choices = [w for w in range(1, 17) if m_tiles % w == 0 and m_tiles // w * tokens // 2 <= SUM_REGISTERS]
    few, streams = tokens <= 16, slabs > 2 * room
    # A long stream wants small stages, so its warps share out the rows.
    m_warps = max(w for w in choices if w <= max(11, choices[0])) if few and streams else choices[0]
    most = max(1, min((8 if few else 4) // m_warps, room // 3))
    k_warps = max(w for w in range(1, most + 1) if slabs % w == 0)
    # Each of the SM's four schedulers should have a warp.
    return next((w for w in choices if m_warps <= w and 4 <= w * k_warps <= 10), m_warps), k_warps


def shared_bytes(tile: Tile) -> int:
    held_x = tile.held * tile.k_warps * tile.tokens * SLAB
    return 2 * (tile.stages * stage_size(tile) + held_x) + 4 * tile.split * tile.k_warps * part_size(tile)


def geometry(tile: Tile, tiles: int, stream: CUstream) -> dict[str, Any]:
    cluster = (tile.split, 1, 1) if tile.split > 1 else None
    shape = {"grid": (tile.split, tiles, 1), "block": (tile.threads, 1, 1), "cluster": cluster}
    return {**shape, "stream": stream, "use_pdl": True}


@cute.jit
def launch(x: cute.Pointer, weight: cute.Pointer, out: cute.Pointer, cfg: Constexpr, stream: CUstream) -> None:
    tile = plan([cfg.n], cfg.k, cfg.rows, cfg.sms, cfg.split, cfg.ring_kb, HELD_REGISTERS)
    # With many tokens, x and the sums leave too little of half an SM for the weights.
    if const_expr(cfg.rows > 32 or (cfg.rows > 16 and shared_bytes(tile) > HALF_SM_KB * 1024)):
        tile = plan([cfg.n], cfg.k, cfg.rows, cfg.sms, cfg.split, SHARED_KB)
    boxes = matrix_box(weight, cfg.n, cfg.k, tile.m), matrix_box(x, cfg.rows, cfg.k, tile.tokens)
    projection(*boxes, out, cfg.n, tile).launch(**geometry(tile, -(-cfg.n // tile.m), stream))


@cute.kernel
def projection(weight: Box, x: Box, out: cute.Pointer, n: Constexpr, tile: Constexpr) -> None:
    ring = make_ring(tile)
    fetch(ring, weight, cute.arch.block_idx()[1], tile, True)
    multiply(ring, x, tile)
    write_rows(ring, out, cute.arch.block_idx()[1], n, tile)


@cute.jit
def write_rows(ring: Ring, out: cute.Pointer, index: Any, n: Constexpr, tile: Constexpr) -> None:
    for item in range(cute.arch.thread_idx()[0], items(tile), tile.threads):
        token, column = locate(item, tile)
        if (token < tile.rows) & (index * tile.m + column < n):
            store(out + token * n + index * tile.m + column, total(ring, token, column, tile))


@cute.jit
def make_ring(tile: Constexpr) -> Ring:
    smem, thread = cutlass.memory.SmemAllocator(), cute.arch.thread_idx()[0]
    slabs = smem.allocate_array(BFloat16, tile.stages * stage_size(tile), byte_alignment=1024)
    held_x = slabs
    if const_expr(tile.held):
        held_x = smem.allocate_array(BFloat16, tile.held * tile.k_warps * tile.tokens * SLAB, byte_alignment=1024)
    sums = smem.allocate_array(Float32, tile.split * tile.k_warps * part_size(tile), byte_alignment=16)
    full = smem.allocate_array(cutlass.Int64, 2 * tile.stages + 2)
    inbox, held_full = full + 2 * tile.stages, full + 2 * tile.stages + 1
    if const_expr(tile.held) and thread == 0:
        cute.arch.mbarrier_init(held_full, 1)
    if const_expr(tile.split > 1) and thread == 0:
        own_tokens = (tile.rows + tile.split - 1 - cute.arch.block_idx()[0]) // tile.split
        make_inbox(inbox, tile.split * tile.k_warps * own_tokens * tile.m * 4)
    if thread < tile.stages:
        cute.arch.mbarrier_init(full + thread, 2)
        cute.arch.mbarrier_init(full + tile.stages + thread, tile.m_warps * tile.k_warps)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if const_expr(tile.split > 1):
        cute.arch.cluster_arrive_relaxed()  # a block's shared memory exists only once it has started
    return Ring(slabs, full, full + tile.stages, sums, inbox, held_x, held_full)


def stage_size(tile: Tile) -> int:
    return tile.k_warps * (tile.m + tile.tokens) * SLAB


def part_size(tile: Tile) -> int:
    return -(-tile.rows // tile.split) * (tile.m + 4)  # the padding spreads a fragment's tokens over the banks


def warp_index() -> Any:
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


@cute.jit
def fetch(ring: Ring, box: Box, index: Any, tile: Constexpr, is_weight: Constexpr, first_slab: Any = 0) -> None:
    """The last warp copies tile `index` of the weight, and the one before it copies x."""
    first = first_slab + cute.arch.block_idx()[0] * tile.steps * tile.k_warps
    if warp_index() == tile.m_warps * tile.k_warps + int(is_weight):
        if const_expr(is_weight):
            for step in range(tile.steps):
                # A long stream's first refills go behind x, so that HBM is busy while x is on its way.
                if const_expr(tile.held and tile.steps > tile.stages + tile.held) and step == tile.stages:
                    cute.arch.griddepcontrol_wait()
                fill_stage(ring, box, index, first, step, tile, True)
        else:
            if const_expr(tile.held):
                with cute.arch.elect_one():
                    for stage in range_constexpr(tile.held):
                        cute.arch.mbarrier_arrive(ring.full + stage)
                    cute.arch.mbarrier_arrive_and_expect_tx(
                        ring.held_full, tile.held * tile.k_warps * tile.tokens * SLAB * 2
                    )
            cute.arch.griddepcontrol_wait()
            # Not before the wait: the launch after may rely on all but this one having ended.
            cute.arch.griddepcontrol_launch_dependents()
            for slab in range_constexpr(tile.held * tile.k_warps):
                copy_tile(
                    box, ring.held_x + slab * tile.tokens * SLAB, tile.tokens, (index, first + slab), ring.held_full
                )
            for step in range(tile.held, tile.steps):
                fill_stage(ring, box, index, first, step, tile, False)


@cute.jit
def fill_stage(ring: Ring, box: Box, index: Any, first: Any, step: Any, tile: Constexpr, is_weight: Constexpr) -> None:
    height = tile.m if const_expr(is_weight) else tile.tokens
    stage = step % tile.stages
    if step >= tile.stages:
        cute.arch.mbarrier_wait(ring.empty + stage, (step // tile.stages - 1) % 2)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(ring.full + stage, tile.k_warps * height * SLAB * 2)
    for slab in range_constexpr(tile.k_warps):
        to = ring.slabs + stage * stage_size(tile) + (slab * (tile.m + tile.tokens) + tile.m * (not is_weight)) * SLAB
        copy_tile(box, to, height, (index, first + step * tile.k_warps + slab), ring.full + stage)


@cute.jit
def multiply(ring: Ring, x: Box, tile: Constexpr, first_slab: Any = 0) -> None:
    """Every thread calls it. Afterwards all of them are behind the PDL wait, and may ask for totals.

    x is read from column SLAB * first_slab on.
    """
    fetch(ring, x, 0, tile, False, first_slab)
    warp, m_tiles, n_tiles = warp_index(), tile.m // 16 // tile.m_warps, tile.tokens // 8
    first_row, k_warp = warp % tile.m_warps * m_tiles * 16, warp // tile.m_warps
    rSums = [[Float32(0)] * 4 for _ in range(m_tiles * n_tiles)]
    if k_warp < tile.k_warps:
        slabs = ring.slabs + k_warp * (tile.m + tile.tokens) * SLAB
        rHeld = []
        for early in range_constexpr(tile.held):
            cute.arch.mbarrier_wait(ring.full + early, 0)
            rHeld.append(weight_fragments(slabs + early * stage_size(tile) + first_row * SLAB, m_tiles))
            release(ring, early, tile)
        if const_expr(tile.held):
            cute.arch.mbarrier_wait(ring.held_full, 0)
        for early in range_constexpr(tile.held):
            sX = ring.held_x + (early * tile.k_warps + k_warp) * tile.tokens * SLAB
            rSums = multiply_slab(rSums, rHeld[early], x_fragments(sX, n_tiles))
        for step in range(tile.held, tile.steps):
            stage = step % tile.stages
            cute.arch.mbarrier_wait(ring.full + stage, step // tile.stages % 2)
            slab = slabs + stage * stage_size(tile)
            rX = x_fragments(slab + tile.m * SLAB, n_tiles)
            rWeight = weight_fragments(slab + first_row * SLAB, m_tiles)
            release(ring, stage, tile)
            rSums = multiply_slab(rSums, rWeight, rX)
    if const_expr(tile.split > 1):
        cute.arch.cluster_wait()
    if k_warp < tile.k_warps:
        part = ring.sums + (cute.arch.block_idx()[0] * tile.k_warps + k_warp) * part_size(tile) + first_row
        share_sums(rSums, part, ring.inbox, n_tiles, tile)
    cute.arch.sync_threads()
    if const_expr(tile.split > 1):
        await_inbox(ring.inbox)


@cute.jit
def release(ring: Ring, stage: Any, tile: Constexpr) -> None:
    if const_expr(tile.steps > tile.stages):
        cute.arch.fence_proxy("async.shared", space="cta")  # the refill must not overtake these reads
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive(ring.empty + stage)


def swizzled(start: Any, row: Any, chunk: Any) -> Any:
    """For a row whose low three bits are the lane's."""
    return start + row * SLAB + (chunk ^ cute.arch.lane_idx() & 7) * VECTOR


def weight_fragments(sWeight: Any, m_tiles: int) -> list[Any]:
    """By 16 columns, then by 16 rows."""
    lane = cute.arch.lane_idx()
    starts = [swizzled(sWeight, lane & 15, 2 * k + (lane >> 4)) for k in range(4)]
    return [[load_fragments(start + 16 * i * SLAB) for i in range(m_tiles)] for start in starts]


def x_fragments(sX: Any, n_tiles: int) -> list[Any]:
    """By 32 columns, then by 8 tokens."""
    lane = cute.arch.lane_idx()
    starts = [swizzled(sX, lane & 7, 4 * half + (lane >> 3)) for half in range(2)]
    return [[load_fragments(start + 8 * j * SLAB) for j in range(n_tiles)] for start in starts]


def multiply_slab(rSums: list[Any], rWeight: list[Any], rX: list[Any]) -> list[Any]:
    for k, column in enumerate(rWeight):
        factors = [(a, b[k % 2 * 2 : k % 2 * 2 + 2]) for a in column for b in rX[k // 2]]
        rSums = [mma(total, a, b) for total, (a, b) in zip(rSums, factors, strict=True)]
    return rSums


@cute.jit
def share_sums(rSums: list[Any], part: Any, inbox: Any, n_tiles: Constexpr, tile: Constexpr) -> None:
    lane = cute.arch.lane_idx()
    for index in range_constexpr(2 * n_tiles):
        token = index // 2 * 8 + lane % 4 * 2 + index % 2
        if token < tile.rows:
            for i in range_constexpr(2 * len(rSums) // n_tiles):
                place = part + token // tile.split * (tile.m + 4) + 8 * i + lane // 4
                value = rSums[i // 2 * n_tiles + index // 2][i % 2 * 2 + index % 2]
                if const_expr(tile.split > 1):
                    post(place, inbox, token % tile.split, [value])
                else:
                    store(place, value)


def items(tile: Tile) -> int:
    """A block finishes this many runs of 8 columns. The last may be of a token that is not there."""
    return -(-tile.rows // tile.split) * tile.m // VECTOR


def locate(item: Any, tile: Tile) -> tuple[Any, Any]:
    """An item's token, and its first column in the tile."""
    return item // (tile.m // VECTOR) * tile.split + cute.arch.block_idx()[0], item % (tile.m // VECTOR) * VECTOR


def total(ring: Ring, token: Any, column: Any, tile: Tile) -> cute.TensorSSA:
    first = ring.sums + token // tile.split * (tile.m + 4) + column
    return tree_sum([load(first + part * part_size(tile), VECTOR) for part in range(tile.split * tile.k_warps)])
