"""Small K3 configurations. `randomize` gives their weights trained-looking scales, which dummy weights lack."""

import json
import zlib

import torch


def write_config(folder, hidden, heads, layers, dense_layers):
    """The last layer is MLA and the others KDA."""
    config = {
        "architectures": ["KimiLinearForCausalLM"], "model_type": "kimi_linear", "dtype": "bfloat16",
        "vocab_size": 128, "max_position_embeddings": 128, "hidden_size": hidden, "num_hidden_layers": layers,
        "head_dim": 128, "rms_norm_eps": 1e-5, "attn_res_block_size": 2,
        "hidden_act": "situ", "activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0,
        "intermediate_size": 64, "first_k_dense_replace": dense_layers,
        # Every expert is chosen, so that no near-tie in the router can flip.
        "num_experts": 4, "num_experts_per_token": 4, "num_shared_experts": 2, "moe_intermediate_size": 64,
        "routed_expert_hidden_size": 128, "latent_moe_use_norm": True,
        "num_attention_heads": heads, "q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "mla_use_nope": True, "mla_use_output_gate": True,
        "linear_attn_config": {
            "kda_layers": list(range(1, layers)), "full_attn_layers": [layers], "num_heads": heads, "head_dim": 128,
            "short_conv_kernel_size": 4, "gate_lower_bound": -5.0, "use_full_rank_gate": True,
        },
    }  # fmt: skip
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@torch.no_grad()
def randomize(model, **_):
    from vllm.distributed import get_tensor_model_parallel_rank

    for name, weight in model.named_parameters():
        sharded = any(part in name for part in ("conv1d", "f_b_proj", "o_proj", "A_log", "dt_bias"))
        seed = zlib.crc32(name.encode()) + sharded * get_tensor_model_parallel_rank()
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(seed))
        if "norm" in name:
            weight.copy_(1 + noise / 5)
        elif weight.ndim == 1:
            weight.copy_(noise / 2 - 2 * ("dt_bias" in name))
        else:
            weight.copy_(noise if "embed" in name else noise * weight.shape[-1] ** -0.5)
