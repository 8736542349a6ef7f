"""What the adapters share. It is imported only in vLLM's environment, by the compile server."""

import importlib
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import cutlass
import cutlass.cute as cute

_DECODE = "vllm.models.kimi_k3.nvidia.specialized_decode.cutedsl"
importlib.import_module(f"{_DECODE}.common.host")  # once, before the server forks: it takes seconds


def upstream(module: str) -> Any:
    """A module of vLLM's specialized K3 decode."""
    return importlib.import_module(module if module.startswith(".") else f".{module}", _DECODE)


def with_sms(count: int) -> Any:
    """Upstream picks some kernels by the size of the GPU that is present."""
    return mock.patch("torch.cuda.get_device_properties", lambda *_: SimpleNamespace(multi_processor_count=count))


def view(pointer: cute.Pointer, shape: Sequence[int], strides: Sequence[int] = (), align: int = 16) -> cute.Tensor:
    """Row-major, unless `strides` says otherwise."""
    strides = strides or [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    aligned = cute.make_ptr(pointer.dtype, pointer.toint(), cutlass.AddressSpace.gmem, assumed_align=align)
    return cute.make_tensor(aligned, cute.make_layout(tuple(shape), stride=tuple(strides)))
