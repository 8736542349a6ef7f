"""The pieces of Kimi K3's arithmetic, and of making inputs for it, that several contracts need.

In float64 they give the truth. In float32 they round where a faithful kernel may.
"""

import math
import random
from collections.abc import Mapping, Sequence

import torch

from warpsmith.contracts.spec import Buffer, Case, Tensors, Write

HIDDEN, LATENT, HEADS, EXPERTS, TOP, SAVED_BLOCKS, MAX_ROWS, EPS = 7168, 3584, 96, 896, 16, 8, 64, 1e-5
FAMILIES = ("normal", "tiny", "huge", "one_hot", "outliers", "zeros")
ROUNDING_RMS = 0.00166  # of the relative error of rounding to BF16
OPPOSED = 400
"""The size of two sources that cancel beside others of size 1. FP32 loses what is left of their squares' sum. If they
were far larger it would lose the mix too, and a right kernel would pass or fail by the last bit of its softmax."""
_POOL = 1 << 20


def rounded(x: torch.Tensor) -> torch.Tensor:
    """To BF16, in the faithful version alone."""
    return x if x.dtype == torch.float64 else x.bfloat16().to(x.dtype)


def rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight.to(x.dtype)


def situ(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x weight^T in x's type, widening a slice of the weight at a time."""
    rows = weight.shape[-2] if x.is_cuda else max(1, (1 << 21) // weight[..., 0, :].numel())
    return torch.cat([x @ part.to(x.dtype).mT for part in weight.split(rows, -2)], -1)


def residual_buffers(rows: int) -> list[Buffer]:
    """Of an AttnRes that ends a kernel."""
    weights = [
        Buffer(name, "constant", torch.bfloat16, (HIDDEN,)) for name in ("norm_weight", "qk_weight", "output_weight")
    ]
    return [
        Buffer("prefix", "state", torch.bfloat16, (rows, HIDDEN)),
        Buffer("blocks", "state", torch.bfloat16, (rows, SAVED_BLOCKS, HIDDEN)),
        *weights,
        Buffer("out", "output", torch.bfloat16, (rows, HIDDEN)),
    ]


def undefined_residual(dims: Mapping[str, int]) -> Tensors:
    """The blocks that are not saved yet, and a prefix that starts afresh."""
    unused = (torch.arange(SAVED_BLOCKS) >= dims["num_blocks"]).expand(dims["rows"], -1)
    return {"blocks": unused, "prefix": torch.tensor(not dims.get("has_prefix", 1))}


def far_stride(rows: int) -> int:
    """It puts the last row more than 2^32 elements from the first."""
    return ((1 << 32) + (1 << 20)) // max(1, rows - 1)


def residual_values(rows: int, family: str, rng: torch.Generator) -> Tensors:
    sources = activations((rows, 1 + SAVED_BLOCKS, HIDDEN), family, rng, row_dim=0)
    weights = {"norm_weight": norm_weight(HIDDEN, rng), "output_weight": norm_weight(HIDDEN, rng)}
    direction = torch.randn(HIDDEN, generator=rng) * 2 * HIDDEN**-0.5
    if family == "cancelling":  # two large sources are opposed, and the logits are nearly equal
        sources[:, 0] *= OPPOSED
        sources[:, 1], direction = -sources[:, 0], direction * 1e-6
    return {"prefix": sources[:, 0], "blocks": sources[:, 1:], "qk_weight": direction, **weights}


def residual_writes(dims: Mapping[str, int], tensors: Tensors, delta: torch.Tensor) -> list[Write]:
    """The mix is judged on the prefix that the kernel made, since the softmax magnifies its rounding."""
    prefix = rounded(tensors["prefix"].to(delta.dtype) + rounded(delta) if dims["has_prefix"] else delta)
    made = tensors.get("prefix after", prefix).to(delta.dtype)
    sources = torch.cat([tensors["blocks"][:, : dims["num_blocks"]].to(delta.dtype), made[:, None]], 1)
    logits = rms_norm(sources, tensors["norm_weight"]) @ tensors["qk_weight"].to(delta.dtype)
    out = rms_norm((logits.softmax(1)[..., None] * sources).sum(1), tensors["output_weight"])
    saved = [Write("blocks", made, (slice(None), dims["write_index"]))] if dims["write_index"] >= 0 else []
    return [Write("prefix", prefix), Write("out", out), *saved]


def residual_bytes(dims: Mapping[str, int]) -> int:
    return 2 * HIDDEN * (3 + dims["rows"] * (dims["num_blocks"] + 2 + dims["has_prefix"] + (dims["write_index"] >= 0)))


def place_name(dims: Mapping[str, int]) -> str:
    """Of such an AttnRes in the layer loop."""
    return f"{dims['num_blocks']}blocks" + "-fresh" * (not dims["has_prefix"]) + "-write" * (dims["write_index"] >= 0)


def variant_cases(name: str, dims: Mapping[str, int], epochs: int = 2) -> list[Case]:
    """For a target whose cases are slow: ordinary values, and a family for each row."""
    return [Case(name, dims, timed=True), Case(f"{name}-mixed", dims, family="mixed", epochs=epochs)]


def norm_weight(size: int, rng: torch.Generator) -> torch.Tensor:
    return 1 + 0.3 * torch.randn(size, generator=rng)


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


def windows(pool: torch.Tensor, shape: Sequence[int], rng: torch.Generator) -> torch.Tensor:
    """Each row is a random window of `pool`. That is as fast as a copy, and no two rows need be alike."""
    starts = torch.randint(len(pool) - shape[-1], (math.prod(shape[:-1]),), generator=rng)
    return pool.unfold(0, shape[-1], 1).index_select(0, starts).view(*shape)


def weights(shape: Sequence[int], rng: torch.Generator, fan_in: int = 0) -> torch.Tensor:
    """BF16 matrices that keep a vector's size."""
    return windows((torch.randn(_POOL, generator=rng) * (fan_in or shape[-1]) ** -0.5).bfloat16(), shape, rng)


def hidden_shape(rng: random.Random, rows: range) -> tuple[int, int]:
    """Ranks and rows. Few rows of a bucket are drawn more often, as they cost less to check."""
    return rng.choice((8, 16)), min(rng.choice(rows), rng.choice(rows))
