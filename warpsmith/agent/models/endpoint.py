"""Where a model is, and which key may go there."""

import contextlib
import os
from dataclasses import dataclass
from functools import cached_property

import httpx2

from warpsmith.connections import is_loopback, read_key
from warpsmith.errors import InputError

OPENAI_URL, OPENAI_KEY = "https://api.openai.com/v1", "OPENAI_API_KEY"


@dataclass(frozen=True)
class Endpoint:
    model: str
    base_url: str | None = None
    named_variable: str | None = None
    """The one that the user says has this endpoint's key."""
    reasoning_effort: str | None = None
    timeout_s: float = 600
    """With no new token. A keep-alive is none."""

    @cached_property
    def url(self) -> httpx2.URL:
        if not (url := _parsed(self.base_url or OPENAI_URL)):
            raise InputError(f"the base URL {self.base_url!r} must start with http:// or https://, and name a host")
        return url

    @property
    def is_local(self) -> bool:
        return is_loopback(self.url.host)

    @property
    def is_openais_own(self) -> bool:
        """It is OpenAI, or what the environment puts in its place."""
        at_openai = self.url.scheme == "https" and f".{self.url.host}".endswith(".api.openai.com")
        return at_openai or self.url == _parsed(os.environ.get("OPENAI_BASE_URL", ""))

    @property
    def key_variable(self) -> str | None:
        has_own = self.is_openais_own and os.environ.get(OPENAI_KEY, "").strip()
        return self.named_variable or (OPENAI_KEY if has_own else None)

    @property
    def caches_only_if_asked(self) -> bool:
        return "claude" in self.model.lower() or self.model.lower().startswith("anthropic/")

    def read_key(self) -> str:
        if not (self.key_variable or self.base_url):
            raise InputError(f"--model needs a key in ${OPENAI_KEY}, or the --base-url of another endpoint")
        return read_key(self.key_variable)


def _parsed(text: str) -> httpx2.URL | None:
    with contextlib.suppress(httpx2.InvalidURL):
        if (url := httpx2.URL(text.strip().rstrip("/"))).scheme in ("http", "https") and url.host:
            return url
    return None
