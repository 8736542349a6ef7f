"""Made-up requests for the start-up checks of the seams that draw tokens. All ranks and replicas get the same."""

import copy
from typing import Any

import torch
from vllm.distributed import tensor_model_parallel_all_reduce

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.models.kimi_k3.shapes import HIDDEN

Tensor = torch.Tensor
_TEMPERATURES = (1.0, 0.0, 0.6)
_TOKEN_BITS = 24


class Requests:
    """Request i has the slot `slots[i]`, and both sides draw the same random numbers for it."""

    def __init__(self, step: DecodeStep, device: torch.device) -> None:
        self._rng, self._device = torch.Generator().manual_seed(step.rows), device
        self.slots = torch.arange(step.requests).flip(0).to(device)
        self.temperatures = torch.tensor(_TEMPERATURES * step.requests)[: step.requests].to(device)
        self.seeds = self.below(1 << 62, step.requests)

    def below(self, limit: int, *shape: int) -> Tensor:
        return torch.randint(limit, shape, generator=self._rng).to(self._device)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._rng).to(self._device)

    def gumbel(self, *shape: int) -> Tensor:
        return -torch.empty(shape).exponential_(generator=self._rng).log().to(self._device)

    def hidden(self, rows: int) -> Tensor:
        """Sparse, so that the order of a logit's sum hardly ever changes its rounding, and with it a token."""
        return (16 * self.normal(rows, HIDDEN) * (self.below(256, rows, HIDDEN) == 0)).bfloat16()

    def meet(self) -> None:
        """Stands for the all-reduces that lie between two calls in a real step, and let them share a mailbox."""
        tensor_model_parallel_all_reduce(torch.zeros(1, HIDDEN, dtype=torch.bfloat16, device=self._device))


def bits_of(tokens: Tensor) -> Tensor:
    """A row for each whole number, so that no bound lets a near one pass."""
    return tokens[..., None] >> torch.arange(_TOKEN_BITS, device=tokens.device) & 1


def altered(original: Any, **attributes: Any) -> Any:
    """A shallow copy of one of vLLM's objects."""
    vars(own := copy.copy(original)).update(attributes)
    return own
