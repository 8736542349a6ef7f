"""Finds the launcher in a kernel's module, and gives each of its parameters what its name and annotation ask for."""

import inspect
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass.cute.runtime import make_fake_tensor

from warpsmith.bundle.format import Extent
from warpsmith.bundle.recorder import pointer
from warpsmith.errors import CandidateError, unknown

_SCALAR_TYPES = {"int": cutlass.Int64, "float": cutlass.Float32, "bool": cutlass.Boolean}


class Arguments:
    def __init__(self, module: Any, request: Mapping[str, Any]) -> None:
        self._buffers, self._scalars, self._layouts = request["buffers"], request["scalars"], request["layouts"]
        constants = request["constants"]
        absent = [name[4:] for name, value in constants.items() if name.startswith("has_") and not value]
        self._fixed = {**dict.fromkeys(absent), **constants, "cfg": namedtuple("Config", constants)(**constants)}
        self.launcher = self._launcher_in(module)
        self.inputs: list[str | Extent | int] = []
        """The scalars that the values are made of, in the order in which the compiled function takes them."""
        parameters = inspect.signature(self.launcher).parameters
        if "stream" not in parameters:
            raise CandidateError("`launch` must have a parameter named `stream`")
        self.values = [self._value(each) for each in parameters.values()]

    def _launcher_in(self, module: Any) -> Callable[..., Any]:
        """A class is made with the compile-time constants that its `__init__` names."""
        launcher = getattr(module, "launch", None)
        if inspect.isclass(launcher):
            named = inspect.signature(launcher).parameters.values()
            wanted = [each.name for each in named if each.name in self._fixed or each.default is each.empty]
            if strangers := [name for name in wanted if name not in self._fixed]:
                raise CandidateError(unknown(f"parameter of {launcher.__name__}()", strangers[0], self._fixed))
            launcher = launcher(**{name: self._fixed[name] for name in wanted})
        if not callable(launcher):
            raise CandidateError(
                "kernel.py must define `launch`: a @cute.jit function, or a class with such a __call__"
            )
        return launcher

    def _value(self, parameter: inspect.Parameter) -> Any:
        offered = [*self._buffers, *self._scalars, "buffers", *self._fixed, "stream"]
        in_cute_style = {"m" + each.replace("_", "").lower(): each for each in (*self._fixed, *self._buffers)}
        name = parameter.name if parameter.name in offered else in_cute_style.get(parameter.name.lower())
        if name and (name in self._buffers or name in self._scalars):
            return self._run_time(name, parameter.annotation)
        if name == "buffers":
            names = [*self._buffers, *self._scalars]
            everything = namedtuple("Buffers", names, rename=True)  # type: ignore[misc]
            return everything(*(self._run_time(each, None) for each in names))
        if name == "stream":
            self.inputs.append(0)
            return CUstream(0)
        if not name and parameter.default is parameter.empty:
            raise CandidateError(unknown("parameter of `launch`", parameter.name, offered))
        value = self._fixed[name] if name else parameter.default
        if isinstance(value, int | float) and "Constexpr" not in str(parameter.annotation):
            raise CandidateError(f"{parameter.name} is a compile-time constant, so annotate it as cutlass.Constexpr")
        return value

    def _run_time(self, name: str, annotation: Any) -> Any:
        self.inputs.append(name)
        if name in self._scalars:
            own = isinstance(annotation, type) and issubclass(annotation, cutlass.Numeric)
            return (annotation if own else _SCALAR_TYPES[self._scalars[name]])(1)
        address = pointer(self._buffers[name], 1 << 40)
        if "Tensor" not in str(annotation):
            return address
        if not (layout := self._layouts.get(name)):
            raise CandidateError(f"the shape of {name} does not follow from the run-time scalars; take it as a pointer")
        shape, strides = (
            tuple(self._extent(each, symbolic) for each in extents)
            for extents, symbolic in zip(layout, (cute.sym_int32, cute.sym_int64), strict=True)
        )
        return make_fake_tensor(address.dtype, shape or (1,), strides or (1,), assumed_align=16)

    def _extent(self, stored: int | Mapping[str, Any], symbolic: Callable[..., Any]) -> Any:
        if isinstance(stored, int):
            return stored
        self.inputs.append(extent := Extent(**stored))
        return symbolic(divisibility=extent.divisor)
