"""Optimize CuTe DSL decode kernels with a language model, and check them on a CPU.

The names in `__all__` and the command line are public. docs/architecture.md lists what else is.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from warpsmith.agent.job import optimize
    from warpsmith.agent.observer import Observer
    from warpsmith.agent.options import Limits, ModelOptions, SearchOptions
    from warpsmith.agent.step_job import optimize_step
    from warpsmith.emulator.api import Emulator, Finding, Report
    from warpsmith.evaluators.options import EvaluatorOptions
    from warpsmith.serving.compare import LoadOptions, ServerOptions, compare

__version__ = "0.1.0"
__all__ = [
    "Emulator",
    "EvaluatorOptions",
    "Finding",
    "Limits",
    "LoadOptions",
    "ModelOptions",
    "Observer",
    "Report",
    "SearchOptions",
    "ServerOptions",
    "compare",
    "optimize",
    "optimize_step",
]
_HOMES = {
    "agent.job": ("optimize",),
    "agent.observer": ("Observer",),
    "agent.options": ("Limits", "ModelOptions", "SearchOptions"),
    "agent.step_job": ("optimize_step",),
    "emulator.api": ("Emulator", "Finding", "Report"),
    "evaluators.options": ("EvaluatorOptions",),
    "serving.compare": ("LoadOptions", "ServerOptions", "compare"),
}


def __getattr__(name: str) -> Any:
    # Loaded on first use: the sandbox and a GPU node import this package, and have few of its dependencies.
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module 'warpsmith' has no attribute {name!r}")
