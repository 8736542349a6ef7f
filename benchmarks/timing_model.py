"""The timing model against timing_corpus/, with each family of kernels held out in turn.

Goals: a median error of 10% at most, 25% at the 90th percentile, and the right order for 90% of a family's pairs that
differ by more than 10%. It also prints the constants that all families give, for hardware.py. With --shipped it fits
nothing, and only tries those that are there.
"""

import itertools
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from timing_corpus.points import Estimate, Point, estimates, points, recorder

from warpsmith.emulator.machine import usable_cores

# Where a fit starts, and by what factor we doubt each. docs/timing.md says where they come from.
PRIORS = {
    "sustained_tb_s": (7.2, 1.05),
    "dram_cycles": (800, 1.2),
    "l2_cycles": (300, 1.3),
    "hbm_queue_cycles": (65, 2),
    "hbm_write_cost": (1.2, 1.2),
    "bulk_copy_cycles": (30, 2),
    "tensor_cycles": (70, 2),
    "boundary_us": (0.8, 1.25),
    "pdl_boundary_us": (0.6, 1.25),
    "nvlink_tb_s": (0.8, 1.2),
    "nvlink_cycles": (2000, 1.5),
}
NOISE, STEP = 0.1, 0.15  # as logarithms: the error that a fit expects of a point, and the step of its differences
_START, _DOUBT = np.log(list(PRIORS.values())).T


def constants(logarithms: np.ndarray) -> dict[str, float]:
    return {name: float(f"{value:.3g}") for name, value in zip(PRIORS, np.exp(logarithms), strict=True)}


def linearized(point: Point) -> np.ndarray:
    """The logarithm of its estimate at the priors, and then its slope in that of each constant."""
    one_gpu = point.family not in ("all_reduce", "reduce_and_norm", "moe_tail")
    moved = [i for i, name in enumerate(PRIORS) if not (one_gpu and name.startswith("nvlink"))]
    changes = [constants(_START), *(constants(_START + STEP * np.eye(len(PRIORS))[i]) for i in moved)]
    here, *there = np.log([each.us for each in estimates(point, changes)])
    slopes = np.zeros(len(PRIORS))
    slopes[moved] = (np.array(there) - here) / STEP
    return np.array([here, *slopes])


def fit(known: Sequence[Point], lines: np.ndarray) -> dict[str, float]:
    """One Gauss-Newton step from the priors, with Huber's weights, so that no mismodelled point bends it far."""
    gaps, slopes, shift = np.log([each.us for each in known]) - lines[:, 0], lines[:, 1:], np.zeros(len(PRIORS))
    for _ in range(20):
        weights = np.sqrt(np.minimum(1, NOISE / np.maximum(abs(gaps - slopes @ shift), 1e-9))) / NOISE
        rows, wanted = np.vstack([slopes * weights[:, None], np.diag(1 / _DOUBT)]), np.append(gaps * weights, 0 * shift)
        shift = np.linalg.lstsq(rows, wanted, rcond=None)[0]
    return constants(_START + shift)


def straight_line(us: np.ndarray, moved: np.ndarray, known: np.ndarray) -> np.ndarray:
    """A fixed time and a time for each byte from HBM, with the least relative error on the `known` points."""
    terms = np.stack([np.ones_like(moved), moved / 1e9], 1)
    return terms @ np.linalg.lstsq(terms[known] / us[known, None], np.ones(known.sum()), rcond=None)[0]


def summary(title: str, chosen: Sequence[Point], times: Sequence[float]) -> str:
    errors = abs(np.array(times) / [each.us for each in chosen] - 1)
    pairs = [
        (a.us - b.us) * (x - y) > 0
        for (a, x), (b, y) in itertools.combinations(zip(chosen, times, strict=True), 2)
        if a.family == b.family and max(a.us, b.us) > 1.1 * min(a.us, b.us)
    ]
    figures = (
        f"median {np.median(errors):5.1%}, 90th percentile {np.quantile(errors, 0.9):5.1%}, worst {errors.max():4.0%}"
    )
    return f"{title:34}{len(chosen):4} points: {figures}; {np.mean(pairs):6.1%} of {len(pairs)} pairs in order"


def report(every: Sequence[Point], found: Sequence[Estimate]) -> None:
    us, moved, families = (
        np.array([each.us for each in every]),
        np.array([each.hbm_bytes for each in found]),
        np.array([each.family for each in every]),
    )
    for point, estimate in zip(every, found, strict=True):
        times = f"{point.us:9.4g} measured {estimate.us:9.4g} {estimate.us / point.us - 1:+5.0%}"
        print(f"{point.family:16}{point.parameters:48}{times}")
    for family in dict.fromkeys(families):
        members = np.flatnonzero(families == family).tolist()
        print(summary(family, [every[i] for i in members], [found[i].us for i in members]))
    print(summary("The model", every, [each.us for each in found]))
    others = [straight_line(us, moved, families != each.family)[i] for i, each in enumerate(every)]
    print(summary("A line through the other families", every, others))
    own = [
        straight_line(us, moved, (families == each.family) & (np.arange(len(us)) != i))[i]
        for i, each in enumerate(every)
    ]
    print(summary("A line through the family's rest", every, own))


def main() -> None:
    every, folds = points(), dict[str, dict[str, float]]()
    recorder().prepare(each.recipe for each in every if each.recipe)
    with ProcessPoolExecutor(usable_cores()) as pool:
        if "--shipped" not in sys.argv:
            lines = np.array(list(pool.map(linearized, every)))
            for family in dict.fromkeys(each.family for each in every):
                known = [i for i, each in enumerate(every) if each.family != family]
                folds[family] = fit([every[i] for i in known], lines[known])
            print("Fitted to all:", fit(every, lines))
        report(
            every, [found for [found] in pool.map(estimates, every, ([folds.get(each.family, {})] for each in every))]
        )


if __name__ == "__main__":
    main()
