"""The class that vLLM builds for Kimi K3 once the plugin is installed.

It imports vLLM's internals only when it is switched on and their version is known to be right.
"""

from typing import Any

from warpsmith.export.runtime import replaced, switched_on
from warpsmith.models.kimi_k3.vllm import ARCHITECTURE

Stock: Any = replaced[ARCHITECTURE].load_model_cls()


class KimiK3(Stock):
    def __new__(cls, *, vllm_config: Any, prefix: str = "") -> Any:
        return super().__new__(cls) if switched_on(vllm_config) else Stock(vllm_config=vllm_config, prefix=prefix)

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        from warpsmith.export.runtime.dispatcher import Dispatcher
        from warpsmith.export.runtime.requirements import require
        from warpsmith.models.kimi_k3.deployment import Deployment

        dispatcher = Dispatcher(*require(vllm_config, Deployment))  # before minutes of loading weights
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.dispatcher = dispatcher
        self.stock_path: Any = None
        self.speculation: Any = None
        self.outcomes: dict[str, Any] = {}

    def get_model_state_cls(self) -> type:
        model, base = self, super().get_model_state_cls()

        class State(base):  # type: ignore[misc,valid-type]
            def meet_runner(self, runner: Any) -> None:
                if model.speculation:
                    model.speculation.install(runner)

            def initialize_kv_cache(self, *arguments: Any, **options: Any) -> None:
                super().initialize_kv_cache(*arguments, **options)
                model.cache_was_bound()

        return State

    def build_specialized_decode(self) -> None:
        from warpsmith.models.kimi_k3.vllm.specialized import Executor
        from warpsmith.models.kimi_k3.vllm.speculation import Speculation

        self.specialized_decode = Executor(self.dispatcher, self.model, self.specialized_decode_config)
        self.needs_norm_in_logits = False  # the executor applies the final norm
        self.speculation = Speculation.if_wanted(self.dispatcher, self, self.vllm_config)

    def cache_was_bound(self) -> None:
        from warpsmith.export.runtime.selfcheck import choose
        from warpsmith.models.kimi_k3.vllm.stock import StockPath

        self.dispatcher.switch_off()
        if self.vllm_config.cache_config.num_gpu_blocks is None:  # the throwaway cache of the memory profile
            return
        if not (self.specialized_decode or self.stock_path):
            self.stock_path = StockPath(self.dispatcher, self.model, self.vllm_config)
        owners = filter(None, (self.specialized_decode or self.stock_path, self.speculation))
        self.outcomes = choose(self.dispatcher, [seam for each in owners for seam in each.seams], self.vllm_config)

    def process_weights_after_loading(self) -> None:
        super().process_weights_after_loading()
        if self.stock_path:
            self.stock_path.refresh()

    def forward(self, input_ids: Any, positions: Any, *arguments: Any, **options: Any) -> Any:
        self.dispatcher.step = self.stock_path and self.stock_path.plan(len(positions))
        try:
            return super().forward(input_ids, positions, *arguments, **options)
        finally:
            self.dispatcher.step = None
