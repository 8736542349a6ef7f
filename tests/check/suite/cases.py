"""A user's test suite. A test named test_bad_KIND_* must fail with a finding that has the words for KIND."""

import ctypes

import cutlass
import cutlass.cute as cute
import pytest
import torch
from cuda.bindings import driver, runtime
from cutlass.cute.runtime import from_dlpack, make_fake_compact_tensor, make_fake_stream
from kernels import reverse, reverse_and_record, reverse_tile, reverse_with

assert torch.cuda.is_available()


def current():
    return driver.CUstream(torch.cuda.current_stream().cuda_stream)


@pytest.fixture(scope="module")
def flip():
    """Through TVM-FFI, compiled on fake tensors of any length, and launched on torch's current stream."""
    fake = make_fake_compact_tensor(cutlass.Float32, (cute.sym_int(),))
    stream = make_fake_stream(use_tvm_ffi_env_stream=True)
    return cute.compile(reverse, fake, fake, stream, options="--enable-tvm-ffi")


@pytest.fixture
def tensors():
    made = torch.arange(64.0, device="cuda"), torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda")
    torch.cuda.synchronize()
    return made


def test_device_queries():
    assert torch.cuda.get_device_capability() == (10, 3)
    assert torch.cuda.get_device_properties(0).multi_processor_count == 152
    assert cutlass.utils.HardwareInfo().get_max_active_clusters(8) == 15


def test_tensors_know_where_they_are():
    x = torch.ones(4).cuda()
    assert x.is_cuda and (x + 1).device.type == "cuda" and not x.cpu().is_cuda
    assert torch.empty(4, device="cuda").isnan().all()


def test_a_compiled_launcher(tensors):
    x, y, _ = tensors
    arguments = from_dlpack(x).mark_layout_dynamic(), from_dlpack(y).mark_layout_dynamic(), current()
    cute.compile(reverse, *arguments)(*arguments)
    assert y.tolist() == list(range(63, -1, -1))


def test_torch_operations_between_launches(flip, tensors):
    x, y, z = tensors
    flip(x[:32], y[:32])
    y *= 2
    flip(y, z)
    assert z[32:].tolist() == list(range(0, 64, 2))


def test_bad_barrier_with_no_assertion(tensors):
    reverse(from_dlpack(tensors[0]), from_dlpack(tensors[1]), current(), False)


def test_bad_bounds(flip):
    flip(*(torch.zeros(512, device="cuda") for _ in range(2)))
    torch.cuda.synchronize()


def test_bad_unknown_call():
    with pytest.raises(RuntimeError):
        runtime.cudaMallocManaged(64, 1)


def hand_over(first, second, ordered):
    side = torch.cuda.Stream()
    first()
    if ordered:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        second()
    torch.cuda.current_stream().wait_stream(side)


def test_streams_with_events(flip, tensors):
    x, y, z = tensors
    hand_over(lambda: flip(x, y), lambda: flip(y, z), True)
    hand_over(lambda: z.add_(1), lambda: flip(z, y), True)
    assert torch.equal(y, x.flip(0) + 1)


def test_bad_streams_of_two_kernels(flip, tensors):
    x, y, z = tensors
    hand_over(lambda: flip(x, y), lambda: flip(y, z), False)


def test_bad_streams_of_torch_and_a_kernel(flip, tensors):
    x, y, _ = tensors
    hand_over(lambda: x.add_(1), lambda: flip(x, y), False)


def test_bad_streams_of_a_kernel_and_a_copy_to_the_host(flip, tensors):
    x, y, _ = tensors
    with torch.cuda.stream(torch.cuda.Stream()):
        flip(x, y)
    y.cpu()


def branches(left, right):
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        left()
        with torch.cuda.stream(side):
            right()
        torch.cuda.current_stream().wait_stream(side)
    return graph


def test_a_graph_with_two_branches(flip, tensors):
    x, y, z = tensors
    graph = branches(lambda: flip(x, y), lambda: z.add_(x))
    assert not y.any()
    for _ in range(2):
        x += 1
        graph.replay()
    assert torch.equal(y, x.flip(0)) and torch.equal(z, 2 * x - 1)


def test_bad_streams_in_a_graph(flip, tensors):
    x, y, z = tensors
    branches(lambda: flip(x, y), lambda: flip(y, z)).replay()


def test_ptx_through_the_driver(tensors):
    text = b""".version 8.0
.target sm_90
.address_size 64
.visible .entry put(.param .u64 to, .param .f32 value) {
  .reg .b64 %d; .reg .f32 %f; ld.param.u64 %d, [to]; ld.param.f32 %f, [value]; st.global.f32 [%d], %f; ret;
}\0"""
    _, kernel = driver.cuModuleGetFunction(driver.cuModuleLoadData(text)[1], b"put")
    arguments = (tensors[1][3:].data_ptr(), 2.5), (ctypes.c_void_p, ctypes.c_float)
    assert driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, arguments, 0) == (driver.CUresult.CUDA_SUCCESS,)
    assert driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 1 << 16, 0, arguments, 0) != (driver.CUresult.CUDA_SUCCESS,)
    assert tensors[1][2:5].tolist() == [0, 2.5, 0]


def test_a_product_of_halves_is_summed_as_tensor_cores_do():
    a, b = (
        torch.zeros(3, 40, device="cuda", dtype=torch.bfloat16),
        torch.ones(40, 5, device="cuda", dtype=torch.bfloat16),
    )
    a[0, 0], a[0, 16], a[0, 32] = 2**24, 3, -(2**24)  # the sum of the first two is cut off, where a CPU would round up
    a[1] = torch.arange(40)
    assert (a @ b)[:, 4].tolist() == [2, 780, 0]
    assert torch.equal(torch.nn.functional.linear(a, b.T, b[0]), torch.bmm(a[None], b[None])[0] + 1)


def test_a_tensor_map_that_host_code_encodes(tensors):
    x, y, _ = tensors
    cute.compile(reverse_tile, from_dlpack(x, 16), from_dlpack(y))(from_dlpack(x, 16), from_dlpack(y))
    assert torch.equal(y, x.flip(0))


def test_a_cooperative_launch_that_cannot_be_resident_has_its_own_error(tensors):
    x, y, _ = map(from_dlpack, tensors)
    with pytest.raises(Exception, match="CooperativeLaunchTooLarge"):
        reverse_with(x, y, current(), 10_000)


def test_a_launch_completion_event_orders_what_came_before_the_launch(tensors):
    (x, y, z), started, other = tensors, torch.cuda.Event(), torch.cuda.Stream()
    z.fill_(1)
    reverse_and_record(from_dlpack(x), from_dlpack(y), current(), driver.CUevent(started.cuda_event))
    with torch.cuda.stream(other):
        other.wait_event(started)
        assert z.sum() == 64


def test_bad_streams_after_a_launch_completion_event(tensors):
    (x, y, _), started, other = tensors, torch.cuda.Event(), torch.cuda.Stream()
    reverse_and_record(from_dlpack(x), from_dlpack(y), current(), driver.CUevent(started.cuda_event))
    with torch.cuda.stream(other):
        other.wait_event(started)
        y.add_(1)


def test_a_profiler_runs(flip, tensors):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        flip(*tensors[:2])
    assert tensors[1][0] == 63
