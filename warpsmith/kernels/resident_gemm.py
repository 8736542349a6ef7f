"""A skinny BF16 GEMM for Blackwell, whose weights are on the SMs before x is: in tensor memory, and then in a ring.

A cluster takes 128 rows of the weight as the tall operand of tcgen05, and its blocks share out K. One warp copies the
weights through the ring, and another moves the first `HELD` slabs on into tensor memory, all before the PDL wait. After
it only x is left to fetch. Block q % split gets the partial sums of tokens 4q to 4q + 3.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels import tcgen05
from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.cluster import init_mbarrier, store_async, wait_for_bytes
from warpsmith.kernels.gemm_tiling import SLAB
from warpsmith.kernels.helpers import load, scalars, store
from warpsmith.kernels.pipeline import Pipeline, consumer_wait, init_pipeline, producer_acquire
from warpsmith.kernels.tma import TensorMap, copy_tile
from warpsmith.kernels.tracing import Index, at_call_site
from warpsmith.kernels.warps import warp_index

M = THREADS = 128
HELD, MOST_TOKENS = 15, 32  # they fill the tensor memory
_COLUMNS = 512
_ISSUER, _STREAMER, _RING_X, _HELD_X = range(4)  # warps
_SHARED_KB = 208  # which leaves room for small blocks of the launch before


class Plan(NamedTuple):
    rows: int
    n: int
    slabs: int  # of K
    split: int

    @property
    def tokens(self) -> int:
        return self.rows + -self.rows % 8

    @property
    def tiles(self) -> int:
        return -(-self.n // M)

    @property
    def steps(self) -> int:
        """Slabs of a block. The last may have fewer."""
        return -(-self.slabs // self.split)

    @property
    def stages(self) -> int:
        """Enough for all that is not held, and to keep HBM busy."""
        return max(self.steps - HELD, 8)

    @property
    def quads(self) -> int:
        """Of tokens."""
        return -(-self.rows // 4)

    @property
    def sums_size(self) -> int:
        return -(-self.quads // self.split) * self.split * M * 4


class Shared(NamedTuple):
    weights: Pointer  # [stages, M, SLAB]
    x: Pointer  # [steps, tokens, SLAB]
    sums: Pointer  # [own quads, split, M, 4]
    ring: Pipeline
    x_full: Pointer  # two mbarriers: for the ring's slabs, and for the held ones
    done: Pointer
    summed: Pointer
    tensor: Pointer  # the address of the tensor memory


def make_plan(rows: int, n: int, k: int, sms: int) -> Plan | None:
    """None if the weights do not fit on the SMs, or are too few to need tensor memory."""
    plan = Plan(rows, n, k // SLAB, min(8, sms * 7 // 8 // -(-n // M)))  # clusters leave some SMs of each GPC unused
    if rows > MOST_TOKENS or plan.split < 2 or plan.slabs - (plan.split - 1) * plan.steps <= HELD:
        return None
    size = 2 * SLAB * (plan.stages * M + plan.steps * plan.tokens) + 4 * plan.sums_size
    return plan if size <= _SHARED_KB * 1024 else None


@at_call_site
@cute.jit
def project(weight: TensorMap, x: TensorMap, out: Pointer, plan: Plan) -> None:
    """A whole kernel of `THREADS`, on a grid of (split, tiles). The maps have tiles of M rows and of `plan.tokens`."""
    s, warp, (part, tile, _) = _set_up(plan), warp_index(), cute.arch.block_idx()
    first = part * plan.steps
    steps = cutlass.min(plan.slabs - first, plan.steps)
    if warp == _ISSUER:
        _issue(s, steps, plan)
    elif warp == _STREAMER:
        for step in cutlass.range(steps, unroll=1):
            stage = producer_acquire(s.ring, step, 2 * M * SLAB)
            copy_tile(weight, s.weights + stage * M * SLAB, M, (tile, first + step), s.ring.full + stage, once=True)
    else:
        _fetch_x(x, s, first, steps, plan)
    _send_sums(s, plan)
    _write_rows(s, out + tile * M, plan.n - tile * M, plan)


@cute.jit
def _set_up(plan: Plan) -> Shared:
    smem, thread = cutlass.memory.SmemAllocator(), cute.arch.thread_idx()[0]
    weights = smem.allocate_array(BFloat16, plan.stages * M * SLAB, byte_alignment=1024)
    x = smem.allocate_array(BFloat16, plan.steps * plan.tokens * SLAB, byte_alignment=1024)
    sums = smem.allocate_array(Float32, plan.sums_size, byte_alignment=16)
    mbars = smem.allocate_array(Int64, 2 * plan.stages + 5)
    ring, rest = Pipeline(mbars, mbars + plan.stages, plan.stages), mbars + 2 * plan.stages
    s = Shared(weights, x, sums, ring, rest, rest + 2, rest + 3, cute.recast_ptr(rest + 4, dtype=Int32))
    if warp_index() == _HELD_X:
        cute.arch.alloc_tmem(_COLUMNS, s.tensor)
        cute.arch.relinquish_tmem_alloc_permit()
    if thread < 3:
        cute.arch.mbarrier_init(rest + thread, 1)
    if thread == 0:
        init_mbarrier(s.summed, _own_quads(plan) * plan.split * M * 16)
    init_pipeline(ring, 1, 1)
    cute.arch.sync_threads()
    cute.arch.cluster_arrive_relaxed()  # a block's shared memory exists only once it has started
    return s


def _own_quads(plan: Plan) -> Int32:
    return (plan.quads + plan.split - 1 - cute.arch.block_idx()[0]) // plan.split


@cute.jit
def _fetch_x(x: TensorMap, s: Shared, first: Int32, steps: Int32, plan: Plan) -> None:
    """Two warps pass the PDL wait. One has the columns that the ring's weights need, which are multiplied first."""
    held = warp_index() == _HELD_X
    begin, end = Int32(cutlass.select_(held, 0, HELD)), Int32(cutlass.select_(held, HELD, steps))
    full = s.x_full + Int32(held)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(full, (end - begin) * plan.tokens * SLAB * 2)
    cute.arch.griddepcontrol_wait()
    # Not before the wait: the launch after may rely on all but this one having ended.
    cute.arch.griddepcontrol_launch_dependents()
    for step in cutlass.range(begin, end, unroll=4):
        copy_tile(x, s.x + step * plan.tokens * SLAB, plan.tokens, (0, first + step), full)


def _slab(first: Int64, number: Index, rows: int) -> Int64:
    return first + number * (rows * SLAB // 8)  # a descriptor counts 16 bytes


@cute.jit
def _issue(s: Shared, steps: Int32, plan: Plan) -> None:
    total = cute.arch.make_warp_uniform(load(s.tensor, 1)[0])
    weights, x = (tcgen05.smem_descriptor(each, 8 * 2 * SLAB, swizzled=True) for each in (s.weights, s.x))
    for step in cutlass.range(steps, unroll=1):
        stage = consumer_wait(s.ring, step)
        if step < HELD:
            _hold(_held(total, step), _slab(weights, stage, M), s.ring.empty + stage)
    cute.arch.mbarrier_wait(s.x_full, 0)
    _multiply_ring(total, weights, x, steps, plan)
    cute.arch.mbarrier_wait(s.x_full + 1, 0)
    _multiply_held(total, x, s.done, plan)


def _held(total: Int32, step: Int32) -> Int32:
    return total + MOST_TOKENS + step * (SLAB // 2)


@cute.jit
def _hold(to: Int32, slab: Int64, empty: Pointer) -> None:
    tcgen05.fence_after_sync()
    with cute.arch.elect_one():
        for k in range_constexpr(4):
            tcgen05.copy_rows(to + 8 * k, slab + 2 * k)
        cute.nvgpu.tcgen05.commit(empty)


@cute.jit
def _multiply_ring(total: Int32, weights: Int64, x: Int64, steps: Int32, plan: Plan) -> None:
    tcgen05.fence_after_sync()
    for step in cutlass.range(HELD, steps, unroll=1):
        a, b = _slab(weights, Int32(cutlass.Uint32(step) % plan.stages), M), _slab(x, step, plan.tokens)
        with cute.arch.elect_one():  # around the loop, as below, it would crash the compiler
            for k in range_constexpr(4):
                tcgen05.mma_bf16(total, a + 2 * k, b + 2 * k, plan.tokens, 1 if const_expr(k) else step - HELD, M)


@cute.jit
def _multiply_held(total: Int32, x: Int64, done: Pointer, plan: Plan) -> None:
    tcgen05.fence_after_sync()
    with cute.arch.elect_one():
        for step in cutlass.range(HELD, unroll=3):
            a, b = _held(total, step), _slab(x, step, plan.tokens)
            for k in range_constexpr(4):
                tcgen05.mma_bf16(total, a + 8 * k, b + 2 * k, plan.tokens, 1, M)
        cute.nvgpu.tcgen05.commit(done)


@cute.jit
def _send_sums(s: Shared, plan: Plan) -> None:
    """A thread has one row of the weight."""
    thread, total = cute.arch.thread_idx()[0], load(s.tensor, 1)[0]
    sOwn = s.sums + (cute.arch.block_idx()[0] * M + thread) * 4
    cute.arch.cluster_wait()
    cute.arch.mbarrier_wait(s.done, 0)
    rSums = tcgen05.load_columns(total + (thread // 32 << 21), 1 << (plan.tokens - 1).bit_length())
    for quad in range_constexpr(plan.quads):
        sQuad = sOwn + quad // plan.split * plan.split * M * 4
        store_async(sQuad, s.summed, quad % plan.split, rSums[4 * quad : 4 * quad + 4])
    tcgen05.fence_before_sync()
    cute.arch.sync_threads()
    if warp_index() == _HELD_X:
        tcgen05.free_columns(total, _COLUMNS)


@cute.jit
def _write_rows(s: Shared, gTile: Pointer, columns: Int32, plan: Plan) -> None:
    thread = cute.arch.thread_idx()[0]
    for own in cutlass.range(_own_quads(plan), unroll=1):
        wait_for_bytes(s.summed)
        parts = [load(s.sums + ((own * plan.split + part) * M + thread) * 4, 4) for part in range(plan.split)]
        totals, first = scalars(tree_sum(parts)), 4 * (own * plan.split + cute.arch.block_idx()[0])
        for i in range_constexpr(4):
            if (first + i < plan.rows) & (thread < columns):
                store(gTile + (first + i) * plan.n + thread, totals[i])
