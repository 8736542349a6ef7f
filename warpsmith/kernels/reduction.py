"""Sums over all the threads of a block or a cluster. Every thread gets the same bits.

Each warp writes its partial sums into every block's shared memory. Nobody reads a peer's memory, so a block may exit
as soon as it has them all.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer
from cutlass.memory import SmemAllocator

from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.cluster import init_mbarrier, store_async, wait_for_bytes
from warpsmith.kernels.helpers import lane_sum, load, scalars, store, store_to_peer, transposed_sum
from warpsmith.kernels.tracing import at_call_site


class Group(NamedTuple):
    """The threads of a cluster, or of one block."""

    blocks: int
    warps: int  # in all those blocks
    warp: Int32  # this thread's, among them


class ReductionBuffer(NamedTuple):
    """Shared memory for one call of `cluster_sums`."""

    parts: Pointer
    mbar: Pointer


@at_call_site
@cute.jit
def make_reduction_buffer(smem: SmemAllocator, count: int, group: Group) -> ReductionBuffer:
    """For `count` sums. In a cluster, a cluster barrier must follow."""
    parts = smem.allocate_array(Float32, count * group.warps, byte_alignment=16)
    buffer = ReductionBuffer(parts, smem.allocate_array(Int64, 1))
    if const_expr(group.blocks > 1) and cute.arch.thread_idx()[0] == 0:
        init_mbarrier(buffer.mbar, 4 * count * group.warps)
    return buffer


@at_call_site
@cute.jit
def cluster_sums(parts: list[Float32], buffer: ReductionBuffer, group: Group) -> list[Float32]:
    """The sum of each part over the group's threads, by `st.async` and with no cluster barrier."""
    lane, count, warps = cute.arch.lane_idx(), len(parts), group.warps
    # A few sums lie each in one run, for wide loads. Many lie by warp, for coalesced stores.
    sum_pitch, warp_pitch = (warps, 1) if const_expr(count <= 4) else (1, count)
    for first in range_constexpr(0, count, 32):
        own = transposed_sum(parts[first : first + 32])
        if const_expr(group.blocks > 1 and count in (1, 2, 4)):
            scatter_sums(own, count, buffer, group)
        elif first + lane < count:
            sPlace = buffer.parts + (first + lane) * sum_pitch + group.warp * warp_pitch
            if const_expr(group.blocks > 1):
                for peer in range_constexpr(group.blocks):
                    store_async(sPlace, buffer.mbar, peer, [own])
            else:
                store(sPlace, own)
    if const_expr(group.blocks > 1):
        wait_for_bytes(buffer.mbar)
    else:
        cute.arch.sync_threads()
    totals = []
    for first in range_constexpr(0, count, 32):
        sOwn = buffer.parts + cutlass.min(first + lane, count - 1) * sum_pitch
        if const_expr(warp_pitch == 1):
            totals.append(tree_sum(scalars(load(sOwn, warps))))
        else:
            totals.append(tree_sum([load(sOwn + other * warp_pitch, 1)[0] for other in range(warps)]))
    return [cute.arch.shuffle_sync(totals[j // 32], j % 32) for j in range(count)]


@at_call_site
@cute.jit
def scatter_sums(own: Float32, count: int, buffer: ReductionBuffer, group: Group) -> None:
    """The `transposed_sum` of 1, 2 or 4 parts goes to every block, as [count, warps]. Its lanes repeat the sums."""
    lane = cute.arch.lane_idx()
    for first in range_constexpr(0, group.blocks, 32 // count):
        if first + lane // count < group.blocks:
            sPlace = buffer.parts + lane % count * group.warps + group.warp
            store_async(sPlace, buffer.mbar, first + lane // count, [own])


@at_call_site
@cute.jit
def barrier_sum(part: Float32, sParts: Pointer, group: Group) -> Float32:
    """One sum, through a barrier and a float for each warp. It is slower, but needs no set-up: for a rare branch."""
    own = lane_sum(part)
    if const_expr(group.blocks > 1):
        if cute.arch.lane_idx() < group.blocks:
            store_to_peer(sParts + group.warp, cute.arch.lane_idx(), own)
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    else:
        if cute.arch.lane_idx() == 0:
            store(sParts + group.warp, own)
        cute.arch.sync_threads()
    return tree_sum(scalars(load(sParts, group.warps)))
