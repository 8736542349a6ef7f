"""The numerical gate: every element against float64, within a bound set by a faithful version's own error."""

from dataclasses import dataclass

import torch

from warpsmith.contracts.spec import Write

ERROR_MULTIPLE = 4


@dataclass(frozen=True)
class Comparison:
    worst: float
    """The largest error, as a share of its bound. Above 1 fails."""
    problem: str | None = None


def compare(actual: torch.Tensor, exact: Write, faithful: Write) -> Comparison:
    """`actual` is the whole buffer. `faithful` is the same write, computed in the kernel's precision."""
    got, expected = actual[exact.index], exact.value
    if not actual.dtype.is_floating_point:
        ratio = torch.where(got == expected, 0.0, torch.inf)
        bound = torch.zeros_like(ratio)
    else:
        groups = tuple(range(-exact.group_dims, 0))
        own_error = (faithful.value.to(actual.dtype).double() - expected).abs_().amax(groups, keepdim=True)
        bound = _ulp(expected, actual.dtype).clamp_(min=ERROR_MULTIPLE * own_error)
        ratio = (got.double() - expected).abs_().div_(bound).nan_to_num_(nan=torch.inf, posinf=torch.inf)
    if exact.mask is not None:
        ratio[~exact.mask] = 0
    worst = float(ratio.max()) if ratio.numel() else 0
    if worst <= 1:
        return Comparison(worst)
    at = tuple(int(i) for i in torch.unravel_index(ratio.argmax(), ratio.shape))
    place = torch.arange(actual.numel()).view(actual.shape)[exact.index][at]
    index = ", ".join(str(int(i)) for i in torch.unravel_index(place, actual.shape))
    return Comparison(
        worst,
        f"{exact.buffer}[{index}] is {float(got[at]):.6g}, expected {float(expected[at]):.6g} within "
        f"{float(bound[at]):.2g}; {int((ratio > 1).sum())} of {ratio.numel()} elements are out of bounds",
    )


def _ulp(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Of `dtype` at each float64 value. A kernel may flush subnormals, so there it is the smallest normal."""
    info = torch.finfo(dtype)
    power_of_two = (value.to(torch.float64).contiguous().view(torch.int64) & 0x7FF << 52).view(torch.float64)
    return power_of_two.mul_(info.eps).clamp_(min=min(info.tiny, max(info.tiny * info.eps, torch.finfo().tiny)))
