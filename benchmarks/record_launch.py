"""Stores the first tensor-core launch of a program, with all memory before and after it, and ends the program.

warpsmith check benchmarks/record_launch.py FILE SCRIPT [ARGS...]
"""

import os
import pickle
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from warpsmith.bundle.launch_config import LaunchConfig
from warpsmith.emulator.check.memory import bytes_of
from warpsmith.emulator.check.runtime import Kernel, Runtime

FILE, SCRIPT = sys.argv[1:3]
launch = Runtime.launch


def record(cuda: Runtime, handle: int, config: LaunchConfig, parameters: Sequence[bytes]) -> None:
    def memory() -> dict[int, bytes]:
        cuda.gpu.synchronize()
        return {index: bytes_of(storage).tobytes() for index, storage in cuda.gpu.memory.storages.items()}

    kernel = cuda.find(handle, Kernel)
    if "mma" not in kernel.module.text:
        return launch(cuda, handle, config, parameters)
    before = memory()
    launch(cuda, handle, config, parameters)
    recording = kernel.module.text, config.launch(kernel.name, tuple(parameters)), before, memory()
    Path(FILE).write_bytes(pickle.dumps(recording))
    os._exit(0)


if __name__ == "__main__":
    Runtime.launch = record  # type: ignore[assignment]
    sys.argv, sys.path[0] = sys.argv[2:], str(Path(SCRIPT).parent)
    runpy.run_path(SCRIPT, run_name="__main__")
