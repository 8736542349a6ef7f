"""Copies of one workload's buffers in one rank's device memory."""

from copy import copy as shallow_copy

import torch

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.workload import Workload
from warpsmith.device.driver import Device
from warpsmith.device.team import Alone


class Rotation:
    """Every rank makes the whole workload from the same seed, and uploads its own part.

    A drawn call has a layout of its own, so it begins first, and then gets a rotation to `upload` to.
    """

    def __init__(self, device: Device, workload: Workload, count: int, team: Alone | None = None) -> None:
        self.device, self.workload, self.count, self._team = device, workload, count, team or Alone()
        self._mailboxes = [name for name, buffer in workload.buffers.items() if buffer.role == "mailbox"]
        self._offsets, self._size = {}, 0
        self._spreads = workload.call.spreads if workload.number >= 0 else {}
        for name, buffer in workload.buffers.items():
            if name not in self._mailboxes:
                self._offsets[name] = self._size
                size = self._spreads[name].span if name in self._spreads else buffer.size_bytes
                self._size += size + -size % 256
        self._base = device.allocate(self._size * count)
        self._scratch: dict[str, tuple[int, int]] = {}
        self._turns, self._turn = [self._armed_mailboxes() for _ in range(2)], 0

    def with_own_scratch(self) -> "Rotation":
        """For one of several kernels that take turns on these buffers. No gate gave it another's leavings."""
        other = shallow_copy(self)
        other._scratch = {}
        for name, buffer in self.workload.buffers.items():
            if buffer.role == "scratch":
                pitch = buffer.size_bytes + -buffer.size_bytes % 256
                other._scratch[name] = (base := self.device.allocate(pitch * self.count)), pitch
                self.device.upload(base, torch.zeros(pitch, dtype=torch.uint8))
                self._repeat(base, pitch)
        return other

    def symbols(self, copy: int) -> dict[str, int]:
        addresses = {name: self._base + copy * self._size + offset for name, offset in self._offsets.items()}
        addresses |= {name: base + copy * pitch for name, (base, pitch) in self._scratch.items()}
        return {**addresses, **self.workload.case.scalars, "rank": self._team.rank}

    def begin_epoch(self) -> None:
        self.workload.begin_epoch()
        self.upload()

    def upload(self) -> None:
        for name in self._offsets:
            for offset, run in self._runs(name, self._own(self.workload.copies(name))):
                self.device.upload(self.symbols(0)[name] + offset, run)
        self._repeat(self._base, self._size)
        self._team.everyones(None)  # every mailbox is armed before any rank sends

    def launch_all(self, bundle: Bundle) -> None:
        """The mailboxes take turns, so a graph of this needs an even count."""
        for copy in range(self.count):
            self.device.launch(bundle, self.symbols(copy) | self._turns[self._turn])
            self._turn ^= 1

    def problem_in(self, copy: int) -> str | None:
        """Rank 0 judges for all."""
        self.device.synchronize()
        self._team.everyones(None)
        for name in (name for name in self._offsets if name not in self.workload.adopted | self._scratch.keys()):
            self._fetch(name, self.workload.copies(name), self.symbols(copy)[name])
        for name in self._mailboxes:
            for rows, turn in zip(self.workload.copies(name).chunk(2), self._turns, strict=True):
                self._fetch(name, rows, turn[name])
        return self._team.everyones(None if self._team.rank else self.workload.judge().problem)[0]

    def _repeat(self, base: int, size: int) -> None:
        filled = 1
        while filled < self.count:
            more = min(filled, self.count - filled)
            self.device.copy(base + filled * size, base, more * size)
            filled += more

    def _own(self, rows: torch.Tensor) -> torch.Tensor:
        return rows[self._team.rank % len(rows)]

    def _runs(self, name: str, data: torch.Tensor) -> list[tuple[int, torch.Tensor]]:
        return self._spreads[name].runs(data) if name in self._spreads else [(0, data)]

    def _fetch(self, name: str, rows: torch.Tensor, address: int) -> None:
        for offset, run in self._runs(name, self._own(rows)):
            self.device.download(run, address + offset)
        if len(rows) > 1:
            self._team.gather(rows)

    def _armed_mailboxes(self) -> dict[str, int]:
        symbols: dict[str, int] = {}
        for name in self._mailboxes:
            peers, multicast = self._team.symmetric(self.workload.buffers[name].size_bytes)
            table = self.device.allocate(8 * len(peers))
            self.device.upload(table, torch.tensor(peers, dtype=torch.int64).view(torch.uint8))
            self.device.upload(peers[self._team.rank], self.workload.copies(name)[0])
            symbols |= {name: peers[self._team.rank], f"{name}_multicast": multicast, f"{name}_peers": table}
        return symbols
