"""RMSNorm over rows of 1024 values: a target that compiles in a moment."""

import torch

from warpsmith.contracts import Buffer, Case, Write

WIDTH = 1024


def make_case(rows, pad=0, family="normal", **options):
    return Case(f"{rows}-{family}", {"rows": rows, "width": WIDTH}, {"stride": WIDTH + pad}, family, **options)


def cases():
    return [make_case(4, timed=True, quick=True), make_case(4, 0, "scaled", quick=True, epochs=2)]


def hidden_case(rng, rows):
    return make_case(4, 8 * rng.randint(1, 9), "scaled")


def buffers(case):
    shape = (case.dims["rows"], WIDTH)
    return [
        Buffer("x", "input", torch.float32, shape, (case.scalars["stride"], 1)),
        Buffer("weight", "constant", torch.float32, (WIDTH,)),
        Buffer("memo", "scratch", torch.float32, (8,)),
        Buffer("out", "output", torch.bfloat16, shape),
    ]


def generate(case, rng):
    x = torch.randn(case.dims["rows"], WIDTH, generator=rng)
    scale = 10 ** (6 * torch.rand(case.dims["rows"], 1, generator=rng) - 3) if case.family == "scaled" else 1
    return {"x": x * scale, "weight": torch.randn(WIDTH, generator=rng)}


def reference(case, tensors, dtype):
    x = tensors["x"].to(dtype)
    return [Write("out", x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * tensors["weight"].to(dtype))]


def moved_bytes(case):
    return WIDTH * (4 + 6 * case.dims["rows"])
