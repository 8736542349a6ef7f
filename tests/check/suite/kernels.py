"""Kernels that the programs in this folder launch. None of them knows of warpsmith."""

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUevent, CUstream
from cutlass.experimental import cuda, primitives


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


@cute.jit
def reverse_with(x: cute.Tensor, y: cute.Tensor, stream: CUstream, blocks: cutlass.Int32):
    reverse_kernel(x, y, True).launch(grid=(blocks, 1, 1), block=(cute.size(x), 1, 1), stream=stream, cooperative=True)


@cute.jit
def reverse_and_record(x: cute.Tensor, y: cute.Tensor, stream: CUstream, event: CUevent):
    launch = reverse_kernel(x, y, True).launch
    launch(grid=(1, 1, 1), block=(cute.size(x), 1, 1), stream=stream, launch_completion_event=event)


@cute.kernel
def reverse_tile_kernel(x_map: cutlass.GridConstant[cuda.TensorMap], y: cute.Tensor):
    thread, shared = cute.arch.thread_idx()[0], cutlass.AddressSpace.smem
    tile, full = (
        cutlass.Array(cutlass.Float32, 64, space=shared, alignment=128),
        cutlass.Array(cutlass.Int64, 1, space=shared),
    )
    if thread == 0:
        primitives.mbarrier_init(full, 1)
        primitives.mbarrier_arrive_expect_tx(full, 256)
        primitives.cp_async_bulk_tensor_shared_cta_global(tile, x_map.get_ptr(), (cutlass.Int32(0),) * 2, full)
    cute.arch.sync_threads()
    while not primitives.mbarrier_try_wait_parity(full, cutlass.Int32(0)):
        pass
    y[thread] = tile[63 - thread]


@cute.jit
def reverse_tile(x: cute.Tensor, y: cute.Tensor):
    """Its host code calls cuTensorMapEncodeTiled, where the DSL's TMA atoms write their maps themselves."""
    x_map = cuda.create_tensor_map_tiled(
        global_address=x.iterator.toint(),
        dtype=cutlass.Float32,
        global_dims=[16, 4],
        global_strides=[4],
        box_dims=[16, 4],
    )
    reverse_tile_kernel(x_map, y).launch(grid=(1, 1, 1), block=(64, 1, 1))
