"""A decode step with every layer on our kernels. Upstream keeps the first AttnRes, and a dense MLP that we lack."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from vllm.logger import init_logger

from warpsmith.export.runtime.deployment import DecodeStep, Dims
from warpsmith.export.runtime.dispatcher import Dispatcher, KernelCall, Scratch
from warpsmith.export.runtime.ranks import Mailboxes, everyones
from warpsmith.models.kimi_k3 import shapes
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.layers import (
    BLOCK_ROWS,
    COUPLED,
    DENSE_UP,
    EXPERTS,
    FRONT,
    KDA_BLOCK,
    LAYERS,
    MOE_BLOCK,
    OPROJ,
    PROJECTION,
    TAIL,
)
from warpsmith.models.kimi_k3.shapes import HIDDEN, LATENT, SAVED_BLOCKS, TAIL_COUNTERS, TOP
from warpsmith.models.kimi_k3.vllm import weights

logger = init_logger("vllm.warpsmith")
Tensor = torch.Tensor
Tensors = dict[str, Tensor]
BF16 = torch.bfloat16
_LAYER_STEPS = ("projection", "attention", "oproj", "front", "experts", "tail")  # in a whole layer's contract
_BLOCK_STEPS = ("projection", "attention", "block")  # in that of kda_block
_SCRATCH = (
    "front_hidden",
    "tail_counters",
    "block_counters",
    "attention_q_a",
    "attention_q",
    "attention_absorbed",
    "attention_merged",
    "attention_partial",
)


class Chain:
    def __init__(self, dispatcher: Dispatcher[Deployment], executor: Any) -> None:
        self._dispatcher, self._executor = dispatcher, executor
        self._mailboxes = Mailboxes(dispatcher.card, _mailbox_words(dispatcher.deployment.tp))
        place = self._mailboxes.rank, dispatcher.deployment.tp
        self.moes = {layer.layer_idx: weights.Moe(layer.mlp, *place) for layer in executor.layers if layer.is_moe_layer}
        self.visit: Callable[[int, Tensor, Tensor], None] | None = None
        """For the start-up check: it gets each layer's input and prefix before the layer runs."""

    def obstacle(self, step: DecodeStep) -> str | None:
        problems = [None if self._mailboxes.usable else "the ranks have no NVLink multicast object"]
        for index, layer in enumerate(self._executor.layers):
            dims = self._dispatcher.deployment.layer_calls(index, step)
            problems.append(weights.misfit("o_proj", layer.self_attn.o_proj.weight, HIDDEN, dims[OPROJ]["k"]))
            if (index in self.moes) != (EXPERTS in dims):
                problems.append(f"layer {index} is not of the kind that was exported")
            elif index in self.moes:
                problems.append(self.moes[index].obstacle(dims[EXPERTS]["width"], dims[EXPERTS]["padded"]))
            elif DENSE_UP in self._dispatcher.export.manifest.targets():
                width = self._dispatcher.deployment.dense_calls(index, step)[DENSE_UP]["width"]
                problems.append(weights.misfit("gate_up_proj", layer.mlp.gate_up_proj.weight, 2 * width, HIDDEN))
                problems.append(weights.misfit("down_proj", layer.mlp.down_proj.weight, HIDDEN, width))
        return next(filter(None, problems), None)

    def run(self, step: DecodeStep, plan: Any, embedded: Tensor) -> Any:
        """What upstream's `run` returns. None on all ranks, having launched nothing, if a tensor does not fit."""
        executor, dispatcher, last = self._executor, self._dispatcher, len(self._executor.layers) - 1
        g, out = self._activations(step, embedded.device), torch.empty_like(embedded)
        inputs = [*(g[f"input{index % 2}"] for index in range(last + 1)), out]
        layers = [self._calls(step, plan, index, g, inputs[index], inputs[index + 1]) for index in range(last + 1)]
        if not all(everyones(all(layers))):
            logger.warning_once("%d rows take vLLM's layers: its tensors are laid out otherwise than ours", step.rows)
            return None
        streams = {index: torch.empty_like(embedded) for index in executor.aux_layers}  # the drafter reads them
        executor.before[0].run(embedded, g["prefix"], g["blocks"], inputs[0], streams.get(0))
        for index, calls in enumerate(layers):
            if self.visit:
                self.visit(index, inputs[index], g["prefix"])
            their_mlp = index not in self.moes and not self._dense_calls(index, step)
            leaves_us = their_mlp or index == last
            for call in calls:
                dispatcher.launch(LAYERS, step, call, before_ours=not (leaves_us and call is calls[-1]))
            if their_mlp:
                delta = executor.feed_forward[index].run(g["attended"], g["dense"])
                mix = executor.final if index == last else executor.before[index + 1]
                mix.run(delta, g["prefix"], g["blocks"], inputs[index + 1], streams.get(index + 1))
            elif index + 1 in streams:
                streams[index + 1].copy_(g["prefix"])
        return (out, list(streams.values())) if streams else out

    def _activations(self, step: DecodeStep, device: torch.device) -> Tensors:
        hidden = ("input0", "input1", "prefix", "attended", "dense", "shared")
        sizes = {name: (HIDDEN,) for name in hidden} | {"blocks": (SAVED_BLOCKS, HIDDEN), "routed": (TOP, LATENT)}
        wanted: dict[str, Any] = {name: (BF16, (step.rows, *shape)) for name, shape in sizes.items()}
        wanted |= {"ids": (torch.int32, (step.rows, TOP)), "shares": (torch.float32, (step.rows, TOP))}
        return self._dispatcher.scratch(step, LAYERS, wanted | {"latent": (BF16, (step.rows, LATENT))}, device)

    def _calls(self, step: DecodeStep, plan: Any, index: int, g: Tensors, x: Tensor, out: Tensor) -> list[KernelCall]:
        """One layer's, or none if one of them does not fit."""
        dims = self._dispatcher.deployment.layer_calls(index, step)
        calls = self._attention(step, plan, index, dims, g, x)
        if calls and index in self.moes:
            calls += self._moe(step, index, dims, g, out)
            calls = self._fused(step, index, [*dims.items()][-1], calls)
        elif calls and (dense := self._dense_calls(index, step)):
            calls += self._dense(step, index, dense, g, out)
        return calls if all(map(self._dispatcher.fits, calls)) else []

    def _fused(
        self, step: DecodeStep, index: int, whole: tuple[str, Dims], calls: list[KernelCall]
    ) -> list[KernelCall]:
        """That MoE layer's steps, on the largest exported target that serves it."""
        dispatcher, launched = self._dispatcher, self._dispatcher.deployment.launched
        if dispatcher.has(*whole):
            return [self._as_one(step, *whole, dict(zip(_LAYER_STEPS, calls, strict=True)))]
        block, joined = (launched(index, step, [name]).get(name, {}) for name in (MOE_BLOCK, KDA_BLOCK))
        joins = dispatcher.has(KDA_BLOCK, joined)
        if joins or dispatcher.has(MOE_BLOCK, block):
            calls = [*calls[: -len(COUPLED)], self._as_block(step, index, block, calls[-len(COUPLED) :])]
        return [self._as_one(step, KDA_BLOCK, joined, dict(zip(_BLOCK_STEPS, calls, strict=True)))] if joins else calls

    def _attention(
        self, step: DecodeStep, plan: Any, index: int, dims: dict[str, Dims], g: Tensors, x: Tensor
    ) -> list[KernelCall]:
        provider, layer, metadata = self._executor.attention[index], self._executor.layers[index], plan.metadata[index]
        attention, widths = layer.self_attn, {"projected": dims[PROJECTION]["n"], "local": dims[OPROJ]["k"]}
        wanted = {name: (BF16, (step.rows, width)) for name, width in widths.items()}
        projected, local = self._dispatcher.scratch(step, provider.kind, wanted, x.device).values()
        indices: tuple[Tensor | None, ...]
        if provider.kind == "mla":
            indices = plan.slot_mapping[attention.layer_name], metadata.decode.block_table, metadata.decode.seq_lens
        elif step.tokens > 1:
            indices = metadata.spec_state_indices_tensor, metadata.num_accepted_tokens
        else:
            indices = metadata.non_spec_state_indices_tensor, None
        projection = provider.projection.call(x, projected)
        core = provider.core.ours.call(step, projected, local, attention.kv_cache, *indices)
        tensors = {"x": local, "weight": attention.o_proj.weight, "out": g["attended"], **_pick(g, "prefix", "blocks")}
        tensors |= weights.residual(layer.mlp_res_norm, layer.mlp_res_proj, layer.post_attention_layernorm)
        return [projection, core, self._shared(OPROJ, dims, index, tensors, "mailbox")] if projection and core else []

    def _moe(self, step: DecodeStep, index: int, dims: dict[str, Dims], g: Tensors, out: Tensor) -> list[KernelCall]:
        moe, width = self.moes[index], dims[EXPERTS]["width"]

        def scratch(target: str, name: str, dtype: torch.dtype, *shape: int) -> Tensors:
            owner = target, *dims[target].values()
            return self._dispatcher.scratch(step, owner, {name: (dtype, shape)}, out.device)

        front = {**moe.front, "x": g["attended"], **_pick(g, "ids", "shares", "latent", "shared")}
        front |= scratch(FRONT, "hidden", BF16, step.rows, 2 * width)
        experts = {**moe.experts, **_pick(g, "latent", "ids", "routed")}
        tail = {**moe.tail, "out": out, **_pick(g, "routed", "shares", "shared", "prefix", "blocks")}
        tail |= scratch(TAIL, "counters", torch.int32, TAIL_COUNTERS)
        tail |= self._next_residual(index)
        return [
            self._shared(FRONT, dims, index, front, "logits", "gathered"),
            KernelCall(EXPERTS, dims[EXPERTS], experts, {}),
            self._shared(TAIL, dims, index, tail, "latents", "sums"),
        ]

    def _dense_calls(self, index: int, step: DecodeStep) -> dict[str, Dims]:
        """None unless they were exported."""
        dims = self._dispatcher.deployment.dense_calls(index, step)
        return dims if all(self._dispatcher.has(*each) for each in dims.items()) else {}

    def _dense(self, step: DecodeStep, index: int, dims: dict[str, Dims], g: Tensors, out: Tensor) -> list[KernelCall]:
        mlp, wanted = self._executor.layers[index].mlp, {"hidden": (BF16, (step.rows, dims[DENSE_UP]["width"]))}
        up = {"x": g["attended"], "w_gate_up": mlp.gate_up_proj.weight}
        up |= self._dispatcher.scratch(step, DENSE_UP, wanted, out.device)
        down = {"x": up["hidden"], "weight": mlp.down_proj.weight, "out": out, **_pick(g, "prefix", "blocks")}
        mailboxes, scalars = self._mailboxes.arguments(self._turn(index) + 1, "mailbox")
        down |= self._next_residual(index) | mailboxes
        return [KernelCall(DENSE_UP, dims[DENSE_UP], up, {}), KernelCall(OPROJ, dims[OPROJ], down, scalars)]

    def _next_residual(self, index: int) -> Tensors:
        layers, backbone = self._executor.layers, self._executor.backbone
        if index + 1 == len(layers):
            return weights.residual(backbone.output_attn_res_norm, backbone.output_attn_res_proj, backbone.norm)
        after = layers[index + 1]
        return weights.residual(after.self_attention_res_norm, after.self_attention_res_proj, after.input_layernorm)

    def _turn(self, index: int) -> int:
        """At the mailboxes. A dense layer takes two, since both of its all-reduces go through the same one."""
        return index + sum(earlier not in self.moes for earlier in range(index))

    def _shared(self, target: str, dims: dict[str, Dims], index: int, tensors: Tensors, *names: str) -> KernelCall:
        mailboxes, scalars = self._mailboxes.arguments(self._turn(index), *names)
        return KernelCall(target, dims[target], tensors | mailboxes, scalars)

    def _as_block(self, step: DecodeStep, index: int, dims: Dims, calls: list[KernelCall]) -> KernelCall:
        """The call of `moe_block`, in place of the coupled steps."""
        oproj, front, experts, tail = (call.tensors for call in calls)
        moe, rows = self.moes[index], step.rows
        wanted: Scratch = {"middle": (BF16, (rows, HIDDEN)), "mixed": (BF16, (rows, LATENT))}
        wanted = {**wanted, "counters": (torch.int32, (TAIL_COUNTERS,))}
        tensors = {**moe.front, **moe.experts, **moe.tail, "w_router": moe.router}
        tensors |= {"x": oproj["x"], "w_o": oproj["weight"], "attended": front["x"], "latent": experts["latent"]}
        tensors |= _pick(front, "ids", "shares", "shared") | _pick(tail, "prefix", "blocks", "out")
        for which, own in {"mlp": oproj, "next": tail}.items():
            tensors |= {f"{which}_{name}": own[name] for name in ("norm_weight", "qk_weight", "output_weight")}
        tensors |= self._dispatcher.scratch(step, MOE_BLOCK, wanted, tail["out"].device)
        names = "mailbox", "gathered", "latents", "sums", "handoffs"
        mailboxes, scalars = self._mailboxes.arguments(self._turn(index), *names)
        return KernelCall(MOE_BLOCK, dims, tensors | mailboxes, scalars | self._dispatcher.deployment.place(index))

    def _as_one(self, step: DecodeStep, target: str, dims: Dims, calls: dict[str, KernelCall]) -> KernelCall:
        """The call of a whole layer's kernel, in place of those of its steps."""
        steps = calls.items()
        tensors = {f"{name}_{own}": tensor for name, call in steps for own, tensor in call.tensors.items()}
        scalars = {f"{name}_{own}": value for name, call in steps for own, value in call.scalars.items()}
        scratch = {name: (each.dtype, tuple(each.shape)) for name, each in tensors.items() if name in _SCRATCH}
        tensors |= self._dispatcher.scratch(step, (target, *dims.values()), scratch, tensors["projection_x"].device)
        return KernelCall(target, dims, tensors, scalars | {"rank": self._mailboxes.rank})


def _mailbox_words(ranks: int) -> dict[str, int]:
    """For each row. A word is two BF16 values, or one FP32 logit."""
    return {
        "mailbox": ranks * HIDDEN // 2,
        "logits": shapes.EXPERTS,
        "gathered": LATENT // 2,
        "latents": ranks * LATENT // 2,
        "sums": 2 * HIDDEN // 2,
        "handoffs": 4 * HIDDEN // 2 * BLOCK_ROWS // shapes.MAX_ROWS,
    }


def _pick(tensors: Mapping[str, Tensor], *names: str) -> Tensors:
    return {name: tensors[name] for name in names}
