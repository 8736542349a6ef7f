"""The cache that the plugin's start-up check gives an MLA layer."""

from types import SimpleNamespace as Module

import pytest
import torch

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.models.kimi_k3.vllm import mla


def test_its_entries_are_as_large_as_the_layers_own():
    weight = torch.randn(2112 + 128, 7168, generator=torch.Generator().manual_seed(0)).bfloat16() / 7168**0.5
    attention = Module(
        fused_qkv_a_g_proj=Module(weight=weight),
        kv_a_layernorm=Module(weight=torch.full((512,), 0.05)),
        kv_cache=torch.zeros(1, 64, 576, dtype=torch.float8_e4m3fn),
        _k_scale_float=0.25,
    )
    layer = Module(self_attn=attention, input_layernorm=Module(weight=torch.full((7168,), 0.5).bfloat16()))
    stored = mla.TrialCache(layer, DecodeStep(1), max_context=128).cache.float() * 0.25
    sizes = [float(part.square().mean().sqrt()) for part in stored.split(512, -1)]
    assert sizes == pytest.approx([0.05, 0.5], rel=0.05)
