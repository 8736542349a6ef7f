import cutlass
import cutlass.cute as cute
from cutlass import Float32

from warpsmith.kernels.helpers import dot, lane_sum, load, store


@cute.jit
def launch(x, weight, memo, out, stride: cutlass.Int64, cfg: cutlass.Constexpr, stream):
    row_norm(x, weight, memo, out, stride, cfg).launch(
        grid=(cfg.rows, 1, 1), block=(32 * cfg.warps, 1, 1), stream=stream, use_pdl=True
    )


@cute.kernel
def row_norm(x, weight, memo, out, stride: cutlass.Int64, cfg: cutlass.Constexpr):
    thread, row = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    count = cfg.width // (32 * cfg.warps)
    partial = cutlass.memory.SmemAllocator().allocate_array(Float32, cfg.warps, byte_alignment=16)
    scales = load(weight + thread * count, count) * 2.0
    nothing = scales[0] * 1e-30
    for _ in cutlass.range_constexpr(8):  # a long prologue, which waits for the weights
        nothing = lane_sum(nothing)
    cute.arch.griddepcontrol_wait()
    values = load(x + row * stride + thread * count, count)
    square = lane_sum(dot(values, values))
    if thread % 32 == 0:
        store(partial + thread // 32, square)
    cute.arch.sync_threads()
    total = load(partial, cfg.warps).reduce(cute.ReductionOp.ADD, 0.0, 0) + nothing
    inverse = 0.5 * cute.math.rsqrt(total / cfg.width + 1e-5)
    store(out + row * cfg.width + thread * count, values * inverse * scales)
