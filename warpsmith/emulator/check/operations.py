"""Runs torch's operations on the virtual GPU's tensors: on the CPU, and in the order of the current stream."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from warpsmith.emulator.check import block_scaled, products
from warpsmith.emulator.check.gpu import DEFAULT_STREAM, VirtualGpu
from warpsmith.emulator.check.memory import allocation_of, bytes_of, move_to_gpu, rows_of
from warpsmith.emulator.check.work import HostWork, Touch, caller

_MOST_FILLED_BYTES = 256 << 20
_CUDA = torch._C.DispatchKey.CUDA


class _Thread(threading.local):
    stream = DEFAULT_STREAM
    to_gpu: bool | None = None
    """Where the call that is under way has asked for its result. None if with its inputs."""


current = _Thread()


@contextlib.contextmanager
def placing(to_gpu: bool | None) -> Iterator[None]:
    before, current.to_gpu = current.to_gpu, to_gpu
    try:
        yield
    finally:
        current.to_gpu = before


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def adopt(tensor: torch.Tensor) -> None:
    """Puts it on the GPU, under a name by which a finding's reader can find it."""
    if torch._C._has_storage(tensor) and not tensor.is_meta and not allocation_of(tensor):
        site, dtype = caller(), str(tensor.dtype).removeprefix("torch.")
        move_to_gpu(
            tensor.untyped_storage(), f"{dtype} {list(tensor.shape)} from {site.file.rpartition('/')[2]}:{site.line}"
        )


class _Traits(NamedTuple):
    written: list[tuple[int, str]]
    moves_no_data: bool
    allocates: bool
    """It makes a tensor and leaves it unwritten."""
    reads: bool
    waits: bool
    """The host needs its result."""


@cache
def _traits(operation: Any) -> _Traits:
    name, tags = operation.overloadpacket.__name__, set(operation.tags)
    arguments = enumerate(operation._schema.arguments)
    return _Traits(
        [(place, each.name) for place, each in arguments if each.alias_info and each.alias_info.is_write],
        operation.is_view or torch.Tag.inplace_view in tags or name in ("_unsafe_view", "is_same_size", "is_set_to"),
        name.startswith(("empty", "new_empty")),
        not (name.endswith("_like") or name.startswith("new_")),
        torch.Tag.data_dependent_output in tags or (torch.Tag.dynamic_output_shape in tags and name != "index"),
    )


class OnStreams(TorchDispatchMode):
    def __init__(self, gpu: VirtualGpu, reenter: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        """`reenter` turns the virtual GPU on again, for a program's own operator."""
        super().__init__()
        self._gpu, self._reenter = gpu, reenter

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = tensors_in((args, kwargs))
        resident = [tensor for tensor in inputs if allocation_of(tensor)]
        if func.namespace == "prim":  # a question that a subclass of tensor answers
            return func(*args, **kwargs)
        if func.namespace not in ("aten", "prims", "profiler"):
            return self._call_custom(func, args, kwargs, bool(resident or current.to_gpu))
        traits, to_gpu = _traits(func), bool(resident) if current.to_gpu is None else current.to_gpu
        written = tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in traits.written])
        self._before_resizing(func, written)
        if traits.moves_no_data or not (resident or to_gpu):
            return func(*args, **kwargs)
        if traits.allocates:
            return _filled(func(*args, **kwargs), self._gpu.unwritten_byte) if to_gpu else func(*args, **kwargs)

        copies = func.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten._to_copy) and not (
            to_gpu and len(resident) == len(inputs)
        )
        stream, results = current.stream, list[Any]()

        def perform() -> list[Touch]:
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                value = self._compute(func, args, kwargs)
                for kept, fresh in zip(
                    tensors_in(results), tensors_in(value), strict=False
                ):  # when a graph is replayed
                    kept.detach().copy_(fresh)
                results[:] = results or [value]
                made = [tensor for tensor in tensors_in(results) if not written and to_gpu]
                for tensor in made:
                    adopt(tensor)
                touched = [(tensor, False) for tensor in resident * traits.reads] + [
                    (each, True) for each in written + made
                ]
                return [
                    Touch(t.untyped_storage(), rows, writes)
                    for t, writes in touched
                    if allocation_of(t)
                    for rows in rows_of(t)
                ]

        work = HostWork(caller(f"torch's {func.overloadpacket.__name__}"), perform, not copies)
        if self._gpu.is_capturing(stream):  # nothing is written, but the program needs a result of the right shape
            if written:
                results.append(
                    written[0] if len(func._schema.returns) == 1 else tuple(written) if func._schema.returns else None
                )
            else:
                perform()
        self._gpu.submit(work, stream)
        blocks = copies and not (kwargs.get("non_blocking") or (len(args) > 2 and args[2]))
        if traits.waits or blocks:
            self._gpu.synchronize(self._gpu.record(stream))
        return results[0]

    def _compute(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            instead = block_scaled.stand_in(func, args, kwargs) or products.stand_in(func, args, kwargs)
            return instead() if instead else func(*args, **kwargs)
        except NotImplementedError as error:
            raise self._gpu.give_up(
                f"torch cannot run {func.name()} on a CPU: {str(error).splitlines()[0][:120]}"
            ) from None

    def _before_resizing(self, func: Any, written: list[torch.Tensor]) -> None:
        resizes = "resize" in func.__name__
        for tensor in written:
            if (
                (resizes or not tensor.numel())
                and (allocation := allocation_of(tensor))
                and allocation.index is not None
            ):
                self._gpu.forget_buffers()

    def _call_custom(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], on_gpu: bool) -> Any:
        """An operator that is written in Python launches its kernels as any other Python does."""
        has_kernel = on_gpu and func.has_kernel_for_dispatch_key(_CUDA)
        if has_kernel and re.search(
            r"(?m)^CUDA: registered at \S+\.(cpp|cu|cc|h):", torch._C._dispatch_dump(func.name())
        ):
            raise self._gpu.give_up(f"the emulator has no PTX for the compiled operator {func.name()}")
        with self._reenter(), placing(None):
            return func.redispatch(
                torch._C.DispatchKeySet(_CUDA if has_kernel else torch._C.DispatchKey.CPU), *args, **kwargs
            )


def _filled(tensor: torch.Tensor, byte: int) -> torch.Tensor:
    adopt(tensor)
    if allocation_of(tensor) and 0 < (storage := tensor.untyped_storage()).nbytes() <= _MOST_FILLED_BYTES:
        bytes_of(storage).fill(byte)
    return tensor
