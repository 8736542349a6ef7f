"""A second, short product in the blocks of a `resident_gemm`, of up to 8 tokens that the same kernel makes.

A block takes 128 rows of the weight and all of K. They go through the first product's ring into its tensor memory,
while other warps make x. Those write it with `put_x`, and call `publish_x`. The two products use the barriers 1 and 2.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Int32, Int64, range_constexpr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels import resident_gemm as first
from warpsmith.kernels import tcgen05
from warpsmith.kernels.gemm_tiling import SLAB
from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.pipeline import Pipeline, consumer_wait, init_pipeline
from warpsmith.kernels.resident_gemm import M, Plan
from warpsmith.kernels.tma import TensorMap

TOKENS, VECTOR = 8, 8
_BARRIER = 2


class Shared(NamedTuple):
    first: first.Shared  # with mbarriers of its own for the ring and for `done`
    results: Pointer  # [TOKENS, M]


@cute.jit
def set_up(s: first.Shared) -> Shared:
    """Every thread of the block calls it, before the first product's `set_up`."""
    smem, stages = cutlass.memory.SmemAllocator(), s.ring.stages
    results = smem.allocate_array(BFloat16, TOKENS * M, byte_alignment=16)
    done = smem.allocate_array(Int64, 1 + 2 * stages)
    if cute.arch.thread_idx()[0] == 0:
        cute.arch.mbarrier_init(done, 1)
    ring = Pipeline(done + 1, done + 1 + stages, stages)
    init_pipeline(ring, 1, 1)
    return Shared(s._replace(ring=ring, done=done), results)


def put_x(s: Shared, token: Int32, column: Int32, values: TensorSSA) -> None:
    """Eight columns, once the first product's `done` has completed. Every one of the 8 tokens must be written."""
    store(s.first.x + (column // SLAB * TOKENS + token) * SLAB + (column % SLAB ^ token * VECTOR), values)


def publish_x(plan: Plan) -> None:
    """Every warp before the four calls it, once it has written its part."""
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.barrier_arrive(barrier_id=_BARRIER, number_of_threads=32 * (plan.first_warp + 1))


@cute.jit
def multiply(weight: TensorMap, tile: Int32, steps: int, s: Shared, plan: Plan) -> tuple[Int32, Int32, TensorSSA]:
    """The four warps call it in place of `tear_down`. Each thread gets a token, a column of the tile, and 8 results."""
    first.sync_warps()
    if first.own_warp(plan) == first.STREAMER:
        first.stream_weights(weight, s.first, tile, 0, steps)
    elif first.own_warp(plan) == first.ISSUER:
        total, weights, x = first.operands(s.first)
        for step in cutlass.range(steps, unroll=1):
            first.hold_slab(total, step, weights, consumer_wait(s.first.ring, step), s.first.ring)
        cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=32 * (plan.first_warp + 1))
        tcgen05.fence_after_sync()
        with cute.arch.elect_one():
            for step in range_constexpr(steps):
                first.multiply_held_slab(total, x, Int32(step), step, plan)
            cute.nvgpu.tcgen05.commit(s.first.done)
    cute.arch.mbarrier_wait(s.first.done, 0)
    rSums, row = first.load_sums(s.first, plan), first.own_row(plan)
    for token in range_constexpr(TOKENS):
        store(s.results + token * M + row, rSums[token])
    first.tear_down(s.first, plan)
    return row * VECTOR // M, row * VECTOR % M, load(s.results + row * VECTOR, VECTOR)
