"""Takes a candidate through the gates, case by case and in parallel, to a verdict."""

import os
import random
import secrets
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from types import MappingProxyType
from typing import Self

from warpsmith.bundle.compiler import Limits, Request
from warpsmith.bundle.format import Bundle, BundleError
from warpsmith.contracts.spec import Case, Contract
from warpsmith.errors import CandidateError, InputError, describe
from warpsmith.evaluators.cache import Cache, code_version, default_folder
from warpsmith.evaluators.gates import check_resources, excuse_unknown, run_gates, vet
from warpsmith.evaluators.measure import CANDIDATE
from warpsmith.evaluators.verdict import CaseResult, Source, Verdict
from warpsmith.evaluators.workers import COMPILER_CODE, GATE_CODE, LocalWorkers, Workers
from warpsmith.files import digest, read_text
from warpsmith.hardware import Gpu
from warpsmith.kernels.space import BUCKETS, Config, Space, bucket_of, parse_space
from warpsmith.kernels.target import BUILT_IN, CONTRACT, SPACE, Candidate, Target, dims_key
from warpsmith.upstream import environment

HIDDEN_CASES_PER_BUCKET = 2
OWN = "own"  # a chain's parameter with this value keeps the one that its step is tuned to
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
    cache_folder: Path = field(default_factory=default_folder)
    workers: int = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 2)
    ray: str | None = None
    """The address of a cluster to do the work on."""


def compile_request(gpu: Gpu, contract: Contract, case: Case, candidate: Candidate, config: Config) -> Request:
    buffers, scalars = contract.signature(case)
    constants = {"sms": gpu.sms, "arch": gpu.arch, **case.dims, **config}
    for name, value in _step_constants(gpu, contract, case, candidate).items():
        if constants.get(name, OWN) == OWN:
            constants[name] = value
    if candidate.upstream:  # it compiles its kernels for the strides that it meets
        scalars, constants = scalars[len(case.scalars) :], {**constants, **case.scalars}
    return Request(candidate.kernel, gpu.arch, buffers, scalars, constants, dict(candidate.modules))


def _step_constants(gpu: Gpu, contract: Contract, case: Case, candidate: Candidate) -> Config:
    constants: Config = {}
    for step, (target, dims) in contract.parts(case).items():
        config = (candidate.parts.get(target) or Candidate.from_folder(BUILT_IN / target)).config(gpu.name, dims)
        constants |= {f"{step}_{name}": value for name, value in {**dims, **config}.items()}
    return constants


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
        self._vllm_python = environment.vllm_python() or Path(sys.executable)
        self._upstream = environment.compiler(self._vllm_python)  # it starts nothing until it is used
        self.target, self.contract, self.gpu = target, target.contract, options.gpu
        self.source: Source = "measured" if options.measure else "estimated"
        self.on_progress: Callable[[int, int], None] = lambda done, total: None
        self._accept_unknown = options.accept_unknown and options.measure
        self._cache = Cache(options.cache_folder)
        self._pool = ThreadPoolExecutor(options.workers)
        self._refusals: dict[str, CandidateError] = {}
        own = BUILT_IN / target.name / CONTRACT
        self._vetted = own.is_file() and read_text(own) == self.contract.source

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._workers.close()
        self._upstream.close()

    def evaluate(
        self,
        candidate: Candidate,
        *,
        full: bool = False,
        seed: int | None = None,
        rivals: Mapping[str, Candidate] = _NONE,
    ) -> Verdict:
        """`rivals` become the baselines of each timing. With a GPU they are timed interleaved with the candidate."""
        seed = self.seed_for(candidate) if seed is None else seed
        results = self.check(candidate, self.cases(full, seed), seed, rivals)
        return Verdict(
            target=self.target.name, gpu=self.gpu.name, tier="full" if full else "quick", seed=seed, cases=results
        )

    def seed_for(self, candidate: Candidate) -> int:
        """Drawn afresh for each new kernel, then kept: a failure cannot be rolled again."""
        key = digest("seed", self.contract.source, candidate.kernel)
        if fixed := os.environ.get("WARPSMITH_SEED"):
            return int(digest(key, fixed)[:8], 16)
        return int(self._cache.get(key, lambda: str(secrets.randbits(32)).encode()))

    def cases(self, full: bool, seed: int) -> list[Case]:
        if not full:
            return [case for case in self.contract.cases if case.quick]
        rng = random.Random(seed)
        used = {bucket_of(case.dims["rows"]) for case in self.contract.cases}
        drawn = [
            self.contract.hidden_case(rng, rows)
            for bucket, rows in BUCKETS.items() if bucket in used for _ in range(HIDDEN_CASES_PER_BUCKET)
        ]  # fmt: skip
        hidden = [
            replace(case, name=f"{case.name}-hidden{i}", hidden=True, timed=False) for i, case in enumerate(drawn)
        ]
        return [*self.contract.cases, *hidden]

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
                    result.timing.baselines[name] = timing.us
        return results if self.source == "estimated" else self.measure(candidate, cases, results, seed, rivals)

    def measure(
        self, candidate: Candidate, cases: Sequence[Case], results: Sequence[CaseResult], seed: int,
        rivals: Mapping[str, Candidate],
    ) -> list[CaseResult]:  # fmt: skip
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
        return self._workers.on_device(self.gpu, self.contract, cases, bundles, results, seed)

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

    def version(self) -> str:
        """Changes with anything but the candidate that a result depends on."""
        return digest(code_version(*GATE_CODE), asdict(self.gpu), self.contract.content)

    def space(self, candidate: Candidate) -> Space:
        return parse_space(candidate.space, SPACE, [case.dims for case in self.contract.cases])

    def config(self, candidate: Candidate, case: Case) -> Config:
        return candidate.config(self.gpu.name, case.dims)

    def bundle(self, candidate: Candidate, case: Case) -> Bundle:
        """Raises CandidateError if it does not compile."""
        request = compile_request(self.gpu, self.contract, case, candidate, self.config(candidate, case))
        key = digest("bundle", code_version(*COMPILER_CODE), asdict(request), self._tools(candidate))

        def build() -> bytes:
            if key not in self._refusals:
                try:
                    if candidate.upstream:
                        return self._upstream.compile(request).to_bytes()
                    return self._workers.compile(request)
                except CandidateError as error:
                    self._refusals[key] = error  # not on disk: a time limit depends on the machine's load
            raise self._refusals[key]

        try:
            bundle = Bundle.from_bytes(candidate.bundles.get(dims_key(case.dims)) or self._cache.get(key, build))
            check_resources(self.gpu, bundle)
        except BundleError as error:
            raise CandidateError(str(error)) from None
        return bundle

    def _tools(self, candidate: Candidate) -> object:
        return candidate.upstream and (environment.versions(self._vllm_python), code_version("upstream/support.py"))

    def _check_case(self, candidate: Candidate, case: Case, seed: int, abandoned: threading.Event) -> CaseResult | None:
        if abandoned.is_set():
            return None
        config = self.config(candidate, case)
        compiled = False

        def run() -> bytes:
            if case.timed and not self._vetted:
                vetting = digest("vet", self.version(), asdict(case))
                self._cache.get(vetting, lambda: self._workers.on_cpu(vet, self.contract, case))
            bare = replace(candidate, bundles={}, parts={}, modules={})
            result = self._workers.on_cpu(run_gates, self.contract, case, self.gpu, bundle, bare, seed)
            return bytes(result.model_dump_json().encode())

        try:
            bundle = self.bundle(candidate, case)
            compiled = True
            # By the code and not by the configuration: many configurations compile to the same.
            code = bundle.fingerprint(), bundle.warnings, candidate.kernel, candidate.modules, self._tools(candidate)
            key = digest("case", self.version(), asdict(case), *code, seed)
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
        return result.model_copy(update={"hidden": case.hidden, "config": config})
