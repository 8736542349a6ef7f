"""The last gate on a machine with a GPU: numerics again, and measured time."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from warpsmith.bundle.format import Bundle
from warpsmith.contracts.contract import Contract
from warpsmith.contracts.spec import Case
from warpsmith.device.jobs import (
    CODE_DIGITS,
    SANITIZER_TOOLS,
    Job,
    case_job,
    python_module,
    ranks_of,
    run_jobs,
    run_sanitized,
)
from warpsmith.device.rounds import median_interval
from warpsmith.errors import InputError
from warpsmith.evaluators.gates import check_floor
from warpsmith.evaluators.verdict import CaseResult, Timing
from warpsmith.hardware import Gpu, gpu_for_card

CANDIDATE = "candidate"
NOT_RUN = "did not run on the GPU"


def present_card() -> dict[str, Any] | None:
    try:
        done = subprocess.run(python_module("warpsmith.device.probe"), capture_output=True, text=True, timeout=60)
        return json.loads(done.stdout)
    except (subprocess.TimeoutExpired, json.JSONDecodeError):
        return None


def present_gpu() -> Gpu | None:
    """The GPU of this machine, if it has one that we compile for."""
    with contextlib.suppress(InputError):
        return gpu_for_card(card) if (card := present_card()) else None
    return None


class Cards(Protocol):
    def run(self, folder: Path, jobs: Sequence[Job]) -> Generator[dict[str, Any], None, None]: ...

    def sanitized(self, folder: Path, job: Job, tool: str) -> dict[str, Any]: ...


class _OwnCards:
    sanitized = staticmethod(run_sanitized)

    def run(self, folder: Path, jobs: Sequence[Job]) -> Generator[dict[str, Any], None, None]:
        card = present_card() if any(ranks_of(job) > 1 for job in jobs) else None
        return run_jobs(folder, jobs, gpus=card["count"] if card else 1)


def on_device(
    gpu: Gpu,
    contract: Contract,
    cases: Sequence[Case],
    bundles: Sequence[dict[str, Bundle]],
    passed: Sequence[CaseResult],
    seed: int,
    cards: Cards | None = None,
) -> list[CaseResult]:
    """`passed` are the cases' results on the CPU. No estimate ever stands in for a failed measurement."""
    results, cards = [], cards or _OwnCards()
    with tempfile.TemporaryDirectory() as name:
        for case, each, result in zip(cases, bundles, passed, strict=True):
            if result.unchecked and (
                stopped := _sanitize(cards, Path(name), gpu, contract, case, each[CANDIDATE], result, seed)
            ):
                return [stopped]
        jobs = [
            case_job(Path(name), contract, case, each, case.seed_from(seed), gpu.sms)
            for case, each in zip(cases, bundles, strict=True)
        ]
        with contextlib.closing(cards.run(Path(name), jobs)) as replies:
            for case, result, reply in zip(cases, passed, replies, strict=True):
                estimate = result.timing if contract.operator else None
                floor_us = estimate.floor_us if estimate else gpu.floor_us(contract.moved_bytes(case))
                results.append(_with_reply(gpu, floor_us, result, reply))
                if results[-1].outcome != "pass":
                    return results
    if any(case.timed for case in cases) and not any(result.timing for result in results):
        first = next(result for case, result in zip(cases, results, strict=True) if case.timed)
        return [first.stopped("time", "error", f"nothing was timed, so use --estimate: {first.warnings[-1]}")]
    return results


def measured_timing(
    case: str, floor_us: float, gpu: Gpu, contenders: Mapping[str, Any], name: str, code: str
) -> Timing:
    """The time of one contender, with the others that were timed beside it as baselines."""
    samples = {other: each["samples_us"] for other, each in contenders.items() if "samples_us" in each}
    us, interval = median_interval(own := samples.pop(name))
    speedups = {
        other: [theirs / ours for theirs, ours in zip(times, own, strict=True)] for other, times in samples.items()
    }
    return Timing(
        case=case,
        us=us,
        floor_us=floor_us,
        source="measured",
        hardware=gpu.name,
        card=gpu.card,
        code=code[:CODE_DIGITS],
        interval_us=interval,
        baselines={other: median_interval(times)[0] for other, times in samples.items()},
        speedup_intervals={other: median_interval(ratios)[1] for other, ratios in speedups.items()},
    )


def _sanitize(
    cards: Cards, folder: Path, gpu: Gpu, contract: Contract, case: Case, bundle: Bundle, result: CaseResult, seed: int
) -> CaseResult | None:
    """In place of the emulator's check. Returns the result only if that stops it."""
    job = case_job(folder, contract, replace(case, timed=False), {CANDIDATE: bundle}, seed, gpu.sms)
    for tool in SANITIZER_TOOLS:
        reply = cards.sanitized(folder, job, tool)
        if problem := reply.get("sanitizer") or reply.get("kernel_fault"):
            return result.stopped("sync", "fail", f"under {tool}: {problem}")
        if "contenders" not in reply:
            return result.stopped("sync", "error", str(reply.get("fault") or reply.get("skipped")))
    return None


def _with_reply(gpu: Gpu, floor_us: float, result: CaseResult, reply: Mapping[str, Any]) -> CaseResult:
    if "skipped" in reply:
        warning = f"{result.case} {NOT_RUN}: {reply['skipped']}"
        return result.model_copy(update={"timing": None, "warnings": [*result.warnings, warning]})
    if "kernel_fault" in reply:
        return result.stopped("numerics", "fail", f"on the GPU: {reply['kernel_fault']}")
    if "contenders" not in reply:
        return result.stopped("time", "error", str(reply.get("fault")))
    contenders = reply["contenders"]
    if problem := contenders[CANDIDATE].get("problem"):
        return result.stopped("numerics", "fail", f"on the GPU: {problem}")
    for name, contender in contenders.items():
        if "problem" in contender:
            return result.stopped("time", "error", f"the baseline {name!r} fails on the GPU: {contender['problem']}")
    if "samples_us" not in contenders[CANDIDATE]:
        return result
    timing = measured_timing(result.case, floor_us, gpu, contenders, CANDIDATE, result.fingerprint)
    return check_floor(result.model_copy(update={"timing": timing}))
