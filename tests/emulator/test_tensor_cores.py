"""Matrix products built from the DSL's own atoms, so CUTLASS's layouts, swizzles and descriptors are the oracle."""

import cutlass
import cutlass.cute as cute
import cutlass.utils.blackwell_helpers as blackwell
import pytest
import torch
from cutlass import Constexpr, Float32
from cutlass.cute.nvgpu import cpasync, tcgen05, warp
from support.ptx import await_phase, run
from test_known_faults import ALLOCATE, COMMIT, FREE, INIT

import warpsmith

N = 32


@cute.kernel
def tcgen05_kernel(mma, load_a, a, load_b, b, c, a_layout, b_layout, dtype: Constexpr, read_op: Constexpr):
    thread, smem = cute.arch.thread_idx()[0], cutlass.memory.SmemAllocator()
    barriers, holder = smem.allocate_array(cutlass.Int64, 2), smem.allocate_array(cutlass.Int32, 1)
    sa, sb = [smem.allocate_tensor(dtype, each.outer, 1024, each.inner) for each in (a_layout, b_layout)]
    if thread == 0:
        cute.arch.mbarrier_init(barriers, 1)
        cute.arch.mbarrier_init(barriers + 1, 1)
    if thread < 32:
        cute.arch.alloc_tmem(N, holder)
    cute.arch.sync_threads()
    tmem = cute.arch.retrieve_tmem_ptr(Float32, 16, holder)
    m, k, own = c.shape[0], cute.size(sa) // c.shape[0], mma.get_slice(0)
    acc = cute.make_tensor(tmem, mma.make_fragment_C(mma.partition_shape_C((m, N))).layout)
    ga, gb = own.partition_A(cute.local_tile(a, (m, k), (0, 0))), own.partition_B(cute.local_tile(b, (N, k), (0, 0)))
    if thread < 32:
        with cute.arch.elect_one():
            cute.arch.mbarrier_arrive_and_expect_tx(barriers, (m + N) * k * dtype.width // 8)
        for atom, source, stage in ((load_a, ga, sa), (load_b, gb, sb)):
            grouped = cute.group_modes(stage, 0, 3), cute.group_modes(source, 0, 3)
            to, start = cpasync.tma_partition(atom, 0, cute.make_layout(1), *grouped)
            cute.copy(atom, start, to[None, 0], tma_bar_ptr=barriers)
        cute.arch.mbarrier_wait(barriers, 0)
        fa, fb = mma.make_fragment_A(sa), mma.make_fragment_B(sb)
        for step in cutlass.range_constexpr(cute.size(fa, mode=[2])):
            mma.set(tcgen05.Field.ACCUMULATE, step > 0)
            cute.gemm(mma, acc, fa[None, None, step, 0], fb[None, None, step, 0], acc)
        with cute.arch.elect_one():
            tcgen05.commit(barriers + 1)
    cute.arch.mbarrier_wait(barriers + 1, 0)
    read = tcgen05.make_tmem_copy(cute.make_copy_atom(read_op, Float32), acc)
    mine = read.get_slice(thread).partition_D(own.partition_C(c))
    values = cute.make_rmem_tensor(mine.shape, Float32)
    cute.copy(read, read.get_slice(thread).partition_S(acc), values)
    cute.arch.fence_view_async_tmem_load()
    mine.store(values.load())
    cute.arch.sync_threads()
    if thread < 32:
        cute.arch.dealloc_tmem(tmem, N)


@cute.jit
def tcgen05_product(a, b, c, k: Constexpr, dtype: Constexpr, read_op: Constexpr, stream):
    tile = (c.shape[0], N, k)
    majors = [cutlass.tensor_utils.LayoutEnum.from_tensor(each).mma_major_mode() for each in (a, b)]
    mma = blackwell.make_trivial_tiled_mma(dtype, dtype, *majors, Float32, tcgen05.CtaGroup.ONE, tile[:2])
    a_layout, b_layout = (
        make(mma, tile, dtype, 1) for make in (blackwell.make_smem_layout_a, blackwell.make_smem_layout_b)
    )
    op, inner = cpasync.CopyBulkTensorTileG2SOp(), dtype if dtype is cutlass.TFloat32 else None
    load_a = cute.nvgpu.make_tiled_tma_atom_A(op, a, cute.select(a_layout, [0, 1, 2]), tile, mma, internal_type=inner)
    load_b = cute.nvgpu.make_tiled_tma_atom_B(op, b, cute.select(b_layout, [0, 1, 2]), tile, mma, internal_type=inner)
    kernel = tcgen05_kernel(mma, *load_a, *load_b, c, a_layout, b_layout, dtype, read_op)
    kernel.launch(grid=(1, 1, 1), block=(128, 1, 1), stream=stream)


def small_integers(rows, columns, dtype, transposed=False):
    values = torch.randint(-7, 8, (rows, columns), generator=torch.Generator().manual_seed(rows)).to(dtype)
    return values.T.contiguous().T if transposed else values


@pytest.mark.parametrize(
    ("dtype", "element", "m", "k", "transposed", "read_op"),
    [
        (torch.bfloat16, cutlass.BFloat16, 128, 64, False, tcgen05.Ld32x32bOp(tcgen05.Repetition.x32)),
        (torch.bfloat16, cutlass.BFloat16, 128, 32, True, tcgen05.Ld16x256bOp(tcgen05.Repetition.x2)),
        (torch.float16, cutlass.Float16, 64, 32, False, tcgen05.Ld16x128bOp(tcgen05.Repetition.x4)),
        (torch.float8_e4m3fn, cutlass.Float8E4M3FN, 64, 32, False, tcgen05.Ld16x64bOp(tcgen05.Repetition.x8)),
        (torch.float8_e5m2, cutlass.Float8E5M2, 128, 128, True, tcgen05.Ld32x32bOp(tcgen05.Repetition.x4)),
        (torch.float32, cutlass.TFloat32, 128, 32, False, tcgen05.Ld32x32bOp(tcgen05.Repetition.x8)),
    ],
    ids=["128B swizzle", "MN-major", "64B swizzle", "32B swizzle", "MN-major FP8", "tf32"],
)
def test_tcgen05_on_tiles_that_overhang_their_tensors(dtype, element, m, k, transposed, read_op):
    a, b = small_integers(m - 16, k - 16, dtype, transposed), small_integers(N, k - 16, dtype, transposed)
    c, gpu = torch.full((m, N), torch.nan), warpsmith.Emulator()
    gpu.launch(tcgen05_product, a, b, c, k, element, read_op)
    assert str(gpu.run()) == "clean"
    assert torch.equal(c[: m - 16], a.float() @ b.float().T) and not c[m - 16 :].any()


@cute.kernel
def warp_kernel(mma, a, b, c, transposed: Constexpr):
    lane, smem = cute.arch.thread_idx()[0], cutlass.memory.SmemAllocator()
    sa, sb, sc = [smem.allocate_tensor(each.element_type, each.layout, 16) for each in (a, b, c)]
    for i in range(lane, cute.size(a), 32):
        sa[i], sb[i] = a[i], b[i]
    cute.arch.sync_warp()
    own, load = mma.get_slice(lane), cute.make_copy_atom(warp.LdMatrix8x8x16bOp(transposed, 4), a.element_type)
    fa, fb = mma.make_fragment_A(own.partition_A(sa)), mma.make_fragment_B(own.partition_B(sb))
    for copy, source, fragment in (
        (cute.make_tiled_copy_A(load, mma), sa, fa),
        (cute.make_tiled_copy_B(load, mma), sb, fb),
    ):
        cute.copy(copy, copy.get_slice(lane).partition_S(source), copy.get_slice(lane).retile(fragment))
    acc = cute.make_rmem_tensor(mma.partition_shape_C(c.shape), Float32)
    acc.fill(1.0)
    cute.gemm(mma, acc, fa, fb, acc)
    halves = cute.make_rmem_tensor(acc.shape, c.element_type)
    halves.store(acc.load().to(c.element_type))
    store = cute.make_tiled_copy_C(cute.make_copy_atom(warp.StMatrix8x8x16bOp(transposed, 4), c.element_type), mma)
    cute.copy(store, store.get_slice(lane).retile(halves), store.get_slice(lane).partition_D(sc))
    cute.arch.sync_warp()
    for i in range(lane, cute.size(c), 32):
        c[i] = sc[i]


@cute.jit
def warp_product(a, b, c, transposed: Constexpr, stream):
    mma = cute.make_tiled_mma(warp.MmaF16BF16Op(a.element_type, Float32, (16, 8, 16)), permutation_mnk=(16, 16, 16))
    warp_kernel(mma, a, b, c, transposed).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)


@pytest.mark.parametrize(("dtype", "transposed"), [(torch.float16, False), (torch.bfloat16, True)])
def test_ldmatrix_mma_and_stmatrix(dtype, transposed):
    a, c = small_integers(32, 48, dtype, transposed), small_integers(32, 32, dtype, transposed)
    b, gpu = a.roll(5, 1).T.contiguous().T if transposed else a.roll(5, 1), warpsmith.Emulator(arch="sm_90a")
    gpu.launch(warp_product, a, b, c, transposed)
    assert str(gpu.run()) == "clean"
    assert torch.equal(c, (1 + a.float() @ b.float().T).to(dtype))


def test_fp4_that_a_copy_widens_gives_the_product_that_it_gives_from_shared_memory():
    """128 rows of 32 values, each 16 followed by padding. B is the first 8 rows' bytes, as E4M3."""
    mma = "@%first tcgen05.mma.cta_group::1.kind::f8f6f4 [%r9+{}], {}, %d7, 0x8020290, 0;"
    body = f"""{INIT.format(1)} {ALLOCATE} mad.lo.u32 %r0, %t, 32, %s; mul.lo.u32 %r1, %t, 0x9E3779B1; and.b32 %r1, %r1, 0xB7B7B7B7;
st.shared.v4.u32 [%r0+1024], {{%r1, 0x32, 0, 0}}; st.shared.v4.u32 [%r0+1040], {{0x3121, %r1, 0, 0}}; fence.proxy.async; bar.sync 0;
add.u32 %r8, %s, 1024; shr.u32 %r8, %r8, 4; or.b32 %r8, %r8, 0x80000; mov.b64 %d7, {{%r8, 0x4010}};
@%first tcgen05.cp.cta_group::1.128x256b.b8x16.b4x16_p64 [%r9+16], %d7; {mma.format(0, "%d7")} {mma.format(8, "[%r9+16]")} {COMMIT} {await_phase("%s", 0)}
shl.b32 %r1, %warp, 21; add.u32 %r1, %r1, %r9; mad.wide.u32 %d0, %t, 16, %a;
{"".join(f"tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%r{2 + i}}}, [%r1+{8 * i}];" for i in range(3))} tcgen05.wait::ld.sync.aligned;
st.global.v4.u32 [%d0], {{%r2, %r3, %r4, 0}}; {FREE}"""
    bench = run(body, threads=128, shared=8192)
    direct, copied, widened, _ = bench.a[:512].reshape(128, 4).T
    assert bench.findings == [] and len(set(direct)) > 8 and list(direct) == list(copied)
    assert widened[1] == 0x0C040804  # row 1 begins with the codes 1, 2, 1 and 3
