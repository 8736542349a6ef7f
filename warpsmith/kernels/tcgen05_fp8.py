"""Blackwell's dense E4M3 MMA, with either operand transposed, and pairs of E4M3 terms that are as exact as a BF16.

A value x under 448 becomes high = e4m3(x) and low = e4m3(16 (x - high)). Each term is a column of the MMA's second
operand, and `joined` puts the two sums together again. Addresses in tensor memory are those of `tcgen05`.
"""

from cutlass import Float8E4M3FN, Float32, Int32, Int64
from cutlass.cute import Pointer
from cutlass.experimental.primitives import Tcgen05InstrDesc, Tcgen05SmemDesc, Tcgen05SmemSwizzle

from warpsmith.kernels.ptx import asm, registers
from warpsmith.kernels.tracing import Index, at_call_site

DEPTH = 32  # of one MMA
_SWIZZLES = {16: Tcgen05SmemSwizzle.NONE, 64: Tcgen05SmemSwizzle.SWIZZLE_64B, 128: Tcgen05SmemSwizzle.SWIZZLE_128B}
_COLUMNS_SHIFT = 17 - 3  # an instruction descriptor has N / 8 from bit 17 on
_SIXTEENS, _SIXTEENTHS = 0x4C004C00, 0x2C002C00  # pairs of FP16


@at_call_site
def matrix_descriptor(start: Pointer, row_bytes: int, stride_bytes: int, leading_bytes: int = 16) -> Int64:
    """Of rows of 16 bytes, or swizzled ones of 64 or 128. Adding 1 moves its start by 16 bytes.

    `stride_bytes` lead from 8 rows to the next 8. For a transposed matrix with rows of 16 bytes, `leading_bytes` do,
    and `stride_bytes` lead to the next 16 columns.
    """
    offsets = {"leading_byte_offset": leading_bytes, "stride_byte_offset": stride_bytes}
    return Int64(Tcgen05SmemDesc.build(start.toint(), layout=_SWIZZLES[row_bytes], **offsets).ir_value())


@at_call_site
def instruction_descriptor(columns: Index, transposed: bool) -> Int32:
    """For 128 rows, and a multiple of 16 columns. If `transposed`, each row in shared memory is one step of K."""
    types = {"a_dtype": Float8E4M3FN, "b_dtype": Float8E4M3FN, "c_dtype": Float32}
    built = Tcgen05InstrDesc.build(**types, m_dim=128, a_major=int(transposed), b_major=int(transposed))
    return Int32(built.ir_value()) | Int32(columns) << _COLUMNS_SHIFT


@at_call_site
def mma_e4m3(total: Int32, a: Int64, b: Int64, instruction: Int32, adds: Index) -> None:
    """It overwrites `total` if `adds` is 0. One thread calls it."""
    code = "tcgen05.mma.cta_group::1.kind::f8f6f4 [$0], $1, $2, $3, adds;"
    asm(f"{{ .reg .pred adds; setp.ne.b32 adds, $4, 0; {code} }}", [], total, a, b, instruction, Int32(adds))


@at_call_site
def load_runs(addresses: list[Int32], count: int) -> list[list[Float32]]:
    """Each lane gets `count` columns of its row from every address. The loads share one wait."""
    total = len(addresses) * count
    form = f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32"
    loads = " ".join(f"{form} {registers(i * count, count)}, [${total + i}];" for i in range(len(addresses)))
    values = asm(f"{loads} tcgen05.wait::ld.sync.aligned;", [Float32] * total, *addresses)
    return [values[first : first + count] for first in range(0, total, count)]


@at_call_site
def store_runs(addresses: list[Int32], runs: list[list[Float32]]) -> None:
    """The reverse of `load_runs`."""
    for address, run in zip(addresses, runs, strict=True):
        asm(f"tcgen05.st.sync.aligned.32x32b.x{len(run)}.b32 [$0], {registers(1, len(run))};", [], address, *run)
    asm("tcgen05.wait::st.sync.aligned;", [])


@at_call_site
def two_terms(first: Float32, second: Float32) -> Int32:
    """Four bytes: the high terms of both values, and then their low terms."""
    code = """{ .reg .b32 x, y; .reg .b16 high, low;
        cvt.rn.f16x2.f32 x, $2, $1; cvt.rn.satfinite.e4m3x2.f16x2 high, x; cvt.rn.f16x2.e4m3x2 y, high;
        sub.f16x2 x, x, y; mul.f16x2 x, x, $3; cvt.rn.satfinite.e4m3x2.f16x2 low, x; mov.b32 $0, {high, low}; }"""
    return asm(code, [Int32], Float32(first), Float32(second), _SIXTEENS, pure=True)[0]


@at_call_site
def term_values(terms: Int32) -> list[Float32]:
    """The two values that a result of `two_terms` stands for."""
    code = """{ .reg .b32 x, y; .reg .b16 a, b;
        mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 x, a; cvt.rn.f16x2.e4m3x2 y, b; fma.rn.f16x2 x, y, $3, x;
        mov.b32 {a, b}, x; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"""
    return asm(code, [Float32] * 2, terms, _SIXTEENTHS, pure=True)


@at_call_site
def joined(sums: list[Float32]) -> list[Float32]:
    """Of columns in the order of `two_terms`: a sum for each value."""
    return [sums[i] + sums[i + 2] * (1 / 16) for i in range(len(sums)) if i % 4 < 2]
