"""The start of the MoE, in two launches that overlap, with one hop between the ranks.

The first is one GEMM over three matrices: this rank's rows of the router and of the latent down projection, whose
results it multicasts, and of the shared expert, to which it applies SiTU. In the second, a block a row polls for
the logits and chooses the experts, while the other blocks finish the shared expert. All ranks choose from the same
bits. The mailboxes follow the library's protocol.

The first launch ends only once its multicasts have landed. With few rows the shared expert finishes meanwhile: the
blocks that write its hidden values count themselves in the last row of the logits' mailbox, and the readers poll that.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels import gemm
from warpsmith.kernels.gemm_tiling import Tile, choose_tile, launch_options
from warpsmith.kernels.helpers import load, pack, scalars, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mailbox import SENTINEL, receive, send, wait_for_count
from warpsmith.kernels.mma import Fragment, fragment_product, row_fragments
from warpsmith.kernels.tma import TensorMap, paired_rows_map, row_major_map
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.device import routing
from warpsmith.models.kimi_k3.device.routing import THREADS, WARPS
from warpsmith.models.kimi_k3.device.situ import situ
from warpsmith.models.kimi_k3.shapes import EXPERTS, HIDDEN, LATENT, MAX_ROWS, TOP

VECTOR = 8  # BF16 values in 16 bytes
FINISHERS = HIDDEN // (8 * WARPS)  # blocks, with few rows
FEW_ROWS = 16  # one MMA's
SECOND_RING_KB = 96  # so that two blocks fit on an SM


class Config(Protocol):
    ranks: int
    rows: int
    shared_width: int
    sms: int
    arch: str
    split: int
    ring_kb: int
    prefetch_kb: int


class Results(NamedTuple):
    """Of the first launch."""

    logits: Pointer  # multicast
    latents: Pointer  # multicast
    hidden: Pointer
    written: Pointer  # counts the blocks that have written their part of hidden
    rank: Int64


class Routing(NamedTuple):
    logits: Pointer
    latents: Pointer
    bias: Pointer
    ids: Pointer
    shares: Pointer
    latent: Pointer


def heights(cfg: Config) -> list[int]:
    return [EXPERTS // cfg.ranks, LATENT // cfg.ranks, 2 * cfg.shared_width]


def first_tile(cfg: Config, sms: int) -> Tile:
    tile = choose_tile(heights(cfg), HIDDEN, cfg.rows, sms, cfg.split, cfg.ring_kb, 0, cfg.prefetch_kb, cfg.arch)
    return first_tile(cfg, sms - 1) if 2 * cfg.shared_width % tile.m else tile


def tile_counts(cfg: Config, tile: Tile) -> list[int]:
    return [-(-height // tile.m) for height in heights(cfg)]


def counter(logits: Pointer) -> Pointer:
    return cute.recast_ptr(logits + (MAX_ROWS - 1) * EXPERTS, dtype=Int32)


@cute.jit
def launch(
    x: Pointer,
    w_router: Pointer,
    bias: Pointer,
    w_down: Pointer,
    w_gate_up: Pointer,
    w_shared: Pointer,
    hidden: Pointer,
    ids: Pointer,
    shares: Pointer,
    latent: Pointer,
    shared: Pointer,
    logits: Pointer,
    logits_multicast: Pointer,
    gathered: Pointer,
    gathered_multicast: Pointer,
    rank: Int64,
    cfg: Constexpr[Config],
    stream: CUstream,
) -> None:
    tile = first_tile(cfg, cfg.sms)
    router_rows, down_rows, _ = heights(cfg)
    project(
        row_major_map(w_router, router_rows, HIDDEN, tile.m),
        row_major_map(w_down, down_rows, HIDDEN, tile.m),
        paired_rows_map(w_gate_up, cfg.shared_width, HIDDEN, tile.m),
        row_major_map(x, cfg.rows, HIDDEN, tile.tokens),
        Results(logits_multicast, gathered_multicast, hidden, counter(logits), rank),
        tile,
        cfg,
    ).launch(**launch_options(tile, sum(tile_counts(cfg, tile)), stream))
    chosen = Routing(logits, gathered, bias, ids, shares, latent)
    if const_expr(cfg.rows <= FEW_ROWS):
        finish_few(w_shared, hidden, shared, chosen, tile.split * tile_counts(cfg, tile)[2], cfg).launch(
            **overlapped((cfg.rows + FINISHERS, 1, 1), THREADS, stream)
        )
    else:
        down = choose_tile([HIDDEN], cfg.shared_width, cfg.rows, cfg.sms, 1, SECOND_RING_KB, arch=cfg.arch)
        down = down._replace(threads=max(down.threads, THREADS))
        weight = row_major_map(w_shared, HIDDEN, cfg.shared_width, down.m)
        values = row_major_map(hidden, cfg.rows, cfg.shared_width, down.tokens)
        finish_many(weight, values, shared, chosen, down).launch(
            **launch_options(down, cfg.rows + -(-HIDDEN // down.m), stream)
        )


@cute.kernel
def project(
    router: TensorMap,
    down: TensorMap,
    gate_up: TensorMap,
    x: TensorMap,
    g: Results,
    tile: Constexpr[Tile],
    cfg: Constexpr[Config],
) -> None:
    router_rows, down_rows, _ = heights(cfg)
    first_down, first_shared = tile_counts(cfg, tile)[0], sum(tile_counts(cfg, tile)[:2])
    s, index = gemm.set_up(tile), cute.arch.block_idx()[1]
    if index < first_down:
        gemm.load_weights(s, router, index, tile)
    elif index < first_shared:
        gemm.load_weights(s, down, index - first_down, tile)
    else:
        gemm.load_weights(s, gate_up, index - first_shared, tile)
    gemm.multiply(s, x, tile)
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        if token < tile.rows:
            total = gemm.total(s, token, column, tile)
            expert, channel = index * tile.m + column, (index - first_down) * tile.m + column
            if expert < router_rows:
                for half in range_constexpr(2):
                    four = pack(scalars(total)[4 * half : 4 * half + 4])
                    send(g.logits + token * EXPERTS + g.rank * router_rows + expert + 4 * half, four, multicast=True)
            elif (index >= first_down) & (channel < down_rows):
                send(g.latents + token * LATENT + g.rank * down_rows + channel, total.to(BFloat16), multicast=True)
            elif (index >= first_shared) & (column < tile.m // 2):
                place = token * cfg.shared_width + (index - first_shared) * (tile.m // 2) + column
                store(g.hidden + place, situ(total, gemm.total(s, token, column + tile.m // 2, tile)))
    if const_expr(cfg.rows <= FEW_ROWS) and index >= first_shared:
        cute.arch.sync_threads()
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.red(g.written, Int32(1), op="add", dtype=Int32, sem="release", scope="gpu")


@cute.kernel
def finish_many(weight: TensorMap, hidden: TensorMap, shared: Pointer, g: Routing, tile: Constexpr[Tile]) -> None:
    s, index = gemm.set_up(tile), cute.arch.block_idx()[1] - tile.rows
    if index < 0:
        # These poll in place of the PDL wait. The launch before triggers after its own, so the outputs are free.
        cute.arch.griddepcontrol_launch_dependents()
        gemm.tear_down(s, tile)
        row, thread = index + tile.rows, cute.arch.thread_idx()[0]
        if thread < THREADS:
            route(g, row, cute.recast_ptr(s.slabs, dtype=Float32))
        for place in range(row * LATENT + thread * VECTOR, (row + 1) * LATENT, tile.threads * VECTOR):
            store(g.latent + place, receive(g.latents + place)[0])
    else:
        gemm.load_weights(s, weight, index, tile)
        gemm.multiply(s, hidden, tile)
        gemm.write_rows(s, shared, index, HIDDEN, tile)


@cute.kernel
def finish_few(
    weight: Pointer, hidden: Pointer, shared: Pointer, g: Routing, writers: Constexpr[int], cfg: Constexpr[Config]
) -> None:
    """Every block polls in place of the PDL wait. A warp makes 8 columns, with its weights in registers."""
    size = max(cfg.rows * hidden_pitch(cfg) // 2, routing.SHARED_WORDS)
    smem = cutlass.memory.SmemAllocator().allocate_array(Float32, size, byte_alignment=16)
    index = cute.arch.block_idx()[0] - cfg.rows
    cute.arch.griddepcontrol_launch_dependents()
    if index < 0:
        route(g, index + cfg.rows, smem)
    else:
        first, lane = (index * WARPS + warp_index()) * 8, cute.arch.lane_idx()
        rWeight = row_fragments(weight + (first + lane // 4) * cfg.shared_width, cfg.shared_width)
        if cute.arch.thread_idx()[0] == 0:
            wait_for_count(counter(g.logits), SENTINEL + writers)
        cute.arch.sync_threads()
        project_hidden(rWeight, hidden, cute.recast_ptr(smem, dtype=BFloat16), shared + first, cfg)
        if cute.arch.thread_idx()[0] == THREADS - 1:
            count_reader(counter(g.logits))
        place = ((warp_index() * FINISHERS + index) * 32 + lane) * VECTOR
        if place < cfg.rows * LATENT:
            store(g.latent + place, receive(g.latents + place)[0])
        cute.arch.sync_warp()
        cute.arch.griddepcontrol_wait()  # so that the end of this launch stands for the one before too


@cute.jit
def count_reader(written: Pointer) -> None:
    """The last one re-arms both counters."""
    readers = written + 32  # in a line of its own, away from the polls
    if cute.arch.atomic_add(readers, Int32(1), sem="acq_rel", scope="gpu") == SENTINEL + FINISHERS - 1:
        store(written, Int32(SENTINEL))
        store(readers, Int32(SENTINEL))


def hidden_pitch(cfg: Config) -> int:
    return cfg.shared_width + 32  # the padding spreads a fragment's rows over the banks


@cute.jit
def project_hidden(rWeight: list[Fragment], hidden: Pointer, sHidden: Pointer, gColumns: Pointer, cfg: Config) -> None:
    width, size = cfg.shared_width, cfg.rows * cfg.shared_width
    places = [first + cute.arch.thread_idx()[0] * VECTOR for first in range(0, size, THREADS * VECTOR)]
    rValues = [load(hidden + cutlass.min(place, size - VECTOR), VECTOR) for place in places]
    for i in range_constexpr(len(places)):
        if places[i] < size:
            store(sHidden + places[i] // width * hidden_pitch(cfg) + places[i] % width, rValues[i])
    cute.arch.sync_threads()
    lane = cute.arch.lane_idx()
    rows = [first + lane // 4 for first in range(0, cfg.rows, 8)]
    rRows = [row_fragments(sHidden + cutlass.min(row, cfg.rows - 1) * hidden_pitch(cfg), width) for row in rows]
    rSums = fragment_product(rRows[0], rRows[-1], rWeight)
    for half in range_constexpr(len(rows)):
        if rows[half] < cfg.rows:
            store(gColumns + rows[half] * HIDDEN + lane % 4 * 2, rSums[2 * half : 2 * half + 2])


@cute.jit
def route(g: Routing, row: Int32, smem: Pointer) -> None:
    thread = cute.arch.thread_idx()[0]
    expert, score = routing.choose(g.logits + row * EXPERTS, g.bias, smem)
    share = routing.share_of(score)
    if thread < TOP:
        store(g.ids + row * TOP + thread, expert)
        store(g.shares + row * TOP + thread, share)
