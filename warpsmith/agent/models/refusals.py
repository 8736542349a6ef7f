"""What a provider's error means: an outage to sit out, a refusal for the user, or a full context."""

import json
import re
from typing import Any

from warpsmith.agent.models.endpoint import Endpoint

_CONTEXT_FULL = re.compile(
    r"context.{0,12}(length|size|window)"  # OpenAI, OpenRouter, vLLM, llama.cpp
    r"|maximum model length"  # vLLM
    r"|token limit|token length too long|message size.{0,30}exceeds"  # Moonshot
    r"|(prompt|input) is too long|request_too_large"  # Anthropic
    r"|input token count.{0,30}exceeds"  # Gemini
    r"|too many tokens",
    re.IGNORECASE,
)
_NO_MONEY = re.compile(r"(?i)insufficient[_ ](quota|credits|balance)|exceeded_current_quota|billing_")
_STATUS_OF_A_TYPE = {
    "rate_limit": 429,
    "authentication": 401,
    "invalid_api_key": 401,
    "permission": 403,
    "not_found": 404,
    "invalid_": 400,
    "context_length": 400,
    "content_filter": 400,
}
"""For an error that comes inside a 200 with no number."""


class ContextFull(Exception):
    pass


class EndpointError(Exception):
    """Unless it is the user's fault, asking again may help."""

    def __init__(
        self, message: str, users_fault: bool = False, *, unreachable: bool = False, retry_after: float = 0
    ) -> None:
        super().__init__(message)
        self.users_fault, self.unreachable, self.retry_after = users_fault, unreachable, retry_after


class ProviderSaid(Exception):
    """An error as it came, with the HTTP status unless that was 200."""

    def __init__(self, error: Any, status: int | None = None, retry_after: float = 0) -> None:
        self.error, self.status, self.retry_after = error, status, retry_after

    def meaning(self, endpoint: Endpoint, api: str, key: str) -> ContextFull | EndpointError:
        error = self.error[0] if isinstance(self.error, list) and self.error else self.error  # Gemini's are in a list
        error = error.get("error") or error if isinstance(error, dict) else error
        fields = error if isinstance(error, dict) else {"message": error}
        whole, kind = json.dumps(error), f"{fields.get('code')} {fields.get('type')}".lower()
        status = self.status or (int(code) if re.fullmatch(r"[45]\d\d", code := str(fields.get("code"))) else None)
        status = status or next((number for word, number in _STATUS_OF_A_TYPE.items() if word in kind), None)
        status = 402 if _NO_MONEY.search(whole) else status
        upstream = fields["metadata"].get("raw") if isinstance(fields.get("metadata"), dict) else None  # OpenRouter's
        said = f"{fields.get('message') or whole} {upstream or ''}"
        said = f"{self.status}: " * bool(self.status) + excerpt(said, key)
        if status == 413 or (status not in (401, 402, 403, 429) and _CONTEXT_FULL.search(whole)):
            return ContextFull(said)
        if not status or status >= 500 or status in (408, 409, 429):
            return EndpointError(f"the model's endpoint is not serving ({said})", retry_after=self.retry_after)
        return EndpointError(f"{_advice(endpoint, api, status)} ({said})", users_fault=True)


def excerpt(text: str, key: str) -> str:
    """Of what a server sent, for a terminal."""
    text = re.sub(r"(?is)<(script|style).{0,20000}?</\1>|</?[a-z!][^<>]*>", " ", text[:100_000])
    text = text.replace(key, "[key]") if key else text
    return "".join(filter(str.isprintable, " ".join(text.split())))[:400]


def _advice(endpoint: Endpoint, api: str, status: int) -> str:
    variable = endpoint.key_variable
    if status in (401, 403) and not variable:
        return "the endpoint wants a key, and none was sent; name the variable that holds it with --api-key-env"
    return {
        401: f"the endpoint rejected the key; check ${variable}",
        402: "the account has no credit left",
        403: f"the key in ${variable} may not use {endpoint.model}",
        404: f"the endpoint has no model {endpoint.model!r} or no {api} API; check --model, --base-url and --api",
    }.get(status, "the model's endpoint refused the request")
