"""A buffer that spans gigabytes on the device and is mostly gaps. The host keeps only the runs that hold data."""

import math
import mmap
from dataclasses import dataclass, replace

import numpy as np
import torch

from warpsmith.contracts.spec import Buffer

_DENSE_BYTES = 4 << 20  # of gaps, which cost little and can be poisoned
_NO_RESERVE = 0x4000  # MAP_NORESERVE, which Python names only from 3.13


@dataclass(frozen=True)
class Spread:
    span: int
    """In bytes on the device, as are the others."""
    offsets: np.ndarray
    run: int

    @classmethod
    def of(cls, buffer: Buffer, slots: torch.Tensor | None, capacity: int) -> "Spread | None":
        """`slots` are its rows' places among `capacity`. None if the buffer is better kept whole."""
        size, data = buffer.dtype.itemsize, math.prod(buffer.shape) * buffer.dtype.itemsize
        if slots is None and buffer.size_bytes <= 2 * data + _DENSE_BYTES:
            return None
        outer, run = len(buffer.shape), 1
        while outer > 1 and buffer.strides[outer - 1] == run:
            outer -= 1
            run *= buffer.shape[outer]
        offsets = (np.arange(buffer.shape[0]) if slots is None else slots.numpy()) * buffer.strides[0]
        for count, stride in zip(buffer.shape[1:outer], buffer.strides[1:outer], strict=True):
            offsets = (offsets[:, None] + np.arange(count) * stride).ravel()
        whole = buffer if slots is None else replace(buffer, shape=(capacity, *buffer.shape[1:]))
        return cls(whole.size_bytes, offsets * size, run * size)

    def scatter(self, data: torch.Tensor) -> np.ndarray:
        """The device's bytes, in address space that the system backs only where it is written. Gaps read as zero."""
        space = np.frombuffer(mmap.mmap(-1, self.span, mmap.MAP_PRIVATE | _NO_RESERVE), np.uint8)
        for offset, run in self.runs(data):
            space[offset : offset + self.run] = run.numpy()
        return space

    def gather(self, space: np.ndarray, data: torch.Tensor) -> None:
        for offset, run in self.runs(data):
            run.numpy()[:] = space[offset : offset + self.run]

    def runs(self, data: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
        """Each run of the host's bytes, with its offset on the device."""
        return list(zip(self.offsets.tolist(), data.view(-1, self.run), strict=True))
