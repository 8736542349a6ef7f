"""What an export is built for, and the kernel variants that such a deployment calls."""

import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from warpsmith.errors import InputError
from warpsmith.files import read_text

VLLM_VERSION = "0.35.0"
MAX_ROWS = 64
CAPTURE_SIZES = (1, 2, 4, *range(8, MAX_ROWS + 1, 8))
"""The row counts that vLLM captures graphs for by default, and pads each step to."""
ATTN_RES, KDA = TARGETS = ("attn_res", "kda_decode")
Dims = dict[str, int]


class ModelShape(pydantic.BaseModel, frozen=True, extra="forbid"):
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

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "ModelShape":
        """Raises ValueError if it is not the configuration of a model like K3."""
        text = config.get("text_config") or config
        if not isinstance(text, Mapping) or not isinstance(text.get("linear_attn_config"), Mapping):
            raise ValueError("it has no linear_attn_config, so it is not a Kimi K3 model")
        fields = {**text, **text["linear_attn_config"]}
        fields["head_dim"] = text["linear_attn_config"].get("head_dim")
        try:
            return cls.model_validate({name: fields.get(name) for name in cls.model_fields})
        except pydantic.ValidationError as error:
            raise ValueError(
                "; ".join(f"{e['loc'][0]} is {e['input']!r}: {e['msg']}" for e in error.errors())
            ) from None

    @classmethod
    def from_file(cls, path: Path) -> "ModelShape":
        path = path / "config.json" if path.is_dir() else path
        text = read_text(path)
        try:
            return cls.from_config(dict(json.loads(text)))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path}: {error}") from None


class Step(NamedTuple):
    """A decode step: one token for each request, or as many as a speculative verify has."""

    requests: int
    tokens: int = 1

    @property
    def rows(self) -> int:
        return self.requests * self.tokens


def choice_name(target: str, step: Step) -> str:
    """The plugin uses all the variants under one name, or none of them."""
    return f"{target}:{step.requests}x{step.tokens}" if target == KDA else f"{target}:{step.rows}"


class Deployment(pydantic.BaseModel, frozen=True, extra="forbid"):
    gpu: str
    arch: str
    tp: pydantic.PositiveInt
    drafts: int = pydantic.Field(ge=0, le=7)
    rows: tuple[int, ...]
    model: ModelShape

    def steps(self) -> list[Step]:
        verified = self.drafts + 1
        verifies = [Step(rows // verified, verified) for rows in self.rows if self.drafts and rows % verified == 0]
        return [*map(Step, self.rows), *verifies]

    def variants(self, target: str) -> list[Dims]:
        if target == KDA:
            return [self.kda_dims(step) for step in self.steps()]
        calls: dict[tuple[int, int, bool], None] = {}
        for layer in range(self.model.num_hidden_layers):
            saved, writes = math.ceil(layer / (size := self.model.attn_res_block_size)), layer % size == 0
            calls[saved, saved if writes else -1, layer > 0] = calls[saved + writes, -1, not writes] = None
        return [self.attn_res_dims(rows, *call) for rows in self.rows for call in calls]

    def kda_dims(self, step: Step) -> Dims:
        return {"heads": self.model.num_heads // self.tp, **step._asdict(), "rows": step.rows}

    def attn_res_dims(self, rows: int, num_blocks: int, write_index: int, has_delta: bool) -> Dims:
        call = {"num_blocks": num_blocks, "write_index": write_index, "has_delta": int(has_delta), "output_norm": 1}
        return {"hidden": self.model.hidden_size, "rows": rows, **call}

    def misfits(self, target: str) -> list[str]:
        """Where the model differs from what the target's contract describes."""
        model = self.model
        fixed = ("head_dim", "short_conv_kernel_size", "gate_lower_bound", "use_full_rank_gate")
        problems = [
            f"{name} is {getattr(model, name)}, not {getattr(ModelShape(), name)}"
            for name in (fixed if target == KDA else ("rms_norm_eps",))
            if getattr(model, name) != getattr(ModelShape(), name)
        ]
        if target == KDA and model.num_heads % self.tp:
            problems.append(f"{model.num_heads} heads do not divide among {self.tp} ranks")
        if target == ATTN_RES and model.num_hidden_layers > 8 * model.attn_res_block_size:
            problems.append("the model saves more than 8 residual blocks")
        if target == ATTN_RES and model.hidden_size % 256:
            problems.append(f"hidden_size is {model.hidden_size}, which is no multiple of 256")
        return [f"{target}: {problem}" for problem in problems]


def default_rows(drafts: int, capture_sizes: Iterable[int] = CAPTURE_SIZES) -> tuple[int, ...]:
    """With speculation, vLLM rounds each capture size up to whole requests."""
    rounded = {size + -size % (drafts + 1) for size in capture_sizes}
    return tuple(sorted(rows for rows in rounded if rows <= MAX_ROWS))
