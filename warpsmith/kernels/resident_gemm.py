"""A skinny BF16 GEMM for Blackwell, whose weights are on the SMs before x is: in tensor memory, and then in a ring.

A cluster takes 128 rows of the weight as the tall operand of tcgen05, and its blocks share out K. One warp copies the
weights through the ring, and another moves the first `HELD` slabs on into tensor memory, all before the PDL wait. If
the rest fit in the ring, only x is left to fetch after it. Otherwise they and x stream through rings, and spare SMs
prefetch them into the L2. Block q % split gets the partial sums of tokens 4q to 4q + 3.

`project` is a whole kernel. A larger one calls its stages, and may give them the four warps from any multiple of four.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Float32, Int32, Int64, const_expr, range_constexpr
from cutlass.cute import Pointer

from warpsmith.kernels import tcgen05
from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.cluster import init_mbarrier, store_async, wait_for_bytes
from warpsmith.kernels.gemm_tiling import SLAB
from warpsmith.kernels.helpers import load, scalars, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.pipeline import Pipeline, consumer_wait, init_pipeline, producer_acquire
from warpsmith.kernels.tma import TensorMap, copy_tile, prefetch_tile
from warpsmith.kernels.tracing import Index, at_call_site
from warpsmith.kernels.warps import warp_index

M = 128
HELD, MOST_TOKENS = 15, 32  # they fill the tensor memory
_COLUMNS, _X_STAGES, _BARRIER = 512, 8, 1
ISSUER, STREAMER, _RING_X, _HELD_X = range(4)  # warps


class Plan(NamedTuple):
    rows: int
    n: int
    slabs: int  # of K
    split: int
    stages: int = 0
    x_stages: int = 0  # 0 if nothing streams
    helpers: int = 0  # clusters that only prefetch
    first_warp: int = 0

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
    def quads(self) -> int:
        """Of tokens."""
        return -(-self.rows // 4)

    @property
    def x_size(self) -> int:
        return (self.x_stages or self.steps) * self.tokens * SLAB

    @property
    def sums_size(self) -> int:
        return -(-self.quads // self.split) * self.split * M * 4


class Shared(NamedTuple):
    weights: Pointer  # [stages, M, SLAB]
    x: Pointer  # [x_stages or steps, tokens, SLAB]
    sums: Pointer  # [own quads, split, M, 4]
    ring: Pipeline
    x_ring: Pipeline  # if nothing streams, its stages are the columns of the ring's weights and of the held ones
    done: Pointer
    summed: Pointer
    tensor: Pointer  # the address of the tensor memory


def make_plan(rows: int, n: int, k: int, sms: int, shared_kb: int) -> Plan:
    """It has no stages, and must not be launched, for too many rows, or too large or too small a weight."""

    def room(plan: Plan) -> int:
        return (shared_kb * 1024 - 2 * plan.x_size - 4 * plan.sums_size) // (2 * M * SLAB)

    plan = Plan(rows, n, k // SLAB, min(8, sms * 7 // 8 // -(-n // M)))  # clusters leave some SMs of each GPC unused
    if rows > MOST_TOKENS or plan.split < 2 or plan.slabs - (plan.split - 1) * plan.steps <= HELD:
        return plan
    if room(plan) >= (stages := max(plan.steps - HELD, 8)):  # fewer would not keep HBM busy
        return plan._replace(stages=stages)
    plan = plan._replace(x_stages=_X_STAGES, helpers=sms // 2 - plan.tiles if plan.split == 2 else 0)
    return plan._replace(stages=room(plan)) if room(plan) >= 4 else plan


def launch_options(plan: Plan, stream: CUstream) -> dict[str, object]:
    return overlapped((plan.split, plan.tiles + plan.helpers, 1), M, stream, plan.split)


@at_call_site
@cute.jit
def project(weight: TensorMap, x: TensorMap, out: Pointer, plan: Plan) -> None:
    """A whole kernel. The maps have tiles of M rows and of `plan.tokens`."""
    s = allocate(plan)
    if const_expr(not plan.helpers) or cute.arch.block_idx()[1] < plan.tiles:
        set_up(s, plan)
        multiply(weight, x, s, plan)
        send_sums(s, plan)
        tear_down(s, plan)
        _write_rows(s, out, plan)
    elif warp_index() == 0:
        _prefetch(weight, s, plan)


def own_warp(plan: Plan) -> Int32:
    """Among the four."""
    return warp_index() - plan.first_warp


def allocate(plan: Plan) -> Shared:
    """The block's shared memory."""
    smem, x_stages = cutlass.memory.SmemAllocator(), plan.x_stages or 2
    weights = smem.allocate_array(BFloat16, plan.stages * M * SLAB, byte_alignment=1024)
    x = smem.allocate_array(BFloat16, plan.x_size, byte_alignment=1024)
    sums = smem.allocate_array(Float32, plan.sums_size, byte_alignment=16)
    mbars = smem.allocate_array(Int64, 2 * (plan.stages + x_stages) + 3)
    ring = Pipeline(mbars + 3, mbars + 3 + plan.stages, plan.stages)
    x_ring = Pipeline(ring.empty + plan.stages, ring.empty + plan.stages + x_stages, x_stages)
    return Shared(weights, x, sums, ring, x_ring, mbars + 2, mbars + 1, cute.recast_ptr(mbars, dtype=Int32))


@cute.jit
def set_up(s: Shared, plan: Plan) -> None:
    """Every thread of the block calls it. It has a barrier, and arrives at the cluster's."""
    if own_warp(plan) == _HELD_X:
        tcgen05.allocate_columns(s.tensor, _COLUMNS)
    if cute.arch.thread_idx()[0] == 0:
        cute.arch.mbarrier_init(s.done, 1)
        init_mbarrier(s.summed, own_quads(plan) * plan.split * M * 16)
    init_pipeline(s.ring, 1, 1)
    init_pipeline(s.x_ring, 1, 1)
    cute.arch.sync_threads()
    cute.arch.cluster_arrive_relaxed()  # a block's shared memory exists only once it has started


def own_quads(plan: Plan) -> Int32:
    """Of tokens, that this block finishes."""
    return (plan.quads + plan.split - 1 - cute.arch.block_idx()[0]) // plan.split


@cute.jit
def _prefetch(weight: TensorMap, s: Shared, plan: Plan) -> None:
    """What does not fit on the SMs, in the order of its use. From the others, x would have to queue behind it."""
    part, cluster, _ = cute.arch.block_idx()
    first = part * plan.steps
    end = cutlass.min(first + plan.steps, plan.slabs) * plan.tiles
    for box in cutlass.range((first + HELD + plan.stages - 1) * plan.tiles + cluster, end, plan.helpers, unroll=1):
        prefetch_tile(weight, s.weights, M, (box % plan.tiles, box // plan.tiles))


@cute.jit
def multiply(weight: TensorMap, x: TensorMap, s: Shared, plan: Plan) -> None:
    """The four warps call it. It has the PDL wait and the trigger, and `s.done` completes with the last MMA."""
    warp, (part, tile, _) = own_warp(plan), cute.arch.block_idx()
    first = part * plan.steps
    steps = cutlass.min(plan.slabs - first, plan.steps)
    if warp == ISSUER:
        _issue(s, steps, plan)
    elif warp == STREAMER:
        stream_weights(weight, s, tile, first, steps)
    elif const_expr(not plan.x_stages):
        _fetch_x(x, s, first, steps, plan)
    elif warp == _RING_X:
        _stream_x(x, s, first, steps, plan)


@cute.jit
def stream_weights(weight: TensorMap, s: Shared, tile: Index, first: Index, steps: Index) -> None:
    """One warp copies that many slabs of the tile through `s.ring`, from slab `first` on."""
    for step in cutlass.range(steps, unroll=1):
        stage = producer_acquire(s.ring, step, 2 * M * SLAB)
        copy_tile(weight, s.weights + stage * M * SLAB, M, (tile, first + step), s.ring.full + stage, once=True)


def _wait_and_trigger() -> None:
    """In this order: the launch after may rely on all but this one having ended."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


@cute.jit
def _fetch_x(x: TensorMap, s: Shared, first: Int32, steps: Int32, plan: Plan) -> None:
    """Two warps call it. One has the columns that the ring's weights need, which are multiplied first."""
    held = own_warp(plan) == _HELD_X
    begin, end = Int32(cutlass.select_(held, 0, HELD)), Int32(cutlass.select_(held, HELD, steps))
    full = s.x_ring.full + Int32(held)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(full, (end - begin) * plan.tokens * SLAB * 2)
    _wait_and_trigger()
    for step in cutlass.range(begin, end, unroll=4):
        copy_tile(x, s.x + step * plan.tokens * SLAB, plan.tokens, (0, first + step), full)


@cute.jit
def _stream_x(x: TensorMap, s: Shared, first: Int32, steps: Int32, plan: Plan) -> None:
    _wait_and_trigger()
    for step in cutlass.range(steps, unroll=1):
        stage = producer_acquire(s.x_ring, step, 2 * plan.tokens * SLAB)
        copy_tile(x, s.x + stage * plan.tokens * SLAB, plan.tokens, (0, first + step), s.x_ring.full + stage)


@cute.jit
def _issue(s: Shared, steps: Int32, plan: Plan) -> None:
    total, weights, x = operands(s)
    for step in cutlass.range(HELD if const_expr(plan.x_stages) else steps, unroll=1):
        stage = consumer_wait(s.ring, step)
        if step < HELD:
            hold_slab(total, step, weights, stage, s.ring)
    if const_expr(plan.x_stages):
        _multiply_streams(total, weights, x, s, steps, plan)
    else:
        cute.arch.mbarrier_wait(s.x_ring.full, 0)
        _multiply_ring(total, weights, x, steps, plan)
        cute.arch.mbarrier_wait(s.x_ring.full + 1, 0)
        _multiply_held(total, x, plan)
    with cute.arch.elect_one():
        cute.nvgpu.tcgen05.commit(s.done)


def operands(s: Shared) -> tuple[Int32, Int64, Int64]:
    """For the warp that issues: the address of the sums, and the descriptors of the ring and of x."""
    total = cute.arch.make_warp_uniform(load(s.tensor, 1)[0])
    weights, x = (tcgen05.smem_descriptor(each, 8 * 2 * SLAB, swizzled=True) for each in (s.weights, s.x))
    return total, weights, x


def _held(total: Int32, step: Int32) -> Int32:
    return total + MOST_TOKENS + step * (SLAB // 2)


def _slab(first: Int64, number: Index, rows: int) -> Int64:
    return first + number * (rows * SLAB // 8)  # a descriptor counts 16 bytes


def _multiply_slab(total: Int32, a: Int32 | Int64, b: Int64, adds: Index, plan: Plan) -> None:
    """`a` is in tensor memory, or a descriptor. One thread calls it."""
    for k in range(4):
        part = a + k * (8 if isinstance(a, Int32) else 2)
        tcgen05.mma_bf16(total, part, b + 2 * k, plan.tokens, 1 if k else adds, M)


@cute.jit
def hold_slab(total: Int32, step: Int32, weights: Int64, stage: Index, ring: Pipeline) -> None:
    """Moves a full stage into tensor memory, and releases it."""
    to, slab, empty = _held(total, step), _slab(weights, stage, M), ring.empty + stage
    tcgen05.fence_after_sync()
    with cute.arch.elect_one():
        for k in range_constexpr(4):
            tcgen05.copy_rows(to + 8 * k, slab + 2 * k)
        cute.nvgpu.tcgen05.commit(empty)


@cute.jit
def _multiply_ring(total: Int32, weights: Int64, x: Int64, steps: Int32, plan: Plan) -> None:
    tcgen05.fence_after_sync()
    for step in cutlass.range(HELD, steps, unroll=1):
        a = _slab(weights, Int32(cutlass.Uint32(step) % plan.stages), M)
        with cute.arch.elect_one():  # around the loop, as below, it would crash the compiler
            _multiply_slab(total, a, _slab(x, step, plan.tokens), step - HELD, plan)


@cute.jit
def _multiply_held(total: Int32, x: Int64, plan: Plan) -> None:
    tcgen05.fence_after_sync()
    with cute.arch.elect_one():
        for step in cutlass.range(HELD, unroll=3):
            multiply_held_slab(total, x, step, 1, plan)


def multiply_held_slab(total: Int32, x: Int64, step: Int32, adds: Index, plan: Plan) -> None:
    """By the same slab of x. It overwrites the sums if `adds` is 0. One thread calls it."""
    _multiply_slab(total, _held(total, step), _slab(x, step, plan.tokens), adds, plan)


@cute.jit
def _multiply_streams(total: Int32, weights: Int64, x: Int64, s: Shared, steps: Int32, plan: Plan) -> None:
    for step in cutlass.range(HELD, unroll=1):
        x_stage = consumer_wait(s.x_ring, step)
        tcgen05.fence_after_sync()
        with cute.arch.elect_one():
            _multiply_slab(total, _held(total, step), _slab(x, x_stage, plan.tokens), step, plan)
            cute.nvgpu.tcgen05.commit(s.x_ring.empty + x_stage)
    for step in cutlass.range(HELD, steps, unroll=1):
        x_stage, stage = consumer_wait(s.x_ring, step), consumer_wait(s.ring, step)
        tcgen05.fence_after_sync()
        with cute.arch.elect_one():
            _multiply_slab(total, _slab(weights, stage, M), _slab(x, x_stage, plan.tokens), 1, plan)
            cute.nvgpu.tcgen05.commit(s.ring.empty + stage)
            cute.nvgpu.tcgen05.commit(s.x_ring.empty + x_stage)


@cute.jit
def send_sums(s: Shared, plan: Plan) -> None:
    """The four warps call it. They wait at the cluster's barrier, and for the MMAs."""
    sOwn = s.sums + (cute.arch.block_idx()[0] * M + own_row(plan)) * 4
    cute.arch.cluster_wait()
    cute.arch.mbarrier_wait(s.done, 0)
    rSums = load_sums(s, plan)
    for quad in range_constexpr(plan.quads):
        sQuad = sOwn + quad // plan.split * plan.split * M * 4
        store_async(sQuad, s.summed, quad % plan.split, rSums[4 * quad : 4 * quad + 4])


def own_row(plan: Plan) -> Int32:
    """Of the tile. Each thread of the four warps has one."""
    return cute.arch.thread_idx()[0] - 32 * plan.first_warp


def load_sums(s: Shared, plan: Plan) -> list[Float32]:
    """Of this thread's row, by token, from tensor memory."""
    quarter = load(s.tensor, 1)[0] + (own_row(plan) // 32 << 21)
    return tcgen05.load_columns(quarter, 1 << (plan.tokens - 1).bit_length())


def sync_warps() -> None:
    """A barrier of the four warps, which also orders their use of tensor memory."""
    tcgen05.fence_before_sync()
    cute.arch.barrier(barrier_id=_BARRIER, number_of_threads=M)


@cute.jit
def tear_down(s: Shared, plan: Plan) -> None:
    """The four warps call it, once they have read their sums. It has `sync_warps`."""
    sync_warps()
    if own_warp(plan) == _HELD_X:
        tcgen05.free_columns(load(s.tensor, 1)[0], _COLUMNS)


def totals(s: Shared, own: Int32, plan: Plan) -> tuple[Int32, list[Float32]]:
    """Waits for the block's quad number `own`. It gives its first token, and the four results of this thread's row."""
    wait_for_bytes(s.summed)
    parts = [load(s.sums + ((own * plan.split + part) * M + own_row(plan)) * 4, 4) for part in range(plan.split)]
    return 4 * (own * plan.split + cute.arch.block_idx()[0]), scalars(tree_sum(parts))


@cute.jit
def _write_rows(s: Shared, out: Pointer, plan: Plan) -> None:
    for own in cutlass.range(own_quads(plan), unroll=1):
        (first, rTotals), column = totals(s, own, plan), cute.arch.block_idx()[1] * M + own_row(plan)
        for i in range_constexpr(4):
            if (first + i < plan.rows) & (column < plan.n):
                store(out + (first + i) * plan.n + column, rTotals[i])
