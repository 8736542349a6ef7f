"""Puts our kernels around the layers of a speculative step: in vLLM's model runner, and in its DSpark drafter."""

import functools
from typing import Any, Self

from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from warpsmith.export.runtime.dispatcher import Dispatcher
from warpsmith.export.runtime.selfcheck import Seam
from warpsmith.models.kimi_k3.deployment import Deployment
from warpsmith.models.kimi_k3.deployment.speculation import DRAFT_KEYS, DRAFT_LAYERS, MARKOV, SEAMS, VERIFY
from warpsmith.models.kimi_k3.vllm.draft_keys import DraftKeys
from warpsmith.models.kimi_k3.vllm.draft_layers import DraftLayers
from warpsmith.models.kimi_k3.vllm.exchanges import Exchanges
from warpsmith.models.kimi_k3.vllm.markov import MarkovSteps
from warpsmith.models.kimi_k3.vllm.verify import Verification

_KINDS: dict[str, Any] = {VERIFY: Verification, DRAFT_KEYS: DraftKeys, DRAFT_LAYERS: DraftLayers, MARKOV: MarkovSteps}


class Speculation:
    def __init__(self, dispatcher: Dispatcher[Deployment], model: Any, names: list[str]) -> None:
        """Before vLLM measures what memory is left for its cache."""
        self._exchanges, self._model, self._names = Exchanges(dispatcher, names), model, names
        self.seams: list[Seam] = []
        _introduce_runners()

    @classmethod
    def if_wanted(cls, dispatcher: Dispatcher[Deployment], model: Any, config: Any) -> Self | None:
        names = [name for name in dispatcher.seams if name in SEAMS and name in (dispatcher.settings.targets or [name])]
        return cls(dispatcher, model, names) if names and config.speculative_config else None

    def install(self, runner: Any) -> None:
        """Each seam passes its calls on to vLLM's code until the start-up check has switched it on."""
        if not self.seams:
            self.seams = [_KINDS[name](self._exchanges, runner, self._model) for name in self._names]


@functools.cache
def _introduce_runners() -> None:
    """vLLM shows a model neither its runner nor its speculator. This has a runner call `meet_runner` of its state."""
    initialize = GPUModelRunner.initialize_kv_cache

    @functools.wraps(initialize)
    def introduced(runner: Any, *arguments: Any, **options: Any) -> Any:
        if meet := getattr(runner.model_state, "meet_runner", None):
            meet(runner)
        return initialize(runner, *arguments, **options)

    GPUModelRunner.initialize_kv_cache = introduced
