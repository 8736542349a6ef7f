"""One KDA layer of Kimi K3 on all the ranks, for one request at the shapes of TP16, where its weights fit on the SMs.

It is the chain of three targets, whose contracts hold as they stand. A buffer `name` of a step is `step_name` here:

  projection (projection)  x is the layer's input
  attention  (kda_decode)  projected = projection_out
  block      (moe_block)   x = attention_out. block_out is the next layer's input

Compile time: cfg.ranks and cfg.rows (1 to 8), which are the request's tokens. Each step's dimensions and built-in
parameters are there too, as cfg.step_name. A parameter of that name replaces the step's, unless it is "own". A launcher
may take all buffers as one tuple, `buffers`.

Each step is judged on what the one before it wrote, which need not be written before its use. If the request is
padding, every row may hold anything. The attention's slots, accepted, conv_state and state are settled.
"""

import random
from collections.abc import Mapping
from dataclasses import replace

import torch

from warpsmith.contracts import Buffer, Case, Domain, Write, chain
from warpsmith.contracts.chain import Step
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3.targets.kda_decode import contract as kda
from warpsmith.models.kimi_k3.targets.moe_block import contract as block
from warpsmith.models.kimi_k3.targets.projection import contract as projection


def make_case(
    ranks: int, rows: int, family: str = "normal", place: tuple[int, int, int] = (4, 1, 0), **options: int
) -> Case:
    """Two ranks are quick to check. `family` is one of kda_decode's, and `place` is as in moe_block."""
    case = Case(f"tp{ranks}-{rows}" + f"-{family}" * (family != "normal"), {"ranks": ranks, "rows": rows}, {}, family)
    return replace(case, scalars=chain.scalars(_steps(case, place)), **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        make_case(2, 1, timed=True, quick=True),
        make_case(2, 8, timed=True, quick=True),
        make_case(2, 5, "slow", (2, 0, 1), epochs=3, quick=True),
        make_case(2, 3, "padding", quick=True),
        *(make_case(2, rows, family) for rows, family in enumerate(("tiny", "huge", "saturated", "zeros"), 1)),
        make_case(16, 8, timed=True),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(2, rng.choice(rows), "mixed", epochs=2)


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    shape = dims["ranks"], dims["rows"]
    return [make_case(*shape, timed=True), make_case(*shape, "slow", (7, 0, 1), epochs=2), make_case(*shape, "padding")]


def _steps(case: Case, place: tuple[int, int, int] = (4, 1, 0)) -> list[Step]:
    rows, family = case.dims["rows"], "normal" if case.family == "normal" else "mixed"
    steps = [
        Step("projection", projection, projection.make_case("kda-tp16", rows, family)),
        Step("attention", kda, kda.make_case(kda.TP16, 1, rows, case.family), {"projected": "projection_out"}),
        Step("block", block, block.make_case(case.ranks, rows, family, place), {"x": "attention_out"}),
    ]
    return [step.within(case) for step in steps]


def parts(case: Case) -> dict[str, tuple[str, Mapping[str, int]]]:
    return chain.parts(_steps(case))


def buffers(case: Case) -> list[Buffer]:
    return chain.buffers(_steps(case), settled=["attention"])


def domain(case: Case) -> Domain:
    return chain.domain(_steps(case))


def moved_bytes(case: Case) -> int:
    return chain.moved_bytes(_steps(case))


def moved_bytes_after(case: Case, tensors: Tensors) -> int:
    last = _steps(case)[-1].case
    return moved_bytes(case) - block.moved_bytes(last) + block.moved_bytes_after(last, {"ids": tensors["block_ids"]})


def generate(case: Case, rng: torch.Generator) -> Values:
    return chain.generate(_steps(case), rng)


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    return chain.reference(_steps(case), tensors, dtype)
