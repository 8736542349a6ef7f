from dataclasses import replace
from typing import Annotated, Any

import typer

from warpsmith.cli import common
from warpsmith.cli import serving_options as shared
from warpsmith.errors import InputError, unknown
from warpsmith.serving.ab.options import QUALITY_PROMPTS, REPEATS, LoadOptions

_SIDE = "An address, a launch command, a saved result, or with --serve: stock, latency_specialized or ours."


def compare(
    baseline: Annotated[str, typer.Argument(help=_SIDE)],
    candidate: Annotated[
        str | None, typer.Argument(help="Likewise. Without it, BASELINE is the folder of an earlier comparison.")
    ] = None,
    serve: Annotated[str | None, typer.Option(metavar="COMMAND", help="The `vllm serve` line of named sides.")] = None,
    preset: Annotated[str | None, typer.Option(metavar="headline|batch|agent", help="Default: headline.")] = None,
    prompts: shared.PromptsOption = None,
    trace: shared.TraceOption = None,
    scorer: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="Reads a prompt's line with its output; exits 0 or 1.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=999, help="Runs of each load on each side.")] = REPEATS,
    concurrency: Annotated[str | None, typer.Option(metavar="1,8", help="Users; each count is a load.")] = None,
    input_tokens: Annotated[int | None, typer.Option(min=1, help="Of a request; an agent's prefix.")] = None,
    output_tokens: shared.OutputTokensOption = None,
    tasks: shared.TasksOption = None,
    turns: Annotated[int, typer.Option(min=1, max=1000, help="Of an agent's task.")] = LoadOptions.turns,
    pause_seconds: Annotated[
        float, typer.Option(min=0, help="The mean time of an agent's tools.")
    ] = LoadOptions.pause_seconds,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    seed: Annotated[int, typer.Option(min=0, max=10**6, help="Of synthetic prompts.")] = 0,
    max_failures: Annotated[float, typer.Option(min=0, max=1, help="The share of requests that may fail.")] = 0,
    quality_prompts: Annotated[
        int, typer.Option(min=1, max=10_000, help="That each side answers for the quality gate; one a user at least.")
    ] = QUALITY_PROMPTS,
    skip_quality: Annotated[
        bool, typer.Option("--skip-quality", help="For sides that are not meant to answer alike. The report says so.")
    ] = False,
    baseline_gpus: shared.GpusOption = None,
    candidate_gpus: shared.GpusOption = None,
    fact: Annotated[
        list[str] | None, typer.Option(metavar="[SIDE.]NAME=VALUE", help="For the record, such as gpu=GB300.")
    ] = None,
    *,
    server: shared.ServerGroup,
    candidate_model: Annotated[str | None, typer.Option(help="If it differs from --model.")] = None,
    candidate_key_env: Annotated[str | None, typer.Option(metavar="NAME", help="If it differs from --key-env.")] = None,
    out: shared.OutOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Measure two deployments against each other, in alternating runs."""
    common.require_finite(**locals())

    from warpsmith.cli.compare_text import show
    from warpsmith.cli.screen import Screen
    from warpsmith.serving import compare as serving
    from warpsmith.serving.ab.sides import is_saved

    load = LoadOptions(
        preset=preset,
        prompts=prompts,
        trace=trace,
        concurrency=common.whole_numbers("--concurrency", concurrency, 1000) if concurrency else (),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        tasks=tasks,
        turns=turns,
        pause_seconds=pause_seconds,
        temperature=temperature,
        seed=seed,
    )
    server = replace(server, serve=serve)
    other = replace(server, model=candidate_model or server.model, key_env=candidate_key_env or server.key_env)
    facts = _facts(fact or [], baseline_gpus, candidate_gpus)
    measures = candidate is not None and not (is_saved(baseline) and is_saved(candidate))
    with Screen(as_json) as screen:
        outcome = serving.compare(
            baseline,
            candidate,
            out=out or (common.new_folder("compare") if measures else None),
            load=load,
            server=server,
            candidate_server=other,
            baseline_facts=facts["baseline"],
            candidate_facts=facts["candidate"],
            repeats=repeats,
            quality_prompts=0 if skip_quality else quality_prompts,
            scorer=scorer,
            max_failures=max_failures,
            on_status=screen.status,
        )
    show(screen, outcome.report, outcome.folder)
    if outcome.error:
        screen.error(outcome.error)
    if as_json:
        common.emit(outcome.to_json())
    raise typer.Exit(1 if outcome.error else 0)


def _facts(given: list[str], baseline_gpus: int | None, candidate_gpus: int | None) -> dict[str, dict[str, Any]]:
    facts: dict[str, dict[str, Any]] = {"baseline": {"gpus": baseline_gpus}, "candidate": {"gpus": candidate_gpus}}
    for text in given:
        key, _, value = (part.strip() for part in text.partition("="))
        role, _, name = key.lower().rpartition(".")
        if role and role not in facts:
            raise InputError(f"--fact {text!r}: {unknown('side', role, facts)}")
        if not value:
            raise InputError(f"--fact {text!r} needs a value, as in gpu=GB300")
        for each in [role] if role else facts:
            facts[each][name] = value
    return facts
