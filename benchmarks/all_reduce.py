"""Time and memory to check upstream's output projection with all-reduce, at real shapes and 8 rows.

Goals: 3 epochs at TP8 in 30 s and 4 GB, and at TP16 in 90 s; ten times the work at 11 times the cost at most.
"""

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

from scenes import ranks
from scenes.stage import Compilers, Stage

SHORT, TIMES = 3, 10  # epochs; and how many times as many the long run has


def measure(tp: int, epochs: int) -> float:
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
    return stage.seconds


if __name__ == "__main__":
    # Each run has a process of its own, for its peak memory. Ten short runs go beside the long one, on another core,
    # so that whatever else slows the machine slows both.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        long = pool.submit(measure, 8, TIMES * SHORT)
        short = statistics.median(pool.submit(measure, 8, SHORT).result() for _ in range(TIMES))
        print(f"The short runs' median is {short:.1f} s, and the long run takes {long.result() / short:.1f} times that")
        pool.submit(measure, 16, SHORT).result()
