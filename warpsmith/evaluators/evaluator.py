"""Takes a candidate through the gates, case by case and in parallel, to a verdict."""

import ast
import contextlib
import json
import os
import secrets
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self, TypeVar

from warpsmith import sources
from warpsmith.bundle.compiler import Limits, Request
from warpsmith.bundle.format import Bundle, BundleError
from warpsmith.contracts import search
from warpsmith.contracts.spec import Case
from warpsmith.contracts.workload import vet
from warpsmith.errors import CandidateError, InputError, describe
from warpsmith.evaluators import coverage
from warpsmith.evaluators.cache import Cache, code_version
from warpsmith.evaluators.gates import check_resources, excuse_unknown, run_gates, undeclared, with_counterexample
from warpsmith.evaluators.measure import CANDIDATE
from warpsmith.evaluators.requests import compile_request, with_current_names
from warpsmith.evaluators.siblings import RESULTS, run_siblings
from warpsmith.evaluators.step.baselines import recorded_timing, recorder_for
from warpsmith.evaluators.verdict import GATES_VERSION, CaseResult, Source, Timing, Verdict
from warpsmith.evaluators.workers import COMPILER_CODE, GATE_CODE, LocalWorkers, Workers
from warpsmith.files import cache_folder, digest
from warpsmith.hardware import Gpu
from warpsmith.targets import upstream
from warpsmith.targets.candidate import SPACE, Candidate, ExportedKernel, dims_key
from warpsmith.targets.space import Config, Space, parse_space
from warpsmith.targets.target import Target
from warpsmith.targets.upstream import RecordedKernel, UpstreamKernel

Item = TypeVar("Item")
Done = TypeVar("Done")
_NONE: Mapping[str, Candidate] = MappingProxyType({})


@dataclass(frozen=True)
class Options:
    gpu: Gpu
    measure: bool = False
    """Time on the GPU that is present, which must be a `gpu`."""
    allow_unsandboxed: bool = False
    limits: Limits = field(default_factory=Limits)
    accept_unknown: bool = False
    """With `measure`: a kernel that the emulator cannot run may pass on the GPU's word alone."""
    cache_folder: Path = field(default_factory=cache_folder)
    workers: int = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2)
    ray: str | None = None
    """The address of a cluster to do the work on."""
    brief: bool = False
    """Estimate times from rank 0 and the central constants alone. The whole estimate can take longer than the gates."""


def kept_cases(counterexamples: Sequence[Mapping[str, Any]]) -> list[Case]:
    return [replace(Case(**each), name=f"{each['name']}-again{i}") for i, each in enumerate(counterexamples)]


def _workers(options: Options) -> Workers:
    if not options.ray:
        return LocalWorkers(options.workers, options.limits, options.allow_unsandboxed)
    from warpsmith.evaluators.fleet import RayWorkers

    return RayWorkers(options.ray, options.limits, options.allow_unsandboxed)


class Evaluator:
    """Any number of threads may use one.

    A user's contract is refused if it passes a kernel that does nothing. The tests show that of the built-in ones.
    """

    def __init__(self, target: Target, options: Options) -> None:
        self.options = options
        self._workers = _workers(options)
        self._vllm_python = upstream.vllm_python() or Path(sys.executable)
        self._upstream = target.model and upstream.compiler(
            self._vllm_python, target.model
        )  # it starts when it is used
        self.target, self.contract, self.gpu = target, target.contract, options.gpu
        self.source: Source = "measured" if options.measure else "estimated"
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        self._accept_unknown = options.accept_unknown and options.measure
        self._cache = Cache(options.cache_folder)
        self._pool = ThreadPoolExecutor(options.workers)
        self._refusals: dict[str, CandidateError] = {}
        self._vetted = bool(target.model and target.model.contracts_are_tested)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._workers.close()
        if self._upstream:
            self._upstream.close()

    def evaluate(
        self,
        candidate: Candidate,
        *,
        full: bool = False,
        seed: int | None = None,
        rivals: Mapping[str, Candidate] = _NONE,
        counterexamples: Sequence[Mapping[str, Any]] = (),
        base: Candidate | None = None,
    ) -> Verdict:
        """`rivals` become the baselines of each timing. With a GPU they are timed interleaved with the candidate.

        It may have no unreached store that `base` lacks, which is the target's own kernel unless given.
        """
        seed, results = self.seed_for(candidate) if seed is None else seed, list[CaseResult]()
        kept = kept_cases(counterexamples)
        # The kept ones go first and alone. A failure is then new only if none of them shows it, so they stay few.
        for cases in filter(None, (kept, self.cases(full, seed))):
            if not results or results[-1].outcome == "pass":
                results += self.check(candidate, cases, seed, rivals)
        reached = coverage.merged(results)
        if passed := results[-1].outcome == "pass":
            results += self.check_stores(candidate, results, seed, base, full=full)
        return Verdict(
            target=self.target.name,
            gpu=self.gpu.name,
            tier="full" if full else "quick",
            seed=seed,
            cases=[result.model_copy(update={"coverage": None}) for result in results],
            gates_version=GATES_VERSION,
            contract=digest(self.contract.source),
            counterexamples=len(kept),
            undeclared=self._undeclared(),
            timing_model=self.timing_model,
            unreached=coverage.unreached_lines(reached) if passed and not isinstance(candidate, UpstreamKernel) else [],
        )

    def check_stores(
        self,
        candidate: Candidate,
        results: Sequence[CaseResult],
        seed: int,
        base: Candidate | None,
        *,
        full: bool = True,
    ) -> list[CaseResult]:
        """The result that stops it, if it adds a store that `results` never reached. Otherwise none."""
        idle = coverage.merged(results).unreached_stores
        if not idle or isinstance(candidate, UpstreamKernel) or any(result.unchecked for result in results):
            return []
        if candidate.kernel == (base := base or self.target.candidate()).kernel:
            return []
        inherited = coverage.counterparts(idle, candidate.kernel, base.kernel)
        added = [store for store in idle if store not in inherited]
        if full and inherited:  # the edit may have cut off a store that the base does reach
            theirs = coverage.merged(self.check_each(base, self.cases(True, seed), seed))
            added += [store for store, old in inherited.items() if old in theirs.stores_run]
        # Before that is held against the kernel, all the full tier's calls get their chance, the cheapest first.
        others = [case for case in self.cases(True, seed) if all(case.name != each.case for each in results)]
        tours = [case for case in others if case.moves and not case.hidden]
        for cases in filter(None, (tours, [case for case in others if case not in tours])):
            more = self.check_on_cpu(candidate, cases, seed) if added else []
            if more and more[-1].outcome != "pass":
                return more[-1:]
            added = [store for store in added if store not in coverage.merged(more).stores_run]
        problem = coverage.describe(added, candidate.kernel)
        return [CaseResult(case="all").stopped("coverage", "incomplete", problem)] * bool(added)

    def seed_for(self, candidate: Candidate) -> int:
        """Drawn afresh for each new kernel, then kept. Other comments or another layout make no new kernel."""
        code = candidate.kernel
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            code = ast.dump(sources.parse(code))
        key = digest("seed", self.contract.source, code)
        if fixed := os.environ.get("WARPSMITH_SEED"):
            return int(digest(key, fixed)[:8], 16)
        return int(self._cache.get(key, lambda: str(secrets.randbits(32)).encode()))

    def cases(self, full: bool, seed: int) -> list[Case]:
        if not full:
            return [case for case in self.contract.cases if case.quick]
        return [*self.contract.cases, *search.hidden_cases(self.contract, seed), *search.tours(self.contract)]

    def check(
        self, candidate: Candidate, cases: Sequence[Case], seed: int, rivals: Mapping[str, Candidate] = _NONE
    ) -> list[CaseResult]:
        """A result a case, or fewer if the last of them did not pass."""
        results = self.check_on_cpu(candidate, cases, seed)
        if results[-1].outcome != "pass":
            return results
        timed = [case for case in cases if case.timed]
        for name, rival in rivals.items():
            served = [case for case in timed if rival.serves(case)]
            theirs = (
                {each.case: each for each in self.check_on_cpu(rival, served, self.seed_for(rival))} if served else {}
            )
            if failed := next((result for result in theirs.values() if result.outcome != "pass"), None):
                return [results[0].stopped("time", "error", f"the baseline {name!r} does not pass: {failed.problem}")]
            for result in results:
                if result.timing and result.case in theirs and (timing := theirs[result.case].timing):
                    result.timing.add_baseline(name, timing)
        return results if self.source == "estimated" else self.measure(candidate, cases, results, seed, rivals)

    def measure(
        self,
        candidate: Candidate,
        cases: Sequence[Case],
        results: Sequence[CaseResult],
        seed: int,
        rivals: Mapping[str, Candidate],
    ) -> list[CaseResult]:
        """Takes cases that have passed on the CPU to the GPU."""
        contenders = [
            {
                CANDIDATE: candidate,
                **{name: each for name, each in rivals.items() if case.timed and each.serves(case)},
            }
            for case in cases
        ]
        bundles = [
            {name: self.bundle(each, case) for name, each in group.items()}
            for case, group in zip(cases, contenders, strict=True)
        ]
        measured = self._workers.on_device(self.gpu, self.contract, cases, bundles, results, seed)
        named = {case.name: case for case in cases}
        return [with_counterexample(result, named[result.case], seed) for result in measured]

    def check_on_cpu(self, candidate: Candidate, cases: Sequence[Case], seed: int) -> list[CaseResult]:
        try:
            self.space(candidate)
        except InputError as error:
            return [CaseResult(case=cases[0].name).stopped("compile", "fail", str(error))]
        abandoned = threading.Event()
        # The first case of each shape goes first, so that no worker idles while another compiles for both.
        shapes = [case.dims for case in cases]
        order = sorted(range(len(cases)), key=lambda index: shapes.index(shapes[index]) != index)
        futures = {i: self._pool.submit(self._check_case, candidate, cases[i], seed, abandoned) for i in order}
        results: dict[int, CaseResult] = {}
        try:
            for index, future in futures.items():
                self.on_progress(len(results), len(cases))
                if result := future.result():
                    results[index] = result
                    if result.outcome != "pass":
                        return [*results.values()]
        finally:
            abandoned.set()
        return [results[index] for index in range(len(cases))]

    def check_each(self, candidate: Candidate, cases: Sequence[Case], seed: int) -> list[CaseResult]:
        """On the CPU, a result for every case, whichever of them fail."""
        try:
            self.space(candidate)
        except InputError as error:
            return [CaseResult(case=case.name).stopped("compile", "fail", str(error)) for case in cases]
        results: list[CaseResult] = []
        for result in self._pool.map(lambda case: self._check_case(candidate, case, seed, threading.Event()), cases):
            assert result
            self.on_progress(len(results), len(cases))
            results.append(result)
        return results

    def bundles(self, candidate: Candidate, cases: Sequence[Case]) -> list[Bundle | None]:
        """Compiled side by side. None for one that does not compile, of which the gates say more."""

        def compiled(case: Case) -> Bundle | None:
            with contextlib.suppress(CandidateError):
                return self.bundle(candidate, case)
            return None

        return self._in_parallel(compiled, cases)

    def check_siblings(self, candidate: Candidate, groups: Sequence[Sequence[Case]], seed: int) -> list[CaseResult]:
        """As `check_on_cpu`, for groups of timed cases whose bundles begin with the same launches."""
        abandoned = threading.Event()

        def check(group: Sequence[Case]) -> list[CaseResult]:
            if abandoned.is_set():
                return []
            for case in group:
                self._vet(case)
            bundles, bare = (
                [self.bundle(candidate, case) for case in group],
                Candidate(candidate.kernel, candidate.space),
            )
            code, values = [self._code(candidate, bundle) for bundle in bundles], group[0].seed_from(seed)
            key = digest("siblings", self.version(), list(map(asdict, group)), code, values)
            arguments = self.contract, group[0], self.gpu, list(zip(group, bundles, strict=True)), bare, values
            results = RESULTS.validate_json(
                self._cache.get(key, lambda: self._workers.on_cpu(run_siblings, *arguments))
            )
            if results[-1].outcome != "pass":
                abandoned.set()
            configs = (self.config(candidate, case) for case in group)
            return [each.model_copy(update={"config": config}) for each, config in zip(results, configs, strict=False)]

        results = [each for group in self._in_parallel(check, groups) for each in group]
        return next(([each] for each in results if each.outcome != "pass"), results)

    def with_same_code(self, one: Candidate, other: Candidate, cases: Sequence[Case]) -> list[Case]:
        """The cases for which both have the same PTX and launches. Equal sources and parameters are not compiled."""

        def same(case: Case) -> bool:
            try:
                exported = any(isinstance(each, ExportedKernel) for each in (one, other))
                if not exported and self._request(one, case) == self._request(other, case):
                    return True
                return self.bundle(one, case).fingerprint() == self.bundle(other, case).fingerprint()
            except (CandidateError, InputError):  # the gates will say which side it is, and why
                return False

        return list(compress(cases, self._pool.map(same, cases)))

    def version(self) -> str:
        """Changes with anything but the candidate that a result depends on."""
        return digest(code_version(*GATE_CODE), asdict(self.gpu), self.contract.content)

    @property
    def timing_model(self) -> str:
        return digest(self.version(), self.source)[:16]

    def space(self, candidate: Candidate) -> Space:
        return parse_space(candidate.space, SPACE, [case.dims for case in self.contract.cases])

    def config(self, candidate: Candidate, case: Case) -> Config:
        return candidate.config(self.gpu.name, case.rows, case.dims)

    def bundle(self, candidate: Candidate, case: Case) -> Bundle:
        """Raises CandidateError if it does not compile."""
        request = self._request(candidate, case)
        key = digest("bundle", code_version(*COMPILER_CODE), asdict(request), self._tools(candidate))

        def build() -> bytes:
            if key not in self._refusals:
                try:
                    if self._upstream and isinstance(candidate, UpstreamKernel):
                        return self._upstream.compile(request).to_bytes()
                    return self._workers.compile(request)
                except CandidateError as error:
                    self._refusals[key] = error  # not on disk: a time limit depends on the machine's load
            raise self._refusals[key]

        try:
            exported = candidate.bundles.get(dims_key(case.dims)) if isinstance(candidate, ExportedKernel) else None
            bundle = Bundle.from_bytes(exported or self._cache.get(key, build))
            check_resources(self.gpu, bundle)
        except BundleError as error:
            raise CandidateError(str(error)) from None
        return with_current_names(bundle, self.contract, case, candidate)

    def run_bundle(
        self, function: Callable[..., bytes], code: Sequence[str], candidate: Candidate, case: Case
    ) -> bytes:
        """What a worker makes of the contract, the case, the GPU and the bundle. It is cached while `code` stays."""
        bundle, chip = self.bundle(candidate, case), (self.gpu.arch, self.gpu.sms)
        key = digest(
            function.__name__, code_version(*code), chip, self.contract.content, repr(case), bundle.fingerprint()
        )
        return self._cache.get(key, lambda: self._workers.on_cpu(function, self.contract, case, self.gpu, bundle))

    def _request(self, candidate: Candidate, case: Case) -> Request:
        return compile_request(self.gpu, self.contract, case, candidate, self.config(candidate, case))

    def _in_parallel(self, function: Callable[[Item], Done], items: Sequence[Item]) -> list[Done]:
        results: list[Done] = []
        for future in [self._pool.submit(function, item) for item in items]:
            self.on_progress(len(results), len(items))
            results.append(future.result())
        return results

    def _code(self, candidate: Candidate, bundle: Bundle) -> tuple[object, ...]:
        """By the code and not by the configuration: many configurations compile to the same."""
        imports = candidate.library.imported_by_kernel(candidate.kernel)  # findings name their lines
        return bundle.fingerprint(), bundle.warnings, candidate.kernel, imports, self._tools(candidate)

    def _vet(self, case: Case) -> None:
        if case.timed and not self._vetted:
            key = digest("vet", self.version(), asdict(case))
            self._cache.get(key, lambda: self._workers.on_cpu(vet, self.contract, case))

    def _undeclared(self) -> list[str]:
        if self._vetted:
            return []
        case = next(case for case in self.contract.cases if case.quick)
        key = digest("undeclared", self.version())
        return list(json.loads(self._cache.get(key, lambda: undeclared(self.contract, case))))

    def _tools(self, candidate: Candidate) -> object:
        model = self.target.model
        return upstream.tools(self._vllm_python, model) if model and isinstance(candidate, UpstreamKernel) else None

    def _recorded(self, candidate: RecordedKernel, case: Case) -> CaseResult:
        recorder = self.target.model and recorder_for(self.target.model, self.gpu, self.options.cache_folder)
        if not (recorder and candidate.serves(case)):
            return CaseResult(case=case.name)
        arguments = recorder, candidate.baseline(case), self.gpu, case, self.contract.moved_bytes(case)
        key = digest("recorded", self.version(), recorder.version, candidate.target, asdict(case))
        timing = self._cache.get(key, lambda: recorded_timing(*arguments).model_dump_json().encode())
        return CaseResult(case=case.name, timing=Timing.model_validate_json(timing))

    def _check_case(self, candidate: Candidate, case: Case, seed: int, abandoned: threading.Event) -> CaseResult | None:
        if abandoned.is_set():
            return None
        if isinstance(candidate, RecordedKernel):
            if candidate.adapter and candidate.adapter.serves(case):
                return self._check_case(candidate.adapter, case, seed, abandoned)
            return self._recorded(candidate, case)
        config = self.config(candidate, case)
        compiled = False

        def run() -> bytes:
            self._vet(case)
            bare = candidate if isinstance(candidate, UpstreamKernel) else Candidate(candidate.kernel, candidate.space)
            gates = partial(run_gates, brief=self.options.brief)
            result = self._workers.on_cpu(gates, self.contract, case, self.gpu, bundle, bare, seed)
            return bytes(result.model_dump_json().encode())

        try:
            bundle = self.bundle(candidate, case)
            compiled = True
            call = asdict(case), case.seed_from(seed), case.timed and self.options.brief
            key = digest("case", self.version(), *call, *self._code(candidate, bundle))
            result = CaseResult.model_validate_json(self._cache.get(key, run))
        except CandidateError as error:
            result = CaseResult(case=case.name).stopped("compile", "fail", str(error))
        except InputError:
            raise
        except Exception as error:
            if os.environ.get("WARPSMITH_DEBUG"):
                traceback.print_exc()
            problem = describe(error)
            result = CaseResult(case=case.name).stopped("sync" if compiled else "compile", "error", problem)
        result = excuse_unknown(result) if self._accept_unknown else result
        if result.outcome != "pass":
            abandoned.set()
        of_the_case = {"hidden": case.hidden, "captured": bool(case.capture), "config": config}
        return with_counterexample(result, case, seed).model_copy(update=of_the_case)
