"""Compiles a `@cute.jit` launcher with no GPU, and records the launches that its host code makes.

This file and host_trace.py use private interfaces of the DSL: the compiled MLIR module, whose calls into the CUDA
runtime are answered here. tests/bundle/test_recorder.py pins them.
"""

import contextlib
import ctypes
import functools
import inspect
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass._mlir.execution_engine import ExecutionEngine
from cutlass.base_dsl.runtime import cuda as cuda_helpers
from cutlass.cute.runtime import make_fake_tensor, make_ptr
from cutlass.cutlass_dsl import CuTeDSL
from packaging.version import Version

from warpsmith.bundle.format import Launch
from warpsmith.bundle.launch_config import LaunchConfig, read_config
from warpsmith.errors import CandidateError
from warpsmith.hardware import MAX_SHARED_PER_BLOCK, SHARED_PER_SM, gpu_for_arch

_TYPES = {
    "bool": "Boolean",
    "uint8": "Uint8",
    "int8": "Int8",
    "uint16": "Uint16",
    "int16": "Int16",
    "uint32": "Uint32",
    "int32": "Int32",
    "uint64": "Uint64",
    "int64": "Int64",
    "float16": "Float16",
    "bfloat16": "BFloat16",
    "float32": "Float32",
    "float64": "Float64",
    "float8_e4m3fn": "Float8E4M3FN",
    "float8_e5m2": "Float8E5M2",
    "float8_e8m0fnu": "Float8E8M0FNU",
}
# DSL 4.9 announces a new meaning for the % of negative integers. A kernel must mean the same under each version.
_SAME_MEANING = " --divmod-semantics=legacy" if Version(cutlass.__version__) >= Version("4.9") else ""
_NO_REASON = "Failure while executing pass pipeline"
_compiling = threading.Lock()


def pointer(dtype: str, address: int) -> Any:
    """A pointer into global memory. `dtype` is torch's name for the element type."""
    if dtype not in _TYPES:
        raise TypeError(f"CuTe has no element type for torch.{dtype}")
    return make_ptr(getattr(cutlass, _TYPES[dtype]), address, cutlass.AddressSpace.gmem, assumed_align=16)


class StaticTensor:
    """Arrives in the launcher as a `cute.Tensor` in global memory, with a static layout."""

    def __init__(self, dtype: str, address: int, shape: Sequence[int], strides: Sequence[int]) -> None:
        self._pointer = pointer(dtype, address)
        self._type = make_fake_tensor(self._pointer.dtype, tuple(shape), tuple(strides), assumed_align=16)

    def __get_mlir_types__(self) -> Any:
        return self._type.__get_mlir_types__()

    def __new_from_mlir_values__(self, values: Any) -> Any:
        return self._type.__new_from_mlir_values__(values)

    def __c_pointers__(self) -> Any:
        return self._pointer.__c_pointers__()  # a tensor with a static layout is only its address

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self._type)  # the DSL checks a `cute.Tensor` annotation with isinstance

    def __str__(self) -> str:
        return str(self._type)


class UnknownCall(CandidateError):
    """The launcher's host code does more than launch kernels."""


def require_plain(config: LaunchConfig) -> None:
    if config.stream:
        raise CandidateError("every launch must use the stream that the launcher is given")
    if config.unknown_attributes or config.events or config.preferred_cluster:
        raise CandidateError("a bundle cannot hold a launch with events, or with two sizes of cluster")


class Compiled:
    """One compiled launcher. If its arguments leave out its stream, that is the default one."""

    def __init__(
        self,
        launcher: Callable[..., Any],
        arguments: Sequence[Any],
        arch: str,
        lint: bool = True,
        sms: int = 0,
        *,
        keywords: Mapping[str, Any] | None = None,
        more_options: str = "",
    ) -> None:
        """`lint` turns on the DSL's static checks, which also refuse some sound kernels."""
        self.device_attributes = _device_attributes(arch, sms)
        self._signature, self._keywords = inspect.signature(launcher), dict(keywords or {})
        given = _with_stream(self._signature, arguments, self._keywords)
        # Each of the DSL's dialects has a compiler of its own, which the launcher's decorator chose.
        dsl = _dialect_of(launcher)
        with _compiling, _targeting(dsl, arch, sms), tempfile.TemporaryDirectory() as folder:
            options = f"--gpu-arch {arch} --keep-ptx --generate-line-info --dump-dir '{folder}'{_SAME_MEANING}"
            options = f"{more_options} {options}".strip()
            compile_with = functools.partial(cute.compile, launcher, *given.args, **given.kwargs)
            try:
                self._compiled = compile_with(options=options + " warnings{nvvm}" * lint)
            except Exception as error:
                if lint and str(error).rstrip().endswith(_NO_REASON):
                    compile_with(options=options)  # raises the reason, which DSL 4.9 drops while it lints
                raise
            ptx = self._compiled.__ptx__
        if not ptx or ".entry" not in ptx:
            raise CandidateError("the launcher launches no kernel")
        # The DSL's names spell out every argument, with object addresses. Ours make equal code equal text.
        entries = re.findall(r"\.entry\s+([\w$]+)", ptx)
        self.kernel_names = {name: f"kernel{index}" for index, name in enumerate(entries)}
        longest_first = "|".join(map(re.escape, sorted(entries, key=len, reverse=True)))
        self.ptx: str = re.sub(longest_first, lambda match: self.kernel_names[match[0]], ptx.rstrip("\0"))
        self.module, self.function_name = self._compiled.ir_module, self._compiled.function_name
        self.carveouts: dict[str, int] = {
            self.kernel_names[name]: percent
            for name, attributes in self._compiled.kernel_info.items()
            for key, percent in attributes.items()
            if key.name.endswith("PREFERRED_SHARED_MEMORY_CARVEOUT") and percent >= 0 and name in self.kernel_names
        }
        """By kernel. The DSL sets them as attributes when it loads the code, and not in the host function."""

    def used_parameter_bytes(self, kernel: str) -> list[list[bool]]:
        return _used_parameter_bytes(self.ptx, kernel)


class Recorder(Compiled):
    """It runs the host code natively, on real arguments."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._kernels: list[str] = []
        self._launches: list[tuple[Launch, LaunchConfig]] = []
        self._failure: Exception | None = None
        self._load()

    def record(self, arguments: Sequence[Any]) -> list[Launch]:
        """Runs the host code on these arguments, which must have the types of the compiled ones."""
        launches = self.record_configs(arguments)
        for _, config in launches:
            require_plain(config)
        return [launch for launch, _ in launches]

    def record_configs(self, arguments: Sequence[Any]) -> list[tuple[Launch, LaunchConfig]]:
        """The same, on any streams and with any attributes."""
        self._launches = []
        # A compiled function no longer takes its Constexpr arguments.
        given = _with_stream(self._signature, arguments, self._keywords)
        given.apply_defaults()
        dynamic = self._compiled.execution_args.signature.bind_partial()
        values = given.arguments | given.kwargs | {f"_vararg_{i}": value for i, value in enumerate(given.args)}
        dynamic.arguments = {name: values[name] for name in dynamic.signature.parameters}
        packed, _keep_alive = self._compiled.generate_execution_args(*dynamic.args, **dynamic.kwargs)
        self._call("_mlir_ciface_" + self._compiled.function_name, *packed)
        if not self._launches:
            raise CandidateError("the launcher launches no kernel")
        return self._launches

    def _load(self) -> None:
        c = ctypes
        int_pointer, handles = c.POINTER(c.c_int), c.POINTER(c.c_void_p)
        known: dict[str, tuple[Any, ...]] = {
            "_cudaLaunchKernelEx": (self._launch, c.c_void_p, c.c_void_p, handles),
            "_cudaLibraryGetKernel": (self._get_kernel, handles, c.c_void_p, c.c_char_p),
            "_cudaDeviceGetAttribute": (self._get_attribute, int_pointer, c.c_int),
            "_cudaGetDevice": (lambda out: out.__setitem__(0, 0), int_pointer),
            "_cuKernelGetAttribute": (lambda out: out.__setitem__(0, 0), int_pointer),
        }
        module = self._compiled.ir_module
        self._callbacks = []
        with module.context:
            self._engine = ExecutionEngine(module, opt_level=0)
            for operation in module.body.operations:
                symbol = operation.attributes["sym_name"].value if "sym_name" in operation.attributes else ""
                if symbol.startswith("_cu"):
                    function, *types = known.get(symbol, (self._other_call(symbol),))
                    self._callbacks.append(c.CFUNCTYPE(c.c_int, *types)(self._guarded(function)))
                    self._engine.raw_register_runtime(symbol, c.cast(self._callbacks[-1], c.c_void_p))
        self._library = c.pointer(c.c_void_p())
        self._call("cuda_init", c.addressof(self._library))
        self._call("cuda_load", c.addressof(self._library))

    def _call(self, name: str, *addresses: Any) -> None:
        status = ctypes.c_int()
        packed = (ctypes.c_void_p * (len(addresses) + 1))(*addresses, ctypes.addressof(status))
        with self._compiled.ir_module.context:
            function = self._engine.raw_lookup(name)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(packed)
        if self._failure:
            raise self._failure
        if status.value:
            raise CandidateError(f"the launcher's host code failed with CUDA error {status.value}")

    def _guarded(self, function: Callable[..., None]) -> Callable[..., int]:
        """ctypes drops an exception that is raised in a callback, so keep it for the caller."""

        def callback(*arguments: Any) -> int:
            try:
                function(*arguments)
            except Exception as error:
                self._failure = self._failure or error
                return 1
            return 0

        return callback

    def _other_call(self, symbol: str) -> Callable[[], None]:
        def call() -> None:
            if not re.search("LibraryLoadData|SetAttribute", symbol):
                raise UnknownCall(f"the launcher calls {symbol[1:]}; it may only launch kernels")

        return call

    def _get_attribute(self, out: Any, attribute: int) -> None:
        out[0] = self.device_attributes.get(attribute, 0)

    def _get_kernel(self, handle: Any, _library: int, name: bytes) -> None:
        self._kernels.append(self.kernel_names[name.decode()])
        handle[0] = len(self._kernels)

    def _launch(self, config_address: int, handle: int, values: Any) -> None:
        config, kernel = read_config(config_address), self._kernels[handle - 1]
        parameters = tuple(
            bytes(byte * used for byte, used in zip(ctypes.string_at(values[index], len(mask)), mask, strict=True))
            for index, mask in enumerate(self.used_parameter_bytes(kernel))
        )
        config = replace(config, carveout_percent=self.carveouts.get(kernel, config.carveout_percent))
        self._launches.append((config.launch(kernel, parameters), config))


def _with_stream(
    signature: inspect.Signature, arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> inspect.BoundArguments:
    """The stream is the parameter whose name or annotation says so, or else the last."""
    with contextlib.suppress(TypeError):
        return signature.bind(*arguments, **keywords)
    for place, (name, parameter) in enumerate(signature.parameters.items()):
        if "stream" in f"{name} {parameter.annotation}".lower() and name not in keywords:
            if place > len(arguments) or parameter.kind == parameter.KEYWORD_ONLY:
                return signature.bind(*arguments, **keywords, **{name: CUstream(0)})
            return signature.bind(*arguments[:place], CUstream(0), *arguments[place:], **keywords)
    return signature.bind(*arguments, CUstream(0), **keywords)


def _used_parameter_bytes(ptx: str, kernel: str) -> list[list[bool]]:
    """Which bytes of each parameter the kernel can read. The others may be padding, full of stack litter."""
    masks = []
    for bits, name, count in re.findall(rf"\.param[^,)]*?\.[a-z](\d+)\s[^,)]*?({kernel}_param_\d+)(?:\[(\d+)\])?", ptx):
        mask = [False] * (int(bits) // 8 * int(count or 1))
        loads = re.findall(rf"ld\.param\S*?(?:\.v(\d))?\.[a-z](\d+)\s[^;]*\[{name}(?:\+(\d+))?\]", ptx)
        for lanes, width, offset in loads:
            for index in range(int(offset or 0), int(offset or 0) + int(lanes or 1) * int(width) // 8):
                mask[index] = True
        address_taken = len(re.findall(rf"{name}\b", ptx)) > len(loads) + 1
        is_map = len(mask) == 128 and re.search(rf"\.align 64 \.b8 {name}\b", ptx)  # its second half is never written
        masks.append([(used or address_taken) and not (is_map and index >= 64) for index, used in enumerate(mask)])
    return masks


def _dialect_of(launcher: Any) -> Any:
    inner = inspect.unwrap(launcher if inspect.isroutine(launcher) else type(launcher).__call__)
    return getattr(inner, "_dsl_object", None) or getattr(inner, "_dsl_cls", CuTeDSL)._get_dsl()


def _device_attributes(arch: str, sms: int) -> dict[int, int]:
    """By CUdevice_attribute, which the runtime's enum agrees with. With no `sms`, the architecture's usual count."""
    major, minor = divmod(int(re.sub(r"\D", "", arch)), 10)
    return {16: sms or gpu_for_arch(arch).sms, 75: major, 76: minor, 81: SHARED_PER_SM, 97: MAX_SHARED_PER_BLOCK}


@contextlib.contextmanager
def _targeting(dsl: Any, arch: str, sms: int) -> Iterator[None]:
    """While it traces, the DSL asks for the present GPU's architecture and limits. Answer for the target."""
    attributes = _device_attributes(arch, sms)
    capability = attributes[75], attributes[76]
    with (
        mock.patch.object(dsl.envar, "_arch", arch),
        mock.patch.object(cuda_helpers, "get_device_attribute", lambda key, *_, **__: attributes[int(key)]),
        mock.patch.object(cuda_helpers, "get_compute_capability_major_minor", lambda *_, **__: capability),
    ):
        yield
