"""The drafter's forward pass on our kernels."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.dispatcher import KernelCall
from warpsmith.export.runtime.selfcheck import FP8_SLACK, Results, Trial
from warpsmith.models.kimi_k3.deployment.speculation import DRAFT_EMBED, DRAFT_LAYERS, DRAFT_MLP, MARKOV
from warpsmith.models.kimi_k3.shapes import EPS, HIDDEN, KV_RANK
from warpsmith.models.kimi_k3.vllm import draft_attention
from warpsmith.models.kimi_k3.vllm.exchanges import Exchanges
from warpsmith.models.kimi_k3.vllm.sampling_trial import Requests
from warpsmith.models.kimi_k3.vllm.weights import misfit

Tensor = torch.Tensor
Tensors = dict[str, Tensor]


class DraftLayers:
    target = DRAFT_LAYERS

    def __init__(self, exchanges: Exchanges, runner: Any, _model: Any) -> None:
        self._exchanges, self._runner = exchanges, runner
        if not exchanges.drafter_obstacle(runner):
            self._backbone = runner.speculator.model.model
            layers = self._backbone.layers
            self._attentions = [draft_attention.Attention(exchanges.dispatcher, each.self_attn) for each in layers]
            self._theirs, self._backbone.specialized_forward = self._backbone.specialized_forward, self._forward

    def obstacle(self, step: DecodeStep) -> str | None:
        exchanges = self._exchanges
        if problem := exchanges.obstacle(self._runner, step) or exchanges.drafter_obstacle(self._runner):
            return problem
        backbone, (embed, attention, mlp) = self._backbone, self._dims(step)
        problems = [
            misfit("the drafter's embedding", backbone.embed_tokens.weight, embed["shard"], HIDDEN),
            "the drafter's rms_norm_eps is another" if backbone.config.rms_norm_eps != EPS else None,
        ]
        for layer in backbone.layers:
            problems += [
                "the drafter's activation is not SiLU" if type(layer.mlp.act_fn) is not SiluAndMul else None,
                draft_attention.obstacle(layer.self_attn, attention["heads"]),
                misfit("the drafter's output projection", layer.self_attn.o_proj.weight, HIDDEN, mlp["k"]),
                misfit("the drafter's gate and up", layer.mlp.gate_up_proj.weight, 2 * mlp["width"], HIDDEN),
                misfit("the drafter's down projection", layer.mlp.down_proj.weight, HIDDEN, mlp["width"]),
            ]
        return next(filter(None, problems), None)

    def _dims(self, step: DecodeStep) -> list[dict[str, int]]:
        return [dims for _, dims in self._exchanges.deployment.calls_of(DRAFT_LAYERS, step)]

    def _forward(self, ids: Tensor, positions: Tensor, embeds: Tensor | None) -> Tensor | None:
        """None leaves it to the drafter's plain loop."""
        dispatcher, drafts = self._exchanges.dispatcher, self._exchanges.deployment.drafts
        step = DecodeStep(len(positions) // drafts, drafts + 1)
        is_plain = embeds is None and len(ids) % drafts == 0 and ids.dtype == torch.int32
        if is_plain and dispatcher.uses(DRAFT_LAYERS, step):
            g = self._activations(step, ids)
            calls = [self._embed(step, ids, g), *self._layers(step, positions, g)]
            if len(ready := [call for call in calls if call and dispatcher.fits(call)]) == len(calls):
                for call in ready:
                    before_ours = call is not ready[-1] or dispatcher.uses(MARKOV, step)
                    dispatcher.launch(DRAFT_LAYERS, step, call, before_ours=before_ours)
                return g["out"]
        return self._theirs(ids, positions, embeds) if self._theirs else None

    def _activations(self, step: DecodeStep, ids: Tensor) -> Tensors:
        """`out` is each layer's input, and then the result."""
        mlp = self._dims(step)[-1]
        widths = {"x": mlp["k"], "hidden": mlp["width"], "residual": HIDDEN, "normed": HIDDEN}
        wanted = {name: (torch.bfloat16, (len(ids), width)) for name, width in widths.items()}
        kept = self._exchanges.dispatcher.scratch(step, DRAFT_LAYERS, wanted, ids.device)
        return kept | {"out": torch.empty_like(kept["residual"])}

    def _embed(self, step: DecodeStep, ids: Tensor, g: Tensors) -> KernelCall:
        backbone = self._backbone
        tensors = {"ids": ids, "table": backbone.embed_tokens.weight, "norm": backbone.layers[0].input_layernorm.weight}
        tensors |= {"residual": g["residual"], "out": g["out"]}
        return self._exchanges.call(DRAFT_LAYERS, DRAFT_EMBED, self._dims(step)[0], tensors, "embedded", "present")

    def _layers(self, step: DecodeStep, positions: Tensor, g: Tensors) -> Iterator[KernelCall | None]:
        (_, attention, mlp), backbone = self._dims(step), self._backbone
        next_norms = [*(layer.input_layernorm for layer in backbone.layers[1:]), backbone.final_norm]
        for layer, ours, next_norm in zip(backbone.layers, self._attentions, next_norms, strict=True):
            yield ours.call(step, attention, positions, g["out"], g["x"])
            tensors = g | {
                "w_output": layer.self_attn.o_proj.weight,
                "w_gate_up": layer.mlp.gate_up_proj.weight,
                "w_down": layer.mlp.down_proj.weight,
                "mlp_norm": layer.post_attention_layernorm.weight,
                "next_norm": next_norm.weight,
            }
            yield self._exchanges.call(DRAFT_LAYERS, DRAFT_MLP, mlp, tensors, "attended", "fed")

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        speculator, block = self._runner.speculator, DecodeStep(step.requests, step.tokens - 1)
        ids = Requests(step, self._runner.device).below(self._exchanges.vocabulary, block.rows)
        ids = ids.to(speculator.input_buffers.input_ids)

        def reset() -> None:
            for cache in caches:
                cache.reset()

        def forward() -> Any:
            return self._backbone(ids, caches[0].positions)

        def run() -> Results:
            hidden, entries = forward(), torch.cat([cache.new_entries() for cache in caches])
            return {"hidden state": hidden, "cached latent": entries[:, :KV_RANK], "rotated key": entries[:, KV_RANK:]}

        with draft_attention.made_up_batch(speculator, block) as caches:
            yield Trial(reset, run, forward, FP8_SLACK)
