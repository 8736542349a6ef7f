"""Gets the two versions that the numerical gate needs from one torch function, written as its author would."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from warpsmith.contracts.nearby import Nudge, Results
from warpsmith.contracts.precision import NARROW, GivenUniforms, RoundedProducts, Widened
from warpsmith.contracts.spec import BITS, Buffer, Write

UNIFORMS = "uniforms"
_MOST_IN_FLOAT64 = 1 << 28  # elements, of which a reference makes several copies
_OTHER_BRANCH = 0.3
"""Of a row's largest value. Two precisions that differ by more have taken different branches."""


@dataclass(frozen=True)
class PlainCall:
    function: Callable[..., Any]
    arguments: Mapping[str, Any]
    """The function takes those that it names."""
    returned: Sequence[str]
    written: Sequence[Buffer]
    """One that is not returned is an argument, which the function changes in place."""
    products: torch.dtype | None = None

    def as_written(self) -> Results:
        with RoundedProducts(self.products) if self.products else contextlib.nullcontext():
            results = self._run({name: self._own(name, value) for name, value in self.arguments.items()})
        return {each.name: results[each.name].to(each.dtype) for each in self.written}

    def exactly(self, nudge: Nudge | None = None) -> Results:
        elements = sum(each.numel() for each in self.arguments.values() if isinstance(each, torch.Tensor))
        as_a_kernel = nudge and not nudge.distance  # FP32 has ties of its own
        wide = torch.float32 if as_a_kernel or elements > _MOST_IN_FLOAT64 else torch.float64

        def given(name: str, value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.dtype in (*NARROW, wide):
                return nudge(value.to(wide)) if nudge else value.to(wide, copy=True)
            if nudge and isinstance(value, float):
                return float(nudge(torch.tensor(value, dtype=torch.float64)))
            return self._own(name, value)

        arguments = {name: given(name, value) for name, value in self.arguments.items()}
        try:
            with Widened(wide, nudge.ranking if nudge else None):
                results = self._run(arguments)
        except Exception:  # it depends on its types. Its own result is then the truth, which leaves a kernel less room
            return self.as_written()
        return {each.name: _as_result(results[each.name], each.dtype) for each in self.written}

    def writes(self) -> list[tuple[Write, Write]]:
        """Each exact one, with the faithful one."""
        faithful, exact = self.as_written(), self.exactly()
        return [_pair(each, exact[each.name], faithful[each.name]) for each in self.written]

    def _own(self, name: str, value: Any) -> Any:
        return value.clone() if any(each.name == name for each in self.written) else value

    def _run(self, arguments: Mapping[str, Any]) -> Results:
        names = inspect.signature(self.function).parameters
        draws = arguments.get(UNIFORMS) is not None and UNIFORMS not in names
        with torch.no_grad(), GivenUniforms(arguments[UNIFORMS]) if draws else contextlib.nullcontext():
            result = self.function(**{name: arguments[name] for name in names if name in arguments})
        values = returned_values(result)
        if len(values) < len(self.returned):
            raise ValueError(
                f"the reference returns {len(values)} values, and the operator has {len(self.returned)} outputs"
            )
        found = {**arguments, **dict(zip(self.returned, values, strict=False))}
        for each in self.written:
            if (value := torch.as_tensor(found[each.name])).numel() != torch.Size(each.shape).numel():
                raise ValueError(
                    f"the reference gives {each.name} the shape {tuple(value.shape)}; it is declared as {each.shape}"
                )
            found[each.name] = value.reshape(each.shape)
        return found


def returned_values(result: Any) -> list[Any]:
    if isinstance(result, Mapping):
        return list(result.values())
    return list(result) if isinstance(result, tuple | list) else [] if result is None else [result]


def _as_result(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return value.double() if dtype.is_floating_point else value.to(dtype)


def _pair(buffer: Buffer, exact: torch.Tensor, faithful: torch.Tensor) -> tuple[Write, Write]:
    if not buffer.dtype.is_floating_point or not exact.numel():
        return Write(buffer.name, exact), Write(buffer.name, faithful)
    exact, own = exact.double(), faithful.double()
    # A NaN or an overflow shows a call that the reference was not written for. An exact infinity is meant.
    unspecified = own.isnan() | (
        exact.isfinite() & (own.isinf() | (exact.abs() > 1.03 * torch.finfo(buffer.dtype).max))
    )
    gaps = (exact - own).abs().nan_to_num(torch.inf).masked_fill(unspecified | (exact == own), 0)
    largest = own.abs().nan_to_num(0, 0).amax(-1, keepdim=True) + torch.finfo(buffer.dtype).tiny
    exact = torch.where(gaps.amax(-1, keepdim=True) > _OTHER_BRANCH * largest, own, exact)
    return Write(buffer.name, exact, unspecified=unspecified), Write(buffer.name, faithful)


def unchanged_rows(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
    bits = BITS[before.dtype.itemsize]
    same = before.view(bits) == after.view(bits)
    return same.all(-1, keepdim=True) if same.ndim > 1 else same
