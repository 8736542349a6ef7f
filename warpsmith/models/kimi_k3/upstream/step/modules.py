"""What vLLM's launchers read of one rank's modules, with every weight zero but those that decide the routing."""

import math
from types import SimpleNamespace
from typing import Any

import torch

from warpsmith.evaluators.timing.capture import Capture
from warpsmith.models.kimi_k3 import shapes
from warpsmith.models.kimi_k3.shapes import EPS, EXPERTS, HIDDEN, KDA_DIM, LATENT
from warpsmith.models.kimi_k3.upstream.step.imports import DEVICE

BETA, LINEAR_BETA = 4.0, 25.0
F32, I32, U8 = torch.float32, torch.int32, torch.uint8


def indices(*shape: int, first: int = 0, dtype: torch.dtype = I32) -> torch.Tensor:
    return (first + torch.arange(math.prod(shape), dtype=dtype)).view(shape).to(DEVICE)


def full(value: float, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.full(shape, value, dtype=dtype, device=DEVICE)


class Modules:
    def __init__(self, capture: Capture, tp: int, requests: int = 1, tokens: int = 1, context: int = 0) -> None:
        self._capture, self.tp, self.heads = capture, tp, shapes.HEADS // tp
        self._requests, self._tokens, self._context = requests, tokens, max(context, tokens)
        self._pages = 2 * math.ceil(self._context / (2 * shapes.PAGE))  # its kernels read them in pairs

    def linear(self, *shape: int, dtype: torch.dtype = torch.bfloat16, **more: Any) -> Any:
        return SimpleNamespace(weight=self._capture.weight(*shape, dtype=dtype), **more)

    def norm(self, width: int = HIDDEN) -> Any:
        return SimpleNamespace(weight=self._capture.weight(width).fill_(1), variance_epsilon=EPS, eps=EPS)

    def residual(self, saved: int, saves: bool) -> Any:
        """A layer's two attention residuals. `saved` blocks are there before it."""
        return SimpleNamespace(
            **{
                name: self.norm()
                for name in ("self_attention_res_norm", "mlp_res_norm", "input_layernorm", "post_attention_layernorm")
            },
            **{name: self.linear(1, HIDDEN) for name in ("self_attention_res_proj", "mlp_res_proj")},
            prev_valid_blocks=saved,
            is_block_write_layer=saves,
            block_write_idx=saved,
        )

    def kda(self, conv_dtype: torch.dtype = torch.bfloat16) -> Any:
        capture, width, slots = self._capture, KDA_DIM * self.heads, 1 + self._requests * self._tokens
        return SimpleNamespace(
            in_proj_qkvgfab=self.linear(shapes.kda_projection_width(self.heads), HIDDEN),
            conv1d=self.linear(3 * width, 1, 4, dtype=F32, bias=None),
            f_b_proj=self.linear(width, KDA_DIM),
            A_log=capture.weight(self.heads, dtype=F32),
            dt_bias=capture.weight(width, dtype=F32),
            gate_lower_bound=-5.0,
            o_norm=self.norm(KDA_DIM),
            o_proj=self.linear(HIDDEN, width),
            kv_cache=(
                capture.state(slots, self._tokens + 2, 3 * width, dtype=conv_dtype),
                capture.state(slots, self.heads, KDA_DIM, KDA_DIM, dtype=F32),
            ),
        )

    def mla(self) -> Any:
        capture, heads = self._capture, self.heads
        return SimpleNamespace(
            fused_qkv_a_g_proj=self.linear(shapes.mla_projection_width(heads), HIDDEN),
            q_a_layernorm=self.norm(shapes.Q_RANK),
            kv_a_layernorm=self.norm(shapes.KV_RANK),
            q_b_proj=self.linear(shapes.QUERY * heads, shapes.Q_RANK),
            W_UK_T=capture.weight(heads, shapes.NOPE, shapes.KV_RANK),
            W_UV=capture.weight(heads, shapes.VALUE, shapes.KV_RANK).mT,
            o_proj=self.linear(HIDDEN, shapes.VALUE * heads),
            kv_cache=capture.state(self._requests * self._pages, shapes.PAGE, shapes.ENTRY, dtype=torch.float8_e4m3fn),
            **{f"_{name}_scale_inv": full(1, 1, dtype=F32) for name in "qk"},
            **{f"_{name}_scale_float": 1.0 for name in "qk"},
            scale=shapes.QUERY**-0.5,
            rms_norm_eps=EPS,
            num_local_heads=heads,
            layer_name="mla",
        )

    def dense(self) -> Any:
        return self._mlp(shapes.DENSE_WIDTH // self.tp)

    def moe(self) -> Any:
        weight, padded = self._capture.weight, max(shapes.EXPERT_WIDTH // self.tp, 256)
        routed = SimpleNamespace(
            w13_weight=weight(EXPERTS, 2 * padded, LATENT // 2, dtype=U8),
            w13_weight_scale=weight(EXPERTS, 2 * padded, LATENT // 32, dtype=U8),
            w2_weight=weight(EXPERTS, LATENT, padded // 2, dtype=U8),
            w2_weight_scale=weight(EXPERTS, LATENT, padded // 32, dtype=U8),
        )
        return SimpleNamespace(
            gate=self.linear(EXPERTS, HIDDEN, e_score_correction_bias=weight(EXPERTS, dtype=F32)),
            routed_expert_down_proj=self.linear(LATENT, HIDDEN),
            routed_expert_norm=self.norm(LATENT),
            routed_expert_up_proj=self.linear(HIDDEN, LATENT),
            shared_experts=self._mlp(shapes.SHARED_EXPERTS * shapes.EXPERT_WIDTH // self.tp),
            experts=SimpleNamespace(routed_experts=routed),
            routed_scaling_factor=1.0,
            moe_renormalize=True,
        )

    def metadata(self) -> Any:
        """Of both kinds of attention. `slots` are those of the new tokens in MLA's cache."""
        requests, tokens = self._requests, self._tokens
        lengths, last = (
            full(self._context, requests, dtype=I32),
            indices(tokens, first=self._context - tokens, dtype=torch.int64),
        )
        return SimpleNamespace(
            spec_state_indices_tensor=indices(requests, tokens, first=1),
            non_spec_state_indices_tensor=indices(requests, first=1),
            num_accepted_tokens=full(1, requests, dtype=I32),
            decode=SimpleNamespace(block_table=indices(requests, self._pages), seq_lens=lengths, dcp_tot_seq_lens=None),
            slots=(indices(requests, 1) * self._pages * shapes.PAGE + last).flatten(),
        )

    def _mlp(self, width: int) -> Any:
        return SimpleNamespace(
            gate_up_proj=self.linear(2 * width, HIDDEN),
            down_proj=self.linear(HIDDEN, width, reduce_results=True),
            act_fn=SimpleNamespace(beta=BETA, linear_beta=LINEAR_BETA),
        )
