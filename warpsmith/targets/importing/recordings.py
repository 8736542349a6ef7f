"""Turns a file's workloads into an operator's, and their recorded tensors into captures."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from warpsmith.errors import InputError, unknown
from warpsmith.targets.importing.axes import Axes
from warpsmith.targets.importing.draft import Draft
from warpsmith.targets.importing.formats import Given, Workload

MOST_TIMED = 24


def add_workloads(draft: Draft, axes: Axes, workloads: Sequence[Workload], beside: Path, scratch: Path) -> None:
    """Paths are looked for in `beside` and above it. The captures are written to `scratch`."""
    distinct = {repr(_call(draft, axes, each)): each for each in reversed(workloads) if all(each.axes.values())}
    ordered = sorted(distinct.values(), key=lambda each: [each.axes.get(name, 0) for name in axes.ranges])
    if len(ordered) > MOST_TIMED:
        draft.notes.append(
            f"{MOST_TIMED} of the {len(ordered)} distinct workloads are timed, from the smallest to the largest."
        )
        ordered = [ordered[index * (len(ordered) - 1) // (MOST_TIMED - 1)] for index in range(MOST_TIMED)]
    for number, workload in enumerate(ordered):
        call, given = (
            _call(draft, axes, workload),
            {n: each for n, each in workload.inputs.items() if n in draft.tensors},
        )
        if tensors := {
            name: _tensor(each, beside) for name, each in given.items() if each.type in ("safetensors", "scalar")
        }:
            call["capture"] = name = f"workload{number}"
            draft.captures[name] = scratch / f"{name}.safetensors"
            safetensors.torch.save_file(_renumbered(tensors, draft, axes), draft.captures[name])
        draft.workloads.append(call)


def size_limits(draft: Draft, axes: Axes, workloads: Sequence[Workload]) -> list[str]:
    """Constraints that keep a tensor within its largest workload. Its axes need not all be largest at once."""
    limits: dict[str, int] = {}
    for tensor in draft.tensors.values():
        if len(own := [name for name in axes.ranges if name in tensor.shape and name in workloads[0].axes]) > 1:
            most = max(math.prod(each.axes[name] for name in own) for each in workloads)
            limits |= {" * ".join(own): most} if most < math.prod(axes.ranges[name][-1] for name in own) else {}
    return [f"{product} <= {most}" for product, most in limits.items()]


def _call(draft: Draft, axes: Axes, workload: Workload) -> dict[str, Any]:
    call: dict[str, Any] = {name: workload.axes[name] for name in axes.ranges if name in workload.axes}
    scalars = (name for name, each in draft.inputs.items() if isinstance(each, str) and name in workload.inputs)
    call |= {name: value for name in scalars if (value := workload.inputs[name].value) is not None}
    absent = [name for name, each in draft.tensors.items() if "optional" in each.flags and name not in workload.inputs]
    return call | ({"without": absent} if absent else {})


def _tensor(given: Given, beside: Path) -> torch.Tensor:
    if not given.path:
        return torch.tensor(given.value)
    folders = beside.resolve(), *beside.resolve().parents, Path.cwd()
    if not (path := next((each / given.path for each in folders if (each / given.path).is_file()), None)):
        raise InputError(f"a workload names {given.path}, which is neither in {beside} nor in a folder above it")
    try:
        with safetensors.safe_open(path, "pt") as file:
            if given.tensor_key not in (keys := file.keys()):
                raise InputError(f"{path}: {unknown('tensor_key', given.tensor_key, keys)}")
            return file.get_tensor(given.tensor_key).clone()
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file ({error}); is it still a Git LFS pointer?") from None


def _renumbered(tensors: dict[str, torch.Tensor], draft: Draft, axes: Axes) -> dict[str, torch.Tensor]:
    """A contract numbers from 0 the slots of a cache that a call uses. It has one more of them than of indices."""
    for axis in axes.caches:
        indices = [name for name in tensors if draft.tensors[name].values == f"ws.Into({axis!r})"]
        held = [name for name in tensors if draft.tensors[name].shape[:1] == [axis]]
        if not indices:
            tensors = {name: each for name, each in tensors.items() if name not in held}
            continue
        used = torch.cat([tensors[name].flatten().long() for name in indices]).unique()
        used, count = used[used >= 0], 1 + max(tensors[name].numel() for name in indices)
        for name in held:
            if len(used) and used[-1] >= len(tensors[name]):
                raise InputError(
                    f"a workload's {indices[0]} points to slot {int(used[-1])}, and {name} has {len(tensors[name])}"
                )
            tensors[name] = tensors[name][torch.cat([used, used.new_zeros(count - len(used))])]
        for name in indices:
            tensors[name] = torch.where(tensors[name] < 0, -1, torch.searchsorted(used, tensors[name].long()))
    return tensors
