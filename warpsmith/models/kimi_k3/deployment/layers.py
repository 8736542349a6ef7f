"""The kernel variants that Kimi K3's layers call, and the seams that they go into."""

import math
from collections.abc import Collection, Iterable
from typing import ClassVar

from warpsmith.export.runtime import deployment
from warpsmith.export.runtime.deployment import DecodeStep, Dims
from warpsmith.models.kimi_k3 import shapes
from warpsmith.models.kimi_k3.config import K3Config

ATTN_RES, KDA = STOCK_TARGETS = ("attn_res", "kda_decode")
"""They fit models of other sizes too, and have seams on vLLM's stock path."""
PROJECTION, MLA = "projection", "mla_decode"
OPROJ, FRONT, EXPERTS, TAIL = COUPLED = ("oproj_allreduce", "moe_front", "moe_experts", "moe_tail")
"""vLLM's counterparts hand their results on in mailboxes, so they can be replaced only together."""
MOE_BLOCK, BLOCK_ROWS = "moe_block", 8
"""It is those four as one, for up to that many rows."""
KDA_BLOCK, BLOCK_HEADS = "kda_block", 6
"""It is the projection, KDA and `moe_block` as one, for one request and that many heads on a rank."""
DENSE_UP = "dense_up"
"""With a second call of the output projection, it is the dense layer's MLP."""
LAYER_STEPS = (PROJECTION, KDA, MLA, *COUPLED)
KDA_LAYER, MLA_LAYER = WHOLE_LAYERS = ("kda_layer", "mla_layer")
LAYERS = "layers"
"""The seam that runs every layer on our kernels."""

_BLOCK_DIMS = ("ranks", "rows", "k", "shared_width", "width", "padded")
_KDA_FIELDS = ("head_dim", "short_conv_kernel_size", "gate_lower_bound", "use_full_rank_gate")
_LAYER_FIELDS = (
    "hidden_size",
    "rms_norm_eps",
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "num_experts",
    "num_experts_per_token",
    "num_shared_experts",
    "routed_expert_hidden_size",
)
_SHARDED_FIELDS = ("num_heads", "num_attention_heads", "moe_intermediate_size")


def layer_targets(chosen: Collection[str]) -> list[str]:
    """That run the layers beside the `chosen` ones. Two stand aside, so that a chosen coupled kernel runs as judged."""
    return [*LAYER_STEPS, *[MOE_BLOCK, DENSE_UP] * {*chosen}.isdisjoint(COUPLED)]


class LayerDeployment(deployment.Deployment, frozen=True):
    TITLE: ClassVar = "Kimi K3"
    ARCHITECTURES: ClassVar = ("KimiLinearForCausalLM", "KimiK3ForConditionalGeneration")
    TARGETS: ClassVar = (ATTN_RES, *LAYER_STEPS, MOE_BLOCK, DENSE_UP, KDA_BLOCK, *WHOLE_LAYERS)
    STEP_TARGETS: ClassVar = (*LAYER_STEPS, MOE_BLOCK, DENSE_UP)

    model: K3Config

    @classmethod
    def default_targets(cls) -> list[str]:
        """A whole layer's built-in kernel only launches these one after another, and `kda_block` is no faster."""
        return [ATTN_RES, *layer_targets(())]

    def fitting_targets(self) -> tuple[list[str], str]:
        if not (misfits := self.misfits(OPROJ)):
            return [name for name in self.default_targets() if not self.misfits(name)], ""
        return list(
            STOCK_TARGETS
        ), f"The kernels of a whole layer do not fit this model, and are left out. {misfits[0]}"

    def runs_under(self, backend: str, target: str) -> bool:
        return target in STOCK_TARGETS if backend == "stock" else target != ATTN_RES

    def companions(self, targets: Iterable[str]) -> list[str]:
        given = list(targets)
        needed = [name for name in layer_targets(given) if name in LAYER_STEPS or not self.misfits(name)]
        return [name for name in needed if name not in given and LAYERS in self.seams_of(given)]

    def seams_of(self, targets: Iterable[str]) -> list[str]:
        together = *COUPLED, MOE_BLOCK, DENSE_UP, KDA_BLOCK, *WHOLE_LAYERS
        return list(dict.fromkeys(LAYERS if target in together else target for target in targets))

    def launches(self, seam: str, target: str) -> bool:
        return target != ATTN_RES if seam == LAYERS else target == seam

    def is_collective(self, seam: str) -> bool:
        return seam == LAYERS

    def choice_name(self, seam: str, step: DecodeStep) -> str:
        return f"{seam}:{step.rows}" if seam in (ATTN_RES, PROJECTION) else super().choice_name(seam, step)

    def variants(self, target: str) -> list[Dims]:
        return self.variants_among(target, [target])

    def variants_among(self, target: str, exported: Collection[str]) -> list[Dims]:
        """`moe_block` spares the coupled targets its rows, except in a dense layer."""
        layers = range(self.model.num_hidden_layers)
        if target == KDA:
            found = [self.kda_dims(step) for step in self.steps()]
        elif target == ATTN_RES:
            found = [self.attn_res_dims(rows, *call) for rows in self.rows for i in layers for call in self._mixes(i)]
        else:
            among = {*exported} & {MOE_BLOCK, target}  # a whole layer spares nothing: the single seams remain
            calls = [self.launched(i, step, among) for step in self.steps() for i in layers]
            calls += [self.dense_calls(i, step) for step in self.steps() for i in layers if DENSE_UP in exported]
            found = [each[target] for each in calls if target in each]
        return list({tuple(dims.items()): dims for dims in found}.values())

    def kda_dims(self, step: DecodeStep) -> Dims:
        return {"heads": self.model.num_heads // self.tp, **step._asdict(), "rows": step.rows}

    def mla_dims(self, step: DecodeStep) -> Dims:
        return self.kda_dims(step) | {"fp8": 1}  # the only cache that `latency_specialized` takes

    def attn_res_dims(self, rows: int, num_blocks: int, write_index: int, has_delta: bool) -> Dims:
        call = {"num_blocks": num_blocks, "write_index": write_index, "has_delta": int(has_delta), "output_norm": 1}
        return {"hidden": self.model.hidden_size, "rows": rows, **call}

    def layer_calls(self, layer: int, step: DecodeStep) -> dict[str, Dims]:
        """By target: the steps of that layer in their order, and then the layer as a whole, unless it is dense."""
        model, rows, is_kda = self.model, step.rows, layer + 1 in (self.model.kda_layers or ())
        heads, place = model.num_heads // self.tp, self._place(layer)
        projected = shapes.kda_projection_width(heads) if is_kda else shapes.mla_projection_width(heads)
        group = {"ranks": self.tp, "rows": rows}
        calls = {PROJECTION: {"rows": rows, "n": projected, "k": model.hidden_size}}
        calls |= {KDA: self.kda_dims(step)} if is_kda else {MLA: self.mla_dims(step)}
        calls[OPROJ] = {**group, "k": shapes.VALUE * heads, **place, "write_index": -1}
        if layer >= (model.first_k_dense_replace or 0):
            width = (model.moe_intermediate_size or 0) // self.tp
            calls[FRONT] = {**group, "shared_width": shapes.SHARED_EXPERTS * width}
            calls[EXPERTS] = {"rows": rows, "experts": shapes.EXPERTS, "width": width, "padded": max(width, 256)}
            calls[TAIL] = {**group, **place, "has_prefix": 1}
            calls[KDA_LAYER if is_kda else MLA_LAYER] = {**group, **step._asdict(), **place}
        return calls

    def dense_calls(self, layer: int, step: DecodeStep) -> dict[str, Dims]:
        """Those of its MLP, in a dense layer."""
        if layer >= (self.model.first_k_dense_replace or 0):
            return {}
        width, place = (self.model.intermediate_size or 0) // self.tp, self._place(layer) | {"has_prefix": 1}
        down = {"ranks": self.tp, "rows": step.rows, "k": width, **place}
        return {DENSE_UP: {"rows": step.rows, "width": width}, OPROJ: down}

    def launched(self, layer: int, step: DecodeStep, available: Collection[str]) -> dict[str, Dims]:
        """That layer's calls in their order, on the largest of these targets that serve it, and otherwise its steps."""
        calls = self.layer_calls(layer, step)
        if whole := {name: dims for name, dims in calls.items() if name in WHOLE_LAYERS and name in available}:
            return whole
        steps = {name: dims for name, dims in calls.items() if name not in WHOLE_LAYERS}
        if EXPERTS not in steps or step.rows > BLOCK_ROWS:
            return steps
        if KDA_BLOCK in available and step.requests == 1 and steps.get(KDA, {}).get("heads") == BLOCK_HEADS:
            return {KDA_BLOCK: {"ranks": self.tp, "rows": step.rows}}
        if MOE_BLOCK not in available:
            return steps
        known = {name: value for target in COUPLED for name, value in steps.pop(target).items()}
        return steps | {MOE_BLOCK: {name: known[name] for name in _BLOCK_DIMS}}

    def place(self, layer: int) -> dict[str, int]:
        """The run-time scalars of that layer's `moe_block`."""
        place = self._place(layer)
        return {"saves": int(place.pop("write_index") >= 0), **place}

    def _place(self, layer: int) -> Dims:
        """Its saved blocks, whether its attention adds to a prefix, and which block its result becomes."""
        size = self.model.attn_res_block_size
        saved, next_saves = layer // size + 1, (layer + 1) % size == 0 and layer + 1 < self.model.num_hidden_layers
        return {"num_blocks": saved, "has_prefix": int(layer % size > 0), "write_index": saved if next_saves else -1}

    def misfits(self, target: str) -> list[str]:
        """Where the model differs from what the target's contract describes."""
        model, k3, problems = self.model, K3Config(), []
        if target != ATTN_RES:
            problems += model.differences(k3, _KDA_FIELDS)
        if target != KDA and model.num_hidden_layers > shapes.SAVED_BLOCKS * model.attn_res_block_size:
            problems.append(f"the model saves more than {shapes.SAVED_BLOCKS} residual blocks")
        if target == KDA and model.num_heads % self.tp:
            problems.append(f"{model.num_heads} heads do not divide among {self.tp} ranks")
        if target == KDA_BLOCK and (heads := model.num_heads // self.tp) != BLOCK_HEADS:
            problems.append(f"it needs {BLOCK_HEADS} heads on a rank, as at TP16, not {heads}")
        if target == ATTN_RES:
            problems += model.differences(k3, ["rms_norm_eps"])
            if model.hidden_size % 256:
                problems.append(f"hidden_size is {model.hidden_size}, which is no multiple of 256")
        if target not in STOCK_TARGETS:
            problems += self._layer_misfits(*["intermediate_size"] * (target == DENSE_UP))
        return [f"{target}: {problem}" for problem in problems]

    def _layer_misfits(self, *more_sharded: str) -> list[str]:
        k3, sharded = K3Config(), (*_SHARDED_FIELDS, *more_sharded)
        if self.tp == 2 and self.model.num_heads != k3.num_heads:
            # A model that gives each of two ranks the shapes of TP16, as the contracts' quick cases do.
            k3 = k3.model_copy(update={name: getattr(k3, name) // 8 for name in sharded})
        elif self.tp not in (8, 16):
            return [f"it needs TP8 or TP16, not TP{self.tp}"]
        unlisted = ["the configuration lists no kda_layers"] * (self.model.kda_layers is None)
        return self.model.differences(k3, (*_LAYER_FIELDS, *sharded)) + unlisted

    def _mixes(self, layer: int) -> list[tuple[int, int, bool]]:
        """A layer's two attention residuals on the stock path: saved blocks, write index, and whether it adds."""
        saved, writes = math.ceil(layer / (size := self.model.attn_res_block_size)), layer % size == 0
        return [(saved, saved if writes else -1, layer > 0), (saved + writes, -1, not writes)]
