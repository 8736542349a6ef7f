"""The generator that all targets share: it draws one call's values from a domain.

A move says where in the domain a call lies. A case's moves are its calls, in order.
"""

import math
import random
from collections.abc import Sequence

import torch

from warpsmith.contracts.domain import Pool, Range
from warpsmith.contracts.spec import BITS

MOVES = {
    "high": "every range at its high end, with the cache's last slots",
    "low": "every range at its low end",
    "mixed": "ragged values, some padding and scattered slots",
    "lone": "one long request among empty ones",
    "far": "the most work that the domain allows one request",
    "empty": "nothing but padding",
    "garbage": "NaN and infinities in all inputs, as in a warm-up",
}
FILLINGS = ("mixture", "stale", "nan", "infinity")
"""Of undefined memory. With `stale` it keeps ordinary values, which a kernel cannot tell from the defined ones."""
_PADDED = {"mixed": 0.25, "lone": 1, "empty": 1}  # the share of the rows, but for one that is live
_NOISE = 4093  # elements before it repeats: a prime, so that no two rows are alike


def scalar(within: Range, kind: type[float], move: str, rng: random.Random) -> float:
    """`kind` is int, float or bool."""
    return kind(tensor(within, (), kind is not float, move, rng))


def tensor(within: Range, shape: Sequence[int], whole: bool, move: str, rng: random.Random) -> torch.Tensor:
    if within.distinct:
        rows = _distinct_rows(within, math.prod(shape[:-1]), shape[-1], move, rng)
        return torch.tensor(rows).view(*shape)
    count, dtype = math.prod(shape), torch.int64 if whole else torch.float64
    values = torch.tensor(_values(within, count, whole, move, rng), dtype=dtype)
    return values.repeat(-(-count // len(values)))[:count].view(tuple(shape))


def _values(within: Range, count: int, whole: bool, move: str, rng: random.Random) -> list[float]:
    def top(sharers: float) -> float:
        most = within.high if within.budget is None else min(within.high, max(within.low, within.budget / sharers))
        return within.low + int(most - within.low) // within.step * within.step if whole else most

    def absent() -> float:
        return rng.choice(within.empty or [within.low])

    def any_value() -> float:
        high = top(max(1, count / 2))
        if within.empty and rng.random() < (0.25 if count > 1 else 0.1):
            return absent()
        return _whole(within, int(high), rng) if whole else _real(within.low, high, rng)

    size = min(count, _NOISE)
    if move == "low":
        return [within.low]
    if move in ("high", "garbage"):
        return [top(count)]
    if move == "empty" and within.empty:
        return [absent() for _ in range(size)]
    if move in ("lone", "far") and whole:
        values = [absent() for _ in range(count)]
        values[-1 if move == "far" else rng.randrange(count)] = top(1e-30 if move == "far" else 1)
        return values
    return [any_value() for _ in range(size)]


def _whole(within: Range, high: int, rng: random.Random) -> int:
    """Small and large values are equally likely, and so are those beside a multiple of a tile or a page."""
    low, kind = int(within.low), rng.random()
    steps = (high - low) // within.step
    if kind < 0.1:
        return rng.choice((low, high))
    value = low + within.step * (int((steps + 1.999) ** rng.random()) - 1 if kind < 0.6 else rng.randint(0, steps))
    if within.step == 1 and rng.random() < 0.5:
        tile = 1 << rng.randint(4, 8)
        value = round(value / tile) * tile + rng.choice((-1, 0, 0, 1, 1, 2))
    return min(max(value, low), high)


def _real(low: float, high: float, rng: random.Random) -> float:
    return low * (high / low) ** rng.random() if low * high > 0 else rng.uniform(low, high)


def _distinct_rows(within: Range, rows: int, width: int, move: str, rng: random.Random) -> list[list[int]]:
    """From rows that all have the same values to rows that share as few as they can."""
    values = within.values
    if move == "far":
        order = rng.sample(values, min(len(values), rows * width))
        return [[order[(row * width + i) % len(order)] for i in range(width)] for row in range(rows)]
    if move in ("low", "high"):
        chosen = list(values[:width] if move == "low" else values[-width:])
    else:
        count = min(len(values), rng.randint(width, max(width, within.budget or rows * width)))
        chosen = list({values[0], values[-1], *rng.sample(values, count)})
    return [rng.sample(chosen, width) for _ in range(rows)]


def slots(pool: Pool, used: int, move: str, rng: random.Random) -> torch.Tensor | None:
    """Where each slot of the contract's lies in the pool. None if they lie where they are."""
    if move == "low":
        return None
    free, count = range(pool.reserved, pool.slots), used - pool.reserved
    chosen = rng.sample(free[-count:] if move in ("high", "far") else free, count)
    return torch.tensor([*range(pool.reserved), *chosen])


def padding(rows: int, move: str, rng: random.Random) -> torch.Tensor:
    """Which rows are padding, where the call does not say so."""
    live = rng.randrange(rows)
    others, chance = [row for row in range(rows) if row != live], _PADDED.get(move, 0)
    surely = rng.choice(others) if chance and others else None
    return torch.tensor([row == surely or (rng.random() < chance and row != live) for row in range(rows)])


def filling(moves: Sequence[str], number: int) -> str:
    """They take turns. But however short a sequence is, its first call with padding rows has NaN in them."""
    first_padded = next((index for index, move in enumerate(moves) if move in _PADDED), None)
    if number == first_padded or (moves and moves[number % len(moves)] == "garbage"):
        return "mixture"
    return FILLINGS[number % len(FILLINGS)]


def noise(dtype: torch.dtype, shape: Sequence[int], filling: str, rng: random.Random) -> torch.Tensor:
    """The bits of undefined memory."""
    generator = torch.Generator().manual_seed(rng.getrandbits(63))
    if dtype.is_floating_point:
        most = torch.finfo(dtype).max
        infinity = math.inf if torch.tensor(math.inf).to(dtype).double().isinf() else most  # E4M3 has none
        choices = {"nan": [math.nan], "infinity": [infinity, -infinity]}.get(
            filling, [math.nan, math.nan, math.nan, infinity, -infinity, most, -most, 1.5]
        )
        values = torch.tensor(choices, dtype=torch.float64).to(dtype).view(BITS[dtype.itemsize])
    else:
        info = torch.iinfo(BITS[dtype.itemsize])
        values = torch.tensor([info.min, info.max, info.max // 3, 1], dtype=BITS[dtype.itemsize])
    pattern, count = values[torch.randint(len(values), (_NOISE,), generator=generator)], math.prod(shape)
    return pattern.repeat(-(-count // _NOISE))[:count].view(tuple(shape))
