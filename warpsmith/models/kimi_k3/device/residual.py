"""The AttnRes that follows an all-reduce, in two stages, so that most of it runs while the sums are on their way.

A cluster takes one row, and a thread 8 of its columns. The kernel calls `set_up` and `mix_saved`, polls for its columns
of the sum, calls `mix_prefix` and `write_results`, and ends with the PDL wait. It may start without that wait, if a
launch before it has triggered only once all older data was there.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, Int64, range_constexpr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.arithmetic import fast_exp, fma, fused_dot, tree_sum
from warpsmith.kernels.cluster import init_mbarrier, wait_for_bytes
from warpsmith.kernels.helpers import load, pack, scalars, store, transposed_sum
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.reduction import Group, ReductionBuffer, make_reduction_buffer, scatter_sums
from warpsmith.kernels.tma import prefetch_bytes
from warpsmith.kernels.tracing import at_call_site
from warpsmith.models.kimi_k3.device.mixture import Mixture, Row, add_source, logit, norm_scale
from warpsmith.models.kimi_k3.shapes import HIDDEN, SAVED_BLOCKS

VECTOR = 8  # BF16 values in 16 bytes
CLUSTER = 7  # blocks that share a row, or twice as many
WARPS = HIDDEN // VECTOR // 32  # in all of those


class Config(Protocol):
    rows: int
    num_blocks: int
    has_prefix: int
    write_index: int


class Place(NamedTuple):
    """In the loop over the layers. These are arguments, so that every layer runs the same code."""

    num_blocks: Int32
    has_prefix: Int32
    write_index: Int32


class Operands(NamedTuple):
    old_prefix: Pointer
    prefix: Pointer  # which may be the same
    blocks: Pointer
    norm_weight: Pointer
    qk_weight: Pointer
    output_weight: Pointer
    out: Pointer
    place: Place


class Shared(NamedTuple):
    group: Group
    saved: ReductionBuffer
    last: ReductionBuffer
    squares: Pointer


class Saved(NamedTuple):
    """What the first stage leaves for the second, and this thread's `row` and first `column`."""

    row: Int32
    column: Int32
    shared: Shared
    rQuery: Row
    rWeight: TensorSSA
    rOldPrefix: TensorSSA
    mixture: Mixture


def place_of(cfg: Config) -> Place:
    return Place(Int32(cfg.num_blocks), Int32(cfg.has_prefix), Int32(cfg.write_index))


def launch_options(rows: int, stream: CUstream, cluster: int = CLUSTER) -> dict[str, object]:
    """For `.launch`: a cluster for each row, under PDL."""
    return overlapped((cluster, rows, 1), 32 * WARPS // cluster, stream, cluster)


@at_call_site
@cute.jit
def set_up(g: Operands, cluster: int = CLUSTER) -> Shared:
    """Every thread of the cluster calls it. It triggers the next launch."""
    smem, thread = cutlass.memory.SmemAllocator(), cute.arch.thread_idx()[0]
    group = Group(cluster, WARPS, cute.arch.block_idx()[0] * (WARPS // cluster) + thread // 32)
    parts = smem.allocate_array(Float32, 2 * SAVED_BLOCKS * WARPS, byte_alignment=16)
    saved, last = ReductionBuffer(parts, smem.allocate_array(Int64, 1)), make_reduction_buffer(smem, 4, group)
    if thread == 0:
        init_mbarrier(saved.mbar, (g.place.num_blocks + 1 >> 1) * 4 * WARPS * 4)
    cute.arch.cluster_arrive_relaxed()
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.cluster_wait()
    return Shared(group, saved, last, smem.allocate_array(Float32, WARPS, byte_alignment=16))


@at_call_site
@cute.jit
def mix_saved(g: Operands, s: Shared, row: Int32) -> Saved:
    """Mixes the saved blocks, which leaves a softmax of two sources. It is off the path, so its code is kept small."""
    lane, count = cute.arch.lane_idx(), g.place.num_blocks
    column = (s.group.warp * 32 + lane) * VECTOR
    gBlocks = g.blocks + row * SAVED_BLOCKS * HIDDEN + column
    if lane < count:
        prefetch_bytes(gBlocks + lane * (HIDDEN - VECTOR), 2 * 32 * VECTOR)
    rQuery = [load(g.norm_weight + column, VECTOR).to(Float32) * load(g.qk_weight + column, VECTOR).to(Float32)]
    rWeight = load(g.output_weight + column, VECTOR)
    rOldPrefix = load(g.old_prefix + row * HIDDEN + column, VECTOR)
    for j in cutlass.range(0, count, 2, unroll=1):
        rPair = [[load(gBlocks + cutlass.min(j + i, count - 1) * HIDDEN, VECTOR).to(Float32)] for i in range(2)]
        own = transposed_sum([fused_dot(rBlock, other) for rBlock in rPair for other in (rQuery, rBlock)])
        scatter_sums(own, 4, ReductionBuffer(s.saved.parts + 2 * j * WARPS, s.saved.mbar), s.group)
    # Lane 2j gets the dot product of block j, and its neighbour the square. Lanes beyond repeat the last block's.
    wait_for_bytes(s.saved.mbar)
    total = tree_sum(scalars(load(s.saved.parts + (cutlass.min(lane & 14, 2 * count - 2) + (lane & 1)) * WARPS, WARPS)))
    own = logit(cute.arch.shuffle_sync(total, lane & 14), cute.arch.shuffle_sync(total, lane | 1), HIDDEN)
    highest = cute.arch.warp_reduction_max(own, threads_in_group=16)
    weights = Float32(cutlass.select_(lane < 2 * count, fast_exp(own - highest), 0.0))
    denominator, rMix = Float32(0), pack([Float32(0)] * VECTOR)
    for j in cutlass.range(0, count, 4, unroll=1):
        rFour = [load(gBlocks + cutlass.min(j + i, count - 1) * HIDDEN, VECTOR) for i in range(4)]
        for i in range_constexpr(4):
            weight = cute.arch.shuffle_sync(weights, 2 * (j + i))
            rMix, denominator = fma(rFour[i].to(Float32), weight, rMix), denominator + weight
    words = [Int32(cutlass.select_(g.place.has_prefix != 0, word, 0)) for word in scalars(rOldPrefix.bitcast(Int32))]
    rOldPrefix = pack(words).bitcast(BFloat16)
    mixture = Mixture([rMix], fused_dot([rMix], [rMix]), highest, denominator)
    return Saved(row, column, s, rQuery, rWeight, rOldPrefix, mixture)


@at_call_site
def mix_prefix(saved: Saved, rDelta: TensorSSA) -> tuple[TensorSSA, TensorSSA]:
    """Adds the BF16 `rDelta` to the prefix, and mixes that in. It gives the norm and the new prefix, in BF16."""
    rPrefix = (rDelta.to(Float32) + saved.rOldPrefix.to(Float32)).to(BFloat16)
    rNew, s = [rPrefix.to(Float32)], saved.shared
    [rMix], square, denominator = add_source(saved.mixture, rNew, saved.rQuery, s.last, s.squares, s.group, HIDDEN)
    return (rMix * saved.rWeight.to(Float32) * norm_scale(square, denominator, HIDDEN)).to(BFloat16), rPrefix


@at_call_site
def write_results(g: Operands, saved: Saved, rOut: TensorSSA, rPrefix: TensorSSA) -> None:
    """The norm and the prefix."""
    store(g.out + saved.row * HIDDEN + saved.column, rOut)
    store(g.prefix + saved.row * HIDDEN + saved.column, rPrefix)


@at_call_site
@cute.jit
def save_block(g: Operands, saved: Saved, rPrefix: TensorSSA) -> None:
    """In a layer that starts a new block."""
    if g.place.write_index >= 0:
        store(g.blocks + (saved.row * SAVED_BLOCKS + g.place.write_index) * HIDDEN + saved.column, rPrefix)
