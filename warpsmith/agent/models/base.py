"""One request to a model: streamed, watched for silence, and metered whether or not it ends well."""

import asyncio
import contextlib
import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, ClassVar

import httpx2
import openai

from warpsmith.agent.models.endpoint import Endpoint
from warpsmith.agent.models.refusals import EndpointError, ProviderSaid, excerpt
from warpsmith.billing import Usage
from warpsmith.connections import client_for

Item = dict[str, Any]
MAX_REPLY_BYTES = 32 << 20
_CHARACTERS_A_TOKEN = 3  # few, so that the budgets bite where a server counts nothing
_WATCH_SECONDS = 0.1


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Reply:
    items: list[Item]
    """To send back in the next request, with all that the provider put in them."""
    calls: list[ToolCall]
    cut_off: bool


class Meter:
    """What one request has cost so far: by the server's count, or else by its characters."""

    def __init__(self) -> None:
        self.sent = self.received = 0
        self.heard_at = time.monotonic()
        self._counted: Usage | None = None

    @property
    def usage(self) -> Usage:
        return self._counted or Usage(self.sent // _CHARACTERS_A_TOKEN, output=self.received // _CHARACTERS_A_TOKEN)

    def hear(self, characters: int) -> None:
        if characters:
            self.received, self.heard_at, self._counted = self.received + characters, time.monotonic(), None
        if self.received > MAX_REPLY_BYTES:
            raise EndpointError(f"the model's reply is longer than {MAX_REPLY_BYTES >> 20} MB")

    def count(self, usage: Item, input_key: str, output_key: str) -> None:
        if not usage.get(input_key):
            return
        details, prompt = usage.get(f"{input_key}_details", {}), int(usage[input_key])
        read = int(details.get("cached_tokens", usage.get("cached_tokens", 0)))
        written = int(details.get("cache_write_tokens", usage.get("cache_creation_input_tokens", 0)))
        # Gemini's thoughts are billed as output, and stand only in the total.
        output = max(int(usage.get(output_key, self.usage.output)), int(usage.get("total_tokens", 0)) - prompt)
        self._counted = Usage(*(max(0, each) for each in (prompt - read - written, read, written, output)))


class Model(ABC):
    api: ClassVar[str]

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint, self._url, self._key = endpoint, str(endpoint.url), endpoint.read_key()

    def reply(self, items: list[Item], tools: list[Item], meter: Meter, going_on: Callable[[], bool]) -> Reply | None:
        """Asks once. None if it was broken off, as it is when `going_on` turns false."""
        meter.sent = len(json.dumps([items, tools]))
        try:
            return asyncio.run(self._watched(items, tools, meter, going_on))
        except ProviderSaid as said:
            meter.sent *= bool(meter.received)  # a request that is turned away is not billed
            raise said.meaning(self.endpoint, self.api, self._key) from None
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            cause = error.__cause__ if isinstance(error, openai.APIError) else error
            unreachable = isinstance(cause, httpx2.ConnectError)
            meter.sent *= not unreachable
            how = "no answer from the model's endpoint" if unreachable else "the model's endpoint broke off"
            raise EndpointError(f"{how}: {excerpt(repr(cause), self._key)}", unreachable=unreachable) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            what = excerpt(repr(error), self._key)
            raise EndpointError(f"the endpoint's reply is none of the {self.api} API: {what}") from None

    @abstractmethod
    def tool_result(self, call: ToolCall, text: str) -> Item: ...

    @abstractmethod
    def _open(
        self, client: openai.AsyncOpenAI, items: list[Item], tools: list[Item]
    ) -> AbstractAsyncContextManager[openai.AsyncAPIResponse[Any]]: ...

    @abstractmethod
    async def _read(self, events: AsyncIterator[Item], meter: Meter, position: int) -> Reply:
        """`position` is the reply's in the conversation, and names the calls that have no id."""

    async def _watched(
        self, items: list[Item], tools: list[Item], meter: Meter, going_on: Callable[[], bool]
    ) -> Reply | None:
        """A socket's own time-out starts again at each keep-alive, so it would never end."""
        task = asyncio.create_task(self._ask(items, tools, meter))
        while not (await asyncio.wait([task], timeout=_WATCH_SECONDS))[0]:
            if not going_on():
                return None
            if time.monotonic() - meter.heard_at > (limit := self.endpoint.timeout_s):
                raise EndpointError(f"the model sent no token for {limit:g} s; --model-timeout allows longer")
        return task.result()

    async def _ask(self, items: list[Item], tools: list[Item], meter: Meter) -> Reply:
        async with client_for(self._url, self._key, openais_own=self.endpoint.is_openais_own) as client:
            try:
                async with self._open(client, items, tools) as response:
                    meter.heard_at = time.monotonic()
                    return await self._read(_events(response.http_response), meter, len(items))
            except openai.APIStatusError as error:
                raise ProviderSaid(error.body or "", error.status_code, _retry_after(error.response)) from None

    def _without_key(self, items: list[Item]) -> list[Item]:
        """A proxy may echo the key, and a reply goes into the transcript and into kernels. A short one is no secret."""
        text = json.dumps(items)
        return list(json.loads(text.replace(json.dumps(self._key)[1:-1], "[key]") if len(self._key) >= 12 else text))


def mended_call(holder: Item, id_key: str, function: Item, fallback_id: str) -> ToolCall:
    """Also mends the item, since servers refuse a history that holds a malformed call."""
    arguments = function.get("arguments", "")
    function["arguments"] = text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        function["arguments"] = "{}"
    holder[id_key] = holder.get(id_key) or f"call_{fallback_id}"
    function["name"] = function.get("name") or "unnamed"
    return ToolCall(str(holder[id_key]), str(function["name"]), text)


async def _events(response: httpx2.Response) -> AsyncIterator[Item]:
    """Without their nulls. A server that does not stream gives one: its whole body."""
    if "event-stream" in response.headers.get("content-type", ""):
        async for event in httpx2.EventSource(response, MAX_REPLY_BYTES):
            if event.data.strip() == "[DONE]":
                return
            if event.data.strip():
                yield _parsed(event.data)
        return
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > MAX_REPLY_BYTES:
            break
    yield _parsed(body.decode(errors="replace"))


def _parsed(text: str) -> Item:
    try:
        value = json.loads(text, object_hook=lambda fields: {k: v for k, v in fields.items() if v is not None})
    except ValueError:
        raise ProviderSaid(f"it sent no JSON, but: {text.strip() or 'nothing'}") from None
    if not isinstance(value, dict) or value.get("error") or "error" in (value.get("object"), value.get("type")):
        raise ProviderSaid(value)
    return value


def _retry_after(response: httpx2.Response) -> float:
    with contextlib.suppress(ValueError):
        if milliseconds := response.headers.get("retry-after-ms"):
            return float(milliseconds) / 1000
        return float(response.headers.get("retry-after", 0))
    return 0
