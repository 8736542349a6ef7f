"""The keys that Kimi K3's DSpark drafter keeps of the context, on one rank: for all five layers, into their caches.

Compile time: cfg.rows (1 to 64). All buffers are contiguous.

  x          bf16 [rows, 7168];  weight bf16 [5 * 576, 7168], a layer after another
  norms      bf16 [5, 512];  scales f32 [5], from 0.02 to 8
  positions  i64  [rows];  rotations f32 [positions, 64]: 32 cosines, then their sines, for up to 2^20 positions
  slots0 to slots4  i64 [rows]: distinct, or -1 in all five for a padding row
  cache0 to cache4  e4m3 [slots, 576], of up to 2^24 slots
  projected  bf16 [rows, 5 * 576], scratch

  latent (512), pairs (32 x 2) = a layer's part of x weight^T, which may be rounded to bf16
  cache[slot] = [rms(latent; the layer's norm), (a cos - b sin, a sin + b cos) for each pair (a, b)] / the layer's scale

An entry may be rounded to bf16 before it is scaled, and e4m3 saturates. A padding row may hold anything, NaN too, and
writes nothing.
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Pool, Range, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import DRAFT_LAYERS, ENTRY, HIDDEN, KV_RANK, ROPE

MOST_SLOTS, MOST_POSITIONS, E4M3_MAX = 1 << 24, 1 << 20, 448
_LAYERS, _SPARE_SLOTS = range(DRAFT_LAYERS), 3


def make_case(rows: int, family: str = "normal", **options: int) -> Case:
    return Case(f"{rows}" + f"-{family}" * (family != "normal"), {"rows": rows}, {}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        make_case(8, timed=True, quick=True),
        make_case(6, "mixed", epochs=2, quick=True),
        make_case(1, "outliers"),
        *(make_case(rows, timed=True) for rows in (32, 64)),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(rng.choice(rows), "mixed", epochs=2)


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    return inputs.variant_cases(str(dims["rows"]), dims)


def buffers(case: Case) -> list[Buffer]:
    rows, bf16 = case.dims["rows"], torch.bfloat16
    return [
        Buffer("x", "input", bf16, (rows, HIDDEN)),
        Buffer("weight", "constant", bf16, (DRAFT_LAYERS * ENTRY, HIDDEN)),
        Buffer("norms", "constant", bf16, (DRAFT_LAYERS, KV_RANK)),
        Buffer("scales", "constant", torch.float32, (DRAFT_LAYERS,)),
        Buffer("positions", "input", torch.int64, (rows,)),
        Buffer("rotations", "constant", torch.float32, (rows, ROPE)),
        *(Buffer(f"slots{layer}", "input", torch.int64, (rows,)) for layer in _LAYERS),
        *(Buffer(f"cache{layer}", "state", torch.float8_e4m3fn, (rows + _SPARE_SLOTS, ENTRY)) for layer in _LAYERS),
        Buffer("projected", "scratch", bf16, (rows, DRAFT_LAYERS * ENTRY)),
    ]


def domain(case: Case) -> Domain:
    caches = [Pool([f"cache{layer}"], MOST_SLOTS, {f"slots{layer}": 1}) for layer in _LAYERS]
    return Domain(
        {"scales": Range(0.02, 8.0), "live": Range(1, 1, empty=[0], shape=(case.dims["rows"],))},
        [*caches, Pool(["rotations"], MOST_POSITIONS, {"positions": 1})],
        padded=["x"],
        padding=lambda tensors: tensors["slots0"] < 0,
    )


def moved_bytes(case: Case) -> int:
    return (2 * HIDDEN + case.dims["rows"]) * DRAFT_LAYERS * ENTRY + 2 * HIDDEN * case.dims["rows"]


def generate(case: Case, rng: torch.Generator) -> Values:
    rows, is_live = case.dims["rows"], case.drawn.get("live", torch.tensor(1)) > 0
    slots = rows + _SPARE_SLOTS
    return {
        "x": inputs.activations((rows, HIDDEN), case.family, rng),
        "weight": lambda: inputs.weights((DRAFT_LAYERS * ENTRY, HIDDEN), rng),
        "norms": inputs.norm_weight(DRAFT_LAYERS * KV_RANK, rng).view(DRAFT_LAYERS, KV_RANK),
        "scales": 0.1 + torch.rand(DRAFT_LAYERS, generator=rng),
        "positions": torch.randint(rows, (rows,), generator=rng),
        "rotations": inputs.rotations(rows, rng),
        **{f"slots{layer}": torch.randperm(slots, generator=rng)[:rows].where(is_live, -1) for layer in _LAYERS},
        **{f"cache{layer}": torch.randn(slots, ENTRY, generator=rng) for layer in _LAYERS},
    }


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    projected = maths.rounded(maths.linear(tensors["x"].to(dtype), tensors["weight"]))
    writes = []
    for layer, own in enumerate(projected.split(ENTRY, 1)):
        slots = tensors[f"slots{layer}"]
        rotated = maths.rotated(own[:, KV_RANK:], tensors["rotations"][tensors["positions"]])
        # The two parts may differ in size by any factor, so each has its own bounds.
        parts = {0: maths.rms_norm(own[:, :KV_RANK], tensors["norms"][layer]), KV_RANK: rotated}
        for first, part in parts.items():
            stored = (maths.rounded(part) / tensors["scales"][layer]).clamp(-E4M3_MAX, E4M3_MAX)
            index = slots.clamp(min=0), slice(first, first + part.shape[1])
            writes.append(Write(f"cache{layer}", stored, index, mask=slots >= 0))
    return writes
