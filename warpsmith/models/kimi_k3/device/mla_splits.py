"""How MLA's attention shares a request among its blocks, and what each block leaves for the merge.

A request has tokens * heads query rows, and a fixed number of blocks. Its length decides what they do. A block takes
one group of the query rows and one split of the keys: split s of n has tiles s, s + n, and so on. An SM writes only
32 bytes a cycle, so a short request spends its spare blocks on more groups, which each have less to write.

A split leaves a record for each query row: the weighted mean of its latents in BF16, and the log2 of their total
weight. Latent 128 m + t is at place 4 t + m, since one thread has those four.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Boolean, Float32, Int32, Int64, Uint32
from cutlass.cute import Pointer

from warpsmith.kernels.helpers import load
from warpsmith.kernels.tracing import at_call_site
from warpsmith.models.kimi_k3.shapes import KV_RANK, PAGE

UNIT = 8  # query rows; a group has whole units
MOST_UNITS = 6  # of a group: they fill tensor memory, or a thread's registers
MOST_RECORDS = 160  # of a query row, over all the requests
LOG_WEIGHT = KV_RANK // 2  # its place in a record, in FP32 words
RECORD = LOG_WEIGHT + 8  # whole sectors
NO_SCORE = -1e30  # finite, so that a difference of two is not NaN


class Shape(NamedTuple):
    """What the model's attention and the drafter's may differ in."""

    heads: int
    tokens: int  # of a request
    pitch: int  # of the projected rows
    fp8: bool
    causal: bool


class Plan(NamedTuple):
    heads: int
    tokens: int
    causal: bool  # or else every token sees all the new ones
    tile: int  # keys
    min_tiles: int  # of a split
    unit_cost: int  # of staging, writing and merging a unit, in hundredths of a tile
    blocks: int  # of a request
    groups: tuple[int, ...]  # the counts to choose from, in rising order

    @property
    def queries(self) -> int:
        return self.tokens * self.heads

    @property
    def most_splits(self) -> int:
        return self.blocks // self.groups[0]

    @property
    def most_units(self) -> int:
        return self.units(self.groups[0])

    @property
    def query_pitch(self) -> int:
        """From a query row's record to the next row's. Those of one row's splits are adjacent."""
        return self.most_splits * RECORD

    def units(self, groups: int) -> int:
        return -(-self.queries // (UNIT * groups))


class Cache(NamedTuple):
    entries: Pointer
    table: Pointer
    lengths: Pointer
    scale: Pointer
    pages: Int64


class Queries(NamedTuple):
    """They lack the scale of their norm, which is applied to the scores."""

    absorbed: Pointer  # [rows * heads, KV_RANK]
    q: Pointer  # [rows * heads, QUERY], of which only the columns from NOPE on are written
    scales: Pointer  # [rows] of FP32: from a row's products with the stored keys to its scores, for exp2


class Share(NamedTuple):
    """A block's work."""

    length: Int32
    split: Int32
    splits: Int32
    tiles: Int32  # of the whole request
    first_query: Int32
    units: Int32

    @property
    def is_live(self) -> Boolean:
        return self.split < self.splits


def make_plan(shape: Shape, blocks: int, min_tiles: int, unit_cost: int, on_tcgen05: bool) -> Plan:
    """`blocks` are those that the GPU can spare for a request."""
    units = -(-shape.tokens * shape.heads // UNIT)
    groups = sorted({-(-units // each) for each in range(1, MOST_UNITS + 1)})
    blocks = max(blocks, groups[0])
    choices = tuple(count for count in groups if count <= blocks) if on_tcgen05 else (groups[0],)
    return Plan(shape.heads, shape.tokens, shape.causal, PAGE * (1 + on_tcgen05), min_tiles, unit_cost, blocks, choices)


def quotient(a: Int32, b: int) -> Int32:
    """Of an `a` that is not negative, which takes fewer instructions."""
    return Int32(Uint32(a) // b)


@at_call_site
def share_of(length: Int32, block: Int32, plan: Plan) -> Share:
    """With the count of groups that costs least: more groups give a block fewer units, and may give it more tiles."""
    tiles, best = quotient(length + (plan.tile - 1), plan.tile), list[Int32]()
    for count in plan.groups:
        most, units = plan.blocks // count, plan.units(count)
        cost = 100 * quotient(tiles + (most - 1), most) + plan.unit_cost * units
        own = [Int32(each) for each in (cost, count, quotient(block, count), most, units)]
        best = [Int32(cutlass.select_(cost < best[0], *pair)) for pair in zip(own, best, strict=True)] if best else own
    _, groups, split, most, units = best
    splits = cutlass.min(quotient(tiles + (plan.min_tiles - 1), plan.min_tiles), most)
    return Share(length, split, splits, tiles, (block - split * groups) * units * UNIT, units)


@at_call_site
def own_share(kv: Cache, plan: Plan) -> Share:
    """In a grid of (plan.blocks, requests)."""
    block, request, _ = cute.arch.block_idx()
    return share_of(load(kv.lengths + request, 1)[0], block, plan)


@at_call_site
def record(partial: Pointer, request: Int32, split: Int32, query: Int32, plan: Plan) -> Pointer:
    return partial + ((request * plan.queries + query) * plan.most_splits + split) * RECORD


@at_call_site
def means(gRecord: Pointer) -> Pointer:
    return cute.recast_ptr(gRecord, dtype=BFloat16)


@at_call_site
def wait_and_trigger() -> None:
    """In this order, since a launch relies on all but the one before it having ended."""
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


@at_call_site
def fast_exp2(x: Float32) -> Float32:
    return Float32(cute.math.exp2(x, approx=True, ftz=True))


@at_call_site
def summary(base: Float32, weight: Float32) -> tuple[Float32, Float32]:
    """What turns a row's sums into its means, and its log weight. A split may have no key that the row can see."""
    factor = cute.math.rcp(weight, approx=True, ftz=True)
    log_weight = cute.arch.fmax(base + cute.math.log2(weight, approx=True, ftz=True), NO_SCORE)
    return Float32(cutlass.select_(weight > 0, factor, 0.0)), Float32(log_weight)
