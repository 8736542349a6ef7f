"""The public emulator, for unit-testing one's own CuTe DSL kernels without a GPU."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch

from warpsmith.bundle.format import BundleError
from warpsmith.bundle.launch_config import LaunchConfig
from warpsmith.bundle.recorder import Recorder, StaticTensor, UnknownCall
from warpsmith.emulator import host_pointers, tensor_map
from warpsmith.emulator.findings import Finding, verdict_of
from warpsmith.emulator.machine import DEFAULT_BUDGET, Access, Machine, buffer_address, usable_cores
from warpsmith.emulator.modules import Binary, Module, binary_of, packed, padded
from warpsmith.emulator.progress import ProgressLine
from warpsmith.emulator.ptx import PtxError
from warpsmith.errors import CandidateError
from warpsmith.hardware import gpu_for_arch

__all__ = ["Emulator", "Finding", "Report"]
MAX_RANKS = 64


@dataclasses.dataclass(frozen=True)
class Report:
    verdict: Literal["clean", "unsafe", "incomplete"]
    findings: list[Finding]
    instructions: int
    """Warp instructions executed."""

    def __str__(self) -> str:
        return "\n".join([self.verdict, *map(str, self.findings)])


class Emulator:
    """Runs `@cute.jit` launchers on CPU tensors, and checks their synchronization and memory accesses.

    Launchers are compiled in this process, with no sandbox.
    """

    def __init__(self, arch: str = "sm_103a", ranks: int = 1) -> None:
        if not isinstance(ranks, int) or not 1 <= ranks <= MAX_RANKS:
            raise ValueError(f"ranks is {ranks!r}; it must be from 1 to {MAX_RANKS}")
        self._gpu = gpu_for_arch(arch)
        self._ranks = ranks
        self._storages: dict[int, tuple[int, str, torch.UntypedStorage]] = {}
        self._members: dict[int, list[int]] = {}  # of each multicast view's storage
        self._queue: list[Callable[[Machine], object]] = []
        self._modules: dict[tuple[str, int], Module] = {}  # by text and rank
        self._binaries: dict[str, Binary] = {}

    def address(self, tensor: torch.Tensor) -> int:
        """The device address of a tensor's first element, valid on every rank; or the multicast address of a view."""
        return self._address(tensor, f"tensor {len(self._storages)}")

    def multicast(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A view whose `multimem` accesses go to every one of `tensors`, which are contiguous and alike.

        Pass it, or a slice of it, to `launch` or `address`. Its own contents mean nothing.
        """
        members = [self.address(tensor) for tensor in tensors]
        if len({(t.shape, t.dtype) for t in tensors}) != 1 or not all(t.is_contiguous() for t in tensors):
            raise ValueError("multicast() takes one or more contiguous tensors of one shape and type")
        if len(set(members)) < len(members) or any(t.untyped_storage().data_ptr() in self._members for t in tensors):
            raise ValueError("multicast() takes each rank's own tensor, once")
        view = torch.empty_like(tensors[0])
        self._members[view.data_ptr()] = members
        self.address(view)
        return view

    def tensor_map(
        self,
        tensor: torch.Tensor,
        box: Sequence[int],
        *,
        swizzle: int = 0,
        fill_nan: bool = False,
        dtype: str | None = None,
        dims: Sequence[int] | None = None,
        strides: Sequence[int] | None = None,
    ) -> torch.Tensor:
        """The 128 bytes that `cuTensorMapEncodeTiled` would write, as a uint8 tensor to pass to a kernel.

        As there, `box`, `dims` and `strides` go innermost first, `strides` are bytes from the second dimension
        on, and `swizzle` is 0, 32, 64 or 128 bytes. `dtype`, `dims` and `strides` default to the tensor's own.
        """
        address, size = self.address(tensor), tensor.element_size()
        if strides is None and tensor.stride()[-1:] != (1,):
            raise ValueError("bad tensor map: the tensor's last dimension must be contiguous")
        own = str(tensor.dtype).removeprefix("torch.")
        encoded = tensor_map.encode(
            address,
            dtype or (own if own in tensor_map.TYPES else f"uint{8 * size}"),
            tensor.shape[::-1] if dims is None else dims,
            [size * stride for stride in tensor.stride()[-2::-1]] if strides is None else strides,
            box,
            swizzle,
            fill_nan,
        )
        return torch.tensor(list(encoded), dtype=torch.uint8)

    def launch(self, function: Callable[..., Any], /, *arguments: Any, rank: int = 0, **keywords: Any) -> None:
        """Compiles a launcher as `cute.compile` would, and queues its launches on `rank`.

        A torch tensor arrives as a `cute.Tensor` in global memory with a static layout, also inside a list or tuple.
        The DSL's own tensors and pointers may be made from CPU tensors. If the arguments leave out the launcher's
        stream, it gets the default one.
        """
        self._require_rank(rank)
        options = re.sub(r"--enable-tvm-ffi|--gpu-arch[ =]\S+", "", keywords.pop("options", ""))
        converted = [self._argument(value, f"argument {index}") for index, value in enumerate(arguments)]
        named = {name: self._argument(value, name) for name, value in keywords.items()}
        addresses: set[int] = set()
        try:
            with host_pointers.in_global_memory(addresses):
                recorder = Recorder(function, converted, self._gpu.arch, False, keywords=named, more_options=options)
            launches = recorder.record_configs(converted)
        except UnknownCall as error:
            return self._give_up(str(error))
        except CandidateError as error:
            raise ValueError(str(error)) from None
        for storage in host_pointers.owners({each for each in addresses if not self._is_known(each)}):
            self._place(storage, f"tensor {len(self._storages)}")
        for launch, config in launches:
            parameters = [host_pointers.rebased(each, self._device_address) for each in launch.parameters]
            if module := self._load(recorder.ptx, rank):
                self._enqueue(module, launch.kernel, config, parameters, rank)

    def launch_ptx(
        self,
        text: str,
        /,
        *arguments: Any,
        entry: str | None = None,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        cluster: int | Sequence[int] | None = None,
        shared_bytes: int = 0,
        pdl: bool = False,
        rank: int = 0,
        stream: int = 0,
    ) -> None:
        """Queues a launch of the kernel `entry`, which need not be named if the PTX has only one.

        A tensor becomes its address, None a null pointer, and a number takes the type of its parameter. A structure
        that is passed by value, such as a tensor map, is given as bytes or as a uint8 tensor.
        """
        self._require_rank(rank)
        if not (module := self._load(text.rstrip("\0"), rank)):
            return
        declared = module.parameters[kernel := module.kernel_named(entry)]
        if len(arguments) != len(declared):
            raise ValueError(f"{kernel} takes {len(declared)} arguments, and was given {len(arguments)}")
        parameters = []
        for index, (parameter, value) in enumerate(zip(declared, arguments, strict=True)):
            if isinstance(value, torch.Tensor) and not parameter.type and value.nbytes == parameter.size:
                value = value.contiguous().view(torch.uint8).numpy().tobytes()
            elif isinstance(value, torch.Tensor):
                value = self._address(value, f"argument {index}").to_bytes(8, "little")
            elif isinstance(value, np.generic):
                value = value.item()
            parameters.append(packed(parameter, 0 if value is None else value))
        size = None if cluster is None else padded(cluster)
        config = LaunchConfig(padded(grid), padded(block), shared_bytes, int(stream), size, bool(pdl))
        self._enqueue(module, kernel, config, parameters, rank)

    def wait_stream(self, stream: Any, other: Any, *, rank: int = 0) -> None:
        """What is queued on `stream` from now on waits for what has been queued on `other`, as after an event.

        A stream is any number, or a `CUstream` of it.
        """
        self._require_rank(rank)
        waiting, awaited = (rank, int(stream)), (rank, int(other))
        self._queue.append(lambda machine: machine.streams.wait(waiting, machine.streams.record(awaited)))

    def run(
        self, *, schedule_seed: int = 0, max_instructions: int = DEFAULT_BUDGET, threads: int | None = None
    ) -> Report:
        """Runs the queued launches, each stream's in order and the rest side by side, and empties the queue.

        The tensors hold the results afterwards. Races are found whatever the schedule; a seed other
        than 0 shuffles ranks, blocks and warps, which matters to kernels that poll. A long run uses `threads`
        cores, by default all. With one, every run of the same seed is the same.
        """
        if not self._queue:
            raise ValueError("nothing to run; call launch() first")
        if not (0 <= schedule_seed < 1 << 64 and 0 < max_instructions < 1 << 64):
            raise ValueError("schedule_seed must not be negative, and max_instructions must be positive")
        if threads is not None and threads < 1:
            raise ValueError(f"threads is {threads}; it must be at least 1")
        options = {"schedule_seed": schedule_seed, "budget": max_instructions, "threads": threads or usable_cores()}
        machine = Machine(self._gpu, self._ranks, standalone=True, **options)  # type: ignore[arg-type]
        for key, (_, name, storage) in self._storages.items():
            if key in self._members:
                machine.add_multicast(name, self._members[key], storage.nbytes())
            else:
                machine.add_buffer(name, torch.empty(0, dtype=torch.uint8).set_(storage).numpy(), Access.NEW)
        queue, self._queue = self._queue, []
        for step in queue:
            step(machine)
        with ProgressLine() as progress:
            findings = machine.run(progress)
        print(machine.take_output(), end="")
        return Report(verdict_of(findings), findings, machine.instructions)

    def _require_rank(self, rank: int) -> None:
        if not isinstance(rank, int) or not 0 <= rank < self._ranks:
            raise ValueError(f"rank is {rank!r}; this emulator has ranks 0 to {self._ranks - 1}")

    def _give_up(self, reason: str) -> None:
        self._queue.append(lambda machine: machine.give_up(reason))

    def _load(self, text: str, rank: int) -> Module | None:
        """None if ptxas takes the PTX and the emulator does not."""

        def place(name: str, data: np.ndarray) -> int:
            return self._address(torch.from_numpy(data), name)

        try:
            if text not in self._binaries:
                self._binaries[text] = binary_of(text, self._gpu.arch)
            if (text, rank) not in self._modules:
                self._modules[text, rank] = Module(text, self._binaries[text], place)
        except CandidateError as error:
            raise ValueError(str(error)) from None
        except PtxError as error:
            self._give_up(str(error))
        return self._modules.get((text, rank))

    def _enqueue(self, module: Module, kernel: str, config: LaunchConfig, parameters: list[bytes], rank: int) -> None:
        try:
            queued = module.prepare(self._gpu, kernel, config, rank)
        except BundleError as error:
            raise ValueError(str(error)) from None
        if config.events:
            self._give_up("a launch can record an event only under `warpsmith check`")
        if config.unknown_attributes:
            self._give_up(f"the emulator does not know the launch attribute {config.unknown_attributes[0]}")
        self._queue.append(lambda machine: machine.launch(queued, parameters, (rank, config.stream)))

    def _place(self, storage: torch.UntypedStorage, name: str) -> int:
        return self._storages.setdefault(storage.data_ptr(), (buffer_address(len(self._storages)), name, storage))[0]

    def _is_known(self, address: int) -> bool:
        on_device = any(0 <= address - base < storage.nbytes() for base, _, storage in self._storages.values())
        return on_device or self._device_address(address) != address

    def _device_address(self, word: int) -> int:
        """The word itself, unless it is the host's address of a tensor's byte."""
        found = (
            base + word - key
            for key, (base, _, storage) in self._storages.items()
            if host_pointers.holds(storage, word)
        )
        return next(found, word)

    def _address(self, tensor: torch.Tensor, name: str) -> int:
        if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu" or not tensor.numel():
            raise ValueError(f"{name} must be a CPU tensor with at least one element")
        storage = tensor.untyped_storage()
        return self._place(storage, name) + tensor.data_ptr() - storage.data_ptr()

    def _argument(self, value: Any, name: str) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._argument(item, f"{name}[{index}]") for index, item in enumerate(value))
        if not isinstance(value, torch.Tensor):
            return value
        address = self._address(value, name)
        if address % 16:
            raise ValueError(f"{name} starts {address % 16} bytes past a 16-byte boundary of its storage")
        return StaticTensor(
            str(value.dtype).removeprefix("torch."), address, value.shape or (1,), value.stride() or (1,)
        )
