"""Kimi K3's attention output on all the ranks: output projection, all-reduce over NVLink, AttnRes and norm.

Compile time: cfg.ranks, cfg.k (1536 at TP8, 768 at TP16), cfg.rows (1 to 64), cfg.num_blocks (1 to 8),
cfg.has_prefix (0 or 1) and cfg.write_index (-1, or num_blocks). Run time: rank. All buffers are contiguous.
It also ends the dense layer's MLP, where cfg.k is 4224 or 2112.

  x        bf16 [rows, k], of this rank
  weight   bf16 [7168, k], of this rank
  prefix   bf16 [rows, 7168];  blocks bf16 [rows, 8, 7168];  out bf16 [rows, 7168]
  norm_weight, qk_weight, output_weight  bf16 [7168]
  mailbox  bf16 [ranks, 64, 7168], to lay out as you like. mailbox_multicast reaches it on every rank, and
           mailbox_peers holds each rank's address. Every 32-bit word starts as 0x80000000, and must end so.

  delta = bf16(sum over the ranks of x weight^T); each rank's part may be rounded to bf16
  prefix = bf16(prefix + delta) if has_prefix, else delta
  out = attn_res's normed mix of blocks[:, :num_blocks] and prefix; blocks[:, write_index] = prefix

Every rank must end with the same bits. Any row may be padding and hold anything, NaN too, and must not spoil the
others. The blocks from num_blocks on may hold anything, and so may prefix unless has_prefix.
"""

import random
from collections.abc import Mapping
from dataclasses import replace

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths, residual
from warpsmith.models.kimi_k3.shapes import DENSE_WIDTH, HIDDEN, MAX_ROWS


def make_case(
    ranks: int, rows: int, family: str = "normal", blocks: int = 4, has_prefix: int = 1, **options: int
) -> Case:
    """Two ranks have the shapes of TP16, and are quick to check."""
    dims = {"ranks": ranks, "rows": rows, "k": 1536 if ranks == 8 else 768}
    dims |= {"num_blocks": blocks, "has_prefix": has_prefix, "write_index": -1}
    return Case(f"tp{ranks}-{rows}" + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    dense = make_case(2, 5, "mixed", 1)
    return [
        make_case(8, 1, timed=True, quick=True),
        make_case(2, 6, "mixed", epochs=3, quick=True),
        *(make_case(*shape, timed=True) for shape in ((16, 1), (8, 8), (16, 8), (8, 32), (8, 64), (16, 64))),
        make_case(2, 6, "cancelling"),
        make_case(16, 8, "mixed", 8, epochs=3),
        make_case(8, 20, "mixed", 1, has_prefix=0, epochs=3),
        replace(dense, name="tp2-5-dense", dims={**dense.dims, "k": DENSE_WIDTH // 16, "write_index": 1}),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(*inputs.hidden_shape(rng, rows), "mixed", rng.randint(1, 8), rng.randint(0, 1))


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    name = "tp{ranks}-{rows}-".format(**dims) + "dense-" * (dims["k"] > 1536)
    return inputs.variant_cases(name + residual.place_name(dims), dims)


def buffers(case: Case) -> list[Buffer]:
    rows, k = case.dims["rows"], case.dims["k"]
    return [
        Buffer("x", "input", torch.bfloat16, (rows, k), sharded=True),
        Buffer("weight", "constant", torch.bfloat16, (HIDDEN, k), sharded=True),
        *residual.buffers(rows),
        Buffer("mailbox", "mailbox", torch.bfloat16, (case.ranks, MAX_ROWS, HIDDEN)),
    ]


def domain(case: Case) -> Domain:
    return Domain(undefined=lambda _: residual.undefined(case.dims), padded=["x", "prefix", "blocks", "out"])


def moved_bytes(case: Case) -> int:
    return 2 * case.dims["k"] * (HIDDEN + case.dims["rows"]) + residual.moved_bytes(case.dims)


def generate(case: Case, rng: torch.Generator) -> Values:
    rows, k = case.dims["rows"], case.dims["k"]
    return {
        "x": inputs.activations((case.ranks, rows, k), case.family, rng),
        "weight": lambda: inputs.weights((case.ranks, HIDDEN, k), rng, case.ranks * k),
        **residual.values(rows, case.family, rng),
    }


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    parts = maths.rounded(maths.linear(tensors["x"].to(dtype), tensors["weight"]))
    return residual.writes(case.dims, tensors, parts.sum(0))
