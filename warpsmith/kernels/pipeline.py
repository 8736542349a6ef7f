"""A ring of stages in shared memory, which several warps fill by TMA and others read with ordinary loads.

Use `cutlass.pipeline` for a ring with one producer. Its `PipelineTmaAsync` expects the same byte count of every
arrival, and here each producer brings its own. A step's stage and phase follow from its number, so a producer may
join at any step.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32
from cutlass.cute import Pointer
from cutlass.pipeline import PipelineState

from warpsmith.kernels.tracing import Index, at_call_site


class Pipeline(NamedTuple):
    """Each stage has two mbarriers: one completes when it is full, and one when it has been read."""

    full: Pointer
    empty: Pointer
    stages: int


@at_call_site
@cute.jit
def init_pipeline(ring: Pipeline, producer_warps: int, consumer_warps: int) -> None:
    """Every thread calls it. A barrier must follow."""
    thread = cute.arch.thread_idx()[0]
    if thread < ring.stages:
        cute.arch.mbarrier_init(ring.full + thread, producer_warps)
        cute.arch.mbarrier_init(ring.empty + thread, consumer_warps)
    cute.arch.mbarrier_init_fence()


@at_call_site
@cute.jit
def producer_acquire(ring: Pipeline, step: Index, size: int) -> Index:
    """Waits until the step's stage is free, and returns it. The warp must then copy `size` bytes into it."""
    stage = step % ring.stages
    if step >= ring.stages:
        cute.arch.mbarrier_wait(ring.empty + stage, (step // ring.stages - 1) % 2)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(ring.full + stage, size)
    return stage


@at_call_site
def consumer_wait(ring: Pipeline, step: Index) -> Index:
    """Waits until the step's stage is full, and returns it."""
    stage = step % ring.stages
    cute.arch.mbarrier_wait(ring.full + stage, step // ring.stages % 2)
    return stage


@at_call_site
def consumer_release(ring: Pipeline, stage: Index) -> None:
    """The warp has read what it needs of the stage."""
    cute.arch.fence_proxy("async.shared", space="cta")  # the refill must not overtake these reads
    cute.arch.sync_warp()
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive(ring.empty + stage)


@at_call_site
def advanced(state: PipelineState) -> PipelineState:
    """The next state of a ring that `make_pipeline_state` counts. It compiles to less than `state.advance()`."""
    wraps = state.index == state.stages - 1
    index = Int32(cutlass.select_(wraps, Int32(0), state.index + 1))
    return PipelineState(state.stages, state.count + 1, index, state.phase ^ Int32(wraps))
