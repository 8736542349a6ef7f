"""The Markov steps of Kimi K3's DSpark drafter on all the ranks: each adds a bias to its logits, and draws a token.

Compile time: cfg.ranks, cfg.requests (1 to 8), cfg.drafts (1 to 7), cfg.rows (their product) and cfg.shard (the tokens
of the vocabulary that a rank has: a multiple of 256, 20480 at TP8 and 10240 at TP16). Run time: rank.
V is ranks * shard. Row r * drafts + s is step s of request r. All buffers are contiguous.

  logits        bf16 [rows, shard], of this rank: the head's, for the tokens from rank * shard on
  embeddings    bf16 [V, 256];  weight bf16 [shard, 256], of this rank
  inputs        i32  [rows]: a request's first row has the token before its drafts
  slots         i64  [rows]: the same in all the rows of a request, or -1 if it is padding
  positions     i64  [rows]
  temperatures  f32  [slots], 0 or from 0.01 to 2;  seeds i64 [slots]
  cache         bf16 [slots, drafts, V], of up to 4.7 billion values;  tokens i64 [requests, drafts]
  bids, gathered  mailboxes as in oproj_allreduce: i64 [rows, V / 128] and bf16 [rows, V]

  cache[slot, s] = logits of all ranks + weight embeddings[the token before]; the product may be rounded to bf16
  tokens[r, s] = the first argmax of cache[slot, s] / temperature + noise, or of cache[slot, s] at temperature 0
  noise = kernels.draws.gumbel(noise_stream(step_seed(seed, s), position - 1 + 2^30), token)

A token must be drawn from the very bits that the cache gets, since its verification divides by their softmax. Where
two tokens tie within FP32's rounding at a temperature above 0, either is right. Every rank must end with the same bits.
The cache may hold anything at first. So may the logits of a padding request, and the state of an unused slot. A padding
request writes nothing to the cache, and its tokens may be any of the vocabulary.
"""

import random
from collections.abc import Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Range, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths, sampling
from warpsmith.models.kimi_k3.shapes import MARKOV_RANK, MOST_DRAFTING, MOST_DRAFTS, VOCABULARY

_SPARE_SLOTS = 1


def make_case(
    ranks: int, requests: int, family: str = "normal", drafts: int = 7, shard: int = 0, **options: int
) -> Case:
    """Two ranks have the shapes of TP16, and are quick to check."""
    dims = {"ranks": ranks, "requests": requests, "drafts": drafts, "rows": requests * drafts}
    dims["shard"] = shard or VOCABULARY // (8 if ranks == 8 else 16)
    return Case(_name(dims) + f"-{family}" * (family != "normal"), dims, {}, family, **options)  # type: ignore[arg-type]


def _name(dims: Mapping[str, int]) -> str:
    return "tp{ranks}-{requests}x{drafts}-{shard}".format(**dims)


def cases() -> list[Case]:
    return [
        make_case(2, 1, timed=True, quick=True),
        make_case(2, 3, "mixed", drafts=2, shard=512, epochs=3, quick=True),
        make_case(2, 2, "ties", drafts=3, shard=512, quick=True),
        make_case(2, 1, "mixed", drafts=1, shard=256, epochs=3),
        make_case(2, 4, "mixed", drafts=5, shard=1024),
        *(make_case(*shape, timed=True) for shape in ((16, 1), (8, 1), (16, 8))),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    shapes = [(r, d) for r in range(1, MOST_DRAFTING + 1) for d in range(1, MOST_DRAFTS + 1) if r * d in rows]
    (requests, drafts), family = rng.choice(shapes), rng.choice(("mixed", "ties"))
    return make_case(rng.choice((8, 16)), requests, family, drafts, 256 * rng.randint(1, 5))


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    return [*inputs.variant_cases(_name(dims), dims), Case(f"{_name(dims)}-ties", dims, family="ties")]


def buffers(case: Case) -> list[Buffer]:
    requests, drafts, rows, shard = (case.dims[name] for name in ("requests", "drafts", "rows", "shard"))
    vocabulary, slots, bf16, i64 = case.ranks * shard, requests + _SPARE_SLOTS, torch.bfloat16, torch.int64
    return [
        Buffer("logits", "input", bf16, (rows, shard), sharded=True),
        Buffer("embeddings", "constant", bf16, (vocabulary, MARKOV_RANK)),
        Buffer("weight", "constant", bf16, (shard, MARKOV_RANK), sharded=True),
        Buffer("inputs", "settled_input", torch.int32, (rows,)),
        Buffer("slots", "settled_input", i64, (rows,)),
        Buffer("positions", "settled_input", i64, (rows,)),
        *sampling.state_buffers(slots),
        Buffer("cache", "state", bf16, (slots, drafts, vocabulary)),
        Buffer("tokens", "output", i64, (requests, drafts)),
        Buffer("bids", "mailbox", i64, (rows, vocabulary // 128)),
        Buffer("gathered", "mailbox", bf16, (rows, vocabulary)),
    ]


def domain(case: Case) -> Domain:
    def undefined(tensors: Tensors) -> Tensors:
        slots = tensors["slots"]
        unused = ~torch.isin(torch.arange(len(tensors["seeds"])), slots)
        return {"logits": slots < 0, "temperatures": unused, "seeds": unused, "cache": torch.ones_like(unused)}

    tokens = Range(0, case.ranks * case.dims["shard"] - 1)
    ranges = {
        "inputs": tokens,
        "tokens": tokens,
        "positions": Range(0, sampling.LAST_POSITION),
        **sampling.STATE_RANGES,
    }
    ranges["live"] = Range(1, 1, empty=[0], shape=(case.dims["requests"],))
    return Domain(ranges, [sampling.state_pool(case.dims["drafts"], case.ranks * case.dims["shard"])], undefined)


def moved_bytes(case: Case) -> int:
    rows, shard = case.dims["rows"], case.dims["shard"]
    return 2 * (shard * MARKOV_RANK + rows * (MARKOV_RANK + shard + case.ranks * shard))


def generate(case: Case, rng: torch.Generator) -> Values:
    requests, drafts, rows, shard = (case.dims[name] for name in ("requests", "drafts", "rows", "shard"))
    vocabulary, slots = case.ranks * shard, torch.randperm(requests + _SPARE_SLOTS, generator=rng)[:requests]
    family = "normal" if case.family == "ties" else case.family
    logits = 3 * inputs.activations((case.ranks, rows, shard), family, rng)
    weight = inputs.weights((case.ranks, shard, MARKOV_RANK), rng)
    if case.family == "ties":  # 23 kinds of token that lie all over the ranks
        kinds = torch.randint(23, (case.ranks, shard), generator=rng)
        logits, weight = logits[0].T[kinds].mT, weight[0][kinds]
    return {
        "logits": logits,
        "embeddings": lambda: inputs.weights((vocabulary, MARKOV_RANK), rng, 1),
        "weight": weight,
        "inputs": torch.randint(vocabulary, (rows,), generator=rng),
        "slots": slots.where(case.drawn.get("live", torch.tensor(1)) > 0, -1).repeat_interleave(drafts),
        "positions": torch.randint(sampling.LAST_POSITION, (rows,), generator=rng),
        "cache": torch.zeros(requests + _SPARE_SLOTS, drafts, vocabulary),
        **sampling.state_values(case, requests + _SPARE_SLOTS, rng),
    }


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    drafts, vocabulary, device = case.dims["drafts"], len(tensors["embeddings"]), tensors["slots"].device
    slots, before = tensors["slots"][::drafts], tensors["inputs"][::drafts].long()
    live, places = slots >= 0, slots.clamp(min=0)
    heads = tensors["logits"].transpose(0, 1).reshape(len(slots), drafts, vocabulary).to(dtype)
    positions = tensors["positions"].view(-1, drafts) - 1 + sampling.DRAFT_SALT
    seeds = sampling.step_seeds(tensors["seeds"][places, None], torch.arange(drafts, device=device))
    temperatures, logits, tokens = tensors["temperatures"][places, None].double(), [], []
    for step in range(drafts):
        bias = maths.linear(tensors["embeddings"][before].to(dtype), tensors["weight"].flatten(0, 1))
        logits.append(heads[:, step] + maths.rounded(bias))
        cached = tensors["cache after"][places, step] if "cache after" in tensors else logits[-1].bfloat16()
        noise = sampling.gumbel(seeds[:, step], positions[:, step], vocabulary)
        made = tensors["tokens after"][:, step] if "tokens after" in tensors else None
        tokens.append(before := _draw(cached.double(), temperatures, noise, made))
    return [
        Write("cache", torch.stack(logits, 1), places, mask=live),
        Write("tokens", torch.stack(tokens, 1), unspecified=~live[:, None].expand(-1, drafts)),
    ]


def _draw(
    logits: torch.Tensor, temperatures: torch.Tensor, noise: torch.Tensor, made: torch.Tensor | None
) -> torch.Tensor:
    """The kernel's own token, where FP32 cannot tell its key from the best."""
    keys = torch.where(temperatures > 0, logits / temperatures + noise, logits).nan_to_num(-torch.inf)
    top, best = keys.max(1)
    if made is None:
        return best
    made = made.clamp(0, keys.shape[1] - 1)
    close = top - keys.gather(1, made[:, None])[:, 0] <= 2**-21 * (top.abs() + 16)
    return torch.where(close & (temperatures[:, 0] > 0), made, best)
