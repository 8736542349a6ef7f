import cutlass
import cutlass.cute as cute
from tiny_model.device.gating import VECTOR, gated

from warpsmith.kernels.helpers import store


@cute.jit
def launch(x, weight, out, cfg: cutlass.Constexpr, stream):
    blocks = cfg.hidden // (VECTOR * cfg.threads)
    gate(x, weight, out, cfg).launch(grid=(blocks, cfg.rows, 1), block=(cfg.threads, 1, 1), stream=stream)


@cute.kernel
def gate(x, weight, out, cfg: cutlass.Constexpr):
    block, row, _ = cute.arch.block_idx()
    column = (block * cfg.threads + cute.arch.thread_idx()[0]) * VECTOR
    place = row * cfg.hidden + column
    store(out + place, gated(x + place, weight + column))
