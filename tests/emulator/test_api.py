import inspect

import cutlass
import cutlass.cute as cute
import pytest
import torch

import warpsmith


@cute.kernel
def reverse_kernel(x: cute.Tensor, y: cute.Tensor, factor, barrier: cutlass.Constexpr):
    thread, row = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    staged = cutlass.memory.SmemAllocator().allocate_tensor(x.element_type, cute.make_layout(64))
    staged[thread] = x[row, thread]  # write
    if cutlass.const_expr(barrier):
        cute.arch.sync_threads()
    y[row, thread] = (staged[63 - thread] * factor).to(y.element_type)  # read


@cute.jit
def reverse(x: cute.Tensor, y: cute.Tensor, factor: cutlass.Float32, barrier: cutlass.Constexpr, stream):
    reverse_kernel(x, y, factor, barrier).launch(
        grid=(x.shape[0], 1, 1), block=(64, 1, 1), stream=stream, min_blocks_per_mp=2
    )


@cute.kernel
def ring_kernel(data, flags_address: cutlass.Int64, out, rank: cutlass.Int32, scope: cutlass.Constexpr):
    flags = cute.make_ptr(cutlass.Int32, flags_address, cutlass.AddressSpace.gmem)
    data[rank] = rank + 10
    cute.arch.store(flags + rank, cutlass.Int32(1), sem="release", scope=scope)
    seen = cutlass.Int32(0)
    while seen == 0:
        seen = cute.arch.load(flags + (rank + 1) % 3, cutlass.Int32, sem="acquire", scope=scope)
    out[rank] = data[(rank + 1) % 3]


@cute.jit
def ring(pair, flags_address: cutlass.Int64, rank: cutlass.Int32, scope: cutlass.Constexpr, stream):
    ring_kernel(pair[0], flags_address, pair[1], rank, scope).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


@cute.kernel
def maths_kernel(x, y):
    i = cute.arch.thread_idx()[0]
    m = cute.math
    y[0, i], y[1, i], y[2, i], y[3, i], y[4, i] = m.exp(x[i]), m.log(x[i]), m.tanh(x[i]), m.sin(x[i] * 1e6), m.erf(x[i])


@cute.jit
def maths(x, y, stream):
    maths_kernel(x, y).launch(grid=(1, 1, 1), block=(64, 1, 1), stream=stream)


@pytest.mark.parametrize("arch", ["sm_103a", "sm_100a", "sm_90a"])
def test_views_hold_the_results_of_launches_in_order(arch):
    storage = torch.randn(3, 80).bfloat16()
    x, y, z = storage[:, 8:72], torch.zeros(3, 64).bfloat16(), torch.zeros(3, 64)
    gpu = warpsmith.Emulator(arch=arch)
    gpu.launch(reverse, x, y, 2.0, True)
    gpu.launch(reverse, y, z, 0.25, True)
    report = gpu.run()
    assert (report.verdict, report.findings) == ("clean", [])
    assert torch.equal(y, 2 * x.flip(1)) and torch.equal(z, x.float() / 2)


def test_a_race_names_both_lines():
    gpu = warpsmith.Emulator()
    gpu.launch(reverse, torch.randn(1, 64), torch.zeros(1, 64), 1.0, False)
    report = gpu.run()
    lines = inspect.getsource(inspect.getmodule(test_a_race_names_both_lines)).split("\n")
    race = next(finding for finding in report.findings if finding.kind == "race")
    assert (report.verdict, race.severity) == ("unsafe", "error")
    assert {(file, lines[line - 1].split("# ")[1]) for file, line in race.locations} == {
        (__file__, "write"),
        (__file__, "read"),
    }
    assert "staged[thread] = x[row, thread]" in str(report)


@pytest.mark.parametrize(("scope", "verdict"), [("sys", "clean"), ("gpu", "unsafe")])
def test_ranks_run_side_by_side_on_peer_memory(scope, verdict):
    data, flags, out = (torch.zeros(3, dtype=torch.int32) for _ in range(3))
    gpu = warpsmith.Emulator(ranks=3)
    for rank in range(3):
        gpu.launch(ring, (data, out), gpu.address(flags), rank, scope, rank=rank)
    assert gpu.run(schedule_seed=3).verdict == verdict
    assert out.tolist() == [11, 12, 10]


def test_the_compilers_own_maths_library():
    x, y = torch.rand(64) * 3 + 0.1, torch.zeros(5, 64)
    gpu = warpsmith.Emulator()
    gpu.launch(maths, x, y)
    assert str(gpu.run()) == "clean"
    torch.testing.assert_close(
        y, torch.stack([x.exp(), x.log(), x.tanh(), (x * 1e6).sin(), x.erf()]), rtol=1e-6, atol=1e-7
    )


def test_a_spent_budget_is_incomplete():
    gpu = warpsmith.Emulator()
    gpu.launch(reverse, torch.randn(9, 64), torch.zeros(9, 64), 1.0, True)
    assert gpu.run(max_instructions=10).verdict == "incomplete"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: warpsmith.Emulator(arch="sm_103"), "did you mean 'sm_103a'"),
        (lambda: warpsmith.Emulator(ranks=0), "from 1 to"),
        (lambda: warpsmith.Emulator().launch(reverse, rank=1), "ranks 0 to 0"),
        (lambda: warpsmith.Emulator().launch(reverse, torch.zeros(9)[1:]), "16-byte boundary"),
        (lambda: warpsmith.Emulator().run(), "nothing to run"),
        (lambda: warpsmith.Emulator().multicast([torch.zeros(4), torch.zeros(8)]), "one shape and type"),
        (lambda: warpsmith.Emulator().multicast([torch.zeros(4)] * 2), "own tensor, once"),
        (lambda: warpsmith.Emulator().tensor_map(torch.zeros(4, 5), (4, 4)), "multiples of 16 bytes"),
        (lambda: warpsmith.Emulator().tensor_map(torch.zeros(4, 64), (64, 4), swizzle=64), "exceed the swizzle"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse()


@cute.kernel
def spread_kernel(x, everywhere, rank: cutlass.Int32):
    thread = cute.arch.thread_idx()[0]
    address = (everywhere.iterator + 32 * rank + thread).toint()
    cute.arch.inline_ptx("multimem.st.relaxed.sys.global.f32 [{$r0}], {$r1};", read_only_args=[address, x[thread]])


@cute.jit
def spread(x, everywhere, rank: cutlass.Int32, stream):
    spread_kernel(x, everywhere, rank).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


def test_a_multicast_view_and_its_slices_reach_every_rank():
    gpu, x, boxes = warpsmith.Emulator(ranks=2), torch.randn(2, 32), [torch.zeros(3, 32) for _ in range(2)]
    view = gpu.multicast(boxes)
    assert gpu.address(view[1]) == gpu.address(view) + 128 != gpu.address(boxes[0][1])
    for rank in range(2):
        gpu.launch(spread, x[rank], view[1:], rank, rank=rank)
    assert str(gpu.run()) == "clean"
    assert all(torch.equal(box[1:], x) and not box[0].any() for box in boxes)
    for wrong, kinds in ((boxes[0], ["multicast"]), (view[2:], ["out_of_bounds"])):
        gpu.launch(spread, x[0], wrong, 1)
        assert [finding.kind for finding in gpu.run().findings] == kinds


@cute.kernel
def box_kernel(source, target):
    smem = cutlass.memory.SmemAllocator()
    tile, barrier = (
        smem.allocate_array(cutlass.Float32, 256, byte_alignment=1024),
        smem.allocate_array(cutlass.Int64, 1),
    )
    cute.arch.mbarrier_init(barrier, 1)
    cute.arch.mbarrier_arrive_and_expect_tx(barrier, 1024)
    load = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [{$r0}], [{$r1}, {-4, 2}], [{$r2}];"
    cute.arch.inline_ptx(load, read_only_args=[tile.toint(), source.iterator.toint(), barrier.toint()])
    cute.arch.mbarrier_wait(barrier, 0)
    store = "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [{$r0}, {0, 0}], [{$r1}];"
    cute.arch.inline_ptx(store, read_only_args=[target.iterator.toint(), tile.toint()])
    cute.arch.cp_async_bulk_commit_group()
    cute.arch.cp_async_bulk_wait_group(0)


@cute.jit
def add_box(source, target, stream):
    box_kernel(source, target).launch(grid=(1, 1, 1), block=(1, 1, 1), stream=stream)


@pytest.mark.parametrize(("swizzle", "fill"), [(0, 0.0), (128, torch.nan)])
def test_tensor_maps_fill_loads_and_clip_stores(swizzle, fill):
    gpu, x, y = warpsmith.Emulator(), torch.randn(7, 40)[:, :24], torch.ones(8, 28)
    source = gpu.tensor_map(x, (32, 8), swizzle=swizzle, fill_nan=fill != 0)
    gpu.launch(add_box, source, gpu.tensor_map(y, (32, 8), swizzle=swizzle))
    assert str(gpu.run()) == "clean"
    torch.testing.assert_close(y, 1 + torch.nn.functional.pad(x[2:], (4, 0, 0, 3), value=fill), equal_nan=True)
