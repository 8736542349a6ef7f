"""Runs PTX on a CPU and checks its synchronization. The executor is the C++ under core/."""

import platform
from pathlib import Path

from warpsmith.errors import ToolFault

_CPU = Path("/proc/cpuinfo")
if platform.machine() == "x86_64" and _CPU.exists() and not {"avx2", "fma"} <= set(_CPU.read_text().split()):
    raise ToolFault("the emulator needs a processor with AVX2 and FMA")  # or it would die of an illegal instruction
