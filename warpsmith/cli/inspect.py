import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.errors import CandidateError, GateFailure, InputError, unknown
from warpsmith.targets.target import find_target


def inspect(
    name: Annotated[str, typer.Argument(metavar="TARGET_OR_RUN", help="A target, or a run's folder.")],
    candidate_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="Of a run: c3, or best, which is the default.")
    ] = None,
    kernel: common.KernelOption = None,
    case_name: Annotated[
        str | None, typer.Option("--case", metavar="NAME", help="Default: the first timed one.")
    ] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="Print the PTX.")] = False,
    sass: Annotated[bool, typer.Option("--sass", help="Print the SASS, with each instruction's source line.")] = False,
    *,
    judging: common.CompilerGroup,
    as_json: common.JsonOption = False,
) -> None:
    """Show what a kernel compiles to: its launches, registers, occupancy, PTX and SASS. No gate is run."""
    from warpsmith.bundle.compiler import plain
    from warpsmith.evaluators import feedback, inspection
    from warpsmith.evaluators.evaluator import Evaluator
    from warpsmith.runs.store import HEADER, Run

    if (folder := Path(name).expanduser()).joinpath(HEADER).is_file():
        if kernel:
            raise InputError("--kernel goes with a target, and this is a run")
        with Run(folder, writable=False) as run:
            if not run.entries:
                raise InputError(f"the run in {folder} has no candidate yet")
            entry = run.entry(candidate_id) if candidate_id else run.best or run.listed()[-1]
            target, candidate, title = run.target, run.candidate(entry), f"{entry.id} of {run.header.target}"
            judging = replace(judging, gpu=judging.gpu or run.header.gpu)
    else:
        target = find_target(name)
        if candidate_id:
            raise InputError(f"{name} is a target, and only a run has candidates such as {candidate_id}")
        if not kernel:
            target.require_kernel()
        candidate, title = target.candidate(kernel), target.name
    cases = {case.name: case for case in target.contract.cases}
    if not (case := cases.get(case_name) if case_name else next(each for each in cases.values() if each.timed)):
        raise InputError(unknown("case", case_name, cases))
    with Evaluator(target, replace(judging, estimate=True).resolve()) as evaluator:
        try:
            bundle, config, gpu = evaluator.bundle(candidate, case), evaluator.config(candidate, case), evaluator.gpu
        except CandidateError as error:
            raise GateFailure(f"{title} does not compile: {error}") from None
    launches, code = inspection.launches(gpu, bundle, case), inspection.listing(bundle, "sass")
    listing = "\n".join(f"{line:4} {text}" for line, text in code)
    if as_json:
        facts = {"target": target.name, "case": case.name, "gpu": gpu.name, "arch": gpu.arch, "config": config}
        common.emit(json.dumps(facts | {"launches": list(map(asdict, launches)), "ptx": bundle.ptx, "sass": listing}))
        return
    lines = [f"{title}, case {case.name}{feedback.format_config(config, ' with ')}, for {gpu.name} ({gpu.arch})"]
    lines += [
        *map(str, launches),
        inspection.mix(code),
        f"Other cases: {', '.join(each for each in cases if each != case.name) or 'none'}",
    ]
    print(
        plain(
            "\n".join(
                [*(f"// {each}" if ptx or sass else each for each in lines), *[bundle.ptx] * ptx, *[listing] * sass]
            )
        )
    )
