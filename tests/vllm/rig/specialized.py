"""As rig.generate, under `latency_specialized`.

Upstream's executor, its plan, its layer loop and its KDA provider run as they are. Only what needs a
GPU is replaced: each compiled kernel by the stock module that does its job, and the mailboxes by mocks.
"""

import importlib.util
import os
from types import SimpleNamespace
from unittest import mock
from unittest.mock import MagicMock

import torch
from vllm.config import get_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.models.kimi_k3.nvidia import latent_moe_runner, mla, model
from vllm.models.kimi_k3.nvidia.specialized_decode.cutedsl.kda import prepared
from vllm.models.kimi_k3.nvidia.specialized_decode.runtime import DecodeConfig, decode, providers
from vllm.plugins import load_general_plugins

from rig import generate, stand_ins, triton_kda

RING = []  # the mailbox between a MoE and the next AttnRes


def provider(run):
    return SimpleNamespace(run=run)


def projection(weight, *_):
    return provider(lambda x, out: out.copy_(x @ weight.T))


def kda_kernel(qkv, taps, _bias, conv_state, f_a, b, a_log, dt_bias, slots, state, out, z, norm_weight, *others):
    out.copy_(
        triton_kda.step(qkv, taps, conv_state, f_a, b, a_log, dt_bias, slots, state, z, norm_weight, *others[3:-1])
    )


def latent_attention(attention, *_, **__):
    def run(projected, out, *, cache, slots, block_table, lengths, q, totals=None):
        q_a, c, k_pe, z = projected.split([attention.q_lora_rank, 512, 64, 128 * attention.num_local_heads], 1)
        stand_ins.remember(attention.kv_a_layernorm(c), k_pe, cache, slots)
        plain, unrotated = attention.q_b_proj(attention.q_a_layernorm(q_a))[0].view(len(z), -1, 192).split(128, 2)
        queries = torch.cat([torch.einsum("rhn,hnl->rhl", plain, attention.W_UK_T), unrotated], 2).float()
        for row, query in enumerate(queries):
            length = int(lengths[row // q]) - (q - 1 - row % q)
            history = cache[block_table[row // q, : -(-length // cache.shape[1])]].flatten(0, 1)[:length].float()
            latent = (attention.scale * query @ history.T).softmax(-1) @ history[:, :512]
            values = torch.einsum("hl,hlv->hv", latent, attention.W_UV.float()).flatten()
            out[row, : len(values)] = values * z[row].float().sigmoid()
        return out

    return SimpleNamespace(run=run, prepare_cache=lambda _: None)


def output_projection(layer, *_):
    def run(local, prefix, blocks, out):
        normed, running, _ = layer._post_attn_norm(layer.self_attn.o_proj(local)[0], blocks, prefix)
        prefix.copy_(running)
        out.copy_(normed)

    return provider(run)


def attention_residual(target, final=False, has_delta=True):
    def run(delta, prefix, blocks, out, aux):
        if not has_delta:
            prefix.copy_(delta)
        if final:
            weights = target.output_attn_res_norm.weight, target.output_attn_res_proj.weight[0], target.norm.weight
            out.copy_(model.attn_res(prefix, delta, blocks, *weights, target.num_attn_res_blocks, -1, 1e-5, 1e-5))
        else:
            out.copy_(target._pre_attn_norm(delta if has_delta else None, blocks, prefix)[0])
        if aux is not None:
            aux.copy_(prefix)
        return out

    def run_ring(prefix, blocks, out, aux):
        return run(RING.pop(), prefix, blocks, out, aux)

    return SimpleNamespace(run=run, run_ring=run_ring, bind_ring=lambda _: None)


class Moe:
    """Upstream builds it around a front, and the front's stand-in is the stock module."""

    def __init__(self, module, *_, **__):
        self.module, self.tail, self.config = module, MagicMock(), get_current_vllm_config()

    def run(self, x, out, consume):
        with set_forward_context(None, self.config):
            RING.append(self.module(x.clone()))
        return consume(out)


def bind_fp8_cache(attention, cache):
    """vLLM's own FP8 path needs CUDA ops, so it is told of none."""
    attention.kv_cache = torch.zeros(cache.squeeze(1).shape, dtype=torch.float8_e4m3fn)


def with_drafter_streams(bound):
    """During the start-up check alone, since no drafter is there to take them. RIG_MISWIRED spoils a tail's weight."""

    def call(self):
        if name := os.environ["RIG_MISWIRED"]:
            tail = self.specialized_decode.chain.moes[1].tail
            tail[name] = tail[name].flip(0)
        with mock.patch.object(self.specialized_decode, "aux_layers", tuple(range(len(self.model.layers) + 1))):
            bound(self)

    return call


def decode_config(config):
    tokens = 1 + config.num_speculative_tokens
    return DecodeConfig(max_context=64, dcp=1, q=tokens, capture_sizes=(1, 2, 3))


for name in (
    "PrefetchController",
    "MoEScratch",
    "OprojMailbox",
    "MoeTailBox",
    "TwoShot",
    "small_batch_chain",
    "install_logits_gather",
    "PersistentExperts",
    "PreparedTail",
):
    setattr(decode, name, MagicMock())
latent_moe_runner.LatentMoERunner._k3_latent_moe_tail_op = None
providers.PreparedMla, providers.BalancedMla = latent_attention, MagicMock()
decode.SharedFront, decode.PreparedMoE = lambda module, *_, **__: module, Moe
providers.DecodeProjection, providers.PreparedOproj = projection, output_projection
decode.PreparedAttnRes = SimpleNamespace(for_target=attention_residual)
decode.PreparedDenseMLP = lambda mlp, *_: provider(lambda x, out: out.copy_(mlp(x)))
decode.PreparedEmbedding = lambda table, *_: provider(lambda ids, out: table(ids))
# The model has 12 heads: those of one rank in eight, or of two in sixteen.
decode.get_tp_group = lambda: SimpleNamespace(
    world_size=8 * get_tp_group().world_size, rank_in_group=0, device_group=None
)
decode.current_platform = SimpleNamespace(current_device=lambda: "cpu")
prepared.executable, prepared.to_cute, prepared.stream = lambda *_: kda_kernel, lambda x, _: x, lambda _: None
model.specialized_decode_config = decode_config
torch.cuda.is_current_stream_capturing = lambda: True
if os.environ.get("RIG_K3_LAYERS"):
    mla.MultiHeadLatentAttention.bind_kv_cache = bind_fp8_cache
    stand_ins.LatentAttention.get_supported_kernel_block_sizes = staticmethod(lambda *_, **__: [64])
    if importlib.util.find_spec("warpsmith_vllm"):
        load_general_plugins()
        from warpsmith_vllm.models.kimi_k3.vllm.model import KimiK3

        KimiK3.cache_was_bound = with_drafter_streams(KimiK3.cache_was_bound)

if __name__ == "__main__":
    generate.main()
