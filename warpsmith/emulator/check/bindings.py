"""Answers the functions of cuda.bindings.driver and cuda.bindings.runtime. Any other one is reported by its name."""

import ctypes
import inspect
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver, runtime

from warpsmith.bundle.launch_config import LaunchConfig, with_attributes
from warpsmith.emulator.check import attributes, binaries
from warpsmith.emulator.check.runtime import Kernel, Refused, Runtime, TimedEvent
from warpsmith.emulator.check.work import Graph
from warpsmith.emulator.modules import packed

Table = dict[str, Callable[..., Any]]
_CONTEXT, _NO_TIMING, _NON_BLOCKING = 1, 2, 1


def install(cuda: Runtime) -> None:
    for module, prefix, status, table in (
        (driver, "cu", driver.CUresult, _shared(cuda, "CU{}") | _driver(cuda)),
        (runtime, "cuda", runtime.cudaError_t, _shared(cuda, "cuda{}_t") | _runtime(cuda)),
    ):
        table |= dict.fromkeys(("GetErrorName", "GetErrorString"), lambda error: error.name.encode())
        for name, original in list(vars(module).items()):
            if re.match(f"{prefix}[A-Z]", name) and inspect.isroutine(original):
                setattr(module, name, _binding(cuda, name, original, table.get(name.removeprefix(prefix)), status))


def _binding(cuda: Runtime, name: str, original: Any, function: Callable[..., Any] | None, status: Any) -> Any:
    """Like the real ones, it returns a status and then its results."""

    def call(*arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        if function is None:
            raise cuda.gpu.give_up(f"the emulator does not know the CUDA call {name}")
        try:
            result = function(
                *(inspect.signature(original).bind(*arguments, **keywords).args if keywords else arguments)
            )
        except Refused as error:
            print(f"warpsmith: {name}: {error}", file=sys.stderr)
            return status(error.code), *[None] * _count_results(original)
        return status(0), *(result if isinstance(result, tuple) else [result] * (result is not None))

    return call


def _count_results(original: Any) -> int:
    returns = (original.__doc__ or "").partition("Returns\n")[2].partition("See Also")[0]
    return len(re.findall(r"(?m)^\s*\w+ : ", returns))


def _number(handle: Any) -> int:
    return 0 if handle is None else int(handle)


def _address(buffer: Any) -> int:
    """Of a number, or of anything with the buffer protocol."""
    if isinstance(buffer, ctypes.c_void_p):
        return buffer.value or 0
    try:
        return int(np.asarray(memoryview(buffer)).ctypes.data)
    except TypeError:
        return int(buffer)


def _nothing(*_: object) -> None:
    return None


def _shared(cuda: Runtime, spelling: str) -> Table:
    """The calls that the driver and the runtime spell alike."""
    gpu, total = cuda.gpu, attributes.memory_bytes(cuda.gpu.model)

    def typed(kind: str, handle: int) -> Any:
        if spelling.startswith("CU"):
            return getattr(driver, f"CU{kind[0].lower()}{kind[1:]}")(handle)
        return getattr(runtime, spelling.format(kind))(handle)

    def event(handle: Any) -> TimedEvent:
        return cuda.find(int(handle), TimedEvent)

    def new_stream(flags: int = 0, _priority: int = 0) -> Any:
        return typed("Stream", gpu.create_stream(blocking=not int(flags) & _NON_BLOCKING))

    def new_event(flags: int = 0) -> Any:
        return typed("Event", cuda.new_handle(TimedEvent(times=not int(flags) & _NO_TIMING)))

    def nodes(graph: Any, *_: int) -> tuple[list[Any], int]:
        return [], len(cuda.find(int(graph), Graph).nodes)

    capture_status = driver.CUstreamCaptureStatus if spelling.startswith("CU") else runtime.cudaStreamCaptureStatus
    return {
        **dict.fromkeys(("StreamDestroy", "LibraryUnload", "ProfilerStart", "ProfilerStop"), _nothing),
        **dict.fromkeys(("EventDestroy", "GraphDestroy", "GraphExecDestroy"), lambda each: cuda.destroy(int(each))),
        **dict.fromkeys(("StreamCreate", "StreamCreateWithFlags", "StreamCreateWithPriority"), new_stream),
        **dict.fromkeys(("CtxGetStreamPriorityRange", "DeviceGetStreamPriorityRange"), lambda: (0, -5)),
        **dict.fromkeys(("EventCreate", "EventCreateWithFlags"), new_event),
        **dict.fromkeys(("StreamSynchronize", "StreamQuery"), lambda stream: cuda.synchronize_stream(_number(stream))),
        **dict.fromkeys(("EventSynchronize", "EventQuery"), lambda each: gpu.synchronize(event(each).point)),
        **dict.fromkeys(
            ("GraphInstantiate", "GraphInstantiateWithFlags"),
            lambda graph, _flags: typed("GraphExec", cuda.new_handle(cuda.find(int(graph), Graph))),
        ),
        "DriverGetVersion": lambda: attributes.DRIVER_VERSION,
        "DeviceGetAttribute": lambda key, device: cuda.device_attribute(int(key)) + cuda.require_device(int(device)),
        "MemGetInfo": lambda: (total, total),
        "StreamWaitEvent": lambda stream, each, _flags: gpu.wait(cuda.stream(_number(stream)), event(each).point),
        "EventRecord": lambda each, stream: cuda.record(event(each), _number(stream)),
        "EventElapsedTime": lambda start, end: cuda.elapsed_ms(event(start), event(end)),
        "StreamBeginCapture": lambda stream, _mode: gpu.begin_capture(cuda.stream(_number(stream))),
        "StreamEndCapture": lambda stream: typed("Graph", cuda.end_capture(_number(stream))),
        "StreamIsCapturing": lambda stream: capture_status(int(gpu.is_capturing(cuda.stream(_number(stream))))),
        "GraphGetNodes": nodes,
        "GraphLaunch": lambda graph, stream: cuda.replay(int(graph), _number(stream)),
        "LibraryGetKernel": lambda library, name: typed("Kernel", cuda.get_kernel(int(library), name.decode())),
        "FuncSetAttribute": lambda kernel, key, value: cuda.set_kernel_attribute(int(kernel), int(key), value),
        "OccupancyMaxActiveBlocksPerMultiprocessor": lambda kernel, *shape: cuda.blocks_per_sm(int(kernel), *shape),
        "OccupancyAvailableDynamicSMemPerBlock": lambda kernel, n, _threads: cuda.available_shared_bytes(
            int(kernel), n
        ),
    }


def _driver(cuda: Runtime) -> Table:
    model, context = cuda.gpu.model, driver.CUcontext(_CONTEXT)

    def load(image: Any) -> int:
        return cuda.load(binaries.image_at(_address(image)))

    def launch(kernel: Any, config: LaunchConfig, given: Any) -> None:
        cuda.launch(int(kernel), config, _parameters(cuda, int(kernel), given))

    def launch_plainly(kernel: Any, *arguments: Any) -> None:
        x, y, z, threads_x, threads_y, threads_z, shared, stream, given, _extra = arguments
        launch(kernel, LaunchConfig((x, y, z), (threads_x, threads_y, threads_z), shared, _number(stream)), given)

    def copy(on_device: tuple[bool, bool]) -> Callable[..., None]:
        def call(to: Any, source: Any, size: int, *stream: Any) -> None:
            cuda.copy(_address(to), _address(source), size, on_device, _number(*stream) if stream else None)

        return call

    def fill(width: int) -> Callable[..., None]:
        return lambda to, value, count, *stream: cuda.fill(
            int(to), value, width, count, _number(*stream) if stream else None
        )

    directions = {"HtoD": (True, False), "DtoH": (False, True), "DtoD": (True, True)}
    no_effect = ("Init", "CtxSetCurrent", "CtxPushCurrent", "CtxDestroy", "DevicePrimaryCtxRelease", "ModuleUnload")
    return {
        **dict.fromkeys(no_effect, _nothing),
        **dict.fromkeys(("CtxGetCurrent", "CtxPopCurrent", "CtxCreate", "DevicePrimaryCtxRetain"), lambda *_: context),
        **{f"Memcpy{name}{later}": copy(ends) for name, ends in directions.items() for later in ("", "Async")},
        **{f"MemsetD{8 * width}{later}": fill(width) for width in (1, 2, 4) for later in ("", "Async")},
        **dict.fromkeys(("MemAlloc", "MemAllocAsync"), lambda size, *_: driver.CUdeviceptr(cuda.allocate(size))),
        **dict.fromkeys(("MemFree", "MemFreeAsync"), lambda address, *stream: cuda.free(int(address), not stream)),
        **dict.fromkeys(("ModuleLoadData", "ModuleLoadDataEx"), lambda image, *_: driver.CUmodule(load(image))),
        **dict.fromkeys(
            ("FuncGetAttribute", "KernelGetAttribute"),
            lambda key, kernel, *_: cuda.kernel_attribute(int(kernel), int(key)),
        ),
        **dict.fromkeys(
            ("ModuleGetGlobal", "LibraryGetGlobal"), lambda module, name: cuda.get_global(int(module), name.decode())
        ),
        "DeviceGetCount": lambda: 1,
        "DeviceGet": lambda ordinal: driver.CUdevice(cuda.require_device(int(ordinal))),
        "CtxGetDevice": lambda: driver.CUdevice(0),
        "DeviceGetName": lambda length, _device: attributes.name_of(model).encode().ljust(length, b"\0"),
        "DeviceTotalMem": lambda _device: attributes.memory_bytes(model),
        "CtxSynchronize": cuda.gpu.synchronize,
        "LibraryLoadData": lambda image, *_: driver.CUlibrary(load(image)),
        "LibraryGetKernelCount": lambda library: len(cuda.get_kernels(int(library))),
        "LibraryEnumerateKernels": lambda count, library: [
            *map(driver.CUkernel, cuda.get_kernels(int(library))[:count])
        ],
        "ModuleGetFunction": lambda module, name: driver.CUfunction(cuda.get_kernel(int(module), name.decode())),
        "KernelGetFunction": lambda kernel: driver.CUfunction(int(kernel)),
        "KernelSetAttribute": lambda key, value, kernel, _device: cuda.set_kernel_attribute(
            int(kernel), int(key), value
        ),
        "OccupancyMaxActiveClusters": lambda kernel, config: cuda.resident_clusters(int(kernel), _config(config)),
        "OccupancyMaxPotentialClusterSize": lambda kernel, config: cuda.largest_cluster(int(kernel), _config(config)),
        "LaunchKernel": launch_plainly,
        "LaunchKernelEx": lambda config, kernel, given, _extra: launch(kernel, _config(config), given),
        "TensorMapEncodeTiled": lambda *arguments: _encode_tiled(cuda, *arguments),
        "TensorMapReplaceAddress": lambda tensor_map, address: setattr(
            ctypes.c_uint64.from_address(tensor_map.getPtr()), "value", _address(address)
        ),
    }


def _runtime(cuda: Runtime) -> Table:
    def copy(to: Any, source: Any, size: int, kind: Any, *stream: Any) -> None:
        ends, name = (_address(to), _address(source)), runtime.cudaMemcpyKind(kind).name
        on_device = cuda.is_on_device(ends[0]), cuda.is_on_device(ends[1])
        on_device = on_device if "Default" in name else (name.endswith("Device"), "DeviceTo" in name)
        cuda.copy(*ends, size, on_device, _number(*stream) if stream else None)

    def fill(to: Any, value: int, count: int, *stream: Any) -> None:
        cuda.fill(int(to), value, 1, count, _number(*stream) if stream else None)

    def properties(device: int) -> Any:
        cuda.require_device(device)
        found, known = runtime.cudaDeviceProp(), attributes.attributes_of(model := cuda.gpu.model)
        found.name, found.totalGlobalMem = attributes.name_of(model).encode(), attributes.memory_bytes(model)
        found.major, found.minor, found.multiProcessorCount, found.warpSize = *model.capability, model.sms, 32
        found.sharedMemPerBlock, found.l2CacheSize = known["MAX_SHARED_MEMORY_PER_BLOCK"], known["L2_CACHE_SIZE"]
        found.sharedMemPerBlockOptin = known["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"]
        found.sharedMemPerMultiprocessor = known["MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"]
        found.maxThreadsPerBlock, found.maxThreadsPerMultiProcessor = 1024, known["MAX_THREADS_PER_MULTIPROCESSOR"]
        return found

    return {
        **dict.fromkeys(("GetLastError", "PeekAtLastError"), _nothing),
        **dict.fromkeys(("Memcpy", "MemcpyAsync"), copy),
        **dict.fromkeys(("Memset", "MemsetAsync"), fill),
        **dict.fromkeys(("Malloc", "MallocAsync"), lambda size, *_: cuda.allocate(size)),
        **dict.fromkeys(("Free", "FreeAsync"), lambda address, *stream: cuda.free(_number(address), not stream)),
        "RuntimeGetVersion": lambda: attributes.DRIVER_VERSION,
        "GetDeviceCount": lambda: 1,
        "GetDevice": lambda: 0,
        "SetDevice": lambda ordinal: _nothing(cuda.require_device(ordinal)),
        "GetDeviceProperties": properties,
        "DeviceSynchronize": cuda.gpu.synchronize,
    }


def _config(config: Any) -> LaunchConfig:
    grid, block = (
        (config.gridDimX, config.gridDimY, config.gridDimZ),
        (config.blockDimX, config.blockDimY, config.blockDimZ),
    )
    given = config.attrs[: config.numAttrs]
    return with_attributes(grid, block, config.sharedMemBytes, int(config.hStream), [each.getPtr() for each in given])


def _parameters(cuda: Runtime, handle: int, given: Any) -> list[bytes]:
    """cuda.bindings takes an array of pointers, or a pair of values and their ctypes."""
    if not isinstance(given, tuple):
        return cuda.read_parameters(
            handle, _address(given or 0) if not isinstance(given, np.ndarray) else _address(given)
        )
    kernel, parameters = cuda.find(handle, Kernel), []
    for declared, value, kind in zip(kernel.module.parameters[kernel.name], *given, strict=True):
        if hasattr(value, "getPtr"):
            value = ctypes.string_at(value.getPtr(), declared.size)
        elif kind is None or isinstance(value, ctypes._SimpleCData):
            value = bytes(value)
        parameters.append(packed(declared, value if isinstance(value, bytes) else bytes(kind(value))))
    return parameters


def _encode_tiled(cuda: Runtime, *arguments: Any) -> Any:
    dtype, rank, address, dims, strides, box, steps, interleave, swizzle, _promotion, fill = arguments
    dims, strides, box, steps = (
        [*map(int, each[: int(rank) - (each is strides)])] for each in (dims, strides, box, steps)
    )
    encoded = cuda.encode_tiled(
        int(dtype), _address(address), dims, strides, box, steps, *map(int, (interleave, swizzle, fill))
    )
    result = driver.CUtensorMap()
    ctypes.memmove(result.getPtr(), encoded, len(encoded))
    return result
