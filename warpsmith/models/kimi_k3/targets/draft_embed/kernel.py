"""A block takes a row. The rank that has its token multicasts the embedding, and all ranks poll it and take its norm.

A rank that has none of the tokens would send nothing, and the others could then run ahead of it into a mailbox that it
has yet to read. So every rank also says that it is present, and the first block waits for all of them.
"""

from typing import NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32, Int32, Int64, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels.arithmetic import fast_rsqrt, fused_dot
from warpsmith.kernels.helpers import load, pack, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.mailbox import receive, send
from warpsmith.kernels.reduction import Group, cluster_sums, make_reduction_buffer
from warpsmith.models.kimi_k3.shapes import EPS, HIDDEN

VECTOR = 8  # BF16 values in 16 bytes


class Config(Protocol):
    ranks: int
    rows: int
    shard: int
    vectors: int


class Operands(NamedTuple):
    ids: Pointer
    table: Pointer
    norm: Pointer
    residual: Pointer
    out: Pointer
    embedded: Pointer
    embedded_multicast: Pointer
    present: Pointer
    present_multicast: Pointer
    rank: Int64


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[Config], stream: CUstream) -> None:
    g, threads = Operands(*(getattr(buffers, name) for name in Operands._fields)), HIDDEN // VECTOR // cfg.vectors
    embed(g, cfg).launch(**overlapped((cfg.rows, 1, 1), threads, stream))


@cute.kernel
def embed(g: Operands, cfg: Constexpr[Config]) -> None:
    row, thread, pitch = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], HIDDEN // cfg.vectors
    group, column = Group(1, pitch // VECTOR // 32, thread // 32), thread * VECTOR
    buffer = make_reduction_buffer(cutlass.memory.SmemAllocator(), 1, group)
    token, first = load(g.ids + row, 1)[0], row * HIDDEN + column
    exists = (token >= 0) & (token < cfg.ranks * cfg.shard)
    is_own = exists & (token // cfg.shard == Int32(g.rank))
    rNorm = [load(g.norm + column + i * pitch, VECTOR) for i in range(cfg.vectors)]
    rRow = [pack([Float32(0)] * VECTOR).to(BFloat16) for _ in range(cfg.vectors)]
    if is_own:
        rRow = [load(g.table + token % cfg.shard * HIDDEN + column + i * pitch, VECTOR) for i in range(cfg.vectors)]
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    if is_own:
        for i in range_constexpr(cfg.vectors):
            send(g.embedded_multicast + first + i * pitch, rRow[i], multicast=True)
    if (row == 0) & (thread == 0):
        send(g.present_multicast + g.rank, pack([Int32(1)]), multicast=True)
    if exists:
        rRow = receive(g.embedded + first, cfg.vectors, pitch)
    rWide = [each.to(Float32) for each in rRow]
    [square] = cluster_sums([fused_dot(rWide, rWide)], buffer, group)
    for i in range_constexpr(cfg.vectors):
        store(g.out + first + i * pitch, rWide[i] * fast_rsqrt(square / HIDDEN + EPS) * rNorm[i].to(Float32))
        store(g.residual + first + i * pitch, rRow[i])
    if (row == 0) & (thread < cfg.ranks):
        receive(g.present + thread, dtype=Int32, words=1)
