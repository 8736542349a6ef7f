"""The scaled sum of each request's entries in a paged cache: the smallest target with a whole domain.

Without `domain`, it is a contract as one is first written: one scale, and lengths that stay for a case.
"""

import torch

from warpsmith.contracts import Buffer, Case, Domain, Pool, Range, Write

WIDTH, PAGE, MOST_PAGES = 128, 4, 16


def make_case(rows, pages, **options):
    return Case(f"{rows}x{pages}", {"rows": rows}, {"pages": pages}, **options)


def cases():
    return [make_case(4, 6, quick=True, timed=True, epochs=2)]


def hidden_case(rng, rows):
    return make_case(4, rng.randint(2, MOST_PAGES), epochs=2)


def buffers(case):
    rows, pages = case.dims["rows"], case.scalars["pages"]
    return [
        Buffer("table", "settled_input", torch.int32, (rows, pages)),
        Buffer("lengths", "input", torch.int32, (rows,)),
        Buffer("scale", "constant", torch.float32, (1,)),
        Buffer("cache", "settled_state", torch.float32, (rows * pages + 1, PAGE, WIDTH)),
        Buffer("partial", "scratch", torch.float32, (rows, MOST_PAGES, WIDTH)),
        Buffer("out", "output", torch.bfloat16, (rows, WIDTH)),
    ]


def live(tensors):
    return torch.arange(tensors["table"].shape[1] * PAGE) < tensors["lengths"][:, None]


def domain(case):
    def undefined(tensors):
        unused = torch.ones(tensors["cache"].shape[:2], dtype=torch.bool)
        unused[tensors["table"]] = ~live(tensors).unflatten(1, (-1, PAGE))
        return {"cache": unused}

    return Domain(
        ranges={
            "pages": Range(1, MOST_PAGES),
            "lengths": Range(1, case.scalars["pages"] * PAGE, empty=[0]),
            "scale": Range(0.01, 4.0),
        },
        pools=[Pool(["cache"], 1 << 24, {"table": 1}, reserved=1)],
        undefined=undefined,
    )


def generate(case, rng):
    rows, pages, steady = case.dims["rows"], case.scalars["pages"], torch.Generator().manual_seed(rng.initial_seed())
    return {
        "table": 1 + torch.randperm(rows * pages, generator=rng).view(rows, pages),
        "lengths": PAGE * torch.randint(1, pages + 1, (rows,), generator=steady),
        "scale": torch.tensor([0.37]),
        "cache": torch.randn(rows * pages + 1, PAGE, WIDTH, generator=rng),
    }


def reference(case, tensors, dtype):
    entries = tensors["cache"][tensors["table"]].flatten(1, 2).to(dtype)
    return [Write("out", (entries * live(tensors)[..., None]).sum(1) * tensors["scale"].to(dtype))]


def moved_bytes(case):
    return case.dims["rows"] * WIDTH * 4 * PAGE
