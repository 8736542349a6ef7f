"""Tiny kernels that measure the card, not a target: launch cost, bandwidth and latency. See device/ceilings.py."""

import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64, const_expr, range_constexpr

from warpsmith.kernels.helpers import load, store

THREADS, UNROLL = 512, 4


@cute.jit
def launch(source: cute.Pointer, target: cute.Pointer, count: Int64, cfg: Constexpr, stream: CUstream) -> None:
    if const_expr(cfg.probe in ("empty", "empty_pdl")):
        empty().launch(grid=(cfg.sms, 1, 1), block=(32, 1, 1), stream=stream, use_pdl=cfg.probe == "empty_pdl")
    elif const_expr(cfg.probe == "chase"):
        chase(source, target, count).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)
    else:
        sweep(source, target, count, cfg).launch(grid=(4 * cfg.sms, 1, 1), block=(THREADS, 1, 1), stream=stream)


@cute.kernel
def empty() -> None:
    cute.arch.griddepcontrol_launch_dependents()
    cute.arch.griddepcontrol_wait()


@cute.kernel
def sweep(source: cute.Pointer, target: cute.Pointer, count: Int64, cfg: Constexpr) -> None:
    """Reads or copies `count` vectors of 16 bytes, a multiple of 32 * UNROLL."""
    thread = cute.arch.block_idx()[0] * THREADS + cute.arch.thread_idx()[0]
    total = Int32(0)
    for first in range(thread // 32 * 32 * UNROLL + thread % 32, Int32(count), 4 * cfg.sms * THREADS * UNROLL):
        vectors = [load(source + Int64(first + 32 * i) * 4, 4) for i in range(UNROLL)]
        for i in range_constexpr(UNROLL):
            if const_expr(cfg.probe == "copy"):
                store(target + Int64(first + 32 * i) * 4, vectors[i])
            else:
                total += vectors[i].reduce(cute.ReductionOp.ADD, 0, 0)
    if total == 0x5EED5EED:  # as good as never, but it keeps the loads
        store(target + thread, total)


@cute.kernel
def chase(source: cute.Pointer, target: cute.Pointer, count: Int64) -> None:
    at = load(target, 1)[0]
    for _ in range(Int32(count)):
        at = cute.arch.load(source + at, Int32, cop="cg")  # past the L1
    store(target, at)
