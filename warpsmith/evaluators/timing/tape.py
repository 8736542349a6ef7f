"""A traced run as the timing model keeps it. It can be pickled, and holds no constant of the hardware."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from warpsmith.emulator import _core
from warpsmith.emulator.launches import QueuedLaunch
from warpsmith.emulator.machine import Machine
from warpsmith.evaluators.timing.stages import Sites, code_of


class Untimeable(Exception):
    pass


class Assumed(NamedTuple):
    """A launch that has no PTX, such as a library's. replay.py has the rule that prices it."""

    moved_bytes: int
    hops: int = 0
    nvlink_bytes: int = 0


class Shape(NamedTuple):
    blocks: int
    threads: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    blocks_per_sm: int


@dataclass(frozen=True)
class Traced:
    number: int
    """In the recording."""
    pdl: bool
    cluster: int
    shape: Shape
    sites: Sites


@dataclass(frozen=True)
class Node:
    work: Traced | Assumed
    name: str = ""
    part: str = ""
    """Of the step, such as a layer."""
    role: str = ""
    """The target whose work it does, if there is one."""
    rank: int = 0
    stream: int = 0
    """0 for each rank's first."""
    awaits: tuple[int, ...] = ()
    """Nodes of other streams."""


@dataclass(frozen=True, eq=False)
class Tape:
    recording: "_core.Recording"
    nodes: list[Node]
    ranks: int
    warm: Sequence[int] = ()
    """The numbers of the buffers that a step has just written when it makes these launches."""
    least_bytes: int = 0
    """That HBM must move by their contract."""


class Label(NamedTuple):
    name: str = ""
    part: str = ""
    role: str = ""
    assumed: Assumed | None = None


def tape_of(machine: Machine, labels: Mapping[int, Label] | None = None, *, mirrored: bool = False) -> Tape:
    """Of the traced launches, and of other work that `labels` assumes. Those go by the machine's numbers.

    Only rank 0 is kept if the others do no more than it does, or if they are to be `mirrored` anyway.
    """
    if _core.trace_overflowed(machine.core):
        raise Untimeable(f"the trace for the timing model is over {_core.most_trace_entries(machine.core):,} entries")
    mirrored, labels = mirrored or _core.ranks_are_alike(machine.core), labels or {}
    nodes, places, streams, kept = list[Node](), dict[int, int](), dict[int, list[int]](), dict[int, QueuedLaunch]()
    codes = cache(code_of)
    for number, (queued, stream, order) in enumerate(machine.queue):
        (name, part, role, assumed), rank = labels.get(number, Label()), getattr(queued, "rank", 0)
        if stream not in (own := streams.setdefault(rank, [])):
            own.append(stream)
        work: Traced | Assumed
        if isinstance(queued, QueuedLaunch) and queued.traced and not (mirrored and rank):
            work, kept[number] = _traced(queued, len(kept), codes(queued.program)[1]), queued
        elif assumed:
            work = assumed
        else:
            continue
        others = (each for each in sorted(order.after) if each in places and machine.queue[each].stream != stream)
        nodes.append(Node(work, name, part, role, rank, own.index(stream), tuple(places[each] for each in others)))
        places[number] = len(nodes) - 1
    programs = list(dict.fromkeys(each.program for each in kept.values()))
    numbers = [programs.index(each.program) for each in kept.values()]
    recording = _core.Recording(machine.core, machine.ranks, list(kept), numbers, [codes(each)[0] for each in programs])
    return Tape(recording, nodes, machine.ranks)


def _traced(queued: QueuedLaunch, number: int, sites: Sites) -> Traced:
    launch, resources = queued.launch, queued.resources
    sizes = resources.registers, resources.spill_bytes, launch.shared_bytes + resources.static_shared_bytes
    shape = Shape(math.prod(launch.grid), math.prod(launch.block), *sizes, queued.blocks_per_sm)
    return Traced(number, launch.pdl, math.prod(launch.cluster), shape, sites)
