"""Two launches: the skinny GEMM, and then a block for each row, in which a warp finishes one layer's entry.

The second loads its slot, rotation, norm and scale before its PDL wait. It may, since the first triggers after its own.
"""

from typing import Any, NamedTuple, Protocol

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64
from cutlass.cute import Pointer

from warpsmith.kernels import gemm
from warpsmith.kernels.arithmetic import fast_rsqrt, fused_dot
from warpsmith.kernels.gemm_tiling import Tile, choose_tile, launch_options
from warpsmith.kernels.helpers import lane_sum, load, pack, scalars, store
from warpsmith.kernels.launching import overlapped
from warpsmith.kernels.tma import TensorMap, row_major_map
from warpsmith.kernels.warps import warp_index
from warpsmith.models.kimi_k3.shapes import DRAFT_LAYERS, ENTRY, EPS, HIDDEN, KV_RANK, ROPE

WIDTH = DRAFT_LAYERS * ENTRY
OWN = KV_RANK // 32  # columns of a lane


class Config(Protocol):
    rows: int
    sms: int
    arch: str
    split: int
    ring_kb: int


class Operands(NamedTuple):
    projected: Pointer
    norms: Pointer
    scales: Pointer
    positions: Pointer
    rotations: Pointer


@cute.jit
def launch(buffers: NamedTuple, cfg: Constexpr[Config], stream: CUstream) -> None:
    given: Any = buffers
    tile = choose_tile([WIDTH], HIDDEN, cfg.rows, cfg.sms, cfg.split, cfg.ring_kb, arch=cfg.arch)
    maps = row_major_map(given.weight, WIDTH, HIDDEN, tile.m), row_major_map(given.x, cfg.rows, HIDDEN, tile.tokens)
    project(*maps, given.projected, tile).launch(**launch_options(tile, -(-WIDTH // tile.m), stream))
    g = Operands(*(getattr(buffers, name) for name in Operands._fields))
    slots = [getattr(buffers, f"slots{layer}") for layer in range(DRAFT_LAYERS)]
    caches = [getattr(buffers, f"cache{layer}") for layer in range(DRAFT_LAYERS)]
    insert(g, slots, caches).launch(**overlapped((cfg.rows, 1, 1), 32 * DRAFT_LAYERS, stream))


@cute.kernel
def project(weight: TensorMap, x: TensorMap, projected: Pointer, tile: Constexpr[Tile]) -> None:
    s, index = gemm.set_up(tile), cute.arch.block_idx()[1]
    gemm.load_weights(s, weight, index, tile)
    gemm.multiply(s, x, tile)
    gemm.write_rows(s, projected, index, WIDTH, tile)


@cute.kernel
def insert(g: Operands, slots: list[Pointer], caches: list[Pointer]) -> None:
    row, layer, lane = cute.arch.block_idx()[0], warp_index(), cute.arch.lane_idx()
    slot, gRotation = load(of_layer(slots, layer) + row, 1)[0], g.rotations + load(g.positions + row, 1)[0] * ROPE
    inverse = 1.0 / load(g.scales + layer, 1)[0]
    cos, sin = (load(gRotation + half * ROPE // 2 + lane, 1)[0] * inverse for half in range(2))
    rNorm = load(g.norms + layer * KV_RANK + lane * OWN, OWN).to(Float32) * inverse
    gProjected, gEntry = g.projected + row * WIDTH + layer * ENTRY, of_layer(caches, layer) + slot * ENTRY
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()
    rLatent = load(gProjected + lane * OWN, OWN).to(Float32)
    a, b = scalars(load(gProjected + KV_RANK + 2 * lane, 2).to(Float32))
    scale = fast_rsqrt(lane_sum(fused_dot([rLatent], [rLatent])) / KV_RANK + EPS)
    if slot >= 0:
        store(gEntry + lane * OWN, rLatent * scale * rNorm)
        store(gEntry + KV_RANK + 2 * lane, pack([a * cos - b * sin, a * sin + b * cos]))


def of_layer(pointers: list[Pointer], layer: Int32) -> Pointer:
    address = pointers[0].toint()
    for index, other in enumerate(pointers[1:], 1):
        address = Int64(cutlass.select_(layer == index, other.toint(), address))
    return cute.make_ptr(pointers[0].dtype, address, cutlass.AddressSpace.gmem, assumed_align=16)
