"""The context's keys for the drafter's caches, in the place of the drafter's `precompute_and_store_context_kv`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.dispatcher import KernelCall
from warpsmith.export.runtime.selfcheck import FP8_SLACK, Results, Trial
from warpsmith.models.kimi_k3.deployment.speculation import DRAFT_KEYS
from warpsmith.models.kimi_k3.shapes import DRAFT_LAYERS, ENTRY, EPS, HIDDEN, KV_RANK, ROPE
from warpsmith.models.kimi_k3.vllm.exchanges import Exchanges, first_of
from warpsmith.models.kimi_k3.vllm.sampling_trial import Requests
from warpsmith.models.kimi_k3.vllm.weights import misfit

Tensor = torch.Tensor


class DraftKeys:
    target = DRAFT_KEYS

    def __init__(self, exchanges: Exchanges, runner: Any, _model: Any) -> None:
        self._exchanges, self._runner = exchanges, runner
        if not exchanges.drafter_obstacle(runner):
            self._drafter, self._backbone = runner.speculator.model, runner.speculator.model.model
            self._attentions = [layer.self_attn for layer in self._backbone.layers]
            self._theirs = self._drafter.precompute_and_store_context_kv
            self._drafter.precompute_and_store_context_kv = self._store

    def obstacle(self, step: DecodeStep) -> str | None:
        if problem := self._exchanges.drafter_obstacle(self._runner):
            return problem
        backbone, rotary = self._backbone, self._attentions[0].rotary_emb
        problems = {
            f"the drafter does not have {DRAFT_LAYERS} layers": len(self._attentions) != DRAFT_LAYERS,
            "the drafter's rms_norm_eps is another": backbone.config.rms_norm_eps != EPS,
            "the drafter's RoPE does not turn neighbours": rotary.is_neox_style,
            "the drafter's cache has no scales": backbone._context_kv_scales is None,
            "the drafter's cache is not E4M3 without gaps": not all(map(_has_plain_cache, self._attentions)),
        }
        table, f32 = rotary.cos_sin_cache, torch.float32
        return (
            first_of(problems)
            or misfit("the drafter's rotations", table, len(table), ROPE, dtype=f32)
            or misfit("the drafter's cache scales", backbone._context_kv_scales, DRAFT_LAYERS, dtype=f32)
            or misfit("the drafter's key norms", backbone._context_kv_norm_weights, DRAFT_LAYERS, KV_RANK)
            or misfit("the drafter's key projection", backbone.context_kv_proj.weight, DRAFT_LAYERS * ENTRY, HIDDEN)
        )

    def _store(self, x: Tensor, positions: Tensor, slots: Any = None) -> None:
        """`slots` is one tensor for all the layers, or a list of them. A dummy run has none."""
        dispatcher, backbone, tokens = self._exchanges.dispatcher, self._backbone, self._exchanges.deployment.drafts + 1
        step, each = DecodeStep(len(x) // tokens, tokens), slots if isinstance(slots, list) else [slots] * DRAFT_LAYERS
        are_indices = all(own is not None and own.dtype == torch.int64 for own in (positions, *each))
        if dispatcher.uses(DRAFT_KEYS, step) and are_indices and not misfit("x", x, step.rows, HIDDEN):
            scratch = {"projected": (torch.bfloat16, (step.rows, DRAFT_LAYERS * ENTRY))}
            tensors = dispatcher.scratch(step, DRAFT_KEYS, scratch, x.device) | {
                "x": x,
                "weight": backbone.context_kv_proj.weight,
                "norms": backbone._context_kv_norm_weights,
                "scales": backbone._context_kv_scales,
                "positions": positions,
                "rotations": self._attentions[0].rotary_emb.cos_sin_cache,
            }
            for layer, (attention, own) in enumerate(zip(self._attentions, each, strict=True)):
                tensors |= {f"slots{layer}": own, f"cache{layer}": attention.kv_cache}
            if dispatcher.launch(DRAFT_KEYS, step, KernelCall(DRAFT_KEYS, {"rows": step.rows}, tensors, {})):
                return
        self._theirs(x, positions, slots)

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        made_up, bound = Requests(step, self._runner.device), [each.kv_cache for each in self._attentions]
        x, page = made_up.normal(step.rows, HIDDEN).bfloat16(), bound[0].shape[1]
        positions = made_up.below(len(self._attentions[0].rotary_emb.cos_sin_cache), step.rows)
        caches = bound[0].new_empty(DRAFT_LAYERS, step.rows // page + 1, page, ENTRY)
        slots = [made_up.normal(caches.shape[1] * page).argsort()[: step.rows] for _ in bound]

        def reset() -> None:
            caches.view(torch.uint8).zero_()

        def store() -> None:
            self._drafter.precompute_and_store_context_kv(x, positions, slots)

        def run() -> Results:
            store()
            entries = caches.view(torch.float8_e4m3fn).float()
            return {"cached latent": entries[..., :KV_RANK], "rotated key": entries[..., KV_RANK:]}

        try:
            for attention, cache in zip(self._attentions, caches, strict=True):
                attention.kv_cache = cache
            yield Trial(reset, run, store, FP8_SLACK)
        finally:
            for attention, cache in zip(self._attentions, bound, strict=True):
                attention.kv_cache = cache


def _has_plain_cache(attention: Any) -> bool:
    cache = attention.kv_cache
    is_e4m3 = cache.dtype in (torch.uint8, torch.float8_e4m3fn) and attention.kv_cache_dtype != "fp8_e5m2"
    return bool(is_e4m3 and cache.shape[2:] == (ENTRY,) and cache.is_contiguous())
