"""The CUDA driver calls that we need, with errors as exceptions."""

import ctypes
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cuda

from warpsmith.bundle.format import Bundle, Launch

# What a kernel can cause, as against a fault of the machine or of ours.
_KERNEL_FAULTS = (
    "ILLEGAL_ADDRESS",
    "ILLEGAL_INSTRUCTION",
    "MISALIGNED_ADDRESS",
    "INVALID_ADDRESS_SPACE",
    "INVALID_PC",
    "ASSERT",
    "LAUNCH_FAILED",
    "LAUNCH_OUT_OF_RESOURCES",
    "HARDWARE_STACK_ERROR",
    "INVALID_CLUSTER_SIZE",
    "LAUNCH_TOO_LARGE",
)


class CudaError(RuntimeError):
    @property
    def caused_by_kernel(self) -> bool:
        return str(self).endswith(_KERNEL_FAULTS)


def call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(cuda, name)(*arguments)
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise CudaError(f"{name} failed with {status.name}")
    return results[0] if results else None


@dataclass(frozen=True)
class Card:
    name: str
    arch: str
    sms: int
    l2_bytes: int
    driver_version: int
    count: int = 1
    """Of GPUs in this machine."""


def own_gpu() -> int:
    """The first visible GPU, or this process's under torchrun."""
    return int(os.environ.get("LOCAL_RANK", 0))


def find_card() -> Card:
    """Raises RuntimeError if there is no GPU, or no driver."""
    call("cuInit", 0)
    device = call("cuDeviceGet", own_gpu())
    major, minor, sms, l2_bytes = (
        call("cuDeviceGetAttribute", getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT", "L2_CACHE_SIZE")
    )
    name = call("cuDeviceGetName", 256, device).split(b"\0")[0].decode().strip()
    return Card(name, f"sm_{major}{minor}a", sms, l2_bytes, call("cuDriverGetVersion"), call("cuDeviceGetCount"))


class Launcher:
    """Loads and launches bundles in the context that is current."""

    def __init__(self, arch: str) -> None:
        self._arch = arch
        self._modules: dict[bytes, Any] = {}
        self._functions: dict[tuple[bytes, str, int], Any] = {}

    def load(self, bundle: Bundle) -> None:
        """Call before a graph capture that launches it."""
        if bundle.arch != self._arch:
            raise CudaError(f"the bundle is for {bundle.arch}, but this GPU is an {self._arch}")
        if bundle.cubin not in self._modules:
            self._modules[bundle.cubin] = call("cuModuleLoadData", bundle.cubin)
        attribute = cuda.CUfunction_attribute
        for launch in bundle.launches:
            function = call("cuModuleGetFunction", self._modules[bundle.cubin], launch.kernel.encode())
            self._functions[bundle.cubin, launch.kernel, launch.shared_bytes] = function
            most = max(
                size for cubin, kernel, size in self._functions if (cubin, kernel) == (bundle.cubin, launch.kernel)
            )
            call("cuFuncSetAttribute", function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
            call("cuFuncSetAttribute", function, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)

    def launch_on(self, stream: Any, bundle: Bundle, symbols: Mapping[str, float]) -> None:
        for launch in [each.bind(symbols) for each in bundle.launches]:
            values = [ctypes.create_string_buffer(value, len(value)) for value in launch.parameters]
            pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
            function = self._functions[bundle.cubin, launch.kernel, launch.shared_bytes]
            call(
                "cuLaunchKernelEx",
                self._config(launch, stream),
                function,
                ctypes.addressof(pointers) if values else 0,
                0,
            )

    def resident_clusters(self, bundle: Bundle) -> int:
        """How many clusters of its first launch the card holds at once."""
        launch = bundle.launches[0]
        function = self._functions[bundle.cubin, launch.kernel, launch.shared_bytes]
        return int(call("cuOccupancyMaxActiveClusters", function, self._config(launch, 0)))

    def _config(self, launch: Launch, stream: Any) -> Any:
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
        config.sharedMemBytes, config.hStream = launch.shared_bytes, stream
        attributes = []

        def value_of(name: str) -> Any:
            attributes.append(attribute := cuda.CUlaunchAttribute())
            attribute.id = getattr(cuda.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attribute.value

        if launch.pdl:
            value_of("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
        if launch.cooperative:
            value_of("COOPERATIVE").cooperative = 1
        if launch.carveout_percent is not None:
            value_of("PREFERRED_SHARED_MEMORY_CARVEOUT").sharedMemCarveout = launch.carveout_percent
        if launch.cluster != (1, 1, 1):
            size = value_of("CLUSTER_DIMENSION").clusterDim
            size.x, size.y, size.z = launch.cluster
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


class Device(Launcher):
    """One stream in the primary context, which torch shares. All work goes through it, in order."""

    def __init__(self) -> None:
        self.card = find_card()
        super().__init__(self.card.arch)
        call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", own_gpu())))
        flags = int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self.stream, self._side = (call("cuStreamCreate", flags) for _ in range(2))
        *self._events, self._branch = (call("cuEventCreate", 0) for _ in range(3))
        self._owned: list[tuple[str, Any]] = []

    def memory_bytes(self) -> int:
        return int(call("cuDeviceTotalMem", call("cuDeviceGet", own_gpu())))

    def allocate(self, size: int) -> int:
        self._owned.append(("cuMemFree", pointer := call("cuMemAlloc", size)))
        return int(pointer)

    def release(self) -> None:
        """Frees all memory and graphs."""
        self.synchronize()
        while self._owned:
            call(*self._owned.pop())

    def upload(self, address: int, data: Any) -> None:
        """`data` is a flat uint8 tensor on the host."""
        call("cuMemcpyHtoDAsync", address, data.data_ptr(), data.numel(), self.stream)
        self.synchronize()

    def download(self, data: Any, address: int) -> None:
        call("cuMemcpyDtoHAsync", data.data_ptr(), address, data.numel(), self.stream)
        self.synchronize()

    def copy(self, to: int, source: int, size: int) -> None:
        call("cuMemcpyDtoDAsync", to, source, size, self.stream)

    def synchronize(self) -> None:
        call("cuStreamSynchronize", self.stream)

    def launch(self, bundle: Bundle, symbols: Mapping[str, float]) -> None:
        self.launch_on(self.stream, bundle, symbols)

    def launch_aside(self, bundle: Bundle, symbols: Mapping[str, float]) -> None:
        """On a second stream, after the work so far. Later work waits for it only after `join`."""
        self._order(self.stream, self._side)
        self.launch_on(self._side, bundle, symbols)

    def join(self) -> None:
        self._order(self._side, self.stream)

    def _order(self, earlier: Any, later: Any) -> None:
        call("cuEventRecord", self._branch, earlier)
        call("cuStreamWaitEvent", later, self._branch, 0)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Captures the launches of `work` in a CUDA graph. Returns the function that replays it."""
        call("cuStreamBeginCapture", self.stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            work()
        finally:
            graph = call("cuStreamEndCapture", self.stream)
        executable = call("cuGraphInstantiate", graph, 0)
        self._owned += [("cuGraphDestroy", graph), ("cuGraphExecDestroy", executable)]
        return lambda: call("cuGraphLaunch", executable, self.stream)

    def time_us(self, replay: Callable[[], None]) -> float:
        """Times the second of two replays. The first keeps the GPU busy while the host queues it."""
        start, end = self._events
        replay()
        call("cuEventRecord", start, self.stream)
        replay()
        call("cuEventRecord", end, self.stream)
        call("cuEventSynchronize", end)
        return 1e3 * float(call("cuEventElapsedTime", start, end))
