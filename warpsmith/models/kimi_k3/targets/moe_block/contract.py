"""All of a Kimi K3 layer that follows its attention, on all the ranks, for a few rows.

It is oproj_allreduce, moe_front, moe_experts and moe_tail as one target, so that no launch boundary need lie between
them. Their contracts give the maths, the layouts and the allowed roundings.

Compile time: cfg.ranks, cfg.rows (1 to 8), cfg.k, cfg.shared_width, cfg.width and cfg.padded, as in those. Run time:
rank, num_blocks (1 to 8), has_prefix (0 or 1) and saves (0, or 1 with under 8 blocks). All buffers are contiguous.

  middle, attended = oproj_allreduce's prefix and out, from x, w_o, prefix, blocks and the three mlp_ weights
  ids, shares, latent, shared = moe_front of attended. Every rank has the whole of w_router, bf16 [896, 7168]
  mixed = this rank's sum of shares routed over a row's 16 routes, bf16 [rows, 3584]; routed is moe_experts of latent
  prefix, out = moe_tail of mixed and shared, from middle, blocks and the three next_ weights
  blocks[:, num_blocks] = prefix, if saves

Each of those results is judged on the ones that the kernel wrote before it. They need not be written before their use.

  counters  i32 [128], scratch, as in moe_tail
  mailboxes as in oproj_allreduce, to lay out as you like, all bf16: mailbox [ranks, rows, 7168], gathered [rows, 3584],
            latents [ranks + 1, rows, 3584], sums [2, rows, 7168] and handoffs [4, rows, 7168]

Every rank must end with the same bits in all but shared and mixed. Any row may be padding and hold anything, NaN too.
It must not spoil the others, and its ids must be 16 distinct experts. The blocks from num_blocks on may hold anything,
and so may prefix unless has_prefix.
"""

import functools
import random
from collections.abc import Mapping
from dataclasses import replace

import torch

from warpsmith.contracts import Buffer, Case, Domain, Range, Write
from warpsmith.contracts.spec import Tensors, Values
from warpsmith.models.kimi_k3 import inputs, residual
from warpsmith.models.kimi_k3.shapes import EXPERTS, HIDDEN, LATENT, SAVED_BLOCKS, TOP
from warpsmith.models.kimi_k3.targets.moe_experts import contract as experts
from warpsmith.models.kimi_k3.targets.moe_front import contract as front
from warpsmith.models.kimi_k3.targets.moe_tail import contract as tail
from warpsmith.models.kimi_k3.targets.oproj_allreduce import contract as oproj

FEW_EXPERTS = 20  # that the router may choose from, in every family but `normal`
_MIX_WEIGHTS = ("norm_weight", "qk_weight", "output_weight")
_SURE_LOGIT = 10  # beside others of size 1


def make_case(
    ranks: int, rows: int, family: str = "normal", place: tuple[int, int, int] = (4, 1, 0), **options: int
) -> Case:
    """Two ranks have the shapes of TP16, and are quick to check. `place` is num_blocks, has_prefix and saves."""
    parts = oproj.make_case(ranks, rows), front.make_case(ranks, rows), experts.make_case(8 if ranks == 8 else 16, rows)
    known = {name: value for part in parts for name, value in part.dims.items()}
    dims = {name: known[name] for name in ("ranks", "rows", "k", "shared_width", "width", "padded")}
    scalars = dict(zip(("num_blocks", "has_prefix", "saves"), place, strict=True))
    return Case(f"tp{ranks}-{rows}" + f"-{family}" * (family != "normal"), dims, scalars, family, **options)  # type: ignore[arg-type]


def cases() -> list[Case]:
    return [
        make_case(2, 1, timed=True, quick=True),
        make_case(2, 6, "mixed", (2, 0, 1), epochs=3, quick=True),
        make_case(2, 8, timed=True, quick=True),
        make_case(2, 8, "ties"),
        make_case(2, 2, "cancelling", (2, 1, 1)),
        make_case(8, 1, timed=True),
        make_case(16, 8, timed=True),
        make_case(8, 8, "mixed", (8, 1, 0), epochs=3),
    ]


def hidden_case(rng: random.Random, rows: range) -> Case:
    return make_case(rng.choice((2, 2, 8, 16)), rng.choice(rows), "mixed")


def cases_for(dims: Mapping[str, int], rng: random.Random) -> list[Case]:
    shape = dims["ranks"], dims["rows"]
    return [make_case(*shape, timed=True), make_case(*shape, "mixed", (7, 0, 1), epochs=2)]


def _dims(case: Case, **place: int) -> Case:
    """For the contracts of its parts."""
    return replace(case, dims={**case.dims, **case.scalars, "experts": EXPERTS, "write_index": -1, **place})


def buffers(case: Case) -> list[Buffer]:
    rows, ranks, bf16 = case.dims["rows"], case.ranks, torch.bfloat16
    known = {each.name: each for part in (oproj, front, experts, tail) for each in reversed(part.buffers(_dims(case)))}
    weights = "bias", "w_down", "w_gate_up", "w_shared", "w13", "w13_scales", "w2", "latent_norm", "w_up"
    mailboxes = {
        "mailbox": (ranks, rows, HIDDEN),
        "gathered": (rows, LATENT),
        "latents": (ranks + 1, rows, LATENT),
        "sums": (2, rows, HIDDEN),
        "handoffs": (4, rows, HIDDEN),
    }
    return [
        Buffer("x", "input", bf16, (rows, case.dims["k"]), sharded=True),
        replace(known["weight"], name="w_o"),
        Buffer("w_router", "constant", bf16, (EXPERTS, HIDDEN)),
        replace(known["w2_scales"], sharded=True),
        *(known[name] for name in (*weights, "prefix", "blocks", "out", "counters")),
        *(replace(known[name], name=f"{which}_{name}") for which in ("mlp", "next") for name in _MIX_WEIGHTS),
        *(replace(known["out"], name=name) for name in ("middle", "attended")),
        *(replace(known[name], role="output") for name in ("ids", "shares", "latent", "shared")),
        Buffer("mixed", "output", bf16, (rows, LATENT), sharded=True),
        *(Buffer(name, "mailbox", bf16, shape) for name, shape in mailboxes.items()),
    ]


def domain(case: Case) -> Domain:
    ranges = {
        "num_blocks": Range(1, SAVED_BLOCKS),
        "has_prefix": Range(0, 1),
        "saves": Range(0, int(case.scalars["num_blocks"] < SAVED_BLOCKS)),
        "allowed": Range(TOP, 3 * TOP, shape=()),  # the experts that the router may choose from
        "exponent": experts.domain(_dims(case)).ranges["exponent"],
        "ids": Range(0, EXPERTS - 1, distinct=True),
    }
    padded = [each.name for each in buffers(case) if each.is_judged and each.role != "constant"]
    return Domain(ranges, undefined=lambda _: residual.undefined(_dims(case).dims), padded=padded)


def _moved_bytes(case: Case, distinct: int) -> int:
    dense = (b for b in buffers(case) if b.role == "constant" and not b.name.startswith(("w13", "w2")))
    rows = 2 * case.dims["rows"] * (case.dims["k"] + HIDDEN * (case.scalars["num_blocks"] + 2))
    return sum(each.size_bytes for each in dense) + rows + distinct * 3 * case.dims["width"] * LATENT * 17 // 32


def moved_bytes(case: Case) -> int:
    return _moved_bytes(case, _allowed(case) if case.family == "normal" and not case.moves else TOP)


def moved_bytes_after(case: Case, tensors: Tensors) -> int:
    return _moved_bytes(case, len(tensors["ids"].unique()))


def _allowed(case: Case) -> int:
    return int(case.drawn.get("allowed", inputs.touched(case.dims["rows"]) if case.family == "normal" else FEW_EXPERTS))


def generate(case: Case, rng: torch.Generator) -> Values:
    """Only a few experts can be chosen, since only they have weights. In the family `normal`, all of those are."""
    steady = torch.Generator().manual_seed(rng.initial_seed())
    used = torch.randperm(EXPERTS, generator=steady)[: _allowed(case)]
    if case.family == "ties":
        used = (used[0] % (EXPERTS // 7 - 2) * 7 + torch.arange(3 * 7)).long()
    first, second, last = (part.generate(_dims(case), rng) for part in (oproj, front, tail))
    weights = experts.expert_weights(_dims(case), used, rng)
    values = {**last, **second, **weights, **first, "w_o": functools.cache(first["weight"])}
    values |= {f"mlp_{name}": first[name] for name in _MIX_WEIGHTS} | {
        f"next_{name}": last[name] for name in _MIX_WEIGHTS
    }

    def router() -> torch.Tensor:
        matrix = second["w_router"]().flatten(0, 1)
        if case.family == "normal":
            given = {name: values[name].bfloat16() for name in ("x", "prefix", "blocks", *_MIX_WEIGHTS)}
            [_, out] = oproj.reference(_dims(case), {**given, "weight": values["w_o"]()}, torch.float32)
            for row, x in enumerate(out.value):
                matrix[used[(row * TOP + torch.arange(TOP)) % len(used)]] += (_SURE_LOGIT / HIDDEN * x).bfloat16()
        return matrix

    def scales() -> torch.Tensor:
        """They differ between the ranks, and so does `mixed`."""
        own = weights["w2_scales"]()[used]
        stored = own.new_empty(case.ranks, EXPERTS, *own.shape[1:])
        for rank in range(case.ranks):
            stored[rank, used] = own.roll(rank, 1)
        return stored

    bias = (second["bias"] * (case.family != "normal") - 2).index_add_(0, used, torch.full((len(used),), 2.0))
    values |= {"w_router": router, "w2_scales": scales, "bias": bias}
    return {each.name: values[each.name] for each in buffers(case) if each.is_given}


def reference(case: Case, tensors: Tensors, dtype: torch.dtype) -> list[Write]:
    writes, made = list[Write](), dict[str, torch.Tensor]()

    def add(found: list[Write], **names: str) -> None:
        for write in found:
            writes.append(write := replace(write, buffer=names.get(write.buffer, write.buffer)))
            kind = tensors["x"].dtype if write.buffer not in ("ids", "shares") else write.value.dtype
            made[write.buffer] = tensors.get(f"{write.buffer} after", write.value.to(kind))

    def given(which: str, prefix: str, **others: torch.Tensor) -> Tensors:
        own = {name: each for name, each in tensors.items() if name != "prefix after"}
        own |= {"prefix after": tensors[f"{prefix} after"]} if f"{prefix} after" in tensors else {}
        return own | {name: tensors[f"{which}_{name}"] for name in _MIX_WEIGHTS} | others

    attention = given("mlp", "middle", weight=tensors["w_o"])
    add(oproj.reference(_dims(case), attention, dtype), prefix="middle", out="attended")
    add(front.reference(case, {**tensors, "x": made["attended"], "w_router": tensors["w_router"][None]}, dtype))
    chosen = {**tensors, "latent": made["latent"], "ids": made["ids"].clamp(0, EXPERTS - 1)}
    mixed = made["latent"].new_zeros(case.ranks, case.dims["rows"], LATENT, dtype=dtype)
    for rows, places, results in experts.outputs(case.dims["width"], chosen, dtype):
        mixed.index_add_(1, rows, made["shares"][rows, places, None].to(dtype) * results)
    add([Write("mixed", mixed)])
    parts = {"routed": made["mixed"][:, :, None], "shares": torch.ones_like(made["shares"][:, :1])}
    place = _dims(case, has_prefix=1, write_index=case.scalars["num_blocks"] if case.scalars["saves"] else -1)
    after = given("next", "prefix", shared=made["shared"], **parts)
    return writes + tail.reference(place, {**after, "prefix": made["middle"]}, dtype)
