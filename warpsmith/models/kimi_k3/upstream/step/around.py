"""The launches around the layers that have PTX. Each function is a recipe that models/kimi_k3/outside.py names."""

import importlib
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

from warpsmith.evaluators.timing.capture import Capture
from warpsmith.evaluators.timing.tape import Tape
from warpsmith.models.kimi_k3 import shapes
from warpsmith.models.kimi_k3.shapes import HIDDEN, MARKOV_RANK, VOCABULARY
from warpsmith.models.kimi_k3.upstream.step.imports import DEVICE, prepare_runtime, upstream
from warpsmith.models.kimi_k3.upstream.step.modules import F32, I32, Modules, full, indices

prepare_runtime()
I64 = torch.int64


def embedding(tp: int, rows: int) -> Tape:
    table = Modules(capture := Capture(), tp).linear(VOCABULARY // tp, HIDDEN, org_vocab_size=VOCABULARY)
    gather, ids, out = (
        upstream("cutedsl.common.embedding").PreparedEmbedding(table, tp, 0),
        indices(rows),
        full(0, rows, HIDDEN),
    )
    return capture.record(lambda _: gather.kernels[I32](ids, gather.weight, out, 0, VOCABULARY))


def attn_res(rows: int, first: bool) -> Tape:
    layer = Modules(capture := Capture(), 1).residual(0 if first else shapes.TYPICAL_BLOCKS, first)
    mix = upstream("cutedsl.attn_res.prepared").PreparedAttnRes.for_target(layer, has_delta=not first)
    delta, prefix, out = full(0, 3, rows, HIDDEN)
    blocks = full(0, rows, shapes.SAVED_BLOCKS, HIDDEN)
    return capture.record(lambda _: mix.run(delta, prefix, blocks, out))


def dense_mlp(tp: int, rows: int, whole: bool = True) -> Tape:
    """Unless it is `whole`, it ends with the activation."""
    mlp = upstream("cutedsl.moe.dense").PreparedDenseMLP(Modules(capture := Capture(), tp).dense(), (rows,))
    x, out = full(0, 2, rows, HIDDEN)
    mlp.down = mlp.down if whole else mock.Mock()
    return capture.record(lambda _: capture.role("" if whole else "dense_up")(mlp.run)(x, out))


def draft_linear(rows: int, n: int, k: int) -> Tape:
    product = upstream("drafter.linears").DraftGemm((capture := Capture()).weight(n, k))
    product.prepare(rows)
    x, out = full(0, rows, k), full(0, rows, n)
    return capture.record(lambda _: product.run(x, out))


def gather_context(tp: int, rows: int) -> Tape:
    links, shard = _links(capture := Capture(tp)), full(0, rows, HIDDEN // tp)
    return capture.record(lambda rank: links[rank].gather_context(shard))


def reduce_and_norm(tp: int, rows: int, adds: bool = False) -> Tape:
    links, norm = _links(capture := Capture(tp)), Modules(capture, tp).norm()
    x, residual = full(0, 2, rows, HIDDEN)
    return capture.record(lambda rank: links[rank].ar_norm(x, residual if adds else None, norm, 0))


def markov(tp: int, requests: int, drafts: int) -> Tape:
    links = _links(capture := Capture(tp), VOCABULARY // tp)
    weights, logits = (
        [capture.weight(VOCABULARY, MARKOV_RANK) for _ in range(2)],
        full(0, requests * drafts, VOCABULARY // tp),
    )
    samplers = [upstream("drafter.markov").ShardedMarkov(links[rank], VOCABULARY, requests, DEVICE) for rank in capture]
    states = [speculator(capture, requests, drafts) for _ in capture]
    module = upstream("drafter.markov")

    def run(rank: int) -> None:
        with capture.role("", local=True):
            if (noise := samplers[rank].fork_noise(states[rank], requests, drafts)) is not None:
                samplers[rank].join()
        samplers[rank].run(states[rank], requests, logits, *weights, noise)

    with _local(capture, module, "_markov_shard_step_kernel"), _local(capture, module, "_markov_cache_scatter_kernel"):
        return capture.record(run)


def rejection(requests: int, drafts: int) -> Tape:
    state, rows = speculator(capture := Capture(), requests, drafts), requests * (drafts + 1)
    sample = importlib.import_module("vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils").rejection_sample
    logits, drafted, row = full(0, rows, VOCABULARY), full(0, rows, dtype=I32), indices(rows)
    places = (
        indices(requests + 1) * (drafts + 1),
        row.long(),
        indices(requests),
        row // (drafts + 1),
        row % (drafts + 1),
    )
    return capture.record(
        lambda _: sample(logits, state.draft_logits, drafted, *places, state.temperature, state.seeds, drafts)
    )


def speculator(capture: Capture, requests: int, drafts: int) -> Any:
    """Every request samples at temperature 1."""
    return SimpleNamespace(
        sample_idx_mapping=indices(requests * drafts) // drafts,
        sample_pos=indices(requests * drafts, first=1, dtype=I64),
        seeds=indices(requests, dtype=I64),
        temperature=full(1, requests, dtype=F32),
        input_buffers=SimpleNamespace(input_ids=indices(requests)),
        _anchor_idx=indices(requests, dtype=I64),
        draft_logits=SimpleNamespace(
            values=capture.state(requests, drafts, VOCABULARY, dtype=torch.bfloat16), row_mapping=None
        ),
        draft_tokens=full(0, requests, drafts, dtype=I64),
    )


def _links(capture: Capture, vocabulary: int | None = None) -> list[Any]:
    return [upstream("drafter.comm").DrafterComm(None, DEVICE, capture.count, rank, vocabulary) for rank in capture]


def _local(capture: Capture, module: Any, name: str) -> Any:
    kernel = getattr(module, name)
    return mock.patch.object(kernel, "run", capture.role("", local=True)(kernel.run))
