"""out = the sum of x over the ranks, plus the first `count` saved rows. Unless it is -1, saved[slot] gets that sum.

The smallest target whose variants can share their code: `count` and `slot` are its place in a model.
"""

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write

WIDTH, SAVED = 1024, 4


def make_case(dims, family="normal", **options):
    return Case("{count}-{slot}-".format(**dims) + family, dims, family=family, **options)


def cases():
    return [make_case({"rows": 1, "ranks": 2, "count": 1, "slot": 1}, quick=True, timed=True)]


def hidden_case(rng, rows):
    return cases()[0]


def cases_for(dims, rng):
    return [make_case(dims, timed=True), make_case(dims, "huge", epochs=2)]


def buffers(case):
    return [
        Buffer("x", "input", torch.float32, (WIDTH,), sharded=True),
        Buffer("saved", "state", torch.float32, (SAVED, WIDTH)),
        Buffer("out", "output", torch.float32, (WIDTH,)),
        Buffer("staged", "scratch", torch.float32, (WIDTH,)),
        Buffer("box", "mailbox", torch.float32, (case.ranks, WIDTH)),
    ]


def domain(case):
    return Domain(undefined=lambda _: {"saved": torch.arange(SAVED) >= case.dims["count"]})


def generate(case, rng):
    x = torch.randn(case.ranks, WIDTH, generator=rng) * (1e6 if case.family == "huge" else 1)
    return {"x": x, "saved": torch.randn(SAVED, WIDTH, generator=rng)}


def reference(case, tensors, dtype):
    total, count, slot = tensors["x"].to(dtype).sum(0), case.dims["count"], case.dims["slot"]
    out = Write("out", total + tensors["saved"][:count].to(dtype).sum(0))
    return [out, Write("saved", total, slot)] if slot >= 0 else [out]


def moved_bytes(case):
    return 4 * WIDTH * (2 + case.dims["count"])
