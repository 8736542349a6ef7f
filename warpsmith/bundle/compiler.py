"""Turns candidate source into a bundle, through a pool of warm, sandboxed compile servers."""

import contextlib
import json
import queue
import re
import shutil
import site
import subprocess
import sys
import tempfile
import threading
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from warpsmith.bundle import sandbox
from warpsmith.bundle.assembler import assemble
from warpsmith.bundle.format import Bundle, BundleError, launches_from_json
from warpsmith.errors import CandidateError, InputError, ToolFault

MAX_SOURCE_BYTES = 256 << 10
_WORKING_ROOM = 32 << 20
_START = """
import json, site, sys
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
    scalars: list[str]
    constants: dict[str, Any]
    modules: dict[str, str] = field(default_factory=dict)
    """By name, the source of modules that it imports. They take the place of any that are installed."""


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


class _Server:
    def __init__(self, python: str, installation: Installation) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="warpsmith-", ignore_cleanup_errors=True)
        self._log = Path(self._folder.name, "server.log")
        # glibc reserves 64 MB of address space a thread unless its arenas are limited.
        environment = {"TMPDIR": self._folder.name, "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
        environment |= {"HOME": self._folder.name, "VLLM_NO_USAGE_STATS": "1", "CUDA_VISIBLE_DEVICES": ""}
        environment |= {"PYTHONUSERBASE": site.getuserbase()}
        folders = json.dumps(_install_folders() if python == sys.executable else [])
        arguments = [str(Path(__file__).parents[2]), folders, json.dumps(asdict(installation))]
        command = [python, "-P", "-X", "utf8", "-c", _START, *arguments]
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
        with contextlib.suppress(OSError), self._process:
            self._process.kill()
        self._folder.cleanup()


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
        self._python = str(trusted_python or sys.executable)
        self._installation = installation
        self._idle: queue.SimpleQueue[_Server] = queue.SimpleQueue()
        self._servers: list[_Server] = []
        self._closed, self._changing = False, threading.Lock()

    def warm_up(self, servers: int) -> None:
        """Starts servers ahead of need, without waiting for them."""
        while len(self._servers) < servers:
            self._idle.put(self._start())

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
        output = plain(reply["output"]).strip()
        return assemble(ptx, launches, request.arch, [output] if re.search("(?i)warning", output) else [])

    def close(self) -> None:
        with self._changing:
            self._closed = True
            while self._servers:
                self._servers.pop().close()

    def _start(self) -> _Server:
        with self._changing:
            if self._closed:  # by Ctrl-C, under a thread that would otherwise compile on and hold up the exit
                raise ToolFault("the compiler is closed")
            self._servers.append(server := _Server(self._python, self._installation))
            return server

    def _ask(self, request: dict[str, Any], retries: int = 2) -> dict[str, Any]:
        try:
            server = self._idle.get_nowait()
        except queue.Empty:
            server = self._start()
        if not server.alive():
            return self._ask(request, retries)
        try:
            reply = server.ask(request)
        except ToolFault:
            if retries:
                return self._ask(request, retries - 1)
            raise
        self._idle.put(server)
        return reply


def plain(text: str) -> str:
    """Without colour codes and other control characters."""
    return re.sub(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "", text)
