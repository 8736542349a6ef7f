"""Copies from global to shared memory by the Tensor Memory Accelerator (TMA). An mbarrier counts their bytes."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64, Numeric
from cutlass.cute import Pointer
from cutlass.cute.nvgpu import cpasync

from warpsmith.kernels.ptx import asm
from warpsmith.kernels.tracing import Index, at_call_site

_ROW_BITS = 128 * 8  # of a tile
EVICT_FIRST = 0x12F0 << 48  # the L2 policy that `createpolicy` makes for all of an access


class TensorMap(NamedTuple):
    """A matrix that TMA reads in tiles of 128 bytes a row, swizzled. What lies outside it reads as zero."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor


def _swizzled(rows: int, columns: int) -> cute.ComposedLayout:
    tile = cute.make_layout((rows, columns), stride=(columns, 1))
    return cute.make_composed_layout(cute.make_swizzle(3, 4, 3), 0, tile)


def make_tensor_map(matrix: cute.Tensor, tile_rows: int, stored_as: type[Numeric] | None = None) -> TensorMap:
    """In the launcher. A type narrower than a byte is `stored_as` bytes in shared memory."""
    tile = tile_rows, _ROW_BITS // (stored_as or matrix.element_type).width
    copy = cpasync.CopyBulkTensorTileG2SOp()
    return TensorMap(*cpasync.make_tiled_tma_atom(copy, matrix, _swizzled(*tile), tile, internal_type=stored_as))


def row_major_map(pointer: Pointer, height: int, width: int, tile_rows: int) -> TensorMap:
    """In the launcher, for a dense matrix."""
    # The height is passed at run time, since the DSL drops a dimension that it knows is 1.
    layout = cute.make_layout((Int32(height), width), stride=(width, 1))
    return make_tensor_map(cute.make_tensor(pointer, layout), tile_rows)


def paired_rows_map(pointer: Pointer, height: int, width: int, tile_rows: int) -> TensorMap:
    """For two matrices, one above the other, such as gates and ups. A tile has half of its rows from each."""
    half = tile_rows // 2
    layout = cute.make_layout(((half, 2, height // half), width), stride=((width, height * width, half * width), 1))
    return make_tensor_map(cute.make_tensor(pointer, layout), tile_rows)


@at_call_site
def prefetch_map(source: TensorMap) -> None:
    """Fetches the tensor map, which the first copy would otherwise have to wait for."""
    cpasync.prefetch_descriptor(source.atom)


@at_call_site
def copy_tile(
    source: TensorMap, to: Pointer, tile_rows: int, tile: tuple[Index, Index], mbar: Pointer, *, once: bool = False
) -> None:
    """A whole warp calls it. `to` is 1024-byte aligned; 16-byte chunk c of row r lands at chunk c ^ (r % 8).

    What is read only `once` is the first to leave the L2, so that code and prefetched data stay there.
    """
    policy = {"cache_policy": Int64(EVICT_FIRST)} if once else {}
    tXsTile, tXgTile = _partition(source, to, tile_rows, tile)
    cute.copy(source.atom, tXgTile, tXsTile, tma_bar_ptr=mbar, **policy)


@at_call_site
@cute.jit
def prefetch_tile(source: TensorMap, like: Pointer, tile_rows: int, tile: tuple[Index, Index]) -> None:
    """Into the L2: what `copy_tile` would copy to `like`. A whole warp calls it."""
    _, tXgTile = _partition(source, like, tile_rows, tile)
    with cute.arch.elect_one():  # unlike a copy, a prefetch is not elected by the DSL
        cute.prefetch(source.atom, tXgTile)


def _partition(source: TensorMap, to: Pointer, rows: int, tile: tuple[Index, Index]) -> tuple[cute.Tensor, cute.Tensor]:
    layout = _swizzled(rows, _ROW_BITS // to.dtype.width)
    aligned = cute.make_ptr(to.dtype, to.toint(), cutlass.AddressSpace.smem, assumed_align=1024)
    sTile = cute.make_tensor(cute.recast_ptr(aligned, layout.inner), layout.outer)
    gTile = cute.local_tile(source.coordinates, layout.outer.shape, tile)
    grouped = [cute.group_modes(each, 0, 2) for each in (sTile, gTile)]
    return cpasync.tma_partition(source.atom, 0, cute.make_layout(1), *grouped)


@at_call_site
def copy_bytes(to: Pointer, source: Pointer, size: Index, mbar: Pointer, *, once: bool = False) -> None:
    """A contiguous run, which needs no tensor map. One thread calls it."""
    code = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
    if once:
        asm(f"{code}.L2::cache_hint [$0], [$1], $2, [$3], $4;", [], to, source, size, mbar, Int64(EVICT_FIRST))
    else:
        asm(f"{code} [$0], [$1], $2, [$3];", [], to, source, size, mbar)


@at_call_site
def copy_vector(to: Pointer, source: Pointer) -> None:
    """16 bytes for each thread, by `cp.async` and not by TMA. The thread commits a group, and waits for that."""
    asm("cp.async.cg.shared.global [$0], [$1], 16;", [], to, source)


@at_call_site
def prefetch_bytes(source: Pointer, size: Index, *, once: bool = False) -> None:
    """Into the L2: a run of a multiple of 16 bytes. One thread calls it, and need not have passed the PDL wait."""
    if once:
        asm("cp.async.bulk.prefetch.L2.global.L2::cache_hint [$0], $1, $2;", [], source, size, Int64(EVICT_FIRST))
    else:
        asm("cp.async.bulk.prefetch.L2.global [$0], $1;", [], source, size)


@at_call_site
def prefetch_share(weight: Pointer, size: int, clusters: int, split: int) -> None:
    """One thread of each block calls it, in a grid of (split, clusters). Together they prefetch `size` elements."""
    (part, cluster, _), share = cute.arch.block_idx(), size // (clusters * split)
    prefetch_bytes(weight + (cluster * split + part) * share, share * weight.dtype.width // 8)
