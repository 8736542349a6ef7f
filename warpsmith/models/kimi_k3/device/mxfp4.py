"""Products of an expert's MXFP4 weights, as vLLM stores them, with up to 8 tokens in MXFP8.

A tile is 128 rows of a weight, and a chunk 128 of their columns. On Blackwell one warp calls `fetch_chunk` and another
`multiply_chunk`, in the same order, and the sums land in tensor memory. Hopper has `widened_product`.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32, Int64, Uint8, const_expr, range_constexpr
from cutlass.cute import Pointer, TensorSSA
from cutlass.memory import SmemAllocator
from cutlass.pipeline import PipelineState

from warpsmith.kernels import tcgen05
from warpsmith.kernels.helpers import greatest, load, pack, scalars, store
from warpsmith.kernels.mma import Accumulator, mma
from warpsmith.kernels.pipeline import advanced
from warpsmith.kernels.ptx import asm
from warpsmith.kernels.tma import TensorMap, copy_bytes, copy_tile, make_tensor_map, prefetch_map
from warpsmith.kernels.tracing import Index
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.shapes import LATENT

UNIT, TILE = 8, 128  # tokens of a product; rows of a tile, and columns of a chunk
SCALE_BYTES = 512  # of a chunk
SCALE_COLUMNS = 8  # of tensor memory, for each stage


class Matrix(NamedTuple):
    """One of the two that every expert has, with its padding."""

    tiles: int
    chunks: int


class Weights(NamedTuple):
    w13: Pointer
    w13_scales: Pointer
    w2: Pointer
    w2_scales: Pointer


class Maps(NamedTuple):
    w13: TensorMap
    w2: TensorMap
    w2_end: TensorMap  # the last 128 live columns: a tile of FP4 cannot be narrower, and this one skips the padding


class Ring(NamedTuple):
    """Not a PipelineTmaUmma: its serial init and its extra elections cost an estimated 1% at one row."""

    weights: Pointer  # [stages, 128, 128]: each 16 weights take 8 bytes, then 8 of padding
    scales: Pointer  # [stages, SCALE_BYTES]
    full: Pointer
    empty: Pointer


class Input(NamedTuple):
    codes: Pointer  # [chunks, UNIT, 128] of E4M3, swizzled
    scales: Pointer  # [chunks, UNIT, 16]


class Descriptors(NamedTuple):
    """Of an operand's first chunk in shared memory."""

    codes: Int64
    scales: Int64


class Mmas(NamedTuple):
    """What the warp that issues them keeps."""

    ring: Ring
    weights: Descriptors
    scales: Int32  # in tensor memory


def matrices(padded: int) -> tuple[Matrix, Matrix]:
    return Matrix(2 * padded // TILE, LATENT // TILE), Matrix(LATENT // TILE, padded // TILE)


def make_maps(w13: Pointer, w2: Pointer, experts: int, width: int, padded: int) -> Maps:
    def map_of(weights: Pointer, matrix: Matrix, chunks: int) -> TensorMap:
        shape = Int32(experts * matrix.tiles * TILE), chunks * TILE
        layout = cute.make_layout(shape, stride=(matrix.chunks * TILE, 1))
        codes = cute.recast_ptr(weights, dtype=cutlass.Float4E2M1FN)
        return make_tensor_map(cute.make_tensor(codes, layout), TILE, Uint8)

    first, second = matrices(padded)
    end = map_of(w2 + (width - TILE) // 2, second, 1)
    return Maps(map_of(w13, first, first.chunks), map_of(w2, second, second.chunks), end)


def prefetch_maps(maps: Maps | None) -> None:
    for each in maps or ():
        prefetch_map(each)


def make_ring(smem: SmemAllocator, stages: int, barriers: Pointer) -> Ring:
    """It takes two mbarriers a stage, each for one arrival. With no stages, it still has the memory of one."""
    weights = smem.allocate_array(Uint8, max(1, stages) * TILE * TILE, byte_alignment=1024)
    scales = smem.allocate_array(Uint8, max(1, stages) * SCALE_BYTES, byte_alignment=1024)
    return Ring(weights, scales, barriers, barriers + stages)


def make_input(smem: SmemAllocator, chunks: int) -> Input:
    codes = smem.allocate_array(Uint8, chunks * UNIT * TILE, byte_alignment=1024)
    return Input(codes, smem.allocate_array(Uint8, chunks * UNIT * 16, byte_alignment=16))


@cute.jit
def clear(start: Pointer, size: int, threads: int) -> None:
    for word in range(4 * cute.arch.thread_idx()[0], size // 4, 4 * threads):
        store(cute.recast_ptr(start, dtype=Int32) + word, [Int32(0)] * 4)


def clear_input(x: Input, chunks: int, threads: int) -> None:
    """For the widened product, which runs over the padding too."""
    clear(x.codes, chunks * UNIT * TILE, threads)
    clear(x.scales, chunks * UNIT * 16, threads)


def exponent_for(largest: Int32) -> Int32:
    """From the bits of a magnitude: the E8M0 of the least power of two that brings it within 448."""
    return cutlass.max(((largest + 0x1FFFFF) >> 23) - 8, 0)


def encode(values: TensorSSA, exponent: Int32) -> TensorSSA:
    return (values * ((254 - exponent) << 23).bitcast(Float32)).to(cutlass.Float8E4M3FN).bitcast(Uint8)


@cute.jit
def put(x: Input, token: Int32, column: Int32, codes: TensorSSA, exponent: Int32) -> None:
    row = column // TILE * UNIT + token
    store(x.codes + row * TILE + ((column % TILE) ^ (token * 16)), codes)
    if column % 32 == 0:
        store(x.scales + row * 16 + column % TILE // 32, Uint8(exponent))


@cute.jit
def quantize(x: Input, token: Int32, column: Int32, values: TensorSSA, wanted: cutlass.Boolean) -> None:
    """8 FP32 values in each lane of a whole warp. Four lanes share a scale."""
    largest = cute.arch.warp_reduction_max(greatest(cute.math.absf(values)), threads_in_group=4)
    exponent = exponent_for(largest.bitcast(Int32))
    if wanted:
        put(x, token, column, encode(values, exponent), exponent)


def own_place() -> Int32:
    """A thread has one stored row of a tile. This is that row before the loader's shuffle of each 32."""
    thread = cute.arch.thread_idx()[0]
    return thread % TILE // 32 * 32 + thread % 8 * 4 + thread % 32 // 8


def fetch_chunk(
    source: TensorMap, tile: tuple[Index, Index], gScales: Pointer, ring: Ring, state: PipelineState
) -> None:
    full = ring.full + state.index
    cute.arch.mbarrier_wait(ring.empty + state.index, state.phase)
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(full, TILE * TILE // 2 + SCALE_BYTES)
        copy_bytes(ring.scales + state.index * SCALE_BYTES, gScales, SCALE_BYTES, full, once=True)
    copy_tile(source, ring.weights + state.index * TILE * TILE, TILE, tile, full, once=True)


@cute.jit
def fetch_first(
    g: Weights, maps: Maps, tile: Int32, first: Index, chunks: Index, ring: Ring, state: PipelineState
) -> PipelineState:
    """Some chunks of a tile of w13, which is counted through all the experts."""
    for chunk in cutlass.range(first, first + chunks, unroll=1):
        fetch_chunk(
            maps.w13, (tile, chunk), g.w13_scales + (tile * (LATENT // TILE) + chunk) * SCALE_BYTES, ring, state
        )
        state = advanced(state)
    return state


def fetch_second(g: Weights, maps: Maps, tile: Int32, chunks: int, ring: Ring, state: PipelineState) -> PipelineState:
    """A whole tile of w2."""
    for k in range(chunks):
        source, column = (maps.w2, k) if k < chunks - 1 else (maps.w2_end, 0)
        fetch_chunk(source, (tile, column), g.w2_scales + (tile * chunks + k) * SCALE_BYTES, ring, state)
        state = advanced(state)
    return state


def _describe(codes: Pointer, scales: Pointer, scale_group_bytes: int) -> Descriptors:
    return Descriptors(
        tcgen05.smem_descriptor(codes, 1024, swizzled=True),
        tcgen05.smem_descriptor(scales, scale_group_bytes, swizzled=False),
    )


def describe(x: Input) -> Descriptors:
    return _describe(x.codes, x.scales, 0)  # with no step between groups, the 8 tokens' scales fill all 32 rows


def make_mmas(ring: Ring, scales: Int32) -> Mmas:
    return Mmas(ring, _describe(ring.weights, ring.scales, 128), scales)


@cute.jit
def multiply_chunk(
    m: Mmas, x: Descriptors, chunk: Index, total: Int32, adds: Index, live: int, state: PipelineState
) -> None:
    """The stage's last `live` columns by the first of x's chunk. It overwrites `total` if `adds` is 0."""
    stage = state.index
    scales = m.scales + SCALE_COLUMNS * stage, m.scales + SCALE_COLUMNS * stage + 4
    # Descriptors count 16 bytes. Adding to a fixed one is cheaper than making each from its address.
    a = m.weights.codes + (stage * (TILE * TILE // 16) + (TILE - live) // 16)
    b = x.codes + chunk * (UNIT * TILE // 16)
    cute.arch.mbarrier_wait(m.ring.full + stage, state.phase)
    tcgen05.fence_after_sync()
    with cute.arch.elect_one():
        tcgen05.copy_scales(scales[0], m.weights.scales + stage * (SCALE_BYTES // 16))
        tcgen05.copy_scales(scales[1], x.scales + chunk * UNIT)
        for k in range_constexpr(live // 32):
            tcgen05.mma_fp4_fp8(total, a + 2 * k, b + 2 * k, scales, k, 1 if const_expr(k) else adds)
        cute.nvgpu.tcgen05.commit(m.ring.empty + stage)


@cute.jit
def multiply_first(m: Mmas, x: Descriptors, chunks: Index, total: Int32, state: PipelineState) -> PipelineState:
    """What `fetch_first` has brought."""
    for chunk in cutlass.range(chunks, unroll=1):
        multiply_chunk(m, x, chunk, total, chunk, TILE, state)
        state = advanced(state)
    return state


def multiply_second(
    m: Mmas, x: Descriptors, first: Index, width: int, total: Int32, state: PipelineState
) -> PipelineState:
    """What `fetch_second` has brought, by x's chunks from `first` on."""
    for k, column in enumerate(range(0, width, TILE)):
        multiply_chunk(m, x, first + k, total, k, min(TILE, width - column), state)
        state = advanced(state)
    return state


def commit(mbar: Pointer) -> None:
    """It gets an arrival once the MMAs so far have ended."""
    with cute.arch.elect_one():
        cute.nvgpu.tcgen05.commit(mbar)


def load_sums(total: Int32) -> list[Float32]:
    """This thread's stored row, for each token."""
    return tcgen05.load_columns(total + (cute.arch.thread_idx()[0] % TILE // 32 << 21), UNIT)


@cute.jit
def widened_product(
    weights: Pointer,
    scales: Pointer,
    x: Input,
    tile: Int32,
    first_chunk: Index,
    chunks: Index,
    matrix: Matrix,
    tokens: int,
) -> list[Float32]:
    """Without tensor cores that take FP4, both operands widen to BF16. Lane 4g + c takes block c of each chunk."""
    warp, lane = warp_index() % 4, cute.arch.lane_idx()
    group, block, pitch = lane // 4, lane % 4, matrix.chunks * TILE // 2
    gRows = weights + cutlass.Int64(tile * TILE + 32 * warp + group) * pitch + first_chunk * TILE // 2 + 16 * block
    gScales = scales + (tile * matrix.chunks + first_chunk) * SCALE_BYTES + 16 * group + 4 * warp + block
    rSums = [[Float32(0)] * 4 for _ in range(2)]
    for chunk in cutlass.range(chunks, unroll=4):
        rCodes = [load(gRows + 8 * i * pitch + chunk * TILE // 2, 16).bitcast(Int32) for i in range(4)]
        rScales = [byte(gScales + chunk * SCALE_BYTES + 128 * i) * 0x800080 for i in range(4)]
        x_scale = (byte(x.scales + (chunk * UNIT + group) * 16 + block) << 23).bitcast(Float32)
        for word in range_constexpr(4):
            codes = load(x.codes + (chunk * UNIT + group) * TILE + ((32 * block + 8 * word) ^ (group * 16)), 8)
            values = scalars(codes.bitcast(cutlass.Float8E4M3FN).to(Float32) * x_scale)
            b = scalars(pack([values[j // 2 + j % 2 * 4] for j in range(8)]).to(cutlass.BFloat16).bitcast(Int32))
            for half in range_constexpr(2):
                for k in range_constexpr(2):
                    a = [
                        widened(rCodes[2 * half + j % 2][word], 2 * k + j // 2, rScales[2 * half + j % 2])
                        for j in range(4)
                    ]
                    rSums[half] = mma(rSums[half], a, b[2 * k : 2 * k + 2])
    return [own_row(rSums, token) for token in range(tokens)]


def byte(pointer: Pointer) -> Int32:
    return Int32(scalars(load(pointer, 1))[0]) & 0xFF


def widened(word: Int32, place: int, scales: Int32) -> Int32:
    """Codes `place` and `place` + 4, scaled. With its bits moved, an E2M1 code is a BF16 that is 2^126 too small."""
    bits = ((word >> 4 * place & 0x70007) << 6) | ((word >> 4 * place & 0x80008) << 12)
    return asm("mul.bf16x2 $0, $1, $2; mul.bf16x2 $0, $0, $3;", [Int32], bits, 0x7E807E80, scales, pure=True)[0]


def own_row(rSums: list[Accumulator], token: int) -> Float32:
    lane, total = cute.arch.lane_idx(), Float32(0)
    for i in range(4):
        value = cute.arch.shuffle_sync(rSums[i // 2][i % 2 * 2 + token % 2], lane % 8 * 4 + token // 2)
        total = Float32(cutlass.select_(lane // 8 == i, value, total))
    return total
