"""out = x * weight, for FP32 rows."""

import torch
from tiny_model.maths import gated
from tiny_model.shapes import HIDDEN

from warpsmith.contracts import Buffer, Case, Write


def make_case(rows, hidden=HIDDEN, **options):
    return Case(f"{rows}x{hidden}", {"rows": rows, "hidden": hidden}, **options)


def cases():
    return [make_case(2, timed=True, quick=True)]


def cases_for(dims, rng):
    return [make_case(**dims, timed=True)]


def hidden_case(rng, rows):
    return make_case(rows[0])


def buffers(case):
    shape = case.dims["rows"], case.dims["hidden"]
    return [
        Buffer("x", "input", torch.float32, shape),
        Buffer("weight", "constant", torch.float32, shape[1:]),
        Buffer("out", "output", torch.float32, shape),
    ]


def generate(case, rng):
    return {each.name: torch.randn(each.shape, generator=rng) for each in buffers(case) if each.is_given}


def reference(case, tensors, dtype):
    return [Write("out", gated(tensors["x"].to(dtype), tensors["weight"].to(dtype)))]


def moved_bytes(case):
    return 4 * case.dims["hidden"] * (1 + 2 * case.dims["rows"])
