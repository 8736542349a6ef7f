"""Device helpers for the copy engine, the tensor cores and NVLink. Each shows at the line that calls it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64
from cutlass._mlir.dialects import llvm
from cutlass.cute.nvgpu import cpasync

from warpsmith.kernels.helpers import at_call_site, load, pack, scalars

SENTINEL = -0x80000000  # of a mailbox word that is empty
_CONSTRAINTS = {Float32: "f", Int64: "l"}


@at_call_site
def asm(code: str, results: Sequence[type], *operands: Any, pure: bool = False, loc: Any = None) -> list[Any]:
    """Inline PTX. $0, $1, ... are the results, then the operands. A pointer goes in as its address."""
    values = [x.toint() if isinstance(x, cute.Pointer) else Int32(x) if isinstance(x, int) else x for x in operands]
    rules = [f"={_CONSTRAINTS.get(kind, 'r')}" for kind in results] + [_CONSTRAINTS.get(type(x), "r") for x in values]
    types = [kind.mlir_type for kind in results]  # type: ignore[attr-defined]
    returned = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    made = llvm.inline_asm(
        returned, [x.ir_value() for x in values], code, ",".join(rules + ["~{memory}"] * (not pure)),
        has_side_effects=not pure, loc=loc,
    )  # fmt: skip
    if len(types) < 2:
        return [kind(made) for kind in results]
    return [kind(llvm.extractvalue(kind.mlir_type, made, [i], loc=loc)) for i, kind in enumerate(results)]  # type: ignore[attr-defined]


def registers(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _vector(first: int, count: int) -> tuple[str, str]:
    """An access's modifier and its operand."""
    return (f".v{count}", registers(first, count)) if count > 1 else ("", f"${first}")


class Box(NamedTuple):
    """A matrix that the copy engine reads in tiles of 128 bytes a row, swizzled. What lies outside it reads as zero."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor


def _swizzled(rows: int, columns: int) -> cute.ComposedLayout:
    return cute.make_composed_layout(
        cute.make_swizzle(3, 4, 3), 0, cute.make_layout((rows, columns), stride=(columns, 1))
    )


def make_box(pointer: cute.Pointer, layout: cute.Layout, rows: int, stored_as: Any = None) -> Box:
    """In the launcher. `layout` is (row, column), and a tile has `rows` rows. Narrow types are `stored_as` bytes."""
    columns = 1024 // (stored_as or pointer.dtype).width
    load, matrix = cpasync.CopyBulkTensorTileG2SOp(), cute.make_tensor(pointer, layout)
    return Box(
        *cpasync.make_tiled_tma_atom(load, matrix, _swizzled(rows, columns), (rows, columns), internal_type=stored_as)
    )


def matrix_box(pointer: cute.Pointer, height: int, width: int, rows: int, stored_as: Any = None) -> Box:
    """Of a row-major matrix. The height is passed at run time, since the DSL drops a dimension that it knows is 1."""
    return make_box(pointer, cute.make_layout((Int32(height), width), stride=(width, 1)), rows, stored_as)


@at_call_site
def copy_tile(
    box: Box, to: cute.Pointer, rows: int, tile: tuple[Any, Any], barrier: cute.Pointer, *, loc: Any = None
) -> None:
    """A whole warp calls it. `to` is 1024-byte aligned; chunk c of row r lands at chunk c ^ (r % 8) of that row."""
    layout = _swizzled(rows, 1024 // to.dtype.width)
    aligned = cute.make_ptr(to.dtype, to.toint(), cutlass.AddressSpace.smem, assumed_align=1024)
    staged = cute.make_tensor(cute.recast_ptr(aligned, layout.inner), layout.outer)
    grouped = [
        cute.group_modes(each, 0, 2) for each in (staged, cute.local_tile(box.coordinates, layout.outer.shape, tile))
    ]
    target, source = cpasync.tma_partition(box.atom, 0, cute.make_layout(1), *grouped)
    cute.copy(box.atom, source, target, tma_bar_ptr=barrier)


@at_call_site
def copy_bytes(to: cute.Pointer, source: cute.Pointer, size: Any, barrier: cute.Pointer, *, loc: Any = None) -> None:
    """A bulk copy from global memory, by one thread."""
    asm(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];",
        [],
        to,
        source,
        size,
        barrier,
    )


@at_call_site
def load_fragments(row: cute.Pointer, count: int = 4, transposed: bool = False, *, loc: Any = None) -> list[Int32]:
    """ldmatrix: lane 8i + r gives row r of matrix i."""
    form = f"x{count}{'.trans' * transposed}"
    return asm(f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16 {registers(0, count)}, [${count}];", [Int32] * count, row)


@at_call_site
def mma(total: Sequence[Float32], a: Sequence[Int32], b: Sequence[Int32], *, loc: Any = None) -> list[Float32]:
    """m16n8k16 of BF16. Lane 4g + c has rows g and g + 8 of the sum, at columns 2c and 2c + 1."""
    operands = f"{registers(0, 4)}, {registers(4, 4)}, {registers(8, 2)}, {registers(10, 4)}"
    return asm(
        f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {operands};", [Float32] * 4, *a, *b, *total, pure=True
    )


@at_call_site
def row_fragments(row: cute.Pointer, width: int, *, loc: Any = None) -> list[list[Int32]]:
    """For `fragment_product`: lane 4g + c gives row g, and takes 16 bytes in each 64."""
    start = row + cute.arch.lane_idx() % 4 * 8
    return [scalars(load(start + k, 8).bitcast(Int32)) for k in range(0, width, 32)]


@at_call_site
def fragment_product(upper: list[Any], lower: list[Any], weight: list[Any], *, loc: Any = None) -> list[Float32]:
    """Two groups of 8 rows by 8 rows of a weight, with the result as `mma`'s.

    K is in another order than the MMA's own, but in the same one on both sides. Four chains hide the MMA's latency.
    """
    chains = [[Float32(0)] * 4 for _ in range(4)]
    for step, (top, bottom, b) in enumerate(zip(upper, lower, weight, strict=True)):
        for k in (0, 2):
            a = [top[k], bottom[k], top[k + 1], bottom[k + 1]]
            chains[k + step % 2] = mma(chains[k + step % 2], a, b[k : k + 2])
    return [(a + b) + (c + d) for a, b, c, d in zip(*chains, strict=True)]


@at_call_site
def await_count(counter: cute.Pointer, least: int, *, loc: Any = None) -> None:
    """Polls a counter in global memory, and acquires what was released to it on this GPU."""
    attempt = "ld.acquire.gpu.global.s32 seen, [$0]; setp.lt.s32 again, seen, $1;"
    asm(f"{{ .reg .b32 seen; .reg .pred again; POLL: {attempt} @again bra POLL; }}", [], counter, least)


@at_call_site
def send(to: cute.Pointer, values: cute.TensorSSA, *, multicast: bool = False, loc: Any = None) -> None:
    """4, 8 or 16 bytes into a mailbox. A word that would be the sentinel holds -0, and goes as +0."""
    words = [Int32(cutlass.select_(word == SENTINEL, Int32(0), word)) for word in scalars(values.bitcast(Int32))]
    form, sources = _vector(1, len(words))
    asm(f"{'multimem.' * multicast}st.relaxed.sys.global{form}.f32 [$0], {sources};", [], to, *words)


@at_call_site
def receive(
    first: cute.Pointer, slots: int = 1, pitch: int = 0, dtype: Any = BFloat16, words: int = 4, *, loc: Any = None
) -> list[Any]:
    """Polls 16 bytes, or fewer `words`, in each of `slots` slots, `pitch` elements apart, until all have come.

    Then it re-arms them.
    """
    places = [f"[${words * slots}+{slot * pitch * first.dtype.width // 8}]" for slot in range(slots)]
    form, empty = (f".v{words}", "{" + ", ".join(["empty"] * words) + "}") if words > 1 else ("", "empty")
    rearm = "".join(f"st.relaxed.sys.global{form}.b32 {at}, {empty};" for at in places)
    return _poll([first], places, words, dtype, rearm)


@at_call_site
def peek(pointers: Sequence[cute.Pointer], *, loc: Any = None) -> list[Any]:
    """Polls 16 bytes at each pointer until all have come, and leaves them there for other readers."""
    places = [f"[${4 * len(pointers) + i}]" for i in range(len(pointers))]
    return _poll(pointers, places, 4, pointers[0].dtype, "")


def _poll(pointers: Sequence[cute.Pointer], places: list[str], words: int, dtype: Any, then: str) -> list[Any]:
    count, forms = words * len(places), [_vector(words * i, words) for i in range(len(places))]
    loads = "".join(
        f"ld.relaxed.sys.global{form}.b32 {to}, {at};" for (form, to), at in zip(forms, places, strict=True)
    )
    # The sentinel is the least integer, so one minimum finds it among all the words.
    least = "mov.b32 least, $0;" + "".join(f"min.s32 least, least, ${i};" for i in range(1, count))
    code = f".reg .b32 least, empty; .reg .pred again; mov.b32 empty, {SENTINEL}; POLL: {loads} {least}"
    found = asm(f"{{ {code} setp.eq.b32 again, least, empty; @again bra POLL; {then} }}", [Int32] * count, *pointers)
    return [pack(found[i : i + words]).bitcast(dtype) for i in range(0, count, words)]


@at_call_site
def matrix_descriptor(start: cute.Pointer, group_bytes: int, swizzled: bool, *, loc: Any = None) -> Int64:
    """For tcgen05: a K-major matrix in shared memory, with `group_bytes` from each 8 rows to the next."""
    fields = 1 << 16 | group_bytes >> 4 << 32 | 1 << 46 | 2 * swizzled << 61
    return Int64(start.toint() >> 4 & 0x3FFF) | fields


@at_call_site
def copy_scales(column: Any, descriptor: Int64, *, loc: Any = None) -> None:
    """32 rows of 16 bytes go to 4 columns in each quarter of tensor memory. One thread calls it."""
    asm("tcgen05.cp.cta_group::1.32x128b.warpx4 [$0], $1;", [], column, descriptor)


@at_call_site
def mma_fp4_fp8(
    total: Any, a: Int64, b: Int64, scales: tuple[Any, Any], byte: int, adds: Any, *, loc: Any = None
) -> None:
    """128 x 8 x 32 of MXFP4 by MXFP8, into tensor memory, with that byte of each scale word. One thread calls it."""
    shape = 5 << 7 | 1 << 17 | 1 << 23 | 1 << 27 | byte << 4 | byte << 29
    code = f"tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [$0], $1, $2, {shape}, [$3], [$4], adds;"
    asm(f"{{ .reg .pred adds; setp.ne.b32 adds, $5, 0; {code} }}", [], total, a, b, *scales, Int32(adds))


@at_call_site
def load_columns(address: Any, count: int, *, loc: Any = None) -> list[Float32]:
    """Each lane gets `count` columns of its own row of tensor memory."""
    code = f"tcgen05.ld.sync.aligned.32x32b.x{count}.b32 {registers(0, count)}, [${count}];"
    return asm(f"tcgen05.fence::after_thread_sync; {code} tcgen05.wait::ld.sync.aligned;", [Float32] * count, address)


@at_call_site
def prefetch_box(box: Box, *, loc: Any = None) -> None:
    """Fetches the tensor map, which the first copy would otherwise have to wait for."""
    cpasync.prefetch_descriptor(box.atom)


@at_call_site
def warp_maximum(value: Int32, *, loc: Any = None) -> Int32:
    """In one instruction. The bits of floats that are not negative order as the floats do."""
    return asm("redux.sync.max.s32 $0, $1, 0xffffffff;", [Int32], value)[0]
