"""A layer of Kimi K3's DSpark drafter on one rank, up to its attention: the latents, their norms, and the query.

Compile time: cfg.rows (1 to 56) and cfg.n (192 for each head: 1536 at TP8, 768 at TP16). All buffers are contiguous.

  x          bf16 [rows, 7168]
  w_latents  bf16 [2112, 7168];  q_norm bf16 [1536];  kv_norm bf16 [512];  w_query bf16 [n, 1536]
  latents    bf16 [rows, 2112]: the query's latent of 1536, the key's of 512, and the key's 64 to rotate
  query      bf16 [rows, n];  key bf16 [rows, 512]

  latents = x w_latents^T
  query = rms(the query's latent; q_norm) w_query^T; the normed latent may be rounded to bf16, at any scale
  key = rms(the key's latent; kv_norm)

The norms take the latents as they are stored. Any row may be padding and hold anything, NaN too. It must not spoil the
others.
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import (
    DRAFT_HEADS,
    ENTRY,
    HIDDEN,
    KV_RANK,
    MOST_DRAFTING,
    MOST_DRAFTS,
    Q_RANK,
    QUERY,
    ROPE,
)


def make_case(tp: int, rows: int, family: str = "normal", **options: int) -> Case:
    dims = {"rows": rows, "n": DRAFT_HEADS * QUERY // tp}
    return Case(f"tp{tp}-{rows}" + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        make_case(16, 7, timed=True, quick=True),
        make_case(16, 13, "mixed", epochs=2, quick=True),
        make_case(8, 1, "outliers"),
        *(make_case(*shape, timed=True) for shape in ((8, 7), (16, 28), (16, 56))),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    count = rng.randint(rows[0], min(rows[-1], MOST_DRAFTING * MOST_DRAFTS))
    return make_case(rng.choice((8, 16)), count, "mixed", epochs=2)


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    return inputs.variant_cases("{n}-{rows}".format(**dims), dims)


def buffers(case: Case) -> list[Buffer]:
    rows, n, bf16 = case.dims["rows"], case.dims["n"], torch.bfloat16
    widths = {"latents": Q_RANK + ENTRY, "query": n, "key": KV_RANK}
    return [
        Buffer("x", "input", bf16, (rows, HIDDEN)),
        Buffer("w_latents", "constant", bf16, (Q_RANK + ENTRY, HIDDEN)),
        Buffer("q_norm", "constant", bf16, (Q_RANK,)),
        Buffer("kv_norm", "constant", bf16, (KV_RANK,)),
        Buffer("w_query", "constant", bf16, (n, Q_RANK)),
        *(Buffer(name, "output", bf16, (rows, width)) for name, width in widths.items()),
    ]


def domain(case: Case) -> Domain:
    return Domain(padded=["x", "latents", "query", "key"])


def moved_bytes(case: Case) -> int:
    return sum(buffer.size_bytes for buffer in buffers(case))


def generate(case: Case, rng: torch.Generator) -> Values:
    return {
        "x": inputs.activations((case.dims["rows"], HIDDEN), case.family, rng),
        "w_latents": lambda: inputs.weights((Q_RANK + ENTRY, HIDDEN), rng),
        "q_norm": inputs.norm_weight(Q_RANK, rng),
        "kv_norm": inputs.norm_weight(KV_RANK, rng),
        "w_query": inputs.weights((case.dims["n"], Q_RANK), rng),
    }


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    latents = maths.linear(tensors["x"].to(dtype), tensors["w_latents"])
    # What the kernel stored is judged by itself. A padding row may have left anything there.
    stored = tensors.get("latents after", latents.bfloat16()).to(dtype).nan_to_num(0, 0, 0)
    q_a, key, _ = stored.split([Q_RANK, KV_RANK, ROPE], 1)
    query = maths.linear(maths.rounded(maths.rms_norm(q_a, tensors["q_norm"])), tensors["w_query"])
    return [Write("latents", latents), Write("query", query), Write("key", maths.rms_norm(key, tensors["kv_norm"]))]
