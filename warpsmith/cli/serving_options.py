"""Options of the commands about a user's servers: `compare`, `draft` and `cost`."""

from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.cli.groups import Group
from warpsmith.serving.ab.options import ServerOptions

PromptsOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Your prompts: JSON lines, or a .txt file.")]
TraceOption = Annotated[Path | None, typer.Option(metavar="FILE", help="Your agents' turns, as lengths and pauses.")]
OutputTokensOption = Annotated[int | None, typer.Option(min=2, help="Of a request; an agent's mean.")]
TasksOption = Annotated[int | None, typer.Option(min=1, max=100_000, help="Requests, or agents' tasks, in a run.")]
GpusOption = Annotated[int | None, typer.Option(min=1, help="How many GPUs that side holds.")]
OutOption = Annotated[
    Path | None, typer.Option(metavar="DIR", help="An existing one goes on. Default: a new one in runs/.")
]


def _server(
    model: Annotated[str | None, typer.Option(help="The served name. Default: the only one listed.")] = None,
    key_env: Annotated[
        str | None, typer.Option(metavar="NAME", help="The variable that holds the server's key. Default: send none.")
    ] = None,
    timeout: Annotated[float, typer.Option(min=0.01, help="Seconds for one request.")] = ServerOptions.timeout,
    start_timeout: Annotated[
        float, typer.Option(min=0.01, help="Seconds for a launched server to come up.")
    ] = ServerOptions.start_timeout,
    host: Annotated[str, typer.Option(help="Where a launched server answers.")] = ServerOptions.host,
    bench_arg: Annotated[
        list[str] | None,
        typer.Option(metavar="ARG", help="For `vllm bench serve`, as in --bench-arg=--trust-remote-code."),
    ] = None,
) -> ServerOptions:
    common.require_finite(timeout=timeout, start_timeout=start_timeout)
    return ServerOptions(None, model, key_env, timeout, start_timeout, host, bench_arg or ())


ServerGroup = Annotated[ServerOptions, Group(_server)]
