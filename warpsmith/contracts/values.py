"""What an operator's input may hold. A size or a bound is a number, or an expression over the operator's axes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from types import CodeType
from typing import Any

import torch

from warpsmith.contracts.domain import Range

Size = int | str
_FRESH = (1 << 24) - 3  # elements before a huge tensor repeats: a prime, so that no two rows are alike


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression, expression, "eval")


def value_of(size: float | str, axes: Mapping[str, Any]) -> Any:
    return eval(_compiled(size), {}, axes) if isinstance(size, str) else size


@dataclass(frozen=True)
class Draw:
    """What a kind of values is called with."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    rng: torch.Generator
    known: Mapping[str, Any]
    """The axes, the scalars, and the inputs that are made before this one."""
    varied: bool
    """A timed call has even lengths and ordinary magnitudes. Other calls do not."""

    def integers(self, low: int, high: int) -> torch.Tensor:
        return self.tiled(lambda count: torch.randint(low, high + 1, (count,), generator=self.rng))

    def tiled(self, make: Callable[[int], torch.Tensor]) -> torch.Tensor:
        count = math.prod(self.shape)
        return make(min(count, _FRESH)).to(self.dtype).repeat(-(-count // _FRESH))[:count].view(self.shape)


Values = Callable[[Draw], torch.Tensor]


@dataclass(frozen=True)
class Normal:
    """In a varied call, each row has a scale of its own, from 1/`spread` to `spread`.

    Some rows are then far smaller, zero, or `outliers` times as large, which shows a missing epsilon or maximum. With a
    `spread` of 1, none is.
    """

    deviation: float | str = 1.0
    spread: float = 4.0
    outliers: float = 64.0

    def __call__(self, draw: Draw) -> torch.Tensor:
        deviation = value_of(self.deviation, draw.known)
        if draw.varied and 0 < math.prod(draw.shape) <= _FRESH and len(draw.shape) > 1:
            scales = self.spread ** (2 * torch.rand(*draw.shape[:-1], 1, generator=draw.rng) - 1)
            extremes = torch.tensor([self.outliers, 2.0**-10, 0, *[1] * 9])
            scales *= extremes[torch.randint(len(extremes), scales.shape, generator=draw.rng)] if self.spread > 1 else 1
            most = torch.finfo(draw.dtype).max
            return (torch.randn(draw.shape, generator=draw.rng) * deviation * scales).clamp(
                -min(most, 1e30), min(most, 1e30)
            )
        return draw.tiled(lambda count: torch.randn(count, generator=draw.rng) * deviation)


@dataclass(frozen=True)
class Bits:
    """Any value of an integer type: packed numbers, or flags."""

    def __call__(self, draw: Draw) -> torch.Tensor:
        if draw.dtype == torch.bool:
            return draw.integers(0, 1)
        limits = torch.iinfo(draw.dtype)
        return draw.integers(limits.min, min(limits.max, (1 << 63) - 2))


@dataclass(frozen=True)
class Between:
    """Both ends belong to it, and some calls go to each. A timed call has `usual` everywhere, if that is given."""

    low: float | str
    high: float | str
    usual: float | str | None = None

    def range(self, axes: Mapping[str, Any]) -> Range:
        return Range(value_of(self.low, axes), value_of(self.high, axes))

    def __call__(self, draw: Draw) -> torch.Tensor:
        within = self.range(draw.known)
        if self.usual is not None and not draw.varied:
            return torch.full(draw.shape, value_of(self.usual, draw.known))
        if not draw.dtype.is_floating_point:
            return draw.integers(int(within.low), int(within.high))
        return draw.tiled(lambda count: torch.empty(count).uniform_(within.low, within.high, generator=draw.rng))


@dataclass(frozen=True)
class Uniform:
    """From 0 to just under 1: the random numbers of an operator that samples."""

    def __call__(self, draw: Draw) -> torch.Tensor:
        return torch.rand(draw.shape, generator=draw.rng)


@dataclass(frozen=True)
class Probabilities:
    """Along the last dimension. As with a language model, a few have most of the mass."""

    def __call__(self, draw: Draw) -> torch.Tensor:
        sharpness = 1 + 5 * torch.rand(*draw.shape[:-1], 1, generator=draw.rng) if draw.varied else 4
        return (torch.randn(draw.shape, generator=draw.rng) * sharpness).softmax(-1)


@dataclass(frozen=True)
class Offsets:
    """An index pointer: it rises from 0 to `total`. In a varied call, some of its segments may be empty."""

    total: Size

    def __call__(self, draw: Draw) -> torch.Tensor:
        total, [count] = value_of(self.total, draw.known), draw.shape
        if not draw.varied:
            return torch.arange(count) * total // (count - 1)
        cuts = torch.randint(total + 1, (count,), generator=draw.rng)
        cuts = (
            cuts[torch.randint(count, (count,), generator=draw.rng)]
            if torch.rand((), generator=draw.rng) < 0.5
            else cuts
        )
        cuts[0], cuts[-1] = 0, total
        return cuts.sort().values


@dataclass(frozen=True)
class Into:
    """Distinct indices into a cache. `axis` is its first dimension, and is declared as `Slots`."""

    axis: str

    def __call__(self, draw: Draw) -> torch.Tensor:
        return torch.randperm(draw.known[self.axis], generator=draw.rng)[: math.prod(draw.shape)].view(draw.shape)


@dataclass(frozen=True)
class Routes:
    """Distinct experts along the last dimension. If `packed`, each is shifted above the 16 bits of a BF16 weight."""

    experts: Size
    packed: bool = False

    def __call__(self, draw: Draw) -> torch.Tensor:
        scores = torch.randn(*draw.shape[:-1], value_of(self.experts, draw.known), generator=draw.rng)
        weights, experts = scores.topk(draw.shape[-1])
        return experts << 16 | weights.softmax(-1).bfloat16().view(torch.int16) if self.packed else experts


@dataclass(frozen=True)
class Requests:
    """For each token that is appended to a paged cache, its request. No request gets more than it has room for."""

    ORDER = 1  # after the inputs that it builds on
    offsets: str
    """The input that gives each request's pages."""
    page_size: Size

    def __call__(self, draw: Draw) -> torch.Tensor:
        room = draw.known[self.offsets].long().diff() * value_of(self.page_size, draw.known)
        owners = torch.arange(len(room)).repeat_interleave(room)
        return owners[torch.randperm(len(owners), generator=draw.rng)[: draw.shape[0]]].sort().values


@dataclass(frozen=True)
class Positions:
    """For each of those tokens, its place in its request. They follow each other."""

    ORDER = 2
    requests: str
    offsets: str
    page_size: Size

    def __call__(self, draw: Draw) -> torch.Tensor:
        owners = draw.known[self.requests].long()
        room = draw.known[self.offsets].long().diff() * value_of(self.page_size, draw.known)
        spare = room - owners.bincount(minlength=len(room))
        first = (torch.rand(len(room), generator=draw.rng, dtype=torch.float64) * (spare + 1)).long()
        return first[owners] + torch.arange(len(owners)) - torch.searchsorted(owners, owners)


@dataclass(frozen=True)
class Recorded:
    """Only what each workload's capture holds."""

    def __call__(self, draw: Draw) -> torch.Tensor:
        return torch.zeros(draw.shape)
