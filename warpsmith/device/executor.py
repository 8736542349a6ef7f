"""Checks and times bundles on the GPU."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case
from warpsmith.contracts.workload import Workload
from warpsmith.device.driver import Device
from warpsmith.device.rotation import Rotation
from warpsmith.device.rounds import interleaved
from warpsmith.device.team import Alone

L2_MULTIPLE = 3
"""The copies that one replay touches hold this many times the L2, so each call finds it cold."""
MAX_COPIES = 16384
MEMORY_SHARE = 0.8
"""Of the card, that one call's buffers may span. The emulator has checked the larger ones."""


def copies_for_cold_l2(device: Device, moved_bytes: int) -> int:
    """An even number, since mailboxes take turns."""
    return min(MAX_COPIES, 2 * math.ceil(L2_MULTIPLE * device.card.l2_bytes / moved_bytes / 2))


def check_numerics(device: Device, workload: Workload, bundle: Bundle, team: Alone) -> str | None:
    rotation = None
    device.load(bundle)
    for _ in range(workload.case.epochs):
        workload.begin_epoch()
        if workload.call.move:
            device.release()
            team.release()
            if workload.call.span > MEMORY_SHARE * device.memory_bytes():  # no deployment on this card brings it
                continue
        if workload.call.move or not rotation:
            rotation = Rotation(device, workload, 1, team)
        rotation.upload()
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
    team: Alone | None = None,
) -> dict[str, dict[str, Any]]:
    """For each contender, a `problem` or, if the case is timed, `samples_us`. Round i of each was taken together."""
    team = team or Alone()
    if team.size != case.ranks:
        raise RuntimeError(f"{case.name} needs {case.ranks} ranks, but {team.size} were started")
    results: dict[str, dict[str, Any]] = {name: {} for name in bundles}
    for name, bundle in bundles.items():
        if problem := check_numerics(device, Workload(contract, case, seed), bundle, team):
            results[name]["problem"] = problem
        device.release()
        team.release()
    passed = {name: bundle for name, bundle in bundles.items() if not results[name]}
    if not (case.timed and passed):
        return results

    # Each kernel has scratch of its own in every copy, and that may be far more than a call moves.
    size = sum(each.size_bytes * (1 + len(passed) * (each.role == "scratch")) for each in contract.buffers(case))
    room = 2 * max(1, int(MEMORY_SHARE * device.memory_bytes() / size / 2))
    copies = min(room, copies_for_cold_l2(device, contract.moved_bytes(case)))
    rotation = Rotation(device, Workload(contract, case, seed + 1), copies, team)
    rotation.begin_epoch()
    turns = {name: rotation.with_own_scratch() for name in passed}
    graphs = {name: device.capture(partial(turns[name].launch_all, bundle)) for name, bundle in passed.items()}
    baselines = {}
    if with_torch:
        from warpsmith.device import torch_baseline

        try:
            baselines[torch_baseline.NAME] = torch_baseline.capture(rotation)
        except Exception as error:  # it needs a CUDA build of torch, Triton and a C compiler
            results[torch_baseline.NAME] = {"problem": f"{type(error).__name__}: {error}".partition("\n")[0][:500]}
    for name, samples in interleaved(device.time_us, graphs | baselines).items():
        slowest = map(max, zip(*team.everyones(samples), strict=True))
        results[name] = {"samples_us": [sample / rotation.count for sample in slowest]}

    # The very graph that was timed must turn new inputs into right outputs.
    for name, replay in graphs.items():
        rotation.begin_epoch()
        replay()
        if problem := turns[name].problem_in(rotation.count - 1) or turns[name].problem_in(0):
            results[name] = {"problem": f"after timing, in the CUDA graph: {problem}"}
    device.release()
    team.release()
    return results
