"""A layer of Kimi K3's DSpark drafter on one rank, from its input to the attention's values.

Compile time: cfg.heads (8 at TP8, 4 at TP16), cfg.requests (1 to 8), cfg.drafts (1 to 7) and cfg.rows, their product.
Run time: pages, as in mla_decode. All buffers are contiguous.

  x          bf16 [rows, 7168];  w_latents bf16 [2112, 7168]
  projected  bf16 [rows, 2112]: q_a 1536 | c 512 | k_pe 64
  positions  i64  [rows];  rotations f32 [positions, 64]: 32 cosines, then their sines, for up to 2^20 positions
  slots, table, lengths, q_norm, kv_norm, w_qb, w_uk, w_uv, cache_scale, cache (e4m3), out  as in mla_decode
  scratch    q and absorbed in bf16, and scales and partial in f32

  projected = x w_latents^T
  cache and out follow from projected, as it is stored, as in mla_decode. But there is no gate, a row sees all the
  request's entries up to its length, and k_pe and each head's q[128:] are rotated as in draft_keys.

At the model's greatest length a request's last slots lie beyond its own length, so no row sees their entries.
Nothing is settled: draft_keys writes the cache in the same step. A padding row may hold anything, NaN too.
"""

import random
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from warpsmith.contracts import Buffer, Case, Domain, Pool, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import DRAFT_HEADS, ENTRY, HIDDEN, MOST_DRAFTING, MOST_DRAFTS, PAGE, Q_RANK, ROPE
from warpsmith.models.kimi_k3.targets.mla_decode import contract as mla

_NOT_SHARED = ("projected", "q_a", "merged")


def make_case(tp: int, requests: int, drafts: int, context: int, family: str = "normal", **options: int) -> Case:
    dims = {"heads": DRAFT_HEADS // tp, "requests": requests, "drafts": drafts, "rows": requests * drafts}
    return replace(mla.make_case(tp, requests, drafts, context, family, **options), dims=dims)


def cases() -> list[Case]:
    return [
        make_case(16, 1, 7, 1024, timed=True, quick=True),
        make_case(16, 4, 3, 400, "mixed", epochs=2, quick=True),
        make_case(8, 1, 1, 130, "outliers"),
        make_case(8, 5, 7, 600, "flat"),
        make_case(16, 1, 7, 32768, timed=True),
        *(make_case(tp, requests, 7, 1024, timed=True) for tp, requests in ((8, 1), (16, 4), (16, 8))),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    shapes = [(r + 1, d + 1) for r in range(MOST_DRAFTING) for d in range(MOST_DRAFTS) if (r + 1) * (d + 1) in rows]
    requests, drafts = rng.choice(shapes)
    return make_case(rng.choice((8, 16)), requests, drafts, rng.randint(64, 20_000 // requests), "mixed")


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    shape = DRAFT_HEADS // dims["heads"], dims["requests"], dims["drafts"]
    return [make_case(*shape, 1024, timed=True), make_case(*shape, rng.randint(65, 2048), "mixed")]


def _as_mla(case: Case) -> Case:
    return replace(case, dims={**case.dims, "tokens": case.dims["drafts"], "fp8": 1})


def buffers(case: Case) -> list[Buffer]:
    rows, bf16 = case.dims["rows"], torch.bfloat16
    shared = [each for each in mla.buffers(_as_mla(case)) if each.name not in _NOT_SHARED]
    return [
        Buffer("x", "input", bf16, (rows, HIDDEN)),
        Buffer("w_latents", "constant", bf16, (Q_RANK + ENTRY, HIDDEN)),
        Buffer("projected", "output", bf16, (rows, Q_RANK + ENTRY)),
        Buffer("positions", "input", torch.int64, (rows,)),
        Buffer("rotations", "constant", torch.float32, (rows, ROPE)),
        *(replace(each, role=each.kind) for each in shared),
        Buffer("scales", "scratch", torch.float32, (rows,)),
    ]


def domain(case: Case) -> Domain:
    shared = mla.domain(_as_mla(case))
    pools = [*shared.pools, Pool(["rotations"], mla.MOST_TOKENS, {"positions": 1})]
    return replace(shared, pools=pools, padded=["x", "projected"])


def moved_bytes(case: Case) -> int:
    return sum(buffer.size_bytes for buffer in buffers(case)[:2]) + mla.moved_bytes(_as_mla(case))


def generate(case: Case, rng: torch.Generator) -> Values:
    rows, values = case.dims["rows"], dict(mla.generate(_as_mla(case), rng))
    del values["projected"]
    if case.family != "normal":
        values["slots"] = _overhanging(torch.as_tensor(values["slots"]).view(case.dims["requests"], -1)).flatten()
    return values | {
        "x": inputs.activations((rows, HIDDEN), case.family, rng).clamp(-40, 40),
        "w_latents": lambda: inputs.weights((Q_RANK + ENTRY, HIDDEN), rng),
        "positions": torch.randint(rows, (rows,), generator=rng),
        "rotations": inputs.rotations(rows, rng),
    }


def _overhanging(slots: torch.Tensor) -> torch.Tensor:
    """The last request's move on by one token, if its page has room."""
    last = slots[-1, -1:]
    if last >= 0 and last % PAGE < PAGE - 1:
        slots[-1] = torch.cat([slots[-1, 1:], last + 1])
    return slots


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    projected = maths.linear(tensors["x"].to(dtype), tensors["w_latents"])
    # What the kernel stored is judged by itself. A padding row may have left anything there.
    stored = tensors.get("projected after", projected.bfloat16()).to(dtype).nan_to_num(0, 0, 0)
    rotate = partial(maths.rotated, rotations=tensors["rotations"][tensors["positions"]])
    return [Write("projected", projected), *mla.attention(stored, tensors, rotate=rotate, causal=False)]
