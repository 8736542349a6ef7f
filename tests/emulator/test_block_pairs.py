"""tcgen05 with .cta_group::2, where two blocks share one MMA."""

import cutlass
import cutlass.cute as cute
import cutlass.utils.blackwell_helpers as blackwell
import pytest
import torch
from cutlass import Float32
from cutlass.cute.nvgpu import cpasync, tcgen05
from support.ptx import Bench, await_phase
from test_known_faults import CLUSTER_SYNC, INIT, TILE, build, check
from test_tensor_cores import small_integers

import warpsmith

N, K = 64, 64


@cute.kernel
def pair_kernel(mma, load_a, a, load_b, b, c, a_layout, b_layout):
    thread, rank, smem = cute.arch.thread_idx()[0], cute.arch.block_idx()[0], cutlass.memory.SmemAllocator()
    barriers, holder = smem.allocate_array(cutlass.Int64, 2), smem.allocate_array(cutlass.Int32, 1)
    sa, sb = [smem.allocate_tensor(cutlass.Float16, each.outer, 1024, each.inner) for each in (a_layout, b_layout)]
    if thread == 0:
        cute.arch.mbarrier_init(barriers, 1)
        cute.arch.mbarrier_init(barriers + 1, 1)
    if thread < 32:
        cute.arch.alloc_tmem(N, holder, is_two_cta=True)
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()
    tmem, m, own = cute.arch.retrieve_tmem_ptr(Float32, 16, holder), c.shape[0], mma.get_slice(rank)
    acc = cute.make_tensor(tmem, mma.make_fragment_C(mma.partition_shape_C((m, N))).layout)
    ga, gb = own.partition_A(cute.local_tile(a, (m, K), (0, 0))), own.partition_B(cute.local_tile(b, (N, K), (0, 0)))
    if thread < 32:
        for atom, source, stage in ((load_a, ga, sa), (load_b, gb, sb)):  # both signal the first block's mbarrier
            grouped = cute.group_modes(stage, 0, 3), cute.group_modes(source, 0, 3)
            to, start = cpasync.tma_partition(atom, 0, cute.make_layout(1), *grouped)
            cute.copy(atom, start, to[None, 0], tma_bar_ptr=barriers)
        if rank == 0:
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(barriers, (m + N) * K * 2)
            cute.arch.mbarrier_wait(barriers, 0)
            fa, fb = mma.make_fragment_A(sa), mma.make_fragment_B(sb)
            for step in cutlass.range_constexpr(cute.size(fa, mode=[2])):
                mma.set(tcgen05.Field.ACCUMULATE, step > 0)
                cute.gemm(mma, acc, fa[None, None, step, 0], fb[None, None, step, 0], acc)
            with cute.arch.elect_one():
                tcgen05.commit(barriers + 1, 3, tcgen05.CtaGroup.TWO)
    cute.arch.mbarrier_wait(barriers + 1, 0)
    read = tcgen05.make_tmem_copy(cute.make_copy_atom(tcgen05.Ld32x32bOp(tcgen05.Repetition.x8), Float32), acc)
    mine = read.get_slice(thread).partition_D(own.partition_C(c))
    values = cute.make_rmem_tensor(mine.shape, Float32)
    cute.copy(read, read.get_slice(thread).partition_S(acc), values)
    cute.arch.fence_view_async_tmem_load()
    mine.store(values.load())
    cute.arch.cluster_arrive()
    cute.arch.cluster_wait()
    if thread < 32:
        cute.arch.dealloc_tmem(tmem, N, is_two_cta=True)


@cute.jit
def pair_product(a, b, c, stream):
    tile, dtype, major = (c.shape[0], N, K), a.element_type, cute.nvgpu.OperandMajorMode.K
    mma = blackwell.make_trivial_tiled_mma(dtype, dtype, major, major, Float32, tcgen05.CtaGroup.TWO, tile[:2])
    layouts = [make(mma, tile, dtype, 1) for make in (blackwell.make_smem_layout_a, blackwell.make_smem_layout_b)]
    op, cluster = cpasync.CopyBulkTensorTileG2SOp(tcgen05.CtaGroup.TWO), (2, 1, 1, 1)
    load_a = cute.nvgpu.make_tiled_tma_atom_A(op, a, cute.select(layouts[0], [0, 1, 2]), tile, mma, cluster)
    load_b = cute.nvgpu.make_tiled_tma_atom_B(op, b, cute.select(layouts[1], [0, 1, 2]), tile, mma, cluster)
    kernel = pair_kernel(mma, *load_a, *load_b, c, *layouts)
    kernel.launch(grid=(2, 1, 1), cluster=(2, 1, 1), block=(128, 1, 1), stream=stream)


@pytest.mark.parametrize("m", [128, 256])
def test_its_product(m):
    a, b = small_integers(m, K, torch.float16), small_integers(N, K, torch.float16)
    c, gpu = torch.empty(m, N), warpsmith.Emulator()
    gpu.launch(pair_product, a, b, c)
    assert str(gpu.run()) == "clean"
    assert torch.equal(c, a.float() @ b.float().T)


ALLOCATE = (
    "tcgen05.alloc.cta_group::2.sync.aligned.shared::cta.b32 [%s+16], 32; bar.sync 0; ld.shared.u32 %r9, [%s+16];"
)
START = f"setp.eq.and.u32 %p0, %cta, 0, %first; {INIT.format(1)} {ALLOCATE}"
# A 256 x 32 x 16 product of the 128 bytes at %s + 1024, in both blocks, with themselves.
MMA = "add.u32 %r8, %s, 1024; shr.u32 %r8, %r8, 4; mov.b64 %d7, {%r8, 0x4000}; @%p0 tcgen05.mma.cta_group::2.kind::f16 [%r9], %d7, %d7, 0x10080010, 0;"
COMMIT = "mov.b16 %h0, 3; @%p0 tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%s], %h0;"
DONE = await_phase("%s", 0)
READ = "tcgen05.ld.sync.aligned.32x32b.x1.b32 {%r2}, [%r9]; tcgen05.wait::ld.sync.aligned;"
FREE = "tcgen05.dealloc.cta_group::2.sync.aligned.b32 %r9, 32;"
READY = f"{START} {TILE} fence.proxy.async; {CLUSTER_SYNC}"
SECOND = "setp.eq.u32 %p1, %cta, 1;"
FAULTS = {
    "the peer's half is not awaited": (
        f"{START} {CLUSTER_SYNC} {TILE} fence.proxy.async; <<{CLUSTER_SYNC}||bar.sync 0;>>\n{MMA} {COMMIT} {DONE} {CLUSTER_SYNC} {FREE}",
        ("race", 1, 2),
    ),
    "the peer reads before the commit": (
        f"{READY} {MMA} {COMMIT} {SECOND} <<||@%p1 bra S;>> {DONE}\nS: {READ} {DONE} {CLUSTER_SYNC} {FREE}",
        ("race", 1, 2),
    ),
    "the commit leaves the peer out": (
        f"{READY} {MMA} {COMMIT.replace('3;', '<<3||1>>;')}\n{DONE}\nbar.sync 0; {FREE}",
        ("deadlock", 2, 3),
    ),
    "the peer refills its half too early": (
        f"{READY} {MMA} {COMMIT} {SECOND} <<{DONE}||>>\n@%p1 st.shared.u32 [%smine+1024], 1; {DONE} {CLUSTER_SYNC} {FREE}",
        ("race", 1, 2),
    ),
    "only one block allocates": (f"{SECOND} <<||@%p1 ret;>>\n{ALLOCATE} {CLUSTER_SYNC} {FREE}", ("deadlock", 2)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_its_rules(name):
    body, error = FAULTS[name]
    check(lambda faulty: Bench().launch(build(body, faulty), blocks=2, cluster=2).run(), error)


def test_a_block_with_no_peer():
    assert Bench().launch(f"{ALLOCATE} {FREE}").run().errors == {("tensor_memory", 1)}
