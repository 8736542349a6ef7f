"""`warpsmith export --format torch` and `--format solution`."""

import json
import keyword
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from warpsmith.cli import common
from warpsmith.cli.terminal import Terminal
from warpsmith.errors import InputError, unknown
from warpsmith.evaluators.feedback import UNCHECKED
from warpsmith.evaluators.options import EvaluatorOptions
from warpsmith.export import selection
from warpsmith.export.operators import packing
from warpsmith.export.operators.building import Builder
from warpsmith.export.verification import Verifier
from warpsmith.targets.target import built_in_targets

DEFAULT_NAME = "warpsmith_ops"
_TAKEN = {"warpsmith", "torch", "aten", "prim", "prims", "cuda", "numpy", *sys.stdlib_module_names}


def export_operators(
    run_dirs: Sequence[Path],
    targets: Sequence[str],
    out: Path,
    *,
    as_solution: bool,
    name: str,
    rows: Sequence[int],
    allow_estimated: bool,
    judging: EvaluatorOptions,
    as_json: bool,
) -> None:
    if not re.fullmatch(r"[a-z]([a-z0-9_]*[a-z0-9])?", name) or keyword.iskeyword(name) or name in _TAKEN:
        raise InputError(f"--name {name!r} must be a name in lower case that no other package has, such as my_ops")
    contenders, gpu = selection.of_runs(run_dirs, judging.gpu)
    known = [each.target for each in contenders] if run_dirs else [each.name for each in built_in_targets()]
    for stranger in (each for each in targets if each not in known):
        advice = "" if run_dirs else ". Your own kernel is exported from a run in which it is approved"
        raise InputError(unknown("target", stranger, known) + advice)
    contenders = [each for each in contenders if each.target in (targets or known)] or selection.built_in(targets)
    if not (names := list(dict.fromkeys(each.target for each in contenders))):
        raise InputError("give a run with an approved kernel, or a built-in --target")
    if as_solution and len(names) > 1:
        raise InputError(f"a solution is for one definition, and these are {' and '.join(names)}")
    if as_solution and (out / packing.SOLUTION).exists():
        raise InputError(f"{out} has a {packing.SOLUTION} already; choose another --out")
    with Terminal(as_json) as terminal:
        verifier = Verifier(replace(judging, gpu=gpu).resolve(), terminal.status, terminal.progress, allow_estimated)
        verifier.require_measured(contenders)
        builder = Builder(verifier, name, rows)
        for target in names:
            builder.add([each for each in contenders if each.target == target])
    manifest, operator = builder.manifest, contenders[0].problem.contract.operator
    if as_solution:
        path = packing.write_solution(out, manifest, builder.files, operator.definition if operator else None)
    else:
        path = packing.write_torch_wheel(out, manifest, builder.files)
    for each in manifest["operators"].values():
        facts = [variant["facts"] for variant in each["variants"]]
        ran = sum(own["ran_on_gpu"] for own in facts)
        terminal.say(
            f"{each['schema']}\n  {len(facts)} variants for {manifest['gpu']} passed the gates, "
            f"and {ran} have run on a GPU."
        )
        if count := sum(bool(own["unchecked"]) for own in facts):
            terminal.say(f"  {count} of them: {UNCHECKED}", "yellow")
    terminal.say(
        f"\nWrote {path}" + f"\nInstall it, `import {name}`, and call torch.ops.{name}.NAME" * (not as_solution)
    )
    if as_json:
        common.emit(json.dumps({"solution" if as_solution else "wheel": str(path.resolve()), "manifest": manifest}))
