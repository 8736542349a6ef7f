"""The fields of Kimi K3's config.json that our kernels are compiled for."""

from collections.abc import Mapping
from typing import Any

import pydantic

from warpsmith.export.runtime.config import ModelConfig
from warpsmith.models.kimi_k3 import shapes


class K3Config(ModelConfig, frozen=True):
    hidden_size: pydantic.PositiveInt = shapes.HIDDEN
    num_hidden_layers: pydantic.PositiveInt = shapes.NUM_LAYERS
    attn_res_block_size: pydantic.PositiveInt = shapes.LAYERS_PER_BLOCK
    rms_norm_eps: float = shapes.EPS
    num_heads: pydantic.PositiveInt = shapes.HEADS
    head_dim: int = shapes.KDA_DIM
    short_conv_kernel_size: int = 4
    gate_lower_bound: float | None = -5.0
    use_full_rank_gate: bool | None = True
    # Only the kernels of a whole layer depend on the rest.
    kda_layers: tuple[int, ...] | None = tuple(number for number in range(1, shapes.NUM_LAYERS) if number % 4)
    """Counted from 1. The others are MLA."""
    first_k_dense_replace: int | None = 1
    intermediate_size: int | None = shapes.DENSE_WIDTH
    num_attention_heads: int | None = shapes.HEADS
    q_lora_rank: int | None = shapes.Q_RANK
    kv_lora_rank: int | None = shapes.KV_RANK
    qk_nope_head_dim: int | None = shapes.NOPE
    qk_rope_head_dim: int | None = shapes.ROPE
    v_head_dim: int | None = shapes.VALUE
    num_experts: int | None = shapes.EXPERTS
    num_experts_per_token: int | None = shapes.TOP
    num_shared_experts: int | None = shapes.SHARED_EXPERTS
    moe_intermediate_size: int | None = shapes.EXPERT_WIDTH
    routed_expert_hidden_size: int | None = shapes.LATENT
    vocab_size: int | None = shapes.VOCABULARY
    """Only the kernels that draw and verify drafts depend on it."""

    @classmethod
    def values_in(cls, text_config: Any) -> Mapping[str, Any]:
        if not isinstance(text_config, Mapping) or not isinstance(
            kda := text_config.get("linear_attn_config"), Mapping
        ):
            raise ValueError("it has no linear_attn_config, so it is not a Kimi K3 model")
        return {**text_config, **kda, "head_dim": kda.get("head_dim")}
