"""Warp instructions a second on one core, with every check on. Goal: 20 million."""

import time

from warpsmith.contracts.workload import Workload
from warpsmith.emulator.machine import Machine
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.placing import emulate
from warpsmith.hardware import GPUS
from warpsmith.targets.target import find_target

REPEATS = 7


def main() -> None:
    gpu = GPUS["gb300"]
    for target in map(find_target, ("attn_res", "kda_decode")):
        candidate = target.candidate()
        with Evaluator(target, Options(gpu)) as evaluator:
            for case in [case for case in target.contract.cases if case.timed and case.dims["rows"] == 64]:
                bundle, workload = evaluator.bundle(candidate, case), Workload(target.contract, case, seed=0)
                rates = []
                for _ in range(REPEATS):
                    workload.begin_epoch()
                    machine = Machine(gpu, sources={})
                    start = time.perf_counter()
                    findings = emulate(machine, bundle, [workload])
                    rates.append(machine.instructions / (time.perf_counter() - start) / 1e6)
                    assert not findings, findings
                median = sorted(rates)[REPEATS // 2]
                print(f"{target.name:12} {case.name:10} {median:5.1f} million warp instructions a second")


if __name__ == "__main__":
    main()
