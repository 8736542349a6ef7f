"""The `warpsmith` command, and how errors become exit statuses."""

import contextlib
import io
import json
import os
import sys

import typer

from warpsmith.cli import (
    check,
    common,
    compare,
    cost,
    doctor,
    draft,
    evaluate,
    export,
    headline,
    hint,
    inspect,
    kit,
    mcp,
    new,
    optimize,
    regress,
    review,
    step,
    targets,
    tune,
)
from warpsmith.cli.groups import expanded
from warpsmith.errors import describe, exit_status

app = typer.Typer(
    help="Optimize CuTe DSL decode kernels with a language model, and check them on a CPU.",
    epilog="Exit status: 0 passed, 1 a gate failed or was incomplete, 2 bad usage or input, 3 a fault of ours.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    optimize.optimize,
    hint.hint,
    evaluate.evaluate,
    inspect.inspect,
    tune.tune,
    step.step,
    draft.draft,
    review.review,
    export.export,
    regress.regress,
    compare.compare,
    headline.headline,
    cost.cost,
    kit.kit,
    targets.targets,
    new.new,
    doctor.doctor,
    mcp.mcp,
):
    app.command()(expanded(command))
app.command(context_settings={"allow_interspersed_args": False})(check.check)  # what follows the script is its own


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a kernel may hold characters that the locale lacks
    try:
        with common.only_results_on_stdout() if "--json" in sys.argv else contextlib.nullcontext():
            app()
    except Exception as error:
        if os.environ.get("WARPSMITH_DEBUG"):
            raise
        message = describe(error)
        print(f"error: {message}", file=sys.stderr)
        if "--json" in sys.argv:
            print(json.dumps({"error": message}))
        sys.exit(exit_status(error))
