"""Puts calls of a bundle, with their buffers, into an emulated machine: on every rank, and one after another."""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.spec import Buffer
from warpsmith.contracts.workload import Workload
from warpsmith.emulator.findings import Finding
from warpsmith.emulator.machine import Access, Machine

_ACCESS = {
    "constant": Access.READ_ONLY,
    "input": Access.READ_ONLY | Access.PRODUCED,
    "output": Access.UNWRITTEN | Access.PRODUCED,
    "state": Access.PRODUCED,
    "scratch": Access.SCRATCH | Access.PRODUCED,
    "mailbox": Access.READ_WRITE,
}


def access_of(buffer: Buffer, complete_at_launch: Collection[str] = ()) -> Access:
    return _ACCESS[buffer.role] & ~Access.PRODUCED if buffer.name in complete_at_launch else _ACCESS[buffer.role]


def emulate(
    machine: Machine, bundle: Bundle, calls: Sequence[Workload], complete_at_launch: Collection[str] = ()
) -> list[Finding]:
    enqueue(machine, bundle, calls, complete_at_launch)
    return machine.run()


def enqueue(
    machine: Machine, bundle: Bundle, calls: Sequence[Workload], complete_at_launch: Collection[str] = ()
) -> None:
    """Only the first call is traced."""
    ranks, placed = calls[0].case.ranks, dict[int, int]()

    def place(buffer: Buffer, data: torch.Tensor, home: int) -> int:
        if data.data_ptr() not in placed:
            name = f"{buffer.name} of rank {home}" if home >= 0 else buffer.name
            placed[data.data_ptr()] = machine.add_buffer(
                name, data.numpy(), access_of(buffer, complete_at_launch), home
            )
        return placed[data.data_ptr()]

    for number, call in enumerate(calls):
        symbols = [{**call.case.scalars, "rank": rank} for rank in range(ranks)]
        for name, buffer in call.buffers.items():
            copies = call.copies(name)[number % 2 * ranks :][:ranks] if buffer.role == "mailbox" else call.copies(name)
            addresses = [place(buffer, data, rank if len(copies) > 1 else -1) for rank, data in enumerate(copies)]
            shared = {}
            if buffer.role == "mailbox":
                table = np.array(addresses, np.int64).view(np.uint8)
                shared[f"{name}_multicast"] = machine.add_multicast(name, addresses, buffer.size_bytes)
                shared[f"{name}_peers"] = machine.add_buffer(f"{name}_peers", table, Access.READ_ONLY)
            for rank, own in enumerate(symbols):
                own |= {name: addresses[rank % len(addresses)], **shared}
        for rank, own in enumerate(symbols):
            machine.enqueue(bundle, own, rank, traced=not number)
