"""torch's block-scaled matrix products, which it has only for CUDA. Programs compute their references with them."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch

_TENSOR_WISE, _BLOCKS = 0, {2: 16, 3: 32}  # by ScalingType: the elements that share a scale
_SWIZZLED = 1  # SwizzleType
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class _Scales:
    """Hands out the scales of one matrix after another. Each matrix has whole tiles of 128 rows by 4 blocks."""

    def __init__(self, scales: torch.Tensor, block: int) -> None:
        self._rest, self._block = scales.flatten().float(), block

    def apply(self, matrix: torch.Tensor) -> torch.Tensor:
        """`matrix` has K along its rows."""
        rows, depth = matrix.shape
        down, across = -(-rows // 128), -(-depth // (4 * self._block))
        tiles, self._rest = self._rest[: 512 * down * across], self._rest[512 * down * across :]
        scales = tiles.view(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(128 * down, 4 * across)
        return matrix * scales.repeat_interleave(self._block, 1)[:rows, :depth]


def _values(matrix: torch.Tensor) -> torch.Tensor:
    if matrix.dtype != torch.float4_e2m1fn_x2:
        return matrix.float()
    pairs = matrix.view(torch.uint8).long()
    return torch.tensor([*_FP4, *(-value for value in _FP4)])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)]


def _product(
    a: torch.Tensor,
    b: torch.Tensor,
    scales: tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]],
    block: int,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype | None,
) -> torch.Tensor:
    """Each side has its block scales, and perhaps one more for the whole matrix or for each group."""
    left, right = _values(a), _values(b.mT)
    ends = [] if offsets is None else [slice(*span) for span in pairwise([0, *offsets.tolist()])]
    if not ends:
        groups = [(left, right)]
    elif right.dim() == 3:
        groups = [(left[rows], each) for rows, each in zip(ends, right, strict=True)]
    else:
        groups = [(left[:, depth], right[:, depth]) for depth in ends]
    of_a, of_b = (_Scales(side[0], block) for side in scales)
    products = [of_a.apply(x) @ of_b.apply(y).T for x, y in groups]
    for whole in (*scales[0][1:], *scales[1][1:]):
        products = [each * scale for each, scale in zip(products, whole.flatten().expand(len(products)), strict=True)]
    result = torch.stack(products) if ends and right.dim() == 2 else torch.cat(products)
    if right.dim() == 3:  # the rows after the last group
        result = torch.nn.functional.pad(result, (0, 0, 0, len(left) - len(result)))
    return (result if bias is None else result + bias).to(dtype or torch.bfloat16)


def stand_in(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], torch.Tensor] | None:
    """None unless it is such a product."""
    if not operation.__name__.startswith(("_scaled_mm", "_scaled_grouped_mm")) or "out" in kwargs:
        return None
    given = dict(zip((each.name for each in operation._schema.arguments), args, strict=False)) | kwargs
    scales = given["scale_a"], given["scale_b"]
    if "recipe_a" in given:
        first, *more = recipe = given["recipe_a"]
        swizzled = given["swizzle_a"][:1] == given["swizzle_b"][:1] == [_SWIZZLED]
        block = (
            _BLOCKS.get(first) if swizzled and recipe == given["recipe_b"] and more in ([], [_TENSOR_WISE]) else None
        )
    else:
        block, scales = (
            {torch.float8_e4m3fn: 16, torch.float8_e8m0fnu: 32}.get(scales[0].dtype),
            (scales[:1], scales[1:]),
        )
    if not block or given["self"].dim() != 2:
        return None
    rest = given.get("offs"), given.get("bias"), given.get("out_dtype")
    return lambda: _product(given["self"], given["mat2"], scales, block, *rest)
