"""An evaluator's workers on a Ray cluster: compiling and emulating on its CPUs, timing on its GPUs.

Every node needs the same warpsmith installed, and no shared folder. Results are cached by the caller alone.
"""

import contextlib
import functools
import logging
import socket
import tempfile
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from warpsmith.bundle.compiler import Compiler, Limits, Request
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case
from warpsmith.device import jobs as local
from warpsmith.device.jobs import Job, ranks_of
from warpsmith.errors import InputError, ToolFault
from warpsmith.evaluators import measure
from warpsmith.evaluators.cache import code_version
from warpsmith.evaluators.memory import slots_for
from warpsmith.evaluators.processes import RETRIES, Outcome, guarded, unwrapped
from warpsmith.evaluators.verdict import CaseResult
from warpsmith.evaluators.workers import COMPILER_CODE, GATE_CODE
from warpsmith.files import cache_folder, write_atomically
from warpsmith.hardware import Gpu
from warpsmith.sources import Sources
from warpsmith.targets.library import installation

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy
except ImportError:
    raise InputError("--ray needs Ray: pip install 'ray>=2.50'") from None

Reply = dict[str, Any]


@dataclass(frozen=True)
class Cluster:
    cpus: int
    most_cpus: int
    """Of one node."""
    gpus_by_node: Mapping[str, int]

    def gpu(self) -> Gpu | None:
        on_each = [
            _submit(
                measure.present_gpu,
                num_cpus=0,
                num_gpus=1,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, False),
            )
            for node in self.gpus_by_node
        ]
        if len(kinds := set(map(_result, on_each))) > 1:
            names = sorted(gpu.name if gpu else "an unsupported one" for gpu in kinds)
            raise InputError(f"the cluster mixes GPUs ({', '.join(names)}), and a run's times must come from one kind")
        return next(iter(kinds), None)


def connect(address: str) -> Cluster:
    if not ray.is_initialized():
        host, _, port = address.removeprefix("ray://").rpartition(":")
        if address != "auto" and not (host and port.isdecimal()):
            raise InputError(f"--ray {address!r} must be HOST:PORT, ray://HOST:PORT or auto")
        try:
            if address != "auto":  # Ray itself would keep trying for minutes
                socket.create_connection((host.strip("[]"), int(port)), 10).close()
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, OverflowError, RuntimeError) as error:
            raise InputError(f"cannot join the Ray cluster at {address}: {error}") from None
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if not any(cpus := [int(each.get("CPU", 0)) for each in nodes.values()]):
        raise InputError(f"the Ray cluster at {address} has no CPU")
    return Cluster(sum(cpus), max(cpus), {node: int(each["GPU"]) for node, each in nodes.items() if each.get("GPU")})


class RayWorkers:
    def __init__(self, address: str, limits: Limits, allow_unsandboxed: bool) -> None:
        self._cluster, self._compiling = connect(address), (limits, allow_unsandboxed)
        self._captures: dict[str, Any] = {}

    def compile(self, request: Request) -> bytes:
        return bytes(_result(_submit(_compile, request, *self._compiling, num_cpus=1)))

    def on_cpu(self, function: Callable[..., Any], contract: Contract, case: Case, *arguments: Any) -> Any:
        captures = {}
        if (name := case.capture) in contract.captures:
            if (content := contract.capture_hashes[name]) not in self._captures:
                self._captures[content] = ray.put(contract.captures[name].read_bytes())
            captures[name] = content, self._captures[content]
        cpus = min(self._cluster.most_cpus, slots_for(contract, case))
        parts = contract.path, contract.source, contract.modules, captures
        return _result(_submit(_on_cpu, function, *parts, case, *arguments, num_cpus=cpus))

    def on_device(self, *arguments: Any) -> list[CaseResult]:
        return measure.on_device(*arguments, cards=self)  # type: ignore[misc]

    def run(self, folder: Path, jobs: Sequence[Job]) -> Generator[Reply, None, None]:
        files = _packed(folder)
        for ranks, alike in groupby(jobs, ranks_of):
            if ranks == 1:
                yield from _result(_submit(_on_gpus, files, list(alike), None, num_cpus=0, num_gpus=1))
            else:
                yield from (self._on_ranks(files, job, ranks) for job in alike)

    def sanitized(self, folder: Path, job: Job, tool: str) -> Reply:
        return dict(_result(_submit(_sanitized, _packed(folder), job, tool, num_cpus=0, num_gpus=1)))

    def close(self) -> None:
        self._captures.clear()

    def _on_ranks(self, files: Mapping[str, bytes], job: Job, ranks: int) -> Reply:
        """On as few nodes as can hold them, with the same number on each."""
        counts = self._cluster.gpus_by_node.values()
        fits = [n for n in range(ranks, 0, -1) if ranks % n == 0 and sum(count >= n for count in counts) >= ranks // n]
        if not fits:
            return {"skipped": f"it needs {ranks} GPUs, evenly over nodes, and the cluster's have {list(counts)}"}
        for _ in range(RETRIES):  # the ranks wait for each other, so they are retried together
            try:
                return _in_group(files, job, ranks // fits[0], fits[0])
            except _Lost:
                continue
        return _in_group(files, job, ranks // fits[0], fits[0])


def _in_group(files: Mapping[str, bytes], job: Job, nodes: int, per_node: int) -> Reply:
    group = ray.util.placement_group([{"GPU": per_node}] * nodes, "STRICT_SPREAD")

    def on(node: int, function: Callable[..., Any], *arguments: Any) -> Any:
        place = PlacementGroupSchedulingStrategy(group, node)
        return _submit(function, *arguments, num_cpus=0, num_gpus=per_node, max_retries=0, scheduling_strategy=place)

    try:
        host, port = _result(on(0, _meeting_place))
        flags = [f"--nnodes={nodes}", f"--nproc-per-node={per_node}", f"--master-addr={host}", f"--master-port={port}"]
        waiting = started = [on(node, _on_gpus, files, [job], [*flags, f"--node-rank={node}"]) for node in range(nodes)]
        while waiting:
            ended, waiting = ray.wait(waiting)
            _result(ended[0])
        replies = [_result(each)[0] for each in started]
    finally:
        ray.util.remove_placement_group(group)
    # A rank's CUDA fault shows on the other nodes as a lost peer or a hang.
    faults = sorted((each for each in replies if "kernel_fault" in each), key=lambda each: "no answer" in str(each))
    return dict(next(iter([*faults, *(each for each in replies if "fault" in each)]), replies[0]))


class _Lost(ToolFault):
    pass


def _submit(function: Callable[..., Any], *arguments: Any, **resources: Any) -> Any:
    return _task.options(**{"max_retries": RETRIES + 1, **resources}).remote(
        code_version(*GATE_CODE, *COMPILER_CODE), function, *arguments
    )


def _result(reference: Any) -> Any:
    try:
        return unwrapped(ray.get(reference))
    except (ray.exceptions.RayError, ray.exceptions.RaySystemError, ConnectionError) as error:
        raise _Lost(f"a Ray worker failed, also when it was tried again: {str(error)[-600:]}") from None


def _packed(folder: Path) -> dict[str, bytes]:
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


# The rest runs on the workers.


def _checked(version: str, function: Callable[..., Any], *arguments: Any) -> Outcome:
    if version != code_version(*GATE_CODE, *COMPILER_CODE):
        problem = f"{socket.gethostname()} has another build of warpsmith, torch or the CuTe compiler than this machine"
        return None, InputError(problem)
    return guarded(function, *arguments)


_task = ray.remote(_checked)


@functools.cache
def _compiler(limits: Limits, allow_unsandboxed: bool) -> Compiler:
    return Compiler(installation(), limits, allow_unsandboxed)


def _compile(request: Request, limits: Limits, allow_unsandboxed: bool) -> bytes:
    return _compiler(limits, allow_unsandboxed).compile(request).to_bytes()


def _on_cpu(
    function: Callable[..., Any],
    path: Path,
    source: str,
    modules: Sources,
    captures: Mapping[str, tuple[str, Any]],
    *arguments: Any,
) -> Any:
    files = {name: cache_folder() / "captures" / content for name, (content, _) in captures.items()}
    for name, file in files.items():
        if not file.exists():
            write_atomically(file, ray.get(captures[name][1]))
    return function(Contract(path, source, files, modules), *arguments)


def _meeting_place() -> tuple[str, int]:
    with socket.socket() as probe:
        probe.bind((host := ray.util.get_node_ip_address(), 0))
        return host, probe.getsockname()[1]


def _unpacked(files: Mapping[str, bytes], folder: str) -> Path:
    for name, data in files.items():
        write_atomically(Path(folder, name), data)
    return Path(folder)


def _on_gpus(files: Mapping[str, bytes], jobs: Sequence[Job], torchrun: Sequence[str] | None) -> list[Reply]:
    """The jobs run in a child, so a CUDA fault or a hang ends with it. Ray has chosen its GPUs.

    The first fault settles the verdict. Going on would let a kernel that hangs hold the GPU once for each job.
    """
    replies = []
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(local.run_jobs(_unpacked(files, folder), jobs, node_flags=torchrun)) as coming,
    ):
        for reply in coming:
            replies.append(reply)
            if "fault" in reply or "kernel_fault" in reply:
                break
    return replies


def _sanitized(files: Mapping[str, bytes], job: Job, tool: str) -> Reply:
    with tempfile.TemporaryDirectory() as folder:
        return local.run_sanitized(_unpacked(files, folder), job, tool)
