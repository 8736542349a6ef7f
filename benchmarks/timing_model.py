"""The timing model against published GB300 times of upstream's kernels. Goal: a held-out median error of 20% at most.

Every other point is held out. With --fit, it first fits the constants to the rest, and prints them for hardware.py.
The times are from comments in vLLM 0.35's specialized_decode: gemm/decode.py, oproj/prepared.py and kda/prepared.py.
"""

import math
import pickle
import statistics
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scenes import Scene, one_rank, ranks, targets
from scenes.stage import GPU, Compilers, trace

from warpsmith.evaluators.cache import Cache, code_version
from warpsmith.evaluators.timing.estimate import time_shares
from warpsmith.evaluators.timing.launch import TracedLaunch
from warpsmith.files import cache_folder, digest
from warpsmith.hardware import Gpu
from warpsmith.models.kimi_k3.targets.kda_decode.contract import make_case

# By weight rows, then token rows: the cluster split-K, and the warp split-K.
PROJECTION: dict[int, dict[int, tuple[float, ...]]] = {
    6288: {1: (14.54, 13.41), 5: (14.86, 13.82), 10: (15.30, 14.64), 32: (15.46, 17.61), 64: (16.58,)},
    3808: {1: (10.93, 8.60), 5: (11.13, 8.51), 10: (9.82, 8.91), 32: (10.11, 10.14), 64: (11.95,)},
}
# By ranks, then rows: one-shot, and two-shot.
ALL_REDUCE: dict[int, dict[int, tuple[float, ...]]] = {
    8: {16: (8.85, 11.40), 32: (10.63, 11.32), 64: (18.06, 13.18)},
    16: {16: (9.78, 12.28), 32: (14.96, 13.05), 64: (28.06, 14.07)},
}
KDA = {(12, 64, 1): 23.1, (96, 16, 1): 46.8, (12, 10, 5): 15.9, (12, 64, 5): 73.8}  # by heads, requests, tokens
# Where the fit starts, and by how many percent we doubt each.
PRIORS = {
    "sustained_tb_s": (7.1, 5),
    "hbm_write_cost": (1.2, 30),
    "l2_tb_s": (14, 40),
    "dram_cycles": (800, 30),
    "l2_cycles": (300, 30),
    "pdl_boundary_us": (0.55, 60),
    "nvlink_tb_s": (0.7, 30),
    "nvlink_cycles": (1600, 50),
}
NOISE_PERCENT = 10  # what the fit expects of a point's error


class Point(NamedTuple):
    name: str
    published_us: float
    scene: Scene


def points() -> Iterator[Point]:
    """In an order that puts each kernel into both halves."""
    for kernel, cluster in enumerate((True, False)):
        for n, by_rows in PROJECTION.items():
            for rows, times in ((rows, times) for rows, times in by_rows.items() if times[kernel:]):
                scene = partial(one_rank.projection, rows=rows, n=n, cluster=cluster)
                yield Point(f"projection {n}, {'cluster' if cluster else 'warp'}, {rows} rows", times[kernel], scene)
    for two_shot in (False, True):
        for tp, by_rows in ALL_REDUCE.items():
            for rows, times in by_rows.items():
                scene = partial(ranks.oproj, tp=tp, rows=rows, epochs=1, two_shot=two_shot)
                yield Point(f"all-reduce TP{tp}, {rows} rows, {1 + two_shot}-shot", times[two_shot], scene)
    for shape, us in KDA.items():
        scene = partial(targets.play, name="kda_decode", case=make_case(*shape), upstream=True)
        yield Point("KDA, {} heads, {} x {} rows".format(*shape), us, scene)


def traced(compilers: Compilers, point: Point) -> list[TracedLaunch]:
    version = code_version(
        "emulator", "upstream", *(f"evaluators/timing/{part}.py" for part in ("events", "costs", "launch"))
    )
    key = digest("point", version, point.name)
    return pickle.loads(Cache(cache_folder()).get(key, lambda: pickle.dumps(trace(compilers, point.scene))))


def fit(known: list[tuple[float, list[TracedLaunch]]]) -> Gpu:
    """Gauss-Newton on the logarithms, held to the priors."""
    prior, doubt = np.log([value for value, _ in PRIORS.values()]), np.array([d for _, d in PRIORS.values()])

    def gpu_at(x: np.ndarray) -> Gpu:
        return replace(GPU, **{name: float(f"{math.exp(each):.3g}") for name, each in zip(PRIORS, x, strict=True)})  # type: ignore[arg-type]

    def residuals(x: np.ndarray) -> np.ndarray:
        errors = [math.log(time_shares(gpu_at(x), launches).total() / us) for us, launches in known]
        return np.concatenate([np.array(errors) / NOISE_PERCENT, (x - prior) / doubt])

    x = prior
    for _ in range(3):
        here = residuals(x)
        slopes = np.stack([(residuals(x + step) - here) / 0.1 for step in 0.1 * np.eye(len(x))], 1)
        x = x - np.linalg.lstsq(slopes, here, rcond=None)[0]
    return gpu_at(x)


def main() -> None:
    compilers = Compilers()
    data = [(point, traced(compilers, point)) for point in points()]
    compilers.close()
    gpu = fit([(point.published_us, launches) for point, launches in data[::2]]) if "--fit" in sys.argv else GPU
    print({name: getattr(gpu, name) for name in PRIORS})
    times = {point.name: time_shares(gpu, launches).total() for point, launches in data}
    errors = [times[point.name] / point.published_us - 1 for point, _ in data]
    for index, ((point, _), error) in enumerate(zip(data, errors, strict=True)):
        half = "held out" if index % 2 else "fitted"
        print(f"{point.name:38}{point.published_us:6.2f} published {times[point.name]:6.2f} {error:+5.0%} {half}")
    for half, own in (("Fitted", errors[::2]), ("Held out", errors[1::2])):
        median, worst = statistics.median(map(abs, own)), max(own, key=abs)
        print(f"{half}: {len(own)} points, median error {median:.1%}, worst {worst:+.0%}")
    for tp, by_rows in ALL_REDUCE.items():
        published = [rows for rows, (one, two) in by_rows.items() if two < one]
        name = f"all-reduce TP{tp}, {{}} rows, {{}}-shot".format
        estimated = [rows for rows in by_rows if times[name(rows, 2)] < times[name(rows, 1)]]
        print(f"TP{tp}: two-shot wins at {published} rows as published, and at {estimated} as estimated")


if __name__ == "__main__":
    main()
