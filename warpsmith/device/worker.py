"""The process that touches the GPU: `python -m warpsmith.device.worker PLAN RESULTS`.

Under torchrun it is one rank. Rank 0, or the first of each node, appends one JSON line a job.
A CUDA fault ruins the context, so the first one ends the process.
"""

import gc
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case
from warpsmith.contracts.workload import Workload
from warpsmith.device import ceilings, conformance, executor
from warpsmith.device.driver import CudaError, Device, own_gpu
from warpsmith.device.jobs import IMPORTS, ranks_of
from warpsmith.device.team import Alone, Team
from warpsmith.sources import read_sources


def run_job(device: Device, team: Alone, folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    bundles = {name: Bundle.from_bytes((folder / path).read_bytes()) for name, path in job["bundles"].items()}
    if job.get("ceilings"):
        probes = bundles["probes"]
        return {
            "ceilings": ceilings.measure_hop(device, probes, team)
            if team.size > 1
            else ceilings.measure(device, probes)
        }
    if "expected" in job:
        expected = conformance.Expected.from_bytes((folder / job["expected"]).read_bytes())
        return {
            "instructions": conformance.compare(expected, conformance.run_forms(device, bundles["forms"], expected))
        }
    if job["sms"] != device.card.sms:  # a grid that waits on itself could hang
        raise RuntimeError(f"the kernel is for {job['sms']} SMs, and this {device.card.name} has {device.card.sms}")
    path, case = folder / job["contract"], Case(**job["case"])
    contract = Contract(path, modules=read_sources(path.parent / IMPORTS))
    if "emulated" in job:
        [bundle], emulated = bundles.values(), np.load(folder / job["emulated"])
        return conformance.compare_outputs(device, Workload(contract, case, job["seed"]), bundle, emulated)
    return {
        "contenders": executor.run_case(
            device, contract, case, bundles, job["seed"], with_torch=job.get("torch", False), team=team
        )
    }


def main(plan_path: str, results_path: str) -> None:
    gc.freeze()
    gc.enable()
    plan = json.loads(Path(plan_path).read_text())
    device, team = Device(), Team() if ranks_of(plan["jobs"][0]) > 1 else Alone()

    def report(result: dict[str, Any]) -> None:
        with open(results_path, "a") as results:
            results.write(json.dumps(result) + "\n")

    reports = not (own_gpu() if plan["each_node"] else team.rank)
    if reports:
        report({"ready": True})
    for job in plan["jobs"]:
        try:
            result = run_job(device, team, Path(plan["folder"]), job)
        except Exception as error:  # any rank reports its own, and the first report counts
            blame = "kernel_fault" if isinstance(error, CudaError) and error.caused_by_kernel else "fault"
            return report({blame: f"rank {team.rank}: " * (team.size > 1) + f"{type(error).__name__}: {error}"})
        if reports:
            report(result)
        team.everyones(None)


if __name__ == "__main__":
    main(*sys.argv[1:])
