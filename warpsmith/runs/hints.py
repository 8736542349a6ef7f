"""The user's hints for the model. They have a log of their own, so one can be given while the run goes on."""

from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.runs.log import Log, append_shared

FILE, MAX_CHARACTERS = "hints.jsonl", 4000


def read(run_folder: Path) -> list[str]:
    return [record["text"] for record in Log(run_folder / FILE, writable=False).records]


def checked(text: str) -> str:
    if not 0 < len(text.strip()) <= MAX_CHARACTERS:
        raise InputError(f"a hint has from 1 to {MAX_CHARACTERS} characters")
    return text.strip()


def add(run_folder: Path, text: str) -> None:
    append_shared(run_folder / FILE, text=checked(text))
