"""As rig.generate, under `latency_specialized`.

Upstream's executor, its plan, its layer loop and its KDA provider run as they are. Only what needs a
GPU is replaced: each compiled kernel by the stock module that does its job, and the mailboxes by mocks.
"""

from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from vllm.models.kimi_k3.nvidia import model
from vllm.models.kimi_k3.nvidia.specialized_decode.cutedsl.kda import prepared
from vllm.models.kimi_k3.nvidia.specialized_decode.runtime import DecodeConfig, decode, providers

from rig import generate, triton_kda

LAYER_INPUT = {}


def provider(run):
    return SimpleNamespace(run=run)


def projection(weight, *_):
    def run(x, out):
        LAYER_INPUT["x"] = x.clone()
        return out.copy_(x @ weight.T)

    return provider(run)


def kda_kernel(qkv, taps, _bias, conv_state, f_a, b, a_log, dt_bias, slots, state, out, z, norm_weight, *others):
    out.copy_(
        triton_kda.step(qkv, taps, conv_state, f_a, b, a_log, dt_bias, slots, state, z, norm_weight, *others[3:-1])
    )


def output_projection(layer, _mailbox, _batches, is_mla, *_):
    def run(local, prefix, blocks, out):
        x = LAYER_INPUT["x"]
        attended = layer._run_self_attn(torch.arange(len(x)), x) if is_mla else layer.self_attn.o_proj(local)[0]
        normed, running, _ = layer._post_attn_norm(attended, blocks, prefix)
        prefix.copy_(running)
        out.copy_(normed)

    return provider(run)


def attention_residual(target, final=False, has_delta=True):
    def run(delta, prefix, blocks, out, _aux):
        if final:
            weights = target.output_attn_res_norm.weight, target.output_attn_res_proj.weight[0], target.norm.weight
            return out.copy_(
                model.attn_res(prefix, delta, blocks, *weights, target.num_attn_res_blocks, -1, 1e-5, 1e-5)
            )
        if not has_delta:
            prefix.copy_(delta)
        return out.copy_(target._pre_attn_norm(delta if has_delta else None, blocks, prefix)[0])

    return provider(run)


def decode_config(config):
    tokens = 1 + config.num_speculative_tokens
    return DecodeConfig(max_context=64, dcp=1, q=tokens, capture_sizes=(1, 2, 3))


for name in ("PrefetchController", "MoEScratch", "OprojMailbox", "MoeTailBox", "TwoShot", "small_batch_chain",
             "install_logits_gather"):  # fmt: skip
    setattr(decode, name, MagicMock())
providers.PreparedMla, providers.BalancedMla = MagicMock(), MagicMock()
providers.DecodeProjection, providers.PreparedOproj = projection, output_projection
decode.PreparedAttnRes = SimpleNamespace(for_target=attention_residual)
decode.PreparedDenseMLP = lambda mlp, *_: provider(lambda x, out: out.copy_(mlp(x)))
decode.PreparedEmbedding = lambda table, *_: provider(lambda ids, out: table(ids))
# The model has the 12 heads of one rank in eight.
decode.get_tp_group = lambda: SimpleNamespace(world_size=8, rank_in_group=0, device_group=None)
decode.current_platform = SimpleNamespace(current_device=lambda: "cpu")
prepared.executable, prepared.to_cute, prepared.stream = lambda *_: kda_kernel, lambda x, _: x, lambda _: None
model.specialized_decode_config = decode_config
torch.cuda.is_current_stream_capturing = lambda: True

if __name__ == "__main__":
    generate.main()
