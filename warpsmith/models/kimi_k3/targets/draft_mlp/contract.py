"""A layer of Kimi K3's DSpark drafter on all the ranks, from its attention's output to the next layer's normed input.

Compile time: cfg.ranks, cfg.rows (1 to 56), cfg.k (1024 at TP8, 512 at TP16) and cfg.width (1792 and 896).
Run time: rank. All buffers are contiguous.

  x          bf16 [rows, k], of this rank
  w_output   bf16 [7168, k], of this rank
  w_gate_up  bf16 [2 width, 7168], of this rank: gate rows, then up rows
  w_down     bf16 [7168, width], of this rank
  mlp_norm, next_norm  bf16 [7168]
  residual   bf16 [rows, 7168], updated in place;  out bf16 [rows, 7168]
  normed     bf16 [rows, 7168], and hidden bf16 [rows, width], scratch
  attended, fed  mailboxes as in oproj_allreduce, each bf16 [ranks, rows, 7168]

  residual += sum over the ranks of x w_output^T
  gate, up = rms(residual; mlp_norm) w_gate_up^T
  residual += sum over the ranks of (silu(gate) up) w_down^T
  out = rms(residual; next_norm)

Each rank's part, each sum, the residual, the first norm, gate, up and the activation may be rounded to bf16.
Every rank must end with the same bits. Any row may be padding and hold anything, NaN too. It must not spoil the others.
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import DRAFT_HEADS, DRAFT_WIDTH, HIDDEN, MOST_DRAFTING, MOST_DRAFTS, VALUE


def make_case(ranks: int, rows: int, family: str = "normal", **options: int) -> Case:
    """Two ranks have the shapes of TP16, and are quick to check."""
    tp = 8 if ranks == 8 else 16
    dims = {"ranks": ranks, "rows": rows, "k": DRAFT_HEADS * VALUE // tp, "width": DRAFT_WIDTH // tp}
    return Case(f"tp{ranks}-{rows}" + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        make_case(2, 7, timed=True, quick=True),
        make_case(2, 6, "mixed", epochs=3, quick=True),
        make_case(2, 1, "outliers"),
        *(make_case(*shape, timed=True) for shape in ((16, 7), (8, 7), (16, 28), (16, 56))),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(*inputs.hidden_shape(rng, range(rows[0], min(rows[-1], MOST_DRAFTING * MOST_DRAFTS) + 1)), "mixed")


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    return inputs.variant_cases("tp{ranks}-{rows}".format(**dims), dims)


def buffers(case: Case) -> list[Buffer]:
    rows, k, width, bf16 = case.dims["rows"], case.dims["k"], case.dims["width"], torch.bfloat16
    return [
        Buffer("x", "input", bf16, (rows, k), sharded=True),
        Buffer("w_output", "constant", bf16, (HIDDEN, k), sharded=True),
        Buffer("w_gate_up", "constant", bf16, (2 * width, HIDDEN), sharded=True),
        Buffer("w_down", "constant", bf16, (HIDDEN, width), sharded=True),
        *(Buffer(name, "constant", bf16, (HIDDEN,)) for name in ("mlp_norm", "next_norm")),
        Buffer("residual", "state", bf16, (rows, HIDDEN)),
        Buffer("out", "output", bf16, (rows, HIDDEN)),
        Buffer("normed", "scratch", bf16, (rows, HIDDEN)),
        Buffer("hidden", "scratch", bf16, (rows, width)),
        *(Buffer(name, "mailbox", bf16, (case.ranks, rows, HIDDEN)) for name in ("attended", "fed")),
    ]


def domain(case: Case) -> Domain:
    return Domain(padded=["x", "residual", "out"])


def moved_bytes(case: Case) -> int:
    return sum(buffer.size_bytes for buffer in buffers(case) if buffer.is_judged)


def generate(case: Case, rng: torch.Generator) -> Values:
    def matrix(buffer: Buffer) -> torch.Tensor:
        is_summed = buffer.shape[0] == HIDDEN
        return inputs.weights((case.ranks, *buffer.shape), rng, buffer.shape[1] * (case.ranks if is_summed else 1))

    rows = case.dims["rows"]
    return {
        "x": inputs.activations((case.ranks, rows, case.dims["k"]), case.family, rng),
        "residual": inputs.activations((rows, HIDDEN), case.family, rng),
        **{name: inputs.norm_weight(HIDDEN, rng) for name in ("mlp_norm", "next_norm")},
        **{buffer.name: lambda buffer=buffer: matrix(buffer) for buffer in buffers(case)[1:4]},
    }


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    def reduced(x: torch.Tensor, name: str) -> torch.Tensor:
        return maths.rounded(maths.rounded(maths.linear(x, tensors[name])).sum(0))

    residual = maths.rounded(tensors["residual"].to(dtype) + reduced(tensors["x"].to(dtype), "w_output"))
    normed = maths.rounded(maths.rms_norm(residual, tensors["mlp_norm"]))
    gate, up = maths.rounded(maths.linear(normed, tensors["w_gate_up"])).chunk(2, -1)
    residual = residual + reduced(maths.rounded(gate * gate.sigmoid() * up), "w_down")
    return [Write("residual", residual), Write("out", maths.rms_norm(maths.rounded(residual), tensors["next_norm"]))]
