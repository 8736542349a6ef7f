"""What the stages of `moe_block` hand each other on one GPU, through a mailbox and so with no launch boundary.

Most of it has many readers, which only `peek`. The launch after them re-arms it all, behind its PDL wait.
"""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32
from cutlass.cute import Pointer

from warpsmith.models.kimi_k3.shapes import EXPERTS, HIDDEN, TOP

CLUSTERS, SPLIT = 28, 4  # that stream the weights: one for each tile of w2; and the blocks of each
TOKENS = 8


class Handoffs(NamedTuple):
    soon: Pointer  # 16 bytes: x is about to come. Until then, all poll this alone, and leave the L2 to the weights
    x: Pointer  # [rows, HIDDEN]
    logits: Pointer  # [rows, EXPERTS]
    ids: Pointer  # [rows, TOP]
    shares: Pointer  # [rows, TOP]
    shared_hidden: Pointer  # [rows, shared_width]
    hidden: Pointer  # [rows, TOP, width]


def _words(rows: int, width: int, shared_width: int) -> list[int]:
    return [32, *(rows * each for each in (HIDDEN // 2, EXPERTS, TOP, TOP, shared_width // 2, TOP * width))]


def words_of(rows: int, width: int, shared_width: int) -> int:
    return sum(_words(rows, width, shared_width))


def lay_out(mailbox: Pointer, rows: int, width: int, shared_width: int) -> Handoffs:
    first, sizes = cute.recast_ptr(mailbox, dtype=Int32), _words(rows, width, shared_width)
    kinds = Int32, BFloat16, Float32, Int32, Float32, BFloat16, Float32
    return Handoffs(*(cute.recast_ptr(first + sum(sizes[:i]), dtype=kind) for i, kind in enumerate(kinds)))
