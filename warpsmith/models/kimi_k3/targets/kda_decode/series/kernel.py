"""KDA decode: one block takes one head of one request, and keeps its 128 x 128 state in registers.

The inputs of all the request's tokens are prepared in shared memory first. The delta rule then runs
token by token, and the gated norm follows.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int64, range_constexpr

from warpsmith.kernels.helpers import dot, lane_sum, load, store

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
        grid=(1, cfg.heads, cfg.requests),
        block=(32 * cfg.warps, 1, 1),
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kda_decode(g: Args, cfg: Constexpr) -> None:
    _, head, request = cute.arch.block_idx()
    smem = cutlass.memory.SmemAllocator()
    sizes = [(Float32, 3 * DIM), (Float32, DIM), (Float32, DIM), (Float32, 1), (BFloat16, DIM), (BFloat16, DIM)]
    s = Shared(*(smem.allocate_array(kind, cfg.tokens * size, byte_alignment=16) for kind, size in sizes))
    gRows = g.projected + request * cfg.tokens * g.row_stride
    gSlots = g.slots + request * g.slots_stride
    gOut = g.out + (request * cfg.tokens * cfg.heads + head) * DIM

    cute.arch.griddepcontrol_wait()
    slot, last = load(gSlots, 1)[0], load(g.accepted + request, 1)[0] - 1
    if slot > 0:
        stage_inputs(s, gRows, g.row_stride, head, cfg)
        convolve(g, s, gRows, head, slot, last, cfg)
        project_decay(g, s, head, cfg)
        cute.arch.sync_threads()
        normalize(s, cfg)
        cute.arch.sync_threads()
        rState = load_state(g, head, load(gSlots + last, 1)[0], cfg)
        delta_rule(g, s, rState, gSlots, head, cfg)
        cute.arch.sync_threads()
        gated_norm(g, s, gRows, gOut, head, cfg)
    else:
        write_zeros(gOut, cfg)


def sigmoid(x: Any) -> Any:
    return 1.0 / (1.0 + cute.math.exp(-x))


def warp_and_lane() -> tuple[Any, Any]:
    return cute.arch.thread_idx()[0] // 32, cute.arch.lane_idx()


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


@cute.jit
def convolve(g: Args, s: Shared, gRows: Any, head: Any, slot: Any, last: Any, cfg: Constexpr) -> None:
    """Warps 0 to 2 take q, k and v, four channels a lane."""
    warp, lane = warp_and_lane()
    width, column = cfg.heads * DIM, head * DIM + lane * 4
    if warp < 3:
        gWindow = g.conv_state + slot * g.conv_stride + warp * width + column
        rTaps = [load(g.conv_weight + (warp * 4 + tap) * width + column, 4) for tap in range(4)]
        rWindow = [load(gWindow + (last + i) * 3 * width, 4) for i in range(3)]
        rWindow += [load(gRows + t * g.row_stride + warp * width + column, 4) for t in range(cfg.tokens)]
        for t in range_constexpr(cfg.tokens):
            y = sum(rTaps[tap] * rWindow[t + tap].to(Float32) for tap in range(4))
            store(s.qkv + (t * 3 + warp) * DIM + lane * 4, y * sigmoid(y))
        for i in range_constexpr(cfg.tokens + 2):
            store(gWindow + i * 3 * width, rWindow[i + 1])


@cute.jit
def project_decay(g: Args, s: Shared, head: Any, cfg: Constexpr) -> None:
    """Sixteen lanes share a row of w_fb, so that each reads 16 bytes of it."""
    thread = cute.arch.thread_idx()[0]
    channels = [thread // 16 + i * 2 * cfg.warps for i in range(DIM // (2 * cfg.warps))]
    rWeights = [load(g.w_fb + (head * DIM + c) * DIM + thread % 16 * 8, 8) for c in channels]
    cute.arch.sync_threads()
    for t in range(cfg.tokens):
        rLowRank = load(s.low_rank + t * DIM + thread % 16 * 8, 8)
        sums = [lane_sum(dot(weights, rLowRank), 16) for weights in rWeights]
        if thread % 16 == 0:
            for i in range_constexpr(len(channels)):
                store(s.decay + t * DIM + channels[i], sums[i])
    cute.arch.sync_threads()
    if thread < DIM:
        rate, bias = cute.math.exp(load(g.a_log + head, 1)[0]), load(g.dt_bias + head * DIM + thread, 1)
        for t in range(cfg.tokens):
            f = load(s.decay + t * DIM + thread, 1)
            store(s.decay + t * DIM + thread, cute.math.exp(-5.0 * sigmoid(rate * (f + bias))))


@cute.jit
def normalize(s: Shared, cfg: Constexpr) -> None:
    """Warp 0 takes q and warp 1 takes k."""
    warp, lane = warp_and_lane()
    if warp < 2:
        extra = Float32(cutlass.select_(warp == 0, DIM**-0.5, 1.0))
        for t in range(cfg.tokens):
            x = load(s.qkv + (t * 3 + warp) * DIM + lane * 4, 4)
            store(s.qkv + (t * 3 + warp) * DIM + lane * 4, x * (cute.math.rsqrt(lane_sum(dot(x, x)) + 1e-6) * extra))


def state_tile(cfg: Any) -> tuple[list[Any], Any]:
    """The value rows and the first key column that this thread holds: a warp a row, 16 bytes a lane."""
    warp, lane = warp_and_lane()
    return [warp + i * cfg.warps for i in range(DIM // cfg.warps)], lane * 4


def load_state(g: Args, head: Any, slot: Any, cfg: Any) -> list[cute.TensorSSA]:
    rows, column = state_tile(cfg)
    return [load(g.state + slot * g.state_stride + (head * DIM + row) * DIM + column, 4) for row in rows]


@cute.jit
def delta_rule(g: Args, s: Shared, rState: list[Any], gSlots: Any, head: Any, cfg: Constexpr) -> None:
    rows, column = state_tile(cfg)
    for t in range(cfg.tokens):
        gState = g.state + load(gSlots + t, 1)[0] * g.state_stride + head * DIM * DIM
        rQ, rK = load(s.qkv + t * 3 * DIM + column, 4), load(s.qkv + (t * 3 + 1) * DIM + column, 4)
        rDecay = load(s.decay + t * DIM + column, 4)
        beta = load(s.beta + t, 1)[0]
        outputs = []
        for i in range_constexpr(len(rows)):
            decayed = rState[i] * rDecay
            update = beta * (load(s.qkv + (t * 3 + 2) * DIM + rows[i], 1)[0] - lane_sum(dot(decayed, rK)))
            rState[i] = decayed + update * rK
            store(gState + rows[i] * DIM + column, rState[i])
            outputs.append(lane_sum(dot(rState[i], rQ)))
        if column == 0:
            for i in range_constexpr(len(rows)):
                store(s.o + t * DIM + rows[i], outputs[i])


@cute.jit
def gated_norm(g: Args, s: Shared, gRows: Any, gOut: Any, head: Any, cfg: Constexpr) -> None:
    """A warp a token."""
    warp, lane = warp_and_lane()
    for t in range(warp, cfg.tokens, cfg.warps):
        o = load(s.o + t * DIM + lane * 4, 4)
        z = load(s.z + t * DIM + lane * 4, 4).to(Float32)
        scale = cute.math.rsqrt(lane_sum(dot(o, o)) * (1 / DIM) + 1e-5)
        store(gOut + t * cfg.heads * DIM + lane * 4, o * scale * load(g.norm_weight + lane * 4, 4) * sigmoid(z))


@cute.jit
def write_zeros(gOut: Any, cfg: Constexpr) -> None:
    warp, lane = warp_and_lane()
    for t in range(warp, cfg.tokens, cfg.warps):
        store(gOut + t * cfg.heads * DIM + lane * 4, [BFloat16(0)] * 4)
