"""The emulator's trace of one block, as the events that the simulation replays."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

LEADER, SYNC, GLOBAL, SHARED, PEER, LOCAL, REMOTE, SIGNAL, AWAIT, TENSOR = range(10)  # TraceEntry::Kind
NOTHING, PEER_TRIP, GLOBAL_LOAD, GLOBAL_STORE, COPIES, MMAS = range(6)  # TraceEntry::After
SECTOR = 32


class Entry(NamedTuple):
    """TraceEntry of core/trace_format.h."""

    pc: int
    kind: int
    wavefronts: int
    sectors: int
    hit: int
    phase: int
    amount: int


class Event(NamedTuple):
    """A straight run of instructions with its accesses, or else one entry that waits, signals or starts something."""

    start: int
    accesses: dict[int, Entry]
    sync: Entry | None = None


class BlockEvents:
    def __init__(self, instructions: int, warps: Iterable[bytes]) -> None:
        self.instructions, self.warps = instructions, [_decode(trace) for trace in warps]
        self.signals = Counter(e.phase for e in self._entries() if e.kind == SIGNAL and e.hit != GLOBAL_STORE)
        """By mbarrier phase. What it sends to peers stands in for what they send to it."""

    def global_sectors(self) -> Iterator[tuple[int, float]]:
        """With the instruction that moves them."""
        for entry in self._entries():
            if entry.kind == GLOBAL:
                yield entry.pc, entry.sectors
            elif entry.kind == SIGNAL and entry.hit in (GLOBAL_LOAD, GLOBAL_STORE):
                yield entry.pc, entry.amount / SECTOR

    def remote_sectors(self) -> int:
        return sum(entry.sectors * entry.amount for entry in self._entries() if entry.kind == REMOTE)

    def writers_seen(self) -> set[int]:
        return {entry.phase for entry in self._entries() if entry.kind == GLOBAL and entry.phase}

    def _entries(self) -> Iterator[Entry]:
        for events in self.warps:
            for event in events:
                yield from [event.sync] if event.sync else event.accesses.values()


def _decode(trace: bytes) -> list[Event]:
    events: list[Event] = []
    accesses: dict[int, Entry] = {}
    for entry in map(Entry._make, struct.iter_unpack("<I4B2I", trace)):
        if entry.kind == LEADER:
            events.append(Event(entry.pc, accesses := {}))
        elif entry.kind == SYNC or entry.kind >= SIGNAL:
            events.append(Event(entry.pc, {}, entry))
        elif other := accesses.get(entry.pc):  # its lanes fell in several regions
            accesses[entry.pc] = max(other, entry, key=lambda each: each.kind)._replace(
                wavefronts=other.wavefronts + entry.wavefronts, sectors=other.sectors + entry.sectors
            )
        else:
            accesses[entry.pc] = entry
    return events
