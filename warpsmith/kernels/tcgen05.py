"""Blackwell's tensor cores: block-scaled and BF16 MMAs from shared memory into tensor memory.

An address in tensor memory is an Int32, with the row in its upper half and the column in its lower. The DSL builds the
descriptors. The instructions are PTX, since its own take tensors or typed pointers in place of such addresses.
"""

import cutlass.cute as cute
from cutlass import BFloat16, Float4E2M1FN, Float8E4M3FN, Float32, Int32, Int64
from cutlass.cute import Pointer
from cutlass.experimental.primitives import Tcgen05InstrDesc, Tcgen05MxInstrDesc, Tcgen05SmemDesc, Tcgen05SmemSwizzle

from warpsmith.kernels.ptx import asm, registers
from warpsmith.kernels.tracing import Index, at_call_site

_E8M0_SCALES = 1


@at_call_site
def smem_descriptor(start: Pointer, group_bytes: int, swizzled: bool) -> Int64:
    """Of a K-major matrix, with `group_bytes` from each 8 rows to the next. Adding 1 moves its start by 16 bytes."""
    layout = Tcgen05SmemSwizzle.SWIZZLE_128B if swizzled else Tcgen05SmemSwizzle.NONE
    built = Tcgen05SmemDesc.build(start.toint(), leading_byte_offset=16, stride_byte_offset=group_bytes, layout=layout)
    return Int64(built.ir_value())


def fp4_fp8_descriptor(scale_byte: int) -> Int32:
    """The instruction descriptor of `mma_fp4_fp8`."""
    built = Tcgen05MxInstrDesc.build(
        a_dtype=Float4E2M1FN,
        b_dtype=Float8E4M3FN,
        m_dim=128,
        n_dim=8,
        scale_format=_E8M0_SCALES,
        a_sf_id=scale_byte,
        b_sf_id=scale_byte,
    )
    return Int32(built.ir_value())


@at_call_site
def copy_scales(to: Int32, descriptor: Int64) -> None:
    """32 rows of 16 bytes go to 4 columns in each quarter of tensor memory. One thread calls it."""
    asm("tcgen05.cp.cta_group::1.32x128b.warpx4 [$0], $1;", [], to, descriptor)


@at_call_site
def mma_fp4_fp8(total: Int32, a: Int64, b: Int64, scales: tuple[Int32, Int32], scale_byte: int, adds: Index) -> None:
    """128 x 8 x 32 of MXFP4 by MXFP8. It overwrites `total` if `adds` is 0. One thread calls it."""
    code = "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [$0], $1, $2, $3, [$4], [$5], adds;"
    operands = total, a, b, fp4_fp8_descriptor(scale_byte), *scales, Int32(adds)
    asm(f"{{ .reg .pred adds; setp.ne.b32 adds, $6, 0; {code} }}", [], *operands)


@at_call_site
def copy_rows(to: Int32, descriptor: Int64) -> None:
    """128 rows of 32 bytes go to 8 columns of tensor memory, as `mma_bf16` takes them. One thread calls it."""
    asm("tcgen05.cp.cta_group::1.128x256b [$0], $1;", [], to, descriptor)


@at_call_site
def mma_bf16(total: Int32, a: Int64 | Int32, b: Int64, n: int, adds: Index, m: int = 64) -> None:
    """m x n x 16, as `mma_fp4_fp8`. `a` is a descriptor, or an address in tensor memory.

    With an `m` of 64, each quarter of tensor memory gets 16 rows of the result, in its first lanes.
    """
    built = Tcgen05InstrDesc.build(a_dtype=BFloat16, b_dtype=BFloat16, c_dtype=Float32, m_dim=m, n_dim=n)
    code = f"tcgen05.mma.cta_group::1.kind::f16 [$0], {'[$1]' if isinstance(a, Int32) else '$1'}, $2, $3, adds;"
    operands = total, a, b, Int32(built.ir_value()), Int32(adds)
    asm(f"{{ .reg .pred adds; setp.ne.b32 adds, $4, 0; {code} }}", [], *operands)


@at_call_site
def load_columns(address: Int32, count: int) -> list[Float32]:
    """Each lane gets `count` columns of its own row of tensor memory. It has the fence after a wait."""
    code = f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {registers(0, count)}, [${count}];"
    return asm(f"tcgen05.fence::after_thread_sync; {code} tcgen05.wait::ld.sync.aligned;", [Float32] * count, address)


@at_call_site
def fence_before_sync() -> None:
    """Keeps this thread's earlier tcgen05 operations ahead of its next arrival at a barrier."""
    asm("tcgen05.fence::before_thread_sync;", [])


@at_call_site
def fence_after_sync() -> None:
    """Keeps this thread's later tcgen05 operations behind its last wait."""
    asm("tcgen05.fence::after_thread_sync;", [])


@at_call_site
def allocate_columns(sAddress: Pointer, columns: int) -> None:
    """One warp calls it, for the block's only allocation. The next block on this SM may then make its own."""
    cute.arch.alloc_tmem(columns, sAddress)
    cute.arch.relinquish_tmem_alloc_permit()


@at_call_site
def free_columns(address: Int32, count: int) -> None:
    """The warp that called `cute.arch.alloc_tmem` calls it."""
    asm(f"tcgen05.dealloc.cta_group::1.sync.aligned.b32 $0, {count};", [], address)
