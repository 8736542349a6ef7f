import contextlib
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warpsmith.cli import common
from warpsmith.cli import serving_options as shared
from warpsmith.errors import InputError, unknown
from warpsmith.files import held, write_atomically

if TYPE_CHECKING:
    from warpsmith.serving.ab.launcher import Command
    from warpsmith.serving.ab.loads import Preset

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
    repeats: Annotated[int, typer.Option(min=1, max=999, help="Runs of each load on each side.")] = 3,
    concurrency: Annotated[str | None, typer.Option(metavar="1,8", help="Users; each count is a load.")] = None,
    input_tokens: Annotated[int | None, typer.Option(min=1, help="Of a request; an agent's prefix.")] = None,
    output_tokens: shared.OutputTokensOption = None,
    tasks: shared.TasksOption = None,
    turns: Annotated[int, typer.Option(min=1, max=1000, help="Of an agent's task.")] = 8,
    pause_seconds: Annotated[float, typer.Option(min=0, help="The mean time of an agent's tools.")] = 2,
    temperature: Annotated[float, typer.Option(min=0)] = 0,
    seed: Annotated[int, typer.Option(min=0, max=10**6, help="Of synthetic prompts.")] = 0,
    max_failures: Annotated[float, typer.Option(min=0, max=1, help="The share of requests that may fail.")] = 0,
    quality_prompts: Annotated[
        int, typer.Option(min=1, max=10_000, help="That each side answers for the quality gate; one a user at least.")
    ] = 16,
    skip_quality: Annotated[
        bool, typer.Option("--skip-quality", help="For sides that are not meant to answer alike. The report says so.")
    ] = False,
    baseline_gpus: Annotated[int | None, typer.Option(min=1)] = None,
    candidate_gpus: Annotated[int | None, typer.Option(min=1)] = None,
    fact: Annotated[
        list[str] | None, typer.Option(metavar="[SIDE.]NAME=VALUE", help="For the record, such as gpu=GB300.")
    ] = None,
    model: shared.ModelOption = None,
    candidate_model: Annotated[str | None, typer.Option(help="If it differs.")] = None,
    key_env: shared.KeyOption = None,
    candidate_key_env: Annotated[str | None, typer.Option(metavar="NAME", help="If it differs.")] = None,
    timeout: shared.TimeoutOption = 600,
    start_timeout: shared.StartTimeoutOption = 3600,
    host: shared.HostOption = "127.0.0.1",
    bench_arg: shared.BenchArgumentOption = None,
    out: shared.OutOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Measure two deployments against each other, in alternating runs."""
    common.require_finite(**locals())

    from warpsmith.cli.compare_text import show
    from warpsmith.cli.screen import Screen
    from warpsmith.connections import read_key
    from warpsmith.serving.ab import saved
    from warpsmith.serving.ab.endpoint import Endpoint, is_address
    from warpsmith.serving.ab.launcher import Launch
    from warpsmith.serving.ab.loads import Wishes, workloads
    from warpsmith.serving.ab.report import report, unmet_preset
    from warpsmith.serving.ab.results import ROLES
    from warpsmith.serving.ab.runner import Runner, Side, alternate

    if scorer and not prompts:
        raise InputError("--scorer needs --prompts")
    users = common.whole_numbers("--concurrency", concurrency, 1000) if concurrency else ()
    wishes = Wishes(
        preset, prompts, trace, users, input_tokens, output_tokens, tasks, turns, pause_seconds, temperature, seed
    )
    told = _facts(fact or [], baseline_gpus, candidate_gpus)
    given = {"baseline": baseline, "candidate": candidate or ""}
    results = dict(zip(ROLES, saved.read_pair(Path(baseline)), strict=True)) if candidate is None else {}
    results = results or {role: saved.read_result(Path(text)) for role, text in given.items() if _is_file(text)}
    for role, result in results.items():
        result.facts = result.facts.model_copy(update=told[role])
    own = {"baseline": (model, key_env), "candidate": (candidate_model or model, candidate_key_env or key_env)}
    sides = {}
    for role in (role for role in ROLES if role not in results):
        text, endpoint = given[role], Endpoint(given[role], read_key(own[role][1]), own[role][0], timeout)
        name, command = (role, None) if is_address(text) else _command(role, text, serve, wishes.defaults)
        launch = Launch(command, host, start_timeout) if command else None
        asked = 0 if skip_quality else quality_prompts
        sides[role] = Side(name, endpoint, launch, told[role], tuple(bench_arg or ()), asked)

    folder, stopped = out or (common.new_folder("compare") if sides else None), ""
    loads = workloads(wishes) if sides else []
    with held(folder) if folder else contextlib.nullcontext(), Screen(as_json) as screen:
        if folder:
            paths = {role: folder / f"{role}.json" for role in ROLES}
            runners = {role: Runner(side, loads, paths[role], screen.status) for role, side in sides.items()}
            for role, result in results.items():
                if paths[role].exists() and saved.read_result(paths[role]).runs not in ([], result.runs):
                    raise InputError(f"{paths[role]} holds other runs; choose another --out")
            for runner in runners.values():
                runner.check()
            results |= {role: runner.result for role, runner in runners.items()}
            for role, result in results.items():
                result.save(paths[role])
            try:
                alternate(list(runners.values()), repeats)
                for runner in runners.values() if scorer else ():
                    runner.score(str(scorer))
            except InputError as error:
                stopped = str(error)
            except KeyboardInterrupt:
                stopped = "interrupted"
        if results["baseline"].name == results["candidate"].name:
            results = {role: result.model_copy(update={"name": role}) for role, result in results.items()}
        found = report(results["baseline"], results["candidate"])
        found.notes += [note for role in sides for note in unmet_preset(results[role], wishes)]
        if stopped and folder:
            stopped += (
                f"\nThe finished runs are kept. To go on, repeat the command with --out {shlex.quote(str(folder))}"
            )
        problem = stopped or found.failures(max_failures)
        value = {**found.model_dump(mode="json"), "folder": folder and str(folder.resolve()), "error": problem or None}
        if folder:
            write_atomically(folder / "comparison.json", json.dumps(value, indent=1))
    show(screen, found, folder)
    if problem:
        screen.error(problem)
    if as_json:
        common.emit(json.dumps(value))
    raise typer.Exit(1 if problem else 0)


def _is_file(text: str) -> bool:
    from warpsmith.serving.ab.endpoint import is_address

    with contextlib.suppress(OSError):  # too long for a path
        return not is_address(text) and (Path(text).is_file() or (text.lower().endswith(".json") and " -" not in text))
    return False


def _command(role: str, text: str, serve: str | None, preset: "Preset") -> tuple[str, "Command"]:
    from warpsmith.serving.ab.facts import SPECULATIVE
    from warpsmith.serving.ab.launcher import BACKENDS, DSPARK, Command

    if (name := text.strip().lower()) not in BACKENDS:
        if len(text.split()) == 1:
            raise InputError(f"{unknown('side', text, BACKENDS)} (or give an http:// address, a command or a file)")
        return role, Command(text)
    if not serve:
        raise InputError(f"{name} needs the line that starts your server: --serve 'vllm serve MODEL -tp 16 ...'")
    command = Command(serve).merged(BACKENDS[name], "--additional-config")
    if preset.drafts:
        synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": preset.acceptance_length}
        wanted = (command.json_flag(*SPECULATIVE) or DSPARK) | {"num_speculative_tokens": preset.drafts, **synthetic}
        command = command.merged(wanted, *SPECULATIVE)
    return name, command


def _facts(given: list[str], baseline_gpus: int | None, candidate_gpus: int | None) -> dict[str, dict[str, Any]]:
    import pydantic

    from warpsmith.schema import explain
    from warpsmith.serving.ab.results import Facts

    told: dict[str, dict[str, Any]] = {"baseline": {"gpus": baseline_gpus}, "candidate": {"gpus": candidate_gpus}}
    for text in given:
        key, _, value = (part.strip() for part in text.partition("="))
        role, _, name = key.lower().rpartition(".")
        if role and role not in told:
            raise InputError(f"--fact {text!r}: {unknown('side', role, told)}")
        for each in [role] if role else told:
            told[each][name] = value or None
        if not value:
            raise InputError(f"--fact {text!r} needs a value, as in gpu=GB300")
    try:
        return {role: Facts(**own).model_dump(exclude_unset=True, exclude_none=True) for role, own in told.items()}
    except pydantic.ValidationError as error:
        raise InputError(f"--fact: {explain(error, Facts)[0]}") from None
