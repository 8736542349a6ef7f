"""Runs a plain torch function in another precision than it was written in, and on given random numbers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

NARROW = (torch.float32, torch.bfloat16, torch.float16)
"""A cast to 8 bits or fewer is a quantization. It belongs to the maths, and stays."""
_CASTS = (torch.Tensor.float, torch.Tensor.bfloat16, torch.Tensor.half)
_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm", "mv", "einsum", "linear")
_SELECTIONS = {"topk": 2, "sort": 1, "argsort": 1, "argmax": 1, "argmin": 1, "max": 1, "min": 1}
"""Each with the place of its `dim`."""
Function = Callable[..., Any]


def widened(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.dtype in NARROW else value
    return dtype if isinstance(value, torch.dtype) and value in NARROW else value


class Widened(TorchFunctionMode):
    """Whatever the function asks for in 16 or 32 bits, it gets in `dtype`.

    With `ranking`, a sort or a top-k selects by what that makes of the values and their dimension.
    """

    def __init__(self, dtype: torch.dtype, ranking: Callable[[torch.Tensor, int], torch.Tensor] | None = None) -> None:
        super().__init__()
        self._dtype, self._ranking = dtype, ranking

    def __torch_function__(self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        dtype = self._dtype
        if func in _CASTS:
            return args[0].to(dtype)
        if func is torch.Tensor.view and isinstance(args[-1], torch.dtype):  # it works on the bits of an FP32
            return widened(func(args[0].float() if args[0].dtype == dtype else args[0], args[-1]), dtype)
        if self._ranking and (dim := _selected_dim(func, args, kwargs or {})) is not None:
            return _selected(func, args, kwargs or {}, self._ranking(args[0], dim), dim)
        if func in (torch.finfo, torch.Tensor.dtype.__get__):  # type: ignore[attr-defined]
            return func(*args)
        args = [widened(each, dtype) if isinstance(each, torch.dtype) else each for each in args]
        kwargs = {name: widened(each, dtype) if name == "dtype" else each for name, each in (kwargs or {}).items()}
        result = func(*args, **kwargs)
        return widened(result, dtype) if isinstance(result, torch.Tensor) else result


def _selected_dim(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int | None:
    """None unless the call gives indices by the order of floating-point values."""
    place = _SELECTIONS.get(name := getattr(func, "__name__", ""))
    if not (place and args and isinstance(args[0], torch.Tensor) and args[0].is_floating_point() and args[0].ndim):
        return None
    along_one = name not in ("max", "min") and (args[0].ndim == 1 or not name.startswith("argm"))
    dim = kwargs.get("dim", args[place] if len(args) > place else -1 if along_one else None)
    return dim if isinstance(dim, int) else None


def _selected(func: Function, args: Sequence[Any], kwargs: Mapping[str, Any], ranks: torch.Tensor, dim: int) -> Any:
    """The values that it returns are the true ones."""
    if isinstance(result := func(ranks, *args[1:], **kwargs), torch.Tensor):
        return result
    indices = result.indices if result.indices.ndim == ranks.ndim else result.indices.unsqueeze(dim)
    return type(result)((args[0].gather(dim, indices).view_as(result.values), result.indices))


class RoundedProducts(TorchFunctionMode):
    """The operands of each matrix product are rounded to `dtype`, as tensor cores need them."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _PRODUCTS:
            wide = [isinstance(each, torch.Tensor) and each.dtype == torch.float32 for each in args]
            args = [each.to(self._dtype).float() if rounds else each for each, rounds in zip(args, wide, strict=True)]
        return func(*args, **kwargs or {})


class GivenUniforms(TorchFunctionMode):
    """`torch.rand` and `torch.multinomial` take these numbers in turn, so that a kernel can give the same sample.

    A draw of `multinomial` is the first index at which the running sum passes its number times the total.
    """

    def __init__(self, uniforms: torch.Tensor) -> None:
        super().__init__()
        self._uniforms, self.used = uniforms.flatten(), 0

    def __torch_function__(self, func: Function, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.rand, torch.rand_like):
            return self._take(result.shape).to(result.dtype)
        if func not in (torch.multinomial, torch.Tensor.multinomial):
            return result
        if result.shape[-1] > 1 and not (args[2] if len(args) > 2 else (kwargs or {}).get("replacement")):
            raise NotImplementedError("several draws of torch.multinomial need replacement=True")
        sums = args[0].double().cumsum(-1)
        points = self._take(result.shape).double().clamp(max=1 - 2**-40) * sums[..., -1:]
        return torch.searchsorted(sums, points, right=True)

    def _take(self, shape: torch.Size) -> torch.Tensor:
        first, self.used = self.used, self.used + shape.numel()
        return self._uniforms[torch.arange(first, self.used) % len(self._uniforms)].view(shape)
