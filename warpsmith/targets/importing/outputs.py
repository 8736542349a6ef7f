"""Settles an operator's outputs from what its reference really returns, which its definition may misstate."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warpsmith.contracts.plain_reference import UNIFORMS, returned_values
from warpsmith.contracts.values import value_of
from warpsmith.errors import InputError
from warpsmith.targets.importing.axes import Axes, names_in
from warpsmith.targets.importing.draft import Draft, TensorDraft
from warpsmith.targets.importing.formats import Argument, Problem
from warpsmith.targets.importing.inputs import checked_dtype, sizes_of
from warpsmith.targets.importing.trials import Sample, fitted


def add_outputs(draft: Draft, problem: Problem, axes: Axes, found: Sequence[Sample]) -> dict[str, str]:
    """Returns the buffer of each of the definition's outputs."""
    results, buffers = [returned_values(each.result) for each in found], dict[str, str]()
    for name in set[str]().union(*(each.changed for each in found)):
        draft.tensors[name].flags.add("in_place")
    for place, name in enumerate(problem.outputs or _own_names(found[0].result)):
        declared, values = problem.outputs.get(name), [each[place] for each in results if place < len(each)]
        home = declared and _home(name, declared, problem, draft.tensors, axes)
        if not values and home and "in_place" in draft.tensors[home].flags:
            buffers[name] = home
        elif not values:
            draft.notes.append(f"The reference does not compute the output {name}, SO THE KERNEL DOES NOT WRITE IT.")
        elif not all(isinstance(each, torch.Tensor) for each in values):
            raise InputError(
                f"the reference returns a {type(values[0]).__name__} as its output {name}, and not a tensor"
            )
        elif home:
            buffers[name], draft.outputs[home] = home, None
            draft.tensors[home].flags.discard("in_place")
        else:
            buffers[name] = own = f"{name}_out" if name in {*draft.inputs, *axes.names} else name
            shape = _shape(name, declared, values, found, axes)
            draft.outputs[own] = TensorDraft(_dtype(name, declared, values[0], draft.notes), shape)
    if not draft.outputs and not any("in_place" in each.flags for each in draft.tensors.values()):
        raise InputError("the reference returns nothing and changes none of its inputs")
    if found[0].uniforms:
        count = fitted([each.uniforms for each in found], found, list(axes.ranges), "the count of random numbers")
        draft.inputs[UNIFORMS] = TensorDraft("float32", [count], "ws.Uniform()")
        draft.notes.append(
            f"The reference draws random numbers. They are the input {UNIFORMS}, taken in turn. A draw of "
            "multinomial is the first index at which the running sum of its weights passes its number "
            "times their total."
        )
    return buffers


def _own_names(result: Any) -> list[str]:
    if isinstance(result, Mapping) or hasattr(result, "_fields"):
        return list(getattr(result, "_fields", result))
    return ["out"] if (count := len(returned_values(result))) == 1 else [f"out{index}" for index in range(count)]


def _home(name: str, output: Argument, problem: Problem, inputs: Mapping[str, TensorDraft], axes: Axes) -> str | None:
    """The input that it overwrites. A cache is never copied whole."""
    alike = [key for key, each in inputs.items() if each.shape == sizes_of(output)]
    named = [key for key in alike if key in (name, output.param) or (problem.inputs[key].param or 0) == output.param]
    return next(iter(named or (alike if set(axes.caches) & set(output.shape or ()) else [])), None)


def _dtype(name: str, declared: Argument | None, value: torch.Tensor, notes: list[str]) -> str:
    own = str(value.dtype).removeprefix("torch.")
    if not declared or declared.dtype in ("unknown", own):
        return checked_dtype(name, own)
    if getattr(torch, checked_dtype(name, declared.dtype)).itemsize == 1 < value.itemsize or value.itemsize > 1:
        return declared.dtype
    notes.append(f"The definition declares {name} as {declared.dtype}. It is {own}, as the reference returns it.")
    return checked_dtype(name, own)


def _shape(
    name: str, declared: Argument | None, values: Sequence[torch.Tensor], found: Sequence[Sample], axes: Axes
) -> list[int | str]:
    def fit(sizes: Sequence[int]) -> int | str:
        return fitted(sizes, found, [*axes.ranges, *axes.derived], f"the shape of {name}")

    if declared and len(open_sizes := [each for each in sizes_of(declared) if names_in(each) - axes.names]) <= 1:
        known = [each for each in sizes_of(declared) if each not in open_sizes]
        shares = [
            v.numel() / math.prod(value_of(size, s.axes) for size in known) for v, s in zip(values, found, strict=True)
        ]
        if all(share == (int(share) if open_sizes else 1) for share in shares):
            return [fit(list(map(int, shares))) if size in open_sizes else size for size in sizes_of(declared)]
        raise InputError(
            f"the reference gives {name} the shape {tuple(values[0].shape)}; it is declared as {declared.shape}"
        )
    return [fit(sizes) for sizes in zip(*(each.shape for each in values), strict=True)]
