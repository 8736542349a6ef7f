"""One case's memory on the host, call after call, and the judgement of what a kernel left in it."""

import copy

import torch

from warpsmith.contracts.numerics import Comparison, compare
from warpsmith.contracts.spec import SENTINEL, Buffer, Case, Contract, Write
from warpsmith.errors import InputError

POISON = 0xFF  # a NaN in every floating-point type
_OF_ONE_CALL = ("input", "output", "state")


class Workload:
    """Call `begin_epoch`, run the kernel on `memory` in place, then `judge`."""

    def __init__(self, contract: Contract, case: Case, seed: int) -> None:
        self.contract, self.case = contract, case
        self.buffers = {buffer.name: buffer for buffer in contract.buffers(case)}
        self.memory = {name: self._blank(buffer) for name, buffer in self.buffers.items()}
        """Flat bytes: one copy of the buffer after another. `copies` tells them apart."""
        self.adopted: set[str] = set()
        """Constants too large to copy. The emulator proves that they are never written."""
        self._rng = torch.Generator().manual_seed(seed)
        self._before: dict[str, torch.Tensor] = {}

    def copies(self, name: str) -> torch.Tensor:
        """A row of bytes for each rank, or one row that all of them read. A mailbox has two rounds of rows."""
        return self.memory[name].view(-1, self.buffers[name].size_bytes)

    def begin_calls(self, count: int) -> list["Workload"]:
        """This call and others that can be under way with it. They share only constants, scratch and mailboxes."""
        self.begin_epoch()
        calls, own = [self], [name for name, buffer in self.buffers.items() if buffer.role in _OF_ONE_CALL]
        for _ in range(1, count):
            calls.append(other := copy.copy(self))
            other.memory = self.memory | {name: self._blank(self.buffers[name]) for name in own}
            other._before = {name: data for name, data in self._before.items() if name not in own}
            other.begin_epoch()
        return calls

    def begin_epoch(self) -> None:
        """New inputs at the same addresses, so that nothing kept from the last call can pass."""
        values = self.contract.generate(self.case, self._rng)
        for name, buffer in self.buffers.items():
            if buffer.role == "output":
                self.memory[name].fill_(POISON)
            elif buffer.role == "input" or (buffer.role in ("constant", "state") and name not in self._before):
                self._fill(buffer, values.get(name))
        judged = [name for name, buffer in self.buffers.items() if buffer.role not in ("scratch", "mailbox")]
        self._before = {
            name: self.memory[name] if name in self.adopted else self.memory[name].clone() for name in judged
        }

    def judge(self) -> Comparison:
        tensors = {name: self._tensor(name, data) for name, data in self._before.items()}
        after = {name: self._tensor(name, self.memory[name]) for name in self._before}
        tensors |= {f"{name} after": tensor for name, tensor in after.items() if self.buffers[name].role != "constant"}
        exact = self.contract.reference(self.case, tensors, torch.float64)
        faithful = self.contract.reference(self.case, tensors, torch.float32)
        results = [compare(after[write.buffer], write, other) for write, other in zip(exact, faithful, strict=True)]
        problems = [result.problem for result in results] + [self._other_problem(name, exact) for name in self.buffers]
        return Comparison(
            max((result.worst for result in results), default=0), "\n".join(filter(None, problems)) or None
        )

    def _blank(self, buffer: Buffer) -> torch.Tensor:
        size = buffer.size_bytes * buffer.copies(self.case.ranks)
        if buffer.role == "mailbox":
            return torch.full((size // 4,), SENTINEL, dtype=torch.int32).view(torch.uint8)
        return (torch.zeros if buffer.role == "scratch" else torch.empty)(size, dtype=torch.uint8)

    def _fill(self, buffer: Buffer, given: object) -> None:
        value, name = given() if callable(given) else given, buffer.name
        shape = (self.case.ranks,) * buffer.sharded + buffer.shape
        if not isinstance(value, torch.Tensor) or value.shape != shape:
            raise InputError(f"{self.contract.path}: generate() must give {name} with shape {shape}")
        fits = value.dtype == buffer.dtype and value.is_contiguous() and value.nbytes == len(self.memory[name])
        if callable(given) and buffer.role == "constant" and fits:
            self.memory[name] = value.view(-1).view(torch.uint8)
            self.adopted.add(name)
        else:
            if name not in self._before:
                self.memory[name].fill_(POISON)  # what lies between its rows
            self._all_ranks(buffer, self.memory[name].view(buffer.dtype)).copy_(value)

    @staticmethod
    def _all_ranks(buffer: Buffer, elements: torch.Tensor) -> torch.Tensor:
        pitch = buffer.size_bytes // buffer.dtype.itemsize
        return elements.as_strided((len(elements) // pitch, *buffer.shape), (pitch, *buffer.strides))

    def _tensor(self, name: str, data: torch.Tensor) -> torch.Tensor:
        tensors = self._all_ranks(buffer := self.buffers[name], data.view(buffer.dtype))
        return tensors if buffer.sharded else tensors[0]

    def _other_problem(self, name: str, writes: list[Write]) -> str | None:
        buffer, copies = self.buffers[name], self.copies(name)
        if buffer.role == "mailbox" and (unarmed := int((copies.view(torch.int32) != SENTINEL).sum())):
            return f"{unarmed} words of {name} do not hold the sentinel again"
        if name not in self._before or name in self.adopted:
            return None
        if not buffer.sharded and not all(torch.equal(each, copies[0]) for each in copies[1:]):
            return f"{name} does not have the same bits on every rank"
        bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[buffer.dtype.itemsize]
        changed = self.memory[name].view(bits) != self._before[name].view(bits)
        by_rank = self._all_ranks(buffer, changed)
        for write in (write for write in writes if write.buffer == name):
            for part in [by_rank] if buffer.sharded else by_rank:
                part[write.index if write.mask is None else _masked(write.index, write.mask)] = False
        if not changed.any():
            return None
        first = int(changed.to(torch.uint8).argmax())
        return f"{name} ({buffer.role}) changed where it must not: {int(changed.sum())} elements, from element {first}"


def _masked(index: torch.Tensor | tuple[object, ...], mask: torch.Tensor) -> torch.Tensor | tuple:
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(part[mask] if isinstance(part, torch.Tensor) else part for part in parts)
