"""KDA decode: one block takes one head of one request, and keeps its 128 x 128 state in registers.

The inputs of all the request's tokens are prepared in shared memory first. The delta rule then runs
token by token, and the gated norm follows.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, Numeric, range_constexpr
from cutlass.cute import Pointer, Tensor, TensorSSA

from warpsmith.kernels.arithmetic import Floats
from warpsmith.kernels.helpers import dot, lane_sum, load, store
from warpsmith.kernels.tensors import at, view
from warpsmith.models.kimi_k3.shapes import EPS
from warpsmith.models.kimi_k3.shapes import KDA_DIM as DIM

Q, K, V, Z = range(4)  # the kinds of a token's inputs
SLOTS = 1 << 17  # more than any cache has; only the stride between them is used


class Config(Protocol):
    heads: int
    requests: int
    tokens: int
    rows: int
    warps: int


class Head(NamedTuple):
    """What one head of one request has in global memory."""

    qkvz: Tensor  # (token, kind, channel)
    f_a: Tensor  # (token, rank)
    b: Tensor  # (token,)
    w_fb: Tensor  # (channel, rank)
    conv_weight: Tensor  # (kind, tap, channel)
    dt_bias: Tensor  # (channel,)
    history: Tensor  # (slot, position, kind, channel)
    state: Tensor  # (slot, value, key)
    out: Tensor  # (token, channel)


class Shared(NamedTuple):
    qkv: Tensor  # (token, kind, channel)
    decay: Tensor  # (token, channel)
    o: Tensor  # (token, channel)
    beta: Tensor  # (token,)
    f_a: Tensor  # (token, rank)
    z: Tensor  # (token, channel)


@cute.jit
def launch(
    projected: Pointer,
    slots: Pointer,
    accepted: Pointer,
    w_fb: Pointer,
    conv_weight: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
    norm_weight: Pointer,
    conv_state: Pointer,
    state: Pointer,
    out: Pointer,
    row_stride: Int64,
    slots_stride: Int64,
    conv_stride: Int64,
    state_stride: Int64,
    cfg: Constexpr[Config],
    stream: CUstream,
) -> None:
    kda_decode(
        view(projected, (cfg.rows, (4 * cfg.heads + 1) * DIM + cfg.heads), row_stride),
        view(slots, (cfg.requests, cfg.tokens), slots_stride),
        view(accepted, (cfg.requests,)),
        view(w_fb, (cfg.heads, DIM, DIM)),
        view(conv_weight, (3, 4, cfg.heads, DIM)),
        view(a_log, (cfg.heads,)),
        view(dt_bias, (cfg.heads, DIM)),
        view(norm_weight, (DIM,)),
        view(conv_state, (SLOTS, cfg.tokens + 2, 3, cfg.heads, DIM), conv_stride),
        view(state, (SLOTS, cfg.heads, DIM, DIM), state_stride),
        view(out, (cfg.requests, cfg.tokens, cfg.heads, DIM)),
        cfg,
    ).launch(
        grid=(1, cfg.heads, cfg.requests),
        block=(32 * cfg.warps, 1, 1),
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kda_decode(
    mProjected: Tensor,
    mSlots: Tensor,
    mAccepted: Tensor,
    mWfb: Tensor,
    mConvWeight: Tensor,
    mALog: Tensor,
    mDtBias: Tensor,
    mNormWeight: Tensor,
    mConvState: Tensor,
    mState: Tensor,
    mOut: Tensor,
    cfg: Constexpr[Config],
) -> None:
    _, head, request = cute.arch.block_idx()
    s = allocate(cfg)
    g = Head(
        *slice_projected(mProjected, request, head, cfg),
        w_fb=mWfb[head, None, None],
        conv_weight=mConvWeight[None, None, head, None],
        dt_bias=mDtBias[head, None],
        history=mConvState[None, None, None, head, None],
        state=mState[None, head, None, None],
        out=mOut[request, None, head, None],
    )
    gSlots = mSlots[request, None]

    cute.arch.griddepcontrol_wait()
    slot, last = gSlots[0], mAccepted[request] - 1
    if slot > 0:
        stage_inputs(g, s, cfg)
        convolve(g, s, slot, last, cfg)
        project_decay(g, s, mALog, head, cfg)
        cute.arch.sync_threads()
        normalize(s, cfg)
        cute.arch.sync_threads()
        rState = load_state(g, gSlots[last], cfg)
        delta_rule(g, s, rState, gSlots, cfg)
        cute.arch.sync_threads()
        gated_norm(g, s, mNormWeight, cfg)
    else:
        write_zeros(g, cfg)


def allocate(cfg: Config) -> Shared:
    smem = cutlass.memory.SmemAllocator()

    def tensor(dtype: type[Numeric], *shape: int) -> Tensor:
        return view(smem.allocate_array(dtype, cute.size(shape), byte_alignment=16), shape)

    return Shared(
        qkv=tensor(Float32, cfg.tokens, 3, DIM),
        decay=tensor(Float32, cfg.tokens, DIM),
        o=tensor(Float32, cfg.tokens, DIM),
        beta=tensor(Float32, cfg.tokens),
        f_a=tensor(BFloat16, cfg.tokens, DIM),
        z=tensor(BFloat16, cfg.tokens, DIM),
    )


def slice_projected(mProjected: Tensor, request: Int32, head: Int32, cfg: Config) -> tuple[Tensor, Tensor, Tensor]:
    """A row holds q, k, v and z of every head, then f_a, then each head's b."""
    first, row_stride, width = at(mProjected, request * cfg.tokens, 0), mProjected.stride[0], cfg.heads * DIM
    return (
        view(first + head * DIM, (cfg.tokens, 4, DIM), row_stride, width),
        view(first + 4 * width, (cfg.tokens, DIM), row_stride),
        view(first + 4 * width + DIM + head, (cfg.tokens,), row_stride),
    )


def sigmoid(x: Floats) -> Floats:
    return 1.0 / (1.0 + cute.math.exp(-x))


def warp_and_lane() -> tuple[Int32, Int32]:
    return cute.arch.thread_idx()[0] // 32, cute.arch.lane_idx()


@cute.jit
def stage_inputs(g: Head, s: Shared, cfg: Config) -> None:
    """Sixteen threads a token, counted from the block's end, since the first warps have the conv to do."""
    thread = 32 * cfg.warps - 1 - cute.arch.thread_idx()[0]
    t, column = thread // 16, thread % 16 * 8
    if t < cfg.tokens:
        rLowRank = load(at(g.f_a, t, column), 8)
        rZ = load(at(g.qkvz, t, Z, column), 8)
        beta = sigmoid(Float32(g.b[t]))
        store(at(s.f_a, t, column), rLowRank)
        store(at(s.z, t, column), rZ)
        if column == 0:
            store(at(s.beta, t), beta)


@cute.jit
def convolve(g: Head, s: Shared, slot: Int32, last: Int32, cfg: Config) -> None:
    """Warps 0 to 2 take q, k and v, four channels a lane."""
    warp, lane = warp_and_lane()
    if warp < 3:
        rTaps = [load(at(g.conv_weight, warp, tap, lane * 4), 4) for tap in range(4)]
        rWindow = [load(at(g.history, slot, last + i, warp, lane * 4), 4) for i in range(3)]
        rWindow += [load(at(g.qkvz, t, warp, lane * 4), 4) for t in range(cfg.tokens)]
        for t in range_constexpr(cfg.tokens):
            y = sum(rTaps[tap] * rWindow[t + tap].to(Float32) for tap in range(4))
            store(at(s.qkv, t, warp, lane * 4), y * sigmoid(y))
        for i in range_constexpr(cfg.tokens + 2):
            store(at(g.history, slot, i, warp, lane * 4), rWindow[i + 1])


@cute.jit
def project_decay(g: Head, s: Shared, mALog: Tensor, head: Int32, cfg: Config) -> None:
    """Sixteen lanes share a row of w_fb, so that each reads 16 bytes of it."""
    thread = cute.arch.thread_idx()[0]
    channels = [thread // 16 + i * 2 * cfg.warps for i in range(DIM // (2 * cfg.warps))]
    rWeights = [load(at(g.w_fb, channel, thread % 16 * 8), 8) for channel in channels]
    cute.arch.sync_threads()
    for t in range(cfg.tokens):
        rLowRank = load(at(s.f_a, t, thread % 16 * 8), 8)
        sums = [lane_sum(dot(weights, rLowRank), 16) for weights in rWeights]
        if thread % 16 == 0:
            for i in range_constexpr(len(channels)):
                store(at(s.decay, t, channels[i]), sums[i])
    cute.arch.sync_threads()
    if thread < DIM:
        rate, bias = cute.math.exp(mALog[head]), g.dt_bias[thread]
        for t in range(cfg.tokens):
            f = s.decay[t, thread]
            store(at(s.decay, t, thread), cute.math.exp(-5.0 * sigmoid(rate * (f + bias))))


@cute.jit
def normalize(s: Shared, cfg: Config) -> None:
    """Warp 0 takes q and warp 1 takes k."""
    warp, lane = warp_and_lane()
    if warp < 2:
        extra = Float32(cutlass.select_(warp == Q, DIM**-0.5, 1.0))
        for t in range(cfg.tokens):
            x = load(at(s.qkv, t, warp, lane * 4), 4)
            store(at(s.qkv, t, warp, lane * 4), x * (cute.math.rsqrt(lane_sum(dot(x, x)) + 1e-6) * extra))


def state_tile(cfg: Config) -> tuple[list[Int32], Int32]:
    """The value rows and the first key column that this thread holds: a warp a row, 16 bytes a lane."""
    warp, lane = warp_and_lane()
    return [warp + i * cfg.warps for i in range(DIM // cfg.warps)], lane * 4


def load_state(g: Head, slot: Int32, cfg: Config) -> list[TensorSSA]:
    rows, column = state_tile(cfg)
    return [load(at(g.state, slot, row, column), 4) for row in rows]


@cute.jit
def delta_rule(g: Head, s: Shared, rState: list[TensorSSA], gSlots: Tensor, cfg: Config) -> None:
    rows, column = state_tile(cfg)
    for t in range(cfg.tokens):
        gState = g.state[gSlots[t], None, None]
        rQ, rK = load(at(s.qkv, t, Q, column), 4), load(at(s.qkv, t, K, column), 4)
        rDecay = load(at(s.decay, t, column), 4)
        beta = s.beta[t]
        outputs = []
        for i in range_constexpr(len(rows)):
            decayed = rState[i] * rDecay
            update = beta * (s.qkv[t, V, rows[i]] - lane_sum(dot(decayed, rK)))
            rState[i] = decayed + update * rK
            store(at(gState, rows[i], column), rState[i])
            outputs.append(lane_sum(dot(rState[i], rQ)))
        if column == 0:
            for i in range_constexpr(len(rows)):
                store(at(s.o, t, rows[i]), outputs[i])


@cute.jit
def gated_norm(g: Head, s: Shared, mNormWeight: Tensor, cfg: Config) -> None:
    """A warp a token."""
    warp, lane = warp_and_lane()
    for t in range(warp, cfg.tokens, cfg.warps):
        o = load(at(s.o, t, lane * 4), 4)
        z = load(at(s.z, t, lane * 4), 4).to(Float32)
        scale = cute.math.rsqrt(lane_sum(dot(o, o)) * (1 / DIM) + EPS)
        store(at(g.out, t, lane * 4), o * scale * load(at(mNormWeight, lane * 4), 4) * sigmoid(z))


@cute.jit
def write_zeros(g: Head, cfg: Config) -> None:
    warp, lane = warp_and_lane()
    for t in range(warp, cfg.tokens, cfg.warps):
        store(at(g.out, t, lane * 4), [BFloat16(0)] * 4)
