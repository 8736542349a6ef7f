"""KDA decode: a cluster of blocks takes one head of one request, and keeps its state in registers.

Each block owns some value rows of the state, and prepares the inputs of all the request's tokens in its own shared
memory. The delta rule then runs token by token. Block t % split gets the outputs of token t, and applies the gated
norm. It also writes that token's part of the conv history, behind a cluster barrier that shows that all have read it.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer, Tensor, TensorSSA

from warpsmith.kernels.activations import sigmoid, silu
from warpsmith.kernels.arithmetic import fast_exp, fast_rsqrt, fma, fused_dot
from warpsmith.kernels.cluster import init_mbarrier, store_async, wait_for_bytes
from warpsmith.kernels.helpers import lane_sum, load, pack, store, transposed_sum
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mma import Fragment, mma, row_fragments
from warpsmith.kernels.tensors import at, view
from warpsmith.kernels.tracing import Index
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
    lanes: int
    max_blocks: int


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
    mbar: Pointer  # counts the bytes of o


class Constants(NamedTuple):
    taps: list[list[TensorSSA]]  # by conv job
    w_fb: list[list[Fragment]]  # by decay channel
    dt_bias: list[Float32]
    a_log: Float32
    norm_weight: TensorSSA


class Inputs(NamedTuple):
    f_a: list[Fragment]
    windows: list[list[TensorSSA]]  # by conv job, without its old taps
    b: BFloat16  # of token `lane`
    z: list[TensorSSA]


def split(cfg: Config) -> int:
    """Blocks to a head: as many as keep the grid within cfg.max_blocks."""
    most = min(8, cfg.max_blocks // (cfg.heads * cfg.requests))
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
        *slice_projected(mProjected, request, head, cfg),
        w_fb=mWfb[head, None, None],
        conv_weight=mConvWeight[None, None, head, None],
        dt_bias=mDtBias[head, None],
        history=mConvState[None, None, None, head, None],
        state=mState[None, head, None, None],
        out=mOut[request, None, head, None],
    )
    gSlot = at(mSlots, request, clamp_token(cute.arch.lane_idx(), cfg))

    # The weights do not depend on the kernel before, so they load while it still runs.
    c = load_constants(g, mALog[head], mNormWeight, cfg)
    if const_expr(split(cfg) > 1):
        if cute.arch.thread_idx()[0] == 0:
            init_mbarrier(s.mbar, (cfg.tokens + split(cfg) - 1 - part) // split(cfg) * DIM * 4)
        cute.arch.cluster_arrive_relaxed()  # a block's shared memory exists only once it has started
        cute.arch.cluster_wait()
    cute.arch.griddepcontrol_wait()
    # Two trips to memory in all: this one for what needs no slot, and one for the history and the state.
    rSlots = load(gSlot, 1)[0]
    last = mAccepted[request] - 1 if const_expr(cfg.tokens > 1) else 0
    x = load_inputs(g, cfg)
    # Not before the wait: the kernel after may rely on all but this one having ended.
    cute.arch.griddepcontrol_launch_dependents()
    slot = of_token(rSlots, 0, cfg)
    first_slot = of_token(rSlots, last, cfg)
    if slot > 0:
        gHistory = g.history[slot, None, None, None]
        # The history goes first, or it would queue behind the state.
        rOld = load_old_taps(g, gHistory, last, cfg)
        rWindows = [old + new for old, new in zip(rOld, x.windows, strict=True)]
        if const_expr(cfg.tokens > 1):  # it frees w_fb's registers, and the conv still hides the state's trip
            project_decay(s, c, x.f_a, cfg)
        rState = load_state(g, first_slot, cfg)
        if const_expr(cfg.tokens == 1):
            project_decay(s, c, x.f_a, cfg)
        rBeta = sigmoid(Float32(x.b))
        convolve(s, c, rWindows, cfg)
        cute.arch.sync_threads()
        if const_expr(split(cfg) > 1):
            # A release stalls its warp. After the block's barrier, one warp's stands for all.
            if warp_and_lane()[0] == cfg.warps - 1:
                cute.arch.cluster_arrive()
            else:
                cute.arch.cluster_arrive_relaxed()
        if const_expr(state_warps(cfg) == cfg.warps) or warp_and_lane()[0] < state_warps(cfg):
            delta_rule(g, s, rState, rSlots, rBeta, cfg)
        if const_expr(split(cfg) > 1):
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        write_history(gHistory, rWindows, cfg)
        gated_norm(g, s, c, x.z, cfg)
    elif part == 0:
        write_zeros(g, cfg)


def allocate(cfg: Config) -> Shared:
    smem = cutlass.memory.SmemAllocator()

    def floats(count: int) -> Pointer:
        return smem.allocate_array(Float32, count, byte_alignment=16)

    pitch = DIM + 4  # the padding spreads a fragment's tokens over the banks
    return Shared(
        qkv=view(floats(len(conv_jobs(cfg)) * cfg.warps * DIM), (cfg.tokens, 3, DIM)),  # with room for every job
        decay=view(floats(8 * pitch), (8, DIM), pitch),
        o=view(floats(cfg.tokens * DIM), (cfg.tokens, DIM)),
        mbar=smem.allocate_array(Int64, 1),
    )


def slice_projected(mProjected: Tensor, request: Int32, head: Int32, cfg: Config) -> tuple[Tensor, Tensor, Tensor]:
    """A row holds q, k, v and z of every head, then f_a, then each head's b."""
    first, row_stride, width = at(mProjected, request * cfg.tokens, 0), mProjected.stride[0], cfg.heads * DIM
    return (
        view(first + head * DIM, (cfg.tokens, 4, DIM), row_stride, width),
        view(first + 4 * width, (cfg.tokens, DIM), row_stride),
        view(first + 4 * width + DIM + head, (cfg.tokens,), row_stride),
    )


def warp_and_lane() -> tuple[Int32, Int32]:
    return cute.arch.thread_idx()[0] >> 5, cute.arch.lane_idx()


def clamp_token(t: Index, cfg: Config) -> Index:
    """A token that is not there reads the last, which costs less than a branch."""
    return cutlass.min(t, cfg.tokens - 1) if cfg.tokens > 1 else 0


def of_token(value: Int32 | Float32, t: Index, cfg: Config) -> Int32 | Float32:
    """Lane t holds token t's."""
    return cute.arch.shuffle_sync(value, t) if cfg.tokens > 1 else value


def conv_jobs(cfg: Config) -> list[tuple[Index, Int32]]:
    """This warp's tokens, each with a kind: Q, K or V. The last job may be one too many."""
    jobs = [first + warp_and_lane()[0] for first in range(0, 3 * cfg.tokens, cfg.warps)]
    return [(job // 3 if cfg.tokens > 1 else 0, job % 3) for job in jobs]


def old_taps(job: int, cfg: Config) -> int:
    """How many taps of each warp's `job`-th conv may lie before the first token."""
    return max(0, 3 - job * cfg.warps // 3)


def decay_channels(cfg: Config) -> list[Int32]:
    """Each two are this lane's rows of a 16-row tile of w_fb."""
    warp, lane = warp_and_lane()
    return [warp * (DIM // cfg.warps) + first + (lane >> 2) for first in range(0, DIM // cfg.warps, 8)]


def norm_tokens(cfg: Config) -> list[Int32]:
    """The tokens that this warp finishes, counted from the block's end. The last may be beyond the request's."""
    own = cute.arch.block_idx()[0] + (cfg.warps - 1 - warp_and_lane()[0]) * split(cfg)
    return [first + own for first in range(0, cfg.tokens, cfg.warps * split(cfg))]


def load_constants(g: Head, a_log: Float32, mNormWeight: Tensor, cfg: Config) -> Constants:
    lane, channels = cute.arch.lane_idx(), decay_channels(cfg)
    return Constants(
        taps=[[load(at(g.conv_weight, kind, tap, lane * 4), 4) for tap in range(4)] for _, kind in conv_jobs(cfg)],
        w_fb=[row_fragments(at(g.w_fb, channel, 0), DIM) for channel in channels],
        dt_bias=[g.dt_bias[channel] for channel in channels],
        a_log=a_log,
        norm_weight=load(at(mNormWeight, lane * 4), 4),
    )


def load_inputs(g: Head, cfg: Config) -> Inputs:
    lane, jobs = cute.arch.lane_idx(), enumerate(conv_jobs(cfg))

    def vector(t: Index, kind: Index) -> TensorSSA:
        return load(at(g.qkvz, clamp_token(t, cfg), kind, lane * 4), 4)

    return Inputs(
        f_a=row_fragments(at(g.f_a, clamp_token(lane >> 2, cfg), 0), DIM),
        windows=[[vector(t + tap - 3, kind) for tap in range(old_taps(i, cfg), 4)] for i, (t, kind) in jobs],
        b=g.b[clamp_token(lane, cfg)],
        z=[vector(t, Z) for t in norm_tokens(cfg)],
    )


def load_old_taps(g: Head, gHistory: Tensor, last: Index, cfg: Config) -> list[list[TensorSSA]]:
    """The request's raw inputs are three of the history, from position `last` on, and then its tokens'."""
    lane, gOld = cute.arch.lane_idx(), cute.domain_offset((last, 0, 0), gHistory)

    def vector(index: Index, kind: Int32) -> TensorSSA:
        gRow = at(gOld, index, 0, 0)
        if cfg.tokens > 1:  # a select keeps all the loads in one trip, where a branch would not
            gNew = at(g.qkvz, clamp_token(index - 3, cfg), 0, 0)
            address = Int64(cutlass.select_(index < 3, gRow.toint(), gNew.toint()))
            gRow = cute.make_ptr(BFloat16, address, cutlass.AddressSpace.gmem)
        return load(gRow + (kind * cfg.heads * DIM + lane * 4), 4)

    return [[vector(t + tap, kind) for tap in range(old_taps(i, cfg))] for i, (t, kind) in enumerate(conv_jobs(cfg))]


def project_decay(s: Shared, c: Constants, f_a: list[Fragment], cfg: Config) -> None:
    """On the tensor cores, with the tokens as the 8 columns."""
    channels, rate = decay_channels(cfg), fast_exp(c.a_log)
    for tile in range(0, len(channels), 2):
        f = [Float32(0)] * 4
        for upper, lower, tokens in zip(c.w_fb[tile], c.w_fb[tile + 1], f_a, strict=True):
            for k in (0, 2):
                f = mma(f, [upper[k], lower[k], upper[k + 1], lower[k + 1]], tokens[k : k + 2])
        for i in range(0, 4, 1 if cfg.tokens > 1 else 2):
            decay = fast_exp(-5.0 * sigmoid(rate * (f[i] + c.dt_bias[tile + i // 2])))
            t = (cute.arch.lane_idx() & 3) * 2 + i % 2
            store(at(s.decay, t, channels[tile + i // 2]), decay)


@cute.jit
def convolve(s: Shared, c: Constants, rWindows: list[list[TensorSSA]], cfg: Config) -> None:
    """The later tokens go first: they need not wait for the history."""
    jobs = conv_jobs(cfg)
    for i in range_constexpr(len(jobs)):
        if const_expr(not old_taps(i, cfg)):
            convolve_job(s, c.taps[i], rWindows[i], *jobs[i])
    if warp_and_lane()[0] < 3 * cfg.tokens:
        for i in range_constexpr(len(jobs)):
            if const_expr(old_taps(i, cfg)):
                convolve_job(s, c.taps[i], rWindows[i], *jobs[i])


def convolve_job(s: Shared, rTaps: list[TensorSSA], rWindow: list[TensorSSA], t: Index, kind: Int32) -> None:
    """Four channels a lane. A warp holds a whole head, so it can normalize too."""
    y = rTaps[3] * rWindow[3].to(Float32)
    for tap in (2, 1, 0):
        y = fma(rTaps[tap], rWindow[tap].to(Float32), y)
    y = silu(y)
    scale = fast_rsqrt(lane_sum(fused_dot([y], [y])) + 1e-6) * Float32(cutlass.select_(kind == Q, DIM**-0.5, 1.0))
    store(at(s.qkv, t, kind, cute.arch.lane_idx() * 4), y * Float32(cutlass.select_(kind == V, 1.0, scale)))


@cute.jit
def write_history(gHistory: Tensor, rWindows: list[list[TensorSSA]], cfg: Config) -> None:
    jobs, column = conv_jobs(cfg), cute.arch.lane_idx() * 4
    for i in range_constexpr(len(jobs)):
        t, kind = jobs[i]
        if (warp_and_lane()[0] + i * cfg.warps < 3 * cfg.tokens) & (t % split(cfg) == cute.arch.block_idx()[0]):
            store(at(gHistory, t + 2, kind, column), rWindows[i][3])
            if const_expr(i == 0) and t == 0:
                store(at(gHistory, 0, kind, column), rWindows[i][1])
                store(at(gHistory, 1, kind, column), rWindows[i][2])


def state_tile(cfg: Config) -> tuple[list[Int32], list[Int32]]:
    """The value rows and the key columns that this thread holds: cfg.lanes lanes a row, 16 bytes a column."""
    threads = 32 * state_warps(cfg)
    thread, rows_at_once = cute.arch.thread_idx()[0] & threads - 1, threads // cfg.lanes
    first = cute.arch.block_idx()[0] * (DIM // split(cfg)) + thread // cfg.lanes
    rows = [first + i * rows_at_once for i in range(DIM // split(cfg) // rows_at_once)]
    return rows, [(thread % cfg.lanes + j * cfg.lanes) * 4 for j in range(32 // cfg.lanes)]


@cute.jit
def load_state(g: Head, slot: Int32, cfg: Config) -> list[list[TensorSSA]]:
    rows, columns = state_tile(cfg)
    gState = g.state[slot, None, None]
    rState = [[pack([Float32(0)] * 4) for _ in columns] for _ in rows]
    if const_expr(state_warps(cfg) == cfg.warps) or warp_and_lane()[0] < state_warps(cfg):
        rState = [[load(at(gState, row, column), 4) for column in columns] for row in rows]
    return rState


def delta_rule(g: Head, s: Shared, rState: list[list[TensorSSA]], rSlots: Int32, rBeta: Float32, cfg: Config) -> None:
    rows, columns = state_tile(cfg)
    rOutputs = []
    for t in range(cfg.tokens):
        gState = g.state[of_token(rSlots, t, cfg), None, None]
        rDecay = [load(at(s.decay, t, column), 4) for column in columns]
        rK = [load(at(s.qkv, t, K, column), 4) for column in columns]
        rQ = [load(at(s.qkv, t, Q, column), 4) for column in columns]
        rV = [s.qkv[t, V, row] for row in rows]
        beta = of_token(rBeta, t, cfg)
        rState = [[old * decay for old, decay in zip(rRow, rDecay, strict=True)] for rRow in rState]
        rSeen = [lane_sum(fused_dot(rRow, rK), cfg.lanes) for rRow in rState]
        for i, row in enumerate(rows):
            update = beta * (rV[i] - rSeen[i])
            rState[i] = [fma(k, update, old) for k, old in zip(rK, rState[i], strict=True)]
            for column, new in zip(columns, rState[i], strict=True):
                store(at(gState, row, column), new)
            rOutputs.append(fused_dot(rState[i], rQ))
            # The next token does not need the outputs, so they wait until each lane can sum one.
            if len(rOutputs) == cfg.lanes or (t + 1 == cfg.tokens and i + 1 == len(rows)):
                send_outputs(s, rOutputs, t * len(rows) + i + 1 - len(rOutputs), cfg)
                rOutputs = []


@cute.jit
def send_outputs(s: Shared, rOutputs: list[Float32], first: int, cfg: Config) -> None:
    """They are the lanes' parts of outputs `first` and on, counted by token and then by this thread's row."""
    rows, _ = state_tile(cfg)
    o = transposed_sum(rOutputs, cfg.lanes)
    own = cute.arch.thread_idx()[0] % cfg.lanes
    t = (first + own) // len(rows)
    sPlace = at(s.o, t, rows[0] + (first + own) % len(rows) * (32 * state_warps(cfg) // cfg.lanes))
    if own < len(rOutputs):
        if const_expr(split(cfg) > 1):
            store_async(sPlace, s.mbar, t % split(cfg), [o])
        else:
            store(sPlace, o)


@cute.jit
def gated_norm(g: Head, s: Shared, c: Constants, rZ: list[TensorSSA], cfg: Config) -> None:
    """A warp a token."""
    lane, tokens = cute.arch.lane_idx(), norm_tokens(cfg)
    for i in range_constexpr(len(tokens)):
        if tokens[i] < cfg.tokens:
            rGate = c.norm_weight * sigmoid(rZ[i].to(Float32))
            if const_expr(split(cfg) > 1):
                wait_for_bytes(s.mbar)
            o = load(at(s.o, tokens[i], lane * 4), 4)
            scale = fast_rsqrt(lane_sum(fused_dot([o], [o])) * (1 / DIM) + EPS)
            store(at(g.out, tokens[i], lane * 4), o * rGate * scale)


@cute.jit
def write_zeros(g: Head, cfg: Config) -> None:
    warp, lane = warp_and_lane()
    for t in range(warp, cfg.tokens, cfg.warps):
        store(at(g.out, t, lane * 4), [BFloat16(0)] * 4)
