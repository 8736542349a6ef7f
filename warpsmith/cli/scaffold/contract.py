"""out = silu(gate) * up, for bf16 [rows, width], computed in FP32.

The model reads this docstring and nothing else of this file, so describe your buffers and your maths here.
"""

import random
from collections.abc import Mapping
from typing import Any

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write

WIDTH = 4096


def make_case(rows: int, family: str = "normal", **options: Any) -> Case:
    return Case(f"{rows}-{family}", {"rows": rows, "width": WIDTH}, family=family, **options)


def cases() -> list[Case]:
    """Each edit gets the `quick` ones, and a promotion needs all. The `timed` ones make the score."""
    return [
        make_case(1, quick=True, timed=True),
        make_case(5, "wide", quick=True, epochs=2),
        make_case(64, timed=True),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    """The model never sees these, so it cannot fit a kernel to the cases above."""
    return make_case(rng.choice(rows), "wide")


def buffers(case: Case) -> list[Buffer]:
    shape = (case.dims["rows"], case.dims["width"])
    return [
        Buffer("gate", "input", torch.bfloat16, shape),
        Buffer("up", "input", torch.bfloat16, shape),
        Buffer("out", "output", torch.bfloat16, shape),
    ]


def domain(case: Case) -> Domain:
    """What a deployment may bring. Give each scalar, index, length and scale a Range here, and each cache a Pool."""
    return Domain(padded=["gate", "up", "out"])


def generate(case: Case, rng: torch.Generator) -> dict[str, torch.Tensor]:
    """For real values, put captures/NAME.safetensors beside this file, and give a case capture="NAME"."""
    gate, up = torch.randn(2, case.dims["rows"], case.dims["width"], generator=rng)
    scale = 10 ** (4 * torch.rand(case.dims["rows"], 1, generator=rng) - 3) if case.family == "wide" else 1
    return {"gate": gate * scale, "up": up}


def reference(case: Case, tensors: Mapping[str, torch.Tensor], dtype: torch.dtype) -> list[Write]:
    """It is called in float64 for the truth, and in float32 for the error that a faithful kernel may have."""
    return [Write("out", torch.nn.functional.silu(tensors["gate"].to(dtype)) * tensors["up"].to(dtype))]


def moved_bytes(case: Case) -> int:
    """What any kernel must read and write. It sets the floor."""
    return sum(buffer.size_bytes for buffer in buffers(case))
