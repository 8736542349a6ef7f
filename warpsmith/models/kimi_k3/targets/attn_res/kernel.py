"""AttnRes: a cluster of blocks takes one row, and every source stays in registers from its load to the mix.

The saved blocks are settled, so they are mixed before the PDL wait. After it come one load and one exchange.
"""

from typing import Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int64, const_expr
from cutlass.cute import Pointer, Tensor

from warpsmith.kernels.arithmetic import fused_dot
from warpsmith.kernels.helpers import at_call_site
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.reduction import Group, cluster_sums, make_reduction_buffer
from warpsmith.kernels.tensors import view
from warpsmith.models.kimi_k3.device.mixture import Row, add_source, mix_sources, norm_scale
from warpsmith.models.kimi_k3.shapes import SAVED_BLOCKS

VECTOR = 8  # BF16 values in 16 bytes, the widest access


class Config(Protocol):
    hidden: int
    rows: int
    num_blocks: int
    write_index: int
    has_delta: int
    output_norm: int
    cluster: int
    vectors: int
    early_trigger: bool


def warps_per_row(cfg: Config) -> int:
    return cfg.hidden // (32 * VECTOR * cfg.vectors)


@cute.jit
def launch(
    prefix: Pointer,
    delta: Pointer,
    blocks: Pointer,
    norm_weight: Pointer,
    qk_weight: Pointer,
    output_weight: Pointer,
    out: Pointer,
    prefix_stride: Int64,
    delta_stride: Int64,
    blocks_stride: Int64,
    block_stride: Int64,
    cfg: Constexpr[Config],
    stream: CUstream,
) -> None:
    rows, saved = (cfg.rows, cfg.hidden), (cfg.rows, SAVED_BLOCKS, cfg.hidden)
    # The DSL uses 16-byte accesses only where it knows that the strides keep them aligned.
    attn_res(
        view(prefix, rows, cute.assume(prefix_stride, VECTOR)),
        view(delta, rows, cute.assume(delta_stride, VECTOR)),
        view(blocks, saved, cute.assume(blocks_stride, VECTOR), cute.assume(block_stride, VECTOR)),
        view(norm_weight, (cfg.hidden,)),
        view(qk_weight, (cfg.hidden,)),
        view(output_weight, (cfg.hidden,)),
        view(out, rows),
        cfg,
    ).launch(**overlapped((cfg.cluster, cfg.rows, 1), 32 * warps_per_row(cfg) // cfg.cluster, stream, cfg.cluster))


@cute.kernel
def attn_res(
    mPrefix: Tensor,
    mDelta: Tensor,
    mBlocks: Tensor,
    mNormWeight: Tensor,
    mQkWeight: Tensor,
    mOutputWeight: Tensor,
    mOut: Tensor,
    cfg: Constexpr[Config],
) -> None:
    part, row, _ = cute.arch.block_idx()
    warp = part * (warps_per_row(cfg) // cfg.cluster) + cute.arch.thread_idx()[0] // 32
    gBlocks = mBlocks[row, None, None]
    group, smem = Group(cfg.cluster, warps_per_row(cfg), warp), cutlass.memory.SmemAllocator()
    if const_expr(cfg.num_blocks):
        saved_buffer = make_reduction_buffer(smem, 2 * cfg.num_blocks, group)
    buffer = make_reduction_buffer(smem, 4 if cfg.num_blocks else 1, group)
    sSquares = smem.allocate_array(Float32, group.warps, byte_alignment=16)

    # None of this depends on the kernel before. It loads during the barrier that publishes the mbarriers.
    if const_expr(cfg.cluster > 1):
        cute.arch.cluster_arrive_relaxed()
    rBlocks = [widened(load_row(gBlocks[j, None], group)) for j in range(cfg.num_blocks)]
    rOldPrefix = load_row(mPrefix[row, None], group) if const_expr(cfg.has_delta) else []
    rNormWeight, rQkWeight = widened(load_row(mNormWeight, group)), widened(load_row(mQkWeight, group))
    rQuery = [a * b for a, b in zip(rNormWeight, rQkWeight, strict=True)]
    rOutputWeight = load_row(mOutputWeight, group)
    if const_expr(cfg.cluster > 1):
        cute.arch.cluster_wait()
    if const_expr(cfg.num_blocks):
        saved = mix_sources(rBlocks, rQuery, saved_buffer, group, cfg.hidden)
    cute.arch.griddepcontrol_wait()
    if const_expr(cfg.early_trigger):
        cute.arch.griddepcontrol_launch_dependents()

    if const_expr(cfg.has_delta):
        rDelta = widened(load_row(mDelta[row, None], group))
        rPrefix = [(x + delta).to(BFloat16) for x, delta in zip(widened(rOldPrefix), rDelta, strict=True)]
        store_row(mPrefix[row, None], rPrefix, group)
    else:
        rPrefix = load_row(mPrefix[row, None], group)
    if const_expr(cfg.write_index >= 0):
        store_row(gBlocks[cfg.write_index, None], rPrefix, group)
    if const_expr(cfg.num_blocks):
        rMix, square, denominator = add_source(saved, widened(rPrefix), rQuery, buffer, sSquares, group, cfg.hidden)
    else:
        rMix, denominator = widened(rPrefix), Float32(1)
        [square] = cluster_sums([fused_dot(rMix, rMix)], buffer, group)
    if const_expr(not cfg.early_trigger):
        cute.arch.griddepcontrol_launch_dependents()

    # The softmax's division is folded into the last scale.
    if const_expr(cfg.output_norm):
        scale = norm_scale(square, denominator, cfg.hidden)
        rMix = [x * weight for x, weight in zip(rMix, widened(rOutputWeight), strict=True)]
    else:
        scale = cute.arch.rcp_approx(denominator)
    store_row(mOut[row, None], [x * scale for x in rMix], group)


def partition(gRow: Tensor, group: Group) -> Tensor:
    """This thread's part of a row, as (VECTOR, vectors). Lanes take adjacent vectors, so a warp's accesses coalesce."""
    vectors = cute.size(gRow) // (VECTOR * 32 * group.warps)
    by_thread = cute.composition(gRow, cute.make_layout((VECTOR, 32, vectors, group.warps)))
    return by_thread[None, cute.arch.thread_idx()[0] % 32, None, group.warp]


@at_call_site
def load_row(gRow: Tensor, group: Group) -> Row:
    tXgRow = partition(gRow, group)
    return [tXgRow[None, i].load() for i in range(tXgRow.shape[1])]


@at_call_site
def store_row(gRow: Tensor, tXrRow: Row, group: Group) -> None:
    tXgRow = partition(gRow, group)
    for i, values in enumerate(tXrRow):
        tXgRow[None, i].store(values.to(BFloat16))


@at_call_site
def widened(tXrRow: Row) -> Row:
    return [values.to(Float32) for values in tXrRow]
