"""One case's memory on the host, call after call."""

import contextlib
import copy
import itertools
import random
from collections.abc import Collection, Iterator

import torch

from warpsmith.contracts import draws, judgement
from warpsmith.contracts.calls import Call, drawn_call, listed_call
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.inference import infer
from warpsmith.contracts.numerics import Comparison
from warpsmith.contracts.patches import Patches
from warpsmith.contracts.spec import SENTINEL, Buffer, Case, Tensors
from warpsmith.errors import InputError

POISON = 0xFF  # a NaN in every floating-point type
_GAP_BYTES = {"stale": 0x3C, "infinity": 0x7B}  # a small number and a huge one, likewise


class Workload:
    """Call `begin_epoch`, run the kernel on `memory` in place, then `judge`."""

    call: Call
    _patches: Patches

    def __init__(self, contract: Contract, case: Case, seed: int) -> None:
        self.contract, self.case, self._listed = contract, case, case
        self.buffers = {buffer.name: buffer for buffer in contract.buffers(case)}
        self.memory = {name: self._blank(each) for name, each in self.buffers.items() if not each.is_judged}
        """Flat bytes: one copy of the buffer after another. `copies` tells them apart."""
        self.adopted: set[str] = set()
        """Constants too large to copy. The emulator proves that they are never written."""
        self.number = -1
        """Of this call, in its case."""
        self._numbers, self._inferred = itertools.count(), infer(contract, case) if case.moves else None
        self._rng, self._random = torch.Generator().manual_seed(seed), random.Random(seed)
        self._before: dict[str, torch.Tensor] = {}

    def copies(self, name: str) -> torch.Tensor:
        """A row of bytes for each rank, or one row that all of them read. A mailbox has two rounds of rows."""
        return self.memory[name].view(-1, self.buffers[name].size_bytes)

    def begin_calls(self, count: int) -> list["Workload"]:
        """This call and others that can be under way with it. They share only constants, scratch and mailboxes."""
        self.begin_epoch()
        calls = [self]
        for _ in range(1, count):
            calls.append(other := copy.copy(self))
            own = {name for name, each in self.buffers.items() if each.is_judged and each.kind != "constant"}
            own |= self._patches.names
            other.memory = {name: data for name, data in self.memory.items() if name not in own}
            other._before, other.adopted = {}, self.adopted - own
            other.begin_epoch()
        return calls

    def begin_epoch(self) -> None:
        """New inputs, so that nothing kept from the last call can pass. A drawn call renews all that may change."""
        self._carry_over()
        self._before, self.number, moves = {}, next(self._numbers), self._listed.moves
        if self._inferred:
            move = moves[self.number % len(moves)]
            call = drawn_call(self.contract, self._listed, self._inferred, move, self._random)
        else:
            call = listed_call(self.contract, self._listed, self._rng)
        earlier, self.call, self.case, self.buffers = self.buffers, call, call.case, call.buffers
        filling = draws.filling(moves, self.number)
        for name, buffer in self.buffers.items():
            self._renew(buffer, earlier.get(name), _GAP_BYTES.get(filling, POISON))
        self._patches = Patches(self.contract, call, self.memory, filling, self._random)
        judged = {name: self.memory[name] for name, buffer in self.buffers.items() if buffer.is_judged}
        self._before = {name: data if name in self.adopted else data.clone() for name, data in judged.items()}

    def continue_in(self, other: "Workload", used: Collection[str]) -> bool:
        """Moves this call into the memory of another, whose launches so far could address only the `used` buffers.

        False, having changed nothing, unless those launches would have met the same values here.
        """
        if (self.buffers, self.case.scalars) != (other.buffers, other.case.scalars):
            return False
        own = [name for name, data in self._before.items() if not _same_bytes(data, other._before[name])]
        if any(name in used or not _same_bytes(other.memory[name], other._before[name]) for name in own):
            return False
        for name in own:
            other.memory[name].copy_(self.memory[name])
        self.memory = other.memory
        return True

    def moved_bytes(self) -> int:
        """After the kernel has run."""
        outputs = (each for each in self.buffers.values() if each.kind == "output")
        return self.contract.moved_bytes_after(
            self.case, {each.name: each.tensor(self.memory[each.name]) for each in outputs}
        )

    @contextlib.contextmanager
    def as_the_reference_sees_it(self) -> Iterator[Tensors]:
        with self._patches.undone_in(self.memory):
            yield {name: each.tensor(self.memory[name]) for name, each in self.buffers.items()}

    def play_reference(self) -> None:
        """In the kernel's place, on one rank."""
        with self.as_the_reference_sees_it() as tensors:
            self.contract.call(self.contract.torch_step, self.case, tensors)

    def judge(self) -> Comparison:
        return judgement.judge(self.contract, self.call, self._patches, self._before, self.memory, self.adopted)

    def _blank(self, buffer: Buffer) -> torch.Tensor:
        size = buffer.size_bytes * buffer.copies(self.case.ranks)
        if buffer.role == "mailbox":
            return torch.full((size // 4,), SENTINEL, dtype=torch.int32).view(torch.uint8)
        return (torch.zeros if buffer.role == "scratch" else torch.empty)(size, dtype=torch.uint8)

    def _carry_over(self) -> None:
        for name, before in self._before.items():
            buffer, call = self.buffers[name], self.call
            if buffer.kind in ("constant", "state") and (not call.move or name in call.domain.kept):
                if call.move == "garbage" and buffer.kind == "state":
                    self.memory[name].copy_(before)
                self._patches.take_out(buffer, before, self.memory[name])

    def _renew(self, buffer: Buffer, earlier: Buffer | None, gap: int) -> None:
        name, call = buffer.name, self.call
        if not buffer.is_judged:
            if buffer != earlier:  # a deployment makes it anew for another size
                self.memory[name] = self._blank(buffer)
            return
        value = call.values.get(name)
        stays = not call.move or (name in call.domain.kept and name not in call.case.drawn)
        if stays and buffer.kind in ("constant", "state") and name in self.memory and earlier:
            if buffer == earlier:
                return
            if buffer.shape == earlier.shape:
                value = earlier.tensor(self.memory[name])
        if call.move or name not in self.memory:
            self.memory[name] = self._blank(buffer)
            self.adopted.discard(name)
        if buffer.kind == "output":
            self.memory[name].fill_(POISON)
        else:
            self._fill(buffer, value, gap)

    def _fill(self, buffer: Buffer, given: object, gap: int) -> None:
        value, name = self.contract.call(given) if callable(given) else given, buffer.name
        shape, data = (self.case.ranks,) * buffer.sharded + buffer.shape, self.memory[name]
        if not isinstance(value, torch.Tensor) or value.shape != shape:
            raise InputError(f"{self.contract.path}: generate() must give {name} with shape {shape}")
        fits = value.dtype == buffer.dtype and value.is_contiguous() and value.nbytes == len(data)
        unwritten = buffer.role == "constant" or (self.contract.operator and buffer.role == "input")
        if callable(given) and unwritten and fits:
            self.memory[name] = value.view(-1).view(torch.uint8)
            self.adopted.add(name)
            return
        if (elements := buffer.by_rank(data.view(buffer.dtype))).nbytes < len(data):
            data.fill_(gap)
        elements.copy_(value)


def _same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    word = torch.uint8 if len(one) % 8 else torch.int64  # eight times as fast
    return torch.equal(one.view(word), other.view(word))


def vet(contract: Contract, case: Case) -> bytes:
    """Raises InputError if the case would pass a kernel that does no work."""
    workload = Workload(contract, case, 0)
    workload.begin_epoch()
    for lazy in ("does nothing", "only writes zeros"):
        if not workload.judge().problem:
            raise InputError(
                f"{contract.path}: a kernel that {lazy} would pass case {case.name}. Its reference must write values "
                "that depend on the inputs, and that differ from what was there by more than a rounding"
            )
        for name, buffer in workload.buffers.items():
            for own in workload.copies(name) if buffer.role == "output" else ():
                buffer.view(own).zero_()
    return b""
