"""Starts a user's server from its launch command, and stops all of its processes."""

import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from warpsmith.errors import InputError
from warpsmith.serving.ab.endpoint import Endpoint, ServerFault, without_login
from warpsmith.serving.ab.options import ServerOptions

BACKENDS: Mapping[str, dict[str, Any]] = {
    "stock": {},
    "latency_specialized": {"decode_backend": "latency_specialized"},
    "ours": {"decode_backend": "latency_specialized", "warpsmith": {}},
}
"""What each adds to --additional-config."""
_STOP_SECONDS = 60
_SECRET = re.compile(
    r"""(?i)((?:--api[-_]key|--hf[-_]token)[= ]+|\b\w*(?:token|key|secret|password)=)("[^"]*"|'[^']*'|\S+)"""
)


@dataclass(frozen=True)
class Command:
    """A line for the shell. Flags are added at its end, so the server must be its last command."""

    line: str

    def __post_init__(self) -> None:
        try:
            words = self.words
        except ValueError as error:
            raise InputError(f"cannot read the launch command {self}: {error}") from None
        if not ("{port}" in self.line or (self.flag("--port") or "").isdecimal() or "serve" in words):
            raise InputError(
                f"{self!s:.80} is not an address, a saved result or a launch command; "
                "a command other than `vllm serve` needs {port} where its port goes"
            )

    def __str__(self) -> str:
        return _SECRET.sub(r"\1[secret]", without_login(self.line))

    @property
    def words(self) -> list[str]:
        return shlex.split(self.line.replace("\\\n", " "))

    def flag(self, *names: str) -> str | None:
        """The last value given."""
        words, value = self.words, None
        for word, following in zip(words, [*words[1:], ""], strict=True):
            name, equals, attached = word.partition("=")
            if name.replace("_", "-") in names:
                value = attached if equals else following
        return value

    def json_flag(self, *names: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.flag(*names) or "{}"))
        except (ValueError, TypeError):
            raise InputError(f"{names[0]} in the launch command is not a JSON object") from None

    def merged(self, settings: Mapping[str, Any], *names: str) -> Self:
        return self.replaced(self.json_flag(*names) | dict(settings), names[0]) if settings else self

    def replaced(self, settings: Mapping[str, Any], name: str) -> Self:
        """vLLM takes the last of a repeated flag."""
        return replace(self, line=f"{self.line.rstrip()} {name} {shlex.quote(json.dumps(settings))}")


@dataclass(frozen=True)
class Launch:
    command: Command
    host: str = ServerOptions.host
    start_seconds: float = ServerOptions.start_timeout

    @contextlib.contextmanager
    def running(self, like: Endpoint, log: Path) -> Iterator[Endpoint]:
        line, given = self.command.line, self.command.flag("--port") or ""
        port = int(given) if given.isdecimal() else _free_port()
        if "{port}" not in line and not given.isdecimal():
            line += f" --port {port}"
        with contextlib.suppress(OSError), socket.create_connection((self.host, port), 2):
            raise ServerFault(f"something already listens on {self.host}:{port}, and would be measured in its place")
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("wb") as file, _interruptible():
            process = subprocess.Popen(
                line.replace("{port}", str(port)),
                shell=True,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                endpoint = replace(like, url=f"http://{self.host}:{port}")
                self._await(endpoint, process, log)
                yield endpoint
            finally:
                stop_group(process)

    def _await(self, endpoint: Endpoint, process: subprocess.Popen[bytes], log: Path) -> None:
        deadline = time.monotonic() + self.start_seconds
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(ServerFault):
                if endpoint.get("/v1/models", 5).status_code < 500:
                    return
            time.sleep(0.2)
        ended = process.poll()
        what = f"was not up after {self.start_seconds:.0f} s" if ended is None else f"exited with status {ended}"
        tail = "".join(f"\n  {line[:200]}" for line in log.read_text(errors="replace").splitlines()[-5:])
        raise ServerFault(f"the server {what}; its log is {log}{endpoint.redacted(tail)}")


def stop_group(process: subprocess.Popen[Any]) -> None:
    """Its workers hold the GPUs until they are gone too, so it waits for the whole group."""
    for sign, seconds in ((signal.SIGTERM, _STOP_SECONDS), (signal.SIGKILL, 10)):
        deadline = time.monotonic() + seconds
        try:
            os.killpg(process.pid, sign)
            while time.monotonic() < deadline:
                process.poll()
                os.killpg(process.pid, 0)
                time.sleep(0.05)
        except ProcessLookupError:
            return
        except KeyboardInterrupt:
            continue


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """The server has a session of its own, so a signal that ended us at once would leave it running."""
    signs = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    before = {sign: signal.getsignal(sign) for sign in signs if signal.getsignal(sign) != signal.SIG_IGN}
    for sign in before:
        signal.signal(sign, signal.default_int_handler)
    try:
        yield
    finally:
        for sign, handler in before.items():
            signal.signal(sign, handler)


class OutOfTime(KeyboardInterrupt):
    """It unwinds as Ctrl-C does: asyncio lets it through, and no handler takes it for a failed request."""


@contextlib.contextmanager
def deadline_in(seconds: float) -> Iterator[None]:
    """Raises OutOfTime in whatever the main thread is doing then."""

    def expire(*_: object) -> None:
        raise OutOfTime

    before = signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, min(max(seconds, 1e-3), 1e8))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
