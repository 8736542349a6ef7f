"""All of DSpark's Markov steps in one launch, with one hop between ranks for each.

A warp holds the weights of 16 tokens in registers from before the PDL wait to the end. In a step, the warps multiply
them by each request's embedding, and warp r then finishes request r: it adds the logits and the noise, and multicasts
the block's best bid. Every block polls the bids of all blocks of all ranks, so all know the token after that one hop.

What the token does not wait for is done during the hop: the next step's noise, and the gather of the logits into the
cache, which lags a step behind. Each step has its own slots in both mailboxes. Logits have one reader, who re-arms
them. Bids have many, and a request's keeper block re-arms them once all have sent their next bids.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, range_constexpr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels import draws
from warpsmith.kernels.argmax import best_of, index_of, make_bid, warp_best
from warpsmith.kernels.helpers import load, pack, scalars, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mailbox import peek, receive, send
from warpsmith.kernels.mma import fragment_product, row_fragments
from warpsmith.kernels.ptx import asm
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.shapes import MARKOV_RANK

VECTOR = 8  # BF16 values in 16 bytes
DRAFT_SALT = 1 << 30
POLLED = 5  # loads that a lane has under way, at most
HALF_SM_THREADS = 256  # at 128 registers


class Config(Protocol):
    ranks: int
    requests: int
    drafts: int
    shard: int
    warps: int


class Shape(NamedTuple):
    ranks: int
    requests: int
    drafts: int
    shard: int
    warps: int

    @property
    def columns(self) -> int:
        """The tokens of a block."""
        return 16 * self.warps

    @property
    def pitch(self) -> int:
        return self.columns + 4  # the padding spreads a fragment's requests over the banks

    @property
    def blocks(self) -> int:
        return self.shard // self.columns

    @property
    def vocabulary(self) -> int:
        return self.ranks * self.shard

    @property
    def pollers(self) -> int:
        """The warps that share out the bids for one request."""
        return min(8, self.warps >> (self.requests - 1).bit_length())


class Operands(NamedTuple):
    logits: Pointer
    embeddings: Pointer
    weight: Pointer
    inputs: Pointer
    slots: Pointer
    positions: Pointer
    temperatures: Pointer
    seeds: Pointer
    cache: Pointer
    tokens: Pointer
    bids: Pointer
    bids_multicast: Pointer
    gathered: Pointer
    gathered_multicast: Pointer
    rank: Int64


class Request(NamedTuple):
    """The one that a warp finishes. The warps beyond the last request have that one's values, and send nothing."""

    first_row: Int32
    seed: Int64
    scale: Float32
    is_greedy: cutlass.Boolean


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[Config], stream: CUstream) -> None:
    g = Operands(*(getattr(buffers, name) for name in Operands._fields))
    shape = Shape(cfg.ranks, cfg.requests, cfg.drafts, cfg.shard, cfg.warps)
    markov(g, shape).launch(
        **overlapped((shape.blocks, 1, 1), 32 * cfg.warps, stream),
        min_blocks_per_mp=2 if 32 * cfg.warps <= HALF_SM_THREADS else 1,  # all must be resident, and TP8 has 160
    )


@cute.kernel
def markov(g: Operands, shape: Constexpr[Shape]) -> None:
    block, warp, lane = cute.arch.block_idx()[0], warp_index(), cute.arch.lane_idx()
    smem = cutlass.memory.SmemAllocator()
    sBias = smem.allocate_array(Float32, 8 * shape.pitch, byte_alignment=16)
    sBest = smem.allocate_array(Int64, shape.warps, byte_alignment=16)
    gWeight = g.weight + (block * shape.columns + 16 * warp + lane // 4) * MARKOV_RANK
    rUpper, rLower = (row_fragments(gWeight + half * 8 * MARKOV_RANK, MARKOV_RANK) for half in range(2))
    request = load_request(g, cutlass.min(warp, shape.requests - 1), shape)
    own = shape.columns // 32
    column = block * shape.columns + lane * own
    first_token = Int32(g.rank) * shape.shard + column
    factor = cutlass.min(lane // 4, shape.requests - 1)  # the request whose embedding this lane multiplies
    token = load(g.inputs + factor * shape.drafts, 1)[0]
    rNoise = noise(g, request, Int32(0), first_token, shape)
    cute.arch.griddepcontrol_wait()
    for step in cutlass.range(shape.drafts, unroll=1):
        rLogits = load(g.logits + (request.first_row + step) * shape.shard + column, own)
        rBias = fragment_product(rUpper, rLower, row_fragments(g.embeddings + token * MARKOV_RANK, MARKOV_RANK))
        for i in range_constexpr(4):
            store(sBias + (lane % 4 * 2 + i % 2) * shape.pitch + 16 * warp + i // 2 * 8 + lane // 4, rBias[i])
        cute.arch.sync_threads()
        if warp < shape.requests:
            rOwnBias = load(sBias + warp * shape.pitch + lane * own, own).to(BFloat16).to(Float32)
            offer(g, request, step, (rLogits.to(Float32) + rOwnBias).to(BFloat16), rNoise, first_token, shape)
        if step + 1 < shape.drafts:
            rNoise = noise(g, request, step + 1, first_token, shape)
        if step > 0:
            gather(g, step - 1, shape)
        poll(g, step, sBest, shape)
        cute.arch.sync_threads()
        token = index_of(best_of(scalars(load(sBest + factor * shape.pollers, shape.pollers))))
        if (warp == 0) & (lane == 4 * factor) & (block == factor % shape.blocks):
            store(g.tokens + factor * shape.drafts + step, Int64(token))
        if step > 0:
            rearm(g, step - 1, shape)
    rearm(g, Int32(shape.drafts - 1), shape)
    gather(g, Int32(shape.drafts - 1), shape)


def load_request(g: Operands, index: Int32, shape: Shape) -> Request:
    slot = cutlass.max(load(g.slots + index * shape.drafts, 1)[0], Int64(0))
    temperature = load(g.temperatures + slot, 1)[0]
    scale = 1.0 / Float32(cutlass.select_(temperature == 0.0, Float32(1), temperature))
    return Request(index * shape.drafts, load(g.seeds + slot, 1)[0], scale, temperature == 0.0)


@cute.jit
def noise(g: Operands, request: Request, step: Int32, first_token: Int32, shape: Constexpr[Shape]) -> TensorSSA:
    own = shape.columns // 32
    rNoise = pack([Float32(0)] * own)
    if (warp_index() < shape.requests) & ~request.is_greedy:
        position = load(g.positions + request.first_row + step, 1)[0] + (DRAFT_SALT - 1)
        stream = draws.noise_stream(draws.step_seed(request.seed, step), position)
        rNoise = pack([draws.gumbel(stream, first_token + i) for i in range(own)])
    return rNoise


@cute.jit
def offer(
    g: Operands,
    request: Request,
    step: Int32,
    rLogits: TensorSSA,
    rNoise: TensorSSA,
    first_token: Int32,
    shape: Constexpr[Shape],
) -> None:
    """Sends the block's best bid, and behind it the logits."""
    row, keys = request.first_row + step, scalars(rLogits.to(Float32) * request.scale + rNoise)
    bid = warp_best(best_of([make_bid(key, first_token + i) for i, key in enumerate(keys)]))
    if cute.arch.lane_idx() == 0:
        place = row * shape.ranks * shape.blocks + first_token // shape.columns
        send(g.bids_multicast + place, pack([bid]), multicast=True)
    send(g.gathered_multicast + row * shape.vocabulary + first_token, rLogits, multicast=True)


@cute.jit
def poll(g: Operands, step: Int32, sBest: Pointer, shape: Constexpr[Shape]) -> None:
    """Leaves each warp's best bid in `sBest`. Only a request's keeper needs its last token."""
    warp, pairs, threads = warp_index(), shape.ranks * shape.blocks // 2, 32 * shape.pollers
    index, thread = warp // shape.pollers, cute.arch.thread_idx()[0] % threads
    loads = min(POLLED, -(-pairs // threads))
    is_needed = (step + 1 < shape.drafts) | (cute.arch.block_idx()[0] == index % shape.blocks)
    if (index < shape.requests) & is_needed:
        gBids, best = g.bids + (index * shape.drafts + step) * 2 * pairs, Int64(-(1 << 63))
        for first in cutlass.range(0, pairs, loads * threads, unroll=1):
            places = [cutlass.min(first + i * threads + thread, pairs - 1) for i in range(loads)]
            found = peek([gBids + 2 * place for place in places])
            best = best_of([best, *(bid for pair in found for bid in scalars(pair))])
        best = warp_best(best)
        if cute.arch.lane_idx() == 0:
            store(sBest + warp, best)


@cute.jit
def rearm(g: Operands, step: Int32, shape: Constexpr[Shape]) -> None:
    """The bids of that step, for the requests that this block keeps."""
    pairs = shape.ranks * shape.blocks // 2
    for index in cutlass.range(cute.arch.block_idx()[0], shape.requests, shape.blocks, unroll=1):
        for pair in cutlass.range(cute.arch.thread_idx()[0], pairs, 32 * shape.warps, unroll=1):
            gPair = g.bids + 2 * ((index * shape.drafts + step) * pairs + pair)
            asm("st.relaxed.sys.global.v4.b32 [$0], {$1, $1, $1, $1};", [], gPair, -0x80000000)


@cute.jit
def gather(g: Operands, step: Int32, shape: Constexpr[Shape]) -> None:
    """From the mailbox to the cache: the logits that this block's counterparts on all the ranks sent in that step."""
    thread, vectors = cute.arch.thread_idx()[0], shape.columns // VECTOR
    column = thread // vectors * shape.shard + cute.arch.block_idx()[0] * shape.columns + thread % vectors * VECTOR
    if thread < shape.ranks * vectors:
        for first in range_constexpr(0, shape.requests, POLLED - 1):
            count, row = min(POLLED - 1, shape.requests - first), first * shape.drafts + step
            slots = [load(g.slots + row + i * shape.drafts, 1)[0] for i in range(count)]
            found = receive(g.gathered + row * shape.vocabulary + column, count, shape.drafts * shape.vocabulary)
            for i in range_constexpr(count):
                if slots[i] >= 0:
                    store(g.cache + (slots[i] * shape.drafts + step) * shape.vocabulary + column, found[i])
