"""The public emulator, for unit-testing one's own CuTe DSL kernels without a GPU."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from warpsmith.bundle.assembler import assemble
from warpsmith.bundle.format import Bundle, BundleError, Launch, launch_to_json, launches_from_json
from warpsmith.bundle.recorder import Recorder, StaticTensor
from warpsmith.emulator import tensor_map
from warpsmith.emulator.findings import Finding, verdict_of
from warpsmith.emulator.machine import DEFAULT_BUDGET, Machine, buffer_address, occupancy
from warpsmith.errors import CandidateError, ToolFault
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


def _assemble(ptx: str, launches: Sequence[Launch], arch: str) -> Bundle:
    """Only for the registers and shared memory, so the older ptxas that CUDA torch brings will do."""
    try:
        return assemble(ptx, launches, arch)
    except ToolFault:
        return assemble(re.sub(r"(?m)^\.version \S+", ".version 9.0", ptx), launches, arch)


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
        self._queue: list[tuple[Bundle, int]] = []
        self._assembled: dict[str, Bundle] = {}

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

    def launch(self, function: Callable[..., Any], *arguments: Any, rank: int = 0) -> None:
        """Compiles `function(*arguments, stream)` and queues its launches on `rank`.

        A torch tensor arrives as a `cute.Tensor` in global memory with a static layout, also inside a
        list or tuple. Other arguments pass through.
        """
        if not isinstance(rank, int) or not 0 <= rank < self._ranks:
            raise ValueError(f"rank is {rank!r}; this emulator has ranks 0 to {self._ranks - 1}")
        converted = [self._argument(value, f"argument {index}") for index, value in enumerate(arguments)]
        try:
            recorder = Recorder(function, converted, self._gpu.arch, lint=False)
            launches = launches_from_json([launch_to_json(launch) for launch in recorder.record(converted)])
            if recorder.ptx not in self._assembled:
                self._assembled[recorder.ptx] = _assemble(recorder.ptx, launches, self._gpu.arch)
            bundle = dataclasses.replace(self._assembled[recorder.ptx], launches=launches)
            for launch in launches:
                occupancy(bundle, launch)
        except (BundleError, CandidateError) as error:
            raise ValueError(str(error)) from None
        self._queue.append((bundle, rank))

    def run(self, *, schedule_seed: int = 0, max_instructions: int = DEFAULT_BUDGET) -> Report:
        """Runs the queued launches, each rank's in order and the ranks side by side, and empties the queue.

        The tensors hold the results afterwards. Races are found whatever the schedule; a seed other
        than 0 shuffles ranks, blocks and warps, which matters to kernels that poll.
        """
        if not self._queue:
            raise ValueError("nothing to run; call launch() first")
        if not (0 <= schedule_seed < 1 << 64 and 0 < max_instructions < 1 << 64):
            raise ValueError("schedule_seed must not be negative, and max_instructions must be positive")
        machine = Machine(self._gpu, self._ranks, schedule_seed=schedule_seed, budget=max_instructions)
        for key, (_, name, storage) in self._storages.items():
            if key in self._members:
                machine.add_multicast(name, self._members[key], storage.nbytes())
            else:
                machine.add_buffer(name, torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
        queue, self._queue = self._queue, []
        for bundle, rank in queue:
            machine.enqueue(bundle, {}, rank)
        findings = machine.run()
        return Report(verdict_of(findings), findings, machine.instructions)

    def _address(self, tensor: torch.Tensor, name: str) -> int:
        if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu" or not tensor.numel():
            raise ValueError(f"{name} must be a CPU tensor with at least one element")
        storage = tensor.untyped_storage()
        base = self._storages.setdefault(storage.data_ptr(), (buffer_address(len(self._storages)), name, storage))[0]
        return base + tensor.data_ptr() - storage.data_ptr()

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
