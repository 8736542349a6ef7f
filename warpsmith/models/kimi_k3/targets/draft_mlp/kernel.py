"""A drafter layer behind its attention, in five launches that overlap.

The output and the down projection send their partial sums straight into mailboxes. A small launch polls each sum, adds
the residual and takes the norm. It triggers the next launch at once, so that the weights behind an all-reduce stream in
during its hop. A block of the gate and up projection has both halves of its columns, and so finishes the activation.
"""

from typing import Any, NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels import all_reduce, gemm
from warpsmith.kernels.activations import silu
from warpsmith.kernels.all_reduce import AllReduce
from warpsmith.kernels.arithmetic import fast_rsqrt, fused_dot, tree_sum
from warpsmith.kernels.gemm_tiling import SHARED_KB, SLAB, Tile, choose_tile, launch_options
from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mailbox import Mailbox
from warpsmith.kernels.pipeline import producer_acquire
from warpsmith.kernels.reduction import Group, cluster_sums, make_reduction_buffer
from warpsmith.kernels.tma import TensorMap, copy_tile, row_major_map
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.shapes import EPS, HIDDEN

CLUSTER = 7  # blocks that share a row of a sum
HELD_REGISTERS = 64  # of a thread, for weights
PROJECT_RING_KB = 176


class Config(Protocol):
    ranks: int
    rows: int
    k: int
    width: int
    sms: int
    one_shot_kb: int
    columns: int
    split: int
    k_warps: int
    spare: int


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[Config], stream: CUstream) -> None:
    g: Any = buffers
    attended = Mailbox(g.attended, g.attended_multicast, g.attended_peers, g.rank)
    fed = Mailbox(g.fed, g.fed_multicast, g.fed_peers, g.rank)
    reduce(g.x, g.w_output, cfg.k, attended, g.residual, g.mlp_norm, g.normed, cfg, stream)
    tile = gate_up_tile(cfg)
    gate = row_major_map(g.w_gate_up, cfg.width, HIDDEN, tile.m // 2)
    up = row_major_map(g.w_gate_up + cfg.width * HIDDEN, cfg.width, HIDDEN, tile.m // 2)
    normed = row_major_map(g.normed, cfg.rows, HIDDEN, tile.tokens)
    options = launch_options(tile, -(-2 * cfg.width // tile.m), stream)
    activate(gate, up, normed, g.hidden, tile, cfg.width).launch(**options)
    reduce(g.hidden, g.w_down, cfg.width, fed, g.residual, g.next_norm, g.out, cfg, stream)


def gate_up_tile(cfg: Config) -> Tile:
    """Its ring takes as much of the weight as an SM can hold. Few warps share out K, which keeps the code short."""
    tile = choose_tile([2 * cfg.width], HIDDEN, cfg.rows, cfg.sms - cfg.spare, cfg.split, SHARED_KB)
    m_warps, k_warps = tile.m // 16, cfg.k_warps if tile.tokens <= 16 else 1
    steps, threads = HIDDEN // SLAB // tile.split // k_warps, 32 * (m_warps * k_warps + 2)
    held = HELD_REGISTERS // 16 if tile.tokens <= 16 else 0  # a warp has 16 rows of a step's slab
    tile = tile._replace(m_warps=m_warps, k_warps=k_warps, steps=steps, stages=0, threads=threads, held=held)
    return tile._replace(stages=min(steps, (SHARED_KB * 1024 - tile.shared_bytes) // (2 * tile.stage_size)))


def reduce(
    x: Pointer,
    weight: Pointer,
    k: int,
    sums: Mailbox,
    residual: Pointer,
    norm_weight: Pointer,
    out: Pointer,
    cfg: Config,
    stream: CUstream,
) -> None:
    """Launches a projection, and its all-reduce with the norm."""
    how = AllReduce(cfg.ranks, cfg.rows, HIDDEN, cfg.ranks * cfg.rows * HIDDEN * 2 > cfg.one_shot_kb * 1024)
    tile = choose_tile([HIDDEN], k, cfg.rows, cfg.sms, 1, PROJECT_RING_KB, HELD_REGISTERS)
    maps = row_major_map(weight, HIDDEN, k, tile.m), row_major_map(x, cfg.rows, k, tile.tokens)
    project(*maps, sums, how, tile).launch(**launch_options(tile, -(-HIDDEN // tile.m), stream))
    columns = 8 if how.two_shot else cfg.columns
    options = overlapped((CLUSTER, cfg.rows, 1), HIDDEN // CLUSTER // columns, stream, CLUSTER)
    add_and_norm(sums, residual, norm_weight, out, columns, how).launch(**options)


@cute.kernel
def project(weight: TensorMap, x: TensorMap, sums: Mailbox, how: Constexpr[AllReduce], tile: Constexpr[Tile]) -> None:
    s, index = gemm.set_up(tile), cute.arch.block_idx()[1]
    gemm.load_weights(s, weight, index, tile)
    sums = all_reduce.with_near_peers(sums, how)
    gemm.multiply(s, x, tile)
    for item in range(cute.arch.thread_idx()[0], gemm.items(tile), tile.threads):
        token, column = gemm.locate(item, tile)
        if index * tile.m + column < HIDDEN:
            all_reduce.publish(sums, token, index * tile.m + column, gemm.total(s, token, column, tile), how)


@cute.kernel
def add_and_norm(
    sums: Mailbox, residual: Pointer, weight: Pointer, out: Pointer, columns: Constexpr[int], how: Constexpr[AllReduce]
) -> None:
    """It polls in place of the PDL wait. The projection triggers after its own, so the residual is there."""
    part, row, _ = cute.arch.block_idx()
    thread = part * (HIDDEN // CLUSTER // columns) + cute.arch.thread_idx()[0]
    column, group = thread * columns, Group(CLUSTER, HIDDEN // columns // 32, thread // 32)
    buffer = make_reduction_buffer(cutlass.memory.SmemAllocator(), 1, group)
    cute.arch.cluster_arrive_relaxed()
    cute.arch.griddepcontrol_launch_dependents()
    rWeight, rOld = load(weight + column, columns), load(residual + row * HIDDEN + column, columns)
    cute.arch.cluster_wait()
    rNew = (all_reduce.collect(sums, row, column, columns, how).to(Float32) + rOld.to(Float32)).to(BFloat16).to(Float32)
    [square] = cluster_sums([fused_dot([rNew], [rNew])], buffer, group)
    store(out + row * HIDDEN + column, rNew * fast_rsqrt(square / HIDDEN + EPS) * rWeight.to(Float32))
    store(residual + row * HIDDEN + column, rNew)
    cute.arch.griddepcontrol_wait()  # so that the end of this launch stands for the one before too


@cute.kernel
def activate(
    gate: TensorMap, up: TensorMap, x: TensorMap, hidden: Pointer, tile: Constexpr[Tile], width: Constexpr[int]
) -> None:
    s, index, half = gemm.set_up(tile), cute.arch.block_idx()[1], tile.m // 2
    load_halves(s, gate, up, tile)
    gemm.multiply(s, x, tile)
    for item in cutlass.range(cute.arch.thread_idx()[0], -(-tile.rows // tile.split) * half, tile.threads, unroll=1):
        token, column = item // half * tile.split + cute.arch.block_idx()[0], item % half
        if (token < tile.rows) & (index * half + column < width):
            sGate, parts = s.sums + item // half * tile.sum_pitch + column, range(tile.split * tile.k_warps)
            rGate, rUp = (
                tree_sum([load(at + i * tile.part_size, 1)[0] for i in parts]) for at in (sGate, sGate + half)
            )
            store(hidden + token * width + index * half + column, silu(rGate) * rUp)


@cute.jit
def load_halves(s: gemm.Shared, gate: TensorMap, up: TensorMap, tile: Constexpr[Tile]) -> None:
    """As `gemm.load_weights`, with the gate's rows above the others in each slab."""
    part, index, _ = cute.arch.block_idx()
    if warp_index() == tile.m_warps * tile.k_warps + 1:
        for step in range(tile.steps):
            stage = producer_acquire(s.ring, step, tile.k_warps * tile.m * SLAB * 2)
            for slab in range_constexpr(tile.k_warps):
                sSlab = s.slabs + stage * tile.stage_size + slab * (tile.m + tile.tokens) * SLAB
                place = index, (part * tile.steps + step) * tile.k_warps + slab
                copy_tile(gate, sSlab, tile.m // 2, place, s.ring.full + stage, once=True)
                copy_tile(up, sSlab + tile.m // 2 * SLAB, tile.m // 2, place, s.ring.full + stage, once=True)
