"""KDA decode: a cluster of blocks takes one head of one request, and keeps its state in registers.

Each block owns some value rows of the state, and prepares the inputs of all the request's tokens in
its own shared memory. The delta rule then runs token by token, and sends its outputs to block 0. After
a cluster barrier block 0 applies the gated norm. Only then does the last block shift the conv
history, which all of them have read.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int64, const_expr, range_constexpr

from warpsmith.kernels.helpers import dot, lane_sum, load, store, store_to_peer, transposed_sum

DIM = 128  # of a key, of a value, and the rank of the decay projection


class Args(NamedTuple):
    projected: cute.Pointer
    slots: cute.Pointer
    accepted: cute.Pointer
    w_fb: cute.Pointer
    conv_weight: cute.Pointer
    a_log: cute.Pointer
    dt_bias: cute.Pointer
    norm_weight: cute.Pointer
    conv_state: cute.Pointer
    state: cute.Pointer
    out: cute.Pointer
    row_stride: Int64
    slots_stride: Int64
    conv_stride: Int64
    state_stride: Int64


class Shared(NamedTuple):
    qkv: cute.Pointer  # [tokens, 3, DIM]
    decay: cute.Pointer  # [tokens, DIM]
    o: cute.Pointer  # [tokens, DIM]
    beta: cute.Pointer  # [tokens]
    low_rank: cute.Pointer  # [tokens, DIM]: f_a
    z: cute.Pointer  # [tokens, DIM]
    history: cute.Pointer  # [tokens + 2, 3, DIM]


class Constants(NamedTuple):
    taps: list[cute.TensorSSA]
    w_fb: list[cute.TensorSSA]
    a_log: cute.TensorSSA
    dt_bias: cute.TensorSSA
    norm_weight: cute.TensorSSA


def split(cfg: Any) -> int:
    """Blocks to a head: as many as keep the grid within cfg.max_blocks, and leave each group of lanes a row."""
    most = min(8, DIM * cfg.lanes // (32 * cfg.warps), cfg.max_blocks // (cfg.heads * cfg.requests))
    return 1 << max(0, most.bit_length() - 1)


@cute.jit
def launch(
    projected: cute.Pointer, slots: cute.Pointer, accepted: cute.Pointer, w_fb: cute.Pointer,
    conv_weight: cute.Pointer, a_log: cute.Pointer, dt_bias: cute.Pointer, norm_weight: cute.Pointer,
    conv_state: cute.Pointer, state: cute.Pointer, out: cute.Pointer, row_stride: Int64, slots_stride: Int64,
    conv_stride: Int64, state_stride: Int64, cfg: Constexpr, stream: CUstream,
) -> None:  # fmt: skip
    args = Args(
        projected, slots, accepted, w_fb, conv_weight, a_log, dt_bias, norm_weight, conv_state, state, out,
        row_stride, slots_stride, conv_stride, state_stride,
    )  # fmt: skip
    kda_decode(args, cfg).launch(
        grid=(split(cfg), cfg.heads, cfg.requests),
        cluster=(split(cfg), 1, 1) if split(cfg) > 1 else None,
        block=(32 * cfg.warps, 1, 1),
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kda_decode(g: Args, cfg: Constexpr) -> None:
    part, head, request = cute.arch.block_idx()
    smem = cutlass.memory.SmemAllocator()
    sizes = [(Float32, 3 * DIM), (Float32, DIM), (Float32, DIM), (Float32, 1), (BFloat16, DIM), (BFloat16, DIM)]
    arrays = [smem.allocate_array(kind, cfg.tokens * size, byte_alignment=16) for kind, size in sizes]
    arrays.append(smem.allocate_array(BFloat16, (cfg.tokens + 2) * 3 * DIM, byte_alignment=16))
    s = Shared(*arrays)
    gRows = g.projected + request * cfg.tokens * g.row_stride
    gSlots = g.slots + request * g.slots_stride
    gOut = g.out + (request * cfg.tokens * cfg.heads + head) * DIM

    # The weights do not depend on the kernel before, so they load while it still runs.
    c = load_constants(g, head, cfg)
    if const_expr(split(cfg) > 1):
        cute.arch.cluster_arrive_relaxed()  # a block's shared memory exists only once it has started
        cute.arch.cluster_wait()
    cute.arch.griddepcontrol_wait()
    # Not before the wait: the kernel after may rely on all but this one having ended.
    cute.arch.griddepcontrol_launch_dependents()
    slot, last = load(gSlots, 1)[0], load(g.accepted + request, 1)[0] - 1
    # Two trips to memory in all: this one for what needs no slot, and one for the history and the state.
    rInputs = load_raw_inputs(gRows, g.row_stride, head, cfg)
    stage_inputs(s, gRows, g.row_stride, head, cfg)
    if slot > 0:
        rHistory = load_history(g, head, slot, last, cfg)  # first, or it would queue behind the state
        rState = load_state(g, head, load(gSlots + last, 1)[0], cfg)
        convolve(s, c, rHistory + rInputs, cfg)
        project_decay(s, c, cfg)
        cute.arch.sync_threads()
        delta_rule(g, s, rState, gSlots, head, cfg)
        if const_expr(split(cfg) > 1):
            cute.arch.cluster_arrive()
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        if part == split(cfg) - 1:
            write_history(g, s, head, slot, cfg)
        if part == 0:
            gated_norm(s, c, gOut, cfg)
    elif part == 0:
        write_zeros(gOut, cfg)


def sigmoid(x: Any) -> Any:
    return cute.math.rcp(1.0 + cute.math.exp(-x, fastmath=True), approx=True, ftz=True)


def warp_and_lane() -> tuple[Any, Any]:
    return cute.arch.thread_idx()[0] // 32, cute.arch.lane_idx()


def decay_channels(cfg: Any) -> list[Any]:
    """Sixteen lanes share a row of w_fb, so that each reads 16 bytes of it."""
    return [cute.arch.thread_idx()[0] // 16 + i * 2 * cfg.warps for i in range(DIM // (2 * cfg.warps))]


def own_channel(cfg: Any) -> Any:
    """The one of its decay channels whose sum ends up in this lane."""
    thread = cute.arch.thread_idx()[0]
    return thread // 16 + thread % (DIM // (2 * cfg.warps)) * 2 * cfg.warps


def load_constants(g: Args, head: Any, cfg: Any) -> Constants:
    warp, lane = warp_and_lane()
    gTaps = g.conv_weight + (warp % 3 * 4 * cfg.heads + head) * DIM + lane * 4
    return Constants(
        [load(gTaps + tap * cfg.heads * DIM, 4) for tap in range(4)],
        [load(g.w_fb + (head * DIM + channel) * DIM + lane % 16 * 8, 8) for channel in decay_channels(cfg)],
        load(g.a_log + head, 1),
        load(g.dt_bias + head * DIM + own_channel(cfg), 1),
        load(g.norm_weight + lane * 4, 4),
    )


@cute.jit
def stage_inputs(s: Shared, gRows: Any, row_stride: Any, head: Any, cfg: Constexpr) -> None:
    """Sixteen threads a token, counted from the block's end, since the first warps have the conv to do."""
    thread = 32 * cfg.warps - 1 - cute.arch.thread_idx()[0]
    t, column = thread // 16, thread % 16 * 8
    if t < cfg.tokens:
        gRow = gRows + t * row_stride
        rLowRank = load(gRow + 4 * cfg.heads * DIM + column, 8)
        rZ = load(gRow + (3 * cfg.heads + head) * DIM + column, 8)
        beta = sigmoid(Float32(load(gRow + (4 * cfg.heads + 1) * DIM + head, 1)[0]))
        store(s.low_rank + t * DIM + column, rLowRank)
        store(s.z + t * DIM + column, rZ)
        if column == 0:
            store(s.beta + t, beta)


def conv_column(head: Any, cfg: Any) -> Any:
    """The warps beyond the third repeat these loads, which costs less than a branch in front of the state's."""
    warp, lane = warp_and_lane()
    return (warp % 3 * cfg.heads + head) * DIM + lane * 4


def load_raw_inputs(gRows: Any, row_stride: Any, head: Any, cfg: Any) -> list[cute.TensorSSA]:
    gRaw = gRows + conv_column(head, cfg)
    return [load(gRaw + t * row_stride, 4) for t in range(cfg.tokens)]


def load_history(g: Args, head: Any, slot: Any, last: Any, cfg: Any) -> list[cute.TensorSSA]:
    gWindow = g.conv_state + slot * g.conv_stride + conv_column(head, cfg)
    return [load(gWindow + (last + i) * 3 * cfg.heads * DIM, 4) for i in range(3)]


@cute.jit
def convolve(s: Shared, c: Constants, rWindow: list[Any], cfg: Constexpr) -> None:
    """Warps 0 to 2 take q, k and v, four channels a lane. A warp holds a whole head, so it can normalize too."""
    warp, lane = warp_and_lane()
    if warp < 3:
        for t in range_constexpr(cfg.tokens):
            y = sum(c.taps[tap] * rWindow[t + tap].to(Float32) for tap in range(4))
            y = y * sigmoid(y)
            scale = cute.math.rsqrt(lane_sum(dot(y, y)) + 1e-6) * Float32(cutlass.select_(warp == 0, DIM**-0.5, 1.0))
            store(s.qkv + (t * 3 + warp) * DIM + lane * 4, y * Float32(cutlass.select_(warp == 2, 1.0, scale)))
        for i in range_constexpr(cfg.tokens + 2):
            store(s.history + (i * 3 + warp) * DIM + lane * 4, rWindow[i + 1])


@cute.jit
def write_history(g: Args, s: Shared, head: Any, slot: Any, cfg: Constexpr) -> None:
    for vector in range(cute.arch.thread_idx()[0], (cfg.tokens + 2) * 3 * 16, 32 * cfg.warps):
        gWindow = g.conv_state + slot * g.conv_stride + (vector // 16 * cfg.heads + head) * DIM
        store(gWindow + vector % 16 * 8, load(s.history + vector * 8, 8))


@cute.jit
def project_decay(s: Shared, c: Constants, cfg: Constexpr) -> None:
    lane, rate = cute.arch.lane_idx(), cute.math.exp(c.a_log[0], fastmath=True)
    cute.arch.sync_threads()
    for t in cutlass.range(cfg.tokens, unroll_full=True):
        rLowRank = load(s.low_rank + t * DIM + lane % 16 * 8, 8)
        f = transposed_sum([dot(weights, rLowRank) for weights in c.w_fb], 16)
        decay = cute.math.exp(-5.0 * sigmoid(rate * (f + c.dt_bias[0])), fastmath=True)
        if lane % 16 < len(c.w_fb):
            store(s.decay + t * DIM + own_channel(cfg), decay)


def state_tile(cfg: Any) -> tuple[list[Any], list[Any]]:
    """The value rows and the key columns that this thread holds: cfg.lanes lanes a row, 16 bytes a column."""
    thread, rows_at_once = cute.arch.thread_idx()[0], 32 * cfg.warps // cfg.lanes
    first = cute.arch.block_idx()[0] * (DIM // split(cfg)) + thread // cfg.lanes
    rows = [first + i * rows_at_once for i in range(DIM // split(cfg) // rows_at_once)]
    return rows, [(thread % cfg.lanes + j * cfg.lanes) * 4 for j in range(32 // cfg.lanes)]


def load_state(g: Args, head: Any, slot: Any, cfg: Any) -> list[cute.TensorSSA]:
    rows, columns = state_tile(cfg)
    gState = g.state + slot * g.state_stride + head * DIM * DIM
    return [load(gState + row * DIM + column, 4) for row in rows for column in columns]


def row_dot(rRow: list[Any], rVector: list[Any], cfg: Any) -> Float32:
    return lane_sum(sum(dot(x, y) for x, y in zip(rRow, rVector, strict=True)), cfg.lanes)


@cute.jit
def delta_rule(g: Args, s: Shared, rState: list[Any], gSlots: Any, head: Any, cfg: Constexpr) -> None:
    rows, columns = state_tile(cfg)
    n = len(columns)
    for t in range(cfg.tokens):
        gState = g.state + load(gSlots + t, 1)[0] * g.state_stride + head * DIM * DIM
        rQ = [load(s.qkv + t * 3 * DIM + column, 4) for column in columns]
        rK = [load(s.qkv + (t * 3 + 1) * DIM + column, 4) for column in columns]
        rDecay = [load(s.decay + t * DIM + column, 4) for column in columns]
        beta = load(s.beta + t, 1)[0]
        outputs = []
        for i in range_constexpr(len(rows)):
            rRow = [rState[i * n + j] * rDecay[j] for j in range(n)]
            update = beta * (load(s.qkv + (t * 3 + 2) * DIM + rows[i], 1)[0] - row_dot(rRow, rK, cfg))
            for j in range_constexpr(n):
                rState[i * n + j] = rRow[j] + update * rK[j]
                store(gState + rows[i] * DIM + columns[j], rState[i * n + j])
            outputs.append(row_dot(rState[i * n : i * n + n], rQ, cfg))
        if columns[0] == 0:
            for i in range_constexpr(len(rows)):
                if const_expr(split(cfg) > 1):
                    store_to_peer(s.o + t * DIM + rows[i], 0, outputs[i])
                else:
                    store(s.o + t * DIM + rows[i], outputs[i])


@cute.jit
def gated_norm(s: Shared, c: Constants, gOut: Any, cfg: Constexpr) -> None:
    """A warp a token."""
    warp, lane = warp_and_lane()
    for t in range(warp, cfg.tokens, cfg.warps):
        o = load(s.o + t * DIM + lane * 4, 4)
        z = load(s.z + t * DIM + lane * 4, 4).to(Float32)
        scale = cute.math.rsqrt(lane_sum(dot(o, o)) * (1 / DIM) + 1e-5)
        store(gOut + t * cfg.heads * DIM + lane * 4, o * scale * c.norm_weight * sigmoid(z))


@cute.jit
def write_zeros(gOut: Any, cfg: Constexpr) -> None:
    warp, lane = warp_and_lane()
    for t in range(warp, cfg.tokens, cfg.warps):
        store(gOut + t * cfg.heads * DIM + lane * 4, [BFloat16(0)] * 4)
