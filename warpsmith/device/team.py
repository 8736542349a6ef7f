"""The ranks that run a case together: one process alone, or those that torchrun started."""

from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from warpsmith.device.driver import own_gpu

Value = TypeVar("Value")


class Symmetric(NamedTuple):
    """The addresses of a buffer that every rank has, and can write to on every other."""

    peers: list[int]
    multicast: int


class Alone:
    rank, size = 0, 1

    def everyones(self, value: Value) -> list[Value]:
        """By rank. No rank returns before all have called it."""
        return [value]

    def gather(self, rows: torch.Tensor) -> None:
        """Rank 0 gets each rank's own row."""

    def symmetric(self, size: int) -> Symmetric:
        raise RuntimeError("a mailbox needs several ranks")

    def release(self) -> None:
        """Frees the symmetric memory."""


class Team(Alone):
    """Host data goes through gloo, so that the only work on the GPUs is the kernels'."""

    def __init__(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.set_device(own_gpu())
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._host = dist.new_group(backend="gloo")
        self._owned: list[object] = []

    def everyones(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._host)
        return values

    def gather(self, rows: torch.Tensor) -> None:
        dist.gather(rows[self.rank].clone(), None if self.rank else list(rows), dst=0, group=self._host)

    def symmetric(self, size: int) -> Symmetric:
        import torch.distributed._symmetric_memory as memory

        tensor = memory.empty(size, dtype=torch.uint8, device=torch.device("cuda", own_gpu()))
        handle = memory.rendezvous(tensor, dist.group.WORLD)  # type: ignore[arg-type]
        if not handle.multicast_ptr:
            raise RuntimeError("these GPUs have no NVLink multicast between them")
        self._owned += [tensor, handle]
        return Symmetric(list(handle.buffer_ptrs), handle.multicast_ptr)

    def release(self) -> None:
        self.everyones(None)  # no peer may still be writing to it
        self._owned.clear()
