import secrets
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warpsmith.cli import common
from warpsmith.files import write_atomically

if TYPE_CHECKING:
    from warpsmith.regress.compare import Comparison

_SET = "A run, an export, a folder of targets, a git REVISION[:FOLDER], built-in, or a saved serving result."


def regress(
    old_name: Annotated[str, typer.Argument(metavar="OLD", help=_SET)],
    new_name: Annotated[
        str | None, typer.Argument(metavar="NEW", help="Likewise. Without it, OLD is the folder of a `compare`.")
    ] = None,
    markdown: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as Markdown.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as JUnit XML.")] = None,
    tolerance: Annotated[float, typer.Option(min=0, max=100, help="Percent by which a case may be slower.")] = 1,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Default: a fresh one.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Judge the unchanged cases too.")] = False,
    *,
    judging: common.EvaluatorGroup,
    as_json: common.JsonOption = False,
) -> None:
    """Check in full what NEW changes and compare its times with OLD's, or gate a serving comparison."""
    from warpsmith.cli.terminal import Terminal
    from warpsmith.regress import report
    from warpsmith.regress.compare import common_gpu, compare, require_one_source
    from warpsmith.regress.kernel_sets import open_set

    common.require_finite(tolerance=tolerance)
    with tempfile.TemporaryDirectory() as scratch, Terminal(as_json) as terminal:
        if new_name is None or any(_is_serving_result(name) for name in (old_name, new_name)):
            comparison = _of_serving(old_name, new_name, tolerance / 100)
        else:
            old, new = open_set(old_name, Path(scratch, "old")), open_set(new_name, Path(scratch, "new"))
            options = replace(judging, gpu=common_gpu(old, new, judging.gpu)).resolve()
            require_one_source(old, new, options, judging.estimate)
            seed = secrets.randbits(32) if seed is None else seed
            comparison = compare(
                old, new, options, seed, tolerance / 100, terminal.status, terminal.progress, everything=everything
            )
    terminal.table(report.method(comparison), report.COLUMNS, report.table(comparison))
    for row in [row for row in comparison.cases if row.detail][:5]:
        terminal.say(f"\n{row.target}, {row.case}: {row.detail}")
    for note in comparison.notes:
        terminal.say(note, "yellow")
    terminal.say(f"\n{report.summary(comparison)}", "green" if comparison.verdict == "pass" else "red")
    if markdown:
        write_atomically(markdown, report.markdown(comparison))
    if junit:
        write_atomically(junit, report.junit(comparison))
    if as_json:
        common.emit(comparison.model_dump_json())
    raise typer.Exit(common.EXIT_STATUS[comparison.verdict])


def _is_serving_result(name: str) -> bool:
    return name.lower().endswith(".json") and Path(name).is_file()


def _of_serving(old: str, new: str | None, tolerance: float) -> "Comparison":
    from warpsmith.serving.ab import gate, saved

    results = (saved.read_result(Path(old)), saved.read_result(Path(new))) if new else saved.read_pair(Path(old))
    return gate.compare(*results, tolerance)
