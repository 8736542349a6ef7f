"""Under `latency_specialized`: upstream's executor, with our layers in its loop's place, or single parts in it.

Its plan, embedding, logits gather and wide steps stay, and all its kernels stay prepared.
"""

from typing import Any

import torch
from vllm.models.kimi_k3.nvidia.specialized_decode.runtime.decode import SpecializedDecode

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.dispatcher import Dispatcher
from warpsmith.export.runtime.selfcheck import Seam
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.layers import LAYERS, MLA, PROJECTION
from warpsmith.models.kimi_k3.vllm import providers
from warpsmith.models.kimi_k3.vllm.chain import Chain
from warpsmith.models.kimi_k3.vllm.chain_trial import ChainSeam
from warpsmith.models.kimi_k3.vllm.weights import input_projection


class Executor(SpecializedDecode):
    def __init__(self, dispatcher: Dispatcher[Deployment], backbone: Any, config: Any) -> None:
        self._dispatcher = dispatcher
        self._mla_cores: list[providers.MlaProvider] = []
        self.chain: Chain | None = None
        self.seams: list[Seam] = []
        super().__init__(backbone, config)

    def build_providers(self) -> None:
        super().build_providers()
        dispatcher, kda_cores = self._dispatcher, []
        layers = [each for each in self.attention.values() if each.kind in ("kda", "mla")]  # not sparse attention
        whole = len(layers) == len(self.attention)
        for each in layers:
            attention = each.layer.self_attn
            if whole and PROJECTION in dispatcher.seams:
                each.projection = providers.ProjectionProvider(dispatcher, input_projection(attention), each.projection)
            if each.kind == "kda":
                each.core = providers.KdaProvider(dispatcher, attention, each.core)
                kda_cores.append(each.core)
            elif MLA in dispatcher.seams:
                each.core = providers.MlaProvider(dispatcher, each.layer, each.core)
                self._mla_cores.append(each.core)
        if kda_cores:
            self.seams.append(providers.KdaSeam(kda_cores))
        if self._mla_cores:
            self.seams.append(providers.MlaSeam(self._mla_cores, self.batches, self.max_context))
        if whole and PROJECTION in dispatcher.seams:
            self.seams.append(providers.ProjectionSeam([each.projection for each in layers], self.batches))
        if whole and LAYERS in dispatcher.seams and LAYERS in (dispatcher.settings.targets or [LAYERS]):
            self.chain = Chain(dispatcher, self)
            self.seams.append(ChainSeam(self, self.chain, list(self.seams)))

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        for core in self._mla_cores:
            core.ours.refresh()

    def run(self, plan: Any, input_ids: torch.Tensor | None, inputs_embeds: torch.Tensor | None) -> Any:
        step = DecodeStep(len(plan.positions) // plan.q, plan.q)
        if self.chain and not plan.wide and self._dispatcher.uses(LAYERS, step):
            inputs_embeds = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            if (result := self.chain.run(step, plan, inputs_embeds)) is not None:
                return result
        return super().run(plan, input_ids, inputs_embeds)
