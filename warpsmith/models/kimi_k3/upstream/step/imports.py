"""Lets vLLM's kernels and their launchers be imported without its engine, which needs a real GPU."""

import importlib
import importlib.util
import sys
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import cutlass.cute
import torch

DEVICE = torch.device("cuda", 0)
_K3 = "vllm.models.kimi_k3.nvidia"
_DECODE = f"{_K3}.specialized_decode"
# Their __init__ would import the whole engine.
_BARE = (
    "vllm",
    "vllm.utils",
    "vllm.models.kimi_k3",
    "vllm.models.common.ops",
    f"{_K3}.ops",
    f"{_DECODE}.runtime",
    "vllm.v1.watermarking",
    "vllm.v1.watermarking.prfs",
    "vllm.v1.worker.gpu.spec_decode",
)
# The kernels' modules import these, and their launchers use little or nothing of them.
_UNUSED = (
    "vllm.config",
    "vllm.distributed",
    "vllm.distributed.parallel_state",
    "vllm.forward_context",
    "vllm.logger",
    "vllm.platforms",
    "vllm.v1.worker.gpu.input_batch",
    "vllm.v1.worker.gpu.sample.batch_shard",
)


def stand_in(name: str, **attributes: Any) -> None:
    """Takes the place of a module of vLLM's that needs a real GPU or a running engine."""
    sys.modules[name] = mock.MagicMock(name=name, __path__=[], __spec__=None, **attributes)


def upstream(module: str) -> Any:
    """A module of the specialized decode; with a leading dot, one beside it."""
    return importlib.import_module(_K3 + module if module.startswith(".") else f"{_DECODE}.{module}")


def prepare_runtime() -> None:
    """For the module that runs a whole step. It compiles every variant that a server may need, and we need few."""
    sys.modules[f"{_K3}.ops"].attn_res = None  # type: ignore[attr-defined]
    for name in ("recoverssm.state", "cutedsl.dsa.attn_ds", "cutedsl.dsa.index", "cutedsl.dsa.prepared"):
        stand_in(f"{_DECODE}.{name}")
    stand_in("vllm.v1.attention.backends.mla.flashinfer_mla_sparse")
    stand_in("vllm.model_executor.layers.linear", UnquantizedLinearMethod=object)
    stand_in("vllm.model_executor.layers.mamba.mamba_utils", is_conv_state_dim_first=lambda: False)
    sys.modules["vllm.platforms"].current_platform.current_device.return_value = DEVICE
    sys.modules["vllm.config"].get_current_vllm_config().parallel_config.enable_expert_parallel = False
    if cutlass.cute.compile is not _CompiledOnUse:
        _CompiledOnUse.compile, cutlass.cute.compile = cutlass.cute.compile, _CompiledOnUse


class _CompiledOnUse:
    compile: Any

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._arguments, self._options = arguments, options

    @cached_property
    def _compiled(self) -> Any:
        return type(self).compile(*self._arguments, **self._options)

    def __call__(self, *arguments: Any) -> Any:
        return self._compiled(*arguments)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._compiled, name)


def _prepare() -> None:
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.origin
    for name in _BARE:
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(Path(spec.origin).parents[1].joinpath(*name.split(".")))]
    for name in _UNUSED:
        stand_in(name)
    stand_in("vllm.v1.attention.backends.utils", NULL_BLOCK_ID=0)
    triton, device = map(importlib.import_module, ("triton", "triton.language.extra.libdevice"))
    stand_in("vllm.triton_utils", triton=triton, tl=triton.language, tldevice=device, HAS_TRITON=True)


_prepare()
