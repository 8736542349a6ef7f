"""Streams and events, as the order that they put on launches. A launch is known here by its number alone."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

Event = frozenset[int]
"""The launches that are complete when it is."""


class Order(NamedTuple):
    after: Event
    """What must be complete before a launch starts."""
    previous: int | None = None
    """The launch that it may overlap under PDL."""


@dataclass
class _Stream:
    frontier: set[int] = field(default_factory=set)  # when these are complete, so are all its launches
    awaited: set[int] = field(default_factory=set)  # of other streams, since its last launch
    last_kernel: int | None = None


class Streams:
    def __init__(self) -> None:
        self._streams: defaultdict[Hashable, _Stream] = defaultdict(_Stream)
        self._complete: set[int] = set()  # the host has waited for these
        self._tips: set[int] = set()  # no launch waits for these

    def order(self, stream: Hashable, pdl: bool = False) -> Order:
        """Of the stream's next launch."""
        own = self._streams[stream]
        if pdl and own.last_kernel is not None:
            return Order(Event(own.awaited | self._complete), own.last_kernel)
        return Order(Event(own.frontier | own.awaited | self._complete))

    def add(self, stream: Hashable, launch: int, order: Order, is_kernel: bool = True) -> None:
        """PDL never lets a kernel overlap a copy."""
        own = self._streams[stream]
        own.frontier = own.frontier - order.after | {launch}
        own.awaited, own.last_kernel = set(), launch if is_kernel else None
        self._tips = self._tips - order.after | {launch}

    def record(self, stream: Hashable) -> Event:
        return Event(self._streams[stream].frontier | self._streams[stream].awaited)

    def wait(self, stream: Hashable, event: Iterable[int]) -> None:
        self._streams[stream].awaited.update(event)

    def synchronize(self, event: Iterable[int]) -> None:
        """The host waits for it."""
        self._complete.update(event)

    def following_everything(self) -> list[Hashable]:
        """The streams whose next launch will come after all the others."""
        return [stream for stream in list(self._streams) if self._tips <= self.order(stream).after]

    @property
    def everything(self) -> Event:
        return Event(self._tips)

    @property
    def idle(self) -> bool:
        """Whether the host has waited for every launch."""
        return self._tips <= self._complete
