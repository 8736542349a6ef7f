"""What a deployment may bring to a call. A contract's `domain(case)` states it in these terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

Tensors = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class Range:
    """The values of a run-time scalar, or of each element of a buffer. Both ends belong to it.

    On an output it is a promise, which is checked in padding rows too.
    """

    low: float
    high: float
    step: int = 1
    """Between two whole values, from `low` on."""
    empty: Sequence[int] = ()
    """Further values, which mark an element as absent: the length 0, or the slot -1."""
    distinct: bool = False
    """No value stands twice along the last dimension."""
    budget: int | None = None
    """If the work grows with the values: their sum in an ordinary call or, if `distinct`, how many differ in it.

    One call of a full verdict goes to the far end regardless."""
    shape: Sequence[int] | None = None
    """Only of a value that is no scalar and no buffer, and that `generate` builds others from."""

    def __post_init__(self) -> None:
        if not self.low <= self.high or self.step < 1:
            raise ValueError(f"a Range needs low <= high and a step of 1 or more, and this is {self}")

    @property
    def values(self) -> range:
        """Of a range of whole numbers, without the `empty` ones."""
        return range(int(self.low), int(self.high) + 1, self.step)

    def __str__(self) -> str:
        steps, empty = f" in steps of {self.step}" * (self.step != 1), "".join(f", or {x}" for x in self.empty)
        return f"{self.low} to {self.high}{steps}{empty}" + ", distinct within a row" * self.distinct


@dataclass(frozen=True)
class Pool:
    """A cache of which a call uses a few slots, along the first dimension of its buffers.

    The contract works with just those, numbered from 0. The kernel finds them anywhere among `slots`.
    """

    buffers: Sequence[str]
    slots: int
    indices: Mapping[str, int]
    """The inputs that point into it, each with its number of values to a slot: 64 if it counts a page's tokens."""
    reserved: int = 0
    """The first slots, which stay where they are. A negative index stays as it is too."""


@dataclass(frozen=True)
class Domain:
    ranges: Mapping[str, Range] = field(default_factory=dict)
    """By name. They are drawn in this order, scalars first, and a range may depend on the scalars before it."""
    pools: Sequence[Pool] = ()
    undefined: Callable[[Tensors], Tensors] | None = None
    """From a call's tensors: by buffer, a mask over its leading dimensions of what may hold anything at the start."""
    padded: Sequence[str] = ()
    """Buffers whose first dimension is the rows. A padding row of these may hold anything, before and after."""
    padding: Callable[[Tensors], torch.Tensor] | None = None
    """Which rows are padding, if a call's tensors say so. Otherwise any row may be."""
    kept: Sequence[str] = ()
    """Constants and states that nothing else changes between two calls on one scratch. All others may change."""
