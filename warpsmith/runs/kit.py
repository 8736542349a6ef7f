"""Writes the kit that measures kernels on an offline GPU node."""

import functools
import itertools
import json
import math
import random
import secrets
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from warpsmith.buckets import BUCKETS
from warpsmith.bundle.format import Bundle
from warpsmith.contracts.spec import Case
from warpsmith.contracts.workload import Workload
from warpsmith.device.conformance import Expected, inputs_digest, outputs_of
from warpsmith.device.jobs import CODE_DIGITS, SANITIZER_TOOLS, Job, case_job, store_bundle
from warpsmith.emulator.machine import Machine
from warpsmith.errors import InputError
from warpsmith.evaluators.cache import Cache, code_version
from warpsmith.evaluators.evaluator import Evaluator, Options
from warpsmith.evaluators.feedback import format_config
from warpsmith.evaluators.placing import emulate
from warpsmith.files import digest, write_atomically
from warpsmith.runs import counterexamples
from warpsmith.runs.kit_instructions import instruction_check
from warpsmith.runs.kit_probes import probe_bundle
from warpsmith.runs.store import Run
from warpsmith.targets.candidate import Candidate
from warpsmith.targets.target import UPSTREAM, Target

SHIPPED = "shipped"
_PACKAGE = Path(__file__).parents[1]
_CARRIED = (
    "__init__.py",
    "buckets.py",
    "errors.py",
    "files.py",
    "sources.py",
    "bundle/__init__.py",
    "bundle/format.py",
    "bundle/formulas.py",
    "contracts/*.py",
    "device/*.py",
)
_RUN_PY = '''"""On the GPU node: python run.py. It needs Python 3.11 or later, numpy, torch and cuda-bindings."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
from warpsmith.device.kit_runner import main

sys.exit(main(Path(__file__).parent))
'''


def built_in_contenders(evaluator: Evaluator, spread: int) -> dict[str, Candidate]:
    """The target's kernel as it is shipped, and `spread` configurations of it that hold for every shape."""
    shipped = evaluator.target.candidate()
    space, cases = evaluator.space(shipped), evaluator.contract.cases
    configs = [
        config
        for config in space.configs()
        if config and not any(space.broken_constraint(config, c.dims) for c in cases)
    ]
    contenders = {SHIPPED: shipped}
    for config in random.Random(0).sample(configs, min(spread, len(configs))):
        variant = shipped
        for bucket in BUCKETS:
            variant = variant.with_config(evaluator.gpu.name, bucket, config, "estimated")
        contenders[format_config(config)] = variant
    return contenders


def run_contenders(run: Run, evaluator: Evaluator, top: int) -> dict[str, Candidate]:
    """The best, the fastest of the others, and the start. Each gets a full verdict first, if it needs one."""
    if not run.best:
        raise InputError(f"no candidate of the run in {run.folder} has passed the gates")
    chosen = {entry.id: entry for entry in (run.best, *run.passed()[:top])}
    chosen = dict(list(chosen.items())[:top]) | {run.start.id: run.start}
    if (evaluator.gpu.name, evaluator.source) == (run.header.gpu, run.header.source):
        run.timing_model, base = evaluator.timing_model, run.candidate(run.start)
        for entry, tier in itertools.product(chosen.values(), ("quick", "full")):
            due = not entry.comparable(tier) or (tier == "full" and run.needs_new_verdict(entry))
            if due and entry.outcome == "pass":
                candidate, kept = run.candidate(entry), counterexamples.read(run.folder)
                run.add_verdict(
                    entry, evaluator.evaluate(candidate, full=tier == "full", counterexamples=kept, base=base)
                )
    return {entry.id: run.candidate(entry) for entry in chosen.values() if entry.outcome == "pass"}


def write_kit(
    folder: Path,
    options: Options,
    targets: Sequence[Target],
    contenders_of: Callable[[Evaluator], dict[str, Candidate]],
    say: Callable[[str], None],
    run: Run | None = None,
) -> None:
    """Only what passes the gates on the CPU goes in. The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists already; remove it or choose another --out")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".kit-") as scratch:
        draft = Path(scratch, "kit")
        jobs = _card_jobs(draft, options)
        for target in targets:
            with Evaluator(target, options) as evaluator:
                jobs.update(_target_jobs(draft, evaluator, contenders_of(evaluator), say))
        plan: dict[str, Any] = {"gpu": options.gpu.name, "arch": options.gpu.arch, "sms": options.gpu.sms, "jobs": jobs}
        if run:
            plan["run"] = {"id": run.header.id, "folder": str(run.folder.resolve())}
        for source in (file for pattern in _CARRIED for file in _PACKAGE.glob(pattern)):
            copy = draft / "warpsmith" / source.relative_to(_PACKAGE)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
        (draft / "plan.json").write_text(json.dumps(plan, indent=1))
        (draft / "run.py").write_text(_RUN_PY)
        draft.replace(folder)


def _card_jobs(folder: Path, options: Options) -> dict[str, Job]:
    """Those that measure the card, and no target."""
    gpu, cache = options.gpu, Cache(options.cache_folder)
    version = code_version("bundle", "emulator", "device", "runs/kit_probes.py", "runs/kit_instructions.py"), gpu.arch

    def kept(name: str, make: Callable[[], Bundle | Expected]) -> bytes:
        return cache.get(digest(name, version), lambda: make().to_bytes())

    check = functools.cache(lambda: instruction_check(gpu))
    probes, forms = map(
        Bundle.from_bytes, (kept("probes", lambda: probe_bundle(gpu.arch)), kept("forms", lambda: check()[0]))
    )
    write_atomically(folder / (answers := "emulated/instructions.npz"), kept("answers", lambda: check()[1]))
    probing = {"phase": "ceilings", "ceilings": True, "bundles": {"probes": store_bundle(folder, probes)}}
    return {
        "ceilings": probing,
        "instructions": {"phase": "ceilings", "bundles": {"forms": store_bundle(folder, forms)}, "expected": answers},
        "hop": probing | {"case": {"dims": {"ranks": 2}}},
    }


def _emulate(folder: Path, evaluator: Evaluator, candidate: Candidate, case: Case, seed: int) -> str:
    """Stores the emulator's outputs for the card's to be compared with, and returns the path."""
    [call] = Workload(evaluator.contract, case, seed).begin_calls(1)
    inputs, bundle = inputs_digest(call), evaluator.bundle(candidate, case)
    emulate(Machine(evaluator.gpu, sources={}), bundle, [call])
    path, arrays = f"emulated/{bundle.fingerprint()[:CODE_DIGITS]}.npz", dict[str, Any](outputs_of(call))
    np.savez_compressed(folder / path, inputs=inputs, **arrays)
    return path


def _target_jobs(
    folder: Path, evaluator: Evaluator, contenders: dict[str, Candidate], say: Callable[[str], None]
) -> Iterator[tuple[str, Job]]:
    target, cases = evaluator.target.name, evaluator.contract.cases
    estimates: dict[str, dict[str, float]] = defaultdict(dict)
    floors: dict[str, float] = {}  # an operator's follows from what a right kernel moves
    if upstream := evaluator.target.upstream_for(evaluator.gpu.arch):
        contenders[UPSTREAM] = upstream
    for name, candidate in list(contenders.items()):
        say(f"{target}: checking {name}")
        own = [case for case in cases if candidate.serves(case)]
        results = evaluator.check_on_cpu(candidate, own, evaluator.seed_for(candidate))
        if results[-1].outcome != "pass":
            say(f"{target}: left out {name}, which does not pass the {results[-1].gate} gate: {results[-1].problem}")
            del contenders[name]
        for result in results:
            if result.timing and name in contenders:
                estimates[result.case][name] = result.timing.us
                if evaluator.contract.operator:
                    floors[result.case] = min(result.timing.floor_us, floors.get(result.case, math.inf))
    if contenders.keys() <= {UPSTREAM}:
        raise InputError(f"no kernel of {target} passes the gates, so there is nothing to measure")

    def job(phase: str, case: Case, names: Sequence[str], **extra: Any) -> tuple[str, Job]:
        bundles = {name: evaluator.bundle(contenders[name], case) for name in names if contenders[name].serves(case)}
        facts = {
            "target": target,
            "floor_us": floors.get(case.name) or evaluator.gpu.floor_us(evaluator.contract.moved_bytes(case)),
            "estimates": estimates[case.name],
        }
        fields = case_job(folder, evaluator.contract, case, bundles, secrets.randbits(32), evaluator.gpu.sms)
        return f"{target} {case.name} {extra.get('tool', phase)}", {"phase": phase, **fields, **facts, **extra}

    first = list(contenders)[:1]
    yield from (job("kernels", case, list(contenders)) for case in sorted(cases, key=lambda case: case.ranks))
    alone = [case for case in cases if case.ranks == 1]
    yield from (
        job("torch", case, first, torch=True) for case in alone if case.timed and not evaluator.contract.operator
    )
    for case in [
        case for case in alone if case.timed and any(b.kind == "output" for b in evaluator.contract.buffers(case))
    ][:1]:
        title, fields = job("emulator", case, first)
        yield title, fields | {"emulated": _emulate(folder, evaluator, contenders[first[0]], case, fields["seed"])}
    for small in sorted(alone, key=lambda case: case.timed)[:1]:
        yield from (job("sanitizer", small, first, tool=tool) for tool in SANITIZER_TOOLS)
