"""How often the numerical gate refuses a right kernel. Goal: under 1 seed in 1,000, on the quick cases of two targets.

python benchmarks/false_failures.py [SEEDS [TARGET...]]. The seeds take the tuner's configurations in turn, and each of
those adds in an order of its own, none of which is the reference's.
"""

import random
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from warpsmith.buckets import DECODE_BUCKETS
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.verdict import CaseResult
from warpsmith.hardware import GPUS
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.target import find_target

ORDERS = 4


def orders(evaluator: Evaluator) -> list[Candidate]:
    own, dims = evaluator.target.candidate(), [case.dims for case in evaluator.contract.cases]
    space = evaluator.space(own)
    configs = [each for each in space.configs() if not any(space.broken_constraint(each, shape) for shape in dims)]
    return [
        replace(own, tuned={evaluator.gpu.name: {bucket: {"config": config} for bucket in DECODE_BUCKETS}})
        for config in random.Random(0).sample(configs, min(ORDERS, len(configs)))
    ]


def measure(name: str, seeds: int) -> None:
    with Evaluator(find_target(name), Options(GPUS["gb300"])) as evaluator, ThreadPoolExecutor(2) as pool:
        kernels = orders(evaluator)
        cases = [replace(case, timed=False) for case in evaluator.cases(False, 0)]

        def check(seed: int) -> list[CaseResult]:
            return evaluator.check_each(kernels[seed % len(kernels)], cases, seed)

        failed, worst = 0, 0.0
        for seed, results in enumerate(pool.map(check, range(seeds))):
            problems = [f"{each.case}: {each.problem}" for each in results if each.outcome != "pass"]
            failed, worst = failed + bool(problems), max(worst, *(each.worst_error or 0 for each in results))
            for problem in problems:
                print(f"  seed {seed}, {problem}", flush=True)
    print(f"{name}: {failed} of {seeds} seeds fail, in {len(kernels)} orders; worst error {worst:.0%} of its bound")


if __name__ == "__main__":
    for target in sys.argv[2:] or ("attn_res", "kda_decode"):
        measure(target, int(sys.argv[1]) if sys.argv[1:] else 2000)
