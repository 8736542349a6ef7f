"""Runs jobs in worker processes, so that a CUDA fault or a hang costs one job and poisons nothing.

A job is JSON: `bundles` by contender, and either `ceilings`, or `contract`, `case`, `seed` and
perhaps `torch`. Paths are relative to a folder.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warpsmith.bundle.format import Bundle
from warpsmith.files import digest, write_atomically

if TYPE_CHECKING:
    from warpsmith.contracts.spec import Case, Contract

Job = dict[str, Any]
JOB_SECONDS = 120
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")


def store_bundle(folder: Path, bundle: Bundle) -> str:
    write_atomically(folder / (path := f"bundles/{bundle.fingerprint()[:24]}.zip"), bundle.to_bytes())
    return path


def case_job(folder: Path, contract: "Contract", case: "Case", bundles: dict[str, Bundle], seed: int) -> Job:
    """Writes the files that the job needs into `folder`."""
    write_atomically(folder / (path := f"contracts/{digest(contract.source)[:24]}.py"), contract.source)
    stored = {name: store_bundle(folder, bundle) for name, bundle in bundles.items()}
    return {"contract": path, "case": asdict(case), "seed": seed, "bundles": stored}


def python_module(module: str, *arguments: str) -> list[str]:
    """A command that runs one of our modules from this very copy of the package, as in a kit."""
    start = (
        "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    return [sys.executable, "-P", "-c", start, str(Path(__file__).resolve().parents[2]), module, *arguments]


def run_jobs(
    folder: Path,
    jobs: Sequence[Job],
    *,
    deadline: float = float("inf"),
    seconds: float = JOB_SECONDS,
    wrapper: Sequence[str] = (),
) -> Generator[dict[str, Any], None, None]:
    """One result a job, in order: the worker's, or `kernel_fault`, `fault` or, past the deadline, `skipped`."""
    done = 0
    while done < len(jobs) and time.monotonic() < deadline:
        for result in _one_worker(folder, jobs[done:], deadline, seconds, wrapper):
            done += 1
            yield result
    for _ in jobs[done:]:
        yield {"skipped": "out of time"}


def find_sanitizer() -> str | None:
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path="/usr/local/cuda/bin")


def run_sanitized(folder: Path, job: Job, tool: str, deadline: float = float("inf")) -> dict[str, Any]:
    """The result has `sanitizer`, its output, unless that ends in a clean summary."""
    if not (program := find_sanitizer()):
        return {"skipped": "compute-sanitizer is not installed"}
    [result] = run_jobs(folder, [job], deadline=deadline, wrapper=[program, "--tool", tool])
    output = result.pop("output", None)
    if output is not None and "SUMMARY: 0 " not in output:
        result["sanitizer"] = output
    return result


def _one_worker(
    folder: Path, jobs: Sequence[Job], deadline: float, seconds: float, wrapper: Sequence[str]
) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        plan, results, log = (Path(scratch, name) for name in ("plan.json", "results.jsonl", "log"))
        plan.write_text(json.dumps({"folder": str(folder.resolve()), "jobs": jobs}))
        results.touch()
        command = [*wrapper, *python_module("warpsmith.device.worker", str(plan), str(results))]
        with log.open("wb") as output:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )

        def output_tail() -> str:
            return log.read_text(errors="replace")[-3000:]

        try:
            seen, since = 0, time.monotonic()  # the first line only says that the device is ready
            while seen <= len(jobs):
                ended = process.poll() is not None
                lines = results.read_text().split("\n")[:-1]
                if len(lines) > seen and (ended or not wrapper):  # a wrapper reports as it exits
                    result = json.loads(lines[seen])
                    if seen:
                        yield result | ({"output": output_tail()} if wrapper else {})
                    if "fault" in result or "kernel_fault" in result:
                        return
                    seen, since = seen + 1, time.monotonic()
                elif ended:
                    yield {"fault": f"the GPU worker died (status {process.returncode}): {output_tail()}"}
                    return
                elif time.monotonic() > deadline:
                    return
                elif time.monotonic() > since + seconds:
                    yield {"kernel_fault" if seen else "fault": f"no answer from the GPU in {seconds:g} s"}
                    return
                else:
                    time.sleep(0.05)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
