"""The AttnRes that follows an all-reduce, in two stages, so that most of it runs while the sums are on their way.

A cluster takes one row, and a thread 8 of its columns. The kernel calls `mix_saved`, polls for its columns of the
sum, calls `mix_prefix`, and ends with the PDL wait. It may start without that wait: the launch before triggers after
its own, so all older data is there.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.arithmetic import fast_exp, fused_dot, tree_sum
from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.reduction import Group, ReductionBuffer, cluster_sums, make_reduction_buffer
from warpsmith.kernels.tracing import at_call_site
from warpsmith.models.kimi_k3.device.mixture import (
    Row,
    Softmax,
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


class Operands(NamedTuple):
    prefix: Pointer
    blocks: Pointer
    norm_weight: Pointer
    qk_weight: Pointer
    output_weight: Pointer
    out: Pointer


class Saved(NamedTuple):
    """What the first stage leaves for the second, and this thread's `row` and first `column`."""

    row: Int32
    column: Int32
    group: Group
    buffer: ReductionBuffer
    sSquares: Pointer
    rQuery: Row
    rWeight: TensorSSA
    rOldPrefix: TensorSSA | float
    rMix: Row
    softmax: Softmax


def launch_options(rows: int, stream: CUstream) -> dict[str, object]:
    """For `.launch`: a cluster for each row, under PDL."""
    shape = {"grid": (CLUSTER, rows, 1), "block": (THREADS, 1, 1), "cluster": (CLUSTER, 1, 1)}
    return {**shape, "stream": stream, "use_pdl": True}


def _own_columns(g: Operands, row: Int32, column: Int32) -> tuple[Pointer, Pointer]:
    """In the first saved block, and in the prefix."""
    return g.blocks + row * SAVED_BLOCKS * HIDDEN + column, g.prefix + row * HIDDEN + column


@at_call_site
def mix_saved(g: Operands, cfg: Config) -> Saved:
    """Triggers the next launch, and mixes the saved blocks. That leaves a softmax of two sources."""
    part, row, _ = cute.arch.block_idx()
    thread = part * THREADS + cute.arch.thread_idx()[0]
    column, group = thread * VECTOR, Group(CLUSTER, CLUSTER * THREADS // 32, thread // 32)
    smem = cutlass.memory.SmemAllocator()
    buffer = make_reduction_buffer(smem, 2 * cfg.num_blocks, group)
    second_buffer = make_reduction_buffer(smem, 4, group)
    sSquares = smem.allocate_array(Float32, group.warps, byte_alignment=16)
    cute.arch.cluster_arrive_relaxed()
    cute.arch.griddepcontrol_launch_dependents()
    gBlocks, gPrefix = _own_columns(g, row, column)
    rQuery = [load(g.norm_weight + column, VECTOR).to(Float32) * load(g.qk_weight + column, VECTOR).to(Float32)]
    rWeight = load(g.output_weight + column, VECTOR)
    rBlocks = [[load(gBlocks + j * HIDDEN, VECTOR).to(Float32)] for j in range(cfg.num_blocks)]
    rOldPrefix = load(gPrefix, VECTOR).to(Float32) if cfg.has_prefix else 0.0
    cute.arch.cluster_wait()
    softmax = weigh(rBlocks, rQuery, source_pairs(cfg.num_blocks, crossed=False), buffer, group, HIDDEN)
    rMix = mix(rBlocks, softmax.weights)
    return Saved(row, column, group, second_buffer, sSquares, rQuery, rWeight, rOldPrefix, rMix, softmax)


@at_call_site
def mix_prefix(g: Operands, saved: Saved, rDelta: TensorSSA, cfg: Config) -> None:
    """Adds the BF16 `rDelta` to the prefix, mixes that in, and writes the norm, the prefix and any new block."""
    rPrefix = (rDelta.to(Float32) + saved.rOldPrefix).to(BFloat16)
    rNew = [rPrefix.to(Float32)]
    factors = [(rNew, saved.rQuery), (rNew, rNew), (rNew, saved.rMix), (saved.rMix, saved.rMix)]
    dot, square, crossed, saved_square = cluster_sums([fused_dot(*each) for each in factors], saved.buffer, saved.group)
    logits = saved.softmax.highest, logit(dot, square, HIDDEN)
    weights = [fast_exp(x - cute.arch.fmax(*logits)) for x in logits]
    rMix = mix([saved.rMix, rNew], weights)
    gram = {(0, 0): saved_square, (0, 1): crossed, (1, 1): square}
    denominator = weights[0] * tree_sum(saved.softmax.weights) + weights[1]
    scale = norm_scale(mix_square(rMix, weights, gram, saved.sSquares, saved.group), denominator, HIDDEN)
    store(g.out + saved.row * HIDDEN + saved.column, rMix[0] * saved.rWeight.to(Float32) * scale)
    gBlocks, gPrefix = _own_columns(g, saved.row, saved.column)
    store(gPrefix, rPrefix)
    if cfg.write_index >= 0:
        store(gBlocks + cfg.write_index * HIDDEN, rPrefix)
