"""The stages of MLA's last launch: the merge of the splits, W_UV and the gate.

A cluster has one head of up to 8 rows. Each of its four blocks merges a quarter of the latents, and multiplies them by
its quarter of W_UV, which it holds in registers from before the PDL wait. With fewer than 8 rows, several warps share
out a row's splits. Each warp's mean is one column of the MMA, and a row's columns are merged after the product, by the
block that finishes those 32 outputs.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.activations import sigmoid
from warpsmith.kernels.arithmetic import fma, tree_sum
from warpsmith.kernels.cluster import init_mbarrier, store_async, wait_for_bytes
from warpsmith.kernels.helpers import lane_sum, load, pack, scalars, store
from warpsmith.kernels.mma import Fragment, mma, row_fragments
from warpsmith.kernels.ptx import asm
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.device import mla_splits
from warpsmith.models.kimi_k3.device.mla_splits import LOG_WEIGHT, NO_SCORE, RECORD, Cache, Plan, fast_exp2, quotient
from warpsmith.models.kimi_k3.shapes import KV_RANK, VALUE, mla_projection_width

CLUSTER, WARPS = 4, 8
DEPTH, OUTPUTS = KV_RANK // CLUSTER, VALUE // CLUSTER  # of a block
PITCH = DEPTH + 32  # the padding spreads the rows over the banks
FEW, MANY = 2, 10  # records that a warp loads at once. A short request is spared the longer code


class Tile(NamedTuple):
    rows: int
    own_rows: int  # of a cluster

    @property
    def row_groups(self) -> int:
        return -(-self.rows // self.own_rows)

    @property
    def parts(self) -> int:
        """The warps of one row."""
        return WARPS // self.own_rows


class Shared(NamedTuple):
    means: Pointer  # [WARPS, PITCH]
    weights: Pointer  # [WARPS, 2]: the greatest log weight, and the total weight against that
    sums: Pointer  # [CLUSTER, OUTPUTS, WARPS]
    arrived: Pointer


class Merge(NamedTuple):
    highest: Float32
    weight: Float32
    sums: TensorSSA


def choose_tile(heads: int, rows: int, most_blocks: int) -> Tile:
    """With the fewest rows to a cluster that keep the grid within `most_blocks`, if any do."""
    return Tile(rows, next((n for n in (1, 2, 4) if CLUSTER * heads * -(-rows // n) <= most_blocks), WARPS))


def blocks_an_sm(tile: Tile, plan: Plan, sms: int) -> int:
    """That must fit, which limits the registers. The next launch wants some, and so do MANY records."""
    if plan.most_splits <= FEW * tile.parts:
        return 4
    return 2 if CLUSTER * plan.heads * tile.row_groups <= sms else 3


@cute.jit
def set_up() -> Shared:
    """A `cluster_wait` must follow."""
    smem = cutlass.memory.SmemAllocator()
    sizes = (BFloat16, WARPS * PITCH), (Float32, 2 * WARPS), (Float32, VALUE * WARPS), (Int64, 1)
    s = Shared(*[smem.allocate_array(*size, byte_alignment=16) for size in sizes])
    if cute.arch.thread_idx()[0] == 0:
        init_mbarrier(s.arrived, VALUE * WARPS * 4)
    cute.arch.cluster_arrive_relaxed()
    return s


def row_of(column: Int32, tile: Tile) -> Int32:
    """The last cluster may have some beyond the last row."""
    return cute.arch.block_idx()[2] * tile.own_rows + quotient(column, tile.parts)


def load_weights(w_uv: Pointer) -> list[Fragment]:
    """The first operand of each of the warp's MMAs. The block's places in a record hold 32 latents of each 128."""
    block, head, _ = cute.arch.block_idx()
    gRow = w_uv + (head * VALUE + 16 * warp_index() + cute.arch.lane_idx() // 4) * KV_RANK + 32 * block
    runs = [[row_fragments(gRow + 8 * half * KV_RANK + 128 * m, 32)[0] for half in range(2)] for m in range(4)]
    return [[row[k + i] for i in range(2) for row in rows] for rows in runs for k in (0, 2)]


def own_output() -> Int32:
    """Thread t finishes column t % 8 of it."""
    return cute.arch.block_idx()[0] * OUTPUTS + cute.arch.thread_idx()[0] // WARPS


def load_gate(gates: Pointer | None, kv: Cache, tile: Tile, plan: Plan) -> Float32:
    """Of the thread's output, with the scale of the cache. `gates` are those in the first projected row."""
    if gates is None:
        return load(kv.scale, 1)[0]
    row = cutlass.min(row_of(cute.arch.lane_idx() % WARPS, tile), tile.rows - 1)
    gRow = gates + row * mla_projection_width(plan.heads)
    z = Float32(load(gRow + cute.arch.block_idx()[1] * VALUE + own_output(), 1)[0])
    return sigmoid(z) * load(kv.scale, 1)[0]


def find_records(kv: Cache, partial: Pointer, tile: Tile, plan: Plan) -> tuple[Pointer, Int32]:
    """The first record of the warp's query row, and their number."""
    row = cutlass.min(row_of(warp_index(), tile), tile.rows - 1)
    request = quotient(row, plan.tokens)
    query = (row - request * plan.tokens) * plan.heads + cute.arch.block_idx()[1]
    splits = mla_splits.share_of(load(kv.lengths + request, 1)[0], Int32(0), plan).splits
    return mla_splits.record(partial, request, Int32(0), query, plan), splits


def load_record(gRecord: Pointer, gMeans: Pointer, exists: Boolean) -> tuple[Float32, TensorSSA]:
    """Its log weight and four means. As PTX, since a branch would keep several records from loading together."""
    code = """{ .reg .pred p; setp.ne.b32 p, $5, 0; mov.b32 $0, 0xFF800000; mov.b32 $1, 0; mov.b32 $2, 0;
        @p ld.global.f32 $0, [$3]; @p ld.global.v2.b32 {$1, $2}, [$4]; }"""
    log_weight, *pairs = asm(code, [Float32, Int32, Int32], gRecord + LOG_WEIGHT, gMeans, Int32(exists))
    return log_weight, pack(pairs).bitcast(BFloat16)


def merge_some(state: Merge, gFirst: Pointer, left: Int32, offsets: range) -> Merge:
    """The records at these offsets from the first, of the `left` that there are from it on."""
    gMeans = mla_splits.means(gFirst) + (cute.arch.block_idx()[0] * DEPTH + 4 * cute.arch.lane_idx())
    rLoaded = [load_record(gFirst + i * RECORD, gMeans + 2 * i * RECORD, i < left) for i in offsets]
    highest = state.highest
    for log_weight, _ in rLoaded:
        highest = Float32(cute.arch.fmax(highest, log_weight))
    factor = fast_exp2(state.highest - highest)
    weight, rSums = state.weight * factor, state.sums * factor
    for log_weight, rMeans in rLoaded:
        factor = fast_exp2(log_weight - highest)
        weight, rSums = weight + factor, fma(rMeans.to(Float32), factor, rSums)
    return Merge(highest, weight, rSums)


@cute.jit
def merge_splits(s: Shared, gRecords: Pointer, splits: Int32, tile: Tile, plan: Plan) -> None:
    """Leaves the warp's column. It is zero if the warp has no split, since the scratch may hold anything."""
    warp, lane = warp_index(), cute.arch.lane_idx()
    part, state = warp & tile.parts - 1, Merge(Float32(NO_SCORE), Float32(0), pack([Float32(0)] * 4))
    few, many = [range(0, min(count * tile.parts, plan.most_splits), tile.parts) for count in (FEW, MANY)]
    if const_expr(few != many) and splits > few.stop:
        for first in cutlass.range(part, splits, MANY * tile.parts, unroll=1):
            state = merge_some(state, gRecords + first * RECORD, splits - first, many)
    else:
        state = merge_some(state, gRecords + part * RECORD, splits - part, few)
    rSums = scalars(state.sums)
    for m in range_constexpr(4):
        store(s.means + warp * PITCH + 32 * m + lane, rSums[m])
    if lane == 0:
        store(s.weights + 2 * warp, [state.highest, state.weight])


def multiply(s: Shared, rWeights: list[Fragment]) -> None:
    """Sends the warp's 16 outputs to the block that finishes them."""
    warp, lane = warp_index(), cute.arch.lane_idx()
    chains = [[Float32(0)] * 4 for _ in range(2)]
    for m, b in enumerate(row_fragments(s.means + lane // 4 * PITCH, DEPTH)):
        chains = [mma(chains[k], rWeights[2 * m + k], b[2 * k : 2 * k + 2]) for k in range(2)]
    rSums = [a + b for a, b in zip(*chains, strict=True)]
    sPair = s.sums + (cute.arch.block_idx()[0] * OUTPUTS + (warp & 1) * 16) * WARPS + 2 * lane
    for half in range(2):
        store_async(sPair + half * 8 * WARPS, s.arrived, warp >> 1, rSums[2 * half : 2 * half + 2])


@cute.jit
def write_outputs(s: Shared, out: Pointer, gate: Float32, tile: Tile, plan: Plan) -> None:
    """A request of no length has no weight, and gives zeros whatever its gate is."""
    thread, column = cute.arch.thread_idx()[0], cute.arch.lane_idx() % WARPS
    highest, weight = scalars(load(s.weights + 2 * column, 2))
    factor = fast_exp2(highest - cute.arch.warp_reduction_max(highest, threads_in_group=tile.parts))
    weight = lane_sum(weight * factor, tile.parts)
    scale = Float32(cutlass.select_(weight > 0, gate * cute.math.rcp(weight, approx=True, ftz=True), 0.0))
    wait_for_bytes(s.arrived)
    total = tree_sum([load(s.sums + block * OUTPUTS * WARPS + thread, 1)[0] for block in range(CLUSTER)])
    total, row = lane_sum(total * factor, tile.parts), row_of(column, tile)
    if (column % tile.parts == 0) & (row < tile.rows):
        store(out + (row * plan.heads + cute.arch.block_idx()[1]) * VALUE + own_output(), total * scale)
