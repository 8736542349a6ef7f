"""Python modules held as text, so that a kernel or a contract can travel with all that it imports."""

import ast
import builtins
import gc
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

from warpsmith.files import digest, read_text, write_atomically

Sources = Mapping[str, str]
"""By module name."""
_PARSING = threading.Lock()


def parse(source: str) -> ast.Module:
    """`ast.parse` for any thread. In Python 3.11 it fails if a garbage collection lets a second thread parse."""
    with _PARSING:
        gc.disable()
        try:
            return ast.parse(source)
        finally:
            gc.enable()


def path_of(module: str) -> str:
    return module.replace(".", "/") + ".py"


def module_at(path: str) -> str:
    return ".".join(PurePosixPath(path).with_suffix("").parts)


def read_sources(folder: Path) -> dict[str, str]:
    return {module_at(file.relative_to(folder).as_posix()): read_text(file) for file in sorted(folder.rglob("*.py"))}


def write_sources(folder: Path, sources: Sources) -> None:
    for module, source in sources.items():
        write_atomically(folder / path_of(module), source)


def is_package(name: str, sources: Sources) -> bool:
    return any(module.startswith(f"{name}.") for module in sources)


def imported_by(source: str, find: Callable[[str], str | None]) -> dict[str, str]:
    """The modules that `source` imports, directly or not, as far as `find` knows them."""
    found: dict[str, str] = {}
    pending = list(named_in(source))
    while pending:
        if (name := pending.pop()) not in found and (text := find(name)) is not None:
            found[name] = text
            pending += named_in(text)
    return dict(sorted(found.items()))


@lru_cache(maxsize=256)
def named_in(source: str) -> tuple[str, ...]:
    """`from a import b` names both a and a.b, as either may be the module. Bad source is the compiler's to refuse."""
    try:
        nodes = list(ast.walk(parse(source)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return tuple(names)


def run_module(name: str, source: str, file: str, sources: Sources) -> types.ModuleType:
    """Its imports of `sources` get those texts and not what is installed. No other module's imports change."""
    return _private_modules(tuple(sorted(sources.items()))).run(name, source, file)


class _PrivateModules:
    def __init__(self, sources: Sources) -> None:
        self._sources, self._loaded = sources, dict[str, types.ModuleType]()
        self._prefix = f"warpsmith_private_{digest(sources)[:16]}"

    def run(self, name: str, source: str, file: str) -> types.ModuleType:
        module = sys.modules[name] = types.ModuleType(name)  # torch.compile and dataclasses look it up there
        if self._sources:
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        exec(compile(source, file, "exec"), vars(module))
        return module

    def _module(self, name: str) -> Any:
        if name not in self._sources:
            return _Package(name, self._member)
        if name not in self._loaded:
            self._loaded[name] = self.run(f"{self._prefix}.{name}", self._sources[name], path_of(name))
        return self._loaded[name]

    def _holds(self, name: str) -> bool:
        return name in self._sources or is_package(name, self._sources)

    def _member(self, package: str, name: str) -> Any:
        if self._holds(f"{package}.{name}"):
            return self._module(f"{package}.{name}")
        return getattr(builtins.__import__(package, fromlist=[name]), name)

    def _import(
        self, name: str, scope: Any = None, local: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> Any:
        if level or not self._holds(name):
            return builtins.__import__(name, scope, local, fromlist or (), level)
        return self._module(name if fromlist else name.partition(".")[0])


class _Package:
    """A package of which some modules are private, and the others installed."""

    def __init__(self, name: str, member: Callable[[str, str], Any]) -> None:
        self.__name__, self.__member = name, member

    def __getattr__(self, name: str) -> Any:
        return self.__member(self.__name__, name)


@cache
def _private_modules(sources: tuple[tuple[str, str], ...]) -> _PrivateModules:
    return _PrivateModules(dict(sources))
