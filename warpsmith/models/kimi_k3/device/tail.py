"""The end of the MoE, from the ranks' parts of the latent on: their sum, its norm, the up projection and AttnRes.

The blocks of `project_up` are all resident, and hand their results on through mailboxes:

1. They add the ranks' parts, and publish the latent on this rank, or with two shots on all.
2. A cluster makes a few of this rank's columns of the up projection. Its blocks share out K, and have loaded their
   weights into registers during the first hop. The norm's scale comes after the product, so nothing waits for it.
3. Block t % 7 gets the partial sums of row t, adds the shared expert's, and multicasts the result.

Other blocks poll for that in `add_and_mix`. The mailboxes follow the library's protocol, but every cluster reads
the published latent. They count themselves in `readers`, and the last one re-arms it.

The latents' mailbox is [ranks, rows, width], and then their sum. That of the sums is [ranks, rows, owned] of the shared
expert, and then the result.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.arithmetic import fast_rsqrt, tree_sum
from warpsmith.kernels.cluster import init_mbarrier, store_async, wait_for_bytes
from warpsmith.kernels.helpers import dot, load, scalars, store, transposed_sum
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mailbox import SENTINEL, Mailbox, mailbox_of, peek, poll, rearm, receive, send
from warpsmith.kernels.mma import Fragment, fragment_product, row_fragments
from warpsmith.kernels.ptx import asm
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.device import residual
from warpsmith.models.kimi_k3.shapes import EPS, HIDDEN, LATENT

SPLIT, CLUSTERS = 7, 14
SLICE = LATENT // SPLIT  # a block's share of K
PITCH = SLICE + 32  # the padding spreads a fragment's rows over the banks
M_WARPS, K_WARPS = 4, 2
MMA_WARPS, PARTS = M_WARPS * K_WARPS, SPLIT * K_WARPS
DEPTH = SLICE // K_WARPS  # a warp's share of K
FINISHERS = 128  # threads, after those that multiply
THREADS = 32 * MMA_WARPS + FINISHERS


class Plan(NamedTuple):
    rows: int
    ranks: int
    two_shot: bool
    width: int  # of the latent, that a rank adds up
    owned: int  # of the result
    m: int  # of the result, that a cluster makes
    tiles: int  # of 8 columns, that a warp makes at once
    own_rows: int  # the most that a block finishes


class Operands(NamedTuple):
    norm: Pointer
    w_up: Pointer
    readers: Pointer  # for each slice of the latent, modulo CLUSTERS
    latents: Mailbox
    sums: Mailbox


class Shared(NamedTuple):
    x: Pointer  # [rows, PITCH]: the latent by the norm's weight
    sums: Pointer  # [own rows, PARTS, m]
    squares: Pointer  # [own rows, 8]
    mbar: Pointer  # counts the bytes of sums and squares


def make_plan(rows: int, ranks: int, two_shot: bool) -> Plan:
    m, width = HIDDEN // ranks // CLUSTERS, LATENT // ranks if two_shot else LATENT
    return Plan(rows, ranks, two_shot, width, m * CLUSTERS, m, min(2, m // M_WARPS // 8), -(-rows // SPLIT))


def launch_options(stream: CUstream, more_clusters: int = 0) -> dict[str, object]:
    return overlapped((SPLIT, CLUSTERS + more_clusters, 1), THREADS, stream, SPLIT)


@cute.jit
def project_up(g: Operands, s: Shared, plan: Plan) -> None:
    """All three stages. Every thread calls it, after `set_up`."""
    warp = warp_index()
    rWeights = load_weights(g.w_up, 0, plan)
    rNorm = [load(g.norm + cute.arch.block_idx()[0] * SLICE + column, 8) for column in lane_columns()]
    add_parts(g.latents, plan)
    gSlice = g.latents.own + plan.ranks * plan.rows * plan.width + cute.arch.block_idx()[0] * SLICE
    if warp < MMA_WARPS:
        rSquares = stage_latent(gSlice, rNorm, s.x, plan)
        cute.arch.barrier(barrier_id=1, number_of_threads=32 * MMA_WARPS)
        send_squares(rSquares, s, plan)
        for turn in range_constexpr(plan.m // (8 * plan.tiles * M_WARPS)):
            multiply(load_weights(g.w_up, turn, plan) if const_expr(turn) else rWeights, turn, s, plan)
        if warp == 0:
            release_latent(gSlice, g.readers + cute.arch.block_idx()[0], plan)
    else:
        finish(s, g.sums, plan)


@cute.jit
def set_up(plan: Plan) -> Shared:
    smem = cutlass.memory.SmemAllocator()
    s = Shared(
        x=smem.allocate_array(BFloat16, plan.rows * PITCH, byte_alignment=16),
        sums=smem.allocate_array(Float32, plan.own_rows * PARTS * plan.m, byte_alignment=16),
        squares=smem.allocate_array(Float32, plan.own_rows * 8, byte_alignment=16),
        mbar=smem.allocate_array(Int64, 1),
    )
    if cute.arch.thread_idx()[0] == 0:
        init_mbarrier(s.mbar, own_rows(plan) * (PARTS * plan.m + SPLIT) * 4)
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()
    return s


def own_rows(plan: Plan) -> Int32:
    return (plan.rows + SPLIT - 1 - cute.arch.block_idx()[0]) // SPLIT


def run_length(values: int, threads: int) -> int:
    """The shortest runs of BF16 that these threads cover at once, if any do. They make the shortest chains of work."""
    return next((length for length in (2, 4) if values <= length * threads), 8)


def grid_run(width: int, plan: Plan) -> tuple[int, Int32, Int32]:
    """This thread's run among the rows: its length, row and column. Neighbouring warps are in different blocks."""
    part, cluster, _ = cute.arch.block_idx()
    length = run_length(plan.rows * width, SPLIT * CLUSTERS * THREADS)
    first = (((warp_index() * CLUSTERS + cluster) * SPLIT + part) * 32 + cute.arch.lane_idx()) * length
    return length, first // width, first % width


def owners_slot(mail: Mailbox, row: Int32, column: Int32, owned: int, plan: Plan) -> Pointer:
    """In the mailbox of the rank that owns the column, which is [ranks, rows, owned]."""
    return mailbox_of(mail, column // owned) + ((Int32(mail.rank) * plan.rows + row) * owned + column % owned)


def sum_of_ranks(first: Pointer, length: int, width: int, plan: Plan) -> TensorSSA:
    return tree_sum([part.to(Float32) for part in poll(first, plan.ranks, plan.rows * width, words=length // 2)])


@cute.jit
def add_parts(mail: Mailbox, plan: Plan) -> None:
    length, row, column = grid_run(plan.width, plan)
    if row < plan.rows:
        rLatent = sum_of_ranks(mail.own + row * plan.width + column, length, plan.width, plan).to(BFloat16)
        place = plan.ranks * plan.rows * plan.width + row * LATENT + column
        if const_expr(plan.two_shot):
            send(mail.multicast + (place + Int32(mail.rank) * plan.width), rLatent, multicast=True)
        else:
            send(mail.own + place, rLatent)
        rearm(mail.own + row * plan.width + column, plan.ranks, plan.rows * plan.width, length // 2)


def lane_columns() -> list[Int32]:
    """Of the slice, when a warp takes a row of it."""
    return [first + 8 * cute.arch.lane_idx() for first in range(0, SLICE, 256)]


def stage_latent(gSlice: Pointer, rNorm: list[TensorSSA], sX: Pointer, plan: Plan) -> list[Float32]:
    """Warp w takes rows w, w + 8 and so on. It returns this lane's part of each one's sum of squares."""
    rows = [first + warp_index() for first in range(0, plan.rows, MMA_WARPS)]
    columns, rSquares = lane_columns(), []
    rLatents = iter(peek([gSlice + cutlass.min(row, plan.rows - 1) * LATENT + c for row in rows for c in columns]))
    for row in rows:
        rRow = [next(rLatents) for _ in columns]
        put_row(sX, row, [values * weight for values, weight in zip(rRow, rNorm, strict=True)], plan)
        rSquares.append(tree_sum([dot(values, values) for values in rRow]))
    return rSquares


@cute.jit
def put_row(sX: Pointer, row: Int32, rRow: list[TensorSSA], plan: Plan) -> None:
    columns = lane_columns()
    if const_expr(plan.rows % MMA_WARPS == 0) or row < plan.rows:
        for i in range_constexpr(len(columns)):
            store(sX + row * PITCH + columns[i], rRow[i])


@cute.jit
def send_squares(rSquares: list[Float32], s: Shared, plan: Plan) -> None:
    square, row = transposed_sum(rSquares), cute.arch.lane_idx() * MMA_WARPS + warp_index()
    if row < plan.rows:
        store_async(s.squares + row // SPLIT * 8 + cute.arch.block_idx()[0], s.mbar, row % SPLIT, [square])


def warp_corner(turn: int, plan: Plan) -> tuple[Int32, Int32]:
    """The warp's first column of the cluster's result, and of the block's slice of K."""
    warp = warp_index()
    return (turn * M_WARPS + warp % M_WARPS) * 8 * plan.tiles, warp // M_WARPS * DEPTH


@cute.jit
def load_weights(w_up: Pointer, turn: int, plan: Plan) -> list[list[Fragment]]:
    """The tiles' rows are interleaved in pairs, so that a lane's results are neighbours."""
    first, first_k = warp_corner(turn, plan)
    part, cluster, _ = cute.arch.block_idx()
    group = cute.arch.lane_idx() // 4
    gRow = w_up + (cluster * plan.m + first + group // 2 * 2 * plan.tiles + group % 2) * LATENT + part * SLICE + first_k
    rWeights = [[[Int32(0)] * 4 for _ in range(DEPTH // 32)] for _ in range(plan.tiles)]
    if warp_index() < MMA_WARPS:
        rWeights = [row_fragments(gRow + 2 * tile * LATENT, DEPTH) for tile in range(plan.tiles)]
    return rWeights


@cute.jit
def multiply(rWeights: list[list[Fragment]], turn: int, s: Shared, plan: Plan) -> None:
    first, first_k = warp_corner(turn, plan)
    lane = cute.arch.lane_idx()
    sPart = s.sums + (cute.arch.block_idx()[0] * K_WARPS + warp_index() // M_WARPS) * plan.m
    for top in range(0, plan.rows, 16):
        rows = [top + 8 * half + lane // 4 for half in range(1 + (plan.rows > 8))]
        rX = [row_fragments(s.x + cutlass.min(row, plan.rows - 1) * PITCH + first_k, DEPTH) for row in rows]
        rSums = [fragment_product(rX[0], rX[-1], tile) for tile in rWeights]
        for half in range_constexpr(len(rows)):
            sRun = sPart + rows[half] // SPLIT * PARTS * plan.m + first + lane % 4 * 2 * plan.tiles
            if rows[half] < plan.rows:
                store_async(sRun, s.mbar, rows[half] % SPLIT, [tile[2 * half + i] for tile in rSums for i in range(2)])


@cute.jit
def release_latent(gSlice: Pointer, readers: Pointer, plan: Plan) -> None:
    """One warp calls it, once the whole block has read the slice."""
    earlier, columns = Int32(0), lane_columns()
    if cute.arch.lane_idx() == 0:
        earlier = asm(f"atom.acq_rel.gpu.global.inc.u32 $0, [$1], {CLUSTERS - 1};", [Int32], readers)[0]
    cute.arch.sync_warp()
    if cute.arch.shuffle_sync(earlier, 0) == CLUSTERS - 1:
        for row in cutlass.range(plan.rows, unroll=4):
            for i in range_constexpr(len(columns)):
                store(cute.recast_ptr(gSlice + row * LATENT + columns[i], dtype=Int32), [Int32(SENTINEL)] * 4)


@cute.jit
def finish(s: Shared, mail: Mailbox, plan: Plan) -> None:
    part, cluster, _ = cute.arch.block_idx()
    length = run_length(plan.own_rows * plan.m, FINISHERS)
    for first in range((cute.arch.thread_idx()[0] % FINISHERS) * length, own_rows(plan) * plan.m, FINISHERS * length):
        own, column = first // plan.m, first % plan.m
        row, mine = own * SPLIT + part, cluster * plan.m + column
        rShared = sum_of_ranks(mail.own + row * plan.owned + mine, length, plan.owned, plan)
        rearm(mail.own + row * plan.owned + mine, plan.ranks, plan.rows * plan.owned, length // 2)
        gResult = mail.multicast + ((plan.rows + row) * HIDDEN + Int32(mail.rank) * plan.owned + mine)
        wait_for_bytes(s.mbar)
        square = tree_sum(scalars(load(s.squares + own * 8, 8))[:SPLIT])
        scale = fast_rsqrt(square * (1 / LATENT) + EPS)
        rUp = tree_sum([load(s.sums + (own * PARTS + each) * plan.m + column, length) for each in range(PARTS)])
        send(gResult, (rUp * scale + rShared).to(BFloat16), multicast=True)


def add_and_mix(g: residual.Operands, s: residual.Shared, sums: Pointer, row: Int32, plan: Plan) -> None:
    """The next layer's AttnRes, by the first four warps of each block of a cluster."""
    saved = residual.mix_saved(g, s, row)
    rOut, rPrefix = residual.mix_prefix(saved, *receive(sums + (plan.rows + row) * HIDDEN + saved.column))
    residual.write_results(g, saved, rOut, rPrefix)
    residual.save_block(g, saved, rPrefix)
