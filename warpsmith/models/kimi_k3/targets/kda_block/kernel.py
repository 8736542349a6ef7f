"""A KDA layer in four launches: one attention kernel, and then the last three of `moe_block`.

The attention kernel goes from the input projection to the all-reduce, and all its blocks must be resident at once:

1. Four warps of every block run the projection, on weights that wait on the SMs, and send its results on.
2. The other eight warps of the first 48 blocks are KDA's core. Eight blocks take a head, with 16 value rows each.
3. The last 56 blocks meanwhile load the output projection. Their eight warps apply the gated norm, and the four
   multiply and multicast.

The hand-offs are mailboxes behind `moe_block`'s, which re-arms them. Without tcgen05, the three targets run in a row.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, const_expr, range_constexpr
from cutlass.cute import Pointer, Tensor, TensorSSA

from warpsmith.kernels import resident_gemm, second_gemm
from warpsmith.kernels.activations import sigmoid
from warpsmith.kernels.arithmetic import fast_rsqrt, fma, fused_dot
from warpsmith.kernels.chaining import launch_step, of_step
from warpsmith.kernels.gemm_tiling import SLAB
from warpsmith.kernels.helpers import lane_sum, load, pack, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mailbox import SENTINEL, Mailbox, peek, send, wait_for_count
from warpsmith.kernels.mma import row_fragments
from warpsmith.kernels.resident_gemm import M
from warpsmith.kernels.tensors import at, view
from warpsmith.kernels.tma import TensorMap, row_major_map
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.device import handoffs
from warpsmith.models.kimi_k3.device.dense import paired
from warpsmith.models.kimi_k3.shapes import EPS, HIDDEN, kda_projection_width
from warpsmith.models.kimi_k3.shapes import KDA_DIM as DIM
from warpsmith.models.kimi_k3.targets.kda_decode import kernel as kda
from warpsmith.models.kimi_k3.targets.kda_decode.kernel import OLD, PIECES, VECTOR, Config
from warpsmith.models.kimi_k3.targets.moe_block import kernel as block
from warpsmith.models.kimi_k3.targets.projection import kernel as projection

HEADS, PARTS, WARPS = 6, 8, 8  # the blocks of a head, and the warps beside the GEMMs' four
WIDTH, N = HEADS * DIM, kda_projection_width(HEADS)
OUTPUT_TILES = HIDDEN // M
GATES_PITCH = DIM + 32  # f_a and then b; the padding spreads a fragment's tokens over the banks
COUNTER_PITCH = 32  # words: a line for each head
GEMM_KB = 176


class Handoffs(NamedTuple):
    readers: Pointer  # for each head, counts the blocks that have read its history
    projected: Pointer  # [rows, N]
    o: Pointer  # [rows, WIDTH], before the norm


class Operands(NamedTuple):
    projected: Pointer
    slots: Pointer
    accepted: Pointer
    w_fb: Tensor
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    conv_state: Tensor
    state: Tensor
    out: Pointer
    handed: Handoffs
    partials: Mailbox


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[NamedTuple], stream: CUstream) -> None:
    launch_layer(buffers, cfg, stream)


def launch_layer(b: Any, cfg: Any, stream: CUstream) -> None:
    plan = resident_gemm.make_plan(cfg.rows, N, HIDDEN, cfg.sms, GEMM_KB)._replace(first_warp=WARPS)
    if not cfg.joined or cfg.arch == "sm_90a" or not plan.stages or plan.x_stages:
        launch_step("projection", projection, b, cfg, stream)
        launch_step("attention", kda, b, cfg, stream, projected=b.projection_out)
        launch_step("block", block, b, cfg, stream, x=b.attention_out)
        return
    rest, rows = of_step("block", b, "rank"), cfg.rows
    taken = handoffs.words_of(rows, cfg.block_width, cfg.block_shared_width)
    readers = cute.recast_ptr(rest.handoffs, dtype=Int32) + taken
    projected = cute.recast_ptr(readers + HEADS * COUNTER_PITCH, dtype=BFloat16)
    handed = Handoffs(readers, projected, projected + rows * N)
    core = {"warps": WARPS, "lanes": cfg.state_lanes, "unroll": cfg.unroll, "max_blocks": HEADS * PARTS}
    attend(
        row_major_map(b.projection_weight, N, HIDDEN, M),
        row_major_map(b.projection_x, rows, HIDDEN, plan.tokens),
        row_major_map(rest.w_o, HIDDEN, WIDTH, M),
        operands(of_step("attention", b), b.projection_out, handed, block.mailbox_named(rest, "mailbox"), rows),
        plan,
        of_step("attention", cfg, "arch")._replace(**core),
    ).launch(
        **overlapped((plan.split, plan.tiles, 1), 32 * WARPS + M, stream, plan.split),
        min_blocks_per_mp=2,  # half of an SM's registers, to fit beside the end of the layer before
    )
    borrowed = HEADS * COUNTER_PITCH + rows * (N + WIDTH) // 2
    block.launch_after_projection(rest, of_step("block", cfg, "sms", "arch"), stream, borrowed)


def operands(b: Any, projected: Pointer, handed: Handoffs, partials: Mailbox, rows: int) -> Operands:
    return Operands(
        projected=projected,
        slots=b.slots,
        accepted=b.accepted,
        w_fb=view(b.w_fb, (HEADS, DIM, DIM)),
        conv_weight=view(b.conv_weight, (3, 4, HEADS, DIM)),
        a_log=view(b.a_log, (HEADS,)),
        dt_bias=view(b.dt_bias, (HEADS, DIM)),
        norm_weight=view(b.norm_weight, (DIM,)),
        conv_state=view(b.conv_state, (kda.SLOTS, rows + 2, 3, HEADS, DIM), b.conv_stride),
        state=view(b.state, (kda.SLOTS, HEADS, DIM, DIM), b.state_stride),
        out=b.out,
        handed=handed,
        partials=partials,
    )


@cute.kernel
def attend(
    weight: TensorMap,
    x: TensorMap,
    w_o: TensorMap,
    g: Operands,
    plan: Constexpr[resident_gemm.Plan],
    cfg: Constexpr[Config],
) -> None:
    first, core = resident_gemm.allocate(plan), kda.allocate(cfg)
    sGates = cutlass.memory.SmemAllocator().allocate_array(BFloat16, cfg.tokens * GATES_PITCH, byte_alignment=16)
    second = second_gemm.set_up(first)
    resident_gemm.set_up(first, plan)
    index = cute.arch.block_idx()[1] * plan.split + cute.arch.block_idx()[0]
    tile = index - (plan.split * plan.tiles - OUTPUT_TILES)
    if warp_index() >= WARPS:
        resident_gemm.multiply(weight, x, first, plan)
        resident_gemm.send_sums(first, plan)
        send_projected(g, first, plan)
        if tile >= 0:
            token, column, rSums = second_gemm.multiply(w_o, tile, WIDTH // SLAB, second, plan)
            if token < cfg.tokens:
                place = (Int32(g.partials.rank) * cfg.tokens + token) * HIDDEN + tile * M + column
                send(g.partials.multicast + place, rSums, multicast=True)
        else:
            resident_gemm.tear_down(first, plan)
    else:
        cute.arch.cluster_wait()
        if index < HEADS * PARTS:
            run_core(g, core, sGates, first.done, index // PARTS, index % PARTS, cfg)
        elif tile >= 0:
            gated_norm(g, second, first.done, tile, plan, cfg)


@cute.jit
def send_projected(g: Operands, s: resident_gemm.Shared, plan: resident_gemm.Plan) -> None:
    column = cute.arch.block_idx()[1] * M + resident_gemm.own_row(plan)
    for own in cutlass.range(resident_gemm.own_quads(plan), unroll=1):
        first, rTotals = resident_gemm.totals(s, own, plan)
        rWords = [paired(total) for total in rTotals]
        for i in range_constexpr(4):
            if (first + i < plan.rows) & (column < N) & (column % 2 == 0):
                send(g.handed.projected + (first + i) * N + column, rWords[i])
                store(g.projected + (first + i) * N + column, rWords[i])


def sync_core() -> None:
    cute.arch.barrier(barrier_id=3, number_of_threads=32 * WARPS)


@cute.jit
def run_core(
    g: Operands, s: kda.Shared, sGates: Pointer, multiplied: Pointer, head: Int32, part: Int32, cfg: Config
) -> None:
    """All but the new tokens is loaded while the projection runs. Nothing polls until this block's share of it ends."""
    weights = g.w_fb[head, None, None], g.conv_weight[None, None, head, None], g.dt_bias[head, None]
    own = kda.Head(None, *weights, None, None, None)
    rSlots = load(g.slots + kda.clamp_token(cute.arch.lane_idx(), cfg), 1)[0]
    last = load(g.accepted, 1)[0] - 1 if const_expr(cfg.tokens > 1) else 0
    c = kda.load_constants(own, s, g.a_log[head], g.norm_weight, cfg)
    slot, readers = kda.of_token(rSlots, 0, cfg), g.handed.readers + head * COUNTER_PITCH
    if slot > 0:
        gHistory, (row, columns) = g.conv_state[slot, None, None, head, None], state_tile(part, cfg)
        kda.stage_history(gHistory, s, last, cfg)
        gRow = at(g.state, 0, head, row, columns[0])
        gOld = at(g.state, kda.of_token(rSlots, last, cfg), head, row, 0)
        rState = [load(gOld + column, 4) for column in columns]
        cute.arch.cp_async_wait_group(0)
        sync_core()
        cute.arch.griddepcontrol_wait()
        if cute.arch.thread_idx()[0] == 0:
            cute.arch.red(readers, Int32(1), op="add", dtype=Int32, sem="release", scope="gpu")
        cute.arch.mbarrier_wait(multiplied, 0)
        receive_tokens(g.handed.projected, s, sGates, head, cfg)
        sync_core()
        lane = cute.arch.lane_idx()
        b = load(sGates + kda.clamp_token(lane, cfg) * GATES_PITCH + DIM + head, 1)[0]
        kda.project_decay(s, c, row_fragments(sGates + kda.clamp_token(lane >> 2, cfg) * GATES_PITCH, DIM), cfg)
        kda.convolve(s, cfg)
        sync_core()
        if const_expr(state_warps(cfg) == WARPS) or warp_index() < state_warps(cfg):
            gSlots = cutlass.Int64(rSlots) * g.state.stride[0]
            o = delta_rule(s, rState, gRow, gSlots, sigmoid(Float32(b)), part, cfg)
            word = pack([o, cute.arch.shuffle_sync_down(o, cfg.lanes)]).to(BFloat16)
            if lane % (2 * cfg.lanes) < cfg.tokens:
                send(g.handed.o + lane % cfg.lanes * WIDTH + head * DIM + row, word)
        write_history(gHistory, s, readers, part, cfg)
    else:
        cute.arch.cp_async_commit_group()
        cute.arch.cp_async_wait_group(0)


@cute.jit
def receive_tokens(projected: Pointer, s: kda.Shared, sGates: Pointer, head: Int32, cfg: Config) -> None:
    """A warp takes a token: its lower half q and v, and its upper k and f_a."""
    token, upper, channel = warp_index(), cute.arch.lane_idx() // PIECES, cute.arch.lane_idx() % PIECES * VECTOR
    if const_expr(cfg.tokens == WARPS) or token < cfg.tokens:
        gRow, sRow = projected + token * N, sGates + token * GATES_PITCH
        second = Int32(cutlass.select_(upper == 1, 4 * WIDTH, kda.V * WIDTH + head * DIM))
        first = upper * WIDTH + head * DIM
        rFirst, rSecond, rB = peek([gRow + first + channel, gRow + second + channel, gRow + (4 * WIDTH + DIM)])
        store(at(s.raw, OLD + token, upper, channel), rFirst)
        if upper == 1:
            store(sRow + channel, rSecond)
        else:
            store(at(s.raw, OLD + token, kda.V, channel), rSecond)
        if cute.arch.lane_idx() == 0:
            store(sRow + DIM, rB)


def state_warps(cfg: Config) -> int:
    return DIM // PARTS * cfg.lanes // 32


def state_tile(part: Int32, cfg: Config) -> tuple[Int32, list[Int32]]:
    """The value row and the key columns that this thread holds, 16 bytes a column."""
    thread = cute.arch.thread_idx()[0] & 32 * state_warps(cfg) - 1
    columns = [(thread % cfg.lanes + j * cfg.lanes) * 4 for j in range(32 // cfg.lanes)]
    return part * (DIM // PARTS) + thread // cfg.lanes, columns


@cute.jit
def delta_rule(
    s: kda.Shared,
    rState: list[TensorSSA],
    gRow: Pointer,
    gSlots: cutlass.Int64,
    rBeta: Float32,
    part: Int32,
    cfg: Config,
) -> Float32:
    """Lane t of those that share a row gets its output for token t, which is added up beside the next token's sums."""
    (row, columns), own = state_tile(part, cfg), cute.arch.lane_idx() % cfg.lanes
    rPart = o = Float32(0)
    for t in cutlass.range(cfg.tokens, unroll=cfg.unroll):
        rK, rQ = [[load(at(s.qkv, t, kind, column), 4) for column in columns] for kind in (kda.K, kda.Q)]
        rState = [old * load(at(s.decay, t, column), 4) for old, column in zip(rState, columns, strict=True)]
        v, beta, gNew = s.qkv[t, kda.V, row], kda.of_token(rBeta, t, cfg), gRow + kda.of_token(gSlots, t, cfg)
        seen, earlier = lane_sum(fused_dot(rState, rK), cfg.lanes), lane_sum(rPart, cfg.lanes)
        update, o = beta * (v - seen), Float32(cutlass.select_(own == t - 1, earlier, o))
        rState = [fma(k, update, old) for k, old in zip(rK, rState, strict=True)]
        rPart = fused_dot(rState, rQ)
        for j in range_constexpr(len(columns)):
            store(gNew + j * cfg.lanes * 4, rState[j])
    return Float32(cutlass.select_(own == cfg.tokens - 1, lane_sum(rPart, cfg.lanes), o))


@cute.jit
def write_history(gHistory: Tensor, s: kda.Shared, readers: Pointer, part: Int32, cfg: Config) -> None:
    """All the raw inputs but the oldest. The head's blocks share them out, once they have all read the old ones."""
    piece = (kda.last_warp_first(cfg) * PARTS + part) * 32 + cute.arch.lane_idx()
    if piece < (cfg.tokens + OLD - 1) * 3 * PIECES:
        position, kind, channel = kda.locate(piece)
        wait_for_count(readers, SENTINEL + PARTS)
        store(at(gHistory, position, kind, channel), load(at(s.raw, position + 1, kind, channel), VECTOR))


@cute.jit
def gated_norm(
    g: Operands, s: second_gemm.Shared, multiplied: Pointer, tile: Int32, plan: resident_gemm.Plan, cfg: Config
) -> None:
    """A warp takes a token, and half a warp a head. Every block of the output projection does it for itself."""
    lane, token = cute.arch.lane_idx(), kda.clamp_token(warp_index(), cfg)
    columns = [first + lane * VECTOR for first in range(0, WIDTH, 32 * VECTOR)]
    slot, rWeight = load(g.slots, 1)[0], load(at(g.norm_weight, lane % PIECES * VECTOR), VECTOR)
    rOut = [pack([BFloat16(0)] * VECTOR) for _ in columns]
    cute.arch.griddepcontrol_wait()
    cute.arch.mbarrier_wait(multiplied, 0)
    if slot > 0:
        rZ = peek([g.handed.projected + token * N + kda.Z * WIDTH + column for column in columns])
        rGates = [rWeight * sigmoid(z.to(Float32)) for z in rZ]
        rO = [o.to(Float32) for o in peek([g.handed.o + token * WIDTH + column for column in columns])]
        scales = [fast_rsqrt(lane_sum(fused_dot([o], [o]), PIECES) * (1 / DIM) + EPS) for o in rO]
        rOut = [(o * gate * scale).to(BFloat16) for o, gate, scale in zip(rO, rGates, scales, strict=True)]
    for i in range_constexpr(len(columns)):
        second_gemm.put_x(s, warp_index(), columns[i], rOut[i])
    second_gemm.publish_x(plan)
    if (warp_index() == tile) & (tile < cfg.tokens):
        for i in range_constexpr(len(columns)):
            store(g.out + token * WIDTH + columns[i], rOut[i])
