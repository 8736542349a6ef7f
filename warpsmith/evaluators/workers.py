"""Where an evaluator's work is done: here, by processes of this machine. `fleet` does the same on Ray."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from warpsmith.bundle.compiler import Compiler, Limits, Request
from warpsmith.bundle.format import Bundle
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case
from warpsmith.evaluators import measure
from warpsmith.evaluators.memory import shared_slots
from warpsmith.evaluators.processes import Pool
from warpsmith.evaluators.verdict import CaseResult
from warpsmith.hardware import Gpu
from warpsmith.targets.library import installation

COMPILER_CODE = ("bundle", "hardware.py", "sources.py", "kernels")
GATE_CODE = ("bundle", "hardware.py", "sources.py", "contracts", "emulator", "evaluators")
"""No model's code is in either. A bundle's key holds what its kernel imports, and a result's what its contract does."""
_THE_GPU = threading.Lock()  # two measurements at once would spoil each other


class Workers(Protocol):
    """Any number of threads may call them."""

    def compile(self, request: Request) -> bytes: ...

    def on_cpu(self, function: Callable[..., Any], contract: Contract, case: Case, *arguments: Any) -> Any: ...

    def on_device(
        self,
        gpu: Gpu,
        contract: Contract,
        cases: Sequence[Case],
        bundles: Sequence[dict[str, Bundle]],
        passed: Sequence[CaseResult],
        seed: int,
    ) -> list[CaseResult]: ...

    def close(self) -> None: ...


class LocalWorkers:
    def __init__(self, count: int, limits: Limits, allow_unsandboxed: bool) -> None:
        self._compiler = Compiler(installation(), limits, allow_unsandboxed)
        self._count, self._slots, self._pool, self._starting = count, shared_slots(count), Pool(), threading.Lock()

    def compile(self, request: Request) -> bytes:
        with self._starting:  # not before: a command whose results are all cached needs no process
            self._compiler.warm_up(self._count)
            self._pool.warm_up(self._count)
        return self._compiler.compile(request).to_bytes()

    def on_cpu(self, function: Callable[..., Any], contract: Contract, case: Case, *arguments: Any) -> Any:
        with self._slots.taken_for(contract, case):
            return self._pool.call(function, contract, case, *arguments)

    def on_device(self, *arguments: Any) -> list[CaseResult]:
        with _THE_GPU:
            return measure.on_device(*arguments)

    def close(self) -> None:
        self._pool.close()
        self._compiler.close()
