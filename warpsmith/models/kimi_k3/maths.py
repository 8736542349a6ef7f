"""The pieces of Kimi K3's arithmetic that several contracts need.

In float64 they give the truth. In float32 they round where a faithful kernel may.
"""

import torch

from warpsmith.models.kimi_k3.shapes import EPS

ROUNDING_RMS = 0.00166  # of the relative error of rounding to BF16


def rounded(x: torch.Tensor) -> torch.Tensor:
    """To BF16, in the faithful version alone."""
    return x if x.dtype == torch.float64 else x.bfloat16().to(x.dtype)


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight.to(x.dtype)


def rotated(x: torch.Tensor, rotations: torch.Tensor) -> torch.Tensor:
    """RoPE on pairs of neighbours. Each row of `x` has one of `rotations`: the cosines, then the sines."""
    cos, sin = rotations.to(x.dtype).view(len(x), *[1] * (x.ndim - 2), -1).chunk(2, -1)
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def situ(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x weight^T in x's type, widening a slice of the weight at a time."""
    if weight.ndim == 3 and x.ndim in (2, 3) and not x.is_cuda:  # the slices of a whole batch would be too thin
        parts = x.expand(len(weight), *x.shape[-2:])
        return torch.stack([linear(*pair) for pair in zip(parts, weight, strict=True)])
    rows = weight.shape[-2] if x.is_cuda else max(1, (1 << 20) // weight[..., 0, :].numel())
    return torch.cat([x @ part.to(x.dtype).mT for part in weight.split(rows, -2)], -1)
