"""Recipes for the corpus's times of vLLM's kernels. They run in vLLM's environment, through its own launchers."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from warpsmith.evaluators.timing.capture import Capture
from warpsmith.evaluators.timing.tape import Tape
from warpsmith.models.kimi_k3 import shapes
from warpsmith.models.kimi_k3.shapes import HIDDEN, KDA_DIM, LATENT, MARKOV_RANK, TOP, VOCABULARY
from warpsmith.models.kimi_k3.upstream.step import around
from warpsmith.models.kimi_k3.upstream.step.imports import DEVICE, upstream
from warpsmith.models.kimi_k3.upstream.step.modules import F32, Modules, full, indices

TOKENS = 5  # of a verify, in all of their sweeps


def projection(kernel: str, n: int, rows: int) -> Tape:
    weight, module = (capture := Capture()).weight(n, HIDDEN), upstream("cutedsl.gemm.decode")
    if kernel == "warp":
        product = module.PreparedWarpSplitK(weight, {rows: module.warp_tactic(rows, n, HIDDEN, capture.gpu.model.sms)})
    else:
        product = module.PreparedProjection(
            weight, upstream("runtime.providers").projection_policies(8, n, [rows])
        ).prepare()
    x, out = full(0, rows, HIDDEN), full(0, rows, n)
    return capture.record(lambda _: product.run(x, out))


def all_reduce(shots: int, tp: int, rows: int) -> Tape:
    """An MLA layer's output projection, its all-reduce and its AttnRes."""
    modules, module = Modules(capture := Capture(tp), tp), upstream("cutedsl.oproj.prepared")
    layer, ranks = modules.residual(shapes.TYPICAL_BLOCKS, False), []
    layer.layer_idx, layer.self_attn = 0, SimpleNamespace(o_proj=modules.linear(HIDDEN, shapes.VALUE * modules.heads))
    with mock.patch.object(module, "TWOSHOT", {tp: f"{rows}:{shots - 1}"}):
        for rank in capture:
            boxes = (
                module.OprojMailbox(None, DEVICE, tp, rank),
                upstream("cutedsl.common.twoshot").TwoShot(None, DEVICE, tp, rank),
            )
            sizes = (shapes.VALUE * modules.heads,), (HIDDEN,), (shapes.SAVED_BLOCKS, HIDDEN), (HIDDEN,)
            ranks.append(
                (
                    module.PreparedOproj(layer, boxes[0], (rows,), True, None, boxes[1]),
                    [full(0, rows, *each) for each in sizes],
                )
            )
    return capture.record(lambda rank: ranks[rank][0].run(*ranks[rank][1]))


def kda(kernel: str, kind: str, heads: int, requests: int) -> Tape:
    tokens, module = 1 if kind == "decode" else TOKENS, upstream("cutedsl.kda.prepared")
    modules = Modules(capture := Capture(), shapes.HEADS // heads, requests, tokens)
    own, rows, width = modules.kda(F32), requests * tokens, shapes.kda_projection_width(heads)
    if kind == "record":
        correction, key_gate = (
            capture.state(1 + rows, heads, tokens, size, dtype=t)
            for size, t in ((KDA_DIM, F32), (2 * KDA_DIM, torch.bfloat16))
        )
        own.recoverssm_records = SimpleNamespace(correction=correction, key_gate=key_gate)
    limits: dict[str, Any] = {
        f"{name.upper()}_ITEMS": {kind: 0 if name == kernel else module.NEVER} for name in ("wide", "stream", "ws")
    }
    module.executable.cache_clear()
    with mock.patch.multiple(module, **limits, WS_SMALL=module.NEVER, STREAM_HEADS=module.NEVER):
        policies = {(requests, tokens): (width, int(heads == 12))} if tokens > 1 else {requests: (width, 0)}
        core = module.PreparedKda(own, policies, False).prepare_caches(own.kv_cache)
    step: dict[str, Any] = {"slots": indices(requests, first=1)}
    if tokens > 1:
        slots = indices(requests, 1 if kind == "record" else tokens, first=1)
        step = {"slots": slots, "accepted": modules.metadata().num_accepted_tokens, "q": tokens}
    projected, out = full(0, rows, width), full(0, rows, KDA_DIM * heads)
    return capture.record(lambda _: core.run(projected, out, caches=own.kv_cache, **step))


def moe_tail(tcgen05: int, rows: int, tp: int = 8) -> Tape:
    """On one GPU, so all that other ranks would send is there already."""
    modules, module = Modules(capture := Capture(), tp), upstream("cutedsl.moe.tail_runtime")
    box = module.MoeTailBox(None, DEVICE, tp, 0)
    for mailbox in (box.latent, box.rs):
        mailbox.buffer.zero_()
    with mock.patch.object(module, "UMMA", {tp: f"{rows}:{tcgen05}"}):
        tail = module.MoeTailWeights(
            tp, capture.weight(HIDDEN // tp, LATENT), modules.norm(LATENT).weight, shapes.EPS, 1, 3, [rows]
        )
    tensors = full(0, rows * TOP, LATENT), full(0, rows, TOP), full(0, rows, HIDDEN)
    return capture.record(lambda _: tail.run(box, *tensors))


def mla(context: int, splits: int, shortest: int) -> Tape:
    """The attention core and its reducer, for one request at TP8."""
    modules, module = Modules(capture := Capture(), 8, 1, TOKENS, context), upstream("cutedsl.mla.balanced")
    cache, decode, core = (
        modules.mla().kv_cache,
        modules.metadata().decode,
        module.BalancedMla(modules.heads, DEVICE, False),
    )
    query, out = (
        full(0, 1, TOKENS, modules.heads, shapes.ENTRY).to(cache.dtype),
        full(0, 1, TOKENS, modules.heads, shapes.KV_RANK),
    )
    with mock.patch.multiple(module, MIN_SPLIT_TOKENS=shortest, CAPACITY={False: ((1, splits),)}):
        core.require(TOKENS, 1)
        core.plan(TOKENS, decode.seq_lens)
        return capture.record(
            lambda _: core.decode(query, cache, decode.block_table, decode.seq_lens, (0.07, 1.0), out)
        )


def markov(entries: int) -> Tape:
    """One step over the whole vocabulary, with `entries` of it to a block."""
    capture, module = Capture(), upstream("drafter.markov")
    with mock.patch.object(module, "VB", entries):
        sampler = module.FusedMarkov(VOCABULARY, MARKOV_RANK, 1, DEVICE, False)
    operands = (
        around.speculator(capture, 1, 1),
        1,
        full(0, 1, 1, VOCABULARY),
        *(capture.weight(VOCABULARY, MARKOV_RANK) for _ in range(2)),
    )
    return capture.record(lambda _: sampler.run(*operands))


def reduce_and_norm(rows: int) -> Tape:
    return around.reduce_and_norm(8, rows, adds=True)
