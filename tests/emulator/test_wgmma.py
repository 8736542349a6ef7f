"""Hopper's warpgroup MMA: its numbers, on the DSL's own layouts, and its rules."""

import cutlass
import cutlass.cute as cute
import cutlass.utils.hopper_helpers as hopper
import pytest
import torch
from cutlass import Constexpr, Float32
from cutlass.cute.nvgpu import warpgroup
from support.ptx import Bench
from test_known_faults import TILE, build, check
from test_tensor_cores import small_integers

import warpsmith


@cute.kernel
def product_kernel(mma, a, b, c, a_layout, b_layout, from_registers: Constexpr):
    thread, smem = cute.arch.thread_idx()[0], cutlass.memory.SmemAllocator()
    sa, sb = [
        smem.allocate_tensor(a.element_type, each.outer, 1024, each.inner)[None, None, 0]
        for each in (a_layout, b_layout)
    ]
    for source, stage in ((a, sa), (b, sb)):
        for i in range(thread, cute.size(source), 128):
            stage[i] = source[i]
    cute.arch.fence_proxy("async.shared", space="cta")
    cute.arch.sync_threads()
    group, own = mma.get_slice(0), mma.get_slice(thread)
    if cutlass.const_expr(from_registers):
        fa = mma.make_fragment_A(mma.partition_shape_A(a.shape))
        fa.store(own.partition_A(a).load())
    else:
        fa = mma.make_fragment_A(group.partition_A(sa))
    fb, acc = mma.make_fragment_B(group.partition_B(sb)), cute.make_rmem_tensor(own.partition_C(c).shape, Float32)
    acc.fill(1.0)
    mma.set(warpgroup.Field.ACCUMULATE, True)
    warpgroup.fence()
    cute.gemm(mma, acc, fa, fb, acc)
    warpgroup.commit_group()
    warpgroup.wait_group(0)
    own.partition_C(c).store(acc.load())


@cute.jit
def product(a, b, c, from_registers: Constexpr, stream):
    dtype, tile = a.element_type, (*c.shape, a.shape[1])
    orders = [cutlass.tensor_utils.LayoutEnum.from_tensor(each) for each in (a, b)]
    source = warpgroup.OperandSource.RMEM if from_registers else warpgroup.OperandSource.SMEM
    majors = [each.sm90_mma_major_mode() for each in orders]
    mma = hopper.make_trivial_tiled_mma(dtype, dtype, *majors, Float32, (1, 1, 1), c.shape, source)
    layouts = hopper.make_smem_layout_a(orders[0], tile, dtype, 1), hopper.make_smem_layout_b(orders[1], tile, dtype, 1)
    product_kernel(mma, a, b, c, *layouts, from_registers).launch(grid=(1, 1, 1), block=(128, 1, 1), stream=stream)


@pytest.mark.parametrize(
    ("dtype", "k", "transposed", "from_registers"),
    [
        (torch.bfloat16, 64, False, False),
        (torch.float16, 32, True, False),
        (torch.float16, 16, False, True),
        (torch.float8_e4m3fn, 64, False, False),
    ],
    ids=["128B swizzle", "MN-major", "A in registers", "FP8"],
)
def test_its_product(dtype, k, transposed, from_registers):
    a, b = small_integers(64, k, dtype, transposed), small_integers(48, k, dtype, transposed)
    c, gpu = torch.empty(64, 48), warpsmith.Emulator("sm_90a")
    gpu.launch(product, a, b, c, from_registers)
    assert str(gpu.run()) == "clean"
    assert torch.equal(c, 1 + a.float() @ b.float().T)


FILL = f"{TILE} fence.proxy.async; bar.sync 0;"
ZERO = "add.u32 %r8, %s, 1024; shr.u32 %r8, %r8, 4; mov.b64 %d7, {%r8, 0}; " + " ".join(
    f"cvt.rn.f32.u32 %r{i}, %t;" for i in range(4)
)
FENCE, COMMIT, WAIT = (
    f"wgmma.{each};" for each in ("fence.sync.aligned", "commit_group.sync.aligned", "wait_group.sync.aligned 0")
)
MMA = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, %d7, %d7, 1, 1, 1, 0, 0;"
USE = "st.global.u32 [%mine], %r0;"
FAULTS = {
    "no wait": (f"{FILL} {ZERO} {FENCE} {MMA} {COMMIT} <<{WAIT}||>>\n{USE} {WAIT}", ("wgmma", 1, 2)),
    "no commit": (f"{FILL} {ZERO} {FENCE} {MMA} <<{COMMIT}||>> {WAIT}\n{USE} {COMMIT} {WAIT}", ("wgmma", 1, 2)),
    "a wait that leaves the group out": (
        f"{FILL} {ZERO} {FENCE} {MMA} {COMMIT} wgmma.wait_group.sync.aligned <<0||1>>;\n{USE} {WAIT}",
        ("wgmma", 1, 2),
    ),
    "accumulators written after the fence": (
        f"{FILL} {FENCE} {ZERO} <<{FENCE}||>>\n{MMA} {COMMIT} {WAIT} {USE}",
        ("wgmma", 1, 2),
    ),
    "no proxy fence": (
        f"{TILE} <<fence.proxy.async;||>> bar.sync 0;\n{ZERO} {FENCE} {MMA} {COMMIT} {WAIT} {USE}",
        ("proxy", 1, 2),
    ),
    "a stage refilled before the wait": (
        f"{FILL} {ZERO} {FENCE} {MMA} {COMMIT} <<{WAIT}||>> bar.sync 0;\nst.shared.u32 [%smine+1024], 1; {WAIT} {USE}",
        ("race", 1, 2),
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_its_rules(name):
    body, error = FAULTS[name]
    check(lambda faulty: Bench().launch(build(body, faulty), threads=128, arch="sm_90a").run(), error)
