"""KDA decode: a cluster of blocks takes one head of one request, and keeps its state in registers.

Each block owns some value rows of the state, and prepares the inputs of all the request's tokens in its own shared
memory. The delta rule then runs token by token. Block t % split gets the outputs of token t, and applies the gated
norm. All but the new tokens is loaded before the PDL wait. Most loops stay rolled: within a step, fetching an
instruction for the first time takes longer than running it.
"""

import math
from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, Numeric, Uint32, const_expr, range_constexpr
from cutlass.cute import Pointer, Tensor, TensorSSA

from warpsmith.kernels.activations import sigmoid, silu
from warpsmith.kernels.arithmetic import fast_exp, fast_rsqrt, fma, fused_dot
from warpsmith.kernels.cluster import init_mbarrier, store_async, wait_for_bytes
from warpsmith.kernels.helpers import lane_sum, load, pack, store, transposed_sum
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mma import Fragment, fragment_product, row_fragments
from warpsmith.kernels.tensors import at, view
from warpsmith.kernels.tma import copy_vector
from warpsmith.kernels.tracing import Index
from warpsmith.models.kimi_k3.shapes import EPS
from warpsmith.models.kimi_k3.shapes import KDA_DIM as DIM

Q, K, V, Z = range(4)  # the kinds of a token's inputs
OLD = 3  # raw inputs that the conv takes from before the first token
VECTOR = 8  # BF16 values in 16 bytes
PIECES = DIM // VECTOR
SLOTS = 1 << 17  # more than any cache has; only the stride between them is used


class Config(Protocol):
    heads: int
    requests: int
    tokens: int
    rows: int
    warps: int
    lanes: int
    max_blocks: int
    unroll: int
    arch: str


class Head(NamedTuple):
    """What one head of one request has in global memory."""

    projected: Tensor  # (token, column), of all the heads
    w_fb: Tensor  # (channel, rank)
    conv_weight: Tensor  # (kind, tap, channel)
    dt_bias: Tensor  # (channel,)
    history: Tensor  # (slot, position, kind, channel)
    state: Tensor  # (slot, value, key)
    out: Tensor  # (token, channel)


class Shared(NamedTuple):
    taps: Tensor  # (kind, tap, channel)
    raw: Tensor  # (OLD + token, kind, channel)
    qkv: Tensor  # (token, kind, channel)
    decay: Tensor  # (token, channel)
    o: Tensor  # (token // split, channel)
    mbar: Pointer  # counts the bytes of o


class Constants(NamedTuple):
    w_fb: list[list[Fragment]]  # by decay channel
    dt_bias: list[Float32]
    a_log: Float32
    norm_weight: TensorSSA


class Inputs(NamedTuple):
    f_a: list[Fragment]
    b: BFloat16  # of token `lane`
    z: list[TensorSSA]  # by norm token


def split(cfg: Config) -> int:
    """Blocks to a head: as many as keep the grid within cfg.max_blocks."""
    most = min(16 if cfg.arch != "sm_90a" else 8, cfg.max_blocks // (cfg.heads * cfg.requests))
    return 1 << max(0, most.bit_length() - 1)


def state_warps(cfg: Config) -> int:
    """The first warps hold the state: as many as leave each group of lanes a row."""
    return min(cfg.warps, DIM // split(cfg) * cfg.lanes // 32)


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
        **overlapped((split(cfg), cfg.heads, cfg.requests), 32 * cfg.warps, stream, split(cfg)),
        min_blocks_per_mp=2,  # leaves registers for the launches that overlap this one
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
    part, head, request = cute.arch.block_idx()
    s = allocate(cfg)
    g = Head(
        projected=cute.domain_offset((request * cfg.tokens, 0), mProjected),
        w_fb=mWfb[head, None, None],
        conv_weight=mConvWeight[None, None, head, None],
        dt_bias=mDtBias[head, None],
        history=mConvState[None, None, None, head, None],
        state=mState[None, head, None, None],
        out=mOut[request, None, head, None],
    )
    # Two trips to memory come before the wait: one for what needs no slot, and one for the history and the state.
    rSlots = mSlots[request, clamp_token(cute.arch.lane_idx(), cfg)]
    last = mAccepted[request] - 1 if const_expr(cfg.tokens > 1) else 0
    c = load_constants(g, s, mALog[head], mNormWeight, cfg)
    slot = of_token(rSlots, 0, cfg)
    if slot > 0:
        gHistory = g.history[slot, None, None, None]
        stage_history(gHistory, s, last, cfg)
        rState = load_state(g, of_token(rSlots, last, cfg), cfg)
        meet_cluster(s, cfg)
        cute.arch.griddepcontrol_wait()
        # Not before the wait: the kernel after may rely on all but this one having ended.
        cute.arch.griddepcontrol_launch_dependents()
        stage_tokens(g, s, cfg)
        x = load_inputs(g, cfg)
        cute.arch.cp_async_wait_group(0)
        cute.arch.sync_threads()
        project_decay(s, c, x.f_a, cfg)
        convolve(s, cfg)
        cute.arch.sync_threads()
        if const_expr(state_warps(cfg) == cfg.warps) or warp_and_lane()[0] < state_warps(cfg):
            delta_rule(g, s, rState, rSlots, sigmoid(Float32(x.b)), cfg)
        write_history(gHistory, s, cfg)
        if const_expr(split(cfg) == 1):
            cute.arch.sync_threads()
        gated_norm(g, s, c, x.z, cfg)
    else:
        cute.arch.griddepcontrol_wait()
        if part == 0:
            write_zeros(g, cfg)


def allocate(cfg: Config) -> Shared:
    smem = cutlass.memory.SmemAllocator()

    def array(shape: tuple[int, ...], padding: int = 0, dtype: type[Numeric] = Float32) -> Tensor:
        pitch = math.prod(shape[1:]) + padding  # it spreads a fragment's tokens over the banks
        return view(smem.allocate_array(dtype, shape[0] * pitch, byte_alignment=16), shape, pitch)

    return Shared(
        taps=array((3, 4, DIM)),
        raw=array((OLD + cfg.tokens, 3, DIM), dtype=BFloat16),
        qkv=array((cfg.tokens, 3, DIM)),
        decay=array((8, DIM), 4),
        o=array((-(-cfg.tokens // split(cfg)), DIM)),
        mbar=smem.allocate_array(Int64, 1),
    )


def warp_and_lane() -> tuple[Int32, Int32]:
    return cute.arch.thread_idx()[0] >> 5, cute.arch.lane_idx()


def clamp_token(t: Index, cfg: Config) -> Index:
    """A token that is not there reads the last, which costs less than a branch."""
    return cutlass.min(t, cfg.tokens - 1) if cfg.tokens > 1 else 0


def of_token(value: Numeric, t: Index, cfg: Config) -> Numeric:
    """Lane t holds token t's."""
    return cute.arch.shuffle_sync(value, t) if cfg.tokens > 1 else value


def decay_channels(cfg: Config) -> list[Int32]:
    """Each two are this lane's rows of a 16-row tile of w_fb."""
    warp, lane = warp_and_lane()
    warps = min(cfg.warps, DIM // 16)
    return [warp % warps * (DIM // warps) + first + (lane >> 2) for first in range(0, DIM // warps, 8)]


def last_warp_first(cfg: Config) -> Int32:
    """The last warps have no state and perhaps no decay, so they get the other work first."""
    return cfg.warps - 1 - warp_and_lane()[0]


@cute.jit
def load_constants(g: Head, s: Shared, a_log: Float32, mNormWeight: Tensor, cfg: Config) -> Constants:
    (warp, lane), channels = warp_and_lane(), decay_channels(cfg)
    for tap in cutlass.range(warp, 3 * 4, cfg.warps, unroll=1):
        copy_vector(at(s.taps, tap >> 2, tap & 3, lane * 4), at(g.conv_weight, tap >> 2, tap & 3, lane * 4))
    return Constants(
        w_fb=[row_fragments(at(g.w_fb, channel, 0), DIM) for channel in channels],
        dt_bias=[g.dt_bias[channel] for channel in channels],
        a_log=a_log,
        norm_weight=load(at(mNormWeight, lane * 4), 4),
    )


def locate(piece: Int32) -> tuple[Int32, Int32, Int32]:
    """Of 16 bytes of the raw inputs: their position, kind and first channel."""
    row = Int32(Uint32(piece) // PIECES)
    return Int32(Uint32(row) // 3), Int32(Uint32(row) % 3), (piece & PIECES - 1) * VECTOR


@cute.jit
def stage_history(gHistory: Tensor, s: Shared, last: Index, cfg: Config) -> None:
    """The request's raw inputs are three of the history, from position `last` on, and then its tokens'."""
    for piece in cutlass.range(cute.arch.thread_idx()[0], OLD * 3 * PIECES, 32 * cfg.warps, unroll=1):
        position, kind, channel = locate(piece)
        gPiece = at(gHistory, last + position, kind, channel)
        copy_vector(at(s.raw, position, kind, channel), gPiece)
    cute.arch.cp_async_commit_group()


@cute.jit
def meet_cluster(s: Shared, cfg: Config) -> None:
    """Afterwards every block has started, and has read the history that each will overwrite a part of."""
    cute.arch.cp_async_wait_group(0)
    if const_expr(split(cfg) > 1):
        if cute.arch.thread_idx()[0] == 0:
            init_mbarrier(s.mbar, (cfg.tokens + split(cfg) - 1 - cute.arch.block_idx()[0]) // split(cfg) * DIM * 4)
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()


def norm_tokens(cfg: Config) -> list[Int32]:
    """Those that this warp finishes. The last may be beyond the request's."""
    own = cute.arch.block_idx()[0] + last_warp_first(cfg) * split(cfg)
    return [first + own for first in range(0, cfg.tokens, cfg.warps * split(cfg))]


def of_head(g: Head, t: Index, kind: Index, channel: Int32, cfg: Config) -> Pointer:
    """A row holds q, k, v and z of every head, then f_a, then each head's b."""
    return at(g.projected, t, (kind * cfg.heads + cute.arch.block_idx()[1]) * DIM + channel)


@cute.jit
def stage_tokens(g: Head, s: Shared, cfg: Config) -> None:
    for first in range_constexpr(0, cfg.tokens * 3 * PIECES, 32 * cfg.warps):
        t, kind, channel = locate(first + cute.arch.thread_idx()[0])
        if t < cfg.tokens:
            copy_vector(at(s.raw, OLD + t, kind, channel), of_head(g, t, kind, channel, cfg))
    cute.arch.cp_async_commit_group()


def load_inputs(g: Head, cfg: Config) -> Inputs:
    lane, first = cute.arch.lane_idx(), 4 * cfg.heads * DIM
    return Inputs(
        f_a=row_fragments(at(g.projected, clamp_token(lane >> 2, cfg), first), DIM),
        b=g.projected[clamp_token(lane, cfg), first + DIM + cute.arch.block_idx()[1]],
        z=[load(of_head(g, clamp_token(t, cfg), Z, lane * 4, cfg), 4) for t in norm_tokens(cfg)],
    )


@cute.jit
def project_decay(s: Shared, c: Constants, rTokens: list[Fragment], cfg: Config) -> None:
    """On the tensor cores, with the tokens as the 8 columns."""
    (warp, lane), channels, rate = warp_and_lane(), decay_channels(cfg), fast_exp(c.a_log)
    if const_expr(cfg.warps <= DIM // 16) or warp < DIM // 16:
        for tile in range_constexpr(0, len(channels), 2):
            f = fragment_product(c.w_fb[tile], c.w_fb[tile + 1], rTokens)
            for i in range_constexpr(0, 4, 1 if const_expr(cfg.tokens > 1) else 2):
                decay = fast_exp(-5.0 * sigmoid(rate * (f[i] + c.dt_bias[tile + i // 2])))
                store(at(s.decay, (lane & 3) * 2 + i % 2, channels[tile + i // 2]), decay)


@cute.jit
def convolve(s: Shared, cfg: Config) -> None:
    """A job is q, k or v of one token. Those of a warp hide each other's latency."""
    jobs = [first + last_warp_first(cfg) for first in range(0, 3 * cfg.tokens, cfg.warps)]
    if jobs[0] < 3 * cfg.tokens:
        rResults = [convolve_job(s, cutlass.min(job, 3 * cfg.tokens - 1)) for job in jobs]
        for i in range_constexpr(len(jobs)):
            if jobs[i] < 3 * cfg.tokens:
                store(s.qkv.iterator + jobs[i] * DIM + cute.arch.lane_idx() * 4, rResults[i])


def convolve_job(s: Shared, job: Int32) -> TensorSSA:
    """Four channels a lane. A warp holds one kind of a token, so it can normalize too."""
    column, kind = cute.arch.lane_idx() * 4, Int32(Uint32(job) % 3)
    rTaps = [load(at(s.taps, kind, tap, column), 4) for tap in range(4)]
    rWindow = [load(s.raw.iterator + (job + 3 * tap) * DIM + column, 4).to(Float32) for tap in range(4)]
    y = rTaps[3] * rWindow[3]
    for tap in range(3):
        y = fma(rTaps[tap], rWindow[tap], y)
    y = silu(y)
    scale = fast_rsqrt(lane_sum(fused_dot([y], [y])) + 1e-6) * Float32(cutlass.select_(kind == Q, DIM**-0.5, 1.0))
    return y * Float32(cutlass.select_(kind == V, 1.0, scale))


@cute.jit
def write_history(gHistory: Tensor, s: Shared, cfg: Config) -> None:
    """All the raw inputs but the oldest. The cluster's blocks share them out."""
    first = (last_warp_first(cfg) * split(cfg) + cute.arch.block_idx()[0]) * 32 + cute.arch.lane_idx()
    for piece in cutlass.range(first, (cfg.tokens + OLD - 1) * 3 * PIECES, 32 * cfg.warps * split(cfg), unroll=1):
        position, kind, channel = locate(piece)
        store(at(gHistory, position, kind, channel), load(at(s.raw, position + 1, kind, channel), VECTOR))


def rows_at_once(cfg: Config) -> int:
    return 32 * state_warps(cfg) // cfg.lanes


def state_tile(cfg: Config) -> tuple[list[Int32], list[Int32]]:
    """The value rows and the key columns that this thread holds: cfg.lanes lanes a row, 16 bytes a column."""
    thread, count = cute.arch.thread_idx()[0] & 32 * state_warps(cfg) - 1, DIM // split(cfg)
    first = cute.arch.block_idx()[0] * count + thread // cfg.lanes
    rows = [first + i for i in range(0, count, rows_at_once(cfg))]
    return rows, [(thread % cfg.lanes + j * cfg.lanes) * 4 for j in range(32 // cfg.lanes)]


@cute.jit
def load_state(g: Head, slot: Int32, cfg: Config) -> list[list[TensorSSA]]:
    rows, columns = state_tile(cfg)
    gState = g.state[slot, None, None]
    rState = [[pack([Float32(0)] * 4) for _ in columns] for _ in rows]
    if const_expr(state_warps(cfg) == cfg.warps) or warp_and_lane()[0] < state_warps(cfg):
        rState = [[load(at(gState, row, column), 4) for column in columns] for row in rows]
    return rState


@cute.jit
def delta_rule(g: Head, s: Shared, rState: list[list[TensorSSA]], rSlots: Int32, rBeta: Float32, cfg: Config) -> None:
    """The next token does not need a token's outputs, so their shuffles go beside its own."""
    rows, columns = state_tile(cfg)
    rParts, gState = [Float32(0) for _ in rows], at(g.state, 0, rows[0], columns[0])
    gSlots = Int64(rSlots) * g.state.stride[0]
    for t in cutlass.range(cfg.tokens, unroll=cfg.unroll):
        rDecay = [load(at(s.decay, t, column), 4) for column in columns]
        rK, rQ = [[load(at(s.qkv, t, kind, column), 4) for column in columns] for kind in (K, Q)]
        rV, beta = [s.qkv[t, V, row] for row in rows], of_token(rBeta, t, cfg)
        gNew = gState + of_token(gSlots, t, cfg)
        rState = [[old * decay for old, decay in zip(rRow, rDecay, strict=True)] for rRow in rState]
        rSeen = [lane_sum(fused_dot(rRow, rK), cfg.lanes) for rRow in rState]
        earlier = transposed_sum(rParts, cfg.lanes)
        rUpdates = [beta * (v - seen) for v, seen in zip(rV, rSeen, strict=True)]
        rState = [
            [fma(k, u, old) for k, old in zip(rK, rRow, strict=True)] for u, rRow in zip(rUpdates, rState, strict=True)
        ]
        rParts = [fused_dot(rRow, rQ) for rRow in rState]
        write_state(gNew, rState, cfg)
        if const_expr(cfg.tokens > 1):
            send_output(s, earlier, t - 1, cfg)
    send_output(s, transposed_sum(rParts, cfg.lanes), Int32(cfg.tokens - 1), cfg)


def write_state(gFirst: Pointer, rState: list[list[TensorSSA]], cfg: Config) -> None:
    for i, rRow in enumerate(rState):
        for j, values in enumerate(rRow):
            store(gFirst + (i * rows_at_once(cfg) * DIM + j * cfg.lanes * 4), values)


@cute.jit
def send_output(s: Shared, o: Float32, t: Int32, cfg: Config) -> None:
    """Lane i of those that share some rows has the output of the i-th."""
    (rows, _), own = state_tile(cfg), cute.arch.thread_idx()[0] & cfg.lanes - 1
    sPlace = at(s.o, Int32(Uint32(t) // split(cfg)), rows[0] + own * rows_at_once(cfg))
    if (own < len(rows)) & (t >= 0):
        if const_expr(split(cfg) > 1):
            store_async(sPlace, s.mbar, t & split(cfg) - 1, [o])
        else:
            store(sPlace, o)


@cute.jit
def gated_norm(g: Head, s: Shared, c: Constants, rZ: list[TensorSSA], cfg: Config) -> None:
    """A warp a token."""
    column, tokens = cute.arch.lane_idx() * 4, norm_tokens(cfg)
    for i in range_constexpr(len(tokens)):
        t = tokens[i]
        if t < cfg.tokens:
            rGate = c.norm_weight * sigmoid(rZ[i].to(Float32))
            if const_expr(split(cfg) > 1):
                wait_for_bytes(s.mbar)
            o = load(at(s.o, Int32(Uint32(t) // split(cfg)), column), 4)
            scale = fast_rsqrt(lane_sum(fused_dot([o], [o])) * (1 / DIM) + EPS)
            store(at(g.out, t, column), o * rGate * scale)


@cute.jit
def write_zeros(g: Head, cfg: Config) -> None:
    warp, lane = warp_and_lane()
    for t in cutlass.range(warp, cfg.tokens, cfg.warps, unroll=1):
        store(at(g.out, t, lane * 4), [BFloat16(0)] * 4)
