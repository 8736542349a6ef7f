"""torch's products of 16-bit matrices, summed as the emulated tensor cores sum.

On a GPU cuBLAS and a program's own GEMM use the same tensor cores, and programs compare the two to the last bit.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from warpsmith.emulator import _core

_ATEN = torch.ops.aten
_ROWS, _COLUMNS, _DEPTH = 16, 4, 16  # what the core takes at a time


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """In float32."""
    if a.dim() == 3:
        return torch.stack([_product(*pair) for pair in zip(a, b, strict=True)])
    (rows, depth), columns = a.shape, b.shape[1]
    left, right = (
        torch.nn.functional.pad(each.detach().float(), (0, -depth % _DEPTH, 0, -len(each) % step)).contiguous()
        for each, step in ((a, _ROWS), (b.T, _COLUMNS))
    )
    sums = torch.empty(len(left), len(right), dtype=torch.float32)
    _core.multiply(left.numpy(), right.numpy(), sums.numpy())
    return sums[:rows, :columns]


def stand_in(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], torch.Tensor] | None:
    """None for any other operation, and for arguments that torch will refuse."""
    if operation not in (_ATEN.mm.default, _ATEN.bmm.default, _ATEN.addmm.default):
        return None
    *bias, a, b = args
    fit = a.dim() == b.dim() == 2 + (operation == _ATEN.bmm.default) and a.shape[:-2] == b.shape[:-2]
    types = {each.dtype for each in args}
    if not (fit and a.shape[-1] == b.shape[-2] and a.numel() and types in ({torch.float16}, {torch.bfloat16})):
        return None

    def compute() -> torch.Tensor:
        sums = kwargs.get("alpha", 1) * _product(a, b)
        if bias and kwargs.get("beta", 1):
            sums += kwargs.get("beta", 1) * bias[0].float()
        return sums.to(a.dtype, memory_format=torch.contiguous_format)

    return compute
