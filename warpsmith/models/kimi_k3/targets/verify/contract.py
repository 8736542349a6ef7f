"""Verification of drafts on all the ranks, from Kimi K3's logits as each rank has them.

Compile time: cfg.ranks, cfg.requests (1 to 8), cfg.tokens (2 to 8: the drafts, and one more), cfg.rows (their product)
and cfg.shard (the tokens of the vocabulary that a rank has: 20480 at TP8, or a multiple of 2048 up to TP16's 10240).
Run time: rank, and method. V is ranks * shard. Row r * tokens + i is place i of request r. All buffers are contiguous.

  logits        bf16 [rows, shard], of this rank: the head's, for the tokens from rank * shard on
  inputs        i32  [rows]: place i + 1 has draft i, or -1. The n drafts before the first -1 count
  positions     i64  [rows];  slots i64 [requests]
  temperatures  f32  [slots], 0 or from 0.01 to 2;  seeds i64 [slots]
  cache         bf16 [slots, tokens - 1, V], of up to 4.7 billion values: the logits that the drafts were drawn from
  rates         f32  [tokens - 1], from 0 to 1
  sampled       i64  [requests, tokens];  counts, rejected  i32 [requests]
  sums, bids    mailboxes as in oproj_allreduce: f32 [rows, V / 2048 + 1, 4] and f32 [rows, V / 2048, 4]

Let p_i and q_i be the softmax of logits and of cache at the request's temperature, and x_i draft i. The random numbers
are those of kernels.draws. Method 0 is block verification (Sun et al., 2024):

  P_0 = 1, and P_i+1 = min(P_i p_i(x_i) / q_i(x_i), 1)
  w_i = max(P_i p_i - q_i, 0) for i < n, and w_n = p_n
  h_i = sum(w_i) / (sum(w_i) + 1 - P_i), or 1 if that is 0 / 0, for 0 < i < n; and h_n = P_n
  t = the last i from 1 to n with uniform(step_seed(seed, i - 1), position_i-1) <= h_i, or else 0
  y = the first argmax of w_t / exponential(noise_stream(seed, position_t), token)

The others have every P_i = 1, and t counts the leading drafts with uniform(seed, position_i) below a threshold. That is
p_i(x_i) / q_i(x_i) in method 1, standard rejection. It is rates_i in method 2, synthetic acceptance, for benchmarks.

At temperature 0, y is the first argmax of the logits of place t. Then methods 0 and 1 count the leading drafts that
are that argmax of their own place.
sampled = x_0 to x_t-1, then y, then any tokens of the vocabulary;  counts = t + 1;  rejected = tokens - counts.

Where FP32's rounding can decide a comparison at a temperature above 0, either way is right. Every rank must end with
the same bits. The state of an unused slot may hold anything. So may the cache from draft n on, or at temperature 0.
"""

import random
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch

from warpsmith.contracts import Buffer, Case, Domain, Range, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, sampling
from warpsmith.models.kimi_k3.shapes import BLOCK, MOST_DRAFTING, MOST_DRAFTS, STANDARD, SYNTHETIC, VOCABULARY

_SPARE_SLOTS, _PART = 1, 2048
_CLOSE, _TRIED_POSITIONS = 4, 1 << 16  # a close call is that many times FP32's error from its threshold
_SUFFIXES = {BLOCK: "", STANDARD: "-standard", SYNTHETIC: "-synthetic"}


def make_case(
    ranks: int,
    requests: int,
    family: str = "normal",
    tokens: int = 8,
    shard: int = 0,
    method: int = BLOCK,
    **options: int,
) -> Case:
    """Two ranks have the shapes of TP16, and are quick to check."""
    dims = {"ranks": ranks, "requests": requests, "tokens": tokens, "rows": requests * tokens}
    dims["shard"] = shard or VOCABULARY // (8 if ranks == 8 else 16)
    name = _name(dims) + f"-{family}" * (family != "normal") + _SUFFIXES[method]
    return Case(name, dims, {"method": method}, family, **options)  # type: ignore[arg-type]


def _name(dims: Mapping[str, int]) -> str:
    return "tp{ranks}-{requests}x{tokens}-{shard}".format(**dims)


def cases() -> list[Case]:
    return [
        make_case(2, 1, timed=True, quick=True),
        make_case(2, 8, "mixed", tokens=4, shard=_PART, epochs=3, quick=True),
        make_case(2, 2, "ties", tokens=3, shard=2 * _PART, quick=True),
        make_case(2, 8, shard=_PART, epochs=6),
        make_case(2, 5, "mixed", tokens=2, shard=_PART, epochs=3),
        *(make_case(2, 8, "mixed", 4, _PART, method, epochs=2, quick=True) for method in (STANDARD, SYNTHETIC)),
        make_case(2, 8, "mixed", shard=_PART, epochs=4),
        *(make_case(*shape, timed=True) for shape in ((16, 1), (8, 1), (16, 8))),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    shapes = [(r, t) for r in range(1, MOST_DRAFTING + 1) for t in range(2, MOST_DRAFTS + 2) if r * t in rows]
    (requests, tokens), family = rng.choice(shapes), rng.choice(("mixed", "mixed", "ties"))
    return make_case(rng.choice((8, 16)), requests, family, tokens, _PART * rng.randint(1, 2), rng.choice([*_SUFFIXES]))


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    cases = [*inputs.variant_cases(_name(dims), dims), Case(f"{_name(dims)}-ties", dims, family="ties")]
    return [replace(case, scalars={"method": method}) for case, method in zip(cases, _SUFFIXES, strict=True)]


def buffers(case: Case) -> list[Buffer]:
    requests, tokens, rows, shard = (case.dims[name] for name in ("requests", "tokens", "rows", "shard"))
    vocabulary, slots, i32, i64 = case.ranks * shard, requests + _SPARE_SLOTS, torch.int32, torch.int64
    return [
        Buffer("logits", "input", torch.bfloat16, (rows, shard), sharded=True),
        Buffer("inputs", "settled_input", i32, (rows,)),
        Buffer("positions", "settled_input", i64, (rows,)),
        Buffer("slots", "settled_input", i64, (requests,)),
        *sampling.state_buffers(slots),
        Buffer("cache", "settled_input", torch.bfloat16, (slots, tokens - 1, vocabulary)),
        Buffer("rates", "settled_input", torch.float32, (tokens - 1,)),
        Buffer("sampled", "output", i64, (requests, tokens)),
        *(Buffer(name, "output", i32, (requests,)) for name in ("counts", "rejected")),
        Buffer("sums", "mailbox", torch.float32, (rows, vocabulary // _PART + 1, 4)),
        Buffer("bids", "mailbox", torch.float32, (rows, vocabulary // _PART, 4)),
    ]


def domain(case: Case) -> Domain:
    requests, tokens = case.dims["requests"], case.dims["tokens"]

    def undefined(tensors: Tensors) -> Tensors:
        slots, cache = tensors["slots"], torch.ones(tensors["cache"].shape[:2], dtype=torch.bool)
        counted = (tensors["inputs"].view(requests, tokens)[:, 1:] >= 0).cumprod(1).bool()
        cache[slots] = ~counted | (tensors["temperatures"][slots, None] == 0)
        unused = ~torch.isin(torch.arange(len(cache)), slots)
        return {"temperatures": unused, "seeds": unused, "cache": cache}

    ranges = {
        "method": Range(BLOCK, SYNTHETIC),
        "rates": Range(0.0, 1.0),
        "positions": Range(0, sampling.LAST_POSITION),
        **sampling.STATE_RANGES,
        "inputs": Range(0, case.ranks * case.dims["shard"] - 1, empty=[-1]),
        "sampled": Range(0, case.ranks * case.dims["shard"] - 1),
        "counts": Range(1, tokens),
        "rejected": Range(0, tokens - 1),
    }
    return Domain(ranges, [sampling.state_pool(tokens - 1, case.ranks * case.dims["shard"])], undefined)


def moved_bytes(case: Case) -> int:
    return 2 * case.dims["shard"] * (2 * case.dims["rows"] - case.dims["requests"])


def generate(case: Case, rng: torch.Generator) -> Values:
    """The drafts are drawn from logits that are near the target's, so that any number of them may be accepted.

    In the family "mixed" some lie at the edges of shards, and their tests are close calls.
    """
    requests, tokens, rows, shard = (case.dims[name] for name in ("requests", "tokens", "rows", "shard"))
    slots = torch.randperm(requests + _SPARE_SLOTS, generator=rng)[:requests]
    state = sampling.state_values(case, requests + _SPARE_SLOTS, rng)
    sizes = 4 * torch.rand(requests, tokens, 2, generator=rng)
    logits = torch.randn(requests, tokens, case.ranks * shard, generator=rng) * (1 + sizes[..., :1])
    if case.family == "ties":
        logits = logits.clamp(max=2)
    elif case.family == "mixed":
        logits += 40 * torch.randn(requests, tokens, 1, generator=rng)
    logits, temperatures = logits.bfloat16().float(), state["temperatures"][slots, None, None]
    near = (logits + torch.randn(logits.shape, generator=rng) * sizes[..., 1:].floor() / 2)[:, :-1].bfloat16()
    drafts = (near - temperatures * torch.empty(near.shape).exponential_(generator=rng).log()).argmax(2)
    ids, edges = torch.cat([drafts[:, :1], drafts], 1), inputs.shard_edges(case.ranks, shard)
    if case.family == "mixed":
        choices = torch.randint(2 * len(edges), ids.shape, generator=rng)
        ids = edges[choices % len(edges)].where(choices < len(edges), ids)
    ids = case.drawn.get("inputs", ids).view(requests, tokens)
    # Such a draft, or a drawn one, changes places with the token that was sampled.
    pairs = torch.stack([drafts, ids[:, 1:].long().where(ids[:, 1:] >= 0, drafts)], 2)
    for each in (logits[:, :-1], near):
        each.scatter_(2, pairs, each.gather(2, pairs.flip(2)))
    positions = torch.randint(sampling.LAST_POSITION, (requests, tokens), generator=rng)
    rates = (0.5 + torch.rand(tokens - 1, generator=rng)).clamp(max=1)
    for index, slot in enumerate(slots if case.family == "mixed" and not case.drawn else ()):
        own = logits[index].double(), near[index].double(), ids[index, 1:], positions[index]
        drawing = float(state["temperatures"][slot]), state["seeds"][slot], int(case.scalars["method"])
        if (request := Request(*own, *drawing, rates.double())).temperature:
            positions[index, :-1] = _close_calls(request, rng)
    return {
        "logits": logits.view(rows, case.ranks, shard).transpose(0, 1),
        "inputs": ids.flatten(),
        "positions": positions.flatten(),
        "slots": slots,
        "cache": near.new_zeros(requests + _SPARE_SLOTS, *near.shape[1:]).index_copy(0, slots, near),
        "rates": rates,
        **state,
    }


class Request(NamedTuple):
    """In float64, and with only the drafts that count."""

    logits: torch.Tensor
    cache: torch.Tensor
    drafts: torch.Tensor
    positions: torch.Tensor
    temperature: float
    seed: torch.Tensor
    method: int
    rates: torch.Tensor


def _close_calls(request: Request, rng: torch.Generator) -> torch.Tensor:
    """Positions whose random numbers lie just to one side of the drafts' thresholds, where a coarser sum shows."""
    below, above = (_weigh(request, sign * _CLOSE * _fp32_error(request))[1] for sign in (-1, 1))
    wanted = below.where(torch.rand(len(below), generator=rng) < 0.5, above)
    tried = torch.randint(sampling.LAST_POSITION, (_TRIED_POSITIONS, len(wanted)), generator=rng)
    return tried.gather(0, (_chances(request, tried) - wanted).abs().argmin(0, keepdim=True))[0]


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    """Its results are whole numbers, so they are the same in any precision."""
    requests, tokens = case.dims["requests"], case.dims["tokens"]
    logits = tensors["logits"].transpose(0, 1).reshape(requests, tokens, -1)
    ids, positions = (tensors[name].view(requests, tokens).long() for name in ("inputs", "positions"))
    sampled, counts = ids.roll(-1, 1), torch.zeros_like(tensors["slots"]).int()
    for index, slot in enumerate(tensors["slots"].tolist()):
        n, made = int((ids[index, 1:] >= 0).cumprod(0).sum()), None
        own = logits[index, : n + 1].double(), tensors["cache"][slot, :n].double(), ids[index, 1 : n + 1]
        state = float(tensors["temperatures"][slot]), tensors["seeds"][slot]
        request = Request(*own, positions[index], *state, int(case.scalars["method"]), tensors["rates"][:n].double())
        if "counts after" in tensors and 0 <= (claimed := int(tensors["counts after"][index]) - 1) <= n:
            made = claimed, int(tensors["sampled after"][index, claimed].clamp(0, logits.shape[2] - 1))
        accepted, token = sample(request, made) if request.temperature else _greedy(request)
        sampled[index, accepted], counts[index] = token, accepted + 1
    unspecified = torch.arange(tokens, device=counts.device) >= counts[:, None]
    return [
        Write("sampled", sampled, unspecified=unspecified),
        Write("counts", counts),
        Write("rejected", tokens - counts),
    ]


def _greedy(request: Request) -> tuple[int, int]:
    best = request.logits.argmax(1)
    passes = (
        _chances(request, request.positions) < request.rates
        if request.method == SYNTHETIC
        else best[:-1] == request.drafts
    )
    accepted = int(passes.cumprod(0).sum())
    return accepted, int(best[accepted])


def _chances(request: Request, positions: torch.Tensor) -> torch.Tensor:
    steps = torch.arange(len(request.drafts), device=request.drafts.device)
    seeds = sampling.step_seeds(request.seed, steps * (request.method == BLOCK))
    return sampling.uniform(seeds, positions[..., steps])


def sample(request: Request, made: tuple[int, int] | None = None) -> tuple[int, int]:
    """t and y. They are those that the kernel `made`, if errors of FP32's size could have led to them."""
    chances = _chances(request, request.positions)

    def accepted_with(thresholds: torch.Tensor) -> torch.Tensor:
        """For each count from 0 on, whether it passes its own test."""
        passes = chances <= thresholds if request.method == BLOCK else (chances < thresholds).cumprod(0).bool()
        return torch.cat([passes.new_ones(1), passes])

    def keys(weights: torch.Tensor, place: int) -> torch.Tensor:
        return weights[place] * sampling.gumbel(request.seed, request.positions[place], weights.shape[1])[0].exp()

    if made:
        (low, least), (high, most) = (_weigh(request, sign * _fp32_error(request)) for sign in (-1, 1))
        count_is_sound = accepted_with(most)[made[0]] and not accepted_with(least)[made[0] + 1 :].any()
        if count_is_sound and keys(high, made[0])[made[1]] >= keys(low, made[0]).max():
            return made
    weights, thresholds = _weigh(request, 0)
    accepted = int(accepted_with(thresholds).nonzero()[-1])
    return accepted, int(keys(weights, accepted).argmax())


def _fp32_error(request: Request) -> float:
    """Of a log p."""
    return 2**-21 * (16 + float(torch.cat([request.logits, request.cache]).abs().max()) / request.temperature)


def _weigh(request: Request, error: float) -> tuple[torch.Tensor, torch.Tensor]:
    """w_0 to w_n, and the drafts' thresholds, if every log p is off by `error`. Both grow with it."""
    log_p, log_q = ((each / request.temperature).log_softmax(1) for each in (request.logits, request.cache))
    log_p, running = log_p + error, [log_p.new_zeros(())]
    ratios = (log_p[:-1] - log_q).gather(1, request.drafts[:, None]).flatten()
    for ratio in ratios * (request.method == BLOCK):
        running.append((running[-1] + ratio).clamp(max=0))
    joint = torch.stack(running).exp()
    weights = torch.cat([(joint[:-1, None] * log_p[:-1].exp() - log_q.exp()).clamp(min=0), log_p[-1:].exp()])
    if request.method != BLOCK:
        return weights, ratios.exp() if request.method == STANDARD else request.rates
    masses = weights[:-1].sum(1)
    return weights, torch.cat([(masses / (masses + (1 - joint[:-1]))).nan_to_num(1), joint[-1:]])[1:]
