import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.errors import InputError
from warpsmith.files import read_text, require_writable, write_atomically
from warpsmith.targets.candidate import KERNEL, SPACE
from warpsmith.targets.target import CONTRACT

SCAFFOLD = Path(__file__).parent / "scaffold"


def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It may exist, but no file in it is replaced.")],
    as_json: common.JsonOption = False,
) -> None:
    """Start a target of your own, with a small kernel that passes."""
    names = KERNEL, CONTRACT, SPACE
    require_writable(folder)
    if present := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder} has {', '.join(present)} already; choose another folder")
    for name in names:
        write_atomically(folder / name, read_text(SCAFFOLD / name))
    if as_json:
        common.emit(json.dumps({"target": str(folder.resolve()), "files": names}))
    else:
        path = shlex.quote(str(folder) if "/" in str(folder) else f"./{folder}")  # it may be a built-in's name
        print(f"Wrote {', '.join(names)} to {folder}. Put your own kernel in, then: warpsmith evaluate {path}")
