"""Locks between warpsmith's commands. The system releases one when its holder dies.

They lock descriptors that we open: filelock's FileLock cannot take a folder, and some of its versions empty the file.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from filelock import lock_descriptor

from warpsmith.errors import InputError
from warpsmith.files import require_writable


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Makes the folder, and keeps other commands out of it."""
    require_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        if not lock_descriptor(descriptor, blocking=False):
            raise InputError(f"another warpsmith command is using {folder}")
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def in_turn(lock_file: Path) -> Iterator[None]:
    """Waits until no other command or thread holds that file."""
    with lock_file.open("a") as file:
        lock_descriptor(file.fileno(), poll_interval=0.005)
        yield
