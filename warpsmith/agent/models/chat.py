"""Chat Completions."""

import json
from collections.abc import AsyncIterator
from typing import Any

import openai

from warpsmith.agent.models.base import Item, Meter, Model, Reply, ToolCall, mended_call
from warpsmith.agent.models.refusals import EndpointError, ProviderSaid

STABLE_MESSAGES = 2
"""The rules and the task, which are the same in every request of a run."""
_NO_TEXT = "(I was thinking, and gave no answer.)"
_WHOLE = ("role", "id", "type", "name", "format", "index")
"""Fields that a stream repeats. Other texts come in pieces."""


class ChatModel(Model):
    api = "chat"

    def tool_result(self, call: ToolCall, text: str) -> Item:
        return {"role": "tool", "tool_call_id": call.id, "content": text}

    def _open(self, client: openai.AsyncOpenAI, items: list[Item], tools: list[Item]) -> Any:
        messages = list(map(_acceptable, items))
        for index in {STABLE_MESSAGES - 1, len(messages) - 1} if self.endpoint.caches_only_if_asked else ():
            part = {"type": "text", "text": messages[index]["content"], "cache_control": {"type": "ephemeral"}}
            messages[index] = {**messages[index], "content": [part]}
        request: dict[str, Any] = {
            "messages": messages,
            "tools": [{"type": "function", "function": tool} for tool in tools],
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if self.endpoint.reasoning_effort:
            request["reasoning_effort"] = self.endpoint.reasoning_effort
        return client.chat.completions.with_streaming_response.create(model=self.endpoint.model, **request)

    async def _read(self, events: AsyncIterator[Item], meter: Meter, position: int) -> Reply:
        message, finish = dict[str, Any](), ""
        async for event in events:
            [choice] = event.get("choices", [])[:1] or [{}]
            if choice.get("error") or choice.get("finish_reason") == "error":
                raise ProviderSaid(choice.get("error") or choice)
            meter.hear(_add(message, choice.get("delta") or choice.get("message", {})))
            finish = choice.get("finish_reason") or finish or "stop" * ("message" in choice)
            meter.count(event.get("usage") or choice.get("usage", {}), "prompt_tokens", "completion_tokens")
        if message.get("refusal") or finish == "content_filter":
            raise ProviderSaid({"type": "content_filter", "message": message.get("refusal") or "a filter stopped it"})
        if not finish:
            raise EndpointError("the model's endpoint ended its reply before the end")
        if not meter.received and finish != "length":
            raise EndpointError("the model's endpoint sent an empty reply")
        [message] = self._without_key([{**message, "role": "assistant"}])
        calls = []
        for index, call in enumerate(message.get("tool_calls", ())):
            call.pop("index", None)
            call.setdefault("type", "function")
            calls.append(mended_call(call, "id", call.setdefault("function", {}), f"{position}_{index}"))
        return Reply([_acceptable(message)], calls, finish == "length")


def _acceptable(message: Item) -> Item:
    """Moonshot refuses an assistant's message that is empty, and an empty text beside calls. Its reasoning stays."""
    if message["role"] != "assistant":
        return message
    kept = {key: value for key, value in message.items() if value or key not in ("tool_calls", "content")}
    if not str(kept.get("content", "")).strip():
        kept.pop("content", None)
    return kept if "tool_calls" in kept else {"content": _NO_TEXT, **kept}


def _add(whole: Item, piece: Item) -> int:
    """Returns how many characters are new."""
    added = 0
    for key, value in piece.items():
        if key in _WHOLE:
            added += len(value) * (key not in whole) if key == "name" else 0
            whole[key] = whole.get(key) or value
        elif isinstance(value, str):
            whole[key], added = whole.get(key, "") + value, added + len(value)
        elif isinstance(value, dict) and key != "arguments":
            added += _add(whole.setdefault(key, {}), value)
        elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
            added += sum(_add(_entry_for(whole.setdefault(key, []), each), each) for each in value)
        else:
            whole[key], added = value, added + len(json.dumps(value)) * (key == "arguments")
    return added


def _entry_for(entries: list[Item], piece: Item) -> Item:
    """The call, or the block of reasoning, that this piece goes on with.

    Gemini's calls have no index, or all the same one. OpenRouter's encrypted blocks each come whole.
    """
    for entry in reversed(entries) if "data" not in piece else ():
        if piece.get("index", entry.get("index")) != entry.get("index"):
            continue
        other = any(piece.get(key) and entry.get(key) and piece[key] != entry[key] for key in ("id", "type"))
        unnamed = "index" not in piece and not piece.get("id")
        if not other and not (unnamed and piece.get("function", {}).get("name")):
            return entry
        break
    entries.append({})
    return entries[-1]
