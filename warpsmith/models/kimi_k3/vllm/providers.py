"""The parts of upstream's executor that have no mailbox, so that each can be ours alone, with their trials."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.models.kimi_k3.nvidia.specialized_decode.cutedsl.kda.prepared import PreparedKda

from warpsmith.export.runtime.deployment import DecodeStep
from warpsmith.export.runtime.dispatcher import Dispatcher, KernelCall
from warpsmith.export.runtime.selfcheck import FP8_SLACK, Results, Trial
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.layers import KDA, MLA, PROJECTION
from warpsmith.models.kimi_k3.vllm import kda, mla
from warpsmith.models.kimi_k3.vllm.weights import HIDDEN, misfit

Tensor = torch.Tensor
NO_GRAPH = "vLLM captures no specialized graph for it"
_TRIAL_LAYERS = 4


class KdaProvider(PreparedKda):
    """Upstream's kernels stay prepared, for the steps that ours does not take."""

    def __init__(self, dispatcher: Dispatcher[Deployment], attention: Any, replaced: Any) -> None:
        super().__init__(attention, replaced.policies, replaced.conv_dim_first)
        self.attention, self.ours = attention, kda.Core(dispatcher, attention)

    def process_weights_after_loading(self, attention: Any) -> None:
        super().process_weights_after_loading(attention)
        self.ours.refresh()

    def run(
        self,
        projected: Tensor,
        out: Tensor,
        *,
        caches: Sequence[Tensor],
        slots: Tensor,
        accepted: Tensor | None = None,
        q: int = 1,
        **others: Any,
    ) -> Tensor:
        if self.ours.run(DecodeStep(len(projected) // q, q), projected, out, caches, slots, accepted):
            return out
        return super().run(projected, out, caches=caches, slots=slots, accepted=accepted, q=q, **others)


class KdaSeam:
    target = KDA

    def __init__(self, providers: list[KdaProvider]) -> None:
        self._providers = providers

    def obstacle(self, step: DecodeStep) -> str | None:
        if not self._policy(step):
            return NO_GRAPH
        return next(filter(None, (kda.obstacle(provider.attention) for provider in self._providers)), None)

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        trial_cache = kda.TrialCache([provider.attention for provider in self._providers], step)
        projected = trial_cache.random(step.rows, self._policy(step)[0])
        outputs = [trial_cache.random(step.rows, provider.dim) for provider in self._providers[: trial_cache.count]]

        def run() -> Results:
            for provider, out, slots in zip(self._providers, outputs, trial_cache.slots, strict=False):
                indices = (
                    {"slots": slots, "accepted": trial_cache.accepted} if step.tokens > 1 else {"slots": slots[:, 0]}
                )
                provider.run(projected, out, caches=trial_cache.caches, q=step.tokens, **indices)
            return trial_cache.results(outputs)

        def reset() -> None:
            trial_cache.reset()
            _poison(outputs)

        yield Trial(reset, run)

    def _policy(self, step: DecodeStep) -> Any:
        """The projection's row pitch comes first in it."""
        return self._providers[0].policies.get(tuple(step) if step.tokens > 1 else step.rows)


class ProjectionProvider:
    def __init__(self, dispatcher: Dispatcher[Deployment], weight: Tensor, replaced: Any) -> None:
        self._dispatcher, self.weight, self._replaced = dispatcher, weight, replaced

    def call(self, x: Tensor, out: Tensor) -> KernelCall | None:
        dims = dict(zip(("rows", "n", "k"), (len(x), *self.weight.shape), strict=True))
        dense = x.is_contiguous() and out.is_contiguous()
        return KernelCall(PROJECTION, dims, {"x": x, "weight": self.weight, "out": out}, {}) if dense else None

    def run(self, x: Tensor, out: Tensor) -> Tensor:
        call = self._dispatcher.uses(PROJECTION, step := DecodeStep(len(x))) and self.call(x, out)
        return out if call and self._dispatcher.launch(PROJECTION, step, call) else self._replaced.run(x, out)


class ProjectionSeam:
    target = PROJECTION

    def __init__(self, providers: list[ProjectionProvider], batches: Sequence[int]) -> None:
        self._providers, self._batches = providers, batches

    def obstacle(self, step: DecodeStep) -> str | None:
        problems = (misfit("an input projection", each.weight, len(each.weight), HIDDEN) for each in self._providers)
        return next(filter(None, problems), None) if step.rows in self._batches else NO_GRAPH

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        providers = self._providers[:_TRIAL_LAYERS]  # in K3, three of KDA and one of MLA
        x = torch.randn(step.rows, HIDDEN, generator=torch.Generator().manual_seed(step.rows)).to(providers[0].weight)
        outputs = [x.new_empty(step.rows, len(provider.weight)) for provider in providers]

        def run() -> Results:
            return {f"output {i}": each.run(x, outputs[i]) for i, each in enumerate(providers)}

        yield Trial(lambda: _poison(outputs), run)


class MlaProvider:
    """The first of upstream's cores plans the step for the others, so all of them run or none does."""

    def __init__(self, dispatcher: Dispatcher[Deployment], layer: Any, replaced: Any) -> None:
        self._dispatcher, self._replaced, self.layer = dispatcher, replaced, layer
        self.attention, self.ours = layer.self_attn, mla.Core(dispatcher, layer.self_attn)

    def prepare_cache(self, cache: Tensor) -> None:
        self._replaced.prepare_cache(cache)

    def run(self, projected: Tensor, out: Tensor, *, q: int = 1, **given: Any) -> Tensor:
        step, indices = (
            DecodeStep(len(projected) // q, q),
            (given[name] for name in ("slots", "block_table", "lengths")),
        )
        call = self._dispatcher.uses(MLA, step) and self.ours.call(step, projected, out, given["cache"], *indices)
        return (
            out
            if call and self._dispatcher.launch(MLA, step, call)
            else self._replaced.run(projected, out, q=q, **given)
        )


class MlaSeam:
    target = MLA

    def __init__(self, providers: list[MlaProvider], batches: Sequence[int], max_context: int) -> None:
        self._providers, self._batches, self._max_context = providers, batches, max_context

    def obstacle(self, step: DecodeStep) -> str | None:
        problems = (mla.obstacle(provider.attention) for provider in self._providers)
        return next(filter(None, problems), None) if step.rows in self._batches else NO_GRAPH

    @contextlib.contextmanager
    def trial(self, step: DecodeStep) -> Iterator[Trial]:
        provider, rng = self._providers[0], torch.Generator().manual_seed(step.rows)
        trial_cache = mla.TrialCache(provider.layer, step, self._max_context)
        projected = mla.projected_tokens(provider.layer, step.rows, rng)
        out = projected.new_empty(step.rows, 128 * provider.attention.num_local_heads)

        def call() -> None:
            indices = {"slots": trial_cache.slots, "block_table": trial_cache.table, "lengths": trial_cache.lengths}
            provider.run(projected, out, cache=trial_cache.cache, q=step.tokens, **indices)

        def run() -> Results:
            call()
            return {"output": out, "cache entry": trial_cache.new_entries()}

        def reset() -> None:
            trial_cache.reset()
            _poison([out])

        yield Trial(reset, run, call, FP8_SLACK)


def _poison(outputs: Sequence[Tensor]) -> None:
    for out in outputs:
        out.fill_(torch.nan)
