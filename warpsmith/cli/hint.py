import json
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common


def hint(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN", help="It may be going on.")],
    text: Annotated[str, typer.Argument(help="Such as: try one block for each head.")],
    as_json: common.JsonOption = False,
) -> None:
    """Give the model a hint. Each attempt gets it with its next request."""
    from warpsmith.runs import hints
    from warpsmith.runs.store import Run

    with Run(run_dir, writable=False):
        hints.add(run_dir, text)
    common.emit(json.dumps({"hints": hints.read(run_dir)}) if as_json else "The hint is saved.")
