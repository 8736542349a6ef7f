"""What a model's configuration must say for our kernels to be compiled for it."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic

from warpsmith.errors import InputError
from warpsmith.files import read_text
from warpsmith.schema import line_of


class ModelShape(pydantic.BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The fields of a model's config.json that our kernels are compiled for. The defaults are Kimi K3's."""

    hidden_size: pydantic.PositiveInt = 7168
    num_hidden_layers: pydantic.PositiveInt = 93
    attn_res_block_size: pydantic.PositiveInt = 12
    rms_norm_eps: float = 1e-5
    num_heads: pydantic.PositiveInt = 96
    head_dim: int = 128
    short_conv_kernel_size: int = 4
    gate_lower_bound: float | None = -5.0
    use_full_rank_gate: bool | None = True
    # Only the kernels of a whole layer depend on the rest.
    kda_layers: tuple[int, ...] | None = tuple(number for number in range(1, 93) if number % 4)
    """Counted from 1. The others are MLA."""
    first_k_dense_replace: int | None = 1
    num_attention_heads: int | None = 96
    q_lora_rank: int | None = 1536
    kv_lora_rank: int | None = 512
    qk_nope_head_dim: int | None = 128
    qk_rope_head_dim: int | None = 64
    v_head_dim: int | None = 128
    num_experts: int | None = 896
    num_experts_per_token: int | None = 16
    num_shared_experts: int | None = 2
    moe_intermediate_size: int | None = 3072
    routed_expert_hidden_size: int | None = 3584

    @classmethod
    def from_config(cls, config: Mapping[str, Any], source: str = "") -> "ModelShape":
        """Raises ValueError if it is not the configuration of a model like K3, with the lines in `source`."""
        text = config.get("text_config") or config
        if not isinstance(text, Mapping) or not isinstance(text.get("linear_attn_config"), Mapping):
            raise ValueError("it has no linear_attn_config, so it is not a Kimi K3 model")
        fields = {**text, **text["linear_attn_config"]}
        fields["head_dim"] = text["linear_attn_config"].get("head_dim")
        try:
            return cls.model_validate({name: fields.get(name) for name in cls.model_fields})
        except pydantic.ValidationError as error:
            problems = []
            for each in error.errors():
                key = json.dumps(name := each["loc"][0])
                where = f" (line {line_of(source, [key])})" if key in source else ""
                problems.append(f"{name} is {each['input']!r}{where}: {each['msg']}")
            raise ValueError("; ".join(problems)) from None

    @classmethod
    def from_file(cls, path: Path) -> "ModelShape":
        path = path / "config.json" if path.is_dir() else path
        text = read_text(path)
        try:
            return cls.from_config(dict(json.loads(text)), text)
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}: {error}") from None

    def differences(self, other: "ModelShape", names: Iterable[str]) -> list[str]:
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in names}
        return [f"{name} is {own}, not {wanted}" for name, (own, wanted) in pairs.items() if own != wanted]
