"""Kimi K3's routed experts on one rank: MXFP4 weights by MXFP8 activations, with SiTU between.

Compile time: cfg.rows (1 to 64), cfg.experts (896), cfg.width (384 at TP8, 192 at TP16) and cfg.padded (384, 256).
All buffers are contiguous. The weights are as vLLM leaves them after loading.

  latent      bf16 [rows, 3584];  ids i32 [rows, 16], distinct within a row
  w13         u8 [experts, 2 padded, 1792]: rows up0, gate0, up1, gate1, ...
  w2          u8 [experts, 3584, padded / 2]
  w13_scales  u8 [experts, 2 padded / 128, 28, 32, 4, 4];  w2_scales u8 [experts, 28, padded / 128, 32, 4, 4]
  routed      bf16 [rows, 16, 3584]

A byte holds two E2M1 codes, the even column in its low half. Row i of each 32 is stored at 8 (i % 4) + i // 4.
The E8M0 scale of stored row r and columns 32 b on is at [r // 128, b // 4, r % 32, r % 128 // 32, b % 4].
Channels from width on are padding, with weights of zero.
Any row of latent may be padding and hold anything, NaN too. It must not spoil the others. Its ids are valid.

  routed[row, j] = w2[e] mxfp8(situ(gate[e] mxfp8(latent[row]), up[e] mxfp8(latent[row]))), with e = ids[row, j]
  situ(g, u) = 4 tanh(g / 4) sigmoid(g) 25 tanh(u / 25), in FP32; tanh.approx is accurate enough
  mxfp8: each 32 values are divided by the least power of two that brings them within 448, and rounded to E4M3
"""

import random
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial

import torch

from warpsmith.contracts import Buffer, Case, Domain, Range, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import EXPERT_WIDTH, EXPERTS, LATENT, TOP

TANH_ERROR = 2**-11  # relative, of tanh.approx
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], dtype=torch.float32)
_PAIRS = torch.stack([_E2M1.repeat(16), _E2M1.repeat_interleave(16)], 1).view(torch.int64)[:, 0]  # by byte


def make_case(tp: int, rows: int, family: str = "normal", **options: int) -> Case:
    """Routes are uniform in the family `normal`. In the others the rows crowd into a few experts."""
    dims = {"rows": rows, "experts": EXPERTS, "width": EXPERT_WIDTH // tp, "padded": {8: 384, 16: 256}[tp]}
    return Case(f"tp{tp}-{rows}" + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        make_case(16, 1, timed=True, quick=True),
        make_case(16, 11, "mixed", quick=True),
        *(make_case(*shape, timed=True) for shape in ((8, 1), (8, 8), (16, 8), (16, 32), (8, 64))),
        make_case(8, 64, "mixed", epochs=2),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(*inputs.hidden_shape(rng, rows), "mixed")


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    return inputs.variant_cases(f"tp{EXPERT_WIDTH // dims['width']}-{dims['rows']}", dims, epochs=1)


def buffers(case: Case) -> list[Buffer]:
    rows, experts, padded = (case.dims[name] for name in ("rows", "experts", "padded"))
    return [
        Buffer("w13", "constant", torch.uint8, (experts, 2 * padded, LATENT // 2)),
        Buffer("w2", "constant", torch.uint8, (experts, LATENT, padded // 2)),
        Buffer("w13_scales", "constant", torch.uint8, (experts, 2 * padded // 128, LATENT // 128, 32, 4, 4)),
        Buffer("w2_scales", "constant", torch.uint8, (experts, LATENT // 128, padded // 128, 32, 4, 4)),
        Buffer("latent", "input", torch.bfloat16, (rows, LATENT)),
        Buffer("ids", "input", torch.int32, (rows, TOP)),
        Buffer("routed", "output", torch.bfloat16, (rows, TOP, LATENT)),
    ]


def domain(case: Case) -> Domain:
    ranges = {
        "ids": Range(0, case.dims["experts"] - 1, distinct=True, budget=3 * TOP),
        "exponent": Range(-10, 3, shape=()),  # added to every scale of the weights
    }
    return Domain(ranges, padded=["latent", "routed"])


@cache
def _pattern(rows: int, experts: int) -> torch.Tensor:
    """Which routes share an expert. Only the experts' names are drawn afresh, so the bytes that move are known."""
    chosen = torch.rand(rows, experts, generator=torch.Generator().manual_seed(rows)).topk(TOP).indices
    return chosen.unique(return_inverse=True)[1]


def _routes(case: Case) -> torch.Tensor:
    if "ids" in case.drawn:
        return case.drawn["ids"].unique(return_inverse=True)[1]
    return _pattern(case.dims["rows"], case.dims["experts"] if case.family == "normal" else TOP + 3)


def moved_bytes(case: Case) -> int:
    weights = (int(_routes(case).max()) + 1) * 3 * case.dims["width"] * LATENT
    return weights * 17 // 32 + case.dims["rows"] * 2 * LATENT * (1 + TOP)


def expert_weights(case: Case, used: torch.Tensor, rng: torch.Generator) -> dict[str, Callable[[], torch.Tensor]]:
    """Only the experts in `used` are filled, so the system never gives the others any memory."""

    def fill(buffer: Buffer) -> torch.Tensor:
        stored, width = torch.empty(buffer.shape, dtype=torch.uint8), case.dims["width"]
        middle = 126 - (LATENT if "13" in buffer.name else width).bit_length() // 2 + int(case.drawn.get("exponent", 0))
        low, high = (middle - 1, middle + 2) if "scales" in buffer.name else (0, 256)
        pool, size = torch.randint(low, high, (1 << 22,), generator=rng, dtype=torch.uint8), stored[0].numel()
        for expert in used.tolist():
            stored[expert] = inputs.windows(pool, (size,), rng).view(buffer.shape[1:])
            if "scales" not in buffer.name:
                (stored[expert, 2 * width :] if buffer.name == "w13" else stored[expert, :, width // 2 :]).zero_()
        return stored

    return {buffer.name: partial(fill, buffer) for buffer in buffers(case)[:4]}


def generate(case: Case, rng: torch.Generator) -> Values:
    routes, steady = _routes(case), torch.Generator().manual_seed(rng.initial_seed())
    used = torch.randperm(case.dims["experts"], generator=steady)[: int(routes.max()) + 1]
    used = case.drawn["ids"].unique() if "ids" in case.drawn else used
    ids = used[torch.randperm(len(used), generator=rng)][routes]
    return {
        "latent": inputs.activations((len(ids), LATENT), case.family, rng),
        "ids": ids,
        **expert_weights(case, used, rng),
    }


def mxfp8(x: torch.Tensor) -> torch.Tensor:
    blocks = x.unflatten(-1, (-1, 32))
    scale = (blocks.abs().amax(-1, keepdim=True).double() / 448).log2().ceil().clamp(min=-127).exp2()
    return ((blocks / scale).to(torch.float8_e4m3fn).double() * scale).flatten(-2).to(x.dtype)


def _product(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """With one expert's stored matrix, for as many columns as x has. Scales with a first dimension give one each."""
    factors = scales.transpose(-4, -2).flatten(-5, -3).flatten(-2)[..., : len(codes), : x.shape[1] // 32]
    factors = torch.exp2(factors.float() - 127)
    values = _PAIRS.to(x.device).index_select(0, codes[:, : x.shape[1] // 2].flatten().int()).view(torch.float32)
    values = values.view(len(codes), -1, 32)
    if factors.dim() == 2:
        stored = maths.linear(x, values.mul_(factors[..., None]).flatten(1))
    else:
        blocks = x.unflatten(1, (-1, 32)).transpose(0, 1) @ values.to(x.dtype).permute(1, 2, 0)
        stored = (blocks.transpose(0, 1) * factors.mT[:, None]).sum(2)
    return stored.unflatten(-1, (-1, 4, 8)).mT.flatten(-3)


def outputs(
    width: int, tensors: Tensors, dtype: torch.dtype
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """For each chosen expert: its routes' rows and places, and its results. w2_scales may be one for each rank."""
    x, ids = mxfp8(tensors["latent"].to(dtype)), tensors["ids"]
    for expert in ids.unique().tolist():
        rows, places = (ids == expert).nonzero().T
        # In float64 for both versions, so that the faithful one's flips are away from the truth's roundings.
        both = _product(x[rows].double(), tensors["w13"][expert, : 2 * width], tensors["w13_scales"][expert])
        hidden = maths.situ(both[:, 1::2], both[:, ::2])
        quantized = mxfp8(hidden)
        if dtype != torch.float64:  # each rounding that two tanh.approx can flip, flips
            low, high = (mxfp8(hidden * (1 + sign * 2 * TANH_ERROR)) for sign in (-1, 1))
            quantized = torch.where(low != quantized, low, high)
        yield (
            rows,
            places,
            _product(quantized.to(dtype), tensors["w2"][expert], tensors["w2_scales"].select(-6, expert)),
        )


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    routed = tensors["latent"].new_zeros(*tensors["ids"].shape, LATENT, dtype=dtype)
    for rows, places, results in outputs(case.dims["width"], tensors, dtype):
        routed[rows, places] = results
    return [Write("routed", routed)]
