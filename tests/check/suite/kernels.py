"""Kernels that the programs in this folder launch. None of them knows of warpsmith."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream


@cute.kernel
def reverse_kernel(x: cute.Tensor, y: cute.Tensor, synchronizes: cutlass.Constexpr):
    thread = cute.arch.thread_idx()[0]
    staged = cutlass.memory.SmemAllocator().allocate_tensor(x.element_type, cute.make_layout(256))
    staged[thread] = x[thread]
    if cutlass.const_expr(synchronizes):
        cute.arch.sync_threads()
    y[thread] = staged[cute.size(x) - 1 - thread]


@cute.jit
def reverse(x: cute.Tensor, y: cute.Tensor, stream: CUstream, synchronizes: cutlass.Constexpr = True):
    reverse_kernel(x, y, synchronizes).launch(grid=(1, 1, 1), block=(cute.size(x), 1, 1), stream=stream)
