"""The KV-balanced MLA core: its planner, its split-KV attention on pairs of blocks, and its reduction."""

import contextlib
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import cutlass.cute
import torch
from support import (
    BF16,
    DEVICE,
    F32,
    FP8,
    I64,
    Ranks,
    case,
    close,
    empty,
    ints,
    layer,
    linear,
    main,
    near,
    normal,
    rms_norm,
    upstream,
    weight,
)

PAGE, SCALE, OUTPUT_SCALE = 64, 0.06, 0.5


@contextlib.contextmanager
def with_second_barrier() -> Iterator[None]:
    """Pairs of softmax warps swap their row maxima through one slot each, with one barrier for each tile.

    So a warp that runs a tile ahead overwrites a maximum that its partner has yet to read, and in the emulator that
    happens. This adds a barrier to a method that each warp calls once for each tile, after its read.
    """
    kernel = upstream(".kv_balanced_mla.kernel").BlackwellMultiHeadLatentAttentionForwardFP8
    original = kernel.exchange_p_cor_metadata

    def after_barrier(*arguments: Any) -> Any:
        cutlass.cute.arch.barrier(barrier_id=6, number_of_threads=128)
        return original(*arguments)

    with mock.patch.object(kernel, "exchange_p_cor_metadata", after_barrier):
        yield


@case("mla_core_context_parallel", 96, 2, [5000, 3], world=8, rank=5, repaired=True)
@case("mla_core_verify", 12, 5, [900, 70, 0], repaired=True)
@case("mla_core_racing", 12, 2, [600, 130], racing=True, reference=False)
@case("mla_core", 12, 1, [600, 130])
def decode(
    heads: int,
    tokens: int,
    totals: list[int],
    world: int = 1,
    rank: int = 0,
    repaired: bool = False,
    racing: bool = False,
) -> None:
    """Under context parallelism a rank holds every `world`th position, and gives its logarithm of the sum too.

    Unless the kernel is `repaired` or `racing`, each split is a single tile, so that no warp can run a tile ahead.
    """
    positions = [torch.arange(total)[rank::world] for total in totals]
    requests, pages = len(totals), -(-max(map(len, positions)) // 128) * 128 // PAGE
    query, cache = normal(requests, tokens, heads, 576, dtype=FP8), normal(requests * pages, PAGE, 576, dtype=FP8)
    table = torch.randperm(requests * pages).int().view(requests, pages)
    lengths, out = ints([len(each) for each in positions]), empty(requests, tokens, heads, 512)
    sums = empty(requests, tokens, heads, dtype=F32) if world > 1 else None
    sharding = {"cp": (world, rank, 1), "totals": ints(totals)} if world > 1 else {}

    module = upstream("cutedsl.mla.balanced")
    core = module.BalancedMla(heads, DEVICE, world > 1)
    with mock.patch.object(module, "MIN_SPLIT_TOKENS", 256 if repaired or racing else 0):
        core.require(tokens, requests)
    core.plan(tokens, lengths)
    operands = query.cuda(), cache.cuda(), table.cuda()  # after the plan, where the query's kernel would be
    with with_second_barrier() if repaired else contextlib.nullcontext():
        for _ in range(2):  # two layers share the plan and the workspace
            core.decode(*operands, lengths, (SCALE, OUTPUT_SCALE), out, sums, **sharding)

    assert core.plans[core.key(tokens, requests)][0].max() > 1, "no request was split"
    assert out.isfinite().all(), "the output is not finite"
    if racing:
        return
    for request, (total, held) in enumerate(zip(totals, positions, strict=True)):
        keys = cache.float()[table[request].long()].flatten(0, 1)[: len(held)]
        hidden = held > total - tokens + torch.arange(tokens)[:, None, None]
        scores = (SCALE * query[request].float() @ keys.T).masked_fill(hidden, -math.inf)
        expected = OUTPUT_SCALE * scores.softmax(-1).nan_to_num() @ keys[:, :512]
        near(f"request {request}", out[request], expected, 0.04)
        if sums is not None:
            close("the logarithms", sums[request], scores.logsumexp(-1) / math.log(2), 1e-3)


@case("mla_layer_context_parallel", 2, 4)
@case("mla_layer", 1, 2)
def whole_layer(size: int, tokens: int, heads: int = 12, total: int = 100) -> None:
    """One request through the planner, the query, the core and the value, after upstream's own warm-up."""
    ranks, projected, context = Ranks(size), normal(tokens, 2112 + 128 * heads), normal(128 * size, 576, dtype=FP8)
    gains, w_q = (normal(1536), normal(512)), weight(size * heads * 192, 1536)
    w_uk, w_uv = normal(2, size * heads, 128, 512, scale=512**-0.5)
    layers, steps, fresh = [], [], range(total - tokens, total)
    for rank in ranks:
        attention = SimpleNamespace(q_a_layernorm=layer(gains[0]), kv_a_layernorm=layer(gains[1]), rms_norm_eps=1e-6)
        attention.q_b_proj, attention.scale = layer(w_q.chunk(size)[rank]), SCALE
        attention.W_UK_T, attention.W_UV = w_uk.chunk(size)[rank].cuda(), w_uv.chunk(size)[rank].cuda().mT
        attention._q_scale_inv = attention._k_scale_inv = ints([1], F32)
        attention._q_scale_float = attention._k_scale_float = 1.0
        box = upstream("cutedsl.mla.dcp").DcpBox(None, DEVICE, size, rank, heads) if size > 1 else None
        core = upstream("cutedsl.mla.balanced").BalancedMla(size * heads, DEVICE, size > 1)
        operands = attention, {tokens: projected.shape[1]}, empty(tokens, heads, 576, dtype=torch.uint8)
        prepared = upstream("cutedsl.mla.prepared").PreparedMla(*operands, dcp=box, queries=(tokens,), balanced=core)
        cache = context[rank::size].reshape(2, PAGE, 576).contiguous().cuda()
        layers.append(prepared.prepare_cache(cache))
        slots = ints([position // size if position % size == rank else -1 for position in fresh], I64)
        lengths = {"lengths": ints([len(range(rank, total, size))]), "totals": ints([total])}
        steps.append({"cache": cache, "slots": slots, "block_table": ints([[0, 1]]), "q": tokens} | lengths)
    x, out = projected.cuda(), empty(size, tokens, 128 * heads)
    for rank in ranks:
        layers[rank].run(x, out[rank], **steps[rank])

    q_a, kv_a, rope, gate = projected.split([1536, 512, 64, 128 * heads], 1)
    row = torch.cat([rms_norm(kv_a, gains[1], 1e-6).to(BF16), rope], 1)
    keys = torch.cat([context.float()[: fresh.start], row.to(FP8).float()])
    q = linear(rms_norm(q_a, gains[0], 1e-6).to(BF16), w_q).to(BF16).view(tokens, -1, 192)
    q = torch.cat([torch.einsum("thp,hpl->thl", q[..., :128].float(), w_uk.float()).to(BF16), q[..., 128:]], 2)
    scores = (SCALE * linear(q.to(FP8), keys)).masked_fill(
        torch.arange(total) > torch.tensor(fresh)[:, None, None], -math.inf
    )
    values = torch.einsum("thl,hvl->thv", scores.softmax(2) @ keys[:, :512], w_uv.float())
    near("the output", out, values.reshape(tokens, size, -1).transpose(0, 1) * gate.float().sigmoid(), 0.04)


if __name__ == "__main__":
    main()
