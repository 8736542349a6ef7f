"""Fused add + RMSNorm: an ordinary CuTe DSL kernel on tensors, as you may have one already."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import BFloat16, Constexpr, Float32


@cute.jit
def launch(
    mX: cute.Tensor,
    mResidual: cute.Tensor,
    mWeight: cute.Tensor,
    mOut: cute.Tensor,
    threads: Constexpr[int],
    stream: CUstream,
) -> None:
    kernel(mX, mResidual, mWeight, mOut, threads).launch(grid=(mX.shape[0], 1, 1), block=(threads, 1, 1), stream=stream)


@cute.kernel
def kernel(
    mX: cute.Tensor, mResidual: cute.Tensor, mWeight: cute.Tensor, mOut: cute.Tensor, threads: Constexpr[int]
) -> None:
    row, thread, hidden = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], mX.shape[1]
    sSquares = cutlass.memory.SmemAllocator().allocate_tensor(Float32, cute.make_layout(threads // 32))
    square = Float32(0)
    for column in range(thread, hidden, threads):
        total = BFloat16(Float32(mX[row, column]) + Float32(mResidual[row, column]))
        mResidual[row, column] = total
        square += Float32(total) * Float32(total)
    square = cute.arch.warp_reduction_sum(square)
    if thread % 32 == 0:
        sSquares[thread // 32] = square
    cute.arch.sync_threads()
    scale = cute.math.rsqrt(sSquares.load().reduce(cute.ReductionOp.ADD, 0.0, 0) / hidden + 1e-6)
    for column in range(thread, hidden, threads):
        mOut[row, column] = BFloat16(Float32(mResidual[row, column]) * scale * Float32(mWeight[column]))
