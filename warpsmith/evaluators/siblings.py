"""The gates for calls whose bundles begin with the same launches, which are emulated once for all of them.

Each call then goes on in a fork of that machine, with all that it remembers of those launches' accesses. So it is a
whole call, under a schedule that a GPU could take too, and its races with the first launches are found as usual.
"""

import contextlib
import multiprocessing
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

import pydantic

from warpsmith.bundle.format import Bundle, BundleError, Launch
from warpsmith.bundle.sass import read_sass
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case
from warpsmith.contracts.workload import Workload
from warpsmith.emulator.findings import Finding
from warpsmith.emulator.machine import Machine
from warpsmith.errors import ToolFault
from warpsmith.evaluators.gates import counterexample, machine_for, run_gates
from warpsmith.evaluators.heap import trim
from warpsmith.evaluators.placing import add_buffers
from warpsmith.evaluators.processes import guarded, unwrapped
from warpsmith.evaluators.verdict import CaseResult
from warpsmith.hardware import Gpu
from warpsmith.targets.candidate import Candidate

RESULTS = pydantic.TypeAdapter(list[CaseResult])


def common_launches(bundles: Sequence[Bundle]) -> tuple[Launch, ...]:
    """Those that all of them begin with, arguments included. They must have the same PTX."""
    abreast = zip(*(bundle.launches for bundle in bundles), strict=False)
    return tuple(launches[0] for launches in takewhile(lambda launches: len(set(launches)) == 1, abreast))


def run_siblings(
    contract: Contract, first: Case, gpu: Gpu, members: Sequence[tuple[Case, Bundle]], candidate: Candidate, seed: int
) -> bytes:
    """RESULTS, up to the first that does not pass. Each case is one call on values from `seed`, timed briefly."""
    members = [(replace(case, seed=seed), bundle) for case, bundle in members]
    start, results = _Start(contract, first, gpu, [bundle for _, bundle in members], candidate, seed), []
    for case, bundle in members:
        with contextlib.suppress(Exception):  # once for all the forks, each of which would report a failure
            read_sass(bundle.cubin)
        result = _in_a_fork(
            partial(run_gates, contract, case, gpu, bundle, candidate, seed, partial(start.finish, bundle), brief=True)
        )
        results.append(result)
        if result.outcome != "pass":
            result.counterexample = None if result.outcome == "error" else counterexample(case, seed)
            break
    del start
    trim()
    return RESULTS.dump_json(results)


class _Start:
    """A machine that has run the common launches, as far as they can go without the others."""

    def __init__(
        self, contract: Contract, case: Case, gpu: Gpu, bundles: Sequence[Bundle], candidate: Candidate, seed: int
    ) -> None:
        calls, self._launches = Workload(contract, case, seed).begin_calls(1), common_launches(bundles)
        self._machine = machine_for(gpu, calls, candidate, random.Random(seed), in_order=True, brief=True)
        [self._call], ([self._symbols], _) = calls, add_buffers(self._machine, calls)
        try:
            self._enqueue(replace(bundles[0], launches=self._launches))
            self._machine.advance()
            self._usable = not self._machine.stopped
        except BundleError:
            self._usable = False

    def finish(self, bundle: Bundle, call: Workload) -> tuple[Machine, list[Finding]] | None:
        """It spends the machine. None if this call must run from its beginning, since it has other inputs."""
        if not (
            self._usable and call.continue_in(self._call, {name for each in self._launches for name in each.symbols})
        ):
            return None
        self._enqueue(replace(bundle, launches=bundle.launches[len(self._launches) :]))
        return self._machine, self._machine.run()

    def _enqueue(self, bundle: Bundle) -> None:
        for rank, symbols in enumerate(self._symbols):
            self._machine.enqueue(bundle, symbols, rank)


def _in_a_fork(work: Callable[[], CaseResult]) -> CaseResult:
    forks = multiprocessing.get_context("fork")
    reader, writer = forks.Pipe(duplex=False)
    process = forks.Process(target=lambda: writer.send(guarded(work)))
    process.start()
    writer.close()
    try:
        result: CaseResult = unwrapped(reader.recv())
    except EOFError:
        raise ToolFault("a fork of the emulator's worker died, perhaps for want of memory") from None
    finally:
        process.join()
    return result
