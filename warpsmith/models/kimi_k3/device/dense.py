"""The BF16 products of `moe_block`: the router, the latent's down projection and the shared expert.

A cluster takes a tile of up to 32 rows of a weight. Its four blocks and their eight warps share out K, and each warp
keeps its columns of x in registers for all the tiles. Warp t of block t % 4 gets the results of token t, a row a lane.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, range_constexpr
from cutlass.cute import Pointer, TensorSSA
from cutlass.memory import SmemAllocator

from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.cluster import store_async, wait_for_bytes
from warpsmith.kernels.helpers import load, pack, scalars, store
from warpsmith.kernels.mailbox import peek
from warpsmith.kernels.mma import Accumulator, Fragment, fragment_product, row_fragments
from warpsmith.kernels.tracing import Index
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.device.handoffs import SPLIT, TOKENS
from warpsmith.models.kimi_k3.shapes import HIDDEN

ROWS, WARPS = 32, 8
SLICE = HIDDEN // SPLIT  # a block's share of K
DEPTH = SLICE // WARPS
PITCH = SLICE + 32  # in shared memory. The padding spreads a fragment's rows over the banks
SUM_PITCH = ROWS + 4  # likewise its tokens
SHARED_DEPTH = 192  # of the shared expert's last product, in registers at once
TILE_SUMS = TOKENS * ROWS  # that a block receives
Half = tuple[list[Fragment], list[Fragment]]
"""Sixteen rows of a tile."""


class Exchange(NamedTuple):
    warps: Pointer  # [WARPS, TOKENS, SUM_PITCH]
    blocks: Pointer  # [tiles, TOKENS // SPLIT, SPLIT, ROWS]
    mbars: Pointer  # for each tile, counting 4 TILE_SUMS bytes


def make_exchange(smem: SmemAllocator, tiles: int, mbars: Pointer) -> Exchange:
    warps = smem.allocate_array(Float32, WARPS * TOKENS * SUM_PITCH, byte_alignment=16)
    return Exchange(warps, smem.allocate_array(Float32, tiles * TILE_SUMS, byte_alignment=16), mbars)


def sync_warps() -> None:
    cute.arch.barrier(barrier_id=2, number_of_threads=32 * WARPS)


def token_fragments(x: Pointer, pitch: int, rows: int, width: int) -> list[Fragment]:
    """As `row_fragments`, from a mailbox. A token that is not there repeats the last."""
    lane = cute.arch.lane_idx()
    start = x + cutlass.min(lane // 4, rows - 1) * pitch + lane % 4 * 8
    return [scalars(each.bitcast(Int32)) for each in peek([start + k for k in range(0, width, 32)])]


def receive_x(x: Pointer, rows: int) -> list[Fragment]:
    return token_fragments(x + cute.arch.block_idx()[0] * SLICE + warp_index() * DEPTH, HIDDEN, rows, DEPTH)


def load_half(first_row: Pointer, pitch: int, rows: int = 16) -> Half:
    """`first_row` is at the block's slice. Eight `rows` are taken twice."""
    start = first_row + cute.arch.lane_idx() // 4 * pitch + warp_index() * DEPTH
    upper = row_fragments(start, DEPTH)
    return upper, row_fragments(start + 8 * pitch, DEPTH) if rows > 8 else upper


def multiply(half: Half, rX: list[Fragment]) -> Accumulator:
    return fragment_product(*half, rX)


def send_sums(rSums: list[Accumulator], s: Exchange, tile: Index) -> None:
    """Of a tile's one or two halves. A barrier must lie between two calls."""
    warp, lane = warp_index(), cute.arch.lane_idx()
    sOwn = s.warps + (warp * TOKENS + lane % 4 * 2) * SUM_PITCH + lane // 4
    for half, four in enumerate(rSums * (2 // len(rSums))):
        for i, value in enumerate(four):
            store(sOwn + i % 2 * SUM_PITCH + 16 * half + i // 2 * 8, value)
    sync_warps()
    total = tree_sum([load(s.warps + (each * TOKENS + warp) * SUM_PITCH + lane, 1)[0] for each in range(WARPS)])
    store_async(_own_sums(s, tile) + cute.arch.block_idx()[0] * ROWS, s.mbars + tile, warp % SPLIT, [total])


def _own_sums(s: Exchange, tile: Index) -> Pointer:
    return s.blocks + tile * TILE_SUMS + warp_index() // SPLIT * SPLIT * ROWS + cute.arch.lane_idx()


def has_token() -> cutlass.Boolean:
    return warp_index() % SPLIT == cute.arch.block_idx()[0]


def receive_sum(s: Exchange, tile: Index) -> Float32:
    """A warp that `has_token` must call it."""
    wait_for_bytes(s.mbars + tile)
    return tree_sum([load(_own_sums(s, tile) + part * ROWS, 1)[0] for part in range(SPLIT)])


def paired(value: Float32) -> TensorSSA:
    """An even lane's value and the next lane's, as a word of a mailbox."""
    return pack([value, cute.arch.shuffle_sync_down(value, 1)]).to(BFloat16)


@cute.jit
def project_hidden(weight: Pointer, hidden: Pointer, rows: int, width: int) -> list[Float32]:
    """One warp takes 16 rows of the shared expert's last matrix. Lane 4g + c gets columns 4c to 4c + 3 of token g."""
    group, rSums = cute.arch.lane_idx() // 4, [Float32(0)] * 4
    gRow = weight + (group // 2 * 4 + group % 2) * width
    for k in cutlass.range(0, width, SHARED_DEPTH, unroll=1):
        rWeights = [row_fragments(gRow + 2 * tile * width + k, SHARED_DEPTH) for tile in range(2)]
        rHidden = token_fragments(hidden + k, width, rows, SHARED_DEPTH)
        for tile in range_constexpr(2):
            four = fragment_product(rHidden, rHidden, rWeights[tile])
            rSums[2 * tile], rSums[2 * tile + 1] = rSums[2 * tile] + four[0], rSums[2 * tile + 1] + four[1]
    return rSums
