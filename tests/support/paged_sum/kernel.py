import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int64

from warpsmith.kernels.helpers import load, store

WIDTH, PAGE, MOST_PAGES = 128, 4, 16


@cute.jit
def launch(table, lengths, scale, cache, partial, out, pages: Int64, cfg: cutlass.Constexpr, stream):
    paged_sum(table, lengths, scale, cache, partial, out, pages).launch(
        grid=(cfg.rows, 1, 1), block=(WIDTH, 1, 1), stream=stream, use_pdl=True
    )


@cute.kernel
def paged_sum(table, lengths, scale, cache, partial, out, pages: Int64):
    thread, row = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    gPartial = partial + row * MOST_PAGES * WIDTH + thread
    cute.arch.griddepcontrol_wait()
    length = load(lengths + row, 1)[0]
    used = (length + PAGE - 1) // PAGE
    for page in range(used):
        gPage = cache + Int64(load(table + row * pages + page, 1)[0]) * PAGE * WIDTH + thread
        total = Float32(0)
        for token in cutlass.range_constexpr(PAGE):
            value, seen = load(gPage + token * WIDTH, 1)[0], page * PAGE + token < length
            total += Float32(cutlass.select_(seen, value, 0.0))
        store(gPartial + page * WIDTH, total)
    result = Float32(0)
    for part in range(used):
        result += load(gPartial + part * WIDTH, 1)[0]
    store(out + row * WIDTH + thread, result * load(scale, 1)[0])
