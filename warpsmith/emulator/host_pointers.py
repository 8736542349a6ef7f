"""For `Emulator.launch`: the DSL's own tensors and pointers that were made from CPU memory."""

import contextlib
import gc
import struct
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from cutlass._mlir import ir
from cutlass.cute import runtime

_FIRST_PAGE = 1 << 12  # a launcher may be given a null pointer


@contextlib.contextmanager
def in_global_memory(addresses: set[int]) -> Iterator[None]:
    """Compiles such tensors as it would a GPU's, and collects the addresses of all tensors and pointers."""
    tensor_type, pointer_type = runtime._Tensor.mlir_type.fget, runtime._Pointer.mlir_type.fget

    def as_global(tensor: Any) -> Any:
        addresses.add(tensor.data_ptr)
        return ir.Type.parse(str(tensor_type(tensor)).replace(", generic,", ", gmem,"))

    def noted(pointer: Any) -> Any:
        addresses.add(int(pointer._pointer))
        return pointer_type(pointer)

    with (
        mock.patch.object(runtime._Tensor, "mlir_type", property(as_global)),
        mock.patch.object(runtime._Pointer, "mlir_type", property(noted)),
    ):
        yield


def holds(storage: torch.UntypedStorage, address: int) -> bool:
    return 0 <= address - storage.data_ptr() < storage.nbytes()


def owners(addresses: set[int]) -> list[torch.UntypedStorage]:
    """The storages of the live tensors that hold them. A bare address says nothing of its tensor."""
    if not (wanted := [address for address in addresses if address >= _FIRST_PAGE]):
        return []
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
    storages = (each.untyped_storage() for each in tensors if each.is_cpu and torch._C._has_storage(each))
    return [storage for storage in storages if any(holds(storage, address) for address in wanted)]


def rebased(parameter: bytes, device_address: Callable[[int], int]) -> bytes:
    """With `device_address` applied to each aligned word of 64 bits."""
    whole = len(parameter) // 8
    words = struct.unpack_from(f"<{whole}Q", parameter)
    return struct.pack(f"<{whole}Q", *map(device_address, words)) + parameter[8 * whole :]
