"""Torch in place of the CUDA ops that K3 calls. AttnRes and the KDA decode stay vLLM's own Triton kernels."""

import gc
import importlib.util
import os
from unittest import mock

import torch
from torch import library
from vllm.model_executor.custom_op import CustomOp, PluggableLayer
from vllm.model_executor.layers.attention.mla_attention import QueryLenSupport
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry
from vllm.models.kimi_k3.nvidia import kda, model
from vllm.models.kimi_k3.nvidia.ops.third_party import kda as kda_ops
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl

from rig import checkout, interpreter  # noqa: F401
from rig.models import randomize

_MXFP4 = ("w13_weight", "w2_weight", "w13_weight_scale", "w2_weight_scale")

# vLLM inspects a model class in a new process, only to keep CUDA uninitialised in this one.
registry._run_in_subprocess = lambda function: function()
gc.collect = lambda *_: 0  # vLLM calls it to free device memory, and each call walks all of vLLM


def _triton_conv_update():
    """On a CPU, vLLM hides its Triton kernel behind an op of the missing extension."""
    spec = importlib.util.find_spec("vllm.model_executor.layers.mamba.ops.causal_conv1d")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(type(current_platform), "is_cpu", lambda _: False):
        spec.loader.exec_module(module)
    return module.causal_conv1d_update


def kda_prefill(q, k, v, raw_g, raw_beta, A_log, g_bias, lower_bound, initial_state, cu_seqlens, out=None, **_):
    q, k = (x[0].float() * (x[0].float().square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    gates = (raw_g[0].float() + g_bias.view(q.shape[1:])) * A_log.exp()[:, None]
    decay, beta = (lower_bound * gates.sigmoid()).exp(), raw_beta[0].float().sigmoid()
    states, out = initial_state.float().clone(), torch.empty_like(v) if out is None else out
    for state, first, end in zip(states, cu_seqlens, cu_seqlens[1:], strict=False):
        for t in range(first, end):
            state *= decay[t, :, None]
            surprise = v[0, t] - torch.einsum("hvk,hk->hv", state, k[t])
            state += torch.einsum("h,hv,hk->hvk", beta[t], surprise, k[t])
            out[0, t] = torch.einsum("hvk,hk->hv", state, q[t]) * q.shape[-1] ** -0.5
    return out, states


kda.causal_conv1d_update = _triton_conv_update()
kda.gather_initial_states = lambda cache, slots, resumed: cache[slots].masked_fill(~resumed.view(-1, 1, 1, 1), 0)
kda_ops.chunk_kda_with_fused_gate = kda_prefill


def attention_residual(
    prefix, delta, blocks, norm, query, output_norm, num_blocks, block_write_idx, eps, output_norm_eps
):
    if delta is not None:
        prefix += delta
    if block_write_idx >= 0:
        blocks[:, block_write_idx] = prefix
    sources, width = torch.cat([blocks[:, :num_blocks], prefix[:, None]], 1).float(), prefix.shape[1:]
    logits = torch.rms_norm(sources, width, norm.float(), eps) @ query.float()
    mix = (logits.softmax(1)[..., None] * sources).sum(1)
    return (mix if output_norm is None else torch.rms_norm(mix, width, output_norm.float(), output_norm_eps)).to(prefix)


if os.environ.get("RIG_TORCH_ATTN_RES"):  # for long prompts and wide rows, on which Triton's interpreter is slow
    model.attn_res = attention_residual


def remember(latent, rope, cache, slots):
    for row, slot in zip(torch.cat([latent, rope], -1), slots.tolist(), strict=False):
        if slot >= 0:
            cache[divmod(slot, cache.shape[1])] = row.to(cache.dtype)


def _prefill_keys(query, plain, rope, latent, keys, cache, slots, *_):
    keys[..., : plain.shape[-1]], keys[..., plain.shape[-1] :] = plain, rope.unsqueeze(1)
    remember(latent, rope, cache, slots)


def _decode_query(absorbed, query_rope, latent, rope, query, cache, slots, *_):
    torch.cat([absorbed, query_rope], -1, out=query)
    remember(latent, rope, cache, slots)


_SCHEMA = (
    "(Tensor w, Tensor x, Tensor y, Tensor z, Tensor(a!) out, Tensor(b!) kv, Tensor at, int n, Tensor? p, Tensor? r)"
)
for name, function in {"key_concat": _prefill_keys, "decode_q_concat": _decode_query}.items():
    library.define(op := f"_C::fused_kimi_k3_mla_{name}_kv_cache_insert", f"{_SCHEMA} -> ()")
    library.impl(op, "default", function)


class _LatentImpl(CPUMLAImpl):
    def forward_mqa(self, queries, cache, metadata, layer):
        def attend(query, pages, length):
            history = cache[pages[: -(-length // cache.shape[1])]].flatten(0, 1)[:length].float()
            history *= layer._k_scale_float
            return (self.scale * query.float() @ history.T).softmax(-1) @ history[:, : self.kv_lora_rank]

        decode, starts = metadata.decode, metadata.query_start_loc.tolist()
        rows = [
            attend(queries[row], pages, length - (end - 1 - row) * metadata.causal)
            for pages, length, first, end in zip(
                decode.block_table, decode.seq_lens.tolist(), starts, starts[1:], strict=False
            )
            for row in range(first, end)
        ]
        return torch.stack(rows).to(queries.dtype), None


class _LatentBuilder(CPUMLABackend.get_builder_cls()):
    query_len_support = QueryLenSupport.VARLEN  # so that a verify counts as a decode


class LatentAttention(CPUMLABackend):
    get_impl_cls, get_builder_cls = staticmethod(lambda: _LatentImpl), staticmethod(lambda: _LatentBuilder)
    get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [MultipleOf(16)])
    supports_block_size = classmethod(lambda *_: True)


@CustomOp.register_oot(name=UnquantizedFusedMoEMethod.__name__)
class _PlainWeights(UnquantizedFusedMoEMethod):
    is_monolithic, unquantized_backend, experts_cls = False, None, None
    __init__ = FusedMoEMethodBase.__init__

    def maybe_roundup_sizes(self, hidden_size, intermediate_size_per_partition, *_, **__):
        return hidden_size, intermediate_size_per_partition

    def create_weights(self, layer, num_experts, **options):
        if num_experts < 896:
            return super().create_weights(layer=layer, num_experts=num_experts, **options)
        experts = checkout.experts_contract()
        for name, buffer in zip(_MXFP4, experts.buffers(experts.make_case(16, 1)), strict=False):
            layer.register_parameter(name, torch.nn.Parameter(torch.empty(buffer.shape, dtype=torch.uint8), False))

    def process_weights_after_loading(self, layer):
        """They stay as they were loaded."""


@PluggableLayer.register_oot(name=RoutedExperts.__name__)
class _Experts(RoutedExperts):
    def forward_modular(self, x, topk_weights, topk_ids, *_, **__):
        if self.w13_weight.dtype == torch.uint8:
            experts, names = checkout.experts_contract(), ("w13", "w2", "w13_scales", "w2_scales")
            tensors = {name: getattr(self, own) for name, own in zip(names, _MXFP4, strict=True)}
            [routed] = experts.reference(
                experts.make_case(16, 1), tensors | {"latent": x, "ids": topk_ids}, torch.float64
            )
            return (topk_weights[..., None] * routed.value).sum(1).to(x.dtype)
        shares = torch.zeros(len(x), len(self.w13_weight)).scatter(1, topk_ids.long(), topk_weights.float())
        gate, up = (x.float() @ self.w13_weight.float().mT).chunk(2, -1)
        each = (100 * (gate / 4).tanh() * gate.sigmoid() * (up / 25).tanh()) @ self.w2_weight.float().mT
        return (shares.T[..., None] * each).sum(0).to(x.dtype)


@register_model_loader("random")
class _RandomLoader(DummyModelLoader):
    def load_weights(self, model, model_config):
        randomize(model)
