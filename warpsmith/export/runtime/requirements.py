"""What must hold for the plugin to start at all, and the modes in which it stands aside."""

import importlib.metadata
from pathlib import Path
from typing import Any

import pydantic

from warpsmith.errors import InputError, unknown
from warpsmith.export.runtime import KEY, card
from warpsmith.export.runtime.deployment import Deployment, ModelDeployment
from warpsmith.export.runtime.manifest import Export
from warpsmith.vllm_releases import NAMED, is_tested


class Settings(pydantic.BaseModel, extra="forbid", strict=True):
    """The value of "warpsmith" in --additional-config."""

    targets: list[str] | None = None
    pin: list[str] | None = None
    race: bool = False
    """Keep only what is faster on this replica. Replicas may then choose differently, and give different bits."""


class UnmetRequirements(ValueError):
    def __init__(self, problems: list[str]) -> None:
        super().__init__(problems)

    def __str__(self) -> str:
        return "\n  - ".join(["warpsmith is switched on, but cannot work here:", *self.args[0]])


def require(
    config: Any, kind: type[ModelDeployment], on_worker: bool = True
) -> tuple[Export, ModelDeployment, Settings]:
    """Raises UnmetRequirements with all of them at once."""
    settings, problems = _settings(config.additional_config[KEY])
    if not is_tested(version := importlib.metadata.version("vllm")):
        problems.append(f"vLLM is {version}, and this export is for {NAMED}")
    if config.model_config.architecture not in kind.ARCHITECTURES:
        problems.append(f"the model is a {config.model_config.architecture}, not {kind.TITLE}")
    if str(config.model_config.dtype) != "torch.bfloat16":
        problems.append(f"the model's dtype is {config.model_config.dtype}; pass --dtype bfloat16")
    if config.compilation_config.mode and not config.model_config.enforce_eager:
        problems.append("torch.compile cannot trace our launches; leave the compilation mode at NONE")
    try:
        export = Export(Path(__file__).parents[2])
    except InputError as error:
        raise UnmetRequirements([*problems, str(error)]) from None
    deployment = kind.model_validate(dict(export.manifest.deployment))
    problems += [*export.damage(), *_mismatches(deployment, config), *_unknown_names(export, deployment, settings)]
    if on_worker and (arch := card.Card.arch()) != deployment.arch:
        problems.append(f"this export is for {deployment.gpu} ({deployment.arch}), and the GPU is {arch or 'missing'}")
    elif on_worker and (product := card.Card.product())[1] != deployment.sms:  # a grid that waits on itself could hang
        problems.append(
            f"this export is for {deployment.gpu} with {deployment.sms} SMs, and this {product[0]} has {product[1]}; "
            "export again with that --gpu"
        )
    if problems:
        raise UnmetRequirements(problems)
    return export, deployment, settings


def unverified_mode(config: Any) -> str | None:
    """A feature of this deployment that our kernels have not been verified with."""
    from vllm import envs

    parallel, speculation = config.parallel_config, config.speculative_config
    modes = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "dual-batch overlap": parallel.use_ubatching,
        "LoRA": config.lora_config is not None,
        "sleep mode": config.model_config.enable_sleep_mode,
        "batch invariance": envs.VLLM_BATCH_INVARIANT,
        "adaptive verification": speculation is not None and speculation.enable_adaptive_verification,
    }
    return next((f"{mode} is not verified" for mode, used in modes.items() if used), None)


def _settings(value: Any) -> tuple[Settings, list[str]]:
    try:
        return Settings.model_validate({} if value is True else value), []
    except pydantic.ValidationError as error:
        return Settings(), [
            unknown("setting", each["loc"][0], Settings.model_fields)
            if each["type"] == "extra_forbidden"
            else f"{'.'.join(map(str, (KEY, *each['loc'])))}: {each['msg']}"
            for each in error.errors()
        ]


def _mismatches(deployment: Deployment, config: Any) -> list[str]:
    problems = []
    if (tp := config.parallel_config.tensor_parallel_size) != deployment.tp:
        problems.append(f"this export is for TP{deployment.tp}, and the server runs TP{tp}")
    try:
        shape = deployment.config_class().from_config(config.model_config.hf_text_config.to_dict())
    except ValueError as error:
        return [*problems, f"the model's configuration does not fit: {error}"]
    return problems + [
        f"this export is for {name} = {wanted}, and the model has {getattr(shape, name)}"
        for name, wanted in deployment.model
        if wanted is not None and getattr(shape, name) != wanted
    ]


def _unknown_names(export: Export, deployment: Deployment, settings: Settings) -> list[str]:
    targets = deployment.seams_of(export.manifest.targets())
    used = targets if settings.targets is None else settings.targets
    choices = [deployment.choice_name(target, step) for target in used for step in deployment.steps_of(target)]
    return [unknown("target", name, targets) for name in used if name not in targets] + [
        unknown("pinned choice", name, dict.fromkeys(choices)) for name in settings.pin or () if name not in choices
    ]
