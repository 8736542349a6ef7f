"""Kimi K3's entry in the registry of models."""

from warpsmith.models.kimi_k3.shapes import KDA_LAYERS, MLA_LAYERS, NUM_LAYERS
from warpsmith.targets.model import Model, StepEntry

_MOE_LAYERS = NUM_LAYERS - 1  # the first is dense

MODEL = Model(
    name="k3",
    title="Kimi K3",
    package="warpsmith.models.kimi_k3",
    step=(
        StepEntry("projection", "kda-tp16-8", NUM_LAYERS),  # MLA's is a tenth smaller
        StepEntry("kda_decode", "tp16-1x8", KDA_LAYERS),
        StepEntry("mla_decode", "tp16-1x8-32768", MLA_LAYERS),
        StepEntry("oproj_allreduce", "tp16-8", NUM_LAYERS),
        StepEntry("moe_front", "tp16-8", _MOE_LAYERS),
        StepEntry("moe_experts", "tp16-8", _MOE_LAYERS),
        StepEntry("moe_tail", "tp16-8", _MOE_LAYERS),
    ),
    step_setting="TP16, one request with 7 drafts",
    kit_targets=("attn_res", "kda_decode"),
    speculative_config={"method": "dspark", "model": "Inferact/Kimi-K3-DSpark"},
    contracts_are_tested=True,
)
