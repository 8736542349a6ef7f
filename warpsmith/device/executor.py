"""Checks and times bundles on the GPU."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.spec import Case, Contract
from warpsmith.contracts.workload import Workload
from warpsmith.device.driver import Device
from warpsmith.device.rounds import interleaved

L2_MULTIPLE = 3
"""The copies that one replay touches hold this many times the L2, so each call finds it cold."""
MIN_COPIES, MAX_COPIES = 2, 16384


class Rotation:
    """Copies of one workload's buffers in device memory."""

    def __init__(self, device: Device, workload: Workload, count: int) -> None:
        self.device, self.workload, self.count = device, workload, count
        self._offsets, self._size = {}, 0
        for name, data in workload.memory.items():
            self._offsets[name] = self._size
            self._size += data.numel() + -data.numel() % 256
        self._base = device.allocate(self._size * count)

    def symbols(self, copy: int) -> dict[str, int]:
        addresses = {name: self._base + copy * self._size + offset for name, offset in self._offsets.items()}
        return {**addresses, **self.workload.case.scalars}

    def begin_epoch(self) -> None:
        self.workload.begin_epoch()
        for name, data in self.workload.memory.items():
            self.device.upload(self.symbols(0)[name], data)
        filled = 1
        while filled < self.count:
            more = min(filled, self.count - filled)
            self.device.copy(self._base + filled * self._size, self._base, more * self._size)
            filled += more

    def problem_in(self, copy: int) -> str | None:
        for name, data in self.workload.memory.items():
            if name not in self.workload.adopted:
                self.device.download(data, self.symbols(copy)[name])
        return self.workload.judge().problem

    def launch_all(self, bundle: Bundle) -> None:
        for copy in range(self.count):
            self.device.launch(bundle, self.symbols(copy))


def copies_for_cold_l2(device: Device, moved_bytes: int) -> int:
    return min(MAX_COPIES, max(MIN_COPIES, math.ceil(L2_MULTIPLE * device.card.l2_bytes / moved_bytes)))


def check_numerics(device: Device, contract: Contract, case: Case, bundle: Bundle, seed: int) -> str | None:
    rotation = Rotation(device, Workload(contract, case, seed), 1)
    device.load(bundle)
    for _ in range(case.epochs):
        rotation.begin_epoch()
        rotation.launch_all(bundle)
        if problem := rotation.problem_in(0):
            return problem
    return None


def run_case(
    device: Device,
    contract: Contract,
    case: Case,
    bundles: Mapping[str, Bundle],
    seed: int,
    *,
    with_torch: bool = False,
) -> dict[str, dict[str, Any]]:
    """For each contender, a `problem` or, if the case is timed, `samples_us`. Round i of each was taken together."""
    results: dict[str, dict[str, Any]] = {name: {} for name in bundles}
    for name, bundle in bundles.items():
        if problem := check_numerics(device, contract, case, bundle, seed):
            results[name]["problem"] = problem
        device.release()
    passed = {name: bundle for name, bundle in bundles.items() if not results[name]}
    if not (case.timed and passed):
        return results

    rotation = Rotation(
        device, Workload(contract, case, seed + 1), copies_for_cold_l2(device, contract.moved_bytes(case))
    )
    rotation.begin_epoch()
    graphs = {name: device.capture(partial(rotation.launch_all, bundle)) for name, bundle in passed.items()}
    baselines = {}
    if with_torch:
        from warpsmith.device import torch_baseline

        try:
            baselines[torch_baseline.NAME] = torch_baseline.capture(rotation)
        except Exception as error:  # it needs a CUDA build of torch, Triton and a C compiler
            results[torch_baseline.NAME] = {"problem": f"{type(error).__name__}: {error}"[:500]}
    for name, samples in interleaved(device.time_us, graphs | baselines).items():
        results[name] = {"samples_us": [sample / rotation.count for sample in samples]}

    # The very graph that was timed must turn new inputs into right outputs.
    for name, replay in graphs.items():
        rotation.begin_epoch()
        replay()
        if problem := rotation.problem_in(rotation.count - 1) or rotation.problem_in(0):
            results[name] = {"problem": f"after timing, in the CUDA graph: {problem}"}
    device.release()
    return results
