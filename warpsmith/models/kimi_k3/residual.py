"""The part of a contract for an attention residual (AttnRes) that is fused into the end of another kernel."""

from collections.abc import Mapping

import torch

from warpsmith.contracts.spec import Buffer, Tensors, Write
from warpsmith.models.kimi_k3.inputs import OPPOSED, activations, norm_weight
from warpsmith.models.kimi_k3.maths import rms_norm, rounded
from warpsmith.models.kimi_k3.shapes import HIDDEN, SAVED_BLOCKS


def buffers(rows: int) -> list[Buffer]:
    weights = [
        Buffer(name, "constant", torch.bfloat16, (HIDDEN,)) for name in ("norm_weight", "qk_weight", "output_weight")
    ]
    return [
        Buffer("prefix", "state", torch.bfloat16, (rows, HIDDEN)),
        Buffer("blocks", "state", torch.bfloat16, (rows, SAVED_BLOCKS, HIDDEN)),
        *weights,
        Buffer("out", "output", torch.bfloat16, (rows, HIDDEN)),
    ]


def undefined(dims: Mapping[str, int]) -> Tensors:
    """The blocks that are not saved yet, and a prefix that starts afresh."""
    unused = (torch.arange(SAVED_BLOCKS) >= dims["num_blocks"]).expand(dims["rows"], -1)
    return {"blocks": unused, "prefix": torch.tensor(not dims.get("has_prefix", 1))}


def values(rows: int, family: str, rng: torch.Generator) -> Tensors:
    sources = activations((rows, 1 + SAVED_BLOCKS, HIDDEN), family, rng, row_dim=0)
    weights = {"norm_weight": norm_weight(HIDDEN, rng), "output_weight": norm_weight(HIDDEN, rng)}
    direction = torch.randn(HIDDEN, generator=rng) * 2 * HIDDEN**-0.5
    if family == "cancelling":  # two large sources are opposed, and the logits are nearly equal
        sources[:, 0] *= OPPOSED
        sources[:, 1], direction = -sources[:, 0], direction * 1e-6
    return {"prefix": sources[:, 0], "blocks": sources[:, 1:], "qk_weight": direction, **weights}


def writes(dims: Mapping[str, int], tensors: Tensors, delta: torch.Tensor) -> list[Write]:
    """The mix is judged on the prefix that the kernel made, since the softmax magnifies its rounding."""
    prefix = rounded(tensors["prefix"].to(delta.dtype) + rounded(delta) if dims["has_prefix"] else delta)
    made = tensors.get("prefix after", prefix).to(delta.dtype)
    sources = torch.cat([tensors["blocks"][:, : dims["num_blocks"]].to(delta.dtype), made[:, None]], 1)
    logits = rms_norm(sources, tensors["norm_weight"]) @ tensors["qk_weight"].to(delta.dtype)
    out = rms_norm((logits.softmax(1)[..., None] * sources).sum(1), tensors["output_weight"])
    saved = [Write("blocks", made, (slice(None), dims["write_index"]))] if dims["write_index"] >= 0 else []
    return [Write("prefix", prefix), Write("out", out), *saved]


def moved_bytes(dims: Mapping[str, int]) -> int:
    return 2 * HIDDEN * (3 + dims["rows"] * (dims["num_blocks"] + 2 + dims["has_prefix"] + (dims["write_index"] >= 0)))


def place_name(dims: Mapping[str, int]) -> str:
    """Names its place in the layer loop, for a case's name."""
    return f"{dims['num_blocks']}blocks" + "-fresh" * (not dims["has_prefix"]) + "-write" * (dims["write_index"] >= 0)
