"""One case's memory on the host, call after call, and the judgement of what a kernel left in it.

The kernel and the reference see two versions of a call. The kernel's has noise in all that is undefined, and its
indices point to where the slots really are. The reference's has ordinary values, and the contract's own slots.
"""

import contextlib
import copy
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from warpsmith.contracts import draws
from warpsmith.contracts.calls import Call, drawn_call, listed_call, undefined_in
from warpsmith.contracts.domain import Range
from warpsmith.contracts.inference import infer
from warpsmith.contracts.numerics import Comparison, compare
from warpsmith.contracts.spec import SENTINEL, Buffer, Case, Contract, Write
from warpsmith.errors import InputError

POISON = 0xFF  # a NaN in every floating-point type
_GAP_BYTES = {"stale": 0x3C, "infinity": 0x7B}  # a small number and a huge one, likewise
_OF_ONE_CALL, _LASTING = ("input", "output", "state"), ("scratch", "mailbox")


@dataclass
class _Patch:
    """A place where the two versions differ, with the bits of the one that is not there now."""

    name: str
    index: tuple[slice | torch.Tensor, ...]
    bits: torch.Tensor
    padding: bool = False
    """What the kernel leaves there is no result, and must not reach the next call."""


class Workload:
    """Call `begin_epoch`, run the kernel on `memory` in place, then `judge`."""

    call: Call

    def __init__(self, contract: Contract, case: Case, seed: int) -> None:
        self.contract, self.case, self._listed = contract, case, case
        self.buffers = {buffer.name: buffer for buffer in contract.buffers(case)}
        self.memory = {name: self._blank(each) for name, each in self.buffers.items() if each.kind in _LASTING}
        """Flat bytes: one copy of the buffer after another. `copies` tells them apart."""
        self.adopted: set[str] = set()
        """Constants too large to copy. The emulator proves that they are never written."""
        self.number = -1
        """Of this call, in its case."""
        self._numbers, self._inferred = itertools.count(), infer(contract, case) if case.moves else None
        self._rng, self._random = torch.Generator().manual_seed(seed), random.Random(seed)
        self._before: dict[str, torch.Tensor] = {}
        self._patches: list[_Patch] = []
        self._padding: torch.Tensor | None = None

    def copies(self, name: str) -> torch.Tensor:
        """A row of bytes for each rank, or one row that all of them read. A mailbox has two rounds of rows."""
        return self.memory[name].view(-1, self.buffers[name].size_bytes)

    def begin_calls(self, count: int) -> list["Workload"]:
        """This call and others that can be under way with it. They share only constants, scratch and mailboxes."""
        self.begin_epoch()
        calls = [self]
        for _ in range(1, count):
            calls.append(other := copy.copy(self))
            own = {name for name, buffer in self.buffers.items() if buffer.kind in _OF_ONE_CALL}
            own |= {patch.name for patch in self._patches}
            other.memory = {name: data for name, data in self.memory.items() if name not in own}
            other._before, other._patches, other.adopted = {}, [], self.adopted - own
            other.begin_epoch()
        return calls

    def begin_epoch(self) -> None:
        """New inputs, so that nothing kept from the last call can pass. A drawn call renews all that may change."""
        self._take_patches_out()
        self._before, self.number, moves = {}, next(self._numbers), self._listed.moves
        if self._inferred:
            move = moves[self.number % len(moves)]
            call = drawn_call(self.contract, self._listed, self._inferred, move, self._random)
        else:
            call = listed_call(self.contract, self._listed, self._rng)
        earlier, self.call, self.case, self.buffers = self.buffers, call, call.case, call.buffers
        filling = draws.FILLINGS[self.number % len(draws.FILLINGS)]
        for name, buffer in self.buffers.items():
            self._renew(buffer, earlier.get(name), _GAP_BYTES.get(filling, POISON))
        self._put_patches_in(filling)
        judged = [name for name, buffer in self.buffers.items() if buffer.kind not in _LASTING]
        self._before = {
            name: self.memory[name] if name in self.adopted else self.memory[name].clone() for name in judged
        }

    def judge(self) -> Comparison:
        """Of a call on garbage, only what it promises whatever comes."""
        exact, results = ([], []) if self.call.move == "garbage" else self._compare()
        problems = [result.problem for result in results] + [self._other_problem(name, exact) for name in self.buffers]
        return Comparison(
            max((result.worst for result in results), default=0), "\n".join(filter(None, problems)) or None
        )

    def _blank(self, buffer: Buffer) -> torch.Tensor:
        size = buffer.size_bytes * buffer.copies(self.case.ranks)
        if buffer.role == "mailbox":
            return torch.full((size // 4,), SENTINEL, dtype=torch.int32).view(torch.uint8)
        return (torch.zeros if buffer.role == "scratch" else torch.empty)(size, dtype=torch.uint8)

    def _renew(self, buffer: Buffer, earlier: Buffer | None, gap: int) -> None:
        name, call = buffer.name, self.call
        if buffer.kind in _LASTING:
            if buffer != earlier:  # a deployment makes it anew for another size
                self.memory[name] = self._blank(buffer)
            return
        value = call.values.get(name)
        stays = not call.move or (name in call.domain.kept and name not in call.case.drawn)
        if stays and buffer.kind in ("constant", "state") and name in self.memory and earlier:
            if buffer == earlier:
                return
            if buffer.shape == earlier.shape:
                ranks = self._all_ranks(earlier, self.memory[name].view(buffer.dtype))
                value = ranks if buffer.sharded else ranks[0]
        if call.move or name not in self.memory:
            self.memory[name] = self._blank(buffer)
            self.adopted.discard(name)
        if buffer.kind == "output":
            self.memory[name].fill_(POISON)
        else:
            self._fill(buffer, value, gap)

    def _fill(self, buffer: Buffer, given: object, gap: int) -> None:
        value, name = self.contract.call(given) if callable(given) else given, buffer.name
        shape = (self.case.ranks,) * buffer.sharded + buffer.shape
        if not isinstance(value, torch.Tensor) or value.shape != shape:
            raise InputError(f"{self.contract.path}: generate() must give {name} with shape {shape}")
        fits = value.dtype == buffer.dtype and value.is_contiguous() and value.nbytes == len(self.memory[name])
        if callable(given) and buffer.role == "constant" and fits:
            self.memory[name] = value.view(-1).view(torch.uint8)
            self.adopted.add(name)
        else:
            if (elements := self._all_ranks(buffer, self.memory[name].view(buffer.dtype))).nbytes < len(
                self.memory[name]
            ):
                self.memory[name].fill_(gap)
            elements.copy_(value)

    def _put_patches_in(self, filling: str) -> None:
        call, domain = self.call, self.call.domain
        given = [name for name, each in self.buffers.items() if each.kind in ("constant", "input", "state")]
        tensors = {name: self._tensor(name, self.memory[name]) for name in given}
        noisy = [(name, mask, False) for name, mask in undefined_in(self.contract, call, tensors).items()]
        self._padding = self.contract.call(domain.padding, tensors) if domain.padding else None
        if call.move and domain.padded and not domain.padding:
            self._padding = draws.padding(self.case.dims["rows"], call.move, self._random)
        if self._padding is not None:
            noisy += [(name, self._padding, True) for name in domain.padded if name in given]
        if call.move == "garbage":
            floats = [each for each in self.buffers.values() if each.dtype.is_floating_point]
            spoiled = [each.name for each in floats if each.kind == "input" and each.name not in domain.ranges]
            noisy, filling = noisy + [(name, torch.tensor(True), False) for name in spoiled], "mixture"

        for pool, slots in zip(domain.pools, call.slots, strict=True):
            if slots is None:
                continue
            for name, per_slot in pool.indices.items():
                own = self._bits(name, self.memory[name]).long()
                moved = torch.where(own < 0, own, slots[own.clamp(min=0) // per_slot] * per_slot + own % per_slot)
                self._patch(_Patch(name, (slice(None),), moved.to(self.buffers[name].dtype)))
        for name, mask, padding in noisy if filling != "stale" else ():
            if mask.any():
                buffer, index = self.buffers[name], (slice(None), *(mask.nonzero().T if mask.ndim else ()))
                shape = (int(mask.sum()), *buffer.shape[mask.ndim :]) if mask.ndim else buffer.shape
                self._patch(_Patch(name, index, draws.noise(buffer.dtype, shape, filling, self._random), padding))

    def _patch(self, patch: _Patch) -> None:
        self._swap(patch, self.memory[patch.name])
        self._patches.append(patch)

    def _swap(self, patch: _Patch, data: torch.Tensor) -> None:
        bits = self._bits(patch.name, data)
        there = bits.clone() if len(patch.index) == 1 else bits[patch.index]  # a slice alone would be a view
        bits[patch.index] = patch.bits
        patch.bits = there

    def _take_patches_out(self) -> None:
        """From what carries over, so that the next call may use any slot."""
        patches, self._patches = self._patches, []
        for name, buffer in self.buffers.items() if self._before else ():
            if buffer.kind not in ("constant", "state") or (self.call.move and name not in self.call.domain.kept):
                continue
            if self.call.move == "garbage" and buffer.kind == "state":
                self.memory[name].copy_(self._before[name])
            now, then = self._bits(name, self.memory[name]), self._bits(name, self._before[name])
            for patch in (patch for patch in reversed(patches) if patch.name == name):
                left, put = now[patch.index], then[patch.index]
                now[patch.index] = patch.bits if patch.padding else torch.where(left == put, patch.bits, left)
                then[patch.index] = patch.bits

    @contextlib.contextmanager
    def _references_version(self) -> Iterator[None]:
        for patch in reversed(self._patches):
            self._swap(patch, self._before[patch.name])
        try:
            yield
        finally:
            for patch in self._patches:
                self._swap(patch, self._before[patch.name])

    def _compare(self) -> tuple[list[Write], list[Comparison]]:
        tensors = {name: self._tensor(name, data) for name, data in self._before.items()}
        after = {name: self._tensor(name, self.memory[name]) for name in self._before}
        written = {name: after[name] if self.buffers[name].kind != "input" else tensors[name] for name in after}
        tensors |= {f"{name} after": each for name, each in written.items() if self.buffers[name].kind != "constant"}
        with self._references_version():
            exact = self.contract.reference(self.case, tensors, torch.float64)
            faithful = self.contract.reference(self.case, tensors, torch.float32)
            pairs = zip(exact, faithful, strict=True)
            return exact, [compare(after[each.buffer], each, other, self._ignored(each)) for each, other in pairs]

    def _ignored(self, write: Write) -> torch.Tensor | None:
        buffer = self.buffers[write.buffer]
        if self._padding is not None and write.buffer in self.call.domain.padded and self._padding.any():
            rows = self._padding.view(-1, *[1] * (len(buffer.shape) - 1))
            return rows.expand((self.case.ranks,) * buffer.sharded + buffer.shape)[write.index]
        if self._inferred and buffer.dtype.is_floating_point and not self.contract.domain(self.case):
            # Inferred values may lie outside what the contract means, and then its reference overflows.
            beyond = ~(write.value.double().abs() <= torch.finfo(buffer.dtype).max)
            return beyond.expand_as(self._tensor(write.buffer, self.memory[write.buffer])[write.index])
        return None

    @staticmethod
    def _all_ranks(buffer: Buffer, elements: torch.Tensor) -> torch.Tensor:
        pitch = buffer.size_bytes // buffer.dtype.itemsize
        return elements.as_strided((len(elements) // pitch, *buffer.shape), (pitch, *buffer.strides))

    def _bits(self, name: str, data: torch.Tensor) -> torch.Tensor:
        return self._all_ranks(buffer := self.buffers[name], data.view(draws.BITS[buffer.dtype.itemsize]))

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
        promised = self.call.domain.ranges.get(name) if buffer.kind == "output" else None
        if promised and not _holds(promised, self._tensor(name, self.memory[name])):
            return f"{name} must be {promised} in every row, whatever the row's inputs are"
        if self.call.move == "garbage" and buffer.kind in ("output", "state"):
            return None
        bits = draws.BITS[buffer.dtype.itemsize]
        changed = self.memory[name].view(bits) != self._before[name].view(bits)
        by_rank = self._all_ranks(buffer, changed)
        for write in (write for write in writes if write.buffer == name):
            for part in [by_rank] if buffer.sharded else by_rank:
                part[write.index if write.mask is None else _masked(write.index, write.mask)] = False
        if not changed.view(torch.uint8).max():
            return None
        first = int(changed.view(torch.uint8).argmax())
        return f"{name} ({buffer.role}) changed where it must not: {int(changed.sum())} elements, from element {first}"


def _holds(within: Range, tensor: torch.Tensor) -> bool:
    values = tensor.double()
    inside = (values >= within.low) & (values <= within.high) | torch.isin(values, torch.tensor(within.empty))
    return bool(inside.all()) and not (within.distinct and bool((values.sort(-1).values.diff() == 0).any()))


def _masked(index: torch.Tensor | tuple[object, ...], mask: torch.Tensor) -> torch.Tensor | tuple:
    parts = index if isinstance(index, tuple) else (index,)
    return tuple(part[mask] if isinstance(part, torch.Tensor) else part for part in parts)
