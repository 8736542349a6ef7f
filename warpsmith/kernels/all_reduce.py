"""The sum of BF16 rows over the ranks, through a mailbox of [ranks, rows, width]. All ranks get the same bits.

In one shot, each rank multicasts its part, and adds all the parts itself. In two, it sends each column to the rank that
owns it, which adds them and multicasts the sum. That takes a second hop, and 2 / ranks of the traffic.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import BFloat16, Float32, Int32, Int64, const_expr
from cutlass.cute import Pointer, TensorSSA

from warpsmith.kernels.arithmetic import tree_sum
from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.mailbox import Mailbox, mailbox_of, receive, send
from warpsmith.kernels.tracing import at_call_site


class AllReduce(NamedTuple):
    ranks: int
    rows: int
    width: int
    two_shot: bool

    @property
    def owned(self) -> int:
        """The columns that a rank adds up in two shots."""
        return self.width // self.ranks


@at_call_site
@cute.jit
def with_near_peers(mailbox: Mailbox, how: AllReduce) -> Mailbox:
    """Copies the peers' addresses to shared memory, if `publish` needs them. All threads call it; a barrier follows."""
    if const_expr(how.two_shot):
        sPeers, thread = cutlass.memory.SmemAllocator().allocate_array(Int64, how.ranks), cute.arch.thread_idx()[0]
        if thread < how.ranks:
            store(sPeers + thread, load(mailbox.peers + thread, 1))
        mailbox = mailbox._replace(peers=sPeers)
    return mailbox


@at_call_site
def publish(mailbox: Mailbox, row: Int32, column: Int32, values: TensorSSA, how: AllReduce) -> None:
    """This rank's part of 8 columns."""
    place, part = mailbox.rank * how.rows + row, values.to(BFloat16)
    if how.two_shot:
        send(mailbox_of(mailbox, column // how.owned) + place * how.owned + column % how.owned, part)
    else:
        send(mailbox.multicast + place * how.width + column, part, multicast=True)


@at_call_site
@cute.jit
def collect(mailbox: Mailbox, row: Int32, column: Int32, count: int, how: AllReduce) -> TensorSSA:
    """The BF16 sum of 2, 4 or 8 columns. All threads call it, of a cluster that spans the grid's x and the row."""
    if const_expr(not how.two_shot):
        return _sum_of_parts(mailbox.own + row * how.width + column, count, how.ranks, how.rows * how.width)
    sums = (how.rows + row) * how.width  # behind the parts
    share, each = how.owned // cute.arch.grid_dim()[0], max(2, count // how.ranks)
    if cute.arch.thread_idx()[0] * each < share:
        mine = cute.arch.block_idx()[0] * share + cute.arch.thread_idx()[0] * each
        total = _sum_of_parts(mailbox.own + row * how.owned + mine, each, how.ranks, how.rows * how.owned)
        send(mailbox.multicast + sums + mailbox.rank * how.owned + mine, total, multicast=True)
    return receive(mailbox.own + sums + column, words=count // 2)[0]


def _sum_of_parts(first: Pointer, count: int, ranks: int, pitch: int) -> TensorSSA:
    return tree_sum([part.to(Float32) for part in receive(first, ranks, pitch, words=count // 2)]).to(BFloat16)
