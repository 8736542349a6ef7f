"""Optimize CuTe DSL decode kernels with a language model, and check them on a CPU.

The names in `__all__` and the command line are public. Every submodule is internal.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warpsmith.emulator.api import Emulator, Finding, Report

__version__ = "0.1.0"
__all__ = ["Emulator", "Finding", "Report"]


def __getattr__(name: str) -> Any:
    # Loaded on first use: the sandbox and a GPU node import this package without the emulator.
    if name not in __all__:
        raise AttributeError(f"module 'warpsmith' has no attribute {name!r}")
    from warpsmith.emulator import api

    return getattr(api, name)
