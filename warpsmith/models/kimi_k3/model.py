"""Kimi K3's entry in the registry of models."""

from warpsmith.targets.model import Model

MODEL = Model(
    name="k3",
    title="Kimi K3",
    package="warpsmith.models.kimi_k3",
    kit_targets=("attn_res", "kda_decode"),
    speculative_config={"method": "dspark", "model": "Inferact/Kimi-K3-DSpark"},
    contracts_are_tested=True,
)
