"""The virtual GPU's memory. Each allocation is the storage of a CPU tensor."""

import ctypes
import itertools
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch

from warpsmith.emulator import _core
from warpsmith.emulator.machine import MAX_BUFFERS, Rows, buffer_address

# torch's allocator keeps a freed block, so programs get away with pointers into one. We keep the last few too.
_KEPT_FREED, _KEPT_FREED_BYTES = 64, 1 << 30
_MOST_STRETCHES = 256


@dataclass(eq=False)
class Allocation:
    name: str
    index: int | None = None
    """Of its window, once the program has asked for its address."""
    pinned: bool = False
    """Only cuMemFree frees it."""
    unchecked: dict[tuple[int, Rows, bool], int] = field(default_factory=dict)
    """By stream, rows and whether it writes: the last torch operation that the machine has not been told of."""
    era: int = 0
    """Of the machine that those belong to."""


def allocation_of(value: torch.Tensor | torch.UntypedStorage) -> Allocation | None:
    """None unless it is on the virtual GPU."""
    if isinstance(value, torch.Tensor):
        return allocation_of(value.untyped_storage()) if torch._C._has_storage(value) else None
    return getattr(value, "_warpsmith_allocation", None)


def move_to_gpu(storage: torch.UntypedStorage, name: str) -> Allocation:
    allocation = allocation_of(storage) or Allocation(name)
    storage._warpsmith_allocation = allocation  # type: ignore[attr-defined]
    return allocation


def bytes_of(storage: torch.UntypedStorage) -> np.ndarray:
    """Unlike Tensor.numpy, this leaves the storage resizable."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr()))


def rows_of(tensor: torch.Tensor) -> list[Rows]:
    """The bytes of its storage that it covers. For a very scattered view, also those between them."""
    size = tensor.element_size()
    start, length, outer = int(tensor.storage_offset()) * size, size, list[tuple[int, int]]()
    for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if not outer and stride * size <= length:
            length += (count - 1) * stride * size
        elif count > 1:
            outer.append((stride * size, count))
    if not outer or not tensor.numel():
        return [Rows(start, length)] * bool(tensor.numel())
    if np.prod([count for _, count in outer[1:]]) > _MOST_STRETCHES:
        return [Rows(start, length + sum(pitch * (count - 1) for pitch, count in outer))]
    offsets = itertools.product(*(range(0, pitch * count, pitch) for pitch, count in outer[1:]))
    return [Rows(start + sum(each), length, *outer[0]) for each in offsets]


class Memory:
    """The allocations that have an address. Each has a window of its own, so an access beyond one hits no other."""

    def __init__(self) -> None:
        self.storages: dict[int, torch.UntypedStorage] = {}  # by index
        self._free = deque(range(MAX_BUFFERS))

    def address_of(self, storage: torch.UntypedStorage) -> int:
        allocation = move_to_gpu(storage, "")
        if allocation.index is None:
            allocation.index = self.reserve()
            self.storages[allocation.index] = storage
        return buffer_address(allocation.index)

    def reserve(self) -> int:
        """The index of a free window."""
        if not self._free:
            raise torch.OutOfMemoryError(f"the emulator has addresses for {MAX_BUFFERS} allocations at a time")
        return self._free.popleft()

    def allocate(self, name: str, size: int, data: np.ndarray | None = None) -> int:
        storage = torch.UntypedStorage(size) if data is None else torch.from_numpy(data).untyped_storage()
        move_to_gpu(storage, name).pinned = True
        return self.address_of(storage)

    def free(self, address: int) -> None:
        move_to_gpu(self.locate(address, 0)[0], "").pinned = False

    def locate(self, address: int, size: int) -> tuple[torch.UntypedStorage, int]:
        """The storage, and the offset in it. Raises LookupError unless it holds all those bytes."""
        window, offset = divmod(address, 1 << _core.WINDOW_SHIFT)
        if (storage := self.storages.get(window - 1)) is None or offset + size > storage.nbytes():
            raise LookupError(f"{size} bytes at {address:#x} are not in one allocation")
        return storage, offset

    def release_freed(self) -> None:
        """Only while no machine refers to them."""
        freed = [
            index
            for index, storage in self.storages.items()
            if torch._C._storage_Use_Count(storage._cdata) == 1 and not move_to_gpu(storage, "").pinned
        ]
        sizes = itertools.accumulate(self.storages[index].nbytes() for index in reversed(freed))
        kept = min(_KEPT_FREED, sum(total <= _KEPT_FREED_BYTES for total in sizes))
        for index in freed[: len(freed) - kept]:
            move_to_gpu(self.storages.pop(index), "").index = None
            self._free.append(index)
