"""The part of the vLLM plugin that every model shares. An export carries it, and it runs in vLLM's environment.

vLLM loads a plugin in every process and only logs a failed import, so this module imports nothing.
"""

import functools
from collections.abc import Callable
from typing import Any

KEY = "warpsmith"
WRONG, UNCHECKED, MISLAID = FAULTS = ("WRONG NUMBERS", "the check failed", "the tensors are laid out otherwise")
"""The reasons for which the start-up check leaves a kernel out, and that are no matter of settings."""
replaced: dict[str, Any] = {}
"""What vLLM's registry held before us. While we are switched off, that class is the one that is built."""


def switched_on(vllm_config: Any) -> bool:
    extra = vllm_config.additional_config
    return isinstance(extra, dict) and extra.get(KEY, False) is not False


def take_over(architecture: str, model_class: str, deployment_class: Callable[[], Any]) -> None:
    """Has vLLM build `model_class`, which is MODULE:NAME, for that architecture."""
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import EngineArgs

    if replaced or architecture not in ModelRegistry.models:
        return
    replaced[architecture] = ModelRegistry.models[architecture]
    ModelRegistry.register_model(architecture, model_class)
    create = EngineArgs.create_engine_config

    # Any other model never builds our class, and would serve without a word of why we do nothing.
    @functools.wraps(create)
    def create_checked(*arguments: Any, **options: Any) -> Any:
        config = create(*arguments, **options)
        if switched_on(config) and config.model_config.architecture not in deployment_class().ARCHITECTURES:
            from warpsmith.export.runtime.requirements import require

            require(config, deployment_class(), on_worker=False)
        return config

    EngineArgs.create_engine_config = create_checked
