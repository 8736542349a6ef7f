"""AttnRes: a cluster of blocks takes one row, and every source stays in registers from its load to the mix.

Two sums cross the cluster: each source's dot product and square, then the mixture's square. Each warp
stores its partial sums into every block's shared memory, and a cluster barrier follows. Nobody reads
a peer's memory, so a block may exit as soon as it has passed the last barrier.
"""

from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int64, const_expr, range_constexpr

from warpsmith.kernels.helpers import dot, lane_sum, load, store, store_to_peer, transposed_sum

EPS = 1e-5
VECTOR = 8  # bf16 values in 16 bytes


class Args(NamedTuple):
    prefix: cute.Pointer
    delta: cute.Pointer
    blocks: cute.Pointer
    norm_weight: cute.Pointer
    qk_weight: cute.Pointer
    output_weight: cute.Pointer
    out: cute.Pointer
    prefix_stride: Int64
    delta_stride: Int64
    blocks_stride: Int64
    block_stride: Int64


def warps_per_row(cfg: Any) -> int:
    return cfg.hidden // (32 * VECTOR * cfg.vectors)


@cute.jit
def launch(
    prefix: cute.Pointer, delta: cute.Pointer, blocks: cute.Pointer, norm_weight: cute.Pointer,
    qk_weight: cute.Pointer, output_weight: cute.Pointer, out: cute.Pointer, prefix_stride: Int64,
    delta_stride: Int64, blocks_stride: Int64, block_stride: Int64, cfg: Constexpr, stream: CUstream,
) -> None:  # fmt: skip
    args = Args(
        prefix, delta, blocks, norm_weight, qk_weight, output_weight, out,
        prefix_stride, delta_stride, blocks_stride, block_stride,
    )  # fmt: skip
    attn_res(args, cfg).launch(
        grid=(cfg.cluster, cfg.rows, 1),
        block=(32 * warps_per_row(cfg) // cfg.cluster, 1, 1),
        cluster=(cfg.cluster, 1, 1) if cfg.cluster > 1 else None,
        stream=stream,
        use_pdl=True,
    )


@cute.kernel
def attn_res(g: Args, cfg: Constexpr) -> None:
    part, row, _ = cute.arch.block_idx()
    warp = part * (warps_per_row(cfg) // cfg.cluster) + cute.arch.thread_idx()[0] // 32
    columns = [((warp * cfg.vectors + i) * 32 + cute.arch.lane_idx()) * VECTOR for i in range(cfg.vectors)]
    smem = cutlass.memory.SmemAllocator()
    sScores = smem.allocate_array(Float32, 32 * warps_per_row(cfg), byte_alignment=16)
    sSquares = smem.allocate_array(Float32, warps_per_row(cfg), byte_alignment=16)

    if const_expr(cfg.cluster > 1):
        cute.arch.cluster_arrive_relaxed()  # a block's shared memory exists only once it has started
    rDirection = [
        load(g.norm_weight + c, VECTOR).to(Float32) * load(g.qk_weight + c, VECTOR).to(Float32) for c in columns
    ]
    rWeight = [load(g.output_weight + c, VECTOR) for c in columns]
    if const_expr(cfg.cluster > 1):
        cute.arch.cluster_wait()
    cute.arch.griddepcontrol_wait()
    if const_expr(cfg.early_trigger):
        cute.arch.griddepcontrol_launch_dependents()

    rSources = load_sources(g, row, columns, cfg)
    rMix = [x.to(Float32) for x in rSources[-1]]
    if const_expr(cfg.num_blocks > 0):
        shares = softmax_shares(rSources, rDirection, sScores, warp, cfg)
        rMix = [sum(share * source[i].to(Float32) for share, source in zip(shares, rSources, strict=True))
                for i in range(cfg.vectors)]  # fmt: skip
    if const_expr(not cfg.early_trigger):
        cute.arch.griddepcontrol_launch_dependents()
    if const_expr(cfg.output_norm):
        scale = inverse_rms(rMix, sSquares, warp, cfg)
        rMix = [x * scale * weight.to(Float32) for x, weight in zip(rMix, rWeight, strict=True)]

    # Stored last: a cluster barrier's release would wait for any store that is under way.
    for i in range_constexpr(cfg.vectors):
        store(g.out + row * cfg.hidden + columns[i], rMix[i])
        if const_expr(cfg.has_delta):
            store(g.prefix + row * g.prefix_stride + columns[i], rSources[-1][i])
        if const_expr(cfg.write_index >= 0):
            store(g.blocks + row * g.blocks_stride + cfg.write_index * g.block_stride + columns[i], rSources[-1][i])


def load_sources(g: Args, row: Any, columns: list[Any], cfg: Any) -> list[list[cute.TensorSSA]]:
    """This thread's vectors of each saved block, then of the new prefix, all in one round trip to memory."""
    gBlocks = g.blocks + row * g.blocks_stride
    rPrefix = [load(g.prefix + row * g.prefix_stride + c, VECTOR) for c in columns]
    if cfg.has_delta:
        rDelta = [load(g.delta + row * g.delta_stride + c, VECTOR) for c in columns]
        rPrefix = [(x.to(Float32) + d.to(Float32)).to(BFloat16) for x, d in zip(rPrefix, rDelta, strict=True)]
    return [
        *([load(gBlocks + j * g.block_stride + c, VECTOR) for c in columns] for j in range(cfg.num_blocks)),
        rPrefix,
    ]


def softmax_shares(rSources: list[Any], rDirection: list[Any], sScores: Any, warp: Any, cfg: Any) -> list[Float32]:
    """Lane j ends up with source j's dot product, and lane 16 + j with its square."""
    lane, unused = cute.arch.lane_idx(), [Float32(0)] * (16 - len(rSources))
    dots = [sum(dot(x, d) for x, d in zip(source, rDirection, strict=True)) for source in rSources]
    squares = [sum(dot(x, x) for x in source) for source in rSources]
    share_with_row(sScores + warp * 32 + lane, transposed_sum(dots + unused + squares + unused), cfg)
    row_barrier(cfg)
    total = sum(load(sScores + other * 32 + lane, 1)[0] for other in range(warps_per_row(cfg)))
    square = cute.arch.shuffle_sync_down(total, 16)
    logit = total * cute.math.rsqrt(square * (1 / cfg.hidden) + EPS, fastmath=True)
    logits = [cute.arch.shuffle_sync(logit, j) for j in range(len(rSources))]
    highest = logits[0]
    for other in logits[1:]:
        highest = cute.arch.fmax(highest, other)
    weights = [cute.math.exp(x - highest, fastmath=True) for x in logits]
    scale = cute.arch.rcp_approx(sum(weights))
    return [weight * scale for weight in weights]


@cute.jit
def inverse_rms(rMix: list[Any], sSquares: Any, warp: Any, cfg: Constexpr) -> Float32:
    square = lane_sum(sum(dot(x, x) for x in rMix))
    if cute.arch.lane_idx() == 0:
        share_with_row(sSquares + warp, square, cfg)
    row_barrier(cfg)
    total = load(sSquares, warps_per_row(cfg)).reduce(cute.ReductionOp.ADD, 0.0, 0)
    return cute.math.rsqrt(total * (1 / cfg.hidden) + EPS, fastmath=True)


def share_with_row(pointer: cute.Pointer, value: Float32, cfg: Any) -> None:
    if cfg.cluster == 1:
        store(pointer, value)
    else:
        for peer in range(cfg.cluster):
            store_to_peer(pointer, peer, value)


def row_barrier(cfg: Any) -> None:
    if cfg.cluster == 1:
        cute.arch.sync_threads()
    else:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
