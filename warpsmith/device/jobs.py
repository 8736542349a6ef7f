"""Runs jobs in worker processes, so that a CUDA fault or a hang costs one job and poisons nothing.

A job is JSON: `bundles` by contender, and either `ceilings`, or `expected`, or `contract`, `case`, `seed`, `sms` and
perhaps `torch` or `emulated`. Paths are relative to a folder.
"""

import contextlib
import ctypes
import itertools
import json
import os
import shlex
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
from warpsmith.files import write_atomically
from warpsmith.sources import write_sources

if TYPE_CHECKING:
    from warpsmith.contracts.contract import Contract
    from warpsmith.contracts.spec import Case

Job = dict[str, Any]
JOB_SECONDS = 120
IMPORTS = "imports"  # beside a job's contract, the folder of the modules that it imports
CODE_DIGITS = 24  # of a fingerprint, which name a bundle
TORCHRUN = "WARPSMITH_TORCHRUN"
"""The variable that holds a command which starts {ranks} ranks, such as on {nodes} nodes with {per_node} each."""
_LOCAL_TORCHRUN = "-m torch.distributed.run --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")


def store_bundle(folder: Path, bundle: Bundle) -> str:
    write_atomically(folder / (path := f"bundles/{bundle.fingerprint()[:CODE_DIGITS]}.zip"), bundle.to_bytes())
    return path


def case_job(folder: Path, contract: "Contract", case: "Case", bundles: dict[str, Bundle], seed: int, sms: int) -> Job:
    """Writes the files that the job needs into `folder`. The bundles were compiled for `sms` SMs."""
    from warpsmith.contracts.captures import copy_to  # it loads torch

    write_atomically(folder / (path := f"contracts/{contract.content[:24]}/contract.py"), contract.source)
    write_sources((folder / path).parent / IMPORTS, contract.modules)
    copy_to((folder / path).parent, {name: file for name, file in contract.captures.items() if name == case.capture})
    stored = {name: store_bundle(folder, bundle) for name, bundle in bundles.items()}
    return {"contract": path, "case": asdict(case), "seed": seed, "sms": sms, "bundles": stored}


def python_module(module: str, *arguments: str) -> list[str]:
    """A command that runs one of our modules from this very copy of the package, as in a kit.

    The garbage collector is off until the module turns it on, which shortens the import of torch by a quarter.
    """
    start = "import gc, runpy, sys; gc.disable(); sys.path.insert(0, sys.argv.pop(1)); "
    start += "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    return [sys.executable, "-P", "-c", start, str(Path(__file__).resolve().parents[2]), module, *arguments]


def ranks_of(job: Job) -> int:
    return int(job.get("case", {}).get("dims", {}).get("ranks", 1))


def _torchrun(ranks: int, gpus: int) -> list[str] | None:
    """What goes before a worker's command. None if there is no way to that many GPUs."""
    if ranks == 1:
        return []
    if command := os.environ.get(TORCHRUN):
        for name, count in {"ranks": ranks, "nodes": -(-ranks // gpus), "per_node": min(ranks, gpus)}.items():
            command = command.replace(f"{{{name}}}", str(count))
        return [*shlex.split(command), "--no-python"]
    local = [sys.executable, *_LOCAL_TORCHRUN.split(), f"--nproc-per-node={ranks}", "--no-python"]
    return local if ranks <= gpus else None


def run_jobs(
    folder: Path,
    jobs: Sequence[Job],
    *,
    deadline: float = float("inf"),
    seconds: float = JOB_SECONDS,
    wrapper: Sequence[str] = (),
    gpus: int = 1,
    node_flags: Sequence[str] | None = None,
) -> Generator[dict[str, Any], None, None]:
    """One result a job, in order: the worker's, or `kernel_fault`, `fault` or `skipped`. A node has `gpus` GPUs.

    With torchrun's `node_flags`, this is one of several nodes that are each given the jobs, and share no folder.
    """
    done = 0
    while done < len(jobs) and time.monotonic() < deadline:
        ranks, alike = next(itertools.groupby(jobs[done:], ranks_of))
        own_node = [sys.executable, "-m", "torch.distributed.run", *(node_flags or ()), "--no-python"]
        if (starter := own_node if node_flags else _torchrun(ranks, gpus)) is None:
            done += 1
            reason = f"it needs {ranks} GPUs, and this machine has {gpus}; ${TORCHRUN} reaches more"
            yield {"skipped": reason, "unreachable": True}
            continue
        for result in _one_worker(folder, list(alike), deadline, seconds, wrapper, starter, bool(node_flags)):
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
    if ranks_of(job) > 1:
        return {"skipped": "compute-sanitizer is run on one rank only"}
    room = ["--num-cuda-barriers", "128"] * (tool == "synccheck")  # its own count overflows on a ring of mbarriers
    [result] = run_jobs(folder, [job], deadline=deadline, wrapper=[program, "--tool", tool, *room])
    output = result.pop("output", None)
    if output is not None and "SUMMARY: 0 " not in output:
        result["sanitizer"] = output
    return result


def _end_with_parent(prctl: Any = getattr(ctypes.CDLL(None), "prctl", None)) -> None:  # noqa: B008
    """A worker that outlived a kill of ours would keep its GPU, and a hung one for ever."""
    if prctl:
        prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG


def _one_worker(
    folder: Path,
    jobs: Sequence[Job],
    deadline: float,
    seconds: float,
    wrapper: Sequence[str],
    starter: Sequence[str],
    each_node: bool,
) -> Iterator[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=folder if starter else None) as scratch:  # the other nodes must see it
        plan, results, log = (Path(scratch, name).resolve() for name in ("plan.json", "results.jsonl", "log"))
        plan.write_text(json.dumps({"folder": str(folder.resolve()), "jobs": jobs, "each_node": each_node}))
        results.touch()
        command = [*starter, *wrapper, *python_module("warpsmith.device.worker", str(plan), str(results))]
        if not shutil.which(command[0]):
            yield {"fault": f"there is no program {command[0]}; check ${TORCHRUN}"}
            return
        with log.open("wb") as output:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                preexec_fn=_end_with_parent,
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
                    if seen or "ready" not in result:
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
            if starter:  # torchrun gives each rank a session of its own, so only it can stop them
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(45)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
