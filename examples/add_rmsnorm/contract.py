"""Fused add + RMSNorm, as in a Llama layer. x, residual and out are bf16 [rows, hidden]; weight is bf16 [hidden].

residual = bf16(x + residual)
out = weight * residual / sqrt(mean(residual^2) + 1e-6), computed in FP32 from the rounded sum
"""

import random
from collections.abc import Mapping
from typing import Any

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write

HIDDEN = 4096


def make_case(rows: int, family: str = "normal", **options: Any) -> Case:
    return Case(f"{rows}-{family}", {"rows": rows, "hidden": HIDDEN}, family=family, **options)


def cases() -> list[Case]:
    return [
        make_case(1, quick=True, timed=True),
        make_case(5, "wide", quick=True, epochs=2),
        make_case(32, timed=True),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(rng.choice(rows), "wide")


def buffers(case: Case) -> list[Buffer]:
    shape = (case.dims["rows"], HIDDEN)
    return [
        Buffer("x", "input", torch.bfloat16, shape),
        Buffer("residual", "state", torch.bfloat16, shape),
        Buffer("weight", "constant", torch.bfloat16, (HIDDEN,)),
        Buffer("out", "output", torch.bfloat16, shape),
    ]


def domain(case: Case) -> Domain:
    return Domain(padded=["x", "residual", "out"])


def generate(case: Case, rng: torch.Generator) -> dict[str, torch.Tensor]:
    x, residual = torch.randn(2, case.dims["rows"], HIDDEN, generator=rng)
    scale = 10 ** (7 * torch.rand(case.dims["rows"], 1, generator=rng) - 4) if case.family == "wide" else 1
    return {"x": x * scale, "residual": residual * scale, "weight": 1 + torch.randn(HIDDEN, generator=rng) / 4}


def reference(case: Case, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> list[Write]:
    total = (tensors["x"].float() + tensors["residual"].float()).bfloat16().to(dtype)
    out = torch.nn.functional.rms_norm(total, (HIDDEN,), tensors["weight"].to(dtype), 1e-6)
    return [Write("residual", total), Write("out", out)]


def moved_bytes(case: Case) -> int:
    return 2 * HIDDEN * (1 + 4 * case.dims["rows"])
