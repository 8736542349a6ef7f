"""Where the kernel's version of a call differs from the reference's.

The kernel's has noise in all that is undefined, and its indices point to where the slots really are. The reference's
has ordinary values, and the contract's own slots.
"""

import contextlib
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from warpsmith.contracts import draws
from warpsmith.contracts.calls import Call, undefined_in
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Buffer

Memory = Mapping[str, torch.Tensor]
"""By buffer, flat bytes: one rank's copy after another."""


@dataclass
class _Patch:
    buffer: Buffer
    index: tuple[slice | torch.Tensor, ...]
    bits: torch.Tensor
    """Of the version that is not there now."""
    padding: bool = False
    """What the kernel leaves there is no result, and must not reach the next call."""

    def swap(self, memory: Memory) -> None:
        bits = self.buffer.bits(memory[self.buffer.name])
        there = bits.clone() if len(self.index) == 1 else bits[self.index]  # a slice alone would be a view
        bits[self.index] = self.bits
        self.bits = there


class Patches:
    """Making them turns `memory` from the reference's version into the kernel's."""

    def __init__(self, contract: Contract, call: Call, memory: Memory, filling: str, rng: random.Random) -> None:
        domain, given = call.domain, {name: each for name, each in call.buffers.items() if each.is_given}
        tensors = {name: each.tensor(memory[name]) for name, each in given.items()}
        noisy = [(name, mask, False) for name, mask in undefined_in(contract, call, tensors).items()]
        self.padding: torch.Tensor | None = contract.call(domain.padding, tensors) if domain.padding else None
        """Which rows are padding."""
        if call.move and domain.padded and not domain.padding:
            self.padding = draws.padding(call.case.rows, call.move, rng)
        if self.padding is not None:
            noisy += [(name, self.padding, True) for name in domain.padded if name in given]
        if call.move == "garbage":
            floats = [name for name, each in given.items() if each.kind == "input" and each.dtype.is_floating_point]
            noisy += [(name, torch.tensor(True), False) for name in floats if name not in domain.ranges]

        self._patches = list(_moved_indices(call, memory))
        for name, mask, padding in noisy if filling != "stale" else ():
            if mask.any():
                self._patches.append(_noise(given[name], mask, padding, filling, rng))
        for patch in self._patches:
            patch.swap(memory)

    @property
    def names(self) -> set[str]:
        return {patch.buffer.name for patch in self._patches}

    @contextlib.contextmanager
    def undone_in(self, memory: Memory) -> Iterator[None]:
        for patch in reversed(self._patches):
            patch.swap(memory)
        try:
            yield
        finally:
            for patch in self._patches:
                patch.swap(memory)

    def take_out(self, buffer: Buffer, before: torch.Tensor, after: torch.Tensor) -> None:
        """Of a buffer that carries over, so that the next call may use any slot. What the kernel wrote stays."""
        now, then = buffer.bits(after), buffer.bits(before)
        for patch in (patch for patch in reversed(self._patches) if patch.buffer.name == buffer.name):
            left, put = now[patch.index], then[patch.index]
            now[patch.index] = patch.bits if patch.padding else torch.where(left == put, patch.bits, left)
            then[patch.index] = patch.bits


def _moved_indices(call: Call, memory: Memory) -> Iterator[_Patch]:
    for pool, slots in zip(call.domain.pools, call.slots, strict=True):
        if slots is None:
            continue
        for name, per_slot in pool.indices.items():
            own = (buffer := call.buffers[name]).bits(memory[name]).long()
            moved = torch.where(own < 0, own, slots[own.clamp(min=0) // per_slot] * per_slot + own % per_slot)
            yield _Patch(buffer, (slice(None),), moved.to(buffer.dtype))


def _noise(buffer: Buffer, mask: torch.Tensor, padding: bool, filling: str, rng: random.Random) -> _Patch:
    index = (slice(None), *(mask.nonzero().T if mask.ndim else ()))
    shape = (int(mask.sum()), *buffer.shape[mask.ndim :]) if mask.ndim else buffer.shape
    return _Patch(buffer, index, draws.noise(buffer.dtype, shape, filling, rng), padding)
