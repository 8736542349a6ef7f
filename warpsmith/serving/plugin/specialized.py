"""The seam under `latency_specialized`: upstream's executor, with our provider in place of its KDA core."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.models.kimi_k3.nvidia.specialized_decode.cutedsl.kda.prepared import PreparedKda
from vllm.models.kimi_k3.nvidia.specialized_decode.runtime.decode import SpecializedDecode

from warpsmith.serving.deployment import KDA, Step
from warpsmith.serving.plugin import kda
from warpsmith.serving.plugin.board import Board
from warpsmith.serving.plugin.selfcheck import Results, Seam, Trial

Tensor = torch.Tensor


class KdaProvider(PreparedKda):
    """Upstream's kernels stay prepared, for the steps that ours does not take."""

    def __init__(self, board: Board, attention: Any, replaced: Any) -> None:
        super().__init__(attention, replaced.policies, replaced.conv_dim_first)
        self.attention, self.ours = attention, kda.Core(board, attention)

    def process_weights_after_loading(self, attention: Any) -> None:
        super().process_weights_after_loading(attention)
        self.ours.refresh()

    def run(
        self, projected: Tensor, out: Tensor, *, caches: Sequence[Tensor], slots: Tensor,
        accepted: Tensor | None = None, q: int = 1, **others: Any,
    ) -> Tensor:  # fmt: skip
        if self.ours.run(Step(len(projected) // q, q), projected, out, caches, slots, accepted):
            return out
        return super().run(projected, out, caches=caches, slots=slots, accepted=accepted, q=q, **others)


class Executor(SpecializedDecode):
    def __init__(self, board: Board, backbone: Any, config: Any) -> None:
        self._board = board
        self.seams: list[Seam] = []
        super().__init__(backbone, config)

    def build_providers(self) -> None:
        super().build_providers()
        layers = [each for each in self.attention.values() if each.kind == "kda"]
        for each in layers:
            each.core = KdaProvider(self._board, each.layer.self_attn, each.core)
        if layers:
            self.seams.append(KdaSeam([each.core for each in layers]))


class KdaSeam:
    target = KDA

    def __init__(self, providers: list[KdaProvider]) -> None:
        self._providers = providers

    def obstacle(self, step: Step) -> str | None:
        if not self._policy(step):
            return "vLLM captures no specialized graph for it"
        return next(filter(None, (kda.obstacle(provider.attention) for provider in self._providers)), None)

    @contextlib.contextmanager
    def trial(self, step: Step) -> Iterator[Trial]:
        twin = kda.Twin([provider.attention for provider in self._providers], step)
        projected = twin.random(step.rows, self._policy(step)[0])
        outputs = [twin.random(step.rows, provider.dim) for provider in self._providers[: twin.count]]

        def run() -> Results:
            for provider, out, slots in zip(self._providers, outputs, twin.slots, strict=False):
                indices = {"slots": slots, "accepted": twin.accepted} if step.tokens > 1 else {"slots": slots[:, 0]}
                provider.run(projected, out, caches=twin.caches, q=step.tokens, **indices)
            return twin.results(outputs)

        def reset() -> None:
            twin.reset()
            for out in outputs:
                out.fill_(torch.nan)

        yield Trial(reset, run)

    def _policy(self, step: Step) -> Any:
        """The projection's row pitch comes first in it."""
        return self._providers[0].policies.get(tuple(step) if step.tokens > 1 else step.rows)
