"""What runs inside the sandbox: import the candidate, compile its launcher, trace its launches."""

import importlib.util
import re
import sys
import traceback
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from warpsmith.bundle import call_chains
from warpsmith.bundle.arguments import Arguments
from warpsmith.bundle.format import launch_to_json
from warpsmith.bundle.host_trace import traced_launches
from warpsmith.bundle.recorder import Compiled
from warpsmith.errors import CandidateError
from warpsmith.sources import Sources, is_package, path_of

_LIBRARY = "warpsmith.kernels"


def build(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    path = folder / "kernel.py"
    path.write_text(request["source"], encoding="utf-8")
    try:
        return _build(request, path)
    except MemoryError:
        return {"error": f"the kernel's Python ran out of memory; the limit is {request['memory_bytes'] >> 20} MB"}
    except BaseException as error:  # the candidate may raise SystemExit too
        return {"error": _describe(error, path)}


def _load(name: str, path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _supply(modules: Sources, folder: Path) -> None:
    """Imports of these get the given texts. The device library is imported anew if one of them is a part of it."""
    for name, source in modules.items():
        (folder / path_of(name)).parent.mkdir(parents=True, exist_ok=True)
        (folder / path_of(name)).write_text(source, encoding="utf-8")
    if is_package(_LIBRARY, modules):
        for name in [name for name in sys.modules if name.startswith(f"{_LIBRARY}.")]:
            del sys.modules[name]
            vars(sys.modules[_LIBRARY]).pop(name.split(".")[2], None)

    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        if name in modules:
            return importlib.util.spec_from_file_location(name, folder / path_of(name))
        return ModuleSpec(name, None, is_package=True) if is_package(name, modules) else None

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def _build(request: dict[str, Any], path: Path) -> dict[str, Any]:
    _supply(request.get("modules", {}), path.parent / "imports")
    given = Arguments(_load("kernel", path), request)
    with call_chains.numbered_chains() as chains:
        compiled = Compiled(given.launcher, given.values, request["arch"], sms=request["constants"].get("sms", 0))
    launches = traced_launches(compiled, given.inputs, request["buffers"])
    ptx = re.sub(r'(\.file\s+\d+\s+")([^"]*)', lambda match: match[1] + _short(Path(match[2]), path), compiled.ptx)
    ptx += call_chains.comments(chains, ptx, lambda file: _short(file, path))
    return {"ptx": ptx, "launches": [launch_to_json(launch) for launch in launches]}


def _short(file: Path, candidate: Path) -> str:
    """No path of this machine stays. Another target's kernel keeps its folder, to tell it from the candidate."""
    is_other_kernel = file.name == candidate.name and file.parent.name not in ("", candidate.parent.name)
    return f"{file.parent.name}/{file.name}" if is_other_kernel else file.name


def _describe(error: BaseException, path: Path) -> str:
    """The error, with the lines of kernel.py that led to it and none of the DSL's own."""
    if isinstance(error, CandidateError):
        return str(error)
    if isinstance(error, SyntaxError):
        return f"kernel.py:{error.lineno}: {type(error).__name__}: {error.msg}\n    {(error.text or '').strip()}"
    lines: dict[str, None] = {}
    cause: BaseException | None = error
    for _ in range(8):
        if cause is None:
            break
        for frame in traceback.extract_tb(cause.__traceback__):
            if frame.filename == str(path):
                lines[f"kernel.py:{frame.lineno}: {frame.line}"] = None
        cause = cause.__cause__ or cause.__context__
    return "\n".join([f"{type(error).__name__}: {str(error).strip()[:2500]}", *list(lines)[-4:]])
