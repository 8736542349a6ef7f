"""Our attention for the drafter's layers, and a made-up batch that both it and vLLM's can attend to."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.forward_context import get_forward_context, set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from warpsmith.export.runtime.deployment import DecodeStep, Dims
from warpsmith.export.runtime.dispatcher import Dispatcher, KernelCall
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.speculation import DRAFT_ATTENTION
from warpsmith.models.kimi_k3.shapes import ENTRY, HIDDEN, KV_RANK, Q_RANK, QUERY, ROPE, VALUE
from warpsmith.models.kimi_k3.vllm import mla
from warpsmith.models.kimi_k3.vllm.exchanges import first_of
from warpsmith.models.kimi_k3.vllm.weights import misfit

Tensor = torch.Tensor
_TRIAL_CONTEXT = 1024  # over many more made-up keys, a wrong attention would average out


def obstacle(attention: Any, heads: int) -> str | None:
    rotary = attention.rotary_emb
    sizes = attention.num_local_heads, attention.qk_head_dim, attention.v_head_dim, attention.kv_lora_rank
    problems = {
        "the drafter's heads are of another size": sizes != (heads, QUERY, VALUE, KV_RANK),
        "the drafter's attention is causal": not attention.non_causal_multi_token_decode,
        "the drafter's scores have another scale": not math.isclose(attention.scale, QUERY**-0.5),
        "the drafter's RoPE does not turn neighbours": rotary.is_neox_style,
    }
    return (
        first_of(problems)
        or misfit("the drafter's latent projection", attention.fused_qkv_a_proj.weight, Q_RANK + ENTRY, HIDDEN)
        or misfit("the drafter's rotations", rotary.cos_sin_cache, len(rotary.cos_sin_cache), ROPE, dtype=torch.float32)
        or mla.obstacle(attention, rotates=True)
    )


class Attention:
    def __init__(self, dispatcher: Dispatcher[Deployment], attention: Any) -> None:
        self._dispatcher, self._attention, self._core = dispatcher, attention, mla.Core(dispatcher, attention)
        theirs = attention.process_weights_after_loading

        @functools.wraps(theirs)
        def reloaded() -> None:
            theirs()
            self._core.refresh()

        attention.process_weights_after_loading = reloaded

    def call(self, step: DecodeStep, dims: Dims, positions: Tensor, x: Tensor, out: Tensor) -> KernelCall | None:
        """In the present forward context. None unless that has whole blocks of drafts, and nothing else."""
        attention, context, block = self._attention, get_forward_context(), DecodeStep(step.requests, dims["drafts"])
        metadata = (context.attn_metadata or {}).get(attention.layer_name)
        if metadata is None or metadata.causal or positions.dtype != torch.int64:
            return None
        if (metadata.num_decodes, metadata.num_decode_tokens) != (block.requests, block.rows):
            return None
        decode = metadata.decode
        indices = mla.Indices(context.slot_mapping[attention.layer_name], decode.block_table, decode.seq_lens)
        if not indices.fit(block):
            return None
        own = {"projected": (torch.bfloat16, (block.rows, Q_RANK + ENTRY)), "scales": (torch.float32, (block.rows,))}
        tensors = {
            "x": x,
            "w_latents": attention.fused_qkv_a_proj.weight,
            "positions": positions,
            "rotations": attention.rotary_emb.cos_sin_cache,
            "cache": attention.kv_cache,
            "out": out,
            **indices._asdict(),
            **self._core.weights(),
            **self._dispatcher.scratch(
                step, DRAFT_ATTENTION, {**own, **mla.scratch_of(block, dims["heads"])}, x.device
            ),
        }
        return KernelCall(DRAFT_ATTENTION, dims, tensors, {"pages": indices.table.stride(0)})


@contextlib.contextmanager
def made_up_batch(speculator: Any, block: DecodeStep) -> Iterator[Sequence[mla.TrialCache]]:
    """Meanwhile the drafter has these caches, and a forward context that vLLM's own builders have made for them."""
    layers = speculator.model.model.layers
    attentions = [layer.self_attn for layer in layers]
    context = min(_TRIAL_CONTEXT, speculator.max_model_len, len(attentions[0].rotary_emb.cos_sin_cache))
    caches, bound = [mla.TrialCache(layer, block, context) for layer in layers], [each.kv_cache for each in attentions]
    common, metadata = _common_metadata(caches[0], block), dict[str, Any]()
    for group in (group for groups in speculator.attn_groups for group in groups if group.metadata_builders):
        metadata |= dict.fromkeys(group.layer_names, group.get_metadata_builder().build(0, common))
    slots = dict.fromkeys(metadata, caches[0].slots)
    try:
        for attention, each in zip(attentions, caches, strict=True):
            attention.kv_cache = each.cache
        with set_forward_context(metadata, speculator.vllm_config, num_tokens=block.rows, slot_mapping=slots):
            yield caches
    finally:
        for attention, cache in zip(attentions, bound, strict=True):
            attention.kv_cache = cache


def _common_metadata(cache: mla.TrialCache, block: DecodeStep) -> Any:
    starts = block.tokens * torch.arange(block.requests + 1, dtype=torch.int32, device="cpu")
    return CommonAttentionMetadata(
        query_start_loc=starts.to(cache.table.device),
        query_start_loc_cpu=starts,
        seq_lens=cache.lengths,
        seq_lens_cpu_upper_bound=cache.lengths.cpu(),
        max_seq_len=cache.length,
        num_reqs=block.requests,
        num_actual_tokens=block.rows,
        max_query_len=block.tokens,
        block_table_tensor=cache.table,
        slot_mapping=cache.slots,
        positions=cache.positions,
        causal=False,
    )
