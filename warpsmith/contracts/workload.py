"""One case's memory on the host, epoch after epoch, and the judgement of what a kernel left in it."""

import torch

from warpsmith.contracts.numerics import Comparison, compare
from warpsmith.contracts.spec import Case, Contract, Write
from warpsmith.errors import InputError

POISON = 0xFF  # a NaN in every floating-point type


class Workload:
    """Call `begin_epoch`, run the kernel on `memory` in place, then `judge`."""

    def __init__(self, contract: Contract, case: Case, seed: int) -> None:
        self.contract, self.case = contract, case
        self.buffers = {buffer.name: buffer for buffer in contract.buffers(case)}
        self.memory = {
            name: torch.full((buffer.size_bytes,), 0 if buffer.role == "scratch" else POISON, dtype=torch.uint8)
            for name, buffer in self.buffers.items()
        }
        self._rng = torch.Generator().manual_seed(seed)
        self._before: dict[str, torch.Tensor] = {}

    def begin_epoch(self) -> None:
        """New inputs at the same addresses, so that nothing kept from the last call can pass."""
        values = self.contract.generate(self.case, self._rng)
        for name, buffer in self.buffers.items():
            if buffer.role == "output":
                self.memory[name].fill_(POISON)
            elif buffer.role == "input" or (buffer.role != "scratch" and not self._before):
                if name not in values or values[name].shape != buffer.shape:
                    raise InputError(f"{self.contract.path}: generate() must give {name} with shape {buffer.shape}")
                buffer.view(self.memory[name]).copy_(values[name])
        self._before = {name: data.clone() for name, data in self.memory.items()}

    def judge(self) -> Comparison:
        before = {name: buffer.view(self._before[name]) for name, buffer in self.buffers.items()}
        exact = self.contract.reference(self.case, before, torch.float64)
        faithful = self.contract.reference(self.case, before, torch.float32)
        results = [
            compare(self.buffers[write.buffer].view(self.memory[write.buffer]), write, other)
            for write, other in zip(exact, faithful, strict=True)
        ]
        problems = [result.problem for result in results if result.problem]
        for name, buffer in self.buffers.items():
            if buffer.role != "scratch" and (stray := self._stray_write(name, exact)):
                problems.append(stray)
        return Comparison(max(result.worst for result in results), "\n".join(problems) or None)

    def _stray_write(self, name: str, writes: list[Write]) -> str | None:
        buffer = self.buffers[name]
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[buffer.dtype.itemsize]
        changed = self.memory[name].view(bits) != self._before[name].view(bits)
        for write in writes:
            if write.buffer == name:
                index = write.index if write.mask is None else _masked(write.index, write.mask)
                changed.as_strided(buffer.shape, buffer.strides)[index] = False
        if not changed.any():
            return None
        first = int(changed.to(torch.uint8).argmax())
        return f"{name} ({buffer.role}) changed where it must not: {int(changed.sum())} elements, from element {first}"


def _masked(index: torch.Tensor | tuple[object, ...], mask: torch.Tensor) -> torch.Tensor | tuple:
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(part[mask] if isinstance(part, torch.Tensor) else part for part in parts)
