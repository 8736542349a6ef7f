import cutlass
import cutlass.cute as cute

from warpsmith.kernels.helpers import load, store
from warpsmith.kernels.mailbox import receive, send


@cute.jit
def launch(x, out, box, box_multicast, rank: cutlass.Int64, cfg: cutlass.Constexpr, stream):
    rank_sum(x, out, box, box_multicast, rank, cfg).launch(grid=(4, 1, 1), block=(256, 1, 1), stream=stream)


@cute.kernel
def rank_sum(x, out, box, everyones, rank: cutlass.Int64, cfg: cutlass.Constexpr):
    column = 4 * (cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0])
    send(everyones + rank * cfg.width + column, load(x + column, 4), multicast=True)
    parts = receive(box + column, cfg.ranks, cfg.width, cutlass.Float32)
    store(out + column, sum(parts))
