"""A running OpenAI-compatible server, and the plain pages that it may have."""

import os
import re
import ssl
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import httpx2

from warpsmith.errors import InputError
from warpsmith.serving.ab.scrape import Scrape, parse_scrape

_PAGE_SECONDS = 30


class ServerFault(InputError):
    """The user's server does not start, does not answer, or answers wrongly."""


@cache
def tls() -> ssl.SSLContext:
    """Loading the certificates takes longer than a request on the same machine."""
    return httpx2.create_ssl_context()


def is_address(text: str) -> bool:
    return bool(re.match(r"(?i)https?://", text))


def without_login(url: str) -> str:
    return re.sub(r"//[^/@]*@", "//", url)


def read_key(variable: str | None) -> str:
    """No key is sent unless its variable is named: an endpoint under test must not get the user's OpenAI key."""
    key = os.environ.get(variable, "").strip() if variable else ""
    if variable and not (key and key.isascii() and key.isprintable()):
        raise InputError(f"${variable} holds no key")
    return key


@dataclass
class Endpoint:
    url: str
    key: str = field(default="", repr=False)
    wanted_model: str | None = None
    timeout_seconds: float = 600

    @property
    def root(self) -> str:
        return re.sub(r"(/v1|/metrics)?/*$", "", self.url, count=1)

    def __str__(self) -> str:
        return without_login(self.root)

    def redacted(self, text: object) -> str:
        return str(text).replace(self.key, "[key]") if self.key else str(text)

    def get(self, path: str, seconds: float = _PAGE_SECONDS) -> httpx2.Response:
        headers, seconds = (
            {"Authorization": f"Bearer {self.key}"} if self.key else {},
            min(seconds, self.timeout_seconds),
        )
        try:
            return httpx2.get(self.root + path, headers=headers, timeout=seconds, verify=tls())
        except httpx2.TimeoutException:
            raise ServerFault(f"{self}{path} did not answer in {seconds:g} s") from None
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            raise ServerFault(f"no answer from {self}{path}: {self.redacted(error)}; is the server up?") from None

    def json(self, path: str) -> dict[str, Any]:
        """Empty if the server has no such page."""
        reply = self.get(path)
        try:
            return dict(reply.json()) if reply.is_success else {}
        except (ValueError, TypeError):
            return {}

    @cached_property
    def model(self) -> dict[str, Any]:
        """Its entry in /v1/models."""
        if (status := self.get("/v1/models").status_code) in (401, 403):
            raise ServerFault(f"{self} refuses us with status {status}; name the variable of its key with --key-env")
        listed = self.json("/v1/models").get("data")
        models = {each["id"]: each for each in listed or () if isinstance(each, dict) and "id" in each}
        if self.wanted_model and (self.wanted_model in models or not models):
            return dict(models.get(self.wanted_model, {"id": self.wanted_model}))
        if self.wanted_model or len({each.get("root") or name for name, each in models.items()}) != 1:
            raise ServerFault(f"{self} serves {', '.join(list(models)[:8]) or 'no listed model'}; choose with --model")
        return dict(next(iter(models.values())))

    @cached_property
    def vllm_version(self) -> str | None:
        version = self.json("/version").get("version")
        return str(version) if version and self.model.get("owned_by") == "vllm" else None

    def scrape(self) -> Scrape:
        if not (reply := self.get("/metrics")).is_success:
            raise ServerFault(f"{self}/metrics answers with status {reply.status_code}")
        return parse_scrape(reply.text, f"{self}/metrics")
