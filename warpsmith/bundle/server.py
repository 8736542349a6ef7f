"""The warm compile server: it imports the DSL once, then forks a confined child for each request.

It is started by exec with an empty environment and never loads a reference, an input or a seed,
since its children inherit everything. Requests and replies are JSON lines on its standard streams.
"""

import contextlib
import functools
import gc
import importlib
import importlib.metadata
import json
import os
import select
import signal
import site
import sys
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import IO, Any, NoReturn

from warpsmith.bundle import job, sandbox
from warpsmith.bundle.format import MAX_MEMBER_BYTES

MAX_FOLDER_BYTES, MAX_FOLDER_FILES = 256 << 20, 1000
_WARM_UP = """
import cutlass.cute as cute

@cute.kernel
def fill(x):
    if cute.arch.thread_idx()[0] == 0:
        cute.make_tensor(x, cute.make_layout(1))[0] = 1.0

@cute.jit
def launch(x, stream):
    fill(x).launch(grid=(1, 1, 1), block=(32, 1, 1), stream=stream)
"""


def serve(preloaded: list[str], roots: list[str], hidden: list[str]) -> None:
    """Takes the fields of an Installation."""
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path += roots
    helpers = [Path(str(importlib.import_module(name).__file__)) for name in preloaded]
    del sys.path[len(sys.path) - len(roots) :]
    with tempfile.TemporaryDirectory() as folder:
        request = {"source": _WARM_UP, "buffers": {"x": "float32"}, "arch": "sm_90a"}
        request |= {"scalars": {}, "constants": {}, "layouts": {}}
        if error := job.build(request, Path(folder)).get("error"):
            sys.exit(f"the CuTe compiler does not work here: {error}")
    _installed_elsewhere()
    closed = {Path(folder).resolve() for folder in (str(Path(__file__).parents[1]), *hidden)}
    gc.freeze()  # or each child's collector would walk, and so copy, the whole heap
    gc.enable()
    for line in sys.stdin:
        try:
            reply = _run(json.loads(line), [*_libraries(closed), *helpers])
        except OSError as error:
            reply = {"fault": f"the compile server cannot work: {error}"}
        print(json.dumps(reply), file=replies, flush=True)


def _run(request: dict[str, Any], readable: list[Path]) -> dict[str, Any]:
    if request["confine"] and (missing := sandbox.missing_support()):  # so each child inherits libseccomp, loaded
        return {"fault": f"the sandbox could not be set up: {missing}"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as log:
        alive, child_end = os.pipe()
        pid = os.fork()
        if pid == 0:
            _child(request, Path(folder), readable, result, log, child_end)
        os.close(child_end)
        confined, status, breach = _watch(pid, alive, Path(folder), request["seconds"])
        os.close(alive)
        log.seek(max(0, log.seek(0, os.SEEK_END) - 4000))
        result.seek(0)
        output = log.read().decode(errors="replace").replace(folder + "/", "")
        if not confined:
            return {"fault": f"the sandbox could not be set up: {output}"}
        if breach:
            return {"error": breach}
        if status == -signal.SIGKILL:
            return {"fault": "the compiler was killed from outside, perhaps because the machine ran out of memory"}
        if status:
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return {"error": f"the compiler died on this kernel ({how})\n{output}".strip()}
        return {"result": result.read().decode(errors="replace").replace(folder + "/", ""), "output": output}


def _child(
    request: dict[str, Any], folder: Path, readable: list[Path], result: IO[bytes], log: IO[bytes], alive: int
) -> NoReturn:
    status = 1
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            if descriptor > 2 and descriptor not in (result.fileno(), alive):
                with contextlib.suppress(OSError):
                    os.close(descriptor)
        os.chdir(folder)
        tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
        sandbox.die_with_parent()
        sandbox.limit_resources(request["memory_bytes"], MAX_MEMBER_BYTES)
        if request["confine"]:
            sandbox.confine(readable, [*_package_folders(), *_installed_elsewhere()], folder)
        os.write(alive, b"!")
        result.write(json.dumps(job.build(request, folder)).encode())
        result.flush()
        status = 0
    except BaseException as error:
        print(repr(error), file=sys.stderr)
    finally:
        with contextlib.suppress(BaseException):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _watch(pid: int, alive: int, folder: Path, seconds: float) -> tuple[bool, int, str | None]:
    """Waits for the child. Returns whether it was confined, its exit code, and the limit that it broke."""
    confined = bool(os.read(alive, 1))
    deadline = time.monotonic() + seconds
    while True:
        done, status = os.waitpid(pid, os.WNOHANG)
        if done:
            return confined, os.waitstatus_to_exitcode(status), None
        breach = None
        if time.monotonic() > deadline:
            breach = f"the kernel's Python did not finish in {seconds:g} s: an endless loop, or too much unrolling"
        elif _too_full(folder):
            breach = f"the kernel's Python wrote more than {MAX_FOLDER_BYTES >> 20} MB or {MAX_FOLDER_FILES} files"
        if breach:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            return confined, 0, breach
        if select.select([alive], [], [], 0.1)[0]:  # its end of the pipe closes when it exits
            time.sleep(0.002)


def _too_full(folder: Path) -> bool:
    total = 0
    with contextlib.suppress(OSError):
        for count, path in enumerate(folder.rglob("*")):
            total += path.lstat().st_size
            if count > MAX_FOLDER_FILES or total > MAX_FOLDER_BYTES:
                return True
    return False


def _package_folders() -> list[Path]:
    standard = sysconfig.get_path("stdlib")
    folders = (standard, *site.getsitepackages(), *sys.path)
    return [Path(folder) for folder in folders if Path(folder).name.endswith("-packages") or folder == standard]


@functools.cache
def _installed_elsewhere() -> dict[Path, set[Path]]:
    """By folder of $PYTHONPATH, what pip put there. The rest of such a folder may be anything of the user's."""
    found: dict[Path, set[Path]] = {}
    for folder in set(map(Path, sys.path)) - set(_package_folders()):
        for package in importlib.metadata.distributions(path=[str(folder)]):
            files = package.files or () if package.read_text("RECORD") else ()
            found.setdefault(folder, set()).update(folder / file.parts[0] for file in files if file.parts[0] != "..")
    return found


def _libraries(closed: set[Path]) -> list[Path]:
    """Python, shared libraries and installed packages, but not the `closed` folders."""
    above = {parent for folder in closed for parent in folder.parents}
    roots = [*_package_folders(), Path(sysconfig.get_config_var("LIBDIR") or "/lib")]
    roots += (path for paths in _installed_elsewhere().values() for path in paths)
    roots += map(Path, ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/etc/ld.so.cache", "/dev/urandom"))
    allowed, pending = [], list({root.resolve() for root in roots})
    while pending:
        path = pending.pop()
        if path in above:
            pending += path.iterdir()
        elif (real := path.resolve()) not in above and not any(map(real.is_relative_to, closed)):
            allowed.append(path)
    return allowed
