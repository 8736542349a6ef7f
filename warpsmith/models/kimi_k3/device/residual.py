"""The AttnRes that follows an all-reduce, in two stages, so that most of it runs while the sums are on their way.

A cluster takes one row, and a thread 8 of its columns. The kernel calls `mix_saved`, polls for its columns of the
sum, calls `mix_prefix` and `write_results`, and ends with the PDL wait. It may start without that wait, if a launch
before it has triggered only once all older data was there.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.arithmetic import fast_exp, fused_dot, tree_sum
from warpsmith.kernels.helpers import load, pack, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.reduction import Group, ReductionBuffer, cluster_sums, make_reduction_buffer
from warpsmith.kernels.tracing import at_call_site
from warpsmith.models.kimi_k3.device.mixture import (
    Row,
    logit,
    mix,
    mix_square,
    norm_scale,
    source_pairs,
    weigh,
)
from warpsmith.models.kimi_k3.shapes import HIDDEN, SAVED_BLOCKS

VECTOR = 8  # BF16 values in 16 bytes
CLUSTER = 7  # blocks that share a row
THREADS = HIDDEN // VECTOR // CLUSTER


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


class Saved(NamedTuple):
    """What the first stage leaves for the second, and this thread's `row` and first `column`."""

    row: Int32
    column: Int32
    group: Group
    buffer: ReductionBuffer
    sSquares: Pointer
    rQuery: Row
    rWeight: TensorSSA
    rOldPrefix: TensorSSA
    rMix: Row
    square: Float32  # this thread's part of that of rMix
    highest: Float32
    denominator: Float32


def place_of(cfg: Config) -> Place:
    return Place(Int32(cfg.num_blocks), Int32(cfg.has_prefix), Int32(cfg.write_index))


def launch_options(rows: int, stream: CUstream) -> dict[str, object]:
    """For `.launch`: a cluster for each row, under PDL."""
    return overlapped((CLUSTER, rows, 1), THREADS, stream, CLUSTER)


@at_call_site
def mix_saved(g: Operands) -> Saved:
    """Triggers the next launch, and mixes the saved blocks. That leaves a softmax of two sources."""
    part, row, _ = cute.arch.block_idx()
    thread = part * THREADS + cute.arch.thread_idx()[0]
    column, group = thread * VECTOR, Group(CLUSTER, CLUSTER * THREADS // 32, thread // 32)
    smem = cutlass.memory.SmemAllocator()
    buffer = make_reduction_buffer(smem, 2 * SAVED_BLOCKS, group)
    second_buffer = make_reduction_buffer(smem, 4, group)
    sSquares = smem.allocate_array(Float32, group.warps, byte_alignment=16)
    cute.arch.cluster_arrive_relaxed()
    cute.arch.griddepcontrol_launch_dependents()
    rQuery = [load(g.norm_weight + column, VECTOR).to(Float32) * load(g.qk_weight + column, VECTOR).to(Float32)]
    rWeight = load(g.output_weight + column, VECTOR)
    # A block that is not saved yet repeats the last, and gets no weight.
    gBlocks, last = g.blocks + row * SAVED_BLOCKS * HIDDEN + column, g.place.num_blocks - 1
    rBlocks = [[load(gBlocks + cutlass.min(j, last) * HIDDEN, VECTOR).to(Float32)] for j in range(SAVED_BLOCKS)]
    rOldPrefix = _load_if(g.place.has_prefix, g.old_prefix + row * HIDDEN + column)
    cute.arch.cluster_wait()
    softmax = weigh(rBlocks, rQuery, source_pairs(SAVED_BLOCKS, crossed=False), buffer, group, HIDDEN)
    weights = [Float32(cutlass.select_(j <= last, each, 0.0)) for j, each in enumerate(softmax.weights)]
    rMix = mix(rBlocks, weights)
    mixed = rMix, fused_dot(rMix, rMix), softmax.highest, tree_sum(weights)
    return Saved(row, column, group, second_buffer, sSquares, rQuery, rWeight, rOldPrefix, *mixed)


@cute.jit
def _load_if(wanted: Int32, source: Pointer) -> TensorSSA:
    values = pack([BFloat16(0)] * VECTOR)
    if wanted != 0:
        values = load(source, VECTOR)
    return values


@at_call_site
def mix_prefix(saved: Saved, rDelta: TensorSSA) -> tuple[TensorSSA, TensorSSA]:
    """Adds the BF16 `rDelta` to the prefix, and mixes that in. It gives the norm and the new prefix, in BF16."""
    rPrefix = (rDelta.to(Float32) + saved.rOldPrefix.to(Float32)).to(BFloat16)
    rNew = [rPrefix.to(Float32)]
    parts = [*(fused_dot(rNew, each) for each in (saved.rQuery, rNew, saved.rMix)), saved.square]
    dot, square, crossed, saved_square = cluster_sums(parts, saved.buffer, saved.group)
    logits = saved.highest, logit(dot, square, HIDDEN)
    weights = [fast_exp(x - cute.arch.fmax(*logits)) for x in logits]
    rMix = mix([saved.rMix, rNew], weights)
    gram = {(0, 0): saved_square, (0, 1): crossed, (1, 1): square}
    denominator = weights[0] * saved.denominator + weights[1]
    scale = norm_scale(mix_square(rMix, weights, gram, saved.sSquares, saved.group), denominator, HIDDEN)
    return (rMix[0] * saved.rWeight.to(Float32) * scale).to(BFloat16), rPrefix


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
