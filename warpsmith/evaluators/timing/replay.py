"""Plays tapes one after another on a simulated GPU, with the overlap that their streams and PDL allow."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from warpsmith.bundle.call_chains import Calls
from warpsmith.emulator import _core
from warpsmith.emulator._core import Cause
from warpsmith.emulator.streams import Event, Streams
from warpsmith.evaluators.timing.constants import Scenario
from warpsmith.evaluators.timing.tape import Assumed, Node, Tape, Traced, Untimeable


class Outcome(NamedTuple):
    """Of one launch. Times are in us."""

    start: float
    released: float
    """When its dependency wait returned; 0 if it has none."""
    end: float
    round_trips: int
    hops: int
    """These two are the most on any path to its end, since the first dependency wait."""
    hbm_read: int
    hbm_written: int
    nvlink_bytes: int


class Replay:
    """A launch is known by its place in `nodes`."""

    def __init__(self, scenario: Scenario, profiles: bool = False) -> None:
        self.scenario, self._streams = scenario, Streams()
        self._core = _core.Simulation(scenario.constants(), scenario.layout, profiles)
        self.nodes: list[Node] = []

    def add(self, tape: Tape, wanted: Callable[[Node], bool] = lambda _: True, warm: Iterable[int] = ()) -> range:
        """One call, on buffers that no earlier call has touched. The `warm` ones are in the L2 all the same."""
        call, first, events = self._core.add_call(tape.recording, list(warm)), len(self.nodes), list[Event]()
        for rank, side in {(node.rank, node.stream) for node in tape.nodes if node.stream}:
            self._streams.wait((rank, side), self._streams.record((rank, 0)))
        for node in tape.nodes:
            stream = node.rank, node.stream
            self._streams.wait(stream, [launch for other in node.awaits for launch in events[other]])
            if wanted(node):
                self.add_node(node, call)
            events.append(self._streams.record(stream))
        return range(first, len(self.nodes))

    def add_between_ranks(self, tape: Tape) -> range:
        """A call among those of rank 0 alone. Other ranks that the tape keeps start after it, and it waits for them."""
        others = {(node.rank, 0) for node in tape.nodes if node.rank}
        for stream in others:
            self._streams.wait(stream, self._streams.record((0, 0)))
        launches = self.add(tape, warm=tape.warm)
        for stream in others:
            self._streams.wait((0, 0), self._streams.record(stream))
        return launches

    def end_graph(self) -> None:
        """Rank 0's next launch starts only once its last has ended, with PDL or without."""
        self._streams.wait((0, 0), self._streams.record((0, 0)))

    def add_node(self, node: Node, call: int = 0) -> None:
        work, stream = node.work, (node.rank, node.stream)
        order = self._streams.order(stream, isinstance(work, Traced) and work.pdl)
        if isinstance(work, Traced):
            previous = [] if order.previous is None else [order.previous]
            number = self._core.add_launch(call, work.number, sorted(order.after), previous, node.stream)
        else:
            number = self._core.add_assumed(self._price(work), work.moved_bytes, sorted(order.after), node.stream)
        self._streams.add(stream, number, order)
        self.nodes.append(node)

    def outcome(self, launch: int) -> Outcome:
        """No launch can be added afterwards."""
        if not self._core.run(launch):
            raise Untimeable("in the timing model, the kernel's blocks wait for others that find no room on the GPU")
        start, released, end, *counts = self._core.outcome(launch)
        return Outcome(*(cycles / self.scenario.cycles_per_us for cycles in (start, released, end)), *counts)

    def last_of(self, launches: Iterable[int]) -> int:
        """Of those on the first stream of their rank, the one that ends last."""
        return max(
            (each for each in launches if not self.nodes[each].stream), key=lambda each: (self.outcome(each).end, each)
        )

    def l2_sectors(self, launch: int) -> list[int]:
        """By pc."""
        return list(self._core.l2_sectors(launch))

    def critical_path(self, launch: int, since_us: float) -> Counter[tuple[str, Calls]]:
        """Its us by cause and place, back from the end of a launch."""
        shares, cycles_per_us = Counter[tuple[str, Calls]](), self.scenario.cycles_per_us
        for cause, number, site, cycles in self._core.critical_path(launch, since_us * cycles_per_us):
            name, work, us = cause.name.replace("_", " "), self.nodes[number].work, cycles / cycles_per_us
            if site < 0 or not isinstance(work, Traced):
                shares[name, ()] += us
            elif cause in (Cause.instructions, Cause.instruction_fetch):
                own = work.sites.stages[site]
                for (kind, calls), part in own.items():
                    shares[kind if cause == Cause.instructions else name, calls] += us * part / sum(own.values())
            else:
                shares[name, work.sites.calls[site]] += us
        return shares

    def _price(self, work: Assumed) -> float:
        """Cycles beyond its bytes at the bandwidth of HBM: a round trip to read and one to write, and its hops."""
        gpu = self.scenario.gpu
        hop = gpu.nvlink_cycles + gpu.rank_skew_cycles + gpu.l2_cycles
        over_nvlink = work.nvlink_bytes / (gpu.nvlink_tb_s * 1e6) * self.scenario.cycles_per_us
        return gpu.dram_cycles + gpu.l2_cycles + work.hops * hop + over_nvlink
