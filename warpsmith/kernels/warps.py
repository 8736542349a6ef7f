"""A warp's place in its block, and integer collectives over its lanes. The whole warp must call each."""

import cutlass.cute as cute
from cutlass import Int32

from warpsmith.kernels.tracing import at_call_site


@at_call_site
def warp_index() -> Int32:
    """In the block. The compiler knows that it is the same in every lane, so a branch on it does not diverge."""
    return cute.arch.make_warp_uniform(cute.arch.warp_idx())


@at_call_site
def warp_maximum(value: Int32) -> Int32:
    """In one instruction. The bits of floats that are not negative order as the floats do."""
    return Int32(cute.arch.warp_redux_sync(value, "max"))


@at_call_site
def running_sum(value: Int32) -> Int32:
    """Over the lanes up to and with this one."""
    for distance in (1, 2, 4, 8, 16):
        value += cute.arch.shuffle_sync_up(value, distance, mask_and_clamp=0) * Int32(cute.arch.lane_idx() >= distance)
    return value
