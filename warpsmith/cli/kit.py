import contextlib
import json
import statistics
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warpsmith.cli import common
from warpsmith.files import read_text, require_writable, write_atomically
from warpsmith.hardware import gpu_for_card
from warpsmith.targets.target import find_target

if TYPE_CHECKING:
    from warpsmith.cli.terminal import Terminal
    from warpsmith.runs.kit_results import Results


def kit(
    run_dir: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="Measure this run's best candidates.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path("kit"),
    results: Annotated[Path | None, typer.Option("--import", metavar="FILE", help="Take a kit's results back.")] = None,
    target: Annotated[list[str] | None, typer.Option(help="Without RUN; repeatable. Default: those for vLLM.")] = None,
    spread: Annotated[int, typer.Option(min=0, help="Without RUN: other tile configurations of each kernel.")] = 4,
    top: Annotated[int, typer.Option(min=1, help="With RUN: candidates to measure, besides its start.")] = 4,
    *,
    judging: common.CompilerGroup,
    as_json: common.JsonOption = False,
) -> None:
    """Write a folder that measures kernels on an offline GPU node, or import its results."""
    from warpsmith.cli.terminal import Terminal
    from warpsmith.runs.kit import built_in_contenders, run_contenders, write_kit
    from warpsmith.runs.store import Run
    from warpsmith.targets.registry import default_model

    if results:
        raise typer.Exit(_import(results, run_dir, Terminal(as_json), as_json))
    require_writable(out)
    with Run(run_dir) if run_dir else contextlib.nullcontext() as run, Terminal(as_json) as terminal:
        options = replace(judging, gpu=judging.gpu or (run.header.gpu if run else None), estimate=True).resolve()
        terminal.status(f"building a kit for {options.gpu.name}")
        if run:
            write_kit(
                out, options, [run.target], lambda evaluator: run_contenders(run, evaluator, top), terminal.say, run
            )
        else:
            targets = [find_target(name) for name in target or default_model().kit_targets]
            write_kit(out, options, targets, lambda evaluator: built_in_contenders(evaluator, spread), terminal.say)
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    terminal.say(f"Wrote {out} ({size / 1e6:.1f} MB). On a {options.gpu.name} node, run: python {out.name}/run.py")
    if as_json:
        common.emit(json.dumps({"kit": str(out.resolve()), "gpu": options.gpu.name, "bytes": size}))


def _import(path: Path, run_dir: Path | None, terminal: "Terminal", as_json: bool) -> int:
    from warpsmith.runs.kit_results import import_into_run, read_results
    from warpsmith.runs.store import Run

    results, best = read_results(path), None
    home = run_dir or Path(results.run["folder"] if results.run else "runs")
    if run_dir or results.run:
        with Run(home) as run:
            import_into_run(run, results)
            best = run.best.id if run.best else None
    write_atomically(stored := home / "measurements" / results.file_name, read_text(path))
    _show(terminal, results)
    calibration = _recalibrate(terminal, results)
    terminal.say(f"\nStored as {stored}." + (f" The run's best is {best}." if best else ""))
    if as_json:
        ranking = [
            {
                "target": s.target,
                "name": s.name,
                "us": s.us,
                "problems": s.problems,
                "timings": [t.model_dump() for t in s.timings],
            }
            for s in results.standings
        ]
        facts = {"source": "measured", "card": results.card, "ceilings": results.ceilings, "notes": results.notes}
        facts |= {
            "emulator": results.emulator,
            "estimates": {"errors": results.model_errors, **results.ranking._asdict()},
        }
        common.emit(
            json.dumps({**facts, "ranking": ranking, "best": best, "stored": str(stored), "calibration": calibration})
        )
    return int(any(standing.us is None for standing in results.standings))


def _recalibrate(terminal: "Terminal", results: "Results") -> str | None:
    from warpsmith.evaluators.timing.calibration import recalibrate

    if errors := results.model_errors:
        median, worst = statistics.median(map(abs, errors)), max(errors, key=abs)
        terminal.say(
            f"\nThe kit's {len(errors)} estimates were off by a median of {median:.0%}, and {worst:+.0%} at worst."
        )
    if (ranking := results.ranking).pairs:
        terminal.say(
            f"They put {ranking.in_order} of {ranking.pairs} pairs in the measured order. Choosing by them would have "
            f"lost {ranking.worst_loss:.0%} at worst."
        )
    gpu = gpu_for_card(results.card)
    try:
        path = recalibrate(gpu, results.ceilings, results.card["name"], results.date)
    except (KeyError, ValueError) as error:
        why = "the kit measured no ceilings" if isinstance(error, KeyError) else error
        terminal.say(f"The timing model is not recalibrated: {why}", "yellow")
        return None
    terminal.say(f"From this folder, estimates for {gpu.name} now use the card's ceilings. Remove {path} to undo that.")
    return str(path)


def _show(terminal: "Terminal", results: "Results") -> None:
    from warpsmith.evaluators.feedback import format_time

    where = f"measured on {results.card['name']}"
    terminal.table(f"Ceilings, {where}", ["quantity", "value"], [[k, f"{v:.4g}"] for k, v in results.ceilings.items()])
    rows = [
        [s.target, s.name, f"{s.us:.2f}" if s.us else "fails" if s.problems else "incomplete"]
        for s in results.standings
    ]
    terminal.table(f"Ranking, in us {where} (geometric means)", ["target", "kernel", "time"], rows)
    for standing in results.standings:
        torch = [t.baselines.get("torch.compile") for t in standing.timings]
        if any(torch) or standing is next(s for s in results.standings if s.target == standing.target):
            rows = [
                [t.case, format_time(t), f"{other:.2f}" if other else "", f"{t.floor_us:.2f}"]
                for t, other in zip(standing.timings, torch, strict=True)
            ]
            terminal.table(
                f"{standing.target}, {standing.name}, in us {where}", ["case", "time", "torch.compile", "floor"], rows
            )
    for name, found in results.emulator.items():
        if "forms" in found:
            alike = found["forms"] - len(found["differences"])
            terminal.say(f"\nThe emulator and the card agree on {alike} of {found['forms']} forms of arithmetic.")
        else:
            gap = f"the largest gap is {found['largest_gap']:.2g} of the largest value"
            terminal.say(f"{name}: {found['identical']:.1%} of their outputs are identical, and {gap}.")
    for note in results.notes:
        terminal.say(note, "yellow")
