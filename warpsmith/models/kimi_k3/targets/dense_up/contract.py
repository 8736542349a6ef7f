"""The first half of the MLP in Kimi K3's dense layer, on one rank. oproj_allreduce runs the other, with k = width.

Compile time: cfg.rows (1 to 64) and cfg.width (4224 at TP8, 2112 at TP16). All are contiguous.

  x          bf16 [rows, 7168]
  w_gate_up  bf16 [2 width, 7168]: gate rows, then up rows
  hidden     bf16 [rows, width]

  gate, up = x w_gate_up^T, which may be rounded to bf16
  hidden = 4 tanh(gate / 4) sigmoid(gate) 25 tanh(up / 25)

Any row may be padding and hold anything, NaN too. It must not spoil the others.
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import DENSE_WIDTH, HIDDEN


def make_case(tp: int, rows: int, family: str = "normal", **options: int) -> Case:
    dims = {"rows": rows, "width": DENSE_WIDTH // tp}
    return Case(f"tp{tp}-{rows}" + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        make_case(16, 8, timed=True, quick=True),
        make_case(16, 7, "mixed", quick=True),
        *(make_case(*shape, timed=True) for shape in ((8, 1), (16, 32), (8, 64))),
        make_case(16, 3, "outliers"),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(rng.choice((8, 16)), rng.choice(rows), "mixed")


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    return inputs.variant_cases("{width}-{rows}".format(**dims), dims)


def buffers(case: Case) -> list[Buffer]:
    rows, width = case.dims["rows"], case.dims["width"]
    return [
        Buffer("x", "input", torch.bfloat16, (rows, HIDDEN)),
        Buffer("w_gate_up", "constant", torch.bfloat16, (2 * width, HIDDEN)),
        Buffer("hidden", "output", torch.bfloat16, (rows, width)),
    ]


def domain(case: Case) -> Domain:
    return Domain(padded=["x", "hidden"])


def moved_bytes(case: Case) -> int:
    return sum(buffer.size_bytes for buffer in buffers(case))


def generate(case: Case, rng: torch.Generator) -> Values:
    x, weight, _ = buffers(case)
    return {"x": inputs.activations(x.shape, case.family, rng), "w_gate_up": lambda: inputs.weights(weight.shape, rng)}


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    gate, up = maths.rounded(maths.linear(tensors["x"].to(dtype), tensors["w_gate_up"])).chunk(2, -1)
    return [Write("hidden", maths.situ(gate, up))]
