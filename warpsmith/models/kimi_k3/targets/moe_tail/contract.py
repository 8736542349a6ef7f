"""The end of Kimi K3's MoE on all the ranks: expert sum, latent all-reduce, norm, up projection and shared sum.
The next layer's AttnRes follows, since it is what reads the result.

Compile time: cfg.ranks, cfg.rows (1 to 64), cfg.num_blocks (1 to 8), cfg.has_prefix (1) and cfg.write_index (-1, or
num_blocks). Run time: rank. All buffers are contiguous.

  routed       bf16 [rows, 16, 3584], of this rank: its part of each chosen expert's output
  shares       f32  [rows, 16]
  shared       bf16 [rows, 7168], of this rank: its part of the shared expert's output
  latent_norm  bf16 [3584]
  w_up         bf16 [7168 / ranks, 3584], of this rank: the rows from rank * 7168 / ranks on
  counters     i32  [128], scratch: zeros at first, and afterwards whatever the call before has left
  prefix, blocks, norm_weight, qk_weight, output_weight, out  as in oproj_allreduce
  latents, sums  mailboxes as in oproj_allreduce: bf16 [ranks, 64, 3584] and [2, 64, 7168]

  latent = sum over the ranks and the 16 routes of shares routed
  delta = bf16(w_up rms(latent; latent_norm) + sum over the ranks of shared)
  prefix, blocks and out follow from delta as in oproj_allreduce

A rank's part of the latent, the latent and its norm may be rounded to bf16. Every rank must end with the same bits.
Padding rows and unused blocks may hold anything, as in oproj_allreduce.
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths, residual
from warpsmith.models.kimi_k3.shapes import HIDDEN, LATENT, MAX_ROWS, TAIL_COUNTERS, TOP


def make_case(
    ranks: int, rows: int, family: str = "normal", blocks: int = 4, writes: bool = False, **options: int
) -> Case:
    dims = {
        "ranks": ranks,
        "rows": rows,
        "num_blocks": blocks,
        "has_prefix": 1,
        "write_index": blocks if writes else -1,
    }
    return Case(f"tp{ranks}-{rows}" + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        make_case(8, 1, timed=True, quick=True),
        make_case(2, 6, "mixed", 2, writes=True, epochs=3, quick=True),
        *(make_case(*shape, timed=True) for shape in ((16, 1), (8, 8), (16, 8), (8, 32), (8, 64), (16, 64))),
        make_case(2, 6, "cancelling", 2, writes=True),
        make_case(16, 8, "mixed", 8, epochs=3),
        make_case(8, 40, "mixed", 1, epochs=3),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(*inputs.hidden_shape(rng, rows), "mixed", rng.randint(1, 7), rng.random() < 0.5)


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    return inputs.variant_cases("tp{ranks}-{rows}-".format(**dims) + residual.place_name(dims), dims)


def buffers(case: Case) -> list[Buffer]:
    rows, bf16 = case.dims["rows"], torch.bfloat16
    return [
        Buffer("routed", "input", bf16, (rows, TOP, LATENT), sharded=True),
        Buffer("shares", "input", torch.float32, (rows, TOP)),
        Buffer("shared", "input", bf16, (rows, HIDDEN), sharded=True),
        Buffer("latent_norm", "constant", bf16, (LATENT,)),
        Buffer("w_up", "constant", bf16, (HIDDEN // case.ranks, LATENT), sharded=True),
        Buffer("counters", "scratch", torch.int32, (TAIL_COUNTERS,)),
        *residual.buffers(rows),
        Buffer("latents", "mailbox", bf16, (case.ranks, MAX_ROWS, LATENT)),
        Buffer("sums", "mailbox", bf16, (2, MAX_ROWS, HIDDEN)),
    ]


def domain(case: Case) -> Domain:
    padded = ["routed", "shares", "shared", "prefix", "blocks", "out"]
    return Domain(undefined=lambda _: residual.undefined(case.dims), padded=padded)


def moved_bytes(case: Case) -> int:
    return sum(buffer.size_bytes for buffer in buffers(case)[:5]) + residual.moved_bytes(case.dims)


def generate(case: Case, rng: torch.Generator) -> Values:
    rows = case.dims["rows"]
    return {
        "routed": lambda: inputs.activations((case.ranks, rows, TOP, LATENT), case.family, rng, row_dim=1),
        "shares": torch.randn(rows, TOP, generator=rng).softmax(1),
        "shared": lambda: inputs.activations((case.ranks, rows, HIDDEN), case.family, rng) * case.ranks**-0.5,
        "latent_norm": inputs.norm_weight(LATENT, rng),
        "w_up": lambda: inputs.weights((case.ranks, HIDDEN // case.ranks, LATENT), rng),
        **residual.values(rows, case.family, rng),
    }


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    shares = tensors["shares"].to(dtype)[:, None]
    latent = torch.stack([maths.rounded((shares @ routed.to(dtype))[:, 0]) for routed in tensors["routed"]]).sum(0)
    normed = maths.rounded(maths.rms_norm(maths.rounded(latent), tensors["latent_norm"]))
    delta = maths.linear(normed, tensors["w_up"].flatten(0, 1)) + tensors["shared"].to(dtype).sum(0)
    return residual.writes(case.dims, tensors, delta)
