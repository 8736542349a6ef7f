import json
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.errors import InputError, unknown


def export(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder that gets the wheel.")],
    run_dirs: Annotated[
        list[Path] | None, typer.Argument(metavar="[RUN]...", help="Default: the built-in kernels.")
    ] = None,
    tp: Annotated[int, typer.Option(min=1, help="The server's tensor-parallel size.")] = 8,
    model_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model's config.json. Default: Kimi K3's.")
    ] = None,
    drafts: Annotated[int, typer.Option(min=0, max=7, help="The server's num_speculative_tokens.")] = 0,
    rows: Annotated[
        str | None, typer.Option(metavar="1,2,8", help="Row counts. Default: vLLM's graph sizes up to 64.")
    ] = None,
    target: Annotated[list[str] | None, typer.Option(help="Only this target; repeatable.")] = None,
    allow_estimated: Annotated[
        bool, typer.Option("--allow-estimated", help="Export kernels that have never run on a GPU.")
    ] = False,
    gpu: common.GpuOption = None,
    estimate: common.EstimateOption = False,
    compile_seconds: common.CompileSecondsOption = 60,
    allow_unsandboxed: common.UnsandboxedOption = False,
    accept_unknown: common.AcceptUnknownOption = False,
    as_json: common.JsonOption = False,
) -> None:
    """Build the wheel that puts the best approved kernels into vLLM."""
    from warpsmith.runs.store import Run
    from warpsmith.serving import selection
    from warpsmith.serving.deployment import OPROJ, TARGETS, Deployment, default_rows
    from warpsmith.serving.model_shape import ModelShape

    model = ModelShape.from_file(model_config) if model_config else ModelShape()
    counts = default_rows(drafts) if rows is None else _row_counts(rows)
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file; --out takes a folder")
    targets = list(dict.fromkeys(name.lower() for name in target or TARGETS))
    if strangers := [name for name in targets if name not in TARGETS]:
        raise InputError(unknown("target", strangers[0], TARGETS))
    contenders = []
    for folder in run_dirs or ():
        with Run(folder, writable=False) as run:
            gpu = (gpu or run.header.gpu).strip().lower()
            contenders += [each for each in selection.approved(run, gpu) if each.target in targets]
    if run_dirs and not contenders:
        raise InputError(f"none of the runs is for {' or '.join(targets)}")
    options = common.evaluator_options(gpu, estimate, compile_seconds, allow_unsandboxed, accept_unknown)
    deployment = Deployment(gpu=options.gpu.name, arch=options.gpu.arch, tp=tp, drafts=drafts, rows=counts, model=model)
    contenders = contenders or selection.built_in(targets if target else selection.default_targets(deployment))

    from warpsmith.cli.terminal import Terminal
    from warpsmith.evaluators.feedback import UNCHECKED
    from warpsmith.serving.export import Exporter

    with Terminal(as_json) as terminal:
        if not (run_dirs or target) and (misfits := deployment.misfits(OPROJ)):
            terminal.say(
                f"The kernels of a whole layer do not fit this model, and are left out. {misfits[0]}", "yellow"
            )
        exporter = Exporter(deployment, options, terminal.status, terminal.progress)
        wheel, manifest = exporter.export(selection.completed(contenders), out, allow_estimated)
    lines = [
        [k.target, ", ".join(k.buckets), k.origin, k.content[:12], "yes" if k.ran_on_gpu else "never"]
        for k in manifest.kernels
    ]
    title = f"{len(manifest.variants)} variants for {deployment.gpu} at TP{tp} passed the gates"
    terminal.table(title, ["target", "rows", "kernel", "hash", "run on a GPU"], lines)
    if count := sum(bool(variant.unchecked) for variant in manifest.variants):
        terminal.say(f"{count} of them: {UNCHECKED}", "yellow")
    terminal.say(f"\nWrote {wheel}\nInstall it beside vLLM, and add: --additional-config '{{\"warpsmith\": {{}}}}'")
    if as_json:
        print(json.dumps({"wheel": str(wheel.resolve()), "manifest": manifest.sealed()}))


def _row_counts(text: str) -> tuple[int, ...]:
    from warpsmith.serving.deployment import MAX_ROWS

    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and 1 <= int(part) <= MAX_ROWS for part in parts):
        raise InputError(f"--rows {text!r} must be whole numbers from 1 to {MAX_ROWS}, such as 1,2,8")
    return tuple(sorted({int(part) for part in parts}))
