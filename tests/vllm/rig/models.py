"""Small K3 configurations. `randomize` gives their weights trained-looking scales, which dummy weights lack."""

import json
import zlib

import torch

LIVE_EXPERTS = slice(3, None, 56)
"""Of 896. The router's bias picks these 16, so the others are never filled, and take no memory."""
K3_LAYERS = {
    "q_lora_rank": 1536,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "moe_intermediate_size": 384,
    "routed_expert_hidden_size": 3584,
}
"""With 12 heads, each of two ranks has K3's shapes of TP16."""


def write_config(folder, hidden, heads, layers, dense_layers, **others):
    """The last layer is MLA and the others KDA."""
    config = {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "dtype": "bfloat16",
        "vocab_size": 128,
        "max_position_embeddings": 128,
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "attn_res_block_size": 2,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "intermediate_size": 64,
        "first_k_dense_replace": dense_layers,
        # Every expert is chosen, so that no near-tie in the router can flip.
        "num_experts": 4,
        "num_experts_per_token": 4,
        "num_shared_experts": 2,
        "moe_intermediate_size": 64,
        "routed_expert_hidden_size": 128,
        "latent_moe_use_norm": True,
        "num_attention_heads": heads,
        "q_lora_rank": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "mla_use_output_gate": True,
        "linear_attn_config": {
            "kda_layers": list(range(1, layers)),
            "full_attn_layers": [layers],
            "num_heads": heads,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | others))
    return folder


def write_drafter(folder, vocabulary, layers):
    """A DSpark drafter for a model of two layers or more. Each of two ranks has the shapes of TP16."""
    config = {
        "architectures": ["K3DSparkModel"],
        "model_type": "k3_dspark",
        "dtype": "bfloat16",
        "vocab_size": vocabulary,
        "max_position_embeddings": 128,
        "hidden_size": 7168,
        "num_hidden_layers": layers,
        "rms_norm_eps": 1e-5,
        "intermediate_size": 1792,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "q_lora_rank": 1536,
        "target_hidden_size": 7168,
        "target_layer_ids": [0],
        "num_target_layers": 1,
        "markov_rank": 256,
        "mask_token_id": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


_SHARDED = ("conv1d", "f_b_proj", "o_proj", "A_log", "dt_bias", "q_b_proj", "kv_b_proj", "shared_experts", "w13", "w2_")
_SHARDED_FOR_DRAFTS = ("lm_head", "embed_tokens", "mlp.gate_up_proj", "mlp.down_proj", "context_proj")
"""Only in the models with a drafter, whose ranks must not offer the same logits."""


def _fill_experts(name, live, rng):
    """MXFP4, with 192 channels of the 256 in use."""
    low, high = (0, 256) if "scale" not in name else (119, 122) if "w13" in name else (121, 124)
    live.copy_(torch.randint(low, high, live.shape, generator=rng, dtype=torch.uint8))
    if "scale" not in name:
        (live[:, 384:] if "w13" in name else live[:, :, 96:]).zero_()


@torch.no_grad()
def randomize(model, **_):
    from vllm.distributed import get_tensor_model_parallel_rank

    for name, weight in model.named_parameters():
        sharded = any(part in name for part in _SHARDED + _SHARDED_FOR_DRAFTS * (model.config.vocab_size > 128))
        seed = zlib.crc32(name.encode()) + sharded * get_tensor_model_parallel_rank()
        rng = torch.Generator().manual_seed(seed)
        if weight.dtype == torch.uint8:
            _fill_experts(name, weight[LIVE_EXPERTS], rng)
            continue
        noise = torch.randn(weight.shape, generator=rng)
        if "correction_bias" in name and len(weight) == 896:
            weight.copy_(noise / 50)[LIVE_EXPERTS] += 2
        elif "norm" in name:
            weight.copy_(1 + noise / 5)
        elif weight.ndim == 1:
            weight.copy_(noise / 2 - 2 * ("dt_bias" in name))
        else:
            weight.copy_(noise if "embed" in name else noise * weight.shape[-1] ** -0.5)
        weight.copy_(weight.bfloat16())  # so that a float32 engine has the same model


def write_tokenizer(folder):
    """A token for each of 127 words, and one for all the others."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"unknown": 0} | {f"w{i}": i for i in range(1, 128)}, "unknown"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return folder
