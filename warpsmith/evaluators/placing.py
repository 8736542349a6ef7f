"""Puts calls of a bundle, with their buffers, into an emulated machine: on every rank, and one after another."""

from collections.abc import Callable, Collection, Sequence
from functools import partial

import numpy as np
import torch

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.spec import Buffer
from warpsmith.contracts.workload import Workload
from warpsmith.emulator.findings import Finding
from warpsmith.emulator.machine import Access, Machine

Symbols = dict[str, float]
_ACCESS = {
    "constant": Access.READ_ONLY,
    "input": Access.READ_ONLY | Access.PRODUCED,
    "output": Access.UNWRITTEN | Access.PRODUCED,
    "state": Access.PRODUCED,
    "settled_input": Access.READ_ONLY | Access.PRODUCED | Access.SETTLED,
    "settled_state": Access.PRODUCED | Access.SETTLED,
    "scratch": Access.SCRATCH | Access.PRODUCED,
    "mailbox": Access.READ_WRITE,
}
_UNEVEN = (1 << 32) - 16
"""The low bits of a drawn call's addresses: aligned to 16 bytes and no more, and about to carry into the high word."""


def access_of(buffer: Buffer, complete_at_launch: Collection[str] = ()) -> Access:
    return _ACCESS[buffer.role] & ~Access.PRODUCED if buffer.name in complete_at_launch else _ACCESS[buffer.role]


def emulate(
    machine: Machine, bundle: Bundle, calls: Sequence[Workload], complete_at_launch: Collection[str] = ()
) -> list[Finding]:
    fetches = enqueue(machine, bundle, calls, complete_at_launch)
    findings = machine.run()
    for fetch in fetches:
        fetch()
    return findings


def enqueue(
    machine: Machine, bundle: Bundle, calls: Sequence[Workload], complete_at_launch: Collection[str] = ()
) -> list[Callable[[], None]]:
    """Only the first call is traced. After the run, each of the results brings a spread buffer back to the host."""
    symbols, fetches = add_buffers(machine, calls, complete_at_launch)
    for number, by_rank in enumerate(symbols):
        for rank, own in enumerate(by_rank):
            machine.enqueue(bundle, own, rank, traced=not number)
    return fetches


def add_buffers(
    machine: Machine, calls: Sequence[Workload], complete_at_launch: Collection[str] = ()
) -> tuple[list[list[Symbols]], list[Callable[[], None]]]:
    """By call and rank, what a launch is bound to. And the functions that bring the spread buffers back."""
    ranks, placed, fetches = calls[0].case.ranks, dict[int, int](), list[Callable[[], None]]()

    def place(call: Workload, buffer: Buffer, data: torch.Tensor, home: int) -> int:
        if data.data_ptr() not in placed:
            name, spread = buffer.name + f" of rank {home}" * (home >= 0), call.call.spreads.get(buffer.name)
            space, access = spread.scatter(data) if spread else data.numpy(), access_of(buffer, complete_at_launch)
            if spread:  # a flag for each of its bytes would not fit, and its runs start as NaN
                access &= ~Access.UNWRITTEN
            lead = _UNEVEN if call.call.move and buffer.role != "mailbox" else 0
            placed[data.data_ptr()] = address = machine.add_buffer(name, space, access, home, lead)
            if spread and Access.READ_ONLY not in access:
                machine.set_runs(address, spread.offsets.tolist(), spread.run)
                fetches.append(partial(spread.gather, space, data))
        return placed[data.data_ptr()]

    by_call = [[{**call.case.scalars, "rank": rank} for rank in range(ranks)] for call in calls]
    for call, symbols in zip(calls, by_call, strict=True):
        for name, buffer in call.buffers.items():
            copies = call.copies(name)
            copies = copies[call.number % 2 * ranks :][:ranks] if buffer.role == "mailbox" else copies
            addresses = [place(call, buffer, data, rank if len(copies) > 1 else -1) for rank, data in enumerate(copies)]
            shared = {}
            if buffer.role == "mailbox":
                table = np.array(addresses, np.int64).view(np.uint8)
                shared[f"{name}_multicast"] = machine.add_multicast(name, addresses, buffer.size_bytes)
                shared[f"{name}_peers"] = machine.add_buffer(f"{name}_peers", table, Access.READ_ONLY)
            for rank, own in enumerate(symbols):
                own |= {name: addresses[rank % len(addresses)], **shared}
    return by_call, fetches
