"""Decides, for each input of a definition, whether the kernel takes it, and which values it may hold."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from warpsmith.errors import InputError
from warpsmith.targets.importing import conventions
from warpsmith.targets.importing.axes import Axes
from warpsmith.targets.importing.binding import Binding
from warpsmith.targets.importing.draft import TensorDraft
from warpsmith.targets.importing.formats import Argument, Problem, Workload

DTYPES = (
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float8_e4m3fn", "float8_e5m2"),
    *("float8_e8m0fnu", "float16", "bfloat16", "float32", "float64"),
)
_ASK = "Give a workload that has it, with --workloads"


def checked_dtype(name: str, dtype: str) -> str:
    if dtype not in DTYPES:
        advice = "declare packed values as uint8" if "4" in dtype.split("_")[0][-2:] else f"use {', '.join(DTYPES)}"
        raise InputError(f"{name} has the dtype {dtype!r}, which no kernel can take; {advice}")
    return dtype


def sizes_of(argument: Argument) -> list[int | str]:
    return [int(size) if str(size).isdigit() else size for size in argument.shape or ()]


class Inputs:
    """Making one takes out of `binding` whatever the kernel goes without."""

    def __init__(
        self, problem: Problem, binding: Binding, workloads: Sequence[Workload], values: Mapping[str, str]
    ) -> None:
        self._problem, self._binding, self._workloads = problem, binding, workloads
        self._values = values
        self.tensors: dict[str, Argument] = {}
        self.fixed: dict[str, Any] = {}
        """The inputs that the kernel does not take, each with the one value that it may have."""
        self.notes: list[str] = []
        for name, argument in problem.inputs.items():
            if argument.shape is None:
                continue
            if not binding.parameter_of(name):
                binding.leave_out(name)
            elif self._is_destination(name):
                dtype = conventions.dtype_of(name, problem) if argument.dtype == "unknown" else argument.dtype
                binding.give(
                    name,
                    f"torch.empty([{', '.join(map(str, argument.shape))}], dtype=torch.{checked_dtype(name, dtype)})",
                )
            elif self._may_be_absent(name) and not self._is_given(name):
                binding.leave_out(name)
                self.fixed[name] = None
                self.notes.append(f"The optional input {name} is left out. A workload that has it would bring it in.")
            else:
                dtype = conventions.dtype_of(name, problem) if argument.dtype == "unknown" else argument.dtype
                self.tensors[name] = argument.model_copy(update={"dtype": checked_dtype(name, dtype)})
                self.notes += [f"The dtype of {name} is not given. It is taken to be {dtype}."] * (
                    dtype != argument.dtype
                )

    def tensor(self, name: str, axes: Axes) -> TensorDraft:
        argument, kinds = self.tensors[name], self._kinds(name)
        if name in self._values:
            values: str | None = self._values[name]
        elif getattr(torch, argument.dtype).is_floating_point:
            values = conventions.float_values(name, argument, self._problem)
        elif "custom" in kinds or (self._problem.custom_inputs_entrypoint and not kinds):
            values = None
        else:
            values = conventions.integer_values(name, argument, self._problem, axes.caches, self._total(name, axes))
            if not values and not (self._workloads and kinds == ["safetensors"] * len(self._workloads)):
                how = (
                    f"{_ASK}, as a safetensors file"
                    if self._problem.outputs
                    else "End its --arg with a range, such as :0..99"
                )
                raise InputError(f"nothing says which integers {name} may hold. {how}")
            values = values or "ws.Recorded()"
        optional = self._may_be_absent(name) and (not self._workloads or len(kinds) < len(self._workloads))
        return TensorDraft(
            argument.dtype,
            sizes_of(argument),
            None if "custom" in kinds else values,
            {"optional"} if optional else set(),
        )

    def scalar(self, name: str, axes: Axes) -> str | None:
        """None if it is no run-time value. A whole number that never changes joins the constant axes."""
        argument, binding = self._problem.inputs[name], self._binding
        if name in axes.names:
            self.fixed |= {name: axes.constants[name]} if name in axes.constants else {}
            return None
        if not (parameter := binding.parameter_of(name)):
            binding.leave_out(name)
            return None
        if re.fullmatch(r"(\w+_)?dtype", name):
            binding.give(name, f"torch.{checked_dtype(name, next(iter(self._problem.outputs.values())).dtype)}")
            return None
        given = [each.inputs[name].value for each in self._workloads if name in each.inputs]
        seen, default = [each for each in given if each is not None], binding.reference.defaults.get(parameter, ...)
        if argument.dtype == "bool" and (seen or not argument.optional):
            return f"ws.Scalar({bool(seen[0] if seen else default is True)}, False, True)"
        if "float" in argument.dtype and (source := _float_scalar(name, axes.constants, seen, default)):
            return source
        if len(set(seen)) > 1:
            return f"ws.Scalar({int(seen[0])}, {int(min(seen))}, {int(max(seen))})"
        if not seen and (default is not ... or (argument.optional and binding.reference.takes_none(parameter))):
            binding.leave_out(name)
            self.fixed |= {name: None if default is ... else default}
            self.notes.append(f"{name} stays at the reference's default. A workload that has it would bring it in.")
            return None
        if not (source := str(int(seen[0])) if seen else conventions.whole_scalar(name)):
            raise InputError(f"nothing says which values the scalar {name} may have. {_ASK}")
        if "Scalar" in source:
            return source
        axes.constants[name] = self.fixed[name] = int(source)
        return None

    def _kinds(self, name: str) -> list[str]:
        return [each.inputs[name].type for each in self._workloads if name in each.inputs]

    def _may_be_absent(self, name: str) -> bool:
        parameter = self._binding.parameter_of(name) or ""
        return self._problem.inputs[name].optional and self._binding.reference.takes_none(parameter)

    def _is_given(self, name: str) -> bool:
        """In a workload or, without any, in the call that the definition was traced from."""
        if any(each.inputs for each in self._workloads):
            return bool(self._kinds(name))
        problem = self._problem
        others = {
            size
            for key, each in {**problem.outputs, **problem.inputs}.items()
            if key != name
            for size in each.shape or ()
        }
        open_sizes = (
            size
            for size in problem.inputs[name].shape or ()
            if size in problem.axes and problem.axes[size].value is None
        )
        return problem.inputs[name].dtype != "unknown" and all(size in others or size == "one" for size in open_sizes)

    def _is_destination(self, name: str) -> bool:
        """It only receives an output."""
        return bool(re.fullmatch(conventions.DESTINATION, name)) and self._binding.reference.takes_none(name)

    def _total(self, name: str, axes: Axes) -> str:
        """Where that index pointer ends."""
        stated = (
            re.fullmatch(rf"\s*(\w+) == {name}\[-1\](\.item\(\))?\s*", each) for each in self._problem.constraints or ()
        )
        indices = self.tensors.get(name.replace("indptr", "indices"))
        likely = indices if indices and "indptr" in name else next(iter(self.tensors.values()))
        return next((match[1] for match in stated if match and match[1] in axes.names), str((likely.shape or [1])[0]))


def _float_scalar(name: str, constants: Mapping[str, int], seen: Sequence[float], default: object) -> str | None:
    usual = conventions.float_scalar(name, constants, default)
    if not seen:
        return usual and "ws.Scalar({}, {}, {})".format(*usual)
    ends = [*map(float, seen), *(usual[1:] if usual else (seen[0] / 2, seen[0] * 2.0))]
    return f"ws.Scalar({float(seen[0])}, {min(ends)}, {max(ends)})"
