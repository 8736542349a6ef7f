"""Builds an export: picks the kernels, takes every variant through the gates, and packs what passed."""

import hashlib
import importlib.metadata
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from warpsmith import __version__, vllm_releases
from warpsmith.buckets import bucket_of
from warpsmith.contracts.search import variant_cases
from warpsmith.device.jobs import CODE_DIGITS
from warpsmith.errors import InputError
from warpsmith.evaluators.evaluator import Evaluator
from warpsmith.evaluators.verdict import Verdict
from warpsmith.export.overlap import overlapped
from warpsmith.export.runtime.deployment import Deployment, Dims
from warpsmith.export.runtime.manifest import Kernel, Manifest, Time, Variant
from warpsmith.export.selection import Contender, fastest
from warpsmith.export.verification import Verifier, summary_of
from warpsmith.export.wheel import plugin_code, write_wheel
from warpsmith.targets.model import Model
from warpsmith.targets.target import find_target


class Exporter:
    def __init__(self, model: Model, deployment: Deployment, verifier: Verifier) -> None:
        self._model, self._deployment, self._verifier = model, deployment, verifier

    def export(
        self, contenders: Sequence[Contender], folder: Path, draft: dict[str, Any] | None = None
    ) -> tuple[Path, Manifest]:
        targets = list(dict.fromkeys(contender.target for contender in contenders))
        if misfits := [problem for target in targets for problem in self._deployment.misfits(target)]:
            raise InputError("the kernels do not fit this model:\n  " + "\n  ".join(misfits))
        called = {target: found for target in targets if (found := self._deployment.variants_among(target, targets))}
        if not called:
            raise InputError(f"no step of this deployment calls {' or '.join(targets)}; give other --rows")
        self._verifier.require_measured([each for each in contenders if each.target in called])
        parts = overlapped(self._verifier, [partial(_verified_part, *each, contenders) for each in called.items()])
        files = plugin_code(self._model) | {path: data for part in parts for path, data in part.files.items()}
        tools = {name: importlib.metadata.version(name) for name in ("nvidia-cutlass-dsl", "nvidia-cuda-nvcc")}
        manifest = Manifest(
            versions={"warpsmith": __version__, "vllm": vllm_releases.NAMED, **tools},
            deployment=self._deployment,
            kernels=[kernel for part in parts for kernel in part.kernels],
            variants=[variant for part in parts for variant in part.variants],
            draft=draft,
            files={path: hashlib.sha256(data).hexdigest() for path, data in files.items()},
        )
        return write_wheel(folder, self._model, manifest, files), manifest


def _verified_part(name: str, called: list[Dims], contenders: Sequence[Contender], verifier: Verifier) -> "_Part":
    target = find_target(name)  # always the built-in contract: it is the one that the plugin's seam keeps
    own, part = [each for each in contenders if each.target == name], _Part()
    with verifier.evaluator(target, brief=not any(each.run for each in own)) as evaluator:  # a built-in has no rival
        verdicts = verifier.verdicts(evaluator, own)
    by_bucket, won = dict[str, list[Dims]](), dict[str, list[Dims]]()
    for dims in called:
        by_bucket.setdefault(bucket_of(dims["rows"]), []).append(dims)
    for bucket, shapes in by_bucket.items():
        winner = fastest(own, {case.name for case in target.contract.cases if bucket_of(case.rows) == bucket})
        part.kernel_of(winner, verdicts[winner.origin]).buckets.append(bucket)
        won.setdefault(winner.origin, []).extend(shapes)
    with verifier.evaluator(target, brief=True) as evaluator:  # the manifest has one time a variant
        for origin, shapes in won.items():  # all of a kernel's buckets at once, which keeps the workers busy
            part.add_variants(verifier, evaluator, next(each for each in own if each.origin == origin), shapes)
    return part


class _Part:
    """What one target adds to an export."""

    def __init__(self) -> None:
        self.kernels, self.variants, self.files = list[Kernel](), list[Variant](), dict[str, bytes]()

    def kernel_of(self, contender: Contender, verdict: Verdict) -> Kernel:
        content = contender.candidate.content
        if known := next((kernel for kernel in self.kernels if kernel.content == content), None):
            return known
        folder = f"source/{contender.target}-{content[:12]}"
        # With a suffix that nothing imports: no model-written Python runs in vLLM.
        self.files |= {f"{folder}/{name}.txt": text.encode() for name, text in contender.candidate.files().items()}
        self.kernels.append(
            Kernel(
                target=contender.target,
                content=content,
                folder=folder,
                buckets=[],
                origin=contender.origin,
                approval=contender.approval,
                ran_on_gpu=True,
                verdict=summary_of(verdict, contender),
            )
        )
        return self.kernels[-1]

    def add_variants(self, verifier: Verifier, evaluator: Evaluator, contender: Contender, shapes: list[Dims]) -> None:
        candidate, seed = contender.candidate, evaluator.seed_for(contender.candidate)
        variants = [variant_cases(evaluator.contract, dims, seed) for dims in shapes]
        checked = verifier.variants(evaluator, contender, variants, share=True)
        for _, bucket in groupby(zip(shapes, checked, strict=True), lambda pair: bucket_of(pair[0]["rows"])):
            verifier.stores(evaluator, contender, [result for _, own in bucket for result in own])
        for dims, cases, own in zip(shapes, variants, checked, strict=True):
            bundle = evaluator.bundle(candidate, cases[0])
            self.files[path := f"bundles/{bundle.fingerprint()[:CODE_DIGITS]}.zip"] = bundle.to_bytes()
            timing = next(result.timing for result in own if result.timing)
            ran = timing.source == "measured" or bundle.fingerprint()[:CODE_DIGITS] in contender.measured_code
            next(kernel for kernel in self.kernels if kernel.content == candidate.content).ran_on_gpu &= ran
            self.variants.append(
                Variant(
                    target=contender.target,
                    dims=dims,
                    config=own[0].config,
                    kernel=candidate.content,
                    bundle=path,
                    verdict="pass",
                    seed=seed,
                    cases=[result.case for result in own],
                    worst_error=max(result.worst_error or 0 for result in own),
                    triggers_early=any(result.triggers_early for result in own),
                    time=Time(**timing.model_dump()),
                    unchecked=sorted({what for result in own for what in result.unchecked}),
                    ran_on_gpu=ran,
                )
            )
