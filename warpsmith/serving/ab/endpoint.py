"""A running OpenAI-compatible server, and the plain pages that it may have."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import httpx2

from warpsmith.connections import tls
from warpsmith.errors import InputError
from warpsmith.serving.ab.options import ServerOptions
from warpsmith.serving.ab.scrape import Scrape, parse_scrape

_PAGE_SECONDS = 30
_VLLM_FRONTENDS = ("vllm", "vllm-frontend-rs")


class ServerFault(InputError):
    """The user's server does not start, does not answer, or answers wrongly."""


def is_address(text: str) -> bool:
    return bool(re.match(r"(?i)https?://", text))


def without_login(url: str) -> str:
    return re.sub(r"//[^/@]*@", "//", url)


@dataclass
class Endpoint:
    url: str
    key: str = field(default="", repr=False)
    wanted_model: str | None = None
    timeout_seconds: float = ServerOptions.timeout

    @property
    def root(self) -> str:
        return re.sub(r"(/v1|/metrics)?/*$", "", self.url, count=1)

    def __str__(self) -> str:
        return without_login(self.root)

    def redacted(self, text: object) -> str:
        return str(text).replace(self.key, "[key]") if self.key else str(text)

    def get(self, path: str, seconds: float = _PAGE_SECONDS) -> httpx2.Response:
        return self._request("GET", path, min(seconds, self.timeout_seconds))

    def post(self, path: str, body: object) -> httpx2.Response:
        return self._request("POST", path, self.timeout_seconds, body)

    def _request(self, method: str, path: str, seconds: float, body: object = None) -> httpx2.Response:
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        try:
            return httpx2.request(method, self.root + path, headers=headers, json=body, timeout=seconds, verify=tls())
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
        """None if it is another server."""
        if self.model.get("owned_by") not in _VLLM_FRONTENDS:
            return None
        return str(self.json("/version").get("version") or "of an unknown version")

    def scrape(self) -> Scrape:
        if not (reply := self.get("/metrics")).is_success:
            raise ServerFault(f"{self}/metrics answers with status {reply.status_code}")
        return parse_scrape(reply.text, f"{self}/metrics")
