"""A skinny BF16 GEMM: each block streams a few rows of the weight through a ring in shared memory.

One warp copies weights, and starts before the PDL wait. A second copies x after it. The others multiply on the
tensor cores, with the weight as the 16-row operand, so one token costs no more than eight. A cluster splits K,
which keeps x's traffic below the weight's when there are many tokens. Block t % split gets every partial sum of
token t in its shared memory. The other GEMMs of the layer are built from these stages.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, const_expr, range_constexpr

from warpsmith.kernels.hardware_ops import Box, copy_tile, load_fragments, matrix_box, mma
from warpsmith.kernels.helpers import load, store, store_to_peer

SLAB = 64  # columns in the 128 bytes of a swizzled row
VECTOR = 8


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


class Ring(NamedTuple):
    slabs: cute.Pointer  # [stages, k_warps, m + tokens, SLAB]
    full: cute.Pointer
    empty: cute.Pointer
    sums: cute.Pointer  # [split * k_warps, own tokens, m + 4]


def plan(heights: list[int], k: int, rows: int, sms: int, split: int, ring_kb: int) -> Tile:
    """The smallest tile that covers matrices of these heights with one block to an SM. `split` is an upper limit."""
    while k % (SLAB * split):
        split //= 2
    m = next((m for m in range(16, 256, 16) if split * sum(-(-n // m) for n in heights) <= sms), 256)
    tokens, slabs = rows + -rows % 8, k // SLAB // split
    # With many tokens the warps share out the rows, since each K-warp needs partial sums of its own.
    m_warps = max(w for w in range(1, 9) if m // 16 % w == 0 and w <= max(1, m * tokens // 768))
    fits = max(1, min(8 // m_warps, ring_kb * 8 // (3 * (m + tokens))))
    k_warps = max(w for w in range(1, fits + 1) if slabs % w == 0)
    stages = min(slabs // k_warps, max(2, ring_kb * 8 // (k_warps * (m + tokens))))
    return Tile(rows, tokens, m, split, m_warps, k_warps, slabs // k_warps, stages, 32 * (m_warps * k_warps + 2))


def geometry(tile: Tile, tiles: int, stream: CUstream) -> dict[str, Any]:
    cluster = (tile.split, 1, 1) if tile.split > 1 else None
    shape = {"grid": (tile.split, tiles, 1), "block": (tile.threads, 1, 1), "cluster": cluster}
    return {**shape, "stream": stream, "use_pdl": True}


@cute.jit
def launch(x: cute.Pointer, weight: cute.Pointer, out: cute.Pointer, cfg: Constexpr, stream: CUstream) -> None:
    tile = plan([cfg.n], cfg.k, cfg.rows, cfg.sms, cfg.split, cfg.ring_kb)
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
    sums = smem.allocate_array(Float32, tile.split * tile.k_warps * part_size(tile), byte_alignment=16)
    full = smem.allocate_array(cutlass.Int64, 2 * tile.stages)
    if thread < tile.stages:
        cute.arch.mbarrier_init(full + thread, 2)
        cute.arch.mbarrier_init(full + tile.stages + thread, tile.m_warps * tile.k_warps)
    cute.arch.mbarrier_init_fence()
    cute.arch.sync_threads()
    if const_expr(tile.split > 1):
        cute.arch.cluster_arrive_relaxed()  # a block's shared memory exists only once it has started
    return Ring(slabs, full, full + tile.stages, sums)


def stage_size(tile: Tile) -> int:
    return tile.k_warps * (tile.m + tile.tokens) * SLAB


def part_size(tile: Tile) -> int:
    return -(-tile.rows // tile.split) * (tile.m + 4)  # the padding spreads a fragment's tokens over the banks


def warp_index() -> Any:
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


@cute.jit
def fetch(ring: Ring, box: Box, index: Any, tile: Constexpr, is_weight: Constexpr, first_slab: Any = 0) -> None:
    """The last warp copies tile `index` of the weight, and the one before it copies x."""
    height = tile.m if const_expr(is_weight) else tile.tokens
    if warp_index() == tile.m_warps * tile.k_warps + int(is_weight):
        if const_expr(not is_weight):
            cute.arch.griddepcontrol_wait()
            # Not before the wait: the launch after may rely on all but this one having ended.
            cute.arch.griddepcontrol_launch_dependents()
        for step in range(tile.steps):
            stage, first = step % tile.stages, (cute.arch.block_idx()[0] * tile.steps + step) * tile.k_warps
            if step >= tile.stages:
                cute.arch.mbarrier_wait(ring.empty + stage, (step // tile.stages - 1) % 2)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(ring.full + stage, tile.k_warps * height * SLAB * 2)
            for slab in range_constexpr(tile.k_warps):
                offset = (slab * (tile.m + tile.tokens) + tile.m * (not is_weight)) * SLAB
                copy_tile(
                    box,
                    ring.slabs + stage * stage_size(tile) + offset,
                    height,
                    (index, first_slab + first + slab),
                    ring.full + stage,
                )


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
        for step in range(tile.steps):
            stage = step % tile.stages
            cute.arch.mbarrier_wait(ring.full + stage, step // tile.stages % 2)
            slab = ring.slabs + stage * stage_size(tile) + k_warp * (tile.m + tile.tokens) * SLAB
            rSums = multiply_slab(rSums, slab + first_row * SLAB, slab + tile.m * SLAB, m_tiles, n_tiles)
            if const_expr(tile.steps > tile.stages):
                cute.arch.fence_proxy("async.shared", space="cta")  # the refill must not overtake these reads
                cute.arch.sync_warp()
                with cute.arch.elect_one():
                    cute.arch.mbarrier_arrive(ring.empty + stage)
    if const_expr(tile.split > 1):
        cute.arch.cluster_wait()
    if k_warp < tile.k_warps:
        part = ring.sums + (cute.arch.block_idx()[0] * tile.k_warps + k_warp) * part_size(tile) + first_row
        share_sums(rSums, part, n_tiles, tile)
    if const_expr(tile.split > 1):
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        cute.arch.sync_threads()


def multiply_slab(rSums: list[Any], sWeight: Any, sX: Any, m_tiles: int, n_tiles: int) -> list[Any]:
    lane, rSums = cute.arch.lane_idx(), list(rSums)

    def at(start: Any, row: Any, chunk: Any) -> Any:
        return start + row * SLAB + (chunk ^ lane % 8) * VECTOR

    for half in range(2):
        b = [load_fragments(at(sX, 8 * j + lane % 8, 4 * half + lane // 8)) for j in range(n_tiles)]
        for i, k in ((i, k) for k in range(2) for i in range(m_tiles)):
            a = load_fragments(at(sWeight, 16 * i + lane % 16, 4 * half + 2 * k + lane // 16))
            for j in range(n_tiles):
                rSums[i * n_tiles + j] = mma(rSums[i * n_tiles + j], a, b[j][2 * k : 2 * k + 2])
    return rSums


@cute.jit
def share_sums(rSums: list[Any], part: Any, n_tiles: Constexpr, tile: Constexpr) -> None:
    lane = cute.arch.lane_idx()
    for index in range_constexpr(2 * n_tiles):
        token = index // 2 * 8 + lane % 4 * 2 + index % 2
        if token < tile.rows:
            for i in range_constexpr(2 * len(rSums) // n_tiles):
                place = part + token // tile.split * (tile.m + 4) + 8 * i + lane // 4
                value = rSums[i // 2 * n_tiles + index // 2][i % 2 * 2 + index % 2]
                if const_expr(tile.split > 1):
                    store_to_peer(place, token % tile.split, value)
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
    return sum(load(first + part * part_size(tile), VECTOR) for part in range(tile.split * tile.k_warps))
