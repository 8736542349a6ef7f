"""A second opinion on a kernel that misses a plain torch reference: what that gives for inputs a few roundings away.

Such a reference does not say where it is ill-conditioned, and a top-k, a sample or a quantization jumps at a tie. The
nearby results show both. Only the jumps that they really make are allowed, and never a value between two of them.
"""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from warpsmith.contracts.spec import Write

DISTANCE = 2.0**-18
"""Of each input, as a share of it: 32 roundings of FP32."""
_TIE_BREAK = 2.0**-30
_LEAST_SENSITIVITY, _JUMP = 2.0**-21, 2.0**-10
_UNDERFLOW = 2.0**-112
"""A kernel may flush a subnormal on its way, and that may then have been multiplied."""
_FIRST_RUNS, _GROUPS = 6, 12
Results = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Nudge:
    """Moves each value by up to `distance` of itself. Equal values move alike."""

    distance: float
    first_wins: bool
    key: int

    def __call__(self, values: torch.Tensor) -> torch.Tensor:
        noise = (values.float().view(torch.int32).long() * self.key >> 20 & 1023).to(values.dtype) / 1023
        return values * (1 + self.distance * torch.where(noise < 0.5, noise - 1, noise))  # none is near zero

    def ranking(self, values: torch.Tensor, dim: int) -> torch.Tensor:
        """To select by, as FP32 would: of equal values, the first or the last along `dim` becomes the largest."""
        moved = self(values.float().double()).movedim(dim, -1)
        ramp = torch.linspace(0, -_TIE_BREAK if self.first_wins else _TIE_BREAK, moved.shape[-1], dtype=torch.float64)
        return (moved.clamp(-1e300, 1e300) + ramp * moved.abs().clamp(1e-200, 1e300)).movedim(-1, dim)


def _nudges() -> Iterator[Nudge]:
    rng = random.Random(0)
    yield from (Nudge(0, first_wins, 1) for first_wins in (True, False))
    for group in range(_GROUPS):
        distance, key = DISTANCE * 0.6**group, rng.getrandbits(31) | 1 << 30 | 1
        yield from (Nudge(sign * distance, first_wins, key) for first_wins in (True, False) for sign in (1, -1))


def reconsidered(
    run: Callable[[Nudge], Results], pairs: Sequence[tuple[Write, Write]], got: Results
) -> list[tuple[Write, Write]]:
    """Each exact and faithful write, with the jumps that the kernel has made and with its sensitivity."""
    opinions = [_Opinion(exact, faithful, got[exact.buffer]) for exact, faithful in pairs]
    for count, nudge in enumerate(_nudges(), 1):
        results = run(nudge)
        for opinion in opinions:
            opinion.hear(results[opinion.exact.buffer], counts_for_sensitivity=count <= _FIRST_RUNS)
        if count >= _FIRST_RUNS and (any(each.hopeless for each in opinions) or all(each.settled for each in opinions)):
            break
    return [opinion.writes() for opinion in opinions]


class _Opinion:
    def __init__(self, exact: Write, faithful: Write, got: torch.Tensor) -> None:
        self.exact, self._faithful, self._is_float = exact, faithful, got.dtype.is_floating_point
        self._whole_rows = not self._is_float and got.dtype.itemsize >= 4 and got.ndim > 1
        """A row of indices comes from one run, or two tied ones could both be the same."""
        self._got, self._truth = got.double(), exact.value.double()
        self._nearest, self._gaps = self._truth, list[torch.Tensor]()
        self._jumps = torch.zeros(got.shape, dtype=torch.bool)
        if not self._is_float:
            self.hear(faithful.value, counts_for_sensitivity=False)

    def hear(self, result: torch.Tensor, counts_for_sensitivity: bool) -> None:
        result = result.double()
        jumps = self._apart(result, self._truth)
        self._jumps |= jumps
        nearer = jumps & ((result == self._got) | ((result - self._got).abs() < (self._nearest - self._got).abs()))
        self._nearest = torch.where(
            self._by_row(result == self._got, torch.all) if self._whole_rows else nearer, result, self._nearest
        )
        self._gaps += [(result - self._truth).abs().masked_fill(jumps, 0)] * counts_for_sensitivity

    @property
    def hopeless(self) -> bool:
        return not self._is_float and bool(
            (self._apart(self._nearest, self._got) & ~self._by_row(self._jumps, torch.any)).any()
        )

    @property
    def settled(self) -> bool:
        return self._is_float or not self._apart(self._nearest, self._got).any()

    def writes(self) -> tuple[Write, Write]:
        if not self._is_float:
            return replace(self.exact, value=self._nearest.to(self.exact.value.dtype)), self._faithful
        usual = torch.stack(self._gaps).amax(0).nan_to_num(0, 0).maximum(_LEAST_SENSITIVITY * self._nearest.abs())
        usual, own = usual.clamp(min=_UNDERFLOW), self._faithful.value
        faithful = torch.where(self._nearest == self._truth, own.double(), self._nearest).to(own.dtype)
        return replace(self.exact, value=self._nearest, sensitivity=usual), replace(self._faithful, value=faithful)

    def _apart(self, one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
        if not self._is_float:
            return one != other
        return (one != other) & ~((one - other).abs() < _JUMP * one.abs().minimum(other.abs()))

    def _by_row(self, flags: torch.Tensor, combine: Callable[..., torch.Tensor]) -> torch.Tensor:
        return combine(flags, dim=-1, keepdim=True) if self._whole_rows else flags
