"""The seams of vLLM's stock decode path: each layer's two attention residuals, and its KDA core."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.forward_context import (
    create_forward_context,
    get_forward_context,
    is_forward_context_available,
    override_forward_context,
)
from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention
from vllm.models.kimi_k3.nvidia.kda_metadata import KimiK3KDAMetadata
from vllm.models.kimi_k3.nvidia.model import KimiDecoderLayer

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.dispatcher import Dispatcher, KernelCall
from warpsmith.export.runtime.selfcheck import Results, Seam, Trial
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.layers import ATTN_RES, KDA
from warpsmith.models.kimi_k3.vllm import kda

Tensor = torch.Tensor


class Layer(KimiDecoderLayer):
    dispatcher: Dispatcher[Deployment]

    def _pre_attn_norm(self, delta: Tensor | None, blocks: Tensor, prefix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        modules = self.self_attention_res_norm, self.self_attention_res_proj, self.input_layernorm
        write_index = self.block_write_idx if self.is_block_write_layer else -1
        out = self._mix(prefix, delta, blocks, modules, self.prev_valid_blocks, write_index)
        return super()._pre_attn_norm(delta, blocks, prefix) if out is None else (out, prefix, blocks)

    def _post_attn_norm(self, attended: Tensor, blocks: Tensor, prefix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        modules = self.mlp_res_norm, self.mlp_res_proj, self.post_attention_layernorm
        running, delta = (attended, None) if self.is_block_write_layer else (prefix, attended)
        out = self._mix(running, delta, blocks, modules, self.prev_valid_blocks + self.is_block_write_layer, -1)
        return super()._post_attn_norm(attended, blocks, prefix) if out is None else (out, running, blocks)

    def _mix(
        self, prefix: Tensor, delta: Tensor | None, blocks: Tensor, modules: Any, num_blocks: int, write_index: int
    ) -> Tensor | None:
        dispatcher, step = self.dispatcher, self.dispatcher.step
        if step is None or not dispatcher.uses(ATTN_RES, step):
            return None
        out, addend = prefix.new_empty(prefix.shape), prefix if delta is None else delta
        names = ("norm_weight", "qk_weight", "output_weight")
        tensors = {name: module.weight for name, module in zip(names, modules, strict=True)}
        tensors |= {"prefix": prefix, "delta": addend, "blocks": blocks, "out": out}
        strides = {"prefix_stride": prefix.stride(0), "delta_stride": addend.stride(0)}
        strides |= {"blocks_stride": blocks.stride(0), "block_stride": blocks.stride(1)}
        dims = dispatcher.deployment.attn_res_dims(len(prefix), num_blocks, write_index, delta is not None)
        return out if dispatcher.launch(ATTN_RES, step, KernelCall(ATTN_RES, dims, tensors, strides)) else None


class Attention(KimiK3DeltaAttention):
    dispatcher: Dispatcher[Deployment]
    core: kda.Core

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:
        if (step := self.dispatcher.step) and self.dispatcher.uses(KDA, step):
            metadata = get_forward_context().attn_metadata[self.prefix]
            slots = metadata.spec_state_indices_tensor if step.tokens > 1 else metadata.non_spec_state_indices_tensor
            projected = self.in_proj_qkvgfab(hidden_states)[0]
            out = projected.new_empty(step.rows, self.local_projection_size)
            if self.core.run(step, projected, out, self.kv_cache, slots, metadata.num_accepted_tokens):
                return self.o_proj(out)[0]
        return super().forward(hidden_states, positions)


class StockPath:
    """Gives a loaded model's layers our subclasses, which do as vLLM's until the dispatcher says otherwise."""

    def __init__(self, dispatcher: Dispatcher[Deployment], backbone: Any, config: Any) -> None:
        layers = [layer for layer in backbone.layers if type(layer) is KimiDecoderLayer]
        self._attentions = [layer.self_attn for layer in layers if type(layer.self_attn) is KimiK3DeltaAttention]
        for layer in layers:
            layer.__class__, layer.dispatcher = Layer, dispatcher
        for attention in self._attentions:
            attention.__class__, attention.dispatcher, attention.core = (
                Attention,
                dispatcher,
                kda.Core(dispatcher, attention),
            )
        self.seams: list[Seam] = []
        if self._attentions:  # their metadata tells us what kind of step this is
            self.seams += [AttnResSeam(layers, backbone.num_attn_res_blocks), KdaSeam(self._attentions, config)]

    def refresh(self) -> None:
        for attention in self._attentions:
            attention.core.refresh()

    def plan(self, rows: int) -> DecodeStep | None:
        """None unless all requests decode one token, or all verify the same number."""
        if not (self._attentions and is_forward_context_available()):
            return None
        context = get_forward_context()
        # A piecewise graph is replayed for any batch of its size, prefills too.
        if context.cudagraph_runtime_mode == CUDAGraphMode.PIECEWISE or not isinstance(context.attn_metadata, dict):
            return None
        metadata = context.attn_metadata.get(self._attentions[0].prefix)
        if metadata is None or metadata.num_prefills or bool(metadata.num_decodes) == bool(metadata.num_spec_decodes):
            return None
        if metadata.num_decodes:
            return DecodeStep(rows) if metadata.num_decode_tokens == metadata.num_decodes else None
        step = DecodeStep(*metadata.spec_state_indices_tensor.shape)
        uniform = metadata.num_spec_decode_tokens == metadata.num_spec_decodes * step.tokens
        return step if uniform and step.rows == rows and step.tokens > 1 else None


class AttnResSeam:
    target = ATTN_RES

    def __init__(self, layers: list[Any], blocks: int) -> None:
        # One layer of each kind that has variants of its own.
        self._layers = list({(each.prev_valid_blocks, each.is_block_write_layer): each for each in layers}.values())
        self._blocks = blocks

    def obstacle(self, step: DecodeStep) -> str | None:
        return None

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        like, rng = self._layers[0].input_layernorm.weight, torch.Generator().manual_seed(step.rows)
        row = (len(self._layers), step.rows, len(like))
        saved = (*row[:2], self._blocks, len(like))
        # No attention runs between a layer's two calls here, so the second would find the first's results unsettled.
        shapes = {
            "prefix": row,
            "delta": row,
            "blocks": saved,
            "later prefix": row,
            "attended": row,
            "later blocks": saved,
        }
        initial = {name: torch.randn(shape, generator=rng).to(like) for name, shape in shapes.items()}
        work = {name: tensor.clone() for name, tensor in initial.items()}

        def reset() -> None:
            for name, tensor in work.items():
                tensor.copy_(initial[name])

        def run() -> Results:
            results = dict(work)
            for layer, prefix, delta, blocks, later, attended, kept in zip(self._layers, *work.values(), strict=True):
                before = layer._pre_attn_norm(delta if layer.layer_idx else None, blocks, prefix)[0]
                after = layer._post_attn_norm(attended, kept, later)[0]
                results[f"output before attention {layer.layer_idx}"] = before
                results[f"output after attention {layer.layer_idx}"] = after
            return results

        yield Trial(reset, run)


class _NoProjection(torch.nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None


class KdaSeam:
    target = KDA

    def __init__(self, attentions: list[Any], config: Any) -> None:
        self._attentions, self._config = attentions, config

    def obstacle(self, step: DecodeStep) -> str | None:
        return next(filter(None, map(kda.obstacle, self._attentions)), None)

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        """From the layer's input, since at few rows vLLM overlaps f_b with the input projection."""
        trial_cache = kda.TrialCache(self._attentions, step)
        attentions = self._attentions[: trial_cache.count]
        x, positions = (
            trial_cache.random(step.rows, attentions[0].hidden_size),
            torch.zeros(step.rows, device=trial_cache.device),
        )
        metadata = {
            attention.prefix: _metadata(step, slots, trial_cache.accepted)
            for attention, slots in zip(attentions, trial_cache.slots, strict=True)
        }

        def run() -> Results:
            outputs = [attention(x, positions) for attention in attentions]
            return trial_cache.results(outputs)

        bound = [(attention.kv_cache, attention.o_proj) for attention in attentions]
        try:
            for attention in attentions:  # the output projection would need the other ranks
                attention.kv_cache, attention.o_proj = trial_cache.caches, _NoProjection()
            with override_forward_context(create_forward_context(metadata, self._config)):
                yield Trial(trial_cache.reset, run)
        finally:
            for attention, (caches, projection) in zip(attentions, bound, strict=True):
                attention.kv_cache, attention.o_proj = caches, projection


def _metadata(step: DecodeStep, slots: Tensor, accepted: Tensor) -> Any:
    verifies = step.tokens > 1
    starts = torch.arange(0, step.rows + 1, step.tokens, dtype=torch.int32, device=slots.device)
    indices = (
        {"spec_state_indices_tensor": slots, "spec_query_start_loc": starts, "num_accepted_tokens": accepted}
        if verifies
        else {"non_spec_state_indices_tensor": slots[:, 0], "non_spec_query_start_loc": starts}
    )
    return KimiK3KDAMetadata(
        num_prefills=0,
        num_prefill_tokens=0,
        num_decodes=step.requests * (not verifies),
        num_decode_tokens=step.rows * (not verifies),
        num_spec_decodes=step.requests * verifies,
        num_spec_decode_tokens=step.rows * verifies,
        num_actual_tokens=step.rows,
        **indices,
    )
