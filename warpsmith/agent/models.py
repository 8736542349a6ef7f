"""Clients for any OpenAI-compatible endpoint: Chat Completions and Responses."""

import json
import os
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import openai

from warpsmith.billing import Usage
from warpsmith.errors import InputError

Item = dict[str, Any]
_CONTEXT_FULL = re.compile(r"(?i)context.{0,12}(length|size|window)|token limit|too many tokens|prompt is too long")


class BadReply(Exception):
    """Asking again may help."""


class ContextFull(Exception):
    pass


class EndpointError(Exception):
    def __init__(self, message: str, users_fault: bool, unreachable: bool = False) -> None:
        super().__init__(message)
        self.users_fault, self.unreachable = users_fault, unreachable


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Reply:
    items: list[Item]
    """To send back in the next request, with all that the provider put in them."""
    calls: list[Call]
    usage: Usage
    cut_off: bool


@dataclass(frozen=True)
class Endpoint:
    model: str
    base_url: str | None = None
    key_variable: str = "OPENAI_API_KEY"
    reasoning_effort: str | None = None
    timeout_s: float = 600
    retries: int = 4


class Model(ABC):
    api: ClassVar[str]

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self._key = os.environ.get(endpoint.key_variable, "").strip()
        if not self._key and not endpoint.base_url:
            raise InputError(f"--model needs a key in ${endpoint.key_variable}, or the --base-url of a keyless server")
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"${endpoint.key_variable} holds characters that no key has")
        if endpoint.base_url and not re.match(r"https?://[^/\s]", endpoint.base_url):
            raise InputError(f"the base URL {endpoint.base_url!r} must start with http:// or https://")
        self._client = openai.OpenAI(
            api_key=self._key or "none",
            base_url=endpoint.base_url,
            timeout=endpoint.timeout_s,
            max_retries=endpoint.retries,
        )

    def reply(self, items: list[Item], tools: list[Item]) -> Reply:
        try:
            return self._reply(items, tools)
        except openai.APIStatusError as error:
            raise self._refusal(error) from None
        except openai.APIConnectionError as error:
            message, slow = f"no answer from the model's endpoint: {self._redacted(error)}", openai.APITimeoutError
            raise EndpointError(message, users_fault=False, unreachable=not isinstance(error, slow)) from None
        except (openai.APIError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise BadReply(f"{type(error).__name__}: {self._redacted(error)}") from None

    @abstractmethod
    def tool_result(self, call: Call, text: str) -> Item: ...

    @abstractmethod
    def _reply(self, items: list[Item], tools: list[Item]) -> Reply: ...

    def _refusal(self, error: openai.APIStatusError) -> Exception:
        status, detail = error.status_code, self._redacted(error)
        if status in (400, 413) and _CONTEXT_FULL.search(detail):
            return ContextFull(detail)
        advice = {
            401: f"the endpoint rejected the key; check ${self.endpoint.key_variable}",
            403: f"the key in ${self.endpoint.key_variable} may not use {self.endpoint.model}",
            404: f"the endpoint has no model {self.endpoint.model!r} or no {self.api} API; "
            "check --model, --base-url and --api",
        }.get(status, "the model's endpoint refused the request")
        return EndpointError(f"{advice} ({detail})", users_fault=status < 500 and status not in (408, 429))

    def _as_json(self, response: Any) -> Item:
        """A proxy may echo the key, and a reply goes into the transcript and into kernels. A short one is no secret."""
        text = json.dumps(response.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False))
        return dict(json.loads(text.replace(json.dumps(self._key)[1:-1], "[key]") if len(self._key) >= 12 else text))

    def _redacted(self, error: Exception) -> str:
        return (str(error).replace(self._key, "[key]") if self._key else str(error))[:400]


class ChatModel(Model):
    api = "chat"

    def tool_result(self, call: Call, text: str) -> Item:
        return {"role": "tool", "tool_call_id": call.id, "content": text}

    def _reply(self, items: list[Item], tools: list[Item]) -> Reply:
        request: dict[str, Any] = {
            "messages": items,
            "tools": [{"type": "function", "function": tool} for tool in tools],
        }
        if self.endpoint.reasoning_effort:
            request["reasoning_effort"] = self.endpoint.reasoning_effort
        response = self._as_json(self._client.chat.completions.create(model=self.endpoint.model, **request))
        choice = response["choices"][0]
        message = {"role": "assistant", "content": "", **choice["message"]}  # with its reasoning, under whichever name
        calls = [
            _call(call, "id", call["function"], f"{len(items)}_{i}")
            for i, call in enumerate(message.get("tool_calls", ()))
        ]
        if not calls:
            message.pop("tool_calls", None)
        usage = _usage(response, "prompt_tokens", "completion_tokens", items, [message])
        return Reply([message], calls, usage, choice.get("finish_reason") == "length")


class ResponsesModel(Model):
    api = "responses"

    def tool_result(self, call: Call, text: str) -> Item:
        return {"type": "function_call_output", "call_id": call.id, "output": text}

    def _reply(self, items: list[Item], tools: list[Item]) -> Reply:
        # Every item is replayed and nothing is stored: not every server has previous_response_id.
        request: dict[str, Any] = {
            "input": items,
            "tools": [{"type": "function", "strict": False, **tool} for tool in tools],
            "store": False,
            "include": ["reasoning.encrypted_content"],
        }
        if self.endpoint.reasoning_effort:
            request["reasoning"] = {"effort": self.endpoint.reasoning_effort}
        response = self._as_json(self._client.responses.create(model=self.endpoint.model, **request))
        if response.get("error"):
            raise ValueError(response["error"])
        output = response["output"]
        calls = [
            _call(item, "call_id", item, f"{len(items)}_{i}")
            for i, item in enumerate(output)
            if item["type"] == "function_call"
        ]
        while output and output[-1]["type"] == "reasoning":  # the API refuses reasoning that nothing follows
            output.pop()
        usage = _usage(response, "input_tokens", "output_tokens", items, output)
        return Reply(output, calls, usage, response.get("status") == "incomplete")


MODELS: dict[str, type[ChatModel | ResponsesModel]] = {"chat": ChatModel, "responses": ResponsesModel}


def _call(holder: Item, id_key: str, function: Item, fallback_id: str) -> Call:
    """Also mends the item, since servers refuse a history that holds a malformed call."""
    arguments = function.get("arguments", "")
    function["arguments"] = text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    try:
        json.loads(text)
    except ValueError:
        function["arguments"] = "{}"
    holder[id_key] = holder.get(id_key) or f"call_{fallback_id}"
    return Call(str(holder[id_key]), str(function.setdefault("name", "unnamed")), text)


def _usage(response: Item, input_key: str, output_key: str, sent: list[Item], received: list[Item]) -> Usage:
    """Where a server reports none, three characters count as a token, so that the budgets still bite."""
    usage = response.get("usage", {})
    details = usage.get(f"{input_key}_details", {})
    read, written = (
        int(details.get("cached_tokens", usage.get("cached_tokens", 0))),
        int(details.get("cache_write_tokens", 0)),
    )
    total, output = (
        int(usage.get(key, len(json.dumps(items)) // 3)) for key, items in ((input_key, sent), (output_key, received))
    )
    return Usage(max(0, total - read - written), read, written, output)
