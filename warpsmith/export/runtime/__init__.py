"""The vLLM plugin. An export carries this package, and it runs in vLLM's environment.

vLLM loads it in every process and only logs a failed import, so this module imports nothing.
"""

import functools
from typing import Any

KEY = "warpsmith"
ARCHITECTURE = "KimiLinearForCausalLM"
K3_ARCHITECTURES = (ARCHITECTURE, "KimiK3ForConditionalGeneration")
replaced: dict[str, Any] = {}
"""What the registry held before us. While we are switched off, that class is the one that is built."""


def switched_on(vllm_config: Any) -> bool:
    extra = vllm_config.additional_config
    return isinstance(extra, dict) and extra.get(KEY, False) is not False


def register() -> None:
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import EngineArgs

    if replaced or ARCHITECTURE not in ModelRegistry.models:
        return
    replaced[ARCHITECTURE] = ModelRegistry.models[ARCHITECTURE]
    ModelRegistry.register_model(ARCHITECTURE, f"{__name__}.model:KimiK3")
    create = EngineArgs.create_engine_config

    # Any other model never builds our class, and would serve without a word of why we do nothing.
    @functools.wraps(create)
    def create_checked(*arguments: Any, **options: Any) -> Any:
        config = create(*arguments, **options)
        if switched_on(config) and config.model_config.architecture not in K3_ARCHITECTURES:
            from warpsmith.export.runtime.requirements import require

            require(config, on_worker=False)
        return config

    EngineArgs.create_engine_config = create_checked
