import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64

from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.mailbox import receive, send

WIDTH = 1024


@cute.jit
def launch(x, saved, out, staged, box, box_multicast, rank: Int64, cfg: Constexpr, stream):
    shape = {"grid": (1, 1, 1), "block": (256, 1, 1), "stream": stream}
    add_ranks(x, staged, box, box_multicast, rank, cfg.ranks).launch(**shape)
    add_saved(staged, saved, out, Int32(cfg.count), Int32(cfg.slot)).launch(**shape, use_pdl=True)


@cute.kernel
def add_ranks(x, staged, box, everyones, rank: Int64, ranks: Constexpr):
    cute.arch.griddepcontrol_launch_dependents()
    column = 4 * cute.arch.thread_idx()[0]
    send(everyones + rank * WIDTH + column, load(x + column, 4), multicast=True)
    store(staged + column, sum(receive(box + column, ranks, WIDTH, cutlass.Float32)))


@cute.kernel
def add_saved(staged, saved, out, count: Int32, slot: Int32):
    column = 4 * cute.arch.thread_idx()[0]
    cute.arch.griddepcontrol_wait()
    total = load(staged + column, 4)
    result = total
    for row in range(count):
        result += load(saved + row * WIDTH + column, 4)
    store(out + column, result)
    if slot >= 0:
        store(saved + slot * WIDTH + column, total)
