"""Do the clocks scale? Every block of 16 ranks x 112 signals, and waits for, every other. Goal: under 4 GB."""

import resource
import time
from typing import Any

import cutlass.cute as cute
import torch
from cutlass import Int32

import warpsmith

RANKS, BLOCKS, THREADS, EPOCHS = 16, 112, 256, 2


@cute.kernel
def exchange(data: cute.Tensor, flags: cute.Tensor, out: cute.Tensor, rank: Int32, epoch: Int32) -> None:
    thread, block = cute.arch.thread_idx()[0], cute.arch.block_idx()[0]
    me = rank * BLOCKS + block
    data[epoch, me, thread] = me * THREADS + thread + epoch
    cute.arch.sync_threads()
    if thread < RANKS:
        cute.arch.store(flags.iterator + thread * RANKS * BLOCKS + me, epoch + 1, sem="release", scope="sys")
    for other in range(thread, RANKS * BLOCKS, THREADS):
        seen = Int32(0)
        while seen <= epoch:
            seen = cute.arch.load(flags.iterator + rank * RANKS * BLOCKS + other, Int32, sem="acquire", scope="sys")
    cute.arch.sync_threads()
    out[me, thread] = data[epoch, (me + 7 * thread) % (RANKS * BLOCKS), thread]


@cute.jit
def launch(data: cute.Tensor, flags: cute.Tensor, out: cute.Tensor, rank: Int32, epoch: Int32, stream: Any) -> None:
    exchange(data, flags, out, rank, epoch).launch(grid=(BLOCKS, 1, 1), block=(THREADS, 1, 1), stream=stream)


def main() -> None:
    blocks = RANKS * BLOCKS
    data, flags, out = (
        torch.zeros(s, dtype=torch.int32) for s in ((EPOCHS, blocks, THREADS), (RANKS, blocks), (blocks, THREADS))
    )
    gpu = warpsmith.Emulator(ranks=RANKS)
    for epoch in range(EPOCHS):
        for rank in range(RANKS):
            gpu.launch(launch, data, flags, out, Int32(rank), Int32(epoch), rank=rank)
    start = time.perf_counter()
    report = gpu.run()
    seconds = time.perf_counter() - start
    thread = torch.arange(THREADS)
    assert report.verdict == "clean", report
    assert torch.equal(
        out, ((torch.arange(blocks)[:, None] + 7 * thread) % blocks * THREADS + thread + EPOCHS - 1).int()
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{blocks * THREADS} threads, {EPOCHS} epochs: clean in {seconds:.1f} s, peak memory {peak:.2f} GB")


if __name__ == "__main__":
    main()
