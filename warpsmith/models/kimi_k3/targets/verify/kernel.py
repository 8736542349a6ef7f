"""Verification in one launch, with two hops between ranks. No logit leaves its rank but those of the drafts.

A block takes a part of one row, and keeps its exponents in registers. It multicasts their maxima and sums, and polls
those of its request's rows up to its own, a warp for each row. That gives it P, and so its weights. It then multicasts
their sum and its best bid, as if its row were the one to draw from. A request's keeper block polls those of all the
rows, decides, and re-arms both mailboxes: whoever has sent a bid has read its sums.

The noise and the draft's sums are made before the PDL wait. Weights and keys are logarithms, all to the base 2.
"""

import math
from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, range_constexpr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels import draws
from warpsmith.kernels.argmax import best_of, index_of, make_bid, warp_best
from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.helpers import greatest, lane_sum, load, pack, scalars, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mailbox import SENTINEL, peek, send
from warpsmith.kernels.ptx import asm
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.shapes import BLOCK, SYNTHETIC

VECTOR = 8  # BF16 values in 16 bytes
WARPS = 8  # one for each row of a request
THREADS = 32 * WARPS
SLOT = 4  # words of a message


class Config(Protocol):
    ranks: int
    requests: int
    tokens: int
    shard: int
    most_parts: int


class Shape(NamedTuple):
    ranks: int
    tokens: int
    shard: int
    parts: int  # of a row on one rank

    @property
    def own(self) -> int:
        """The columns of a thread."""
        return self.shard // self.parts // THREADS

    @property
    def senders(self) -> int:
        """The blocks of all ranks that share a row."""
        return self.ranks * self.parts


class Operands(NamedTuple):
    logits: Pointer
    inputs: Pointer
    positions: Pointer
    slots: Pointer
    temperatures: Pointer
    seeds: Pointer
    cache: Pointer
    rates: Pointer
    sampled: Pointer
    counts: Pointer
    rejected: Pointer
    sums: Pointer
    sums_multicast: Pointer
    bids: Pointer
    bids_multicast: Pointer
    rank: Int64
    method: Int64


class Request(NamedTuple):
    """Lane i has draft i, the chance that its test draws, and its synthetic rate."""

    first_row: Int32
    slot: Int64
    seed: Int64
    scale: Float32  # of a logit, in an exponent
    is_greedy: Boolean
    drafts: Int32  # that count
    draft: Int32
    chance: Float32
    rate: Float32


class Softmax(NamedTuple):
    """Of some columns: their largest logit, and the sum of their exponentials against it."""

    top: Float32
    total: Float32


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[Config], stream: CUstream) -> None:
    g = Operands(*(getattr(buffers, name) for name in Operands._fields))
    shape = Shape(cfg.ranks, cfg.tokens, cfg.shard, parts_of(cfg))
    verify(g, shape).launch(
        **overlapped((shape.parts, cfg.tokens, cfg.requests), THREADS, stream),
        min_blocks_per_mp=3,  # all must be resident
    )


def parts_of(cfg: Config) -> int:
    return max(parts for parts in range(1, cfg.most_parts + 1) if cfg.shard % (parts * THREADS * VECTOR) == 0)


@cute.kernel
def verify(g: Operands, shape: Constexpr[Shape]) -> None:
    (part, place, index), thread = cute.arch.block_idx(), cute.arch.thread_idx()[0]
    smem = cutlass.memory.SmemAllocator()
    sWarps, sRows, sBids = (smem.allocate_array(Float32, WARPS * SLOT, byte_alignment=16) for _ in range(3))
    request = load_request(g, index, shape)
    row, column = request.first_row + place, (part * THREADS + thread) * shape.own
    sender, first_token = Int32(g.rank) * shape.parts + part, Int32(g.rank) * shape.shard + column
    cached_row = request.slot * (shape.tokens - 1) + cutlass.min(place, shape.tokens - 2)
    gCached = g.cache + cached_row * (shape.ranks * shape.shard) + Int32(g.rank) * shape.shard
    rQ, own_q = exponents(load(gCached + column, shape.own).to(Float32), request.scale)
    stream = draws.noise_stream(request.seed, load(g.positions + row, 1)[0])
    rNoise = pack([log2(draws.exponential(stream, first_token + i)) for i in range(shape.own)])
    drafted = cutlass.max(cute.arch.shuffle_sync(request.draft, place), 0) - Int32(g.rank) * shape.shard
    cute.arch.griddepcontrol_wait()

    rLogits = load(g.logits + row * shape.shard + column, shape.own).to(Float32)
    gSums = g.sums_multicast + row * (shape.senders + 1) * SLOT
    if (part == 0) & (thread == THREADS - 1) & (drafted >= 0) & (drafted < shape.shard):
        pair = [Float32(load(each + drafted, 1)[0]) for each in (g.logits + row * shape.shard, gCached)]
        send(gSums + shape.senders * SLOT, pack(pair + pair), multicast=True)
    rP, own_p = exponents(rLogits, request.scale)
    send_sums(gSums + sender * SLOT, own_p, own_q, sWarps, request.scale)
    receive_sums(g, request, place, sRows, shape)

    log_joint = only_if(g.method == BLOCK, running_ratio(sRows, shape))
    log_p, log_q, _, _ = scalars(load(sRows + place * SLOT, SLOT))
    is_last = place >= request.drafts
    log_p -= Float32(cutlass.select_(is_last, Float32(0), cute.arch.shuffle_sync(log_joint, place)))
    rWeights = rP + (own_p.top * request.scale - log_p)
    if ~is_last:
        rWeights = log_excess(rWeights, rQ + (own_q.top * request.scale - log_q))
    rKeys = rWeights - rNoise
    if request.is_greedy:
        rKeys = rLogits
    bid = best_of([make_bid(key, first_token + i) for i, key in enumerate(scalars(rKeys))])
    mass = tree_sum([exp2(each) for each in scalars(rWeights)])
    send_bid(g.bids_multicast + (row * shape.senders + sender) * SLOT, mass, bid, sBids)
    if (part == 0) & (place == shape.tokens - 1):
        receive_bids(g, request, sWarps, shape)
        decide(g, request, exp2(log_joint), sRows, sWarps, shape)
        rearm(g.sums + request.first_row * (shape.senders + 1) * SLOT, shape.tokens * (shape.senders + 1))
        rearm(g.bids + request.first_row * shape.senders * SLOT, shape.tokens * shape.senders)


def exp2(x: Float32) -> Float32:
    return cute.math.exp2(x, approx=True, ftz=True)


def log2(x: Float32) -> Float32:
    return cute.math.log2(x, approx=True, ftz=True)


def log_excess(rA: TensorSSA, rB: TensorSSA) -> TensorSSA:
    """log max(a - b, 0), from log a and log b. At a low temperature a whole row of a - b can underflow."""
    return rA + pack([log2(cute.arch.fmax(1 - exp2(each), Float32(0))) for each in scalars(rB - rA)])


def load_request(g: Operands, index: Int32, shape: Shape) -> Request:
    lane, first_row = cute.arch.lane_idx(), index * shape.tokens
    step, slot = cutlass.min(lane, shape.tokens - 2), load(g.slots + index, 1)[0]
    draft = Int32(cutlass.select_(lane == step, load(g.inputs + first_row + step + 1, 1)[0], Int32(-1)))
    temperature, seed = load(g.temperatures + slot, 1)[0], load(g.seeds + slot, 1)[0]
    scale = math.log2(math.e) / Float32(cutlass.select_(temperature == 0.0, Float32(1), temperature))
    own_seed = draws.step_seed(seed, step * Int32(g.method == BLOCK))
    chance, rate = draws.uniform(own_seed, load(g.positions + first_row + step, 1)[0]), load(g.rates + step, 1)[0]
    return Request(first_row, slot, seed, scale, temperature == 0.0, first_lane(draft < 0), draft, chance, rate)


def first_lane(holds: Boolean) -> Int32:
    lanes = cute.arch.vote_ballot_sync(holds)
    return Int32(cute.arch.popc(lanes - 1 & ~lanes))


def exponents(rLogits: TensorSSA, scale: Float32) -> tuple[TensorSSA, Softmax]:
    """Against the largest logit of the warp."""
    top = cute.arch.warp_reduction_max(greatest(rLogits))
    rExponents = (rLogits - top) * scale
    return rExponents, Softmax(top, lane_sum(tree_sum([exp2(each) for each in scalars(rExponents)])))


def merged(parts: list[Softmax], scale: Float32, lanes: int = 32) -> Softmax:
    """Over those of all the lanes in a group."""
    top = cute.arch.warp_reduction_max(greatest(pack([each.top for each in parts])), threads_in_group=lanes)
    return Softmax(top, lane_sum(tree_sum([each.total * exp2((each.top - top) * scale) for each in parts]), lanes))


@cute.jit
def send_sums(gSlot: Pointer, p: Softmax, q: Softmax, sWarps: Pointer, scale: Float32) -> None:
    warp, lane = warp_index(), cute.arch.lane_idx()
    if lane == 0:
        store(sWarps + warp * SLOT, [*p, *q])
    cute.arch.sync_threads()
    if warp == 0:
        found = scalars(load(sWarps + lane % WARPS * SLOT, SLOT))
        both = [value for i in (0, 2) for value in merged([Softmax(*found[i : i + 2])], scale, WARPS)]
        if lane == 0:
            send(gSlot, pack(both), multicast=True)


def poll_row(gRow: Pointer, shape: Shape, *others: Pointer) -> list[tuple[list[Float32], Boolean]]:
    """A lane's share of the senders' messages, and then the others. Each is marked if it is no repeat of the last."""
    senders = [first + cute.arch.lane_idx() for first in range(0, shape.senders, 32)]
    found = peek([*(gRow + cutlass.min(each, shape.senders - 1) * SLOT for each in senders), *others])
    counted = [each < shape.senders for each in senders] + [Boolean(True)] * len(others)
    return list(zip(map(scalars, found), counted, strict=True))


def only_if(holds: Boolean, value: Float32) -> Float32:
    return Float32(cutlass.select_(holds, value, Float32(0)))


@cute.jit
def receive_sums(g: Operands, request: Request, place: Int32, sRows: Pointer, shape: Constexpr[Shape]) -> None:
    """For each row up to the block's: the log of its two softmax denominators, and that of p / q of its draft."""
    warp, scale = warp_index(), request.scale
    if warp <= place:
        gRow = g.sums + (request.first_row + warp) * (shape.senders + 1) * SLOT
        found = poll_row(gRow, shape, gRow + shape.senders * SLOT)
        logs, drafted = [], []
        for i in range_constexpr(2):
            whole = merged([Softmax(each[2 * i], only_if(new, each[2 * i + 1])) for each, new in found[:-1]], scale)
            log_total = log2(whole.total)
            logs.append(whole.top * scale + log_total)
            drafted.append((found[-1][0][i] - whole.top) * scale - log_total)
        if cute.arch.lane_idx() == 0:
            store(sRows + warp * SLOT, [*logs, drafted[0] - drafted[1], Float32(0)])
    elif cute.arch.lane_idx() == 0:
        store(sRows + warp * SLOT, [Float32(0)] * SLOT)
    cute.arch.sync_threads()


def running_ratio(sRows: Pointer, shape: Shape) -> Float32:
    """Lane i gets log P_i, as far as the block has the rows for it."""
    log_joint = Float32(0)
    for place in range(shape.tokens - 1):
        after = cutlass.min(log_joint + load(sRows + place * SLOT + 2, 1)[0], Float32(0))
        log_joint = Float32(cutlass.select_(place < cute.arch.lane_idx(), after, log_joint))
    return log_joint


def message(mass: Float32, bid: Int64) -> TensorSSA:
    return pack([mass, mass, *scalars(pack([bid]).bitcast(Float32))])


def bid_in(words: list[Float32]) -> Int64:
    return scalars(pack(words[2:]).bitcast(Int64))[0]


@cute.jit
def send_bid(gSlot: Pointer, mass: Float32, bid: Int64, sBids: Pointer) -> None:
    warp, lane, own = warp_index(), cute.arch.lane_idx(), message(lane_sum(mass), warp_best(bid))
    if lane == 0:
        store(sBids + warp * SLOT, own)
    cute.arch.sync_threads()
    if warp == 0:
        found = scalars(load(sBids + lane % WARPS * SLOT, SLOT))
        whole = message(lane_sum(found[0], WARPS), warp_best(bid_in(found)))
        if lane == 0:
            send(gSlot, whole, multicast=True)


@cute.jit
def receive_bids(g: Operands, request: Request, sFound: Pointer, shape: Constexpr[Shape]) -> None:
    """For each row: the sum of its weights, and its best bid."""
    warp = warp_index()
    if warp < shape.tokens:
        found = poll_row(g.bids + (request.first_row + warp) * shape.senders * SLOT, shape)
        mass = lane_sum(tree_sum([only_if(new, each[0]) for each, new in found]))
        whole = message(mass, warp_best(best_of([bid_in(each) for each, _ in found])))
        if cute.arch.lane_idx() == 0:
            store(sFound + warp * SLOT, whole)
    cute.arch.sync_threads()


def accepted_as_block(request: Request, joint: Float32, mass: Float32) -> Int32:
    """Lane i has P_i, and the sum of w_i."""
    lane = cute.arch.lane_idx()
    chance = cute.arch.shuffle_sync(request.chance, cutlass.max(lane - 1, 0))
    passes = Boolean(cutlass.select_(lane == request.drafts, chance <= joint, chance * (mass + (1 - joint)) <= mass))
    return Int32(cute.arch.warp_redux_sync(lane * Int32(passes & (lane <= request.drafts)), "max"))


@cute.jit
def decide(
    g: Operands, request: Request, joint: Float32, sRows: Pointer, sFound: Pointer, shape: Constexpr[Shape]
) -> None:
    """Lane i takes place i."""
    lane, index = cute.arch.lane_idx(), cute.arch.block_idx()[2]
    if warp_index() == 0:
        slot, is_synthetic = cutlass.min(lane, shape.tokens - 1) * SLOT, g.method == SYNTHETIC
        found = scalars(load(sFound + slot, SLOT))
        token = index_of(bid_in(found))
        threshold = Float32(cutlass.select_(is_synthetic, request.rate, exp2(load(sRows + slot + 2, 1)[0])))
        passes = Boolean(
            cutlass.select_(request.is_greedy & ~is_synthetic, token == request.draft, request.chance < threshold)
        )
        leading, in_block = first_lane(~passes | (request.draft < 0)), accepted_as_block(request, joint, found[0])
        accepted = Int32(cutlass.select_((g.method == BLOCK) & ~request.is_greedy, in_block, leading))
        if lane < shape.tokens:
            store(g.sampled + request.first_row + lane, Int64(cutlass.select_(lane < accepted, request.draft, token)))
        if lane == 0:
            store(g.counts + index, accepted + 1)
            store(g.rejected + index, shape.tokens - 1 - accepted)


@cute.jit
def rearm(gFirst: Pointer, slots: Constexpr[int]) -> None:
    for slot in cutlass.range(cute.arch.thread_idx()[0], slots, THREADS, unroll=1):
        asm("st.relaxed.sys.global.v4.b32 [$0], {$1, $1, $1, $1};", [], gFirst + slot * SLOT, SENTINEL)
