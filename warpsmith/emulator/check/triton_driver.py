"""A driver for Triton that launches on the virtual GPU. Triton's own compiler makes the PTX."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import triton
from triton.backends.driver import GPUDriver
from triton.backends.nvidia import driver as nvidia
from triton.compiler import CompiledKernel
from triton.runtime import _allocation

from warpsmith import hardware
from warpsmith.bundle.launch_config import LaunchConfig
from warpsmith.emulator import tensor_map
from warpsmith.emulator.check import binaries
from warpsmith.emulator.check.runtime import Kernel, Runtime
from warpsmith.emulator.modules import packed

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


class _Utilities:
    def __init__(self, cuda: Runtime) -> None:
        self._cuda = cuda

    def get_device_properties(self, _device: int) -> dict[str, int]:
        return {
            "max_shared_mem": hardware.MAX_SHARED_PER_BLOCK,
            "max_num_regs": hardware.REGISTERS_PER_SM,
            "multiprocessor_count": self._cuda.gpu.model.sms,
            "warpSize": 32,
        }

    def load_binary(self, name: str, cubin: bytes, shared_bytes: int, _device: int) -> tuple[int, ...]:
        """The module, the kernel, its registers, its spills, and the most threads that a block may have."""
        module = self._cuda.load(binaries.image_in(cubin))
        kernel = self._cuda.find(handle := self._cuda.get_kernel(module, name), Kernel)
        kernel.attributes |= {"MAX_DYNAMIC_SHARED_SIZE_BYTES": shared_bytes, "NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1}
        return module, handle, kernel.module.registers[name], 0, 1024

    def unload_module(self, _module: int) -> None:
        """A queued launch may still need it."""

    def fill_tma_descriptor_tiled(self, address: int, swizzle: int, size: int, code: int, *rest: Any) -> bytes:
        """Triton gives sizes outermost first, and strides in elements."""
        box, shape, strides, fill_nan = rest
        pitches = [size * stride for stride in strides[-2::-1]]
        name, span = tensor_map.DRIVER_TYPES[code], tensor_map.SWIZZLES[swizzle]
        return tensor_map.encode(address, name, shape[::-1], pitches, box[::-1], span, fill_nan)


class _Launcher:
    def __init__(self, cuda: Runtime, source: Any, metadata: Any) -> None:
        self._cuda, self._types, self._metadata = cuda, tuple(source.signature.values()), metadata

    def __call__(self, x: int, y: int, z: int, stream: int, handle: int, *rest: Any) -> None:
        """After its metadata and hooks, `rest` has the kernel's arguments."""
        metadata, kernel = self._metadata, self._cuda.find(handle, Kernel)
        if not x * y * z:
            return
        values = list(_flattened(self._types, rest[4:], iter(metadata.tensordesc_meta or ())))
        if size := x * y * z * metadata.num_ctas * metadata.global_scratch_size:
            values.append(_allocation._allocator.get()(size, metadata.global_scratch_align, stream).data_ptr())
        declared = kernel.module.parameters[kernel.name]
        values += [0] * (len(declared) - len(values))  # the scratch pointers that it does not use
        grid, block = (x * metadata.num_ctas, y, z), (32 * metadata.num_warps, 1, 1)
        cluster, modes = (metadata.num_ctas, 1, 1), (metadata.launch_pdl, metadata.launch_cooperative_grid)
        config = LaunchConfig(grid, block, metadata.shared, stream, cluster, *modes)
        self._cuda.launch(handle, config, [packed(*each) for each in zip(declared, values, strict=True)])


def _flattened(types: Sequence[Any], arguments: Sequence[Any], maps: Iterator[Any]) -> Iterator[Any]:
    for kind, value in zip(types, arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _flattened(kind, value, maps)
        elif kind.startswith("tensordesc"):
            parts = nvidia.make_tensordesc_arg(value, next(maps, None), None)
            yield from (part.data_ptr() if hasattr(part, "data_ptr") else part for part in parts)
        elif kind.startswith("*"):
            yield value.data_ptr() if hasattr(value, "data_ptr") else value or 0
        elif kind in _FLOATS:
            yield torch.tensor([value], dtype=_FLOATS[kind], device="cpu").view(torch.uint8).numpy().tobytes()
        elif kind != "constexpr":
            yield value


def _time_once(call: Callable[[], object], *, quantiles: Sequence[float], **_: object) -> list[float]:
    """For the autotuner. Each of its configurations is checked once."""
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return [1e3 * (time.perf_counter() - start)] * len(quantiles)


def install(cuda: Runtime) -> None:
    driver = nvidia.CudaDriver.__new__(nvidia.CudaDriver)  # its own __init__ builds a module that needs libcuda
    GPUDriver.__init__(driver)
    driver.utils, driver.get_benchmarker = _Utilities(cuda), lambda: _time_once
    driver.launcher_cls = lambda source, metadata: _Launcher(cuda, source, metadata)
    triton.runtime.driver.set_active(driver)

    def load(self: Any, original: Any = CompiledKernel._init_handles) -> None:
        if self.module is None:
            binaries.remember(self.kernel, self.asm["ptx"])
        original(self)

    CompiledKernel._init_handles = load
