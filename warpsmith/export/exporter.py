"""Builds an export: picks the kernels, takes every variant through the gates, and packs what passed."""

import contextlib
import hashlib
import importlib.metadata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from warpsmith import __version__
from warpsmith.contracts.search import variant_cases
from warpsmith.device.jobs import CODE_DIGITS
from warpsmith.errors import GateFailure, InputError, ToolFault
from warpsmith.evaluators import feedback
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.verdict import CaseResult, Verdict
from warpsmith.export.runtime.deployment import VLLM_VERSION, Deployment, Dims
from warpsmith.export.runtime.manifest import Kernel, Manifest, Time, Variant
from warpsmith.export.selection import Contender, fastest
from warpsmith.export.wheel import plugin_code, write_wheel
from warpsmith.runs import counterexamples
from warpsmith.targets.model import Model
from warpsmith.targets.space import bucket_of
from warpsmith.targets.target import find_target

_KEPT_OF_A_VERDICT = {"verdict", "gates", "tier", "seed", "gates_version", "contract", "counterexamples", "unreached"}


class Exporter:
    def __init__(
        self,
        model: Model,
        deployment: Deployment,
        options: Options,
        status: Callable[[str], None],
        progress: Callable[[int, int], None],
        allow_estimated: bool,
    ) -> None:
        self._model, self._allow_estimated = model, allow_estimated
        self._deployment, self._options, self._status, self._progress = deployment, options, status, progress
        self._kernels: list[Kernel] = []
        self._variants: list[Variant] = []
        self._files = plugin_code(model)

    def export(
        self, contenders: Sequence[Contender], folder: Path, draft: dict[str, Any] | None = None
    ) -> tuple[Path, Manifest]:
        targets = list(dict.fromkeys(contender.target for contender in contenders))
        if misfits := [problem for target in targets for problem in self._deployment.misfits(target)]:
            raise InputError("the kernels do not fit this model:\n  " + "\n  ".join(misfits))
        for target in targets:
            own = [contender for contender in contenders if contender.target == target]
            if not (self._options.measure or any(contender.measured for contender in own)):
                self._require_consent(f"{own[0].origin} has never run on a GPU")
        for target in targets:
            # Always the built-in contract: it is the one that the plugin's seam keeps.
            with Evaluator(find_target(target), self._options) as evaluator:
                evaluator.on_progress = self._progress
                self._add_target(evaluator, [contender for contender in contenders if contender.target == target])
        tools = {name: importlib.metadata.version(name) for name in ("nvidia-cutlass-dsl", "nvidia-cuda-nvcc")}
        manifest = Manifest(
            versions={"warpsmith": __version__, "vllm": VLLM_VERSION, **tools},
            deployment=self._deployment,
            kernels=self._kernels,
            variants=self._variants,
            draft=draft,
            files={path: hashlib.sha256(data).hexdigest() for path, data in self._files.items()},
        )
        return write_wheel(folder, self._model, manifest, self._files), manifest

    def _require_consent(self, problem: str) -> None:
        if not self._allow_estimated:
            raise InputError(f"{problem}. Export on a machine that has the GPU, or pass --allow-estimated")

    def _add_target(self, evaluator: Evaluator, contenders: list[Contender]) -> None:
        runs = dict.fromkeys(contender.run for contender in contenders)
        kept = [case for folder in runs if folder for case in counterexamples.read(folder)]
        verdicts = {contender.origin: self._evaluate(evaluator, contender, kept) for contender in contenders}
        by_bucket: dict[str, list[Dims]] = {}
        for dims in self._deployment.variants(evaluator.target.name):
            by_bucket.setdefault(bucket_of(dims["rows"]), []).append(dims)
        for bucket, shapes in by_bucket.items():
            cases = {case.name for case in evaluator.contract.cases if bucket_of(case.dims["rows"]) == bucket}
            winner = fastest(contenders, cases)
            self._kernel_of(winner, verdicts[winner.origin]).buckets.append(bucket)
            self._status(f"{winner.target}: checking {len(shapes)} variants for rows {bucket}")
            self._add_variants(evaluator, winner, shapes)

    def _evaluate(self, evaluator: Evaluator, contender: Contender, kept: list[dict[str, Any]]) -> Verdict:
        self._status(f"{contender.origin}: full evaluation")
        verdict = evaluator.evaluate(contender.candidate, full=True, counterexamples=kept)
        _require_pass(contender, verdict.cases)
        if evaluator.source == "measured":
            contender.measured = verdict.timings
        else:
            contender.estimated = verdict.timings
        return verdict

    def _kernel_of(self, contender: Contender, verdict: Verdict) -> Kernel:
        content = contender.candidate.content
        if known := next((kernel for kernel in self._kernels if kernel.content == content), None):
            return known
        folder = f"source/{contender.target}-{content[:12]}"
        # With a suffix that nothing imports: no model-written Python runs in vLLM.
        self._files |= {f"{folder}/{name}.txt": text.encode() for name, text in contender.candidate.files().items()}
        summary = verdict.model_dump(mode="json", include=_KEPT_OF_A_VERDICT)
        summary["timings"] = [timing.model_dump() for timing in contender.measured or contender.estimated]
        summary["notes"] = feedback.notes(verdict)
        self._kernels.append(
            Kernel(
                target=contender.target,
                content=content,
                folder=folder,
                buckets=[],
                origin=contender.origin,
                approval=contender.approval,
                ran_on_gpu=True,
                verdict=summary,
            )
        )
        return self._kernels[-1]

    def _add_variants(self, evaluator: Evaluator, contender: Contender, shapes: list[Dims]) -> None:
        candidate, seed = contender.candidate, evaluator.seed_for(contender.candidate)
        groups = [variant_cases(evaluator.contract, dims, seed) for dims in shapes]
        if evaluator.source != "measured" and not self._allow_estimated:  # before the gates, which take long
            for timed, *_ in groups:
                if evaluator.bundle(candidate, timed).fingerprint()[:CODE_DIGITS] not in contender.measured_code:
                    self._require_consent(f"{contender.origin} has run on a GPU, but not its variant {timed.name}")
        results = evaluator.check(candidate, [case for group in groups for case in group], seed)
        _require_pass(contender, results)
        _require_pass(contender, [*results, *evaluator.check_stores(candidate, results, seed, None, full=False)])
        remaining = iter(results)
        for dims, cases in zip(shapes, groups, strict=True):
            own, bundle = [next(remaining) for _ in cases], evaluator.bundle(candidate, cases[0])
            if {result.fingerprint for result in own} != {bundle.fingerprint()}:
                raise GateFailure(f"{contender.origin} compiled to other code for {cases[0].name} than was checked")
            self._files[path := f"bundles/{bundle.fingerprint()[:CODE_DIGITS]}.zip"] = bundle.to_bytes()
            timing = next(result.timing for result in own if result.timing)
            ran = timing.source == "measured" or bundle.fingerprint()[:CODE_DIGITS] in contender.measured_code
            next(kernel for kernel in self._kernels if kernel.content == candidate.content).ran_on_gpu &= ran
            self._variants.append(
                Variant(
                    target=contender.target,
                    dims=dims,
                    config=own[0].config,
                    kernel=candidate.content,
                    bundle=path,
                    verdict="pass",
                    seed=seed,
                    cases=[case.name for case in cases],
                    worst_error=max(result.worst_error or 0 for result in own),
                    triggers_early=any(result.triggers_early for result in own),
                    time=Time(**timing.model_dump()),
                    unchecked=sorted({what for result in own for what in result.unchecked}),
                    ran_on_gpu=ran,
                )
            )


def _require_pass(contender: Contender, results: Sequence[CaseResult]) -> None:
    if (last := results[-1]).outcome != "pass":
        with contextlib.suppress(OSError):  # a run that is read-only can be exported too
            if contender.run:
                counterexamples.keep(contender.run, [last.counterexample])
        message = f"{contender.origin} stops at the {last.gate} gate {feedback.describe_failure(last)}"
        raise ToolFault(message) if last.outcome == "error" else GateFailure(message)
