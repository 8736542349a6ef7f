"""Time and memory to check upstream's output projection with all-reduce, at real shapes and 8 rows.

Goals: 3 epochs at TP8 in 30 s and 4 GB, and at TP16 in 90 s; ten times the work at 11 times the cost at most.
"""

import multiprocessing
import resource
import time

from scenes import ranks
from scenes.stage import Compilers, Stage

SIZES = ((8, 3), (16, 3), (8, 30))  # ranks, epochs


def measure(tp: int, epochs: int) -> None:
    compilers = Compilers()
    stage, start = Stage(compilers), time.perf_counter()
    ranks.oproj(stage, tp, 8, epochs)
    whole, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    compilers.close()
    assert not stage.findings and not stage.problems, (stage.findings, stage.problems)
    print(
        f"TP{tp}, {epochs} epochs, {stage.machine.instructions / 1e6:.0f} million warp instructions: clean in "
        f"{stage.seconds:.1f} s, {whole:.1f} s with inputs and reference; peak memory {peak:.2f} GB"
    )


if __name__ == "__main__":
    for size in SIZES:  # each in a process of its own, for its peak memory
        process = multiprocessing.get_context("spawn").Process(target=measure, args=size)
        process.start()
        process.join()
