"""Makes the virtual GPU several, with torch's symmetric memory between them."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed import _symmetric_memory

from warpsmith.emulator.check.session import Session


class Ranks:
    """In `for rank in ranks`, the body's work goes to that rank's GPU.

    The body must not wait for a kernel that needs a later rank, so it may launch and allocate, and little else.
    """

    def __init__(self, count: int) -> None:
        if not Session.current:
            raise SystemExit("run this under `warpsmith check`")
        self.count, self.gpu = count, Session.current.gpu
        self.gpu.set_ranks(count)
        self.symmetric: list[list[torch.Tensor]] = []
        """Each allocation, by rank."""
        self._streams = [torch.cuda.Stream() for _ in range(count)]
        self._taken, self._multicast = [0] * count, dict[int, int]()
        for name, function in (("empty", self._empty), ("rendezvous", self._rendezvous)):
            setattr(_symmetric_memory, name, function)
        for name in ("barrier", "all_reduce"):
            setattr(torch.distributed, name, lambda *_, **__: None)

    def __iter__(self) -> Iterator[int]:
        torch.cuda.synchronize()
        for rank, own in enumerate(self._streams):
            self.gpu.rank = rank
            with torch.cuda.stream(own):
                yield rank
        self.gpu.rank = 0
        torch.cuda.synchronize()

    def _empty(self, *shape: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
        """The first rank to ask allocates for all."""
        rank = self.gpu.rank
        if (index := self._taken[rank]) == len(self.symmetric):
            self.symmetric.append([torch.empty(*shape, dtype=dtype, device=device) for _ in range(self.count)])
        self._taken[rank] += 1
        return self.symmetric[index][rank]

    def _rendezvous(self, tensor: torch.Tensor, group: Any) -> SimpleNamespace:
        index = next(i for i, each in enumerate(self.symmetric) if each[self.gpu.rank] is tensor)
        peers = self.symmetric[index]
        if index not in self._multicast:
            self._multicast[index] = self.gpu.multicast(peers)
        return SimpleNamespace(multicast_ptr=self._multicast[index], buffer_ptrs=[each.data_ptr() for each in peers])
