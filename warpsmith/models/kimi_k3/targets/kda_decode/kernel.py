"""KDA decode: a cluster of blocks takes one head of one request, and keeps its state in registers.

Each block owns some value rows of the state, and prepares the inputs of all the request's tokens in its own shared
memory. The delta rule then runs token by token. Block t % split gets the outputs of token t, and applies the gated
norm. It also writes that token's part of the conv history, behind a cluster barrier that shows that all have read it.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, const_expr, range_constexpr

from warpsmith.kernels.hardware_ops import mma
from warpsmith.kernels.helpers import (
    await_inbox,
    fast_exp,
    fast_rsqrt,
    fma,
    fused_dot,
    lane_sum,
    load,
    make_inbox,
    pack,
    post,
    scalars,
    store,
    transposed_sum,
)

DIM = 128  # of a key, of a value, and the rank of the decay projection
DECAY_PITCH = DIM + 4  # the padding spreads a fragment's tokens over the banks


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
    qkv: cute.Pointer  # [tokens, 3, DIM], and room for the conv jobs beyond them
    decay: cute.Pointer  # [8, DECAY_PITCH]
    o: cute.Pointer  # [tokens, DIM]
    inbox: cute.Pointer


class Constants(NamedTuple):
    taps: list[list[cute.TensorSSA]]  # by conv job
    w_fb: list[list[Int32]]  # by decay channel
    dt_bias: list[Float32]
    a_log: Float32
    norm_weight: cute.TensorSSA


class Inputs(NamedTuple):
    windows: list[list[cute.TensorSSA]]  # by conv job, without its old taps
    f_a: list[Int32]
    b: BFloat16  # of token `lane`
    z: list[cute.TensorSSA]


def split(cfg: Any) -> int:
    """Blocks to a head: as many as keep the grid within cfg.max_blocks."""
    most = min(8, cfg.max_blocks // (cfg.heads * cfg.requests))
    return 1 << max(0, most.bit_length() - 1)


def state_warps(cfg: Any) -> int:
    """The first warps hold the state: as many as leave each group of lanes a row."""
    return min(cfg.warps, DIM // split(cfg) * cfg.lanes // 32)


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
        min_blocks_per_mp=2,  # leaves registers for the launches that overlap this one
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def kda_decode(g: Args, cfg: Constexpr) -> None:
    part, head, request = cute.arch.block_idx()
    smem = cutlass.memory.SmemAllocator()
    sizes = (len(conv_jobs(cfg)) * cfg.warps * DIM, 8 * DECAY_PITCH, cfg.tokens * DIM)
    sQkv, sDecay, sO = (smem.allocate_array(Float32, size, byte_alignment=16) for size in sizes)
    s = Shared(sQkv, sDecay, sO, smem.allocate_array(Int64, 1))
    gRows = g.projected + request * cfg.tokens * g.row_stride
    gSlots = g.slots + request * g.slots_stride + cutlass.min(cute.arch.lane_idx(), cfg.tokens - 1)
    gOut = g.out + (request * cfg.tokens * cfg.heads + head) * DIM

    # The weights do not depend on the kernel before, so they load while it still runs.
    c = load_constants(g, head, cfg)
    if const_expr(split(cfg) > 1):
        if cute.arch.thread_idx()[0] == 0:
            make_inbox(s.inbox, (cfg.tokens + split(cfg) - 1 - part) // split(cfg) * DIM * 4)
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
    cute.arch.griddepcontrol_wait()
    # Two trips to memory in all: this one for what needs no slot, and one for the history and the state.
    rSlots = load(gSlots, 1)[0]
    last = load(g.accepted + request, 1)[0] - 1 if const_expr(cfg.tokens > 1) else 0
    x = load_inputs(gRows, g.row_stride, head, cfg)
    # Not before the wait: the kernel after may rely on all but this one having ended.
    cute.arch.griddepcontrol_launch_dependents()
    slot = of_token(rSlots, 0, cfg)
    first_slot = of_token(rSlots, last, cfg)
    if slot > 0:
        gHistory = g.conv_state + slot * g.conv_stride
        # The history goes first, or it would queue behind the state.
        rOld = load_old_taps(gHistory + last * 3 * cfg.heads * DIM, gRows, g.row_stride, head, cfg)
        rWindows = [old + new for old, new in zip(rOld, x.windows, strict=True)]
        if const_expr(cfg.tokens > 1):  # it frees w_fb's registers, and the conv still hides the state's trip
            project_decay(s, c, x.f_a, cfg)
        rState = load_state(g, head, first_slot, cfg)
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
            delta_rule(g, s, rState, rSlots, rBeta, head, cfg)
        if const_expr(split(cfg) > 1):
            cute.arch.cluster_wait()
        else:
            cute.arch.sync_threads()
        write_history(gHistory, rWindows, head, cfg)
        gated_norm(s, c, x.z, gOut, cfg)
    elif part == 0:
        write_zeros(gOut, cfg)


def sigmoid(x: Any) -> Any:
    return cute.math.rcp(1.0 + fast_exp(-x), approx=True, ftz=True)


def warp_and_lane() -> tuple[Any, Any]:
    return cute.arch.thread_idx()[0] >> 5, cute.arch.lane_idx()


def of_token(value: Any, t: Any, cfg: Any) -> Any:
    """Lane t holds token t's."""
    return cute.arch.shuffle_sync(value, t) if cfg.tokens > 1 else value


def conv_jobs(cfg: Any) -> list[tuple[Any, Any]]:
    """This warp's tokens, each with 0, 1 or 2 for q, k or v. The last job may be one too many."""
    jobs = [first + warp_and_lane()[0] for first in range(0, 3 * cfg.tokens, cfg.warps)]
    return [(job // 3 if cfg.tokens > 1 else 0, job % 3) for job in jobs]


def conv_column(kind: Any, head: Any, cfg: Any) -> Any:
    return (kind * cfg.heads + head) * DIM + cute.arch.lane_idx() * 4


def decay_channels(cfg: Any) -> list[Any]:
    """Each two are this lane's rows of a 16-row tile of w_fb."""
    warp, lane = warp_and_lane()
    return [warp * (DIM // cfg.warps) + first + (lane >> 2) for first in range(0, DIM // cfg.warps, 8)]


def norm_tokens(cfg: Any) -> list[Any]:
    """The tokens that this warp finishes, counted from the block's end. The last may be beyond the request's."""
    own = cute.arch.block_idx()[0] + (cfg.warps - 1 - warp_and_lane()[0]) * split(cfg)
    return [first + own for first in range(0, cfg.tokens, cfg.warps * split(cfg))]


def load_fragments(gRow: Any) -> list[Int32]:
    """Four lanes share a row. Both factors permute K alike, so each lane can take 16 bytes at a time."""
    gOwn = gRow + (cute.arch.lane_idx() & 3) * 8
    return [word for first in range(0, DIM, 32) for word in scalars(load(gOwn + first, 8).bitcast(Int32))]


def load_constants(g: Args, head: Any, cfg: Any) -> Constants:
    lane, width = cute.arch.lane_idx(), cfg.heads * DIM
    gTaps = [g.conv_weight + kind * 4 * width + head * DIM + lane * 4 for _, kind in conv_jobs(cfg)]
    channels = [head * DIM + channel for channel in decay_channels(cfg)]
    return Constants(
        [[load(gFirst + tap * width, 4) for tap in range(4)] for gFirst in gTaps],
        [load_fragments(g.w_fb + channel * DIM) for channel in channels],
        [load(g.dt_bias + channel, 1)[0] for channel in channels],
        load(g.a_log + head, 1)[0],
        load(g.norm_weight + lane * 4, 4),
    )


def token_row(gRows: Any, row_stride: Any, t: Any, cfg: Any) -> Any:
    """A token that is not there reads the last, which costs less than a branch."""
    return gRows + cutlass.min(t, cfg.tokens - 1) * row_stride if cfg.tokens > 1 else gRows


def old_taps(job: int, cfg: Any) -> int:
    """How many taps of each warp's `job`-th conv may lie before the first token."""
    return max(0, 3 - job * cfg.warps // 3)


def load_inputs(gRows: Any, row_stride: Any, head: Any, cfg: Any) -> Inputs:
    lane, width = cute.arch.lane_idx(), cfg.heads * DIM

    def vector(t: Any, kind: Any) -> cute.TensorSSA:
        return load(token_row(gRows, row_stride, t, cfg) + conv_column(kind, head, cfg), 4)

    f_a = load_fragments(token_row(gRows, row_stride, lane >> 2, cfg) + 4 * width)
    windows = [
        [vector(t + tap - 3, kind) for tap in range(old_taps(i, cfg), 4)] for i, (t, kind) in enumerate(conv_jobs(cfg))
    ]
    b = load(token_row(gRows, row_stride, lane, cfg) + 4 * width + DIM + head, 1)[0]
    return Inputs(windows, f_a, b, [vector(t, 3) for t in norm_tokens(cfg)])


def load_old_taps(gOld: Any, gRows: Any, row_stride: Any, head: Any, cfg: Any) -> list[list[cute.TensorSSA]]:
    """The request's raw inputs are three at `gOld`, and then its tokens'."""

    def vector(index: Any, kind: Any) -> cute.TensorSSA:
        gRow = gOld + index * 3 * cfg.heads * DIM
        if cfg.tokens > 1:
            gNew = token_row(gRows, row_stride, index - 3, cfg)
            address = Int64(cutlass.select_(index < 3, gRow.toint(), gNew.toint()))
            gRow = cute.make_ptr(BFloat16, address, cutlass.AddressSpace.gmem, assumed_align=16)
        return load(gRow + conv_column(kind, head, cfg), 4)

    return [[vector(t + tap, kind) for tap in range(old_taps(i, cfg))] for i, (t, kind) in enumerate(conv_jobs(cfg))]


@cute.jit
def project_decay(s: Shared, c: Constants, f_a: list[Int32], cfg: Constexpr) -> None:
    """On the tensor cores, with the tokens as the 8 columns."""
    channels, rate = decay_channels(cfg), fast_exp(c.a_log)
    for tile in range_constexpr(0, len(channels), 2):
        upper, lower = c.w_fb[tile : tile + 2]
        f = [Float32(0)] * 4
        for k in range_constexpr(0, len(f_a), 2):
            f = mma(f, [upper[k], lower[k], upper[k + 1], lower[k + 1]], f_a[k : k + 2])
        for i in range_constexpr(0, 4, 1 if cfg.tokens > 1 else 2):
            decay = fast_exp(-5.0 * sigmoid(rate * (f[i] + c.dt_bias[tile + i // 2])))
            t = (cute.arch.lane_idx() & 3) * 2 + i % 2
            store(s.decay + t * DECAY_PITCH + channels[tile + i // 2], decay)


@cute.jit
def convolve(s: Shared, c: Constants, rWindows: list[Any], cfg: Constexpr) -> None:
    """The later tokens go first: they need not wait for the history."""
    jobs = conv_jobs(cfg)
    for i in range_constexpr(len(jobs)):
        if const_expr(not old_taps(i, cfg)):
            convolve_job(s, c.taps[i], rWindows[i], *jobs[i])
    if warp_and_lane()[0] < 3 * cfg.tokens:
        for i in range_constexpr(len(jobs)):
            if const_expr(old_taps(i, cfg)):
                convolve_job(s, c.taps[i], rWindows[i], *jobs[i])


def convolve_job(s: Shared, rTaps: list[Any], rWindow: list[Any], t: Any, kind: Any) -> None:
    """Four channels a lane. A warp holds a whole head, so it can normalize too."""
    y = rTaps[3] * rWindow[3].to(Float32)
    for tap in (2, 1, 0):
        y = fma(rTaps[tap], rWindow[tap].to(Float32), y)
    y = y * sigmoid(y)
    scale = fast_rsqrt(lane_sum(fused_dot([y], [y])) + 1e-6) * Float32(cutlass.select_(kind == 0, DIM**-0.5, 1.0))
    store(s.qkv + (t * 3 + kind) * DIM + cute.arch.lane_idx() * 4, y * Float32(cutlass.select_(kind == 2, 1.0, scale)))


@cute.jit
def write_history(gHistory: Any, rWindows: list[Any], head: Any, cfg: Constexpr) -> None:
    jobs, pitch = conv_jobs(cfg), 3 * cfg.heads * DIM
    for i in range_constexpr(len(jobs)):
        t, kind = jobs[i]
        if (warp_and_lane()[0] + i * cfg.warps < 3 * cfg.tokens) & (t % split(cfg) == cute.arch.block_idx()[0]):
            gColumn = gHistory + conv_column(kind, head, cfg)
            store(gColumn + (t + 2) * pitch, rWindows[i][3])
            if const_expr(i == 0) and t == 0:
                store(gColumn, rWindows[i][1])
                store(gColumn + pitch, rWindows[i][2])


def state_tile(cfg: Any) -> tuple[list[Any], list[Any]]:
    """The value rows and the key columns that this thread holds: cfg.lanes lanes a row, 16 bytes a column."""
    threads = 32 * state_warps(cfg)
    thread, rows_at_once = cute.arch.thread_idx()[0] & threads - 1, threads // cfg.lanes
    first = cute.arch.block_idx()[0] * (DIM // split(cfg)) + thread // cfg.lanes
    rows = [first + i * rows_at_once for i in range(DIM // split(cfg) // rows_at_once)]
    return rows, [(thread % cfg.lanes + j * cfg.lanes) * 4 for j in range(32 // cfg.lanes)]


@cute.jit
def load_state(g: Args, head: Any, slot: Any, cfg: Constexpr) -> list[list[cute.TensorSSA]]:
    rows, columns = state_tile(cfg)
    gState = g.state + slot * g.state_stride + head * DIM * DIM
    rState = [[pack([Float32(0)] * 4) for _ in columns] for _ in rows]
    if const_expr(state_warps(cfg) == cfg.warps) or warp_and_lane()[0] < state_warps(cfg):
        rState = [[load(gState + row * DIM + column, 4) for column in columns] for row in rows]
    return rState


def delta_rule(g: Args, s: Shared, rState: list[Any], rSlots: Any, rBeta: Any, head: Any, cfg: Any) -> None:
    rows, columns = state_tile(cfg)
    rOutputs = []
    for t in range(cfg.tokens):
        gState = g.state + of_token(rSlots, t, cfg) * g.state_stride + head * DIM * DIM
        rDecay = [load(s.decay + t * DECAY_PITCH + column, 4) for column in columns]
        rK = [load(s.qkv + (t * 3 + 1) * DIM + column, 4) for column in columns]
        rQ = [load(s.qkv + t * 3 * DIM + column, 4) for column in columns]
        rV = [load(s.qkv + (t * 3 + 2) * DIM + row, 1)[0] for row in rows]
        beta = of_token(rBeta, t, cfg)
        rState = [[old * decay for old, decay in zip(rRow, rDecay, strict=True)] for rRow in rState]
        rSeen = [lane_sum(fused_dot(rRow, rK), cfg.lanes) for rRow in rState]
        for i, row in enumerate(rows):
            update = beta * (rV[i] - rSeen[i])
            rState[i] = [fma(k, update, old) for k, old in zip(rK, rState[i], strict=True)]
            for column, new in zip(columns, rState[i], strict=True):
                store(gState + row * DIM + column, new)
            rOutputs.append(fused_dot(rState[i], rQ))
            # The next token does not need the outputs, so they wait until each lane can sum one.
            if len(rOutputs) == cfg.lanes or (t + 1 == cfg.tokens and i + 1 == len(rows)):
                send_outputs(s, rOutputs, t * len(rows) + i + 1 - len(rOutputs), cfg)
                rOutputs = []


@cute.jit
def send_outputs(s: Shared, rOutputs: list[Any], first: Constexpr, cfg: Constexpr) -> None:
    """They are the lanes' parts of outputs `first` and on, counted by token and then by this thread's row."""
    rows, _ = state_tile(cfg)
    o = transposed_sum(rOutputs, cfg.lanes)
    own = cute.arch.thread_idx()[0] % cfg.lanes
    t = (first + own) // len(rows)
    sPlace = s.o + t * DIM + rows[0] + (first + own) % len(rows) * (32 * state_warps(cfg) // cfg.lanes)
    if own < len(rOutputs):
        if const_expr(split(cfg) > 1):
            post(sPlace, s.inbox, t % split(cfg), [o])
        else:
            store(sPlace, o)


@cute.jit
def gated_norm(s: Shared, c: Constants, rZ: list[Any], gOut: Any, cfg: Constexpr) -> None:
    """A warp a token."""
    lane, tokens = cute.arch.lane_idx(), norm_tokens(cfg)
    for i in range_constexpr(len(tokens)):
        if tokens[i] < cfg.tokens:
            rGate = c.norm_weight * sigmoid(rZ[i].to(Float32))
            if const_expr(split(cfg) > 1):
                await_inbox(s.inbox)
            o = load(s.o + tokens[i] * DIM + lane * 4, 4)
            scale = fast_rsqrt(lane_sum(fused_dot([o], [o])) * (1 / DIM) + 1e-5)
            store(gOut + tokens[i] * cfg.heads * DIM + lane * 4, o * rGate * scale)


@cute.jit
def write_zeros(gOut: Any, cfg: Constexpr) -> None:
    warp, lane = warp_and_lane()
    for t in range(warp, cfg.tokens, cfg.warps):
        store(gOut + t * cfg.heads * DIM + lane * 4, [BFloat16(0)] * 4)
