"""Takes every variant of each operator through the gates, and collects what passed into a manifest with its files."""

import importlib.metadata
import keyword
import re
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from warpsmith import __version__
from warpsmith.buckets import bucket_of
from warpsmith.contracts import search
from warpsmith.contracts.spec import Case
from warpsmith.device.jobs import CODE_DIGITS
from warpsmith.errors import InputError
from warpsmith.evaluators.evaluator import Evaluator
from warpsmith.export.operators import signature
from warpsmith.export.operators.matching import Variant
from warpsmith.export.operators.registration import schema_of
from warpsmith.export.selection import Contender, fastest
from warpsmith.export.verification import Verifier, summary_of

FORMAT_VERSION = 1


def identifier(name: str) -> str:
    plain = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return plain if plain.isidentifier() and not keyword.iskeyword(plain) else f"op_{plain}"


class Builder:
    def __init__(self, verifier: Verifier, name: str, rows: Sequence[int]) -> None:
        self._verifier, self._rows, gpu = verifier, rows, verifier.options.gpu
        tools = {each: importlib.metadata.version(each) for each in ("nvidia-cutlass-dsl", "nvidia-cuda-nvcc")}
        self.manifest: dict[str, Any] = {"format": FORMAT_VERSION, "name": name, "gpu": gpu.name, "arch": gpu.arch}
        self.manifest |= {"sms": gpu.sms, "versions": {"warpsmith": __version__, **tools}, "operators": {}}
        self.files: dict[str, bytes] = {}

    def add(self, contenders: Sequence[Contender]) -> None:
        """Of one target."""
        target, name = contenders[0].problem, identifier(contenders[0].target)
        if name in self.manifest["operators"] or len({each.problem.contract.content for each in contenders}) > 1:
            raise InputError(f"two different targets would both be the operator {name}; export them one at a time")
        cases = signature.variant_cases(contract := target.contract, self._rows)
        described = [signature.describe(contract, case) for case in cases]
        with self._verifier.evaluator(target) as evaluator:
            verdicts, variants, kernels = self._verifier.verdicts(evaluator, contenders), list[Variant](), {}
            for bucket in dict.fromkeys(bucket_of(case.rows) for case in cases):
                winner = fastest(contenders, {case.name for case in contract.cases if bucket_of(case.rows) == bucket})
                own = [pair for pair in zip(cases, described, strict=True) if bucket_of(pair[0].rows) == bucket]
                variants += self._checked(evaluator, winner, own)
                facts = {"origin": winner.origin, "approval": winner.approval}
                kernels[content := winner.candidate.content] = facts | {
                    "verdict": summary_of(verdicts[winner.origin], winner)
                }
                texts = winner.candidate.files().items()
                self.files |= {
                    f"source/{name}-{content[:12]}/{file}.txt": text.encode() for file, text in texts if text
                }
        arguments = signature.arguments(contract, variants)
        outputs = {
            n: each.dtype for variant in variants for n, each in variant.buffers.items() if each.role == "output"
        }
        self.manifest["operators"][name] = {
            "schema": name + schema_of(arguments, len(outputs)),
            "arguments": arguments,
            "outputs": outputs,
            "kernels": kernels,
            "variants": list(map(asdict, variants)),
        }

    def _checked(self, evaluator: Evaluator, winner: Contender, own: Sequence[tuple[Case, Variant]]) -> list[Variant]:
        groups, variants = [search.operator_cases(case) for case, _ in own], []
        for (case, variant), results in zip(own, self._verifier.variants(evaluator, winner, groups), strict=True):
            bundle = evaluator.bundle(winner.candidate, case)
            self.files[path := f"bundles/{bundle.fingerprint()[:CODE_DIGITS]}.zip"] = bundle.to_bytes()
            facts = {
                "kernel": winner.candidate.content,
                "rows": bucket_of(case.rows),
                "config": results[0].config,
                "worst_error": max(each.worst_error or 0 for each in results),
                "unchecked": sorted({what for each in results for what in each.unchecked}),
                "ran_on_gpu": self._verifier.has_run(winner, results),
            }
            variants.append(
                replace(variant, bundle=path, triggers_early=any(each.triggers_early for each in results), facts=facts)
            )
        return variants
