"""Finds the variant that was checked for a call's shapes and values. Needs only torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import Any

import torch


class Mismatch(ValueError):
    """`progress` is how far the call agreed with the variant."""

    def __init__(self, problem: str, progress: tuple[int, int]) -> None:
        super().__init__(problem)
        self.progress = progress


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, expression, "eval")


def value_of(expression: int | str, known: Mapping[str, Any]) -> Any:
    return eval(_compiled(expression), {}, known) if isinstance(expression, str) else expression


@dataclass(frozen=True)
class Memory:
    """One buffer. A size or a stride is a number, or an expression over the variant's scalars."""

    role: str
    dtype: str
    shape: Sequence[int | str]
    strides: Sequence[int | str] | None = None
    """None if it is contiguous."""
    is_cache: bool = False
    """Its first size is the most slots that it may have."""

    def layout(self, known: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
        shape, dense = [value_of(each, known) for each in self.shape], [1]
        for size in reversed(shape[1:]):
            dense.insert(0, dense[0] * size)
        return shape, dense[: len(shape)] if self.strides is None else [value_of(each, known) for each in self.strides]


@dataclass(frozen=True)
class Variant:
    dims: Mapping[str, int]
    buffers: Mapping[str, Memory]
    ranges: Mapping[str, Sequence[Any]]
    """By scalar: its low end, its high end, its step, and any further values."""
    readers: Mapping[str, Sequence[Any]]
    """By scalar that is no argument: a tensor, `shape` or `strides`, which of those, and their factor and offset."""
    derived: Mapping[str, str]
    constraints: Sequence[str]
    bundle: str
    triggers_early: bool
    facts: Mapping[str, Any] = field(default_factory=dict)
    """How it was checked, for people."""

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Variant":
        return cls(**{**fields, "buffers": {name: Memory(**each) for name, each in fields["buffers"].items()}})

    def match(self, given: Mapping[str, Any], values_too: bool) -> dict[str, Any]:
        """Its dimensions and scalars for that call. Without `values_too`, only what settles the outputs is checked."""
        tensors = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
        self._match_kinds(given, tensors)
        known = {**{name: given.get(name) for name in self.ranges}, **self.dims}
        for name, (tensor, kind, index, factor, offset) in self.readers.items():
            entry = (tensors[tensor].shape if kind == "shape" else tensors[tensor].stride())[index]
            idle = kind == "strides" and tensors[tensor].shape[index] == 1  # torch may give it any stride
            known[name] = self.ranges[name][0] if idle else (entry - offset) // factor
        for name, expression in self.derived.items():
            known[name] = value_of(expression, known)
        for number, (name, tensor) in enumerate(tensors.items()):
            if problem := _misfit(tensor, self.buffers[name], known, values_too):
                raise Mismatch(f"{name} {problem}", (2, number))
        for number, (name, (low, high, step, *more)) in enumerate(self.ranges.items() if values_too else ()):
            if (value := known[name]) not in more and not (
                low <= value <= high and (not step or not (value - low) % step)
            ):
                raise Mismatch(f"{name} is {value}, and was checked for {_in_words(low, high, step)}", (3, number))
        for constraint in (each for each in self.constraints if values_too and not value_of(each, known)):
            raise Mismatch(f"its sizes break the constraint {constraint}", (4, 0))
        return known

    def _match_kinds(self, given: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
        for name in (name for name in given if name in self.dims and given[name] != self.dims[name]):
            raise Mismatch(f"{name} is {given[name]}, and was checked for {self.dims[name]}", (0, 0))
        for name, value in given.items():
            memory, needed = self.buffers.get(name), name in self.buffers or name in self.ranges
            if (value is None) == (needed or name in self.dims) and not (memory and memory.role == "uniforms"):
                raise Mismatch(
                    f"it was not checked with {name} {'absent' if value is None else 'present'} here", (0, 1)
                )
            if (
                memory
                and name in tensors
                and (str(value.dtype), value.ndim) != (f"torch.{memory.dtype}", len(memory.shape))
            ):
                kind = f"torch.{memory.dtype} of shape {list(memory.shape)}".replace("'", "")
                raise Mismatch(f"{name} is {value.dtype} of shape {list(value.shape)}, and must be {kind}", (1, 0))


def _in_words(low: float, high: float, step: int) -> str:
    return f"{low}" if low == high else f"{low} to {high}" + f" in steps of {step}" * (step > 1)


def _misfit(tensor: torch.Tensor, memory: Memory, known: Mapping[str, Any], strides_too: bool) -> str | None:
    shape, strides = memory.layout(known)
    if memory.is_cache:
        if strides_too and tensor.shape[0] > shape[0]:
            return f"has {tensor.shape[0]} slots, and was checked for up to {shape[0]}"
        shape[0] = tensor.shape[0]
    if list(tensor.shape) != shape:
        return f"has the shape {list(tensor.shape)}, and was checked for {shape}"
    if strides_too and any(
        n > 1 and own != stride for n, own, stride in zip(shape, tensor.stride(), strides, strict=True)
    ):
        return f"has the strides {list(tensor.stride())}, and was checked for {strides}"
    return None


def choose(
    name: str, variants: Sequence[Variant], given: Mapping[str, Any], values_too: bool = True
) -> tuple[Variant, dict[str, Any]]:
    """The error names what kept the call from the nearest variants."""
    misses = []
    for variant in variants:
        try:
            return variant, variant.match(given, values_too)
        except Mismatch as miss:
            misses.append(miss)
    furthest = max(each.progress for each in misses)
    nearest = [str(each).partition(", and was checked for ") for each in misses if each.progress == furthest]
    checked = dict.fromkeys(rest for what, _, rest in nearest if what == nearest[0][0])
    raise ValueError(f"{name}: {nearest[0][0]}{nearest[0][1]}{', or '.join(checked)}")
