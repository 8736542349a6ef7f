"""The CUDA calls that the virtual GPU answers, with numbers for handles. Each interface to them is a thin table."""

import ctypes
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from cuda.bindings.driver import CUdevice_attribute, CUfunction_attribute

from warpsmith import hardware
from warpsmith.bundle.format import MAX_BLOCKS, BundleError
from warpsmith.bundle.launch_config import LaunchConfig
from warpsmith.emulator import tensor_map
from warpsmith.emulator.check import binaries
from warpsmith.emulator.check.attributes import attributes_of
from warpsmith.emulator.check.gpu import DEFAULT_STREAM, CudaError, Event, VirtualGpu
from warpsmith.emulator.check.memory import bytes_of
from warpsmith.emulator.check.work import Graph, HostWork, KernelWork, Touch, caller
from warpsmith.emulator.launches import CooperativeLaunchTooLarge
from warpsmith.emulator.machine import Rows
from warpsmith.emulator.modules import Binary, Module, binary_of
from warpsmith.emulator.ptx import PtxError
from warpsmith.errors import CandidateError

T = TypeVar("T")
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


class Refused(Exception):
    """The call fails as it would on a GPU, with an error code."""

    def __init__(self, reason: str, code: int = 1) -> None:
        super().__init__(reason)
        self.code = code


@dataclass
class Kernel:
    module: Module
    name: str
    attributes: dict[str, int] = field(default_factory=dict)

    @property
    def cluster_limit(self) -> int:
        return 16 if self.attributes.get("NON_PORTABLE_CLUSTER_SIZE_ALLOWED") else 8


@dataclass
class TimedEvent:
    point: Event = field(default_factory=Event)
    times: bool = True
    seconds: float = 0


class Runtime:
    def __init__(self, gpu: VirtualGpu) -> None:
        self.gpu = gpu
        self._objects: list[Any] = []
        self._kernels: dict[tuple[int, str], int] = {}
        self._per_thread_stream = gpu.create_stream(blocking=True)

    def new_handle(self, value: object) -> int:
        self._objects.append(value)
        return len(self._objects)

    def find(self, handle: int, kind: type[T]) -> T:
        if 0 < handle <= len(self._objects) and isinstance(found := self._objects[handle - 1], kind):
            return found
        raise Refused(f"{handle:#x} is no handle of a {kind.__name__}", 400)

    def destroy(self, handle: int) -> None:
        self.find(handle, object)
        self._objects[handle - 1] = None

    def stream(self, handle: int) -> int:
        return {_LEGACY_STREAM: DEFAULT_STREAM, _PER_THREAD_STREAM: self._per_thread_stream}.get(handle, handle)

    def require_device(self, ordinal: int) -> int:
        if ordinal:
            raise Refused("the emulated machine has one GPU", 101)
        return ordinal

    def device_attribute(self, attribute: int) -> int:
        name = CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        if name not in (known := attributes_of(self.gpu.model)):
            raise self.gpu.give_up(f"the emulator does not know the device attribute {name}")
        return known[name]

    # Code.

    def load(self, image: bytes) -> int:
        text = binaries.ptx_of(image) if binaries.is_cubin(image) else image.decode(errors="replace")
        if text is None:
            raise self.gpu.give_up(
                "the emulator runs PTX, and has none for this binary; if it is from a cache, clear that"
            )
        try:
            is_cubin = binaries.is_cubin(image)
            binary = Binary(image, binaries.registers_of(image)) if is_cubin else binary_of(text, self.gpu.model.arch)
            return self.new_handle(Module(text, binary, lambda name, data: self.gpu.memory.allocate(name, 0, data)))
        except CandidateError as error:
            raise Refused(str(error), 218) from None
        except PtxError as error:
            raise self.gpu.give_up(str(error)) from None

    def get_kernel(self, library: int, name: str) -> int:
        if name not in (module := self.find(library, Module)).parameters:
            raise Refused(f"the module has no kernel {name}", 500)
        if (library, name) not in self._kernels:
            self._kernels[library, name] = self.new_handle(Kernel(module, name))
        return self._kernels[library, name]

    def get_kernels(self, library: int) -> list[int]:
        return [self.get_kernel(library, name) for name in self.find(library, Module).parameters]

    def get_global(self, library: int, name: str) -> tuple[int, int]:
        if name not in (variables := self.find(library, Module).variables):
            raise self.gpu.give_up(f"the emulator has no address for the variable {name}")
        return variables[name]

    def set_kernel_attribute(self, handle: int, attribute: int, value: int) -> None:
        self.find(handle, Kernel).attributes[_function_attribute(attribute)] = value

    def kernel_attribute(self, handle: int, attribute: int) -> int:
        kernel, name = self.find(handle, Kernel), _function_attribute(attribute)
        resources = kernel.module.resources(kernel.name)
        threads = max(n for n in range(32, 1025, 32) if hardware.blocks_per_sm(n, resources.registers, 0))
        known = {
            "NUM_REGS": resources.registers,
            "SHARED_SIZE_BYTES": resources.static_shared_bytes,
            "MAX_THREADS_PER_BLOCK": threads,
            "MAX_DYNAMIC_SHARED_SIZE_BYTES": (48 << 10) - resources.static_shared_bytes,
        }
        if name not in known | kernel.attributes:
            raise self.gpu.give_up(f"the emulator does not know the kernel attribute {name}")
        return (known | kernel.attributes)[name]

    def blocks_per_sm(self, handle: int, threads: int, shared_bytes: int) -> int:
        kernel = self.find(handle, Kernel)
        resources = kernel.module.resources(kernel.name)
        if not 0 < threads <= 1024:
            return 0
        return hardware.blocks_per_sm(threads, resources.registers, shared_bytes + resources.static_shared_bytes)

    def available_shared_bytes(self, handle: int, blocks: int) -> int:
        static = self.kernel_attribute(handle, CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)
        return hardware.SHARED_PER_SM // max(blocks, 1) // 128 * 128 - hardware.block_shared_bytes(static)

    def resident_clusters(self, handle: int, config: LaunchConfig) -> int:
        blocks = self.blocks_per_sm(handle, math.prod(config.block), config.shared_bytes)
        return hardware.resident_clusters(self.gpu.model, math.prod(config.cluster or (1,)), blocks)

    def largest_cluster(self, handle: int, config: LaunchConfig) -> int:
        sizes = range(1, self.find(handle, Kernel).cluster_limit + 1)
        return max((n for n in sizes if self.resident_clusters(handle, replace(config, cluster=(n, 1, 1)))), default=0)

    def read_parameters(self, handle: int, pointers: int) -> list[bytes]:
        """`pointers` is the address of an array with the address of each."""
        kernel = self.find(handle, Kernel)
        sizes = [parameter.size for parameter in kernel.module.parameters[kernel.name]]
        return [
            ctypes.string_at(ctypes.c_uint64.from_address(pointers + 8 * i).value, size) for i, size in enumerate(sizes)
        ]

    def launch(self, handle: int, config: LaunchConfig, parameters: Sequence[bytes]) -> None:
        kernel, attribute = self.find(handle, Kernel), CUfunction_attribute
        if config.unknown_attributes:
            raise self.gpu.give_up(f"the emulator does not know the launch attribute {config.unknown_attributes[0]}")
        if math.prod(config.grid) > MAX_BLOCKS:
            raise self.gpu.give_up(f"the emulator runs grids of up to {MAX_BLOCKS} blocks, and this is {config.grid}")
        if config.shared_bytes > (
            most := self.kernel_attribute(handle, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        ):
            raise Refused(f"the launch asks for {config.shared_bytes} bytes of shared memory; its kernel allows {most}")
        if math.prod(config.cluster or (1,)) > kernel.cluster_limit:
            raise Refused(f"the kernel does not allow clusters of more than {kernel.cluster_limit} blocks", 912)
        percent = kernel.attributes.get("PREFERRED_SHARED_MEMORY_CARVEOUT", -1)
        if config.carveout_percent is None and percent >= 0:
            config = replace(config, carveout_percent=percent)
        try:
            queued = kernel.module.prepare(self.gpu.model, kernel.name, config, self.gpu.rank)
        except BundleError as error:
            raise Refused(str(error), 720 if isinstance(error, CooperativeLaunchTooLarge) else 1) from None
        # These events say that the kernel has begun or triggered, and so order only what came before it.
        stream = self.stream(config.stream)
        for handle, programmatic in config.events:
            before = self.gpu.record(stream, config.pdl)
            self.find(handle, TimedEvent).point = replace(before, programmatic=programmatic)
        self.gpu.submit(KernelWork(queued, parameters), stream)

    def encode_tiled(
        self,
        dtype: int,
        address: int,
        dims: list[int],
        strides: list[int],
        box: list[int],
        steps: list[int],
        interleave: int,
        swizzle: int,
        fill: int,
    ) -> bytes:
        """With the numbers of cuTensorMapEncodeTiled's enumerations."""
        name = dict(enumerate(tensor_map.DRIVER_TYPES)).get(dtype, "")
        if interleave or swizzle not in range(4) or set(steps) - {1} or name not in tensor_map.TYPES:
            raise self.gpu.give_up("the emulator does not know this mode of cuTensorMapEncodeTiled")
        try:
            return tensor_map.encode(address, name, dims, strides, box, tensor_map.SWIZZLES[swizzle], bool(fill))
        except ValueError as error:
            raise Refused(str(error)) from None

    # Memory.

    def allocate(self, size: int) -> int:
        site = caller()
        return self.gpu.memory.allocate(f"allocated at {site.file.rpartition('/')[2]}:{site.line}", size)

    def free(self, address: int, waits: bool = True) -> None:
        if waits:
            self.gpu.synchronize()
        if address:
            self._touch(address, 0, True)
            self.gpu.memory.free(address)

    def copy(self, to: int, source: int, size: int, on_device: tuple[bool, bool], stream: int | None) -> None:
        """With no stream, the host waits for it."""
        ends = [self._touch(at, size, not i) if on_device[i] else None for i, at in enumerate((to, source))]
        target, origin = (
            end.storage.data_ptr() + end.rows.start if end else at for end, at in zip(ends, (to, source), strict=True)
        )

        def perform() -> list[Touch]:
            ctypes.memmove(target, origin, size)
            return [end for end in ends if end and size]

        self._submit(HostWork(caller("a copy"), perform, False), stream, waits=not all(on_device))

    def is_on_device(self, address: int) -> bool:
        try:
            return bool(self.gpu.memory.locate(address, 1))
        except LookupError:
            return False

    def fill(self, address: int, value: int, width: int, count: int, stream: int | None) -> None:
        touch = self._touch(address, width * count, True)

        def perform() -> list[Touch]:
            bytes_of(touch.storage)[touch.rows.start :][: width * count].view(f"u{width}")[:] = value % 256**width
            return [touch] * bool(count)

        self._submit(HostWork(caller("a fill"), perform, False), stream, waits=False)

    def _touch(self, address: int, size: int, writes: bool) -> Touch:
        try:
            storage, offset = self.gpu.memory.locate(address, size)
        except LookupError as error:
            raise Refused(str(error)) from None
        return Touch(storage, Rows(offset, size), writes)

    def _submit(self, work: HostWork, stream: int | None, waits: bool) -> None:
        self.gpu.submit(work, self.stream(stream or DEFAULT_STREAM))
        if stream is None and waits:
            self.synchronize_stream(DEFAULT_STREAM)

    # Streams, events and graphs.

    def synchronize_stream(self, stream: int) -> None:
        self.gpu.synchronize(self.gpu.record(self.stream(stream)))

    def record(self, event: TimedEvent, stream: int) -> None:
        event.point = self.gpu.record(self.stream(stream))
        if event.times and not event.point.graph:
            self.gpu.catch_up()
            event.seconds = time.perf_counter()

    def elapsed_ms(self, start: TimedEvent, end: TimedEvent) -> float:
        """The time that the emulation took, which says nothing of a GPU's."""
        if not (start.seconds and end.seconds):
            raise Refused("both events must have been recorded, with timing", 400)
        return max(1e3 * (end.seconds - start.seconds), 1e-3)

    def end_capture(self, stream: int) -> int:
        if not self.gpu.is_capturing(self.stream(stream)):
            raise Refused("the stream is not capturing", 401)
        try:
            return self.new_handle(self.gpu.end_capture(self.stream(stream)))
        except CudaError as error:
            raise Refused(str(error), 904) from None

    def replay(self, graph: int, stream: int) -> None:
        self.gpu.replay(self.find(graph, Graph), self.stream(stream))


def _function_attribute(number: int) -> str:
    return str(CUfunction_attribute(number).name.removeprefix("CU_FUNC_ATTRIBUTE_"))
