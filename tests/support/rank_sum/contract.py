"""The sum of one row over the ranks: the smallest target with a mailbox."""

import torch

from warpsmith.contracts import Buffer, Case, Write

WIDTH = 4096


def cases():
    return [Case(f"tp{n}", {"rows": 1, "ranks": n, "width": WIDTH}, epochs=3, quick=True, timed=True) for n in (2, 4)]


def hidden_case(rng, rows):
    return cases()[0]


def buffers(case):
    return [
        Buffer("x", "input", torch.float32, (WIDTH,), sharded=True),
        Buffer("out", "output", torch.float32, (WIDTH,)),
        Buffer("box", "mailbox", torch.float32, (case.ranks, WIDTH)),
    ]


def generate(case, rng):
    return {"x": torch.randn(case.ranks, WIDTH, generator=rng)}


def reference(case, tensors, dtype):
    return [Write("out", tensors["x"].to(dtype).sum(0))]


def moved_bytes(case):
    return 8 * WIDTH
