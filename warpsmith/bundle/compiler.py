"""Turns candidate source into a bundle, through a pool of warm, sandboxed compile servers."""

import atexit
import contextlib
import json
import re
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from warpsmith.bundle import sandbox
from warpsmith.bundle.assembler import assemble, one_statement_a_line
from warpsmith.bundle.format import Bundle, BundleError, Layout, launches_from_json
from warpsmith.errors import CandidateError, InputError, ToolFault

MAX_SOURCE_BYTES = 256 << 10
_WORKING_ROOM = 32 << 20
_START = """
import gc, json, site, sys
gc.disable()
ours, folders, installation = sys.argv[1:]
others = [folder for folder in json.loads(folders) if folder not in sys.path]
sys.path[:0] = others
for folder in others:
    site.addsitedir(folder)  # the CuTe compiler is found through a .pth file
sys.path.append(ours)
from warpsmith.bundle.server import serve
sys.path.pop()
serve(**json.loads(installation))
"""


@dataclass(frozen=True)
class Request:
    """All that the sandbox learns: names, types and compile-time constants, and never a value."""

    source: str
    arch: str
    buffers: dict[str, str]
    scalars: dict[str, str]
    """Each is an `int`, a `float` or a `bool`."""
    constants: dict[str, Any]
    modules: dict[str, str] = field(default_factory=dict)
    """By name, the source of modules that it imports. They take the place of any that are installed."""
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """Of the buffers that may be taken as tensors."""


@dataclass(frozen=True)
class Installation:
    """What a compile server knows of the installed code."""

    preloaded: tuple[str, ...] = ()
    """Modules that it imports once, and that every kernel may import."""
    roots: tuple[str, ...] = ()
    """Folders to find those in, besides warpsmith's own."""
    hidden: tuple[str, ...] = ()
    """Folders that a kernel cannot read even among the installed packages, as they hold references."""


@dataclass(frozen=True)
class Limits:
    seconds: float = 60
    memory_bytes: int = 3 << 30


def _install_folders() -> list[str]:
    """Where this process has packages from. The server has no $PYTHONPATH to find them by."""
    return [str(Path(folder).absolute()) for folder in sys.path if folder and any(Path(folder).glob("*.dist-info"))]


def _command(python: str, installation: Installation) -> tuple[str, ...]:
    folders = json.dumps(_install_folders() if python == sys.executable else [])
    arguments = [str(Path(__file__).parents[2]), folders, json.dumps(asdict(installation))]
    return python, "-P", "-X", "utf8", "-c", _START, *arguments


class _Server:
    def __init__(self, command: tuple[str, ...]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="warpsmith-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "server.log")
        # glibc reserves 64 MB of address space a thread unless its arenas are limited.
        environment = {"TMPDIR": self._folder.name, "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
        environment |= {"HOME": self._folder.name, "VLLM_NO_USAGE_STATS": "1", "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"PYTHONUSERBASE": site.getuserbase()}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                env=environment,
                cwd=self._folder.name,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        atexit.register(self.close)

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise ToolFault(f"the compile server died. {self._log.read_text(errors='replace')[-1500:]}".strip())
        return dict(json.loads(line))

    def alive(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        atexit.unregister(self.close)
        with contextlib.suppress(OSError), self._process:
            self._process.kill()
        self._folder.cleanup()


_idle: defaultdict[tuple[str, ...], list[_Server]] = defaultdict(list)
"""By the command that started them. All compilers share them, since a server takes seconds to start."""
_changing = threading.Lock()


class Compiler:
    """Safe to call from several threads: each gets a server of its own."""

    def __init__(
        self,
        installation: Installation,
        limits: Limits,
        allow_unsandboxed: bool = False,
        *,
        trusted_python: Path | None = None,
    ) -> None:
        """`trusted_python` is another environment's interpreter, for our own source alone: it is not confined."""
        missing = sandbox.missing_support()
        if missing and not (allow_unsandboxed or trusted_python):
            raise InputError(
                f"refusing to run model-written code without a sandbox: {missing}. "
                "Pass --allow-unsandboxed to run it with your own rights, best in a throwaway container."
            )
        self._options = asdict(limits) | {"confine": not (missing or trusted_python)}
        self._command = _command(str(trusted_python or sys.executable), installation)
        self._busy: set[_Server] = set()
        self._closed = False

    def warm_up(self, servers: int) -> None:
        """Starts servers ahead of need, without waiting for them."""
        with _changing:
            while len(_idle[self._command]) + len(self._busy) < servers and not self._closed:
                _idle[self._command].append(_Server(self._command))

    def compile(self, request: Request) -> Bundle:
        if len(request.source.encode(errors="replace")) > MAX_SOURCE_BYTES:
            raise CandidateError(f"kernel.py is larger than {MAX_SOURCE_BYTES >> 10} KB")
        try:
            return self._compile(request)
        except CandidateError:  # the compilers report a failed write as they report a bad kernel
            if shutil.disk_usage(folder := tempfile.gettempdir()).free < _WORKING_ROOM:
                raise ToolFault(f"the disk of {folder} is full; free some space, or set TMPDIR") from None
            raise

    def _compile(self, request: Request) -> Bundle:
        reply = self._ask(asdict(request) | self._options)
        if "fault" in reply:
            raise ToolFault(reply["fault"])
        try:
            result = json.loads(reply["result"]) if "result" in reply else reply
            if "error" in result:
                raise CandidateError(plain(str(result["error"]))[:4000])
            launches, ptx = launches_from_json(result["launches"]), str(result["ptx"]).encode().decode()
        except BundleError as error:
            raise CandidateError(f"bad launch: {error}") from error
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise CandidateError("the kernel's Python ended the compiler early, or spoiled its reply") from error
        found = re.findall(r"(?im)^(.*warning.*)(?:\s+--> ([^\s:]+:\d+))?", plain(reply["output"]))
        warnings = list(dict.fromkeys(text.strip() + f" ({where})" * bool(where) for text, where in found))
        return assemble(one_statement_a_line(ptx), launches, request.arch, warnings)

    def close(self) -> None:
        """Ends the servers that are at work for it. The idle ones end when this process does."""
        with _changing:
            self._closed = True
            while self._busy:
                self._busy.pop().close()

    def _take(self) -> _Server:
        with _changing:
            if self._closed:  # by Ctrl-C, under a thread that would otherwise compile on and hold up the exit
                raise ToolFault("the compiler is closed")
            idle = _idle[self._command]
            while idle and not idle[-1].alive():
                idle.pop().close()
            self._busy.add(server := idle.pop() if idle else _Server(self._command))
            return server

    def _ask(self, request: dict[str, Any], retries: int = 2) -> dict[str, Any]:
        server, reply = self._take(), None
        try:
            reply = server.ask(request)
            return reply
        except ToolFault:
            if not retries:
                raise
        finally:
            self._give_back(server, usable=reply is not None)
        return self._ask(request, retries - 1)

    def _give_back(self, server: _Server, usable: bool) -> None:
        """One whose reply was not read would give it to the next that asks."""
        with _changing:
            if server in self._busy:
                self._busy.remove(server)
                if usable:
                    _idle[self._command].append(server)
                else:
                    server.close()


def plain(text: str) -> str:
    """Without colour codes and other control characters."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)
