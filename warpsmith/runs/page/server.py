"""Serves the review page on loopback.

The address holds a secret, so neither another site in the same browser nor another user of the
machine can read the page or post a decision. A post must also come from the page's own origin.
"""

import hmac
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pydantic

from warpsmith.errors import InputError
from warpsmith.runs.page.render import Page, content_policy
from warpsmith.runs.reviews import Reviews
from warpsmith.runs.store import Run

MAX_POST_BYTES = 64 << 10


class _Posted(pydantic.BaseModel, strict=True):
    candidate: str
    content: str
    approved: bool
    note: str


class ReviewServer(ThreadingHTTPServer):
    def __init__(self, folder: Path, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise InputError(f"cannot listen on port {port}: {error.strerror}; choose another --port") from None
        self.folder, self.secret = folder, secrets.token_urlsafe(24)
        self.deciding = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/{self.secret}/"


class _Handler(BaseHTTPRequestHandler):
    server: ReviewServer
    timeout = 30

    def do_GET(self) -> None:
        self._answer()

    def do_POST(self) -> None:
        self._answer()

    def log_message(self, *_: object) -> None:
        """The paths hold the secret."""

    def _answer(self) -> None:
        secret, _, route = urlsplit(self.path).path.removeprefix("/").partition("/")
        host = self.headers.get("Host", "")  # any port: the page may come through an SSH tunnel
        allowed = (
            hmac.compare_digest(secret.encode(), self.server.secret.encode())
            and host.partition(":")[0] in ("127.0.0.1", "localhost")
            and (self.command == "GET" or self.headers.get("Origin") == f"http://{host}")
        )
        if not allowed:
            return self._send(HTTPStatus.FORBIDDEN, "Use the address that `warpsmith review --web` printed.")
        try:
            with Run(self.server.folder, writable=False) as run:  # anew each time: the run may be going on
                self._send(HTTPStatus.OK, self._route(run, route), "text/html")
        except (InputError, pydantic.ValidationError) as error:
            self._send(HTTPStatus.BAD_REQUEST, str(error))
        except ConnectionError:
            pass
        except OSError as error:
            self._send(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))

    def _route(self, run: Run, route: str) -> str:
        match self.command, route.split("/"):
            case "GET", [""]:
                return Page(run, live=True).whole()
            case "GET", ["candidates", name]:
                return Page(run, live=True).candidate(run.entry(name))
            case "POST", ["decisions"]:
                length = self.headers.get("Content-Length", "")
                if not length.isdecimal() or int(length) > MAX_POST_BYTES:
                    raise InputError(f"a decision has at most {MAX_POST_BYTES >> 10} KB")
                posted = _Posted.model_validate_json(self.rfile.read(int(length)))
                with self.server.deciding:
                    entry = run.entry(posted.candidate)
                    return Reviews(run).decide(entry, posted.approved, posted.note, posted.content).word
        raise InputError("there is no such page")

    def _send(self, status: HTTPStatus, text: str, kind: str = "text/plain") -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        headers = {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Content-Security-Policy": f"{content_policy()}; frame-ancestors 'none'",
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "same-origin",
            "Cache-Control": "no-store",
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
