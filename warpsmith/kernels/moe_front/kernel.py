"""The start of the MoE, in two launches that overlap, with one hop between the ranks.

The first is one GEMM over three matrices: this rank's rows of the router and of the latent down projection, whose
results it multicasts, and of the shared expert, to which it applies SiTU. In the second, a block a row polls for
the logits and the latent and chooses the experts, while the other blocks finish the shared expert. All ranks choose
from the same bits. The mailboxes follow oproj_allreduce's protocol.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels.hardware_ops import Box, make_box, matrix_box, receive, send
from warpsmith.kernels.helpers import greatest, lane_sum, load, pack, scalars, store
from warpsmith.kernels.projection import kernel as gemm

HIDDEN, LATENT, EXPERTS, TOP, VECTOR = 7168, 3584, 896, 16, 8
CHOOSERS = EXPERTS // 4  # threads, with 16 bytes of logits each


class Routing(NamedTuple):
    logits: Pointer
    latents: Pointer
    bias: Pointer
    ids: Pointer
    shares: Pointer
    latent: Pointer


def situ(gate: Any, up: Any) -> Any:
    """Not by tanh.approx, whose error is a quarter of a BF16's rounding, and would flip some of an FP8's."""
    sigmoid = cute.math.rcp(1.0 + cute.math.exp(-gate, fastmath=True), approx=True, ftz=True)
    return 100.0 * cute.math.tanh(gate * 0.25) * sigmoid * cute.math.tanh(up * 0.04)


def heights(cfg: Any) -> list[int]:
    return [EXPERTS // cfg.ranks, LATENT // cfg.ranks, 2 * cfg.shared_width]


def paired_rows(width: int, half: int) -> cute.Layout:
    """Gate rows, then up rows, seen as tiles that each have `half` of both."""
    return cute.make_layout(((half, 2, width // half), HIDDEN), stride=((HIDDEN, width * HIDDEN, half * HIDDEN), 1))


def first_tile(cfg: Any) -> gemm.Tile:
    tile = gemm.plan(heights(cfg), HIDDEN, cfg.rows, cfg.sms, cfg.split, cfg.ring_kb)
    fewer = cfg._replace(sms=cfg.sms - 1)
    return first_tile(fewer) if 2 * cfg.shared_width % tile.m else tile


@cute.jit
def launch(
    x: Pointer, w_router: Pointer, bias: Pointer, w_down: Pointer, w_gate_up: Pointer, w_shared: Pointer,
    hidden: Pointer, ids: Pointer, shares: Pointer, latent: Pointer, shared: Pointer, logits: Pointer,
    logits_multicast: Pointer, gathered: Pointer, gathered_multicast: Pointer, rank: Int64, cfg: Constexpr,
    stream: CUstream,
) -> None:  # fmt: skip
    tile, (router_rows, down_rows, _) = first_tile(cfg), heights(cfg)
    project(
        matrix_box(w_router, router_rows, HIDDEN, tile.m), matrix_box(w_down, down_rows, HIDDEN, tile.m),
        make_box(w_gate_up, paired_rows(cfg.shared_width, tile.m // 2), tile.m),
        matrix_box(x, cfg.rows, HIDDEN, tile.tokens), logits_multicast, gathered_multicast, hidden, rank, tile, cfg,
    ).launch(**gemm.geometry(tile, sum(-(-n // tile.m) for n in heights(cfg)), stream))  # fmt: skip
    down = gemm.plan([HIDDEN], cfg.shared_width, cfg.rows, cfg.sms, 1, cfg.ring_kb)
    down = down._replace(threads=max(down.threads, CHOOSERS))
    factors = (
        matrix_box(w_shared, HIDDEN, cfg.shared_width, down.m),
        matrix_box(hidden, cfg.rows, cfg.shared_width, down.tokens),
    )
    finish(*factors, shared, Routing(logits, gathered, bias, ids, shares, latent), down).launch(
        **gemm.geometry(down, cfg.rows + -(-HIDDEN // down.m), stream)
    )


@cute.kernel
def project(
    router: Box, down: Box, gate_up: Box, x: Box, logits: Pointer, latents: Pointer, hidden: Pointer, rank: Int64,
    tile: Constexpr, cfg: Constexpr,
) -> None:  # fmt: skip
    router_rows, down_rows, _ = heights(cfg)
    first_down = -(-router_rows // tile.m)
    first_shared = first_down + -(-down_rows // tile.m)
    ring, index = gemm.make_ring(tile), cute.arch.block_idx()[1]
    if index < first_down:
        gemm.fetch(ring, router, index, tile, True)
    elif index < first_shared:
        gemm.fetch(ring, down, index - first_down, tile, True)
    else:
        gemm.fetch(ring, gate_up, index - first_shared, tile, True)
    gemm.multiply(ring, x, tile)
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        if token < tile.rows:
            total, expert, channel = (
                gemm.total(ring, token, column, tile),
                index * tile.m + column,
                (index - first_down) * tile.m + column,
            )
            if expert < router_rows:
                for half in range_constexpr(2):
                    four = pack(scalars(total)[4 * half : 4 * half + 4])
                    send(logits + token * EXPERTS + rank * router_rows + expert + 4 * half, four, multicast=True)
            elif (index >= first_down) & (channel < down_rows):
                send(latents + token * LATENT + rank * down_rows + channel, total.to(BFloat16), multicast=True)
            elif (index >= first_shared) & (column < tile.m // 2):
                place = token * cfg.shared_width + (index - first_shared) * (tile.m // 2) + column
                store(hidden + place, situ(total, gemm.total(ring, token, column + tile.m // 2, tile)))


@cute.kernel
def finish(weight: Box, hidden: Box, shared: Pointer, g: Routing, tile: Constexpr) -> None:
    ring, index = gemm.make_ring(tile), cute.arch.block_idx()[1] - tile.rows
    if index < 0:
        # These poll in place of the PDL wait. The launch before triggers after its own, so the outputs are free.
        cute.arch.griddepcontrol_launch_dependents()
        route(g, index + tile.rows, cute.recast_ptr(ring.slabs, dtype=Float32), tile.threads)
    else:
        gemm.fetch(ring, weight, index, tile, True)
        gemm.multiply(ring, hidden, tile)
        gemm.write_rows(ring, shared, index, HIDDEN, tile)


@cute.jit
def route(g: Routing, row: Any, smem: Pointer, threads: Constexpr) -> None:
    """Only what reaches the 16th of 32 groups' maxima can be in the top 16. Those few are ranked by counting."""
    thread = cute.arch.thread_idx()[0]
    sMaxima, sChosen, sCount = smem, smem + CHOOSERS, cute.recast_ptr(smem + CHOOSERS + TOP, dtype=Int32)
    sRivals = smem + CHOOSERS + TOP + 4  # of each: its key, its score and its id
    rScores = rKeys = pack([Float32(0)] * 4)
    if thread < CHOOSERS:
        rBias = load(g.bias + 4 * thread, 4)
        rScores = 1.0 / (1.0 + cute.math.exp(-receive(g.logits + row * EXPERTS + 4 * thread, dtype=Float32)[0]))
        rKeys = rScores + rBias
        store(sMaxima + thread, greatest(rKeys))
    if thread == 0:
        store(sCount, Int32(0))
    cute.arch.sync_threads()
    if thread < CHOOSERS:
        least, keys, scores = sixteenth_maximum(sMaxima), scalars(rKeys), scalars(rScores)
        for i in range_constexpr(4):
            if keys[i] >= least:
                slot = cute.arch.atomic_add(sCount, Int32(1), sem="relaxed", scope="cta")
                store(sRivals + 4 * slot, [keys[i], scores[i], Float32(4 * thread + i), Float32(0)])
    cute.arch.sync_threads()
    rank_rivals(sRivals, load(sCount, 1)[0], g.ids + row * TOP, sChosen, threads)
    cute.arch.sync_threads()
    if thread < 32:
        score = load(sChosen + thread % TOP, 1)[0]
        share = score / lane_sum(score, TOP)
        if thread < TOP:
            store(g.shares + row * TOP + thread, share)
    for column in range(thread * VECTOR, LATENT, threads * VECTOR):
        store(g.latent + row * LATENT + column, receive(g.latents + row * LATENT + column)[0])


def sixteenth_maximum(sMaxima: Pointer) -> Float32:
    own = pack([load(sMaxima + cute.arch.lane_idx() + 32 * i, 1)[0] for i in range(CHOOSERS // 32)])
    own = greatest(own)
    above = sum(Int32(cute.arch.shuffle_sync(own, lane) > own) for lane in range(32))
    return -cute.arch.warp_reduction_max(Float32(cutlass.select_(above < TOP, -own, -Float32.inf)))


@cute.jit
def rank_rivals(sRivals: Pointer, count: Any, gIds: Pointer, sChosen: Pointer, threads: Constexpr) -> None:
    """A tie goes to the lower id."""
    for mine in range(cute.arch.thread_idx()[0], count, threads):
        (key, score, expert, _), place = scalars(load(sRivals + 4 * mine, 4)), Int32(0)
        for other in cutlass.range(count, unroll=4):
            rival = load(sRivals + 4 * other, 4)
            place += Int32((rival[0] > key) | ((rival[0] == key) & (rival[2] < expert)))
        if place < TOP:
            store(gIds + place, Int32(expert))
            store(sChosen + place, score)
