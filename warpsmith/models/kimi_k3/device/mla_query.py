"""The stages of MLA's first launch: the query's norm, q_b and W_UK, and the new entries of the cache.

A block has 16 rows of q_b, and holds them in registers from before the PDL wait. So it needs little shared memory, and
can start beside the input projection. Its warps share out K. The norm's weight is folded into those rows, and its scale
is left to the attention, so the input goes to the tensor cores as it is.

A cluster has the 128 rows of one head that W_UK absorbs. Its blocks send each other their results, and each makes 64 of
the latent columns. Other clusters have the 64 last rows of two heads, which need no exchange. In the last
cluster a warp has one row: it finds that scale, or inserts the entry. With a `Rope`, the 64 last values of each query
and entry are rotated.
"""

import math
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels.arithmetic import fast_rsqrt, tree_sum
from warpsmith.kernels.cluster import init_mbarrier, store_async, wait_for_bytes
from warpsmith.kernels.helpers import dot, lane_sum, load, pack, scalars, store
from warpsmith.kernels.mma import Fragment, mma, row_fragments
from warpsmith.kernels.ptx import asm
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.device.mla_splits import Cache, Shape, wait_and_trigger
from warpsmith.models.kimi_k3.shapes import ENTRY, EPS, KV_RANK, NOPE, PAGE, Q_RANK, QUERY, ROPE

CLUSTER, WARPS = 8, 8
HEIGHT, DEPTH = NOPE // CLUSTER, Q_RANK // WARPS  # a block's rows of q_b, and a warp's columns
SCORE_SCALE = QUERY**-0.5 * math.log2(math.e)  # for exp2
STEP = 8  # tokens in one MMA
# The padding spreads each access over the banks.
TOKEN_PITCH = HEIGHT + 4
WARP_PITCH = STEP * TOKEN_PITCH
NOPE_PITCH = NOPE // 2 + 16  # pairs of BF16


class Tile(NamedTuple):
    heads: int
    tokens: int
    pitch: int  # of the projected rows
    rows: int
    steps: int  # of a cluster

    @property
    def clusters(self) -> int:
        """Of a group of rows: one for each head, one for each two heads, and one for the scales and entries."""
        return self.heads + self.heads // 2 + 1

    @property
    def row_groups(self) -> int:
        return -(-self.rows // (STEP * self.steps))


class Rope(NamedTuple):
    positions: Pointer
    rotations: Pointer  # [positions, ROPE]: the cosines, then the sines


class Shared(NamedTuple):
    sums: Pointer  # [1 or 2, WARPS, WARP_PITCH]
    nope: Pointer  # [steps * STEP, NOPE_PITCH]
    arrived: Pointer


def choose_tile(shape: Shape, rows: int, most_blocks: int) -> Tile:
    """With the fewest rows to a cluster that keep the grid within `most_blocks`, if any do."""
    tiles = [Tile(shape.heads, shape.tokens, shape.pitch, rows, steps) for steps in range(1, -(-rows // STEP) + 1)]
    return next((each for each in tiles if CLUSTER * each.clusters * each.row_groups <= most_blocks), tiles[-1])


def allocate(tile: Tile) -> Shared:
    smem = cutlass.memory.SmemAllocator()
    return Shared(
        smem.allocate_array(Float32, min(2, tile.steps) * WARPS * WARP_PITCH, byte_alignment=16),
        smem.allocate_array(Float32, tile.steps * STEP * NOPE_PITCH, byte_alignment=16),
        smem.allocate_array(Int64, 1),
    )


@cute.jit
def set_up(s: Shared, tile: Tile) -> None:
    """A `cluster_wait` must follow."""
    if cute.arch.thread_idx()[0] == 0:
        init_mbarrier(s.arrived, tile.steps * STEP * NOPE * 2)
    cute.arch.cluster_arrive_relaxed()


def first_weight_row(cluster: Int32, tile: Tile) -> Int32:
    """This block's, in q_b."""
    block, blocks_a_head = cute.arch.block_idx()[0], (QUERY - NOPE) // HEIGHT
    head = 2 * (cluster - tile.heads) + block // blocks_a_head
    unabsorbed = head * QUERY + NOPE + block % blocks_a_head * HEIGHT
    return Int32(cutlass.select_(cluster < tile.heads, cluster * QUERY + block * HEIGHT, unabsorbed))


def load_weights(gRows: Pointer, q_norm: Pointer) -> list[Fragment]:
    """The first operand of each of the warp's MMAs, times the norm's weight."""
    first = warp_index() * DEPTH
    gRow = gRows + cute.arch.lane_idx() // 4 * Q_RANK + first
    rRows = [row_fragments(gRow + 8 * half * Q_RANK, DEPTH) for half in range(2)]
    rNorm = row_fragments(q_norm + first, DEPTH)
    # Not pure, or the compiler would move the products behind the PDL wait.
    return [
        [asm("mul.bf16x2 $0, $1, $2;", [Int32], row[k + i], norm[k + i])[0] for i in range(2) for row in rows]
        for *rows, norm in zip(*rRows, rNorm, strict=True)
        for k in (0, 2)
    ]


def load_absorber(gHead: Pointer) -> list[Fragment]:
    """The warp's 8 rows of a head's W_UK."""
    return row_fragments(gHead + (first_latent() + cute.arch.lane_idx() // 4) * NOPE, NOPE)


def first_latent() -> Int32:
    return 8 * (cute.arch.block_idx()[0] * WARPS + warp_index())


def load_tokens(projected: Pointer, first: Int32, tile: Tile) -> list[Fragment]:
    """The warp's columns of 8 rows. Those beyond the last repeat it."""
    row = cutlass.min(first + cute.arch.lane_idx() // 4, tile.rows - 1)
    return row_fragments(projected + row * tile.pitch + warp_index() * DEPTH, DEPTH)


def multiply(rWeights: list[Fragment], rTokens: list[Fragment], sSums: Pointer) -> None:
    """Leaves the warp's part of each sum."""
    lane, chains = cute.arch.lane_idx(), [[Float32(0)] * 4 for _ in range(2)]
    for i, x in enumerate(rTokens):
        chains = [mma(chains[k], rWeights[2 * i + k], x[2 * k : 2 * k + 2]) for k in range(2)]
    sToken = sSums + warp_index() * WARP_PITCH + lane % 4 * 2 * TOKEN_PITCH
    for i in range(4):
        store(sToken + i % 2 * TOKEN_PITCH + i // 2 * 8 + lane // 4, chains[0][i] + chains[1][i])


def summed_pair(sSums: Pointer) -> cute.TensorSSA:
    """Warp w has token w, and lane l its results 2 (l % 8) and the next."""
    sPair = sSums + warp_index() * TOKEN_PITCH + cute.arch.lane_idx() % 8 * 2
    return tree_sum([load(sPair + warp * WARP_PITCH, 2) for warp in range(WARPS)])


def as_word(rPair: cute.TensorSSA) -> Float32:
    """The bits of two BF16."""
    return scalars(rPair.to(BFloat16).bitcast(Float32))[0]


def load_turns(rope: Rope | None, row: Int32, first: Int32, count: int) -> list[cute.TensorSSA]:
    """The cosines and the sines of some pairs of a row."""
    if rope is None:
        return []
    gRow = rope.rotations + load(rope.positions + row, 1)[0] * ROPE
    return [load(gRow + half * ROPE // 2 + first, count) for half in range(2)]


def query_turns(rope: Rope | None, first: Int32, tile: Tile) -> list[cute.TensorSSA]:
    """For `summed_pair` of the 8 rows from `first` on."""
    pair = (cute.arch.block_idx()[0] * HEIGHT // 2 + cute.arch.lane_idx() % 8) % (ROPE // 2)
    return load_turns(rope, cutlass.min(first + warp_index(), tile.rows - 1), pair, 1)


def rotated(rValues: cute.TensorSSA, rTurns: list[cute.TensorSSA]) -> cute.TensorSSA:
    """Neighbours form a pair."""
    if not rTurns:
        return rValues
    values = scalars(rValues)
    pairs = zip(values[::2], values[1::2], *map(scalars, rTurns), strict=True)
    return pack([each for a, b, cos, sin in pairs for each in (a * cos - b * sin, a * sin + b * cos)])


def send_pair(s: Shared, step: Int32, pair: Float32) -> None:
    """To every block. The middle two of each four pairs change places, as `absorbed_pair` needs."""
    lane, block = cute.arch.lane_idx(), cute.arch.block_idx()[0]
    place = 8 * block + (lane & 4 | lane >> 1 & 1 | (lane & 1) << 1)
    for i in range(2):
        store_async(s.nope + (step * STEP + warp_index()) * NOPE_PITCH + place, s.arrived, lane // 8 * 2 + i, [pair])


@cute.jit
def project(
    projected: Pointer,
    rope: Rope | None,
    rWeights: list[Fragment],
    s: Shared,
    gQ: Pointer,
    absorbs: Boolean,
    tile: Tile,
) -> None:
    """It passes the PDL wait.

    The results go to the cluster if it `absorbs`, and otherwise to `gQ`, which is the block's part of row 0.
    """
    lane, first = cute.arch.lane_idx(), cute.arch.block_idx()[2] * tile.steps * STEP
    rNextTurns = query_turns(rope, first, tile)
    wait_and_trigger()
    rTokens = load_tokens(projected, first, tile)
    for step in cutlass.range(tile.steps, unroll=1):
        sSums, row = s.sums + step % 2 * WARPS * WARP_PITCH, first + step * STEP + warp_index()
        multiply(rWeights, rTokens, sSums)
        rTurns = rNextTurns
        if const_expr(tile.steps > 1):
            following = first + cutlass.min(step + 1, tile.steps - 1) * STEP
            rTokens, rNextTurns = load_tokens(projected, following, tile), query_turns(rope, following, tile)
        cute.arch.sync_threads()
        rPair = summed_pair(sSums)
        if absorbs:
            send_pair(s, step, as_word(rPair))
        elif (lane < 8) & (row < tile.rows):
            store(cute.recast_ptr(gQ + row * tile.heads * QUERY, dtype=Float32) + lane, as_word(rotated(rPair, rTurns)))


def absorbed_pair(sToken: Pointer, rAbsorber: list[Fragment]) -> list[Float32]:
    """A lane's 16 bytes of a token are a whole first operand: its upper rows suit one MMA, and its lower the other."""
    chains = [[Float32(0)] * 4 for _ in range(2)]
    for a, b in zip(row_fragments(cute.recast_ptr(sToken, dtype=BFloat16), NOPE), rAbsorber, strict=True):
        chains = [mma(chains[k], a, b[2 * k : 2 * k + 2]) for k in range(2)]
    return [chains[0][i] + chains[1][2 + i] for i in range(2)]


@cute.jit
def absorb(s: Shared, rAbsorber: list[Fragment], gAbsorbed: Pointer, tile: Tile) -> None:
    """W_UK. `gAbsorbed` is the head's part of row 0."""
    lane = cute.arch.lane_idx()
    wait_for_bytes(s.arrived)
    for step in cutlass.range(tile.steps, unroll=2):
        token = step * STEP + lane // 4
        rPair = absorbed_pair(s.nope + token * NOPE_PITCH, rAbsorber)
        row = cute.arch.block_idx()[2] * tile.steps * STEP + token
        if row < tile.rows:
            store(gAbsorbed + row * tile.heads * KV_RANK + first_latent() + lane % 4 * 2, rPair)


@cute.jit
def prefetch_table(kv: Cache, request: Int32) -> None:
    """Attention cannot ask for a page before it has read the length and then the table. This puts both in the L2."""
    length, keys_a_line = load(kv.lengths + request, 1)[0], 32 * PAGE
    for key in cutlass.range(cute.arch.lane_idx() * keys_a_line, length, 32 * keys_a_line, unroll=1):
        asm("prefetch.global.L2 [$0];", [], kv.table + request * kv.pages + key // PAGE)


def sum_of_squares(gRow: Pointer) -> Float32:
    """Of a query, in every lane. It is the diagonal of the product of its eight parts with themselves."""
    lane, chains = cute.arch.lane_idx(), [[Float32(0)] * 4 for _ in range(2)]
    for x in row_fragments(gRow + lane // 4 * DEPTH, DEPTH):
        chains = [mma(chains[k], x, x[k::2]) for k in range(2)]
    own = cutlass.select_(lane // 4 % 2 == 0, chains[0][0] + chains[1][2], chains[0][1] + chains[1][3])
    return lane_sum(Float32(cutlass.select_(lane % 4 == lane // 8, own, 0.0)))


@cute.jit
def write_scale(gRow: Pointer, kv: Cache, gScale: Pointer) -> None:
    """A warp passes the PDL wait."""
    lane, scale = cute.arch.lane_idx(), load(kv.scale, 1)[0] * SCORE_SCALE
    wait_and_trigger()
    square = sum_of_squares(gRow)
    if lane == 0:
        store(gScale, scale * fast_rsqrt(square * (1 / Q_RANK) + EPS))


@cute.jit
def insert_entry(gRow: Pointer, slot: Int64, kv_norm: Pointer, rTurns: list[cute.TensorSSA], kv: Cache) -> None:
    """A warp passes the PDL wait. Eight of its lanes have the 64 values that are not normed."""
    lane, inverse_scale = cute.arch.lane_idx(), 1.0 / load(kv.scale, 1)[0]
    columns = [8 * lane, KV_RANK // 2 + 8 * lane, KV_RANK + lane % 8 * 8]
    rWeights = [load(kv_norm + column, 8).to(Float32) * inverse_scale for column in columns[:2]]
    wait_and_trigger()
    if slot >= 0:
        rValues = [load(gRow + column, 8).to(Float32) for column in columns]
        square = lane_sum(dot(rValues[0], rValues[0]) + dot(rValues[1], rValues[1]))
        scale, gEntry = fast_rsqrt(square * (1 / KV_RANK) + EPS), kv.entries + slot * ENTRY
        for i in range_constexpr(2):
            store_entry(gEntry + columns[i], rValues[i] * scale * rWeights[i])
        if lane < 8:
            store_entry(gEntry + columns[2], rotated(rValues[2], rTurns) * inverse_scale)


@cute.jit
def serve_rows(
    projected: Pointer, slots: Pointer, kv_norm: Pointer, rope: Rope | None, kv: Cache, scales: Pointer, tile: Tile
) -> None:
    """The last cluster. Its even blocks have the scales, and its odd ones the entries."""
    block, _, group = cute.arch.block_idx()
    first, end = group * tile.steps * STEP, cutlass.min((group + 1) * tile.steps * STEP, tile.rows)
    for row in cutlass.range(first + warp_index() * (CLUSTER // 2) + block // 2, end, WARPS * CLUSTER // 2, unroll=1):
        gRow = projected + row * tile.pitch
        if block % 2 == 0:
            prefetch_table(kv, row // tile.tokens)
            write_scale(gRow, kv, scales + row)
        else:
            rTurns = load_turns(rope, row, cute.arch.lane_idx() % 8 * 4, 4)
            insert_entry(gRow + Q_RANK, load(slots + row, 1)[0], kv_norm, rTurns, kv)


def store_entry(gEntry: Pointer, values: cute.TensorSSA) -> None:
    store(cute.recast_ptr(gEntry, dtype=cutlass.Uint8), values.to(gEntry.dtype).bitcast(cutlass.Uint8))
