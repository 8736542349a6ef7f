"""Turns this process into a machine with one virtual GPU."""

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from typing import ClassVar

from warpsmith.emulator.check import bindings, host_code, torch_cuda
from warpsmith.emulator.check.gpu import CudaError, Options, VirtualGpu
from warpsmith.emulator.check.runtime import Runtime
from warpsmith.emulator.findings import Finding
from warpsmith.errors import ToolFault
from warpsmith.hardware import Gpu


class Session:
    """It cannot be undone, and must come before the program's first use of the CuTe DSL."""

    current: ClassVar["Session | None"] = None

    def __init__(
        self, model: Gpu, options: Options, report: Callable[[Finding], None], count: Callable[[], None]
    ) -> None:
        """`report` gets each finding, perhaps several times. `count` is called for each launch."""
        self.gpu = VirtualGpu(model, options, report, count)
        Session.current = self
        self._faults: list[BaseException] = []
        cuda = Runtime(self.gpu)
        bindings.install(cuda)
        host_code.install(cuda, self._faults.append)
        torch_cuda.install(cuda)
        if importlib.util.find_spec("triton"):
            importlib.import_module(f"{__package__}.triton_driver").install(cuda)

    def finish(self) -> None:
        """Runs whatever is still queued. Raises what went wrong on our side while host code was calling."""
        with contextlib.suppress(CudaError):  # it has been reported
            self.gpu.synchronize()
        sys.stdout.flush()
        if self._faults:
            fault, self._faults[:] = self._faults[0], []
            raise (
                fault if isinstance(fault, KeyboardInterrupt) else ToolFault(f"a CUDA call failed with {fault!r}")
            ) from fault
