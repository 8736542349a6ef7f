import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.errors import InputError
from warpsmith.files import require_writable


class Format(StrEnum):
    vllm = "vllm"
    torch = "torch"
    solution = "solution"


class Backend(StrEnum):
    stock = "stock"
    latency_specialized = "latency_specialized"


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
    backend: Annotated[
        Backend | None, typer.Option(help="Only the kernels that this decode backend of vLLM can run. Default: both.")
    ] = None,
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

        if any(each is not None for each in (tp, model_config, drafts, draft_plan, backend)):
            raise InputError("--tp, --model-config, --drafts, --draft-plan and --backend go with --format vllm")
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

    from warpsmith.cli.export_plugin import export_plugin
    from warpsmith.cli.screen import Screen
    from warpsmith.serving.draft.plan import read_plan

    plan, screen = read_plan(draft_plan) if draft_plan else None, Screen(as_json)
    wheel, manifest = export_plugin(
        out,
        run_dirs=run_dirs or (),
        tp=tp,
        drafts=drafts,
        model_config=model_config,
        target=target or (),
        backend=backend,
        plan=plan,
        rows=rows,
        allow_estimated=allow_estimated,
        judging=judging,
        as_json=as_json,
    )
    screen.say(f"\nWrote {wheel}\nInstall it beside vLLM, and add: --additional-config '{{\"warpsmith\": {{}}}}'")
    if plan:
        screen.say(f"and, for {plan.label}: {plan.arguments}")
    if as_json:
        common.emit(json.dumps({"wheel": str(wheel.resolve()), "manifest": manifest.sealed()}))
