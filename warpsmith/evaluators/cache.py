"""A store of results by the hash of all that they depend on. Losing it, or any entry, costs only time."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

from warpsmith.files import digest, write_atomically


@cache
def code_version(*parts: str) -> str:
    """A hash of these files and folders of warpsmith, and of the tools that they drive."""
    root = Path(__file__).parents[1]
    files = [
        file
        for part in parts
        for file in ([root / part] if part.endswith(".py") else sorted((root / part).rglob("*.py")))
    ]
    if "emulator" in parts and (core := importlib.util.find_spec("warpsmith.emulator._core")):
        files.append(Path(str(core.origin)))
    tools = [importlib.metadata.version(name) for name in ("nvidia-cutlass-dsl", "nvidia-cuda-nvcc", "torch")]
    return digest(tools, *(file.read_bytes() for file in files))


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def has(self, key: str) -> bool:
        """It may still turn out to be damaged."""
        return (self._folder / key[:2] / key[2:]).exists()

    def get(self, key: str, make: Callable[[], bytes]) -> bytes:
        """The stored value, or a new one. Threads that ask for one key share one call of `make`."""
        path = self._folder / key[:2] / key[2:]
        with self._locks[key]:
            with contextlib.suppress(OSError):
                stored = path.read_bytes()
                if hashlib.sha256(stored[32:]).digest() == stored[:32]:
                    return stored[32:]
            value = make()
            with contextlib.suppress(OSError):
                write_atomically(path, hashlib.sha256(value).digest() + value, durable=False)
            return value
