"""What an export is built for, and the kernel variants that such a deployment calls."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import pydantic

from warpsmith.models.kimi_k3.config import ModelShape

VLLM_VERSION = "0.35.0"
MAX_ROWS = 64
_BLACKWELL_REQUESTS = (*range(1, 7), *range(8, 16, 2), *range(16, 48, 4), *range(48, MAX_ROWS + 1, 8))
_HOPPER_ROWS = (1, 2, 4, *range(8, MAX_ROWS + 1, 8))
ATTN_RES, KDA = STOCK_TARGETS = ("attn_res", "kda_decode")
"""They fit models of other sizes too, and have seams on vLLM's stock path."""
PROJECTION, MLA = "projection", "mla_decode"
OPROJ, FRONT, EXPERTS, TAIL = COUPLED = ("oproj_allreduce", "moe_front", "moe_experts", "moe_tail")
"""vLLM's counterparts hand their results on in mailboxes, so they can be replaced only together."""
LAYER_STEPS = (PROJECTION, KDA, MLA, *COUPLED)
KDA_LAYER, MLA_LAYER = WHOLE_LAYERS = ("kda_layer", "mla_layer")
TARGETS = (ATTN_RES, *LAYER_STEPS, *WHOLE_LAYERS)
LAYERS = "layers"
"""The seam that runs every layer on our kernels."""
Dims = dict[str, int]

_KDA_FIELDS = ("head_dim", "short_conv_kernel_size", "gate_lower_bound", "use_full_rank_gate")
_LAYER_FIELDS = (
    "hidden_size", "rms_norm_eps", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim",
    "num_experts", "num_experts_per_token", "num_shared_experts", "routed_expert_hidden_size",
)  # fmt: skip
_SHARDED_FIELDS = ("num_heads", "num_attention_heads", "moe_intermediate_size")


class Step(NamedTuple):
    """A decode step: one token for each request, or as many as a speculative verify has."""

    requests: int
    tokens: int = 1

    @property
    def rows(self) -> int:
        return self.requests * self.tokens


def choice_name(seam: str, step: Step) -> str:
    """The plugin uses all the variants under one name, or none of them."""
    return f"{seam}:{step.rows}" if seam in (ATTN_RES, PROJECTION) else f"{seam}:{step.requests}x{step.tokens}"


def seams_of(targets: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(LAYERS if target in (*COUPLED, *WHOLE_LAYERS) else target for target in targets))


class Deployment(pydantic.BaseModel, frozen=True, extra="forbid"):
    gpu: str
    arch: str
    sms: int | None = None
    """That its kernels were compiled for. The first format did not say."""
    tp: pydantic.PositiveInt
    drafts: int = pydantic.Field(ge=0, le=7)
    rows: tuple[int, ...]
    model: ModelShape

    def steps(self) -> list[Step]:
        verified = self.drafts + 1
        verifies = [Step(rows // verified, verified) for rows in self.rows if self.drafts and rows % verified == 0]
        return [*map(Step, self.rows), *verifies]

    def variants(self, target: str) -> list[Dims]:
        layers = range(self.model.num_hidden_layers)
        if target == KDA:
            found = [self.kda_dims(step) for step in self.steps()]
        elif target == ATTN_RES:
            found = [self.attn_res_dims(rows, *call) for rows in self.rows for i in layers for call in self._mixes(i)]
        else:
            calls = (call for step in self.steps() for i in layers for call in self.layer_calls(i, step).items())
            found = [dims for name, dims in calls if name == target]
        return list({tuple(dims.items()): dims for dims in found}.values())

    def kda_dims(self, step: Step) -> Dims:
        return {"heads": self.model.num_heads // self.tp, **step._asdict(), "rows": step.rows}

    def mla_dims(self, step: Step) -> Dims:
        return self.kda_dims(step) | {"fp8": 1}  # the only cache that `latency_specialized` takes

    def attn_res_dims(self, rows: int, num_blocks: int, write_index: int, has_delta: bool) -> Dims:
        call = {"num_blocks": num_blocks, "write_index": write_index, "has_delta": int(has_delta), "output_norm": 1}
        return {"hidden": self.model.hidden_size, "rows": rows, **call}

    def layer_calls(self, layer: int, step: Step) -> dict[str, Dims]:
        """By target: the steps of that layer in their order, and then the layer as a whole, unless it is dense."""
        model, rows, is_kda = self.model, step.rows, layer + 1 in (self.model.kda_layers or ())
        heads, size = model.num_heads // self.tp, model.attn_res_block_size
        saved, next_saves = layer // size + 1, (layer + 1) % size == 0 and layer + 1 < model.num_hidden_layers
        projected = 513 * heads + 128 + -heads % 16 if is_kda else 2112 + 128 * heads
        place = {"num_blocks": saved, "has_prefix": int(layer % size > 0), "write_index": saved if next_saves else -1}
        group = {"ranks": self.tp, "rows": rows}
        calls = {PROJECTION: {"rows": rows, "n": projected, "k": model.hidden_size}}
        calls |= {KDA: self.kda_dims(step)} if is_kda else {MLA: self.mla_dims(step)}
        calls[OPROJ] = {**group, "k": 128 * heads, **place, "write_index": -1}
        if layer >= (model.first_k_dense_replace or 0):
            width = (model.moe_intermediate_size or 0) // self.tp
            calls[FRONT] = {**group, "shared_width": 2 * width}
            calls[EXPERTS] = {"rows": rows, "experts": 896, "width": width, "padded": max(width, 256)}
            calls[TAIL] = {**group, **place, "has_prefix": 1}
            calls[KDA_LAYER if is_kda else MLA_LAYER] = {**group, **step._asdict(), **place}
        return calls

    def misfits(self, target: str) -> list[str]:
        """Where the model differs from what the target's contract describes."""
        model, k3, problems = self.model, ModelShape(), []
        if target != ATTN_RES:
            problems += model.differences(k3, _KDA_FIELDS)
        if target != KDA and model.num_hidden_layers > 8 * model.attn_res_block_size:
            problems.append("the model saves more than 8 residual blocks")
        if target == KDA and model.num_heads % self.tp:
            problems.append(f"{model.num_heads} heads do not divide among {self.tp} ranks")
        if target == ATTN_RES:
            problems += model.differences(k3, ["rms_norm_eps"])
            if model.hidden_size % 256:
                problems.append(f"hidden_size is {model.hidden_size}, which is no multiple of 256")
        if target not in STOCK_TARGETS:
            problems += self._layer_misfits()
        return [f"{target}: {problem}" for problem in problems]

    def _layer_misfits(self) -> list[str]:
        if self.tp not in (2, 8, 16):
            return [f"it needs TP8 or TP16, not TP{self.tp}"]
        k3 = ModelShape()
        if self.tp == 2:  # a model that gives each of two ranks the shapes of TP16, as the contracts' quick cases do
            k3 = k3.model_copy(update={name: getattr(k3, name) // 8 for name in _SHARDED_FIELDS})
        unlisted = ["the configuration lists no kda_layers"] * (self.model.kda_layers is None)
        return self.model.differences(k3, (*_LAYER_FIELDS, *_SHARDED_FIELDS)) + unlisted

    def _mixes(self, layer: int) -> list[tuple[int, int, bool]]:
        """A layer's two attention residuals on the stock path: saved blocks, write index, and whether it adds."""
        saved, writes = math.ceil(layer / (size := self.model.attn_res_block_size)), layer % size == 0
        return [(saved, saved if writes else -1, layer > 0), (saved + writes, -1, not writes)]


def default_rows(drafts: int, arch: str) -> tuple[int, ...]:
    """Of the decode graphs that vLLM captures by default, and pads each step to.

    On Blackwell it counts them in requests. On Hopper it rounds row counts up to whole requests, and with speculation
    adds the same numbers of requests.
    """
    tokens = drafts + 1
    requests = (
        _BLACKWELL_REQUESTS if arch.startswith("sm_10") else (*_HOPPER_ROWS, *(-(-n // tokens) for n in _HOPPER_ROWS))
    )
    return tuple(sorted({count * tokens for count in requests if count * tokens <= MAX_ROWS}))
