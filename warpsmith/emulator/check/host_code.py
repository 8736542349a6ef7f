"""The CuTe DSL on the virtual GPU: keeps the PTX of what it compiles, and answers the CUDA calls of its host code."""

import ctypes
import os
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warpsmith.bundle.launch_config import LaunchConfig, read_config
from warpsmith.emulator import _core
from warpsmith.emulator.check import binaries
from warpsmith.emulator.check.gpu import CudaError
from warpsmith.emulator.check.runtime import Refused, Runtime, TimedEvent

_NOT_SUPPORTED, _UNKNOWN_ERROR = 801, 999  # cudaError_t
_Handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64 * 15))
_handlers: list[Any] = []  # the core has only its address


def install(cuda: Runtime, on_fault: Callable[[BaseException], None]) -> None:
    """Before the DSL is imported. `on_fault` gets an exception of ours, which cannot pass through its host code."""
    settings = {"ARCH": cuda.gpu.model.arch, "LINEINFO": "1", "DISABLE_FILE_CACHING": "1"}
    for dialect in ("CUTE_DSL", "CUTE_EXPERIMENTAL_DSL"):
        os.environ |= {f"{dialect}_{name}": value for name, value in settings.items()}
    table = _calls(cuda)

    def handle(name: bytes, arguments: Any) -> int:
        try:
            if not (function := table.get(re.sub("^cu(da)?|_v2$", "", name.decode()))):
                raise cuda.gpu.give_up(f"the emulator does not know the CUDA call {name.decode()}")
            function(*arguments[0])
        except (Refused, CudaError) as error:
            print(f"warpsmith: {name.decode()}: {error}", file=sys.stderr)
            return error.code if isinstance(error, Refused) else _NOT_SUPPORTED
        except BaseException as error:
            on_fault(error)
            return _UNKNOWN_ERROR
        return 0

    _handlers.append(_Handler(handle))
    symbols = ctypes.CDLL(_core.__file__, ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(symbols, "warpsmith_cuda_handler").value = ctypes.cast(_handlers[-1], ctypes.c_void_p).value
    _keep_ptx()
    _link_to_core()
    _join_broken_lines()


def _join_broken_lines() -> None:
    """The compiler puts line information between the lines of inline PTX, even inside an instruction."""
    from cutlass._mlir.dialects import llvm

    def joined(value: Any) -> Any:
        return re.sub(r"(?m)^((?:(?!//).)*,)[ \t]*\n", r"\1 ", value) if isinstance(value, str) else value

    inline = llvm.inline_asm
    llvm.inline_asm = lambda *given, **named: inline(*map(joined, given), **{k: joined(v) for k, v in named.items()})


def _link_to_core() -> None:
    """Host code that is loaded from a file looks in the DSL's own libraries before it looks in the process."""
    from cutlass.base_dsl.dsl import BaseDSL

    libraries = BaseDSL.get_shared_libs
    BaseDSL.get_shared_libs = lambda self: [_core.__file__, *libraries(self)]


def _keep_ptx() -> None:
    from cutlass.base_dsl.compiler import Compiler

    compile_module = Compiler.compile

    def compile_and_keep(self: Any, module: Any, pipeline: str, *arguments: Any, **keywords: Any) -> Any:
        if "cubin-chip=" not in pipeline:
            return compile_module(self, module, pipeline, *arguments, **keywords)
        with tempfile.TemporaryDirectory() as folder:
            for kind in ("ptx", "cubin"):
                if f"dump-{kind}-path=" not in pipeline:
                    pipeline = pipeline.replace("cubin-chip=", f"dump-{kind}-path='{folder}/code' cubin-chip=", 1)
            compiled = compile_module(self, module, pipeline, *arguments, **keywords)
            options = dict(re.findall(r"([\w-]+)=('[^']*'|[^\s}]+)", pipeline))
            ptx, cubin = (
                Path(f"{options[f'dump-{kind}-path'].strip(chr(39))}.{options['cubin-chip']}.{kind}")
                for kind in ("ptx", "cubin")
            )
            if ptx.exists() and cubin.exists():
                binaries.remember(cubin.read_bytes(), ptx.read_text(errors="replace").rstrip("\0"))
        return compiled

    Compiler.compile = compile_and_keep


def _int(word: int) -> int:
    """The top half of a register that holds an int means nothing."""
    return ctypes.c_int(word).value


def _put(address: int, value: float, kind: Any = ctypes.c_uint64) -> None:
    kind.from_address(address).value = value


def _calls(cuda: Runtime) -> dict[str, Callable[..., object]]:
    """By their names without cu or cuda. Each gets fifteen words, whatever it takes."""
    gpu, c_int = cuda.gpu, ctypes.c_int

    def text(address: int) -> str:
        return ctypes.string_at(address).decode()

    def event(handle: int) -> TimedEvent:
        return cuda.find(handle, TimedEvent)

    def launch_plainly(kernel: int, *words: int) -> None:
        x, y, z, threads_x, threads_y, threads_z = map(_int, words[:6])
        config = LaunchConfig((x, y, z), (threads_x, threads_y, threads_z), words[7], words[8])
        cuda.launch(kernel, config, cuda.read_parameters(kernel, words[6]))

    def copy(to: int, source: int, size: int, stream: int | None) -> None:
        cuda.copy(to, source, size, (cuda.is_on_device(to), cuda.is_on_device(source)), stream)

    def get_global(out: int, size: int, library: int, name: int, *_: int) -> None:
        for address, value in zip((out, size), cuda.get_global(library, text(name)), strict=True):
            if address:
                _put(address, value)

    def encode_tiled(out: int, dtype: int, rank: int, address: int, *words: int) -> None:
        dims, strides = (
            (ctypes.c_uint64 * count).from_address(at)[:] if count else []
            for at, count in zip(words, (_int(rank), _int(rank) - 1), strict=False)
        )
        box, steps = ((ctypes.c_uint32 * _int(rank)).from_address(at)[:] for at in words[2:4])
        interleave, swizzle, _promotion, fill = map(_int, words[4:8])
        encoded = cuda.encode_tiled(_int(dtype), address, dims, strides, box, steps, interleave, swizzle, fill)
        ctypes.memmove(out, encoded, len(encoded))

    return {
        "TensorMapEncodeTiled": encode_tiled,
        "TensorMapReplaceAddress": lambda tensor_map, address, *_: _put(tensor_map, address),
        **dict.fromkeys(("LibraryUnload", "StreamDestroy", "ProfilerStart", "ProfilerStop"), lambda *_: None),
        **dict.fromkeys(("Malloc", "MallocAsync"), lambda out, size, *_: _put(out, cuda.allocate(size))),
        **dict.fromkeys(
            ("FuncSetAttribute", "KernelSetAttributeForDevice"),
            lambda kernel, key, value, *_: cuda.set_kernel_attribute(kernel, _int(key), _int(value)),
        ),
        **dict.fromkeys(("GetDevice", "DeviceGet"), lambda out, *_: _put(out, 0, c_int)),
        "GetDeviceCount": lambda out, *_: _put(out, 1, c_int),
        "SetDevice": lambda device, *_: cuda.require_device(_int(device)),
        "DeviceGetAttribute": lambda out, key, *_: _put(out, cuda.device_attribute(_int(key)), c_int),
        "DeviceSynchronize": lambda *_: gpu.synchronize(),
        "LibraryLoadData": lambda out, image, *_: _put(out, cuda.load(binaries.image_at(image))),
        "LibraryGetKernel": lambda out, library, name, *_: _put(out, cuda.get_kernel(library, text(name))),
        "LibraryGetGlobal": get_global,
        "KernelGetAttribute": lambda out, key, kernel, *_: _put(out, cuda.kernel_attribute(kernel, _int(key)), c_int),
        "OccupancyMaxActiveBlocksPerMultiprocessor": lambda out, kernel, threads, shared, *_: _put(
            out, cuda.blocks_per_sm(kernel, _int(threads), shared), c_int
        ),
        "LaunchKernel": launch_plainly,
        "LaunchKernelEx": lambda config, kernel, values, *_: cuda.launch(
            kernel, read_config(config), cuda.read_parameters(kernel, values)
        ),
        "Free": lambda address, *_: cuda.free(address),
        "FreeAsync": lambda address, *_: cuda.free(address, waits=False),
        "Memcpy": lambda to, source, size, *_: copy(to, source, size, None),
        "MemcpyAsync": lambda to, source, size, _kind, stream, *_: copy(to, source, size, stream),
        "Memset": lambda to, value, size, *_: cuda.fill(to, _int(value), 1, size, None),
        "MemsetAsync": lambda to, value, size, stream, *_: cuda.fill(to, _int(value), 1, size, stream),
        "StreamCreate": lambda out, *_: _put(out, gpu.create_stream(blocking=True)),
        "StreamSynchronize": lambda stream, *_: cuda.synchronize_stream(stream),
        "StreamWaitEvent": lambda stream, handle, *_: gpu.wait(cuda.stream(stream), event(handle).point),
        **dict.fromkeys(
            ("EventCreate", "EventCreateWithFlags"), lambda out, *_: _put(out, cuda.new_handle(TimedEvent()))
        ),
        **dict.fromkeys(("EventSynchronize", "EventQuery"), lambda handle, *_: gpu.synchronize(event(handle).point)),
        "EventRecord": lambda handle, stream, *_: cuda.record(event(handle), stream),
        "EventElapsedTime": lambda out, start, end, *_: _put(
            out, cuda.elapsed_ms(event(start), event(end)), ctypes.c_float
        ),
        "EventDestroy": lambda handle, *_: cuda.destroy(handle),
    }
