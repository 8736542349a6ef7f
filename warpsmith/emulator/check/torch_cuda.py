"""Puts the virtual GPU behind torch: its tensors, and the functions and classes of torch.cuda."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.utils.dlpack

from warpsmith.emulator.check import attributes
from warpsmith.emulator.check.gpu import DEFAULT_STREAM
from warpsmith.emulator.check.memory import allocation_of
from warpsmith.emulator.check.operations import OnStreams, current
from warpsmith.emulator.check.runtime import Runtime, TimedEvent
from warpsmith.emulator.check.tensors import GPU, AsCuda, is_gpu
from warpsmith.emulator.check.work import Graph

_cuda: Runtime


class Stream:
    device, device_index, priority = GPU, 0, 0

    def __init__(self, device: Any = None, priority: int = 0, *, handle: int | None = None) -> None:
        self.cuda_stream = self.stream_id = _cuda.gpu.create_stream() if handle is None else _cuda.stream(int(handle))
        self._outer: list[int] = []

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: "Event | None" = None) -> "Event":
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def synchronize(self) -> None:
        _cuda.synchronize_stream(self.cuda_stream)

    def query(self) -> bool:
        self.synchronize()
        return True

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __enter__(self) -> "Stream":
        self._outer.append(current.stream)
        current.stream = self.cuda_stream
        return self

    def __exit__(self, *_: object) -> None:
        current.stream = self._outer.pop()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.cuda_stream == self.cuda_stream

    def __hash__(self) -> int:
        return self.cuda_stream


class Event:
    device = GPU

    def __init__(self, enable_timing: bool = False, *_: object, **__: object) -> None:
        self._event = TimedEvent(times=enable_timing)
        self.cuda_event = _cuda.new_handle(self._event)

    def record(self, stream: Stream | None = None) -> None:
        _cuda.record(self._event, stream.cuda_stream if stream else current.stream)

    def wait(self, stream: Stream | None = None) -> None:
        _cuda.gpu.wait(stream.cuda_stream if stream else current.stream, self._event.point)

    def synchronize(self) -> None:
        _cuda.gpu.synchronize(self._event.point)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end: "Event") -> float:
        return _cuda.elapsed_ms(self._event, end._event)


class CUDAGraph:
    def __init__(self, keep_graph: bool = False) -> None:
        self._graph: Graph | None = None

    def capture_begin(self, *_: object, **__: object) -> None:
        _cuda.gpu.begin_capture(current.stream)

    def capture_end(self) -> None:
        self._graph = _cuda.gpu.end_capture(current.stream)

    def replay(self) -> None:
        if not self._graph:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        _cuda.gpu.replay(self._graph, current.stream)

    def reset(self) -> None:
        self._graph = None

    def instantiate(self) -> None:
        """A replay needs nothing more than the capture."""

    def pool(self) -> tuple[int, int]:
        return 0, 0


@contextlib.contextmanager
def _capturing(graph: CUDAGraph, pool: object = None, stream: Stream | None = None, **_: object) -> Iterator[None]:
    _cuda.gpu.synchronize()
    with stream or Stream():
        graph.capture_begin()
        try:
            yield
        finally:
            graph.capture_end()


def _properties(_device: object = None) -> SimpleNamespace:
    model = _cuda.gpu.model
    known = attributes.attributes_of(model)
    return SimpleNamespace(
        name=attributes.name_of(model),
        major=model.capability[0],
        minor=model.capability[1],
        total_memory=attributes.memory_bytes(model),
        multi_processor_count=model.sms,
        warp_size=known["WARP_SIZE"],
        L2_cache_size=known["L2_CACHE_SIZE"],
        clock_rate=known["CLOCK_RATE"],
        memory_clock_rate=known["MEMORY_CLOCK_RATE"],
        memory_bus_width=known["GLOBAL_MEMORY_BUS_WIDTH"],
        max_threads_per_block=known["MAX_THREADS_PER_BLOCK"],
        max_threads_per_multi_processor=known["MAX_THREADS_PER_MULTIPROCESSOR"],
        regs_per_multiprocessor=known["MAX_REGISTERS_PER_MULTIPROCESSOR"],
        shared_memory_per_block=known["MAX_SHARED_MEMORY_PER_BLOCK"],
        shared_memory_per_block_optin=known["MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"],
        shared_memory_per_multiprocessor=known["MAX_SHARED_MEMORY_PER_MULTIPROCESSOR"],
        is_integrated=0,
        is_multi_gpu_board=0,
        gcnArchName=attributes.name_of(model),
    )


def _functions() -> dict[str, Any]:
    def nothing(*_: object, **__: object) -> None:
        return None

    def require_device(device: Any = None) -> None:
        if device is not None and device != -1:
            is_gpu(device)

    def unknown() -> None:
        raise _cuda.gpu.give_up(f"the emulator does not know the call torch.cuda.{sys._getframe(2).f_code.co_name}")

    model = _cuda.gpu.model
    no_effect = [
        "init",
        "empty_cache",
        "ipc_collect",
        "reset_peak_memory_stats",
        "reset_max_memory_allocated",
        "_sleep",
    ]
    no_effect += ["set_rng_state", "set_rng_state_all", "seed", "seed_all", "_lazy_call", "set_sync_debug_mode"]
    counts = ("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
    return {
        **dict.fromkeys(no_effect, nothing),
        **dict.fromkeys(counts, lambda *_, **__: 0),
        **dict.fromkeys(
            ("is_available", "is_initialized", "is_bf16_supported", "is_tf32_supported"), lambda *_, **__: True
        ),
        **dict.fromkeys(
            ("manual_seed", "manual_seed_all"), lambda seed: nothing(torch.default_generator.manual_seed(int(seed)))
        ),
        **{each.__name__: each for each in (Stream, Event, CUDAGraph)},
        "_lazy_init": unknown,
        "device_count": lambda: 1,
        "set_device": require_device,
        "_exchange_device": lambda index: -1 if index < 0 else 0,
        "_maybe_exchange_device": lambda index: -1 if index < 0 else 0,
        "get_device_properties": _properties,
        "get_device_name": lambda device=None: attributes.name_of(model),
        "get_device_capability": lambda device=None: model.capability,
        "get_arch_list": lambda: [model.arch.removesuffix("a")],
        "mem_get_info": lambda device=None: (attributes.memory_bytes(model),) * 2,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "synchronize": lambda device=None: _cuda.gpu.synchronize(),
        "current_stream": lambda device=None: Stream(handle=current.stream),
        "default_stream": lambda device=None: Stream(handle=DEFAULT_STREAM),
        "ExternalStream": lambda stream_ptr, device=None: Stream(handle=stream_ptr),
        "get_stream_from_external": lambda data_ptr, device=None: Stream(handle=data_ptr),
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "set_stream": lambda stream: setattr(current, "stream", stream.cuda_stream),
        "is_current_stream_capturing": lambda: _cuda.gpu.is_capturing(current.stream),
        "graph": _capturing,
        "graph_pool_handle": lambda: (0, 0),
    }


class _AnyGenerator(type(torch.Generator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch._C.Generator)


class _Generator(torch.Generator, metaclass=_AnyGenerator):
    def __new__(cls, device: Any = "cpu") -> "_Generator":
        return super().__new__(cls, "cpu" if is_gpu(device) else device)  # type: ignore[call-arg]


def _replace(module: ModuleType, functions: dict[str, Any]) -> None:
    """Dynamo keeps rules by function, and refuses one that has two names."""

    def copy_of(function: Any) -> Any:
        return (
            function if isinstance(function, type) else lambda *arguments, **keywords: function(*arguments, **keywords)
        )

    vars(module).update({name: copy_of(function) for name, function in functions.items()})


def install(cuda: Runtime) -> None:
    """For the rest of the process."""
    global _cuda
    _cuda = cuda
    # TVM-FFI would read a tensor's true device from C++. And torch.compile would emit kernels for a GPU.
    os.environ |= {"TVM_FFI_DISABLE_TORCH_C_DLPACK": "1", "TORCHDYNAMO_DISABLE": "1"}
    if "__dlpack_c_exchange_api__" in vars(torch.Tensor):
        del torch.Tensor.__dlpack_c_exchange_api__
    functions = _functions()
    _replace(torch.cuda, functions)
    alike = (
        "is_available",
        "device_count",
        "synchronize",
        "current_stream",
        "set_stream",
        "empty_cache",
        "memory_allocated",
    )
    more = {"current_device_index": lambda: 0, "current_accelerator": lambda **_: torch.device("cuda")}
    _replace(
        torch.accelerator,
        {name: functions[name] for name in alike} | more | {"set_device_index": functions["set_device"]},
    )
    _replace(
        torch.cuda.nvtx, dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), lambda *_: 0)
    )
    vars(torch._C).update(_cuda_getCurrentRawStream=lambda _device: current.stream, _cuda_getDevice=lambda: 0)
    vars(torch._C).update(
        dict.fromkeys(("_accelerator_exchangeDevice", "_accelerator_maybeExchangeDevice"), lambda _: 0)
    )
    vars(torch).update(Generator=_Generator)

    as_cuda = AsCuda(cuda.gpu)

    @contextlib.contextmanager
    def turned_on() -> Iterator[None]:
        with torch._C._EnableTorchFunction(), as_cuda, OnStreams(cuda.gpu, turned_on):
            yield

    def to_dlpack(tensor: torch.Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            capsule = torch._C._to_dlpack(tensor)
            return as_cuda.as_cuda(tensor, capsule) if allocation_of(tensor) else capsule

    def run_backward(*arguments: Any, run: Any = torch.autograd.graph._engine_run_backward, **keywords: Any) -> Any:
        with as_cuda:  # torch turns it off for the call of backward(), in which a program's own functions run
            return run(*arguments, **keywords)

    def run_thread(thread: threading.Thread, run: Any = threading.Thread._bootstrap_inner) -> None:  # type: ignore[attr-defined]
        with turned_on():
            run(thread)

    def profile_cpu(profile: Any, /, *, start: Any = torch.profiler.profile.__init__, **keywords: Any) -> None:
        start(profile, **keywords | {"activities": [torch.profiler.ProfilerActivity.CPU]})

    torch.profiler.profile.__init__ = profile_cpu  # type: ignore[assignment]
    vars(torch.utils.dlpack).update(to_dlpack=to_dlpack)
    vars(torch.autograd).update(_engine_run_backward=run_backward)
    threading.Thread._bootstrap_inner = run_thread  # type: ignore[attr-defined]
    as_cuda.__enter__()
    OnStreams(cuda.gpu, turned_on).__enter__()
