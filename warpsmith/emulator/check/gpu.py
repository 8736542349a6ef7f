"""The virtual GPU. It takes work on streams, runs it when the program needs a result, and reports what it finds.

One machine checks all work until the host has waited for all of it, since anything after that is ordered.
"""

import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from warpsmith.emulator import streams
from warpsmith.emulator.check.memory import Memory, bytes_of, move_to_gpu
from warpsmith.emulator.check.work import Graph, HostWork, KernelWork, Touch, Work, caller
from warpsmith.emulator.findings import Finding, Kind, Severity, source_line
from warpsmith.emulator.machine import DEFAULT_BUDGET, Machine, buffer_address, unsupported, usable_cores
from warpsmith.emulator.progress import ProgressLine
from warpsmith.emulator.streams import Order
from warpsmith.hardware import Gpu

DEFAULT_STREAM = 0
_LONGEST_QUEUE = 16  # launches that may wait before they are run
_MOST_HISTORY_BYTES = 512 << 20


class CudaError(RuntimeError):
    """What the program gets where a GPU would have faulted or hung, or where the emulator cannot go on."""


@dataclass(frozen=True)
class Options:
    schedule_seed: int = 0
    max_instructions: int = DEFAULT_BUDGET
    threads: int | None = None


@dataclass(frozen=True)
class Event:
    """A point in a stream, or in a capture."""

    launches: streams.Event = frozenset()
    era: int = -1
    graph: Graph | None = None
    programmatic: bool = False
    """A kernel triggers it, and one that waits for it may overlap that kernel."""


class VirtualGpu:
    def __init__(
        self, model: Gpu, options: Options, report: Callable[[Finding], None], count: Callable[[], None]
    ) -> None:
        """`report` gets each finding, and `count` is called for each launch."""
        self.model, self.memory = model, Memory()
        self._options, self._report, self._count = options, report, count
        self._lock = threading.RLock()
        self._handles = itertools.count(0x1000, 0x10)
        self._blocking: set[int] = set()  # the streams that take turns with the default one
        self._captures: dict[int, Graph] = {}  # by stream
        self.multicasts: dict[int, tuple[list[int], int]] = {}  # by index: the members' addresses, and their size
        self._ranks, self._era = 1, -1
        self.rank = 0
        """Whose kernels are launched now. Each rank needs streams of its own."""
        self.unwritten_byte = 0xFF
        """What `torch.empty` gives. All ones are a NaN, so a result that depends on such memory shows it."""
        self._start_era()

    def create_stream(self, blocking: bool = False) -> int:
        handle = next(self._handles)
        self._blocking.update([handle] * blocking)
        return handle

    def set_ranks(self, ranks: int) -> None:
        """Makes it that many GPUs, which reach each other's memory."""
        self.synchronize()
        self._ranks, self.rank = ranks, 0
        while self.multicasts:
            for address in self.multicasts.popitem()[1][0]:
                self.memory.free(address)
        self._start_era()

    def multicast(self, tensors: Sequence[torch.Tensor]) -> int:
        """An address whose `multimem` accesses go to every one of `tensors`. They stay until `set_ranks`."""
        for tensor in tensors:
            move_to_gpu(tensor.untyped_storage(), "").pinned = True
        members = [
            self.memory.address_of(each.untyped_storage()) + each.storage_offset() * each.itemsize for each in tensors
        ]
        index = self.memory.reserve()
        self.multicasts[index] = [int(each) for each in members], tensors[0].nbytes
        return buffer_address(index)

    def give_up(self, what: str) -> CudaError:
        """Reports that the emulator does not know something that the program has just asked for."""
        site = caller()
        self._report(unsupported(what, replace(site, code=source_line(site.file, site.line, None))))
        return CudaError(f"warpsmith: {what}")

    def submit(self, work: Work, stream: int) -> None:
        with self._lock:
            if graph := self._captures.get(stream):
                return graph.add(work, stream)
            self._submit(work, stream, self._order(stream, isinstance(work, KernelWork) and work.queued.launch.pdl))

    def record(self, stream: int, pdl: bool = False) -> Event:
        """With `pdl`, of only what is complete when such a launch starts."""
        with self._lock:
            if graph := self._captures.get(stream):
                return Event(
                    graph.streams.order(stream, True).after if pdl else graph.streams.record(stream), graph=graph
                )
            return Event(self._order(stream, pdl).after, self._era)

    def wait(self, stream: int, event: Event) -> None:
        with self._lock:
            if event.programmatic:
                raise self.give_up("the emulator cannot make a stream wait for a programmatic event")
            if event.graph in self._captures.values() and event.graph:
                self._captures.setdefault(stream, event.graph).streams.wait(stream, event.launches)
            elif event.era == self._era:
                self._machine.streams.wait(stream, event.launches)

    def synchronize(self, event: Event | None = None) -> None:
        """The host waits for the event, or for everything."""
        with self._lock:
            if event and event.graph:
                raise CudaError("CUDA error: operation not permitted when stream is capturing")
            if event and event.era != self._era:
                return
            launches = event.launches if event else self._machine.streams.everything
            self._run(launches)
            self._machine.streams.synchronize(launches)
            if launches and self._machine.streams.idle:
                self._start_era()

    def catch_up(self) -> None:
        """Runs what can run, without ordering anything."""
        with self._lock:
            self._run(())

    def is_capturing(self, stream: int) -> bool:
        return stream in self._captures

    def begin_capture(self, stream: int) -> Graph:
        self._captures[stream] = Graph(stream)
        return self._captures[stream]

    def end_capture(self, stream: int) -> Graph:
        graph = self._captures[stream]
        self._captures = {key: other for key, other in self._captures.items() if other is not graph}
        if not graph.joined:
            raise CudaError("CUDA error: capturing stream has unjoined work")
        return graph

    def replay(self, graph: Graph, stream: int) -> None:
        """Each branch gets a stream of its own. The graph as a whole is one step of `stream`."""
        with self._lock:
            if stream in self._captures:
                raise self.give_up("the emulator cannot capture the launch of a graph")
            self._shorten_history(self._order(stream, False))
            branches = {origin: self.create_stream() for _, origin, _ in graph.nodes}
            before, numbers = self._order(stream, False).after, list[int]()
            for work, origin, (after, previous) in graph.nodes:
                order = Order(
                    before | {numbers[each] for each in after}, None if previous is None else numbers[previous]
                )
                numbers.append(self._add(work, branches[origin], order))
            self._machine.streams.wait(stream, [numbers[each] for each in graph.streams.everything])

    def forget_buffers(self) -> None:
        """Before a storage that has an address is resized."""
        self.synchronize()
        self._start_era()

    def _start_era(self) -> None:
        options = self._options
        self._machine = Machine(
            self.model,
            self._ranks,
            schedule_seed=options.schedule_seed,
            budget=options.max_instructions,
            threads=options.threads or usable_cores(),
            standalone=True,
        )
        self._era += 1
        self._placed: set[int] = set()
        self._queued = self._reported = 0
        self._has_kernels = False
        self._after_gap: set[int] | None = None  # if history was dropped: the work that is known to follow it
        self.memory.release_freed()

    def _order(self, stream: int, pdl: bool) -> Order:
        order = self._machine.streams
        for other in self._blocking if stream == DEFAULT_STREAM else [DEFAULT_STREAM] * (stream in self._blocking):
            order.wait(stream, order.record(other))
        return order.order(stream, pdl)

    def _submit(self, work: Work, stream: int, order: Order) -> None:
        if isinstance(work, KernelWork) and order.previous is None and self._shorten_history(order):
            order = self._order(stream, False)
        self._add(work, stream, order)

    def _shorten_history(self, order: Order) -> bool:
        """Runs a long queue. Returns whether the history was dropped, as too large and all before the next work."""
        everything = self._machine.streams.everything
        if self._queued >= _LONGEST_QUEUE and everything <= order.after:
            self._run(())
        if self._machine.history_bytes < _MOST_HISTORY_BYTES or not everything <= order.after:
            return False
        following = self._machine.streams.following_everything()
        self._run(everything)
        self._start_era()
        gap = self._machine.add_outside(caller(), DEFAULT_STREAM - 1, Order(frozenset()), False)
        self._after_gap = {gap}
        for stream in following:
            self._machine.streams.wait(stream, [gap])
        return True

    def _add(self, work: Work, stream: int, order: Order) -> int:
        if isinstance(work, HostWork):
            number = self._machine.add_outside(work.site, stream, order, work.is_kernel)
        else:
            self._count()
            self._queued, self._has_kernels = self._queued + 1, True
            added = self._machine.launch(work.queued, work.parameters, stream, order)
            number = self._machine.add_outside(caller(), stream, order, True) if added is None else added
        self._check_gap(number, order)
        if isinstance(work, HostWork):
            self._run([number])
            self._note(number, stream, work.perform())
        return number

    def _check_gap(self, number: int, order: Order) -> None:
        if self._after_gap is None:
            return
        if self._after_gap.isdisjoint({*order.after, order.previous}):
            message = "work on another stream is not ordered after earlier launches, whose history was too long to keep"
            self._report(Finding(Kind.BUDGET, Severity.INCOMPLETE, message, hint="synchronize before it"))
        self._after_gap.add(number)

    def _note(self, number: int, stream: int, touches: Iterable[Touch]) -> None:
        """The machine hears of an access when it gets the buffer. Until then only the last of each kind is kept."""
        for storage, rows, writes in touches:
            allocation = move_to_gpu(storage, "")
            if allocation.index in self._placed:
                self._machine.touch(number, buffer_address(allocation.index), rows, writes)
                continue
            if allocation.era != self._era:
                allocation.era, allocation.unchecked = self._era, {}
            allocation.unchecked.pop((stream, rows, writes), None)
            allocation.unchecked[stream, rows, writes] = number
        self._pass_on_findings()

    def _place_buffers(self) -> None:
        for index in self.memory.storages.keys() - self._placed:
            allocation = move_to_gpu(storage := self.memory.storages[index], "")
            address = self._machine.add_buffer(allocation.name, bytes_of(storage), index=index)
            self._placed.add(index)
            for (_, rows, writes), number in allocation.unchecked.items() if allocation.era == self._era else ():
                self._machine.touch(number, address, rows, writes)
            allocation.unchecked = {}
        for index in self.multicasts.keys() - self._placed:
            self._machine.add_multicast("a group of tensors", *self.multicasts[index], index=index)
            self._placed.add(index)

    def _run(self, needed: Iterable[int]) -> None:
        """Runs what can run. If that leaves out any of `needed`, the program would hang."""
        machine = self._machine
        if self._has_kernels:
            self._place_buffers()
        self._queued = 0
        try:
            with ProgressLine() as progress:
                machine.advance(progress)
                if not machine.stopped and not all(map(machine.finished, needed)):
                    machine.run(progress)
        except BaseException:
            self._start_era()
            raise
        sys.stdout.write(machine.take_output())
        self._pass_on_findings()
        if machine.stopped:
            self._start_era()
            raise CudaError(f"warpsmith stopped a kernel: {machine.findings[0].message}")

    def _pass_on_findings(self) -> None:
        if self._machine.problems > self._reported:
            self._reported = self._machine.problems
            for finding in self._machine.findings:
                self._report(finding)
