"""The process that touches the GPU: `python -m warpsmith.device.worker PLAN RESULTS`.

It appends one JSON line a job. A CUDA fault ruins the context, so the first one ends the process.
"""

import json
import sys
from pathlib import Path
from typing import Any

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.spec import Case, Contract
from warpsmith.device import ceilings, executor
from warpsmith.device.driver import CudaError, Device


def run_job(device: Device, folder: Path, job: dict[str, Any]) -> dict[str, Any]:
    bundles = {name: Bundle.from_bytes((folder / path).read_bytes()) for name, path in job["bundles"].items()}
    if job.get("ceilings"):
        return {"ceilings": ceilings.measure(device, bundles)}
    contract, case = Contract(folder / job["contract"]), Case(**job["case"])
    return {
        "contenders": executor.run_case(
            device, contract, case, bundles, job["seed"], with_torch=job.get("torch", False)
        )
    }


def main(plan_path: str, results_path: str) -> None:
    plan = json.loads(Path(plan_path).read_text())
    device = Device()
    with open(results_path, "a", buffering=1) as results:
        print(json.dumps({"ready": True}), file=results)
        for job in plan["jobs"]:
            try:
                print(json.dumps(run_job(device, Path(plan["folder"]), job)), file=results)
            except Exception as error:
                blame = "kernel_fault" if isinstance(error, CudaError) and error.caused_by_kernel else "fault"
                print(json.dumps({blame: f"{type(error).__name__}: {error}"}), file=results)
                return


if __name__ == "__main__":
    main(*sys.argv[1:])
