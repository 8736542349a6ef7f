"""A closed loop: each user takes a task, and sends each turn once the last has been answered."""

import asyncio
import json
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import httpx2
import openai

from warpsmith.connections import client_for
from warpsmith.serving.ab.endpoint import Endpoint
from warpsmith.serving.ab.results import Load, Request
from warpsmith.serving.ab.traffic import ChatRequest, Task

CUT_SHORT = "the stream was cut short"
_LIKELIEST, _LEAST_LOGPROB = 5, -30.0
_SILENCES = 3  # in a row, after which the endpoint counts as dead


class _BadStream(Exception):
    pass


def play(endpoint: Endpoint, load: Load, tasks: Iterable[Task], salt: str) -> list[Request]:
    """A record of every request of every task, failed or not. vLLM shares its prefix cache only within one `salt`."""
    return asyncio.run(_Loop(endpoint, load, salt).play(enumerate(tasks)))


def log_probability(value: float | None) -> float:
    """Servers write null or -9999 for what is not finite."""
    return _LEAST_LOGPROB if value is None or not math.isfinite(value) else max(float(value), _LEAST_LOGPROB)


def _position(entry: dict[str, Any]) -> tuple[str, dict[str, float]]:
    """Tokens that are parts of a character may all read alike, and the likeliest of those counts."""
    pairs = [
        (str(each["token"]), log_probability(each["logprob"])) for each in (entry, *(entry.get("top_logprobs") or ()))
    ]
    return str(entry["token"]), dict(sorted(pairs, key=lambda pair: pair[1]))


class _Loop:
    def __init__(self, endpoint: Endpoint, load: Load, salt: str) -> None:
        self._endpoint, self._load = endpoint, load
        self._model, self._salt = endpoint.model["id"], endpoint.vllm_version and salt
        self._requests: list[Request] = []
        self._silences, self._origin = 0, time.perf_counter()
        self._client = client_for(endpoint.root + "/v1", endpoint.key)  # a retry would hide a failure in a latency

    async def play(self, tasks: Iterator[tuple[int, Task]]) -> list[Request]:
        async with self._client:
            await asyncio.gather(*(self._user(tasks) for _ in range(self._load.concurrency)))
        return sorted(self._requests, key=lambda request: (request.task, request.start))

    async def _user(self, tasks: Iterator[tuple[int, Task]]) -> None:
        for index, task in tasks:
            for turn in task.turns:
                await asyncio.gather(*(self._send(index, chat) for chat in turn.requests))
                await asyncio.sleep(turn.pause_seconds * (self._silences < _SILENCES))

    async def _send(self, task: int, chat: ChatRequest) -> None:
        self._requests.append(request := Request(task=task, warm=chat.warm, start=self._now()))
        if self._silences >= _SILENCES:
            request.error = "not sent, since the endpoint had stopped answering"
            return
        silent = False
        try:
            async with asyncio.timeout(self._endpoint.timeout_seconds):
                await self._stream(chat, request)
        except TimeoutError:
            request.error, silent = f"no whole reply in {self._endpoint.timeout_seconds:g} s", True
        except (openai.APIConnectionError, httpx2.HTTPError) as error:
            request.error, silent = CUT_SHORT if request.first_token else f"no connection: {error}", True
        except (openai.APIError, _BadStream) as error:
            request.error = str(error)
        except (ValueError, LookupError, TypeError, AttributeError):
            request.error = "the stream holds something that is no chat completion"
        request.error = self._endpoint.redacted(request.error)[:300]
        self._silences = self._silences + 1 if silent else 0

    async def _stream(self, chat: ChatRequest, request: Request) -> None:
        """It reads the events itself: the SDK's objects cost time for each token, and hide a missing end."""
        pieces, thoughts, finished, usage = [], [], False, None
        async with self._client.chat.completions.with_streaming_response.create(**self._body(chat)) as reply:
            async for line in reply.iter_lines():
                if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                    continue
                event, elapsed = json.loads(data), self._now() - request.start
                if event.get("error"):
                    raise _BadStream(f"the server broke off: {event['error']}")
                usage = (
                    event.get("usage")
                    or next((each.get("usage") for each in event.get("choices") or ()), None)
                    or usage
                )
                for choice in event.get("choices") or ():
                    delta = choice.get("delta") or {}
                    finished |= bool(choice.get("finish_reason"))
                    if chat.logprobs:
                        request.logprobs += map(_position, (choice.get("logprobs") or {}).get("content") or ())
                    if not delta.get("role") or any(value for key, value in delta.items() if key != "role"):
                        request.first_token, request.latency = request.first_token or elapsed, elapsed
                        pieces.append(delta.get("content") or "")
                        thoughts.append(delta.get("reasoning") or delta.get("reasoning_content") or "")
        if not finished:
            raise _BadStream(CUT_SHORT)
        if not usage:
            raise _BadStream("the stream ended with no token counts; the server must honour include_usage")
        request.input_tokens, request.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
        request.cached_tokens = (usage.get("prompt_tokens_details") or {}).get(
            "cached_tokens", usage.get("cached_tokens")
        )
        if not chat.exact:
            request.text, request.reasoning = "".join(pieces), "".join(thoughts)

    def _body(self, chat: ChatRequest) -> dict[str, Any]:
        body = {"model": self._model, "messages": chat.messages, "max_completion_tokens": chat.output_tokens}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self._load.temperature is not None:
            body["temperature"] = self._load.temperature
        if chat.logprobs:
            body |= {"logprobs": True, "top_logprobs": _LIKELIEST}
        if self._salt:  # other servers may refuse these keys
            body["extra_body"] = {"cache_salt": self._salt, "ignore_eos": chat.exact}
        return body

    def _now(self) -> float:
        return time.perf_counter() - self._origin
