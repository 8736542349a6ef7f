"""A run's own copy of what its kernels and its contract import, so that an upgrade changes none of them."""

from collections.abc import Mapping
from pathlib import Path

from warpsmith.errors import InputError
from warpsmith.files import digest, read_text, write_atomically
from warpsmith.targets.library import Library

FOLDER = "library"
Hashes = Mapping[str, str]
"""By path in FOLDER. The ledger has them, and a file that it does not name is no part of the run."""


def read(run_folder: Path, hashes: Hashes) -> Library:
    files = {path: read_text(run_folder / FOLDER / path) for path in hashes}
    for path, text in files.items():
        if digest(text) != hashes[path]:
            raise InputError(f"{run_folder / FOLDER / path} was edited after the run began")
    return Library.from_files(files)


def extend(run_folder: Path, hashes: Hashes, library: Library) -> dict[str, str]:
    """Writes the files that `hashes` lacks, and gives theirs."""
    new = {path: text for path, text in library.files().items() if path not in hashes}
    for path, text in new.items():
        write_atomically(run_folder / FOLDER / path, text)
    return {path: digest(text) for path, text in new.items()}
