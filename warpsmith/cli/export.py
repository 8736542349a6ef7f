import json
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.errors import InputError, unknown
from warpsmith.files import require_writable


class Format(StrEnum):
    vllm = "vllm"
    torch = "torch"
    solution = "solution"


def export(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder that gets the wheel, or the solution.")],
    run_dirs: Annotated[
        list[Path] | None, typer.Argument(metavar="[RUN]...", help="Default: the built-in kernels.")
    ] = None,
    kind_of_export: Annotated[
        Format,
        typer.Option("--format", case_sensitive=False, help="A plugin for vLLM, torch operators, or a solution.json."),
    ] = Format.vllm,
    name: Annotated[
        str | None,
        typer.Option(help="With --format torch: the package, and its part of torch.ops. Default: warpsmith_ops."),
    ] = None,
    tp: Annotated[int | None, typer.Option(min=1, help="The server's tensor-parallel size. Default: 8.")] = None,
    model_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model's config.json. Default: the published model's.")
    ] = None,
    drafts: Annotated[int | None, typer.Option(min=0, max=7, help="The server's num_speculative_tokens.")] = None,
    draft_plan: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A result of `warpsmith draft`: its drafts, rows and tiles.")
    ] = None,
    rows: Annotated[
        str | None, typer.Option(metavar="1,2,8", help="Row counts. Default: vLLM's graph sizes up to 64.")
    ] = None,
    target: Annotated[list[str] | None, typer.Option(help="Only this target, or this model's; repeatable.")] = None,
    allow_estimated: Annotated[
        bool, typer.Option("--allow-estimated", help="Export variants that have never run on a GPU.")
    ] = False,
    *,
    judging: common.EvaluatorGroup,
    as_json: common.JsonOption = False,
) -> None:
    """Build the wheel that puts the best approved kernels into vLLM, or into torch."""
    if name is not None and kind_of_export != Format.torch:
        raise InputError("--name goes with --format torch")
    if kind_of_export != Format.vllm:
        from warpsmith.cli.export_operators import DEFAULT_NAME, export_operators

        if any(each is not None for each in (tp, model_config, drafts, draft_plan)):
            raise InputError("--tp, --model-config, --drafts and --draft-plan go with --format vllm")
        require_writable(out)
        return export_operators(
            run_dirs or [],
            target or [],
            out,
            as_solution=kind_of_export == Format.solution,
            name=DEFAULT_NAME if name is None else name,
            rows=common.whole_numbers("--rows", rows, 1 << 30) if rows is not None else (),
            allow_estimated=allow_estimated,
            judging=judging,
            as_json=as_json,
        )

    from warpsmith.export import selection
    from warpsmith.export.runtime.deployment import MAX_ROWS, default_rows
    from warpsmith.serving.draft.plan import read_plan

    plan, gpu = read_plan(draft_plan) if draft_plan else None, judging.gpu
    if plan:
        plan.require_fit(tp=tp, drafts=drafts, gpu=gpu and gpu.strip().lower())
        tp, drafts, gpu = tp or plan.tp, plan.drafts, gpu or plan.gpu
    tp, drafts = tp or 8, drafts or 0
    counts = common.whole_numbers("--rows", rows, MAX_ROWS) if rows is not None else tuple(plan.rows) if plan else ()
    require_writable(out)
    contenders, gpu = selection.of_runs(run_dirs or (), gpu, for_vllm=True)
    names = list(dict.fromkeys(name.lower() for name in target or ()))
    model = selection.model_for(names or [each.target for each in contenders])
    kind, targets = selection.deployment_class(model), [name for name in names if name != model.name]
    if strangers := [name for name in targets if name not in kind.TARGETS]:
        raise InputError(unknown("target", strangers[0], kind.TARGETS))
    contenders = [each for each in contenders if each.target in (targets or kind.TARGETS)]
    if run_dirs and not contenders:
        raise InputError(f"none of the runs is for {' or '.join(names)}")
    config = kind.config_class().from_file(model_config) if model_config else kind.config_class()()
    options = replace(judging, gpu=gpu).resolve()
    card, counts = options.gpu, counts or default_rows(drafts, options.gpu.arch)
    deployment = kind(gpu=card.name, arch=card.arch, sms=card.sms, tp=tp, drafts=drafts, rows=counts, model=config)
    targets, left_out = (targets, "") if contenders or targets else deployment.fitting_targets()
    contenders = contenders or selection.built_in(targets)

    from warpsmith.cli.terminal import Terminal
    from warpsmith.evaluators.feedback import UNCHECKED
    from warpsmith.export.exporter import Exporter
    from warpsmith.export.verification import Verifier

    with Terminal(as_json) as terminal:
        if left_out:
            terminal.say(left_out, "yellow")
        exporter = Exporter(model, deployment, Verifier(options, terminal.status, terminal.progress, allow_estimated))
        contenders = selection.completed(contenders, deployment)
        for contender in contenders:
            if plan and not contender.approval:  # an approval is of a kernel with its own tiles
                contender.candidate = plan.tiled(contender.target, contender.candidate)
        wheel, manifest = exporter.export(contenders, out, plan.entry() if plan else None)
    ran = {k.content: [v.ran_on_gpu for v in manifest.variants if v.kernel == k.content] for k in manifest.kernels}
    lines = [
        [k.target, ", ".join(k.buckets), k.origin, k.content[:12], f"{sum(ran[k.content])} of {len(ran[k.content])}"]
        for k in manifest.kernels
    ]
    title = f"{len(manifest.variants)} variants for {deployment.gpu} at TP{tp} passed the gates"
    terminal.table(title, ["target", "rows", "kernel", "hash", "variants run on a GPU"], lines)
    if count := sum(bool(variant.unchecked) for variant in manifest.variants):
        terminal.say(f"{count} of them: {UNCHECKED}", "yellow")
    terminal.say(f"\nWrote {wheel}\nInstall it beside vLLM, and add: --additional-config '{{\"warpsmith\": {{}}}}'")
    if plan:
        terminal.say(f"and, for {plan.label}: {plan.arguments}")
    if as_json:
        common.emit(json.dumps({"wheel": str(wheel.resolve()), "manifest": manifest.sealed()}))
