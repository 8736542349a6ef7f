"""Records a program's own launches for the timing model. It runs under `warpsmith check`, in their environment.

The work of each rank is captured as a CUDA graph, and all the graphs then run once, traced. As a script, it is the
process that recipes.py starts.
"""

import contextlib
import importlib
import json
import logging
import math
import mmap
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from warpsmith.bundle import assembler
from warpsmith.emulator.check.memory import bytes_of, move_to_gpu
from warpsmith.emulator.check.operations import adopt, current
from warpsmith.emulator.check.ranks import Ranks
from warpsmith.emulator.check.work import Graph, HostWork, KernelWork, caller
from warpsmith.emulator.machine import Access, Machine
from warpsmith.emulator.streams import Order
from warpsmith.evaluators.timing.tape import Assumed, Label, Tape, tape_of

_BUDGET = 1 << 40  # instructions


class Capture(Ranks):
    """Rank 0 is timed. The others only give it what it waits for."""

    def __init__(self, count: int = 1) -> None:
        super().__init__(count)
        self.gpu.unwritten_byte = 0  # a launch that is left out leaves its output so
        self.part = ""
        """The label of the launches from here on."""
        self._cold: list[tuple[torch.Tensor, Access]] = []
        self._graph, self._labels = Graph(0), list[Label | None]()
        self._role, self._local = "", False

    def weight(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        """Zeros that come from HBM, and that no kernel writes. They take no memory until the host writes them."""
        return self._allocate(shape, dtype, Access.READ_ONLY)

    def state(self, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        """Likewise, but kernels write it."""
        return self._allocate(shape, dtype, Access.READ_WRITE)

    def begin(self, part: str) -> None:
        self._label()
        self.part = part

    @contextlib.contextmanager
    def role(self, name: str, local: bool = False) -> Iterator[None]:
        """Labels the launches in it. If they are `local`, no rank waits for another's, so only rank 0's run."""
        self._label()
        before, (self._role, self._local) = (self._role, self._local), (name, local)
        yield
        self._label()
        self._role, self._local = before

    def assume(self, name: str, work: Assumed) -> None:
        """In place of a launch that has no PTX."""
        self._label()
        self.gpu.submit(HostWork(caller(), tuple), current.stream)
        self._labels.append(None if self.gpu.rank else Label(name, self.part, self._role, work))

    def record(self, body: Callable[[int], object]) -> Tape:
        """`body` launches one rank's work."""
        graphs = []
        for rank in self:
            self._graph, self._labels = self.gpu.begin_capture(current.stream), []
            body(rank)
            self._label()
            graphs.append((self.gpu.end_capture(current.stream), self._labels))
        machine, labels = (
            Machine(
                self.gpu.model,
                self.count,
                budget=_BUDGET,
                trace=True,
                standalone=True,
                traces_first_rank=True,
                checks_races=False,
            ),
            dict[int, Label](),
        )
        warm = self._place(machine)
        for graph, own in graphs:
            labels |= _enqueue(machine, graph, own)
        findings = machine.run()
        if machine.stopped:
            raise RuntimeError("\n".join(map(str, findings)))
        return replace(tape_of(machine, labels, mirrored=True), warm=warm)

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype, access: Access) -> torch.Tensor:
        tensor = torch.frombuffer(mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype).view(
            shape
        )
        adopt(tensor)
        self._cold.append((tensor, access))
        return tensor

    def _label(self) -> None:
        for work, _, _ in self._graph.nodes[len(self._labels) :]:
            if self.gpu.rank and (self._local or isinstance(work, HostWork)):
                self._labels.append(None)
            elif isinstance(work, HostWork):
                moved = sum(rows.length * rows.number for _, rows, _ in work.perform())
                self._labels.append(Label(work.site.thread, self.part, self._role, Assumed(moved)))
            else:
                self._labels.append(Label(_short(work.queued.launch.kernel), self.part, self._role))

    def _place(self, machine: Machine) -> list[int]:
        """Returns the buffers that are neither weights nor state."""

        def index(tensor: torch.Tensor) -> int | None:
            return move_to_gpu(tensor.untyped_storage(), "").index

        cold = {index(tensor): access for tensor, access in self._cold}
        homes = {index(tensor): rank for copies in self.symmetric for rank, tensor in enumerate(copies)}
        for number, storage in self.gpu.memory.storages.items():
            access, name = cold.get(number, Access.READ_WRITE), move_to_gpu(storage, "").name
            machine.add_buffer(name, bytes_of(storage), access, homes.get(number, -1), index=number)
        for number, (members, size) in self.gpu.multicasts.items():
            machine.add_multicast("a group of tensors", members, size, index=number)
        return [number for number in self.gpu.memory.storages if number not in cold]


def _enqueue(machine: Machine, graph: Graph, labels: list[Label | None]) -> dict[int, Label]:
    """Work that has no label is left out, and keeps only its place in the order."""
    machine.add_outside(caller(), graph.origin, Order(frozenset()), False)  # so that it is the rank's first stream
    numbers = list[int]()
    for (work, stream, (after, previous)), label in zip(graph.nodes, labels, strict=True):
        order = Order(frozenset(numbers[each] for each in after), None if previous is None else numbers[previous])
        if not (label and isinstance(work, KernelWork)):
            waits = Order(order.after | {order.previous} - {None})  # type: ignore[arg-type]
            numbers.append(machine.add_outside(caller(), stream, waits, True))
        elif (number := machine.launch(replace(work.queued, traced=True), work.parameters, stream, order)) is None:
            raise RuntimeError(machine.findings[0].message)
        else:
            numbers.append(number)
    return {number: label for number, label in zip(numbers, labels, strict=True) if label}


def _short(symbol: str) -> str:
    """The DSL names a kernel after its object's module and class, and then after its arguments."""
    match = re.search(r"([A-Z][A-Za-z0-9]*)_object_at", symbol) or re.match(
        r"kernel_cutlass_(\w+?)_(?:tensor|ptr|\d)", symbol
    )
    return match[1] if match else symbol.strip("_").removesuffix("_kernel")[:60]


def main(settings: dict[str, Any]) -> None:
    assembler.tools.update(settings["tools"])
    sys.path[0] = settings["path"]
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    module = importlib.import_module(settings["module"])
    for file, (function, arguments) in settings["recipes"].items():
        Path(f"{file}.part").write_bytes(pickle.dumps(getattr(module, function)(*arguments)))
        Path(f"{file}.part").rename(file)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
