"""The BF16 skinny GEMMs of a Kimi K3 decode step on one rank: out = x weight^T, accumulated in FP32.

Compile time: cfg.rows (1 to 64), cfg.n (a multiple of 8) and cfg.k (a multiple of 64). All are contiguous.

  x       bf16 [rows, k]
  weight  bf16 [n, k]
  out     bf16 [rows, n]

Any row may be padding and hold anything, NaN too. It must not spoil the others.
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import (
    HEADS,
    HIDDEN,
    Q_RANK,
    QUERY,
    VOCABULARY,
    kda_projection_width,
    mla_projection_width,
)

SHAPES = {
    "kda-tp8": (kda_projection_width(HEADS // 8), HIDDEN),
    "kda-tp16": (kda_projection_width(HEADS // 16), HIDDEN),
    "mla-tp8": (mla_projection_width(HEADS // 8), HIDDEN),
    "mla-tp16": (mla_projection_width(HEADS // 16), HIDDEN),
    "dense-up-tp8": (8448, HIDDEN),
    "dense-down-tp16": (HIDDEN, 2112),
    "head-tp16": (VOCABULARY // 16, HIDDEN),
    "q_b-tp16": (QUERY * HEADS // 16, Q_RANK),
    "shared-down-tp16": (HIDDEN, 384),
}


def make_case(shape: str, rows: int, family: str = "normal", **options: int) -> Case:
    dims = dict(zip(("rows", "n", "k"), (rows, *SHAPES[shape]), strict=True))
    return Case(f"{shape}-{rows}" + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    larger = [("kda-tp8", 1), ("kda-tp8", 8), ("kda-tp16", 32), ("kda-tp8", 64), ("kda-tp16", 64), ("head-tp16", 1)]
    return [
        *(make_case("kda-tp16", rows, timed=True, quick=True) for rows in (1, 8)),
        *(make_case(*shape, timed=True) for shape in larger),
        make_case("kda-tp16", 8, "mixed", epochs=2, quick=True),
        make_case("q_b-tp16", 37, "mixed", quick=True),
        make_case("dense-down-tp16", 3, "outliers"),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(rng.choice(list(SHAPES)), rng.choice(rows), "mixed", epochs=2)


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    name, families = "{n}x{k}-{rows}".format(**dims), inputs.FAMILIES[1:] if dims["rows"] < 4 else ["mixed"]
    return [Case(name, dims, timed=True), *(Case(f"{name}-{family}", dims, family=family) for family in families)]


def buffers(case: Case) -> list[Buffer]:
    rows, n, k = (case.dims[name] for name in ("rows", "n", "k"))
    shapes = {"x": ("input", rows, k), "weight": ("constant", n, k), "out": ("output", rows, n)}
    return [Buffer(name, role, torch.bfloat16, tuple(shape)) for name, (role, *shape) in shapes.items()]  # type: ignore[arg-type]


def domain(case: Case) -> Domain:
    return Domain(padded=["x", "out"])


def moved_bytes(case: Case) -> int:
    return sum(buffer.size_bytes for buffer in buffers(case))


def generate(case: Case, rng: torch.Generator) -> Values:
    x, weight, _ = buffers(case)
    return {"x": inputs.activations(x.shape, case.family, rng), "weight": lambda: inputs.weights(weight.shape, rng)}


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    return [Write("out", maths.linear(tensors["x"].to(dtype), tensors["weight"]))]
