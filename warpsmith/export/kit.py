"""An export's kit: the cases that each of its variants passed in the emulator, on real GPUs, with all ranks."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from warpsmith.contracts.search import variant_cases
from warpsmith.device.jobs import Job, case_job, ranks_of, run_jobs
from warpsmith.device.kit_runner import problems
from warpsmith.errors import GateFailure, InputError, ToolFault
from warpsmith.export.runtime.manifest import Export
from warpsmith.files import write_atomically
from warpsmith.targets.target import find_target

RESULTS = "results.json"


def require_fit(export: Export, card: Mapping[str, Any]) -> None:
    if damage := export.damage():
        raise InputError("\n".join(damage))
    wanted = export.manifest.deployment
    if (wanted.arch, wanted.sms) != (card["arch"], card["sms"]):
        raise InputError(
            f"the wheel is for {wanted.gpu} ({wanted.arch} with {wanted.sms} SMs), but the GPU is a {card['name']} "
            f"({card['arch']} with {card['sms']}). Export again on this machine"
        )


def run_kit(export: Export, folder: Path, card: Mapping[str, Any], progress: Callable[[int, int], None]) -> int:
    """Returns the number of cases. The first that fails or does not run stops it. Every node must see `folder`."""
    jobs = sorted(_jobs(export, folder, card["sms"]), key=lambda pair: ranks_of(pair[1]))  # the ranks start once
    results: dict[str, Any] = {}
    try:
        with contextlib.closing(run_jobs(folder, [job for _, job in jobs], gpus=card["count"])) as replies:
            for done, (title, _) in enumerate(jobs):
                progress(done, len(jobs))
                results[title] = next(replies)
                _require_pass(title, results[title])
    finally:
        write_atomically(folder / RESULTS, json.dumps({"export": export.id, "card": card, "results": results}))
    return len(jobs)


def _jobs(export: Export, folder: Path, sms: int) -> Iterator[tuple[str, Job]]:
    contracts = {name: find_target(name).contract for name in export.manifest.targets()}
    for variant in export.manifest.variants:
        contract, bundles = contracts[variant.target], {"kernel": export.bundle(variant)}
        timed, *others = variant_cases(contract, variant.dims, variant.seed)
        for case in (timed, *(each for each in others if each.name in variant.cases)):
            job = case_job(folder, contract, case, bundles, case.seed_from(variant.seed), sms)
            yield f"{variant.target} {case.name}", job


def _require_pass(title: str, result: dict[str, Any]) -> None:
    if "fault" in result:
        raise ToolFault(f"the kit could not run {title}: {result['fault']}")
    if found := [result["skipped"]] if "skipped" in result else problems(result):
        raise GateFailure(f"the kit failed at {title}, on the GPU: {'; '.join(found)}")
