"""Kimi K3's attention residual on one rank: prefix add, block write, softmax mix and RMSNorm.

The hidden vector is whole on every rank, so TP8 and TP16 have the same shapes.
Compile time: cfg.hidden (7168 in K3; a multiple of 256), cfg.rows (1 to 64), cfg.num_blocks (0 to 8),
cfg.write_index (-1, or num_blocks), cfg.has_delta and cfg.output_norm (0 or 1).
Run time, in elements and each a multiple of 8:
prefix_stride, delta_stride and blocks_stride between rows, and block_stride between a row's blocks. They can put
a row beyond 2^32 elements, but block_stride is at most 2^27.

  prefix         bf16 [rows, hidden], updated in place
  delta          bf16 [rows, hidden]; there is none to read unless has_delta
  blocks         bf16 [rows, 8, hidden]
  norm_weight, qk_weight, output_weight  bf16 [hidden]
  out            bf16 [rows, hidden], contiguous

The blocks from num_blocks on may hold anything, NaN too. So may all of a padding row, which must not spoil the others.
blocks is settled, and so is prefix if has_delta: they may be read before the PDL wait.

  if has_delta:         prefix = bf16(prefix + delta)
  if write_index >= 0:  blocks[:, write_index] = prefix
  sources = blocks[:, :num_blocks], then prefix
  logit_j = sum(source_j norm_weight qk_weight) / sqrt(mean(source_j^2) + 1e-5)
  mix = sum_j softmax(logit)_j source_j, in FP32
  out = output_weight mix / sqrt(mean(mix^2) + 1e-5) if output_norm, else mix
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Range, Write
from warpsmith.contracts.spec import Tensors
from warpsmith.models.kimi_k3 import inputs, residual
from warpsmith.models.kimi_k3.shapes import EPS, HIDDEN, SAVED_BLOCKS

FAMILIES = ("normal", "tiny", "huge", "one_hot", "outliers", "saturated", "uneven", "zeros")


def make_case(
    rows: int, blocks: int, form: str = "add", family: str = "normal", pad: int = 0, width: int = HIDDEN, **options: int
) -> Case:
    """`form` is where in the layer loop the call is: first, add, write, fresh (after a write) or final."""
    dims = {
        "hidden": width,
        "rows": rows,
        "num_blocks": blocks,
        "write_index": blocks if form in ("first", "write") else -1,
        "has_delta": int(form not in ("first", "fresh")),
        "output_norm": int(form != "final"),
    }
    block_stride = width + 8 * (pad % 3)
    scalars = {
        "prefix_stride": width + 8 * pad,
        "delta_stride": width + 16 * pad,
        "block_stride": block_stride,
        "blocks_stride": SAVED_BLOCKS * block_stride + 24 * pad,
    }
    name = f"{rows}x{blocks}-{form}" + (f"-{family}" if family != "normal" else "")
    return Case(name, dims, scalars, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        *(make_case(rows, blocks, timed=True, quick=True) for rows, blocks in ((1, 4), (8, 8))),
        *(make_case(rows, blocks, timed=True) for rows, blocks in ((1, 8), (8, 4), (32, 4), (64, 4), (64, 8))),
        make_case(8, 8, "add", "mixed", pad=5, epochs=2, quick=True),
        make_case(8, 3, "write", "mixed", pad=1, epochs=2, quick=True),
        *(make_case(1, 4, "add", family, pad=2, quick=True) for family in FAMILIES[1:]),
        make_case(4, 4, "add", "cancelling", quick=True),
        make_case(1, 0, "first", "outliers", pad=4),
        make_case(5, 1, "fresh", "mixed", pad=2),
        make_case(16, 8, "final", "mixed", pad=7, epochs=4),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    form = rng.choice(("first", "add", "add", "write", "fresh", "final"))
    blocks = {"first": 0, "final": SAVED_BLOCKS, "write": rng.randint(1, SAVED_BLOCKS - 1)}.get(
        form, rng.randint(1, SAVED_BLOCKS)
    )
    return make_case(rng.choice(rows), blocks, form, "mixed", pad=rng.randint(1, 40), epochs=2)


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    form = [["fresh", "add"], ["first", "write"]][dims["write_index"] >= 0][dims["has_delta"]]
    shape = dims["rows"], dims["num_blocks"], form if dims["output_norm"] else "final"
    families = FAMILIES[1:] if dims["rows"] < len(FAMILIES) else ["mixed"]  # a few rows cannot mix them all
    others = [make_case(*shape, family, rng.randint(1, 40), dims["hidden"]) for family in families]
    if dims["num_blocks"] + dims["has_delta"] > 1:  # else nothing is left
        others.append(make_case(*shape, "cancelling", width=dims["hidden"]))
    return [make_case(*shape, width=dims["hidden"], timed=True), *others]


def buffers(case: Case) -> list[Buffer]:
    rows, hidden, stride, bf16 = case.dims["rows"], case.dims["hidden"], case.scalars, torch.bfloat16
    return [
        # With no delta to add, the prefix is what the kernel before has just made.
        Buffer(
            "prefix",
            "settled_state" if case.dims["has_delta"] else "state",
            bf16,
            (rows, hidden),
            (stride["prefix_stride"], 1),
        ),
        Buffer(
            "delta", "input", bf16, (rows, hidden) if case.dims["has_delta"] else (1, 1), (stride["delta_stride"], 1)
        ),
        Buffer(
            "blocks",
            "settled_state",
            bf16,
            (rows, SAVED_BLOCKS, hidden),
            (stride["blocks_stride"], stride["block_stride"], 1),
        ),
        *(Buffer(name, "constant", bf16, (hidden,)) for name in ("norm_weight", "qk_weight", "output_weight")),
        Buffer("out", "output", bf16, (rows, hidden)),
    ]


def domain(case: Case) -> Domain:
    hidden, far, adds = case.dims["hidden"], inputs.far_stride(case.dims["rows"]), case.dims["has_delta"]
    row = SAVED_BLOCKS * case.scalars["block_stride"]
    return Domain(
        ranges={
            "prefix_stride": Range(hidden, far, step=8),
            "delta_stride": Range(hidden, far, step=8),
            "block_stride": Range(hidden, min(far // SAVED_BLOCKS, 1 << 27), step=8),
            "blocks_stride": Range(row, max(row, far), step=8),
        },
        undefined=lambda _: {**residual.undefined(case.dims), "delta": torch.tensor(not adds)},
        padded=["prefix", "blocks", "out", *["delta"] * adds],
    )


def moved_bytes(case: Case) -> int:
    dims = case.dims
    weights = 2 * (dims["num_blocks"] > 0) + dims["output_norm"]
    per_row = dims["num_blocks"] + 2 + 2 * dims["has_delta"] + (dims["write_index"] >= 0)
    return 2 * dims["hidden"] * (weights + dims["rows"] * per_row)


def generate(case: Case, rng: torch.Generator) -> Tensors:
    values = {buffer.name: torch.randn(buffer.shape, generator=rng) for buffer in buffers(case)}
    values["norm_weight"] = 1 + 0.3 * values["norm_weight"]
    values["output_weight"] = 1 + 0.3 * values["output_weight"]
    values["qk_weight"] *= 2 * case.dims["hidden"] ** -0.5
    if case.family == "cancelling":  # two large sources are opposed, and the logits are nearly equal
        # With no third source, most of the mix would be the weights' difference, which FP32 cannot resolve.
        values["qk_weight"] *= 1e-6 if case.dims["num_blocks"] > 1 else 0
        values["prefix"] *= inputs.OPPOSED
        values["blocks"][:, 0] = -values["prefix"]
        return values
    order = torch.randperm(len(FAMILIES), generator=rng).tolist()
    for row in range(case.dims["rows"]):
        family = FAMILIES[order[row % len(order)]] if case.family == "mixed" else case.family
        sources = [values["prefix"][row], *values["blocks"][row]]
        for source in [*sources, values["delta"][row]] if case.dims["has_delta"] else sources:
            _shape_source(family, source, values["qk_weight"], rng)
    return values


def _shape_source(family: str, source: torch.Tensor, qk_weight: torch.Tensor, rng: torch.Generator) -> None:
    draw = float(torch.rand(1, generator=rng))
    if family == "one_hot":
        source *= torch.arange(len(source)) == int(draw * len(source))
    elif family == "outliers":
        source[5::997] *= 100
    elif family == "saturated":  # along the weights, or against them: exp of logits near +-170 overflows FP32
        source += qk_weight * (1e4 if draw < 0.6 else -1e4)
    else:
        source *= {"normal": 1, "tiny": 1e-3, "huge": 3e4, "uneven": 10 ** (6 * draw - 3), "zeros": -1e-39}[family]


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    dims = case.dims
    prefix, writes = tensors["prefix"].to(dtype, copy=True), []
    if dims["has_delta"]:
        prefix = (prefix + tensors["delta"].to(dtype)).to(torch.bfloat16).to(dtype)
        writes.append(Write("prefix", prefix))
    if dims["write_index"] >= 0:
        writes.append(Write("blocks", prefix, (slice(None), dims["write_index"])))
    sources = torch.cat([tensors["blocks"][:, : dims["num_blocks"]].to(dtype), prefix[:, None]], 1)
    direction = tensors["norm_weight"].to(dtype) * tensors["qk_weight"].to(dtype)
    logits = (sources * direction).sum(-1) * (sources.square().mean(-1) + EPS).rsqrt()
    mix = (logits.softmax(-1)[..., None] * sources).sum(1)
    if dims["output_norm"]:
        mix = mix * (mix.square().mean(-1, keepdim=True) + EPS).rsqrt() * tensors["output_weight"].to(dtype)
    return [Write("out", mix), *writes]
