"""The drafter's forward pass on our kernels. vLLM keeps each layer's attention, with its RoPE and its cache."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.activation import SiluAndMul

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.dispatcher import KernelCall
from warpsmith.export.runtime.selfcheck import Results, Trial
from warpsmith.models.kimi_k3.deployment.speculation import DRAFT_EMBED, DRAFT_LAYERS, DRAFT_MLP, DRAFT_QUERY, MARKOV
from warpsmith.models.kimi_k3.shapes import ENTRY, EPS, HIDDEN, KV_RANK, Q_RANK, QUERY, ROPE, VALUE
from warpsmith.models.kimi_k3.vllm.exchanges import Exchanges, first_of
from warpsmith.models.kimi_k3.vllm.sampling_trial import Requests
from warpsmith.models.kimi_k3.vllm.weights import misfit

Tensor = torch.Tensor
Tensors = dict[str, Tensor]
_DEPTH_SLACK = 2  # the two sides' roundings add up over all the layers


class Layer(NamedTuple):
    attention: Any
    query: KernelCall
    mlp: KernelCall


class DraftLayers:
    target = DRAFT_LAYERS

    def __init__(self, exchanges: Exchanges, runner: Any, _model: Any) -> None:
        self._exchanges, self._runner = exchanges, runner
        if not exchanges.drafter_obstacle(runner):
            self._backbone = runner.speculator.model.model
            self._theirs, self._backbone.specialized_forward = self._backbone.specialized_forward, self._forward

    def obstacle(self, step: DecodeStep) -> str | None:
        exchanges = self._exchanges
        if problem := exchanges.obstacle(self._runner, step) or exchanges.drafter_obstacle(self._runner):
            return problem
        backbone, (embed, query, mlp) = self._backbone, self._dims(step)
        problems = [
            misfit("the drafter's embedding", backbone.embed_tokens.weight, embed["shard"], HIDDEN),
            "the drafter's rms_norm_eps is another" if backbone.config.rms_norm_eps != EPS else None,
        ]
        for layer in backbone.layers:
            attention = layer.self_attn
            features = {
                "the drafter's activation is not SiLU": type(layer.mlp.act_fn) is not SiluAndMul,
                "the drafter has decode context parallelism": attention.dcp_world_size > 1,
                "the drafter's heads are of another size": (attention.qk_head_dim, attention.v_head_dim)
                != (QUERY, VALUE),
            }
            problems += [
                first_of(features),
                misfit("the drafter's latent projection", attention.fused_qkv_a_proj.weight, Q_RANK + ENTRY, HIDDEN),
                misfit("the drafter's query projection", attention.q_b_proj.weight, query["n"], Q_RANK),
                misfit("the drafter's output projection", attention.o_proj.weight, HIDDEN, mlp["k"]),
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
            embed, layers = self._embed(step, ids, g), list(self._layers(step, g))
            if all(map(dispatcher.fits, [embed, *(call for layer in layers for call in layer[1:])])):
                return self._run(step, positions, g, embed, layers)
        return self._theirs(ids, positions, embeds) if self._theirs else None

    def _activations(self, step: DecodeStep, ids: Tensor) -> Tensors:
        """`out` is each layer's input, and then the result."""
        _, query, mlp = self._dims(step)
        widths = {"latents": Q_RANK + ENTRY, "query": query["n"], "key": KV_RANK, "x": mlp["k"], "hidden": mlp["width"]}
        widths |= {"residual": HIDDEN, "normed": HIDDEN}
        wanted = {name: (torch.bfloat16, (len(ids), width)) for name, width in widths.items()}
        kept = self._exchanges.dispatcher.scratch(step, DRAFT_LAYERS, wanted, ids.device)
        return kept | {"out": torch.empty_like(kept["residual"])}

    def _embed(self, step: DecodeStep, ids: Tensor, g: Tensors) -> KernelCall:
        backbone = self._backbone
        tensors = {"ids": ids, "table": backbone.embed_tokens.weight, "norm": backbone.layers[0].input_layernorm.weight}
        tensors |= _pick(g, "residual", "out")
        return self._exchanges.call(DRAFT_LAYERS, DRAFT_EMBED, self._dims(step)[0], tensors, "embedded", "present")

    def _layers(self, step: DecodeStep, g: Tensors) -> Iterator[Layer]:
        (_, query, mlp), backbone = self._dims(step), self._backbone
        next_norms = [*(layer.input_layernorm for layer in backbone.layers[1:]), backbone.final_norm]
        for layer, next_norm in zip(backbone.layers, next_norms, strict=True):
            attention = layer.self_attn
            of_query = _pick(g, "latents", "query", "key") | {
                "x": g["out"],
                "w_latents": attention.fused_qkv_a_proj.weight,
                "q_norm": attention.q_a_layernorm.weight,
                "kv_norm": attention.kv_a_layernorm.weight,
                "w_query": attention.q_b_proj.weight,
            }
            of_mlp = _pick(g, "x", "residual", "normed", "hidden", "out") | {
                "w_output": attention.o_proj.weight,
                "w_gate_up": layer.mlp.gate_up_proj.weight,
                "w_down": layer.mlp.down_proj.weight,
                "mlp_norm": layer.post_attention_layernorm.weight,
                "next_norm": next_norm.weight,
            }
            yield Layer(
                attention,
                KernelCall(DRAFT_QUERY, query, of_query, {}),
                self._exchanges.call(DRAFT_LAYERS, DRAFT_MLP, mlp, of_mlp, "attended", "fed"),
            )

    def _run(self, step: DecodeStep, positions: Tensor, g: Tensors, embed: KernelCall, layers: list[Layer]) -> Tensor:
        dispatcher = self._exchanges.dispatcher
        launch = functools.partial(dispatcher.launch, DRAFT_LAYERS, step)
        queries, ropes = g["query"].view(len(positions), -1, QUERY), g["latents"][:, None, -ROPE:]
        launch(embed, before_ours=True)
        for layer in layers:
            launch(layer.query)
            layer.attention._attention(positions, queries, g["key"], ropes, g["x"])
            launch(layer.mlp, before_ours=layer is not layers[-1] or dispatcher.uses(MARKOV, step))
        return g["out"]

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        """Attention is vLLM's on both sides and needs a cache, so a sum of all its inputs takes its place."""
        made_up, rows = Requests(step, self._runner.device), step.rows - step.requests
        ids = made_up.below(self._exchanges.vocabulary, rows).to(self._runner.speculator.input_buffers.input_ids)
        positions, attentions = made_up.below(1, rows), [layer.self_attn for layer in self._backbone.layers]

        def run() -> Results:
            return {"hidden state": self._backbone(ids, positions)}

        try:
            for attention in attentions:
                attention._attention = _mix
            yield Trial(lambda: None, run, slack=_DEPTH_SLACK)
        finally:
            for attention in attentions:
                del attention._attention


def _pick(tensors: Tensors, *names: str) -> Tensors:
    return {name: tensors[name] for name in names}


def _mix(_positions: Tensor, query: Tensor, latent: Tensor, rope: Tensor, out: Tensor) -> None:
    shared = latent.view(len(out), -1, VALUE).sum(1, keepdim=True) + torch.cat([rope, rope], 2)
    out.copy_(((query[..., :VALUE] + query[..., -VALUE:] + shared) / 4).flatten(1))
