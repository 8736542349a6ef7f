"""What a stream can be given to do, and graphs of it."""

import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch

from warpsmith.emulator.findings import Site
from warpsmith.emulator.launches import QueuedLaunch
from warpsmith.emulator.machine import Rows
from warpsmith.emulator.streams import Order, Streams

_LIBRARIES = (
    str(Path(__file__).parent),
    str(Path(torch.__file__).parent),
    sysconfig.get_path("stdlib") + "/contextlib",
)


class Touch(NamedTuple):
    storage: torch.UntypedStorage
    rows: Rows
    writes: bool


@dataclass(frozen=True)
class KernelWork:
    queued: QueuedLaunch
    parameters: Sequence[bytes]


@dataclass(frozen=True)
class HostWork:
    """A torch operation, a copy or a fill. The CPU does it when its turn comes."""

    site: Site
    perform: Callable[[], Sequence[Touch]]
    is_kernel: bool = True


Work = KernelWork | HostWork


def caller(what: str = "") -> Site:
    """The innermost line of the program that is neither torch's, the DSL's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame and (frame.f_code.co_filename.startswith(_LIBRARIES) or "/dsl_packages/" in frame.f_code.co_filename):
        frame = frame.f_back
    return Site("call", frame.f_code.co_filename, frame.f_lineno, what) if frame else Site("call", "", 0, what)


@dataclass(eq=False)
class Graph:
    """Captured work. Its branches are the streams that joined the capture."""

    origin: int
    nodes: list[tuple[Work, int, Order]] = field(default_factory=list)
    streams: Streams = field(default_factory=Streams)

    def add(self, work: Work, stream: int) -> None:
        order = self.streams.order(stream, isinstance(work, KernelWork) and work.queued.launch.pdl)
        self.streams.add(stream, len(self.nodes), order, isinstance(work, KernelWork) or work.is_kernel)
        self.nodes.append((work, stream, order))

    @property
    def joined(self) -> bool:
        """Whether the stream that began the capture has waited for every branch."""
        return self.streams.everything <= self.streams.record(self.origin)
