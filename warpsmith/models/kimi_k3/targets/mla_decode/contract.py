"""Kimi K3's MLA decode on one rank: norms, query projection, cache insert, attention, value projection and gate.

Compile time: cfg.heads (12 at TP8, 6 at TP16), cfg.requests, cfg.tokens (1, or up to 8 in a speculative verify),
cfg.rows = requests * tokens, and cfg.fp8. Run time: pages, the length of the table's rows. All buffers are contiguous.
A request has up to 2^20 tokens, and the cache up to 2^18 pages, so offsets pass 2^32. cache_scale is from 0.02 to 8.

  projected  bf16 [rows, 2112 + 128 heads]: q_a 1536 | c 512 | k_pe 64 | z
  slots      i64 [rows]: where the row's entry goes in the cache; -1 for padding
  table      i32 [requests, pages];  lengths i32 [requests], with the new tokens; 0 for padding, whose out is zero
  q_norm bf16 [1536];  kv_norm bf16 [512];  w_qb bf16 [192 heads, 1536]
  w_uk       bf16 [heads, 512, 128];  w_uv bf16 [heads, 128, 512]
  cache      e4m3 or bf16 [page, 64, 576], holding entries / cache_scale (f32 [1]); e4m3 saturates
  out        bf16 [rows, heads, 128]
  scratch    q_a, q, absorbed and merged in bf16, and partial in f32

  cache[slot] = [rms(c; kv_norm) | k_pe];  q = w_qb rms(q_a; q_norm), as [heads, 128 + 64]. Nothing is rotated.
  p = softmax([w_uk q[:128] | q[128:]] . entry / sqrt(192)) over the request's entries up to the row's own
  out = w_uv (sum of p entry[:512]) sigmoid(z)

Accumulate in FP32. Each product's input may be rounded to bf16.

The cache beyond a length may hold anything, NaN too, and so may a padding row of projected. The table beyond a length
names any page. Scratch holds what an earlier call of any layer left. slots, table, lengths and cache are settled:
they may be read before the PDL wait.
"""

import random
from collections.abc import Callable, Mapping

import torch

from warpsmith.contracts import Buffer, Case, Domain, Pool, Range, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, maths
from warpsmith.models.kimi_k3.shapes import ENTRY, HEADS, KV_RANK, NOPE, PAGE, Q_RANK, QUERY, ROPE, VALUE

MOST_SPLITS, MOST_TOKENS, CACHE_PAGES, E4M3_MAX = 160, 1 << 20, 1 << 18, 448
SPARE_PAGES = 2  # that no request owns
SCORE_ERROR = (
    maths.ROUNDING_RMS * (3 / ENTRY) ** 0.5
)  # of the query's norm times the key's: the query is rounded thrice


def make_case(
    tp: int, requests: int, tokens: int, context: int, family: str = "normal", fp8: int = 1, **options: int
) -> Case:
    """In the family `normal` every request has `context` tokens. In the others they are ragged, and one is padding."""
    dims = {"heads": HEADS // tp, "requests": requests, "tokens": tokens, "rows": requests * tokens, "fp8": fp8}
    name = f"tp{tp}-{requests}x{tokens}-{context}" + "-bf16" * (not fp8) + f"-{family}" * (family != "normal")
    return Case(name, dims, {"pages": -(-context // PAGE)}, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    larger = [(16, 1, 1, 32768), (16, 1, 8, 32768), (8, 8, 1, 8192), (8, 4, 8, 8192), (8, 64, 1, 2048)]
    return [
        make_case(8, 1, 1, 8192, timed=True, quick=True),
        make_case(8, 3, 5, 700, "mixed", epochs=2, quick=True),
        make_case(16, 4, 1, 300, "outliers", fp8=0, quick=True),
        *(make_case(*shape, timed=True) for shape in larger),
        make_case(16, 32, 2, 1200, "flat", fp8=0),
        make_case(8, 1, 1, 1 << 20, "long"),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    tokens = rng.choice([n for n in (1, 1, 1, 2, 3, 4, 5, 6, 7, 8) if any(count % n == 0 for count in rows)])
    requests = rng.choice([count // tokens for count in rows if count % tokens == 0])
    return make_case(
        rng.choice((8, 16)), requests, tokens, rng.randint(64, 40_000 // requests), "mixed", rng.randint(0, 1)
    )


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    shape = HEADS // dims["heads"], dims["requests"], dims["tokens"]
    ragged = [make_case(*shape, rng.randint(65, 2048), family, dims["fp8"]) for family in ("mixed", "outliers")]
    return [make_case(*shape, max(2048, 32768 // dims["requests"]), fp8=dims["fp8"], timed=True), *ragged]


def buffers(case: Case) -> list[Buffer]:
    heads, requests, tokens, rows = (case.dims[name] for name in ("heads", "requests", "tokens", "rows"))
    pages, bf16, i32 = case.scalars["pages"], torch.bfloat16, torch.int32
    entry = torch.float8_e4m3fn if case.dims["fp8"] else bf16
    scratch = {"q_a": Q_RANK, "q": heads * QUERY, "absorbed": heads * KV_RANK, "merged": heads * KV_RANK}
    return [
        Buffer("w_qb", "constant", bf16, (heads * QUERY, Q_RANK)),
        Buffer("w_uk", "constant", bf16, (heads, KV_RANK, NOPE)),
        Buffer("w_uv", "constant", bf16, (heads, VALUE, KV_RANK)),
        Buffer("projected", "input", bf16, (rows, Q_RANK + ENTRY + heads * VALUE)),
        Buffer("out", "output", bf16, (rows, heads, VALUE)),
        Buffer("slots", "settled_input", torch.int64, (rows,)),
        Buffer("table", "settled_input", i32, (requests, pages)),
        Buffer("lengths", "settled_input", i32, (requests,)),
        Buffer("q_norm", "constant", bf16, (Q_RANK,)),
        Buffer("kv_norm", "constant", bf16, (KV_RANK,)),
        Buffer("cache_scale", "constant", torch.float32, (1,)),
        Buffer("cache", "settled_state", entry, (_pages_in_use(case) + SPARE_PAGES, PAGE, ENTRY)),
        *(Buffer(name, "scratch", bf16, (rows, width)) for name, width in scratch.items()),
        Buffer("partial", "scratch", torch.float32, (max(requests, MOST_SPLITS), tokens * heads, KV_RANK + 4)),
    ]


def _pages_in_use(case: Case) -> int:
    """At most."""
    if "lengths" in case.drawn:
        return int(_pages_of(case.drawn["lengths"]).sum())
    return case.dims["requests"] * case.scalars["pages"]


def _pages_of(lengths: torch.Tensor) -> torch.Tensor:
    return (lengths + PAGE - 1) // PAGE


def domain(case: Case) -> Domain:
    tokens = case.dims["tokens"]

    def undefined(tensors: Tensors) -> Tensors:
        unused = torch.ones(tensors["cache"].shape[:2], dtype=torch.bool)
        for pages, length in zip(tensors["table"].long(), tensors["lengths"].tolist(), strict=True):
            whole, rest = divmod(max(0, length - 1), PAGE)
            unused[pages[:whole]] = unused[pages[whole], : rest + bool(length)] = False
        unused.view(-1)[tensors["slots"][tensors["slots"] >= 0]] = True
        return {"cache": unused}

    return Domain(
        ranges={
            "pages": Range(1, MOST_TOKENS // PAGE),
            "lengths": Range(tokens, case.scalars["pages"] * PAGE, empty=(0,), budget=20_000),
            "cache_scale": Range(0.02, 8.0),
        },
        pools=[Pool(["cache"], CACHE_PAGES, {"table": 1, "slots": PAGE})],
        undefined=undefined,
        padded=["projected"],
        padding=lambda tensors: tensors["slots"] < 0,
    )


def moved_bytes(case: Case) -> int:
    entries = _pages_in_use(case) * PAGE
    return sum(buffer.size_bytes for buffer in buffers(case)[:5]) + entries * ENTRY * (2 - case.dims["fp8"])


def generate(case: Case, rng: torch.Generator) -> Values:
    requests, tokens, pages = case.dims["requests"], case.dims["tokens"], case.scalars["pages"]
    named, lengths = {buffer.name: buffer for buffer in buffers(case)}, torch.full((requests,), pages * PAGE)
    if case.family not in ("normal", "long"):
        lengths = torch.randint(tokens, pages * PAGE + 1, (requests,), generator=rng)
        lengths[1:2], lengths[2:3] = 0, min(PAGE + 1, pages * PAGE)  # a verify's tokens then lie on two pages
    lengths = case.drawn.get("lengths", lengths).long()
    scale = case.drawn.get("cache_scale", 0.35 + 0.6 * torch.rand(1, generator=rng))
    # Beyond a request's pages the table names a spare page, or another's. Page 0 is in use, so that slot 0 occurs.
    count, used = named["cache"].shape[0], torch.arange(pages) < _pages_of(lengths)[:, None]
    table = torch.randint(2 * count, (requests, pages), generator=rng).clamp(max=count - 1)
    table[used] = torch.randperm(int(used.sum()), generator=rng)
    positions = (lengths[:, None] - tokens + torch.arange(tokens)).clamp(min=0)
    slots = torch.where(lengths[:, None] > 0, table.gather(1, positions // PAGE) * PAGE + positions % PAGE, -1)
    # With no query every score is exactly 0, so no error in the scores hides one in the sums.
    query_size = 0 if case.family == "flat" else 2

    def cache() -> torch.Tensor:
        kind = named["cache"].dtype
        pool = (torch.randn(1 << 20, generator=rng) / scale).clamp(-E4M3_MAX, E4M3_MAX).to(kind)
        return inputs.windows(pool.view(torch.uint8 if case.dims["fp8"] else kind), named["cache"].shape, rng).view(
            kind
        )

    return {
        **{name: lambda name=name: inputs.weights(named[name].shape, rng) for name in ("w_qb", "w_uk", "w_uv")},
        "projected": inputs.activations(named["projected"].shape, case.family, rng).clamp(-150, 150),
        "slots": slots.flatten(),
        "table": table,
        "lengths": lengths,
        "cache": cache,
        "q_norm": query_size * inputs.norm_weight(Q_RANK, rng),
        "kv_norm": inputs.norm_weight(KV_RANK, rng),
        "cache_scale": scale,
    }


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    projected, z = tensors["projected"].to(dtype).tensor_split([Q_RANK + ENTRY], 1)
    gates = z.masked_fill(tensors["slots"][:, None] < 0, 0).unflatten(1, (-1, VALUE)).sigmoid()
    return attention(projected, tensors, gates)


def attention(
    projected: torch.Tensor,
    tensors: Tensors,
    gates: torch.Tensor | float = 1,
    rotate: Callable[[torch.Tensor], torch.Tensor] = lambda x: x,
    causal: bool = True,
) -> list[Write]:
    """It is judged on the entries that the kernel stored, so that a flipped rounding to FP8 is not magnified."""
    dtype, slots, cache = projected.dtype, tensors["slots"], tensors.get("cache after", tensors["cache"])
    (q_a, c, k_pe), scale = projected.split([Q_RANK, KV_RANK, ROPE], 1), tensors["cache_scale"].to(dtype)
    entries, where = torch.cat([maths.rms_norm(c, tensors["kv_norm"]), rotate(k_pe)], 1) / scale, slots.clamp(min=0)
    entries = entries.clamp(-E4M3_MAX, E4M3_MAX) if cache.dtype == torch.float8_e4m3fn else entries
    stored = Write("cache", entries, (where // PAGE, where % PAGE), mask=slots >= 0)

    q = maths.linear(maths.rounded(maths.rms_norm(q_a, tensors["q_norm"])), tensors["w_qb"]).unflatten(1, (-1, QUERY))
    absorbed = torch.einsum("rhn,hln->rhl", maths.rounded(q[..., :NOPE]), tensors["w_uk"].to(dtype))
    queries = maths.rounded(torch.cat([absorbed, rotate(q[..., NOPE:])], 2)) * scale * QUERY**-0.5
    lengths = tensors["lengths"].tolist()
    requests = zip(queries.unflatten(0, (len(lengths), -1)), tensors["table"], lengths, strict=True)
    out, *shifts = (
        torch.einsum("rhl,hvl->rhv", maths.rounded(torch.cat(latents) * scale), tensors["w_uv"].to(dtype)) * gates
        for latents in zip(*(_attend(*each, cache, causal) for each in requests), strict=True)
    )
    # One FP8 key alone has only eight mantissas, so its rounding may be lucky too.
    sensitivity = torch.stack([*shifts, maths.ROUNDING_RMS * out]).norm(dim=0) if shifts else None
    return [stored, Write("out", out, sensitivity=sensitivity)]


def _attend(
    queries: torch.Tensor, pages: torch.Tensor, length: int, cache: torch.Tensor, causal: bool
) -> list[torch.Tensor]:
    """Of one request, a few pages at a time.

    Where a few keys have most of the weight, an error in one score moves the whole head. So the truth also gives the
    shift from a usual error in each of the two scores that matter most: by weight, times the key's size.
    """
    sums, weight = queries.new_zeros(*queries.shape[:2], KV_RANK), queries.new_zeros(*queries.shape[:2], 1)
    highest = torch.full_like(weight, -1e30)
    last = torch.arange(length - len(queries), length)[:, None, None] if causal else length - 1
    truth = queries.dtype == torch.float64
    merits, leaders = highest.repeat(1, 1, 2), queries.new_zeros(*queries.shape[:2], 2, KV_RANK)
    for first in range(0, length, 64 * PAGE):
        raw = cache.view(torch.uint8)[pages[first // PAGE :][:64]].view(cache.dtype)
        keys = raw.flatten(0, 1)[: length - first].float().to(queries.dtype)
        scores = (queries @ keys.T).masked_fill_(torch.arange(first, first + len(keys)) > last, -torch.inf)
        previous, highest = highest, torch.maximum(highest, scores.amax(2, keepdim=True))
        weights, factor = maths.rounded((scores - highest).exp()), (previous - highest).exp()
        sums, weight = sums * factor + weights @ keys[:, :KV_RANK], weight * factor + weights.sum(2, keepdim=True)
        if truth:
            merits, at = torch.cat([merits, scores + keys.norm(dim=1).log()], 2).topk(2)
            earlier = leaders.take_along_dim(at.clamp(max=1)[..., None], 2)
            leaders = torch.where(at[..., None] < 2, earlier, keys[(at - 2).clamp(min=0), :KV_RANK])
    latents = sums / weight if length else sums
    if not truth or not length:
        return [latents] * (3 if truth else 1)
    errors = SCORE_ERROR * queries.norm(dim=2, keepdim=True) * (merits - highest).exp() / weight
    return [latents, *(errors[..., None] * (leaders - latents[:, :, None])).unbind(2)]
