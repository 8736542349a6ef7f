"""Inputs, weights and cases that several of Kimi K3's contracts draw alike."""

import math
import random
from collections.abc import Mapping, Sequence

import torch

from warpsmith.contracts.spec import Case
from warpsmith.models.kimi_k3.shapes import EXPERTS, ROPE, TOP

FAMILIES = ("normal", "tiny", "huge", "one_hot", "outliers", "zeros")
OPPOSED = 400
"""The size of two sources that cancel beside others of size 1. FP32 loses what is left of their squares' sum. If they
were far larger it would lose the mix too, and a right kernel would pass or fail by the last bit of its softmax."""
_POOL = 1 << 20


def activations(shape: Sequence[int], family: str, rng: torch.Generator, row_dim: int = -2) -> torch.Tensor:
    """Normal values, shaped by a family. `mixed` gives the rows each family in turn."""
    x = torch.randn(tuple(shape), generator=rng)
    for index, row in enumerate(x.unbind(row_dim)):
        kind = FAMILIES[(index + rng.initial_seed()) % len(FAMILIES)] if family == "mixed" else family
        if kind in ("one_hot", "outliers"):
            rare = torch.rand(row.shape, generator=rng) < 1 / 256
            row *= torch.where(rare, 1.0, 0.0) if kind == "one_hot" else torch.where(rare, 100.0, 1.0)
        else:
            row *= {"tiny": 1e-3, "huge": 1e3, "zeros": -1e-39}.get(kind, 1)  # the last gives subnormals and -0
    return x


def norm_weight(size: int, rng: torch.Generator) -> torch.Tensor:
    return 1 + 0.3 * torch.randn(size, generator=rng)


def rotations(count: int, rng: torch.Generator) -> torch.Tensor:
    angles = 7 * torch.rand(count, ROPE // 2, generator=rng)
    return torch.cat([angles.cos(), angles.sin()], 1)


def windows(pool: torch.Tensor, shape: Sequence[int], rng: torch.Generator) -> torch.Tensor:
    """Each row is a random window of `pool`. That is as fast as a copy, and no two rows need be alike."""
    starts = torch.randint(len(pool) - shape[-1], (math.prod(shape[:-1]),), generator=rng)
    return pool.unfold(0, shape[-1], 1).index_select(0, starts).view(*shape)


def weights(shape: Sequence[int], rng: torch.Generator, fan_in: int = 0) -> torch.Tensor:
    """BF16 matrices that keep a vector's size."""
    return windows((torch.randn(_POOL, generator=rng) * (fan_in or shape[-1]) ** -0.5).bfloat16(), shape, rng)


def shard_edges(ranks: int, shard: int) -> torch.Tensor:
    """Each rank's first and last token. Random ones would hardly ever show a bound that is off by one."""
    return (shard * torch.arange(ranks)[:, None] + torch.tensor([0, shard - 1])).flatten()


def far_stride(rows: int) -> int:
    """It puts the last row more than 2^32 elements from the first."""
    return ((1 << 32) + (1 << 20)) // max(1, rows - 1)


def touched(rows: int) -> int:
    """The distinct experts that independent rows choose."""
    return round(EXPERTS * (1 - (1 - TOP / EXPERTS) ** rows))


def hidden_shape(rng: random.Random, rows: range) -> tuple[int, int]:
    """Ranks and rows. Few rows of a bucket are drawn more often, as they cost less to check."""
    return rng.choice((8, 16)), min(rng.choice(rows), rng.choice(rows))


def variant_cases(name: str, dims: Mapping[str, int], epochs: int = 2) -> list[Case]:
    """For a target whose cases are slow: ordinary values, and a family for each row."""
    return [Case(name, dims, timed=True), Case(f"{name}-mixed", dims, family="mixed", epochs=epochs)]
