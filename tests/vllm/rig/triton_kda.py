"""A KDA step by vLLM's own Triton kernels, in the order that its layer calls them."""

import torch
from vllm.models.kimi_k3.nvidia import kda
from vllm.models.kimi_k3.nvidia.ops.third_party.kda import fused_recurrent_kda, fused_recurrent_kda_packed_decode
from vllm.third_party.flash_linear_attention.ops.kda import rms_norm_gated

from rig import stand_ins  # noqa: F401


def step(qkv, taps, conv_state, f_a, b, a_log, dt_bias, slots, state, z, norm_weight, w_fb, accepted=None):
    """`taps` is [3, 4, P] and `conv_state` [slots, 3P, window]. With `accepted`, it is a speculative verify."""
    rows, heads = b.shape
    gates = {"raw_g": (f_a @ w_fb.T).view(1, rows, heads, -1), "raw_beta": b[None], "A_log": a_log, "dt_bias": dt_bias}
    gates |= {"lower_bound": -5.0, "initial_state": state}
    conv = {"weight": taps.mT.flatten(0, 1).contiguous(), "activation": "silu", "out": torch.zeros_like(qkv)}
    if accepted is None:
        mixed = kda.causal_conv1d_update(qkv, conv_state, conv_state_indices=slots, **conv)
        o, _ = fused_recurrent_kda_packed_decode(mixed_qkv=mixed, state_indices=slots, **gates)
    else:
        starts = torch.arange(0, rows + 1, slots.shape[1], dtype=torch.int32)
        mixed = kda.causal_conv1d_update(
            qkv,
            conv_state,
            conv_state_indices=slots[:, 0],
            num_accepted_tokens=accepted,
            query_start_loc=starts,
            max_query_len=slots.shape[1],
            **conv,
        )
        q, k, v = mixed.unflatten(1, (3, heads, -1))[None].unbind(2)
        o, _ = fused_recurrent_kda(
            q=q, k=k, v=v, cu_seqlens=starts, ssm_state_indices=slots, num_accepted_tokens=accepted, **gates
        )
    return rms_norm_gated(o, z.reshape(o.shape), norm_weight, None, activation="sigmoid", eps=1e-5).view(rows, -1)
