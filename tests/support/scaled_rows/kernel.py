import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Float32


class ScaledRows:
    def __init__(self, width, rows_a_block=4):
        self.threads, self.rows_a_block = width // 4, rows_a_block

    @cute.jit
    def __call__(self, mX: cute.Tensor, mOut: cute.Tensor, factor: Float32, flip: Boolean, stream):
        grid = (cute.ceil_div(mX.shape[0], self.rows_a_block), 1, 1)
        self.kernel(mX, mOut, factor * 2.0, flip).launch(
            grid=grid, block=(self.threads, self.rows_a_block, 1), stream=stream
        )

    @cute.kernel
    def kernel(self, mX: cute.Tensor, mOut: cute.Tensor, doubled: Float32, flip: Boolean):
        thread, own, _ = cute.arch.thread_idx()
        row = cute.arch.block_idx()[0] * self.rows_a_block + own
        if row < mX.shape[0]:
            gX, gOut = (cute.local_tile(each[row, None], (4,), (thread,)) for each in (mX, mOut))
            gOut.store(gX.load() * Float32(cutlass.select_(flip, -0.5 * doubled, 0.5 * doubled)))


launch = ScaledRows
