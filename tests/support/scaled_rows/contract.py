"""x * factor, negated if `flip`. The row count, the stride and both scalars are run-time values."""

import torch

from warpsmith.contracts import Buffer, Case, Domain, Range, Write

WIDTH = 64


def make_case(rows, **options):
    return Case(str(rows), {"width": WIDTH}, {"rows": rows, "stride": WIDTH, "factor": 1.5, "flip": False}, **options)


def cases():
    return [make_case(3, quick=True, timed=True), make_case(256, timed=True)]


def hidden_case(rng, rows):
    return make_case(rng.choice(rows))


def domain(case):
    ranges = {
        "rows": Range(1, 300),
        "stride": Range(WIDTH, 4 * WIDTH, 4),
        "factor": Range(0.5, 3.0),
        "flip": Range(0, 1),
    }
    return Domain(ranges)


def buffers(case):
    shape = case.scalars["rows"], WIDTH
    return [
        Buffer("x", "input", torch.float32, shape, (case.scalars["stride"], 1)),
        Buffer("out", "output", torch.float32, shape),
    ]


def generate(case, rng):
    return {"x": torch.randn(case.scalars["rows"], WIDTH, generator=rng)}


def reference(case, tensors, dtype):
    factor = torch.tensor(case.scalars["factor"]).to(dtype)
    return [Write("out", tensors["x"].to(dtype) * (-factor if case.scalars["flip"] else factor))]


def moved_bytes(case):
    return 8 * WIDTH * case.scalars["rows"]
