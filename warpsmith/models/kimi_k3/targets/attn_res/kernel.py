"""AttnRes: a cluster of blocks takes one row, and every source stays in registers from its load to the mix.

One exchange crosses the cluster: each source's dot product with the query and with every source. The mixture's square
follows from those, unless the sources cancel or are many: then it takes a second. Each warp posts its partial sums
into every block's shared memory. Nobody reads a peer's memory, so a block may exit as soon as it has them all.
"""

import functools
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int64, const_expr, range_constexpr

from warpsmith.kernels.helpers import (
    await_inbox,
    fast_exp,
    fast_rsqrt,
    fma,
    fused_dot,
    lane_sum,
    load,
    make_inbox,
    post,
    scalars,
    store,
    store_to_peer,
    transposed_sum,
    tree_sum,
)

EPS = 1e-5
VECTOR = 8  # bf16 values in 16 bytes
MOST_CROSSED = 6  # sources whose sums fit in a warp's lanes; more make a second exchange the cheaper way
CANCELLATION = 64  # a square this far below its positive terms has lost too many bits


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


class Board(NamedTuple):
    """Where a row's warps leave their parts of some sums. It serves one exchange."""

    parts: cute.Pointer
    inbox: cute.Pointer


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
    count = cfg.num_blocks + 1
    crossed = cfg.output_norm and count <= MOST_CROSSED
    pairs = products(count, crossed)
    board = make_board(smem, count + len(pairs), cfg)
    second_board = make_board(smem, 1, cfg) if const_expr(cfg.output_norm and not crossed) else None
    sSquares = smem.allocate_array(Float32, warps_per_row(cfg), byte_alignment=16)

    if const_expr(cfg.cluster > 1):
        cute.arch.cluster_arrive_relaxed()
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
    rWide = [[x.to(Float32) for x in source] for source in rSources]
    weights, gram, _ = weigh(rWide, rDirection, pairs, board, warp, cfg)
    for i in range_constexpr(cfg.vectors):
        if const_expr(cfg.has_delta):
            store(g.prefix + row * g.prefix_stride + columns[i], rSources[-1][i])
        if const_expr(cfg.write_index >= 0):
            store(g.blocks + row * g.blocks_stride + cfg.write_index * g.block_stride + columns[i], rSources[-1][i])
    if const_expr(not cfg.early_trigger):
        cute.arch.griddepcontrol_launch_dependents()
    rMix = mix(rWide, weights)
    denominator = tree_sum(weights)
    if const_expr(crossed):
        scale = norm_scale(mix_square(rMix, weights, gram, sSquares, warp, cfg), denominator, cfg)
    elif const_expr(cfg.output_norm):
        scale = norm_scale(row_sums([fused_dot(rMix, rMix)], second_board, warp, cfg)[0], denominator, cfg)
    else:
        scale = cute.arch.rcp_approx(denominator)
    if const_expr(cfg.output_norm):
        rMix = [x * weight.to(Float32) for x, weight in zip(rMix, rWeight, strict=True)]
    for i in range_constexpr(cfg.vectors):
        store(g.out + row * cfg.hidden + columns[i], rMix[i] * scale)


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


def products(count: int, crossed: bool) -> list[tuple[int, int]]:
    """Each source with itself, and if `crossed` with every other."""
    return [(i, j) for i in range(count) for j in range(i, count) if crossed or i == j]


def logit(dot: Float32, square: Float32, cfg: Any) -> Float32:
    return dot * fast_rsqrt(square * (1 / cfg.hidden) + EPS)


def weigh(
    rSources: list[Any], rDirection: list[Any], pairs: list[tuple[int, int]], board: Board, warp: Any, cfg: Any
) -> tuple[list[Float32], dict[tuple[int, int], Float32], Float32]:
    """The softmax's numerators, the dot products of these pairs of sources, and the highest logit."""
    parts = [fused_dot(source, rDirection) for source in rSources]
    totals = row_sums(parts + [fused_dot(rSources[i], rSources[j]) for i, j in pairs], board, warp, cfg)
    gram = dict(zip(pairs, totals[len(rSources) :], strict=True))
    logits = [logit(totals[j], gram[j, j], cfg) for j in range(len(rSources))]
    highest = functools.reduce(cute.arch.fmax, logits)
    return [fast_exp(x - highest) for x in logits], gram, highest


def mix(rSources: list[Any], weights: list[Float32]) -> list[cute.TensorSSA]:
    rMix = [x * weights[0] for x in rSources[0]]
    for source, weight in zip(rSources[1:], weights[1:], strict=True):
        rMix = [fma(x, weight, total) for x, total in zip(source, rMix, strict=True)]
    return rMix


def norm_scale(square: Float32, denominator: Float32, cfg: Any) -> Float32:
    """Takes a mixture with this square, which is still to be divided by `denominator`, to unit RMS."""
    return fast_rsqrt(square * (1 / cfg.hidden) + EPS * denominator * denominator)


def mix_square(
    rMix: list[Any], weights: list[Any], gram: dict[Any, Any], sSquares: Any, warp: Any, cfg: Any
) -> Float32:
    terms = {(i, j): weights[i] * weights[j] * (total if i == j else 2 * total) for (i, j), total in gram.items()}
    positive = tree_sum([term for (i, j), term in terms.items() if i == j])
    square = tree_sum([term for (i, j), term in terms.items() if i != j] + [positive])
    return sound_square(square, positive, rMix, sSquares, warp, cfg)


@cute.jit
def sound_square(square: Any, positive: Any, rMix: list[Any], sSquares: Any, warp: Any, cfg: Constexpr) -> Float32:
    """The row's threads all have the same bits, so they take the same branch."""
    if square * CANCELLATION < positive:
        square = row_square(rMix, sSquares, warp, cfg)
    return square


@cute.jit
def make_board(smem: Any, count: Constexpr, cfg: Constexpr) -> Board:
    """For `count` sums. In a cluster, a cluster barrier must follow."""
    parts = smem.allocate_array(Float32, count * warps_per_row(cfg), byte_alignment=16)
    board = Board(parts, smem.allocate_array(Int64, 1))
    if const_expr(cfg.cluster > 1) and cute.arch.thread_idx()[0] == 0:
        make_inbox(board.inbox, 4 * count * warps_per_row(cfg))
    return board


@cute.jit
def row_sums(parts: list[Float32], board: Board, warp: Any, cfg: Constexpr) -> list[Float32]:
    """The sum of each part over the row's threads, with the same bits in all of them."""
    lane, count, warps = cute.arch.lane_idx(), len(parts), warps_per_row(cfg)
    # A few sums lie each in one run, for wide loads. Many lie by warp, for coalesced posts.
    sum_pitch, warp_pitch = (warps, 1) if const_expr(count <= 4) else (1, count)
    for first in range_constexpr(0, count, 32):
        own = transposed_sum(parts[first : first + 32])
        if first + lane < count:
            sPlace = board.parts + (first + lane) * sum_pitch + warp * warp_pitch
            if const_expr(cfg.cluster > 1):
                for peer in range_constexpr(cfg.cluster):
                    post(sPlace, board.inbox, peer, [own])
            else:
                store(sPlace, own)
    if const_expr(cfg.cluster > 1):
        await_inbox(board.inbox)
    else:
        cute.arch.sync_threads()
    totals = []
    for first in range_constexpr(0, count, 32):
        sOwn = board.parts + cutlass.min(first + lane, count - 1) * sum_pitch
        if const_expr(warp_pitch == 1):
            totals.append(tree_sum(scalars(load(sOwn, warps))))
        else:
            totals.append(tree_sum([load(sOwn + other * warp_pitch, 1)[0] for other in range(warps)]))
    return [cute.arch.shuffle_sync(totals[j // 32], j % 32) for j in range(count)]


@cute.jit
def row_square(rMix: list[Any], sSquares: Any, warp: Any, cfg: Constexpr) -> Float32:
    """Through a barrier, so it needs no board."""
    square = lane_sum(fused_dot(rMix, rMix))
    if const_expr(cfg.cluster > 1):
        if cute.arch.lane_idx() < cfg.cluster:
            store_to_peer(sSquares + warp, cute.arch.lane_idx(), square)
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        if cute.arch.lane_idx() == 0:
            store(sSquares + warp, square)
        cute.arch.sync_threads()
    return tree_sum(scalars(load(sSquares, warps_per_row(cfg))))
