"""What runs inside the sandbox: import the candidate, compile its launcher, record it twice."""

import importlib.util
import inspect
import re
import sys
import traceback
from collections import namedtuple
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import cutlass

from warpsmith.bundle import call_chains
from warpsmith.bundle.format import launch_to_json
from warpsmith.bundle.recorder import Recorder, pointer
from warpsmith.bundle.relocate import fake_values, relocated
from warpsmith.errors import CandidateError, unknown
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
    module = _load("kernel", path)
    if not callable(launcher := getattr(module, "launch", None)):
        raise CandidateError("kernel.py must define `launch`, a @cute.jit function")

    buffers, scalars = request["buffers"], request["scalars"]
    config = namedtuple("Config", request["constants"])(**request["constants"])
    *names, last = list(inspect.signature(launcher).parameters) or [""]
    if last != "stream":
        raise CandidateError("the last parameter of `launch` must be `stream`")
    for name in names:
        if name not in (offered := [*buffers, *scalars, "buffers", "cfg"]):
            raise CandidateError(unknown("parameter of `launch`", name, offered))

    everything = namedtuple("Buffers", [*buffers, *scalars], rename=True)  # type: ignore[misc]

    def argument(name: str, values: dict[str, int]) -> Any:
        if name == "cfg":
            return config
        if name == "buffers" and name not in values:
            return everything(*(argument(each, values) for each in values))
        return pointer(buffers[name], values[name]) if name in buffers else cutlass.Int64(values[name])

    values = [fake_values(list(buffers), scalars, attempt) for attempt in range(2)]
    arguments = [[argument(name, fakes) for name in names] for fakes in values]
    with call_chains.numbered_chains() as chains:
        recorder = Recorder(launcher, arguments[0], request["arch"], sms=request["constants"].get("sms", 0))
    launches = relocated([recorder.record(each) for each in arguments], values)
    ptx = re.sub(r'(\.file\s+\d+\s+")([^"]*)', lambda match: match[1] + _short(Path(match[2]), path), recorder.ptx)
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
