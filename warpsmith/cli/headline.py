import json
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.cli import serving_options as shared
from warpsmith.errors import InputError
from warpsmith.serving.ab.options import REPEATS

_TP = 16


def headline(
    checkpoint: Annotated[str, typer.Argument(metavar="MODEL", help="The weights, as `vllm serve` takes them.")],
    vllm_arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- VLLM_ARGS...]", help="More for `vllm serve`, on both sides.")
    ] = None,
    wheel: Annotated[
        Path | None, typer.Option(metavar="FILE", help="An export. Default: export the built-in kernels first.")
    ] = None,
    target: Annotated[list[str] | None, typer.Option(help="Without --wheel: as for `export`; repeatable.")] = None,
    tp: Annotated[
        int | None, typer.Option(min=1, help=f"The GPUs of a server. Default: the wheel's, or {_TP}.")
    ] = None,
    launcher: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Starts a process on each of {nodes} nodes. Default: srun.")
    ] = None,
    head: Annotated[
        str | None, typer.Option(metavar="HOST", help="How the other nodes reach this one. Default: its host name.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=999, help="Runs on each side.")] = REPEATS,
    *,
    server: shared.ServerGroup,
    judging: common.CompilerGroup,
    out: shared.OutOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Check a wheel's kernels on this cluster's GPUs, then measure it against vLLM on the published test."""
    from warpsmith.cli.compare_text import show
    from warpsmith.cli.export_plugin import export_plugin
    from warpsmith.cli.screen import Screen
    from warpsmith.serving import headline as test

    if wheel and (target or judging.gpu):
        raise InputError("--target and --gpu say what to export, so they cannot go with --wheel")
    tp = test.opened(wheel, tp).manifest.deployment.tp if wheel else tp or _TP
    cluster, out = test.Cluster.found(tp, launcher, head), out or common.new_folder("headline")
    if not wheel:
        wheel, _ = export_plugin(
            out,
            tp=tp,
            drafts=test.DRAFTS,
            model_config=config if (config := Path(checkpoint, "config.json")).is_file() else None,
            target=target or (),
            backend="latency_specialized",
            allow_estimated=True,  # the kit comes next
            judging=replace(judging, estimate=True, gpu=judging.gpu or cluster.gpu),
            as_json=as_json,
        )
    with Screen(as_json) as screen:
        screen.status("running the kit")
        cases = test.check(test.opened(wheel, tp), cluster, out, screen.progress)
        screen.say(f"The kit passed on {cluster.card['name']} at TP{tp}: {cases} cases of {wheel.name}", "green")
        arguments = [checkpoint, *(vllm_arguments or ())]
        outcome = test.measure(wheel, cluster, out, arguments, server, repeats, screen.status)
    show(screen, outcome.report, outcome.folder)
    if outcome.error:
        screen.error(outcome.error)
    if as_json:
        facts = {"wheel": str(wheel.resolve()), "kit_cases": cases}
        common.emit(json.dumps(json.loads(outcome.to_json()) | facts))
    raise typer.Exit(1 if outcome.error else 0)
