"""Quick verdicts an hour on kernels never seen before. Goals: 1,000 on two cores, and 1.7x from one worker to two.

As in a campaign, one lineage more than there are workers keeps them busy.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

from warpsmith.agent.controller import RunController
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.hardware import GPUS
from warpsmith.runs.store import Run
from warpsmith.targets.target import find_target

VERDICTS = 24


def an_hour(name: str, workers: int) -> float:
    target = find_target(name)
    with (
        tempfile.TemporaryDirectory() as scratch,
        Evaluator(target, Options(GPUS["gb300"], cache_folder=Path(scratch, "cache"), workers=workers)) as evaluator,
        Run.open_or_create(Path(scratch, "run"), target, "gb300", "estimated") as run,
        ThreadPoolExecutor(workers + 1) as lineages,
    ):
        controller, shipped = RunController(run, evaluator, Mock(), 0), target.candidate()
        start = controller.submit(shipped, None, "start", "Warms the workers")
        # A new first line changes every key of every cache, and every line number in the PTX.
        edited = [replace(shipped, kernel="#\n" * (1 + i) + shipped.kernel) for i in range(VERDICTS)]
        began = time.perf_counter()
        entries = list(lineages.map(lambda each: controller.submit(each, start, "a model", "An edit"), edited))
        assert all(entry.outcome == "pass" for entry in entries)
        return 3600 * VERDICTS / (time.perf_counter() - began)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(an_hour(sys.argv[1], int(sys.argv[2])))
        sys.exit()
    for name in ("attn_res", "kda_decode"):
        one, two = (float(subprocess.check_output([sys.executable, __file__, name, count])) for count in "12")
        print(f"{name:12} one worker {one:5.0f} an hour, two {two:5.0f}: {two / one:.2f}x on {os.cpu_count()} cores")
