"""The core alone, below the parser and the lowering."""

from warpsmith.emulator import _core
from warpsmith.emulator.machine import MEMORY_BUDGET, buffer_address


class Core:
    def __init__(self, trace=False):
        self.machine, self._buffers = _core.Machine(1, [[4]], 0, 0, trace, MEMORY_BUDGET, 1, False, True), 0

    def add_buffer(self, data):
        """Returns its address, as a kernel's parameter."""
        self.machine.add_buffer(address := buffer_address(self._buffers), data, 0)
        self._buffers += 1
        return address.to_bytes(8, "little")

    def run(self, kernel, threads, parameters, shared=0, budget=1 << 30, traced=False):
        one = (1, 1, 1)
        config = _core.LaunchConfig(
            kernel, one, (threads, 1, 1), one, one, shared, _core.Footprint(1, 1, 1), parameters
        )
        config.traced = traced
        self.machine.add_launch(config)
        self.machine.run(budget)
        self.machine.require_finished()
