"""Where vLLM keeps the weights of a layer's projections and MoE, and whether they are as the contracts say."""

from typing import Any

import torch

from warpsmith.models.kimi_k3.shapes import EXPERTS, HIDDEN, LATENT

Tensor = torch.Tensor


def misfit(name: str, weight: Tensor, *shape: int, dtype: torch.dtype = torch.bfloat16) -> str | None:
    if weight.dtype == dtype and weight.shape == shape and weight.is_contiguous():
        return None
    return f"{name} is not a contiguous {dtype} tensor of {shape}"


def input_projection(attention: Any) -> Tensor:
    """Of KDA, MLA or the drafter's MLA."""
    own = getattr(attention, "in_proj_qkvgfab", None) or attention.fused_qkv_a_g_proj or attention.fused_qkv_a_proj
    return own.weight


def residual(norm: Any, direction: Any, output_norm: Any) -> dict[str, Tensor]:
    return {"norm_weight": norm.weight, "qk_weight": direction.weight, "output_weight": output_norm.weight}


class Moe:
    """By the contracts' names. Each is a view, so a weight reload shows through."""

    def __init__(self, moe: Any, rank: int, ranks: int) -> None:
        self._moe, self._ranks, routed = moe, ranks, moe.experts.routed_experts
        self.router = moe.gate.weight
        self.front = {
            "w_router": self.router.chunk(ranks)[rank],
            "bias": moe.gate.e_score_correction_bias,
            "w_down": moe.routed_expert_down_proj.weight.chunk(ranks)[rank],
            "w_gate_up": moe.shared_experts.gate_up_proj.weight,
            "w_shared": moe.shared_experts.down_proj.weight,
        }
        self.experts = {
            "w13": routed.w13_weight.view(torch.uint8),
            "w2": routed.w2_weight.view(torch.uint8),
            "w13_scales": routed.w13_weight_scale.view(torch.uint8).view(-1),
            "w2_scales": routed.w2_weight_scale.view(torch.uint8).view(-1),
        }
        self.tail = {
            "latent_norm": moe.routed_expert_norm.weight,
            "w_up": moe.routed_expert_up_proj.weight.chunk(ranks)[rank],
        }

    def obstacle(self, width: int, padded: int) -> str | None:
        if self._moe.routed_scaling_factor != 1 or not self._moe.moe_renormalize:
            return "expert shares that do not add up to 1 are not verified"
        shapes = {
            "w_router": (EXPERTS // self._ranks, HIDDEN),
            "bias": (EXPERTS,),
            "w_down": (LATENT // self._ranks, HIDDEN),
            "w_gate_up": (4 * width, HIDDEN),
            "w_shared": (HIDDEN, 2 * width),
            "w13": (EXPERTS, 2 * padded, LATENT // 2),
            "w2": (EXPERTS, LATENT, padded // 2),
            "w13_scales": (EXPERTS * 2 * padded * LATENT // 32,),
            "w2_scales": (EXPERTS * padded * LATENT // 32,),
            "latent_norm": (LATENT,),
            "w_up": (HIDDEN // self._ranks, LATENT),
        }
        types = {"bias": torch.float32, **dict.fromkeys(self.experts, torch.uint8)}
        problems = (
            misfit(f"the MoE's {name}", weight, *shapes[name], dtype=types.get(name, torch.bfloat16))
            for name, weight in (self.front | self.experts | self.tail).items()
        )
        return next(filter(None, problems), None)
