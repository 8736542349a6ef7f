import json
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from warpsmith.cli import common
from warpsmith.errors import InputError
from warpsmith.files import read_text, require_writable, write_atomically
from warpsmith.targets.candidate import KERNEL, SPACE
from warpsmith.targets.target import CONTRACT

SCAFFOLD = Path(__file__).parent / "scaffold"
DRAFT = "contract.draft.py"


def new(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It may exist, but no file in it is replaced.")],
    origin: Annotated[
        str | None,
        typer.Option(
            "--from",
            metavar="FILE",
            help="A definition.json, or module.py:function. Its Python is run with your rights, as a contract's is.",
        ),
    ] = None,
    workloads: Annotated[Path | None, typer.Option(metavar="FILE", help="The definition's workload.jsonl.")] = None,
    arg: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=EXAMPLE", help="Of a function: 'x=bf16[rows, 4096]' or eps=1e-6; repeatable."),
    ] = None,
    axis: Annotated[
        list[str] | None, typer.Option(metavar="NAME=1..256", help="An axis's range, or its one size; repeatable.")
    ] = None,
    helpers: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Python that defines what a definition's reference lacks.")
    ] = None,
    as_json: common.JsonOption = False,
) -> None:
    """Start a target of your own: from a definition, from a torch function, or from a small kernel that passes."""
    if not origin and (workloads or arg or axis or helpers):
        raise InputError("--workloads, --arg, --axis and --helpers need --from")
    names = (CONTRACT,) if origin else (KERNEL, CONTRACT, SPACE)
    require_writable(folder)
    if present := [name for name in names if (folder / name).exists()]:
        raise InputError(f"{folder} has {', '.join(present)} already; choose another folder")
    path = shlex.quote(str(folder) if "/" in str(folder) else f"./{folder}")  # it may be a built-in's name
    if origin:
        notes = _imported(folder, origin, workloads, arg or [], axis or [], helpers or [])
        advice = (
            f"Add your {KERNEL} and run `warpsmith evaluate {path}`, "
            f"or have a model write it: warpsmith optimize {path} --model NAME"
        )
    else:
        notes, advice = [], f"Put your own kernel in, then: warpsmith evaluate {path}"
        for name in names:
            write_atomically(folder / name, read_text(SCAFFOLD / name))
    if as_json:
        common.emit(json.dumps({"target": str(folder.resolve()), "files": names, "notes": notes}))
    else:
        print(*(f"- {note}" for note in notes), f"Wrote {', '.join(names)} to {folder}. {advice}", sep="\n")


def _imported(
    folder: Path, origin: str, workloads: Path | None, examples: list[str], axes: list[str], helpers: list[Path]
) -> list[str]:
    """Returns what it assumed."""
    from warpsmith.contracts import captures
    from warpsmith.targets.importing.functions import axis_ranges, function_import
    from warpsmith.targets.importing.importer import Unfinished, definition_import

    module, _, function = origin.rpartition(":")
    if origin.endswith(".py"):
        raise InputError(f"name the function too: --from {origin}:FUNCTION")
    if module.endswith(".py"):
        if workloads or helpers:
            raise InputError(
                "--workloads and --helpers go with a definition. Describe a function with --arg and --axis"
            )
        job = function_import(Path(module).expanduser(), function, examples, axis_ranges(axes))
    elif examples:
        raise InputError("--arg goes with a function. Give a definition's values with --workloads")
    else:
        job = definition_import(Path(origin).expanduser(), workloads, helpers, axis_ranges(axes))
    print(f"Running the Python in {origin}. It is trusted, like a contract.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            draft = job.draft(Path(scratch))
        except InputError as error:
            if isinstance(error, Unfinished) and not (folder / DRAFT).exists():
                write_atomically(folder / DRAFT, error.source)
                raise InputError(
                    f"{origin}: {error}\nTo mend it by hand, rename {folder / DRAFT} to {CONTRACT}"
                ) from None
            raise InputError(f"{origin}: {error}") from None
        if taken := draft.captures.keys() & captures.files_in(folder):
            raise InputError(
                f"{folder / captures.FOLDER} has {min(taken)}{captures.SUFFIX} already; choose another folder"
            )
        captures.copy_to(folder, draft.captures)
    write_atomically(folder / CONTRACT, draft.source())
    return draft.notes
