"""Kimi K3's KDA decode step on one rank: f_b projection, conv, norms, decay, delta rule and gated norm.

Compile time: cfg.heads (12 at TP8, 6 at TP16), cfg.requests, cfg.tokens (1, or up to 8 in a speculative
verify) and cfg.rows = requests * tokens, at most 64. P = 128 * heads. Row r * tokens + t is token t of
request r. Run time, in elements: row_stride, conv_stride and state_stride, each a multiple of 16 bytes,
and slots_stride. There are up to 70,000 slots, so offsets pass 2^32 elements.

  projected    bf16 [rows, 4P + 128 + heads], row_stride: q P | k P | v P | z P | f_a 128 | b heads
  slots        i32  [requests, tokens], slots_stride
  accepted     i32  [requests]: from 1 to tokens
  w_fb         bf16 [P, 128]
  conv_weight  f32  [3, 4, P]: q, k, v; taps oldest first
  a_log        f32  [heads];  dt_bias f32 [P];  norm_weight f32 [128]
  conv_state   bf16 [slot, tokens + 2, 3P], conv_stride between slots
  state        f32  [slot, heads, 128 value, 128 key], state_stride between slots
  out          bf16 [rows, heads, 128]

A request whose slots are <= 0 is padding: its rows of out are zero and nothing else is written.
Any other request has distinct positive slots. It starts from state[slots[r, accepted - 1]], and from the
three raw inputs at conv_state[slots[r, 0], accepted - 1:]. For each token, in each head:

  q, k, v = silu(conv over the last three raw inputs and this one)
  q = q / sqrt(|q|^2 + 1e-6) / sqrt(128);  k = k / sqrt(|k|^2 + 1e-6)
  decay = exp(-5 sigmoid(exp(a_log) (w_fb f_a + dt_bias))), per key channel
  S = S decay;  S = S + sigmoid(b) (v - S k) k^T;  o = S q;  state[slots[r, t]] = S
  out = norm_weight o / sqrt(mean(o^2) + 1e-5) sigmoid(z)

conv_state[slots[r, 0]] becomes the last two of those three raw inputs, then the new ones.
Accumulate in FP32. Rounding w_fb f_a, the conv's result or o to bf16 is allowed.

All else in the two states may hold anything, NaN too, and so may a padding row of projected. slots, accepted,
conv_state and state are settled: they may be read before the PDL wait.
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Pool, Range, Write
from warpsmith.contracts.spec import Tensors
from warpsmith.models.kimi_k3 import inputs
from warpsmith.models.kimi_k3.shapes import EPS
from warpsmith.models.kimi_k3.shapes import KDA_DIM as DIM

TP8, TP16 = 12, 6  # heads on a rank
FAMILIES = ("normal", "tiny", "huge", "one_hot", "outliers", "saturated", "slow", "zeros", "padding")
MOST_SLOTS, MOST_BYTES = 70_000, 1 << 36  # of the recurrent state
SPARE_SLOTS = 2  # the reserved slot 0, and one that no request owns


def make_case(heads: int, requests: int, tokens: int = 1, family: str = "normal", pad: int = 0, **options: int) -> Case:
    width = 4 * heads * DIM + DIM + heads
    dims = {"heads": heads, "requests": requests, "tokens": tokens, "rows": requests * tokens}
    scalars = {
        "row_stride": width + -width % 16 + 8 * pad,
        "slots_stride": tokens + pad % 5,
        "conv_stride": (tokens + 2) * 3 * heads * DIM + 24 * pad,
        "state_stride": heads * DIM * DIM + 4 * pad,
    }
    share = {TP8: "tp8", TP16: "tp16"}.get(heads, f"h{heads}")
    name = f"{share}-{requests}x{tokens}" + (f"-{family}" if family != "normal" else "")
    return Case(name, dims, scalars, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    quick = [(TP16, 1, 1), (TP8, 8, 1), (TP16, 1, 8)]
    larger = [(TP8, 1, 1), (TP16, 8, 1), (TP8, 32, 1), (TP16, 4, 8), (TP8, 64, 1), (TP16, 64, 1), (TP8, 8, 8)]
    return [
        *(make_case(*shape, timed=True, quick=True) for shape in quick),
        *(make_case(*shape, timed=True) for shape in larger),
        make_case(TP8, 8, 1, "mixed", pad=3, quick=True),
        make_case(TP16, 1, 8, "slow", pad=7, epochs=2, quick=True),
        make_case(TP16, 1, 1, "slow", pad=1, epochs=16),
        *(make_case(TP16, 1, 1, family, pad=2, quick=True) for family in FAMILIES if family not in ("normal", "slow")),
        make_case(TP16, 4, 8, "mixed", pad=9, epochs=2),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    tokens = rng.choice([n for n in (1, 1, 1, 2, 3, 4, 5, 6, 7, 8) if any(count % n == 0 for count in rows)])
    requests = rng.choice([count // tokens for count in rows if count % tokens == 0])
    return make_case(rng.choice((TP8, TP16)), requests, tokens, "mixed", pad=rng.randint(1, 40), epochs=2)


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    shape = dims["heads"], dims["requests"], dims["tokens"]
    families = FAMILIES[1:] if dims["requests"] <= 4 else ["mixed"]  # a few requests cannot mix them all
    others = [make_case(*shape, family, pad=rng.randint(1, 40), epochs=2) for family in families]
    return [make_case(*shape, timed=True), *others]


def buffers(case: Case) -> list[Buffer]:
    heads, requests, tokens, rows = (case.dims[name] for name in ("heads", "requests", "tokens", "rows"))
    width, slots, stride = heads * DIM, rows + SPARE_SLOTS, case.scalars
    bf16, f32, i32 = torch.bfloat16, torch.float32, torch.int32
    return [
        Buffer("projected", "input", bf16, (rows, 4 * width + DIM + heads), (stride["row_stride"], 1)),
        Buffer("slots", "settled_input", i32, (requests, tokens), (stride["slots_stride"], 1)),
        Buffer("accepted", "settled_input", i32, (requests,)),
        Buffer("w_fb", "constant", bf16, (width, DIM)),
        Buffer("conv_weight", "constant", f32, (3, 4, width)),
        Buffer("a_log", "constant", f32, (heads,)),
        Buffer("dt_bias", "constant", f32, (width,)),
        Buffer("norm_weight", "constant", f32, (DIM,)),
        Buffer(
            "conv_state", "settled_state", bf16, (slots, tokens + 2, 3 * width), (stride["conv_stride"], 3 * width, 1)
        ),
        Buffer("state", "settled_state", f32, (slots, heads, DIM, DIM), (stride["state_stride"], DIM * DIM, DIM, 1)),
        Buffer("out", "output", bf16, (rows, heads, DIM)),
    ]


def domain(case: Case) -> Domain:
    heads, requests, tokens, rows = (case.dims[name] for name in ("heads", "requests", "tokens", "rows"))
    dense = make_case(heads, requests, tokens).scalars
    slots = min(MOST_SLOTS, MOST_BYTES // (4 * dense["state_stride"]))
    page = inputs.far_stride(slots - rows - SPARE_SLOTS)  # both states are views of vLLM's pages, which it pads

    def undefined(tensors: Tensors) -> Tensors:
        live = tensors["slots"][:, 0] > 0
        own, last = tensors["slots"][live].long(), tensors["accepted"][live].long()[:, None] - 1
        history, state = (torch.ones(rows + SPARE_SLOTS, *taps, dtype=torch.bool) for taps in ([tokens + 2], []))
        history[own[:, :1], last + torch.arange(3)] = state[own.gather(1, last)] = False
        return {"conv_state": history, "state": state}

    return Domain(
        ranges={
            "row_stride": Range(dense["row_stride"], inputs.far_stride(rows), step=8),
            "slots_stride": Range(tokens, 1 << 14),
            "conv_stride": Range(dense["conv_stride"], dense["conv_stride"] + page, step=8),
            "state_stride": Range(dense["state_stride"], dense["state_stride"] + page, step=4),
            "accepted": Range(1, tokens),
            "live": Range(1, 1, empty=(0, -1), shape=(requests,)),  # or else the slot of a padding request
        },
        pools=[Pool(["conv_state", "state"], slots, {"slots": 1}, reserved=1)],
        undefined=undefined,
        padded=["projected"],
        padding=lambda tensors: tensors["slots"].flatten() <= 0,
    )


def moved_bytes(case: Case) -> int:
    heads, requests, tokens, rows = (case.dims[name] for name in ("heads", "requests", "tokens", "rows"))
    width = heads * DIM
    constants = 2 * width * DIM + 4 * (13 * width + heads + DIM)
    per_request = 4 * width * DIM * (1 + tokens) + 2 * 3 * width * (3 + tokens + 2)
    return constants + requests * per_request + rows * 2 * (5 * width + DIM + heads)


def generate(case: Case, rng: torch.Generator) -> Tensors:
    heads, requests, tokens, rows = (case.dims[name] for name in ("heads", "requests", "tokens", "rows"))
    values = {b.name: torch.randn(b.shape, generator=rng) for b in buffers(case) if b.dtype.is_floating_point}
    values["w_fb"] *= DIM**-0.5
    # It lets f_a[0] push a whole row's decay towards either end.
    values["w_fb"][:, 0] = 0.9 + 0.2 * torch.rand(heads * DIM, generator=rng)
    values["conv_weight"] *= 0.5
    values["a_log"] = torch.rand(heads, generator=rng).mul(15).add(1).log()
    values["dt_bias"] -= 1
    values["norm_weight"] = 1 + 0.3 * values["norm_weight"]
    values["state"] *= 0.3
    values["slots"] = 1 + torch.randperm(rows + SPARE_SLOTS - 1, generator=rng)[:rows].view(requests, tokens)
    values["accepted"] = torch.randint(1, tokens + 1, (requests,), generator=rng)

    # A mixed batch gives each request a family of its own, and pads the last of several.
    order = torch.randperm(len(FAMILIES) - 1, generator=rng).tolist()
    mixed = [FAMILIES[order[request % len(order)]] for request in range(requests)]
    if requests > 1 and "live" not in case.drawn:
        mixed[-1] = mixed[requests // 2] = "padding"
    for request, family in enumerate(mixed if case.family == "mixed" else [case.family] * requests):
        _shape_request(family, values, request, heads * DIM, rng)
    if "live" in case.drawn:
        values["slots"] = torch.where(case.drawn["live"][:, None] > 0, values["slots"], case.drawn["live"][:, None])
    return values


def _shape_request(
    family: str, values: dict[str, torch.Tensor], request: int, width: int, rng: torch.Generator
) -> None:
    slots = values["slots"][request]
    projected = values["projected"].unflatten(0, (-1, len(slots)))[request]
    qkv, z, f_a, b = projected.split([3 * width, width, DIM, width // DIM], -1)
    history = values["conv_state"][int(slots[0])]

    def rare(like: torch.Tensor) -> torch.Tensor:
        return torch.rand(like.shape[-1], generator=rng) < 1 / 64

    if family in ("tiny", "huge", "zeros"):
        scale = {"tiny": 1e-3, "huge": 3e4, "zeros": -1e-39}[family]  # beyond FP16; subnormals and -0
        qkv *= scale
        history *= scale
        values["state"][slots] *= scale if family != "zeros" else 0
    elif family in ("one_hot", "outliers"):
        scales = torch.where(rare(qkv), 1.0, 0.0) if family == "one_hot" else torch.where(rare(qkv), 100.0, 1.0)
        qkv *= scales
        history *= scales
    elif family == "saturated":
        # One large term, so that w_fb f_a is exact in any order. Few gates of a head are then left open, and their
        # bound must not rest on how one sum of cancelling terms happened to round.
        f_a *= 450 * torch.eye(DIM)[torch.randint(1, DIM, (len(slots),), generator=rng)]
        b *= 60
        z *= 25
    elif family == "slow":  # decays near 1 and small updates: the state is almost all history
        f_a[:, 0] = -12
        b -= 3
        values["state"][slots] *= 10
    elif family == "padding":
        slots.fill_(-(request % 2))


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    """In float64 this is the truth. In float32 it rounds to bf16 where the serving engine's own kernels do."""
    heads, requests, tokens = (case.dims[name] for name in ("heads", "requests", "tokens"))
    width = heads * DIM

    def rounded(x: torch.Tensor) -> torch.Tensor:
        return x if dtype == torch.float64 else x.to(torch.bfloat16).to(dtype)

    w_fb, conv_weight, a_log, dt_bias, norm_weight, projected = (
        tensors[name].to(dtype) for name in ("w_fb", "conv_weight", "a_log", "dt_bias", "norm_weight", "projected")
    )
    qkv, z, f_a, b = projected.unflatten(0, (requests, tokens)).split([3 * width, width, DIM, heads], -1)
    live = tensors["slots"] > 0
    slots, last = tensors["slots"].long().clamp(min=0), tensors["accepted"].long()[:, None] - 1

    history = tensors["conv_state"][slots[:, :1], last + torch.arange(3, device=last.device)]
    window = torch.cat([history.to(dtype), qkv], 1)
    taps = conv_weight.transpose(0, 1).flatten(1)
    convolved = torch.stack([taps[tap] * window[:, tap : tap + tokens] for tap in range(4)]).sum(0)
    q, k, v = rounded(convolved * convolved.sigmoid()).unflatten(-1, (3, heads, DIM)).unbind(2)
    q = q * (q.square().sum(-1, keepdim=True) + 1e-6).rsqrt() * DIM**-0.5
    k = k * (k.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    f = (rounded(f_a @ w_fb.T) + dt_bias).unflatten(-1, (heads, DIM))
    decay = (-5 * (a_log.exp()[:, None] * f).sigmoid()).exp()
    if dtype != torch.float64:
        # CUDA's expf may be 2 ulps off where a CPU's is exact. With closed gates that is the only error.
        decay = decay * (1 + 2 * torch.finfo(dtype).eps)

    state = tensors["state"][slots.gather(1, last)[:, 0]].to(dtype)
    writes, outputs = [], []
    for t in range(tokens):
        state = state * decay[:, t, :, None]
        update = b[:, t, :, None].sigmoid() * (v[:, t] - (state * k[:, t, :, None]).sum(-1))
        state = state.addcmul(update[..., None], k[:, t, :, None])
        outputs.append((state * q[:, t, :, None]).sum(-1))
        writes.append(Write("state", state, slots[:, t], group_dims=2, mask=live[:, t]))
    o = rounded(torch.stack(outputs, 1))
    out = o * (o.square().mean(-1, keepdim=True) + EPS).rsqrt() * norm_weight * z.unflatten(-1, (heads, DIM)).sigmoid()
    out = torch.where(live[..., None, None], out, 0).flatten(0, 1)
    return [Write("out", out), Write("conv_state", window[:, 1:], slots[:, 0], mask=live[:, 0]), *writes]
